"""As much of Triton's and Gluon's languages as the kernels use. A scalar is a Python number."""

import functools
import math
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from tests.kernels.simulator import machine
from tests.kernels.simulator.machine import Shared, here


@dataclass
class Pointer:
    memory: Tensor  # flat, from a tensor's first entry to its last
    at: object = 0

    def __add__(self, offset):
        return Pointer(self.memory, self.at + offset)

    def __sub__(self, offset):
        return self + -offset

    def where(self, mask, *others):
        at, mask, *others = torch.broadcast_tensors(*map(torch.as_tensor, (self.at, mask, *others)))
        assert ((at[mask] >= 0) & (at[mask] < len(self.memory))).all(), "out of range"
        return at[mask].long(), mask, *others


@dataclass
class TensorDescriptor:
    base: Tensor
    shape: list
    strides: list
    block_shape: list
    layout = None
    load, store = machine.read_tile, machine.write_tile
    dtype = property(lambda self: self.base.dtype)

    @property
    def block_type(self):
        nbytes = math.prod(self.block_shape) * self.base.element_size()
        return SimpleNamespace(shape=self.block_shape, nbytes=nbytes)


def argument(x):
    if isinstance(x, Tensor):
        span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        return Pointer(x.as_strided([span], [1]))
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(argument, x))
    return x


def launch(kernel, programs, like, tiles, *args, **options):
    machine.launch(kernel, programs, argument(args))


def plain(x):
    return x.item() if isinstance(x, Tensor) and not x.ndim else x


def load(pointer, mask=True, other=0, volatile=False):
    at, mask = pointer.where(mask)
    found = torch.full(mask.shape, other, dtype=pointer.memory.dtype)
    found[mask] = pointer.memory[at]
    return plain(found)


def store(pointer, value, mask=True):
    at, mask, value = pointer.where(mask, value)
    pointer.memory[at] = value[mask].to(pointer.memory.dtype)


def atomic(change):
    def apply(pointer, value, sem):
        machine.poll()
        store(pointer, change(before := load(pointer), value))
        return before

    return apply


def elementwise(function):
    return lambda *args: plain(function(*map(torch.as_tensor, args)))


def reduction(function):
    def reduce(x, axis=None):
        return plain((function(x.flatten(), 0) if axis is None else function(x, axis)).to(x.dtype))

    return reduce


def cast(x, dtype):
    if isinstance(x, Tensor):
        return x.to(dtype)
    if dtype == torch.uint32:
        return x % 2**32
    return float(x) if dtype.is_floating_point else int(x)


def truncating(a, b):
    return elementwise(functools.partial(torch.div, rounding_mode="trunc"))(a, b)


def assembly(text, constraints, args, dtype, is_pure, pack):
    if text.startswith("rcp."):
        return 1 / args[0]
    assert text.startswith("shl.b32 $0, $2, 16;")
    return args[0].to(dtype)


def constexpr(x):
    """Something that is `x`, and has it as its `value`."""
    kind = int if isinstance(x, int) else type(x)
    return x if x is None else type("constexpr", (kind,), {"value": x})(x)


def jit(function=None, **options):
    return function or jit


def nothing(*args, **kwargs):
    """A layout, or whatever else has no meaning here."""


def init_barrier(memory, count):
    memory.barriers[memory.data.storage_offset()] = machine.Barrier(count)


MEANT = {
    "FloorDiv": truncating,
    "Mod": lambda a, b: a - truncating(a, b) * b,
    "Invert": lambda x: not x if isinstance(x, bool) else ~x,
    "to": lambda x: functools.partial(cast, x),
    "primitive_bitwidth": lambda dtype: 8 * dtype.itemsize,
    "type": lambda x: SimpleNamespace(layout=None),
}

LAYOUTS = "Blocked", "Slice", "DotOperand", "NVMMADistributed", "NVMMAShared", "SwizzledShared"
DTYPES = "float32", "float16", "bfloat16", "int32", "int64", "uint32"
gl = SimpleNamespace(
    **{f"{name}Layout": nothing for name in LAYOUTS},
    **{name: getattr(torch, name) for name in DTYPES},
    **{
        name: elementwise(getattr(torch, name))
        for name in ("abs", "exp", "exp2", "log", "log2", "where", "minimum", "maximum")
    },
    tensor=object,
    shared_memory_descriptor=object,
    constexpr=constexpr,
    static_range=range,
    to_tensor=lambda x: x,
    program_id=lambda axis: here.partition.program,
    num_programs=lambda axis: here.partition.programs,
    num_warps=nothing,
    arange=lambda start, stop, layout=None: torch.arange(start, stop, dtype=torch.int32),
    zeros=lambda shape, dtype, layout=None: torch.zeros(shape, dtype=dtype),
    full=lambda shape, value, dtype, layout=None: torch.full(shape, value, dtype=dtype),
    zeros_like=torch.zeros_like,
    full_like=torch.full_like,
    convert_layout=lambda x, layout, assert_trivial=False: x,
    split=lambda x: x.unbind(-1),
    join=lambda a, b: torch.stack([a, b], -1),
    cdiv=lambda a, b: truncating(a + b - 1, b),
    fma=lambda a, b, c: a * b + c,
    sum=reduction(torch.sum),
    max=reduction(torch.amax),
    cumsum=lambda x: x.cumsum(0),
    reduce_or=lambda x, axis: functools.reduce(operator.or_, x.tolist()),
    load=load,
    store=store,
    atomic_add=atomic(operator.add),
    atomic_xchg=atomic(lambda before, value: value),
    inline_asm_elementwise=assembly,
    allocate_shared_memory=lambda dtype, shape, layout: Shared(
        machine.poison(torch.empty(shape, dtype=dtype))
    ),
    warp_specialize=machine.warp_specialize,
)
gluon = SimpleNamespace(jit=jit, constexpr_function=jit, language=gl)


class Tiles(NamedTuple):
    block_q: int
    block_k: int
    num_warps: int
    num_stages: int


MODULES = {
    "triton": SimpleNamespace(jit=jit, language=gl),
    "triton.experimental": SimpleNamespace(gluon=gluon),
    "triton.experimental.gluon": gluon,
    "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(TensorDescriptor=TensorDescriptor),
    "triton.tools.tensor_descriptor": SimpleNamespace(TensorDescriptor=TensorDescriptor),
    "triton.experimental.gluon.language.nvidia.hopper": SimpleNamespace(
        fence_async_shared=nothing,
        warpgroup_mma=machine.mma,
        warpgroup_mma_wait=machine.mma_wait,
        tma=SimpleNamespace(store_wait=machine.store_wait),
        mbarrier=SimpleNamespace(
            MBarrierLayout=nothing,
            init=init_barrier,
            invalidate=lambda x: x.barriers.pop(x.data.storage_offset()),
            arrive=lambda x: x.barrier.arrive(),
            expect=lambda x, nbytes: x.barrier.arrive(1, nbytes),
            wait=lambda x, parity: x.barrier.wait(parity),
        ),
    ),
    "flashlab.kernels.launch": SimpleNamespace(launch=launch, Tiles=Tiles),
    "flashlab.kernels.hopper.compat": SimpleNamespace(
        copy_in=machine.copy_in,
        copy_out=machine.copy_out,
        add_out=functools.partial(machine.copy_out, add=True),
        await_copies_out=machine.await_copies_out,
        viewed=lambda x, dtype, shape, layout: Shared(x.data.view(dtype).view(shape)),
        sync_warps=nothing,
        fence_async_global=nothing,
        no_hoist=lambda x: x,
        to_words=lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn),
        from_words=lambda x: x,
        record=dataclass,
    ),
}
