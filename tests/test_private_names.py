"""What flashlab assumes of torch's and Triton's internals, one test each, and where it may."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from flashlab import torch_private
from flashlab.kernels import blame, runtime, worker
from flashlab.workbench import whose_fault
from tests.notebook_files import ROOT

aten = torch.ops.aten
X = torch.ones(2, 2)

# For each library: what counts as private, and the only places in the package that may use it.
PRIVATE = {
    "torch": (
        r"^torch[\w.]*\._(?!_)|\._(cdata|version|schema|op_dk|is_zerotensor|current_level)$",
        ("torch_private.py",),
    ),
    "Triton's interpreter": (
        r"^triton\.runtime\.interpreter\b|\.handle\.data$",
        ("kernels/interpreter/",),
    ),
    "the rest of Triton": (
        r"^triton\.(runtime|compiler|backends|language\.core)\b(?!\.errors)|^triton[\w.]*\._(?!_)",
        (
            "kernels/interpreter/",
            "kernels/stand_in/",
            "kernels/worker/",
            "kernels/autotuning.py",
            "kernels/compile.py",
            "kernels/recorded.py",
            "kernels/hopper/compat.py",
            "kernels/launch.py",
        ),
    ),
}


def dotted_names(source):
    """All that a module imports, and each chain of attributes, with imported names spelled out."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
    chains = (ast.unparse(x).partition(".") for x in nodes if isinstance(x, ast.Attribute))
    return {*imported.values(), *(f"{imported.get(a, a)}.{rest}" for a, _, rest in chains)}


@pytest.fixture(scope="module")
def names_by_file():
    package = ROOT / "flashlab"
    return {
        path.relative_to(package).as_posix(): dotted_names(path.read_text(encoding="utf-8"))
        for path in package.rglob("*.py")
    }


@pytest.mark.parametrize("library", PRIVATE)
def test_private_names_are_used_only_in_their_places(names_by_file, library):
    pattern, places = PRIVATE[library]
    uses = [(f, n) for f, names in names_by_file.items() for n in names if re.search(pattern, n)]
    assert [(file, name) for file, name in uses if not file.startswith(places)] == []
    assert [place for place in places if not any(f.startswith(place) for f, _ in uses)] == []


