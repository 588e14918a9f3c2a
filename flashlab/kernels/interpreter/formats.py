"""bfloat16 and FP8, which numpy lacks and the interpreter gets wrong."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flashlab.kernels.interpreter.patching import around

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def install() -> None:
    _mend_bfloat16()
    _mend_fp8()


def _mend_fp8() -> None:
    @around(InterpreterBuilder, "cast_impl")
    def _(original: Any, builder: Any, x: Any, dtype: Any) -> TensorHandle:
        if dtype.scalar.is_fp8():  # as for a constant, which would be cut down to a whole number
            return builder.create_fp_to_fp(x, dtype, interpreter._ir.ROUNDING_MODE.RTNE)
        return original(builder, x, dtype)

    # The interpreter's own rounding breaks ties upwards, loses its carry and does not saturate.
    @around(interpreter, "_convert_float")
    def _(original: Any, data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.name in _FP8:
            wide = torch.tensor(data).view(_FP8[source.name]).float().numpy()
        elif target.name in _FP8 and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            wide = _widen(TensorHandle(data, source)).data
        else:
            return original(data, source, target, rounding)
        if fp8 := _FP8.get(target.name):
            largest = torch.finfo(fp8).max
            return torch.tensor(wide).clamp(-largest, largest).to(fp8).view(torch.uint8).numpy()
        if target.is_bf16():
            return _narrow(TensorHandle(wide, tl.float32)).data
        return wide.astype(interpreter._get_np_dtype(target))


# numpy has no bfloat16, so the interpreter keeps its bits in uint16, and then computes with those
# as if they were integers. Here each operation runs in float32 and its result is rounded.


def _is_bfloat16(x: Any) -> bool:
    return isinstance(x, TensorHandle) and x.data.dtype == np.uint16 and x.dtype.scalar.is_bf16()


def _widen(x: Any) -> Any:
    if not _is_bfloat16(x):
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(x: TensorHandle) -> TensorHandle:
    """To the nearest bfloat16, ties to even."""
    wide = x.data.astype(np.float32)
    bits = wide.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(wide), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _mend_bfloat16() -> None:
    def elementwise(original: Any, builder: Any, *args: Any) -> TensorHandle:
        if not any(map(_is_bfloat16, args)):
            return original(builder, *args)
        result = original(builder, *map(_widen, args))
        return result if result.data.dtype == bool else _narrow(result)

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        around(InterpreterBuilder, name)(elementwise)

    @around(InterpreterBuilder, "create_dot")
    def _(original: Any, builder: Any, a: Any, b: Any, acc: Any, *rest: Any) -> TensorHandle:
        result = original(builder, _widen(a), _widen(b), _widen(acc), *rest)
        return _narrow(result) if _is_bfloat16(acc) else result

    @around(InterpreterBuilder, "cast_impl")
    def _(original: Any, builder: Any, x: Any, dtype: Any) -> TensorHandle:
        if dtype.scalar.is_bf16():
            return _narrow(_widen(x))
        return original(builder, _widen(x), dtype)

    @around(InterpreterBuilder, "create_fp_to_fp")
    def _(original: Any, builder: Any, x: Any, dtype: Any, rounding: Any) -> TensorHandle:
        if dtype.scalar.is_bf16() and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            is_fp8 = x.dtype.scalar.is_fp8()
            return _narrow(original(builder, x, tl.float32, None) if is_fp8 else x)
        if _is_bfloat16(x) and dtype.scalar.is_fp16():
            return builder.cast_impl(x, dtype)
        return original(builder, x, dtype, rounding)

    InterpreterBuilder.get_bf16 = lambda builder, value: _narrow(builder.get_fp32(value))

    @around(InterpreterBuilder, "create_atomic_rmw")
    def _(
        original: Any, builder: Any, op: Any, pointers: Any, x: Any, mask: Any, *rest: Any
    ) -> Any:
        if not _is_bfloat16(x) or op != interpreter._ir.ATOMIC_OP.FADD:
            return original(builder, op, pointers, x, mask, *rest)
        before, waiting = np.zeros(x.data.shape, np.uint16), np.flatnonzero(mask.data)
        while len(waiting):  # lanes that share an address take turns
            first = np.unique(pointers.data.flat[waiting], return_index=True)[1]
            lanes, waiting = waiting[first], np.delete(waiting, first)
            at, term = (TensorHandle(y.data.flat[lanes], y.dtype) for y in (pointers, x))
            old = builder.create_atomic_cas(at, term, term, *rest)  # which only reads
            builder.create_atomic_cas(at, old, builder.create_fadd(old, term), *rest)
            before.flat[lanes] = old.data
        return TensorHandle(before, tl.bfloat16)

    def over_axis(original: Any, op: Any, tensors: Any) -> Any:
        if not any(_is_bfloat16(x.handle) for x in tensors):
            return original(op, tensors)
        results = original(op, tuple(_retyped(x, _widen(x.handle)) for x in tensors))
        results = results if isinstance(results, list | tuple) else [results]
        return [
            _retyped(y, _narrow(y.handle)) if _is_bfloat16(x.handle) else y
            for x, y in zip(tensors, results, strict=True)
        ]

    around(interpreter.ReduceOps, "apply_impl")(over_axis)
    around(interpreter.ScanOps, "apply_impl")(over_axis)


def _retyped(x: Any, handle: TensorHandle) -> Any:
    """A Triton tensor of `x`'s shape, holding `handle`."""
    if handle is x.handle:
        return x
    dtype = tl.block_type(handle.dtype, list(x.type.shape)) if x.type.is_block() else handle.dtype
    return tl.tensor(handle, dtype)
