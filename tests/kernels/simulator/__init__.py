"""Runs the Hopper kernels on a CPU, since Gluon has no interpreter and CI has no GPU.

Their own source runs, with PyTorch's tensors for Triton's. Each partition of each program is a
thread, and a seed decides who goes next. That finds wrong indices, barriers that hang, and tiles
that are used too early or given up too soon. It knows nothing of layouts, of registers, or of races
among the warps of one partition: only a GPU shows those.

    machine     threads, barriers, and what is in flight
    language    `triton.language` and Gluon's
"""

import ast
import builtins
import functools
import importlib.util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from flashlab.kernels import runtime
from tests.kernels.simulator import language, machine

SIMULATED = (
    "flashlab.kernels.fp8",
    "flashlab.kernels.hopper",
    "flashlab.kernels.variants",
    "flashlab.kernels.portable",
    "triton.tools.ragged_tma",
)
AS_THEY_ARE = ("flashlab.kernels.hopper.plans",)


def run(function, *args, seed=0, sms=2):
    """Call a launcher, named as in "hopper.passes.forward"."""
    module, _, name = function.rpartition(".")
    target = runtime.Target(90, runtime.SHARED_MEMORY[90], sms)
    machine.draw.seed(seed)
    with (
        mock.patch.object(runtime, "target", return_value=target),
        mock.patch.object(torch.Tensor, "new_empty", _poisoned),
    ):
        return getattr(load(f"flashlab.kernels.{module}"), name)(*args)


def _poisoned(like, *shape, new_empty=torch.Tensor.new_empty, **options):
    return machine.poison(new_empty(like, *shape, **options))


@functools.cache
def load(name):
    """A copy of a module, to which `triton` is the simulator."""
    if name in language.MODULES:
        return language.MODULES[name]
    if name in AS_THEY_ARE or not name.startswith(SIMULATED):
        return importlib.import_module(name)
    top, *inside = name.split(".")
    path = Path(importlib.util.find_spec(top).origin).parent.joinpath(*inside)
    module = ModuleType(name)
    if not path.is_dir():
        tree = _AsTritonMeansIt().visit(ast.parse(path.with_suffix(".py").read_text("utf-8")))
        module.__builtins__ = vars(builtins) | {"__import__": _import, "_meant": language.MEANT}
        exec(compile(ast.fix_missing_locations(tree), f"{path}.py", "exec"), vars(module))
    return module


def _import(name, scope=None, local=None, wanted=(), level=0):
    if not wanted:
        return load(name.partition(".")[0])
    found = load(name)
    return SimpleNamespace(**{
        each: getattr(found, each) if hasattr(found, each) else load(f"{name}.{each}")
        for each in wanted
    })  # fmt: skip


class _AsTritonMeansIt(ast.NodeTransformer):
    """Inside a kernel, `//` and `%` round towards 0, nothing changes in place, and an integer has
    a tensor's methods."""

    in_kernel = False

    def visit_FunctionDef(self, node):
        self.in_kernel = any(".jit" in ast.unparse(x) for x in node.decorator_list)
        self.generic_visit(node)
        self.in_kernel = False
        return node

    def meant(self, name, *args):
        return ast.Call(ast.parse(f"_meant[{name!r}]", mode="eval").body, list(args), [])

    def visit_AugAssign(self, node):
        if not self.in_kernel:
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], self.visit(value)), node)

    def visit_BinOp(self, node):
        self.generic_visit(node)
        name = type(node.op).__name__
        if self.in_kernel and name in language.MEANT:
            return self.meant(name, node.left, node.right)
        return node

    def visit_ListComp(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Name("tuple", ast.Load()), [node], []) if self.in_kernel else node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        inverts = self.in_kernel and isinstance(node.op, ast.Invert)
        return self.meant("Invert", node.operand) if inverts else node

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if self.in_kernel and node.attr in language.MEANT:
            return self.meant(node.attr, node.value)
        return node