def test_importing_flashlab_looks_up_none_of_torchs():
    script = """
import sys, torch
called = set()
sys.setprofile(lambda frame, *_: called.add((frame.f_globals["__name__"], frame.f_code.co_name))
               if "torch_private" in frame.f_code.co_filename else None)
import flashlab
assert called == {("flashlab.torch_private", "<module>")}, called
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.triton
def test_the_modules_and_functions_that_blame_goes_by_exist():
    def defined(module):
        source = inspect.getsource(importlib.import_module(module))
        return {x.name for x in ast.parse(source).body if isinstance(x, ast.FunctionDef)}

    assert [name for name in whose_fault._WATCHING if not importlib.util.find_spec(name)] == []
    for module, function in blame._LAUNCHING:
        assert function in worker.call("interpret", defined, module)


class Noting(torch_private.dispatch_mode_class()):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_torch_says_when_a_transform_or_forward_mode_is_active():
    seen = [torch_private.transforming()]
    torch.vmap(lambda x: seen.append(torch_private.transforming()) or x)(X)
    with forward_ad.dual_level():
        seen.append(torch_private.transforming())
    assert seen == [False, True, True]


def test_torch_says_which_gradients_are_batched():
    x, seen = X.clone().requires_grad_(), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(torch_private.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, X[None], is_grads_batched=True)
    assert seen == [False, True]


def test_torch_says_which_zeros_have_no_memory():
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(2))
    assert not torch_private.is_zero_tensor(torch.zeros(2))


def test_torch_counts_changes_in_place():
    x = X.clone()
    before = torch_private.version(x)
    x[0] = 2
    assert torch_private.version(x) > before


def test_torch_asserts_on_a_device_with_a_message():
    torch_private.assert_async(torch.tensor(True), "sound")
    with pytest.raises(RuntimeError, match="unsound"):
        torch_private.assert_async(torch.tensor(False), "unsound")


def test_torch_walks_nested_containers():
    assert torch_private.tree_leaves([1, {"a": (2, "b")}]) == [1, 2, "b"]
    assert torch_private.tree_map_only(int, str, [1, {"a": 2.0}]) == ["1", {"a": 2.0}]


def test_torch_keeps_one_storage_object_for_as_long_as_the_memory_lives():
    x = X.clone()
    storage = weakref.ref(x.untyped_storage())
    assert x[1].untyped_storage() is storage()
    del x
    assert storage() is None


def test_torch_lists_dispatch_modes_and_sets_them_aside():
    with Noting() as outer, Noting() as inner:
        assert torch_private.dispatch_modes() == [outer, inner]
        with torch_private.without_dispatch_modes():
            assert torch_private.dispatch_modes() == []


def test_torch_can_hide_an_operation_from_a_dispatch_mode():
    with Noting() as mode:
        X.neg()
        with torch_private.unseen_by_dispatch_modes():
            X.exp()
    assert mode.ops == [aten.neg.default]


def test_torch_lets_a_dispatch_mode_leave_the_compiler_unloaded():
    assert not hasattr(Noting.__torch_dispatch__, "__wrapped__")
    assert "_should_skip_dynamo" in vars(Noting.__mro__[-2])


def test_torch_lists_function_modes_and_sets_the_innermost_aside():
    with TorchFunctionMode() as outer, TorchFunctionMode() as inner:
        assert torch_private.function_modes()[-2:] == [outer, inner]
        with torch_private.without_innermost_function_mode():
            assert torch_private.function_modes()[-1] is outer


def test_torch_can_treat_a_subclass_as_a_plain_tensor():
    x = X.as_subclass(type("Subclass", (torch.Tensor,), {}))
    with torch_private.as_plain_tensors():
        assert type(x + 1) is torch.Tensor


def test_torch_breaks_a_composite_operation_into_simpler_ones():
    assert torch_private.is_composite(aten.matmul.default)
    assert not torch_private.is_composite(aten.mm.default)
    with torch.inference_mode(), Noting() as mode:
        torch_private.run_composite(aten.matmul.default, X, X)
    assert mode.ops == [aten.mm.default]


def test_torch_says_which_operands_an_operation_writes():
    out = X.clone()
    assert torch_private.written_by(aten.add.Tensor, (out, X), {}) == []
    assert torch_private.written_by(aten.add_.Tensor, (out, X), {})[0] is out
    assert torch_private.written_by(aten.add.out, (X, X), {"out": out})[0] is out


def test_torch_has_a_switch_for_donated_buffers():
    with torch_private.reusable_backward():
        assert torch._functorch.config.donated_buffer is False


# What is wrapped, called by position or known by its frame, and the parameters that it begins with.
SIGNATURES = {
    "interpreter:GridExecutor": "fn arg_names grid",
    "interpreter:GridExecutor.__call__": "self",
    "interpreter:InterpretedFunction.__call__": "self",
    "interpreter:GridExecutor._init_args_hst": "self args_dev kwargs",
    "interpreter:InterpreterBuilder.create_atomic_rmw": "self rmwOp ptr val mask",
    "interpreter:InterpreterBuilder.create_barrier": "self",
    "interpreter:InterpreterBuilder.create_dot": "self a b d input_precision",
    "interpreter:InterpreterBuilder.create_masked_load": "self ptrs mask other",
    "interpreter:InterpreterBuilder.set_grid_dim": "self nx ny nz",
    "interpreter:InterpreterBuilder.set_grid_idx": "self x y z",
    "interpreter:ReduceScanOpInterface.apply": "self input",
    "interpreter:TensorDescHandle.materialize_pointers": "self offsets",
    "interpreter:TensorHandle": "data dtype",
    "interpreter:_get_np_dtype": "tt_dtype",
    "interpreter:_implicit_cvt": "arg",
    "interpreter:_patch_lang": "fn",
    "interpreter:_tuple_create": "arg contents",
    "interpreter:_unwrap_tensor": "t",
    "jit:JITFunction.run": "self args grid warmup",
    "jit:KernelParam": "num param do_not_specialize do_not_specialize_on_alignment",
    "jit:mangle_type": "arg specialize",
    "autotuner:Autotuner._bench": "self args config",
    "autotuner:Autotuner.prune_configs": "self kwargs",
}


def parameters(name):
    return list(inspect.signature(pkgutil.resolve_name(f"triton.runtime.{name}")).parameters)


@pytest.mark.triton
@pytest.mark.parametrize("name", SIGNATURES)
def test_triton_has(name):
    expected = SIGNATURES[name].split()
    found = worker.call("compile", parameters, name)  # where nothing is patched
    assert found[: len(expected)] == expected


@pytest.mark.triton
def test_tritons_interpreter_reaches_memory_through_four_functions():
    from triton.runtime import interpreter

    calls = set(re.findall(r"\b_interpreter\.([a-z_]+)\(", inspect.getsource(interpreter)))
    assert calls == {"load", "store", "atomic_rmw", "atomic_cas"}


@pytest.mark.triton
def test_tritons_interpreter_wraps_errors_in_one_that_blame_knows():
    from triton.runtime.errors import InterpreterError

    error = InterpreterError("outer")
    error.__cause__ = ValueError("inner")
    assert blame.unwrapped(error) is error.__cause__


@pytest.mark.triton
def test_triton_runs_compiled_code_with_the_arguments_that_launch_gives_it():
    from triton.runtime import jit

    call = (
        "kernel.run(grid_0, grid_1, grid_2, stream, kernel.function, kernel.packed_metadata, "
        "launch_metadata, knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook, "
        "*bound_args.values())"
    )
    source = " ".join(inspect.getsource(jit).split())
    assert call in source
    assert "stream = driver.active.get_current_stream(device)" in source


@pytest.mark.triton
@pytest.mark.back_end
def test_triton_encodes_descriptors_and_then_makes_the_one_call_that_replay_keeps():
    from triton.backends.nvidia import driver

    assert inspect.getsource(driver.CudaLauncher.__call__).count("self.launch(") == 1
    wrapped = driver.wrap_handle_tensordesc(print, {0: "tensordesc<fp16[16, 16]>"}, None)
    assert inspect.getclosurevars(wrapped).nonlocals["launcher"] is print


@pytest.mark.triton
def test_tritons_launch_hook_is_empty_until_a_profiler_listens():
    from triton import knobs

    assert knobs.runtime.launch_enter_hook.calls == []


@pytest.mark.triton
def test_tritons_autotuner_keeps_what_it_was_given():
    runtime.require()
    import triton

    from flashlab.kernels.fp8.long_sum import long_sum_kernel
    from flashlab.kernels.worker.serialize import _tuner_options

    tuner = triton.autotune([triton.Config({})], ["terms"], reset_to_zero=["OUT"])(long_sum_kernel)
    options = _tuner_options(tuner)
    assert (options["key"], options["reset_to_zero"]) == (["terms"], ["OUT"])
    assert (tuner.base_fn, tuner.arg_names[0], tuner.cache) == (long_sum_kernel.fn, "A", {})


def target_of_the_active_driver():
    import triton

    with runtime.override_target(86):
        return triton.runtime.driver.active.get_current_target().arch


@pytest.mark.triton
def test_triton_takes_a_stand_in_for_its_driver():
    assert worker.call("compile", target_of_the_active_driver) == 86


def fields_of_a_record():
    from flashlab.kernels.hopper.ring import Ring

    return Ring.__triton_aggregate__, list(inspect.signature(Ring.wait.fn).parameters)


@pytest.mark.triton
def test_triton_makes_an_aggregate_of_a_class():
    assert worker.call("compile", fields_of_a_record) == (True, ["self", "n"])
