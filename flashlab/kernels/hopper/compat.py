"""Gluon is experimental, and its names move. Whatever differs between releases is settled here."""

from typing import Any, dataclass_transform

import triton
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.core import _aggregate, base_value, builtin

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])

# TMA's copies, to shared memory and from it.
if RELEASE >= (3, 8):
    copy_in, copy_out, add_out = tma.async_load, tma.async_store, tma.async_atomic_add
else:
    copy_in, copy_out = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global

    @builtin
    def add_out(target: Any, at: Any, source: Any, _semantic: Any = None) -> None:
        at = _semantic._convert_to_ir_values(at, require_i64=False)
        add = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(add, target.handle, at, source.handle)


@builtin
def viewed(memory: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same shared memory, as something else."""
    reinterpret = getattr(memory, "reinterpret", None) or memory._reinterpret
    return reinterpret(dtype, shape, layout, _semantic=_semantic)


# Waits for the other warps of this partition.
sync_warps = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier


@gluon.jit
def await_copies_out():
    """Wait until they have landed. `tma.store_wait` waits only until their source has been read."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def fence_async_global():
    """TMA sees what ordinary stores wrote to global memory only after this."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)


@dataclass_transform()
def record(cls: type) -> Any:
    """Make a class of annotated fields into a value that kernels can build and pass around.

    A field that is `Any` may be a tuple, or None.
    """
    fields = cls.__annotations__
    cls.__annotations__ = {name: base_value if x is Any else x for name, x in fields.items()}

    def initialise(self: Any, *values: Any) -> None:
        for name, value in zip(fields, values, strict=True):
            setattr(self, name, value if isinstance(value, base_value) else gl.constexpr(value))

    initialise.__triton_builtin__ = True  # type: ignore[attr-defined]
    cls.__init__ = initialise  # type: ignore[misc]
    return _aggregate(cls)


@gluon.jit
def no_hoist(x):
    """`x`, in a way that stops the compiler from moving what depends on it out of a loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def to_words(x):
    """An operand's floats in e4m3, each four in the place of the first. The other three are unused.

    Round a loop, Triton would carry each byte in a register of its own, at three instructions each.
    """
    code: gl.constexpr = """{
        .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $5, $4;
        cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;
        mov.b32 $0, {low, high};
    }"""
    return gl.inline_asm_elementwise(code, "=r,=r,=r,=r,r,r,r,r", [x], gl.int32, True, 4)


@gluon.jit
def from_words(words):
    """The e4m3 operand that `to_words` made. This costs nothing."""
    x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.int8, True, 4)
    return x.to(gl.float8e4nv, bitcast=True)
