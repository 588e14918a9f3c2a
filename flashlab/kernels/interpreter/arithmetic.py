"""Where numpy's arithmetic is not a GPU's: NaN, booleans, fma, and casts out of range."""

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flashlab.errors import KernelFault
from flashlab.kernels.interpreter.patching import around


def install() -> None:
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options,
        # Each integer operation would be done again in 64 bits, for an assertion that is dropped.
        sanitize_overflow=builder.options.debug,
        allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
    )
    InterpreterBuilder.binary_op = _binary
    # Of a number and NaN, a GPU takes the number.
    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)

    @around(InterpreterBuilder, "create_fma")
    def _(original: Any, builder: Any, x: Any, y: Any, z: Any) -> TensorHandle:
        if z.data.dtype != np.float32:
            return original(builder, x, y, z)
        exact = x.data.astype(np.float64) * y.data  # numpy would round the product as well
        return TensorHandle((exact + z.data).astype(np.float32), z.dtype.scalar)

    def by_zero(original: Any, builder: Any, a: Any, b: Any) -> TensorHandle:
        result = original(builder, a, b)  # numpy gives 0, on which a kernel could come to rely
        if b.data.all():
            return result
        return TensorHandle(np.where(b.data, result.data, ~np.zeros_like(result.data)), a.dtype)

    for name in "create_idiv", "create_srem", "create_urem":
        around(InterpreterBuilder, name)(by_zero)

    @around(InterpreterBuilder, "create_clampf")
    def _(original: Any, builder: Any, x: Any, low: Any, high: Any, nans: Any) -> TensorHandle:
        if nans == tl.PropagateNan.NONE:
            return builder.create_minnumf(builder.create_maxnumf(x, low), high)
        return original(builder, x, low, high, nans)

    @around(interpreter.ReduceOps, "min_max")
    def _(original: Any, op: Any, x: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        largest = val_reduce_op in (np.max, np.nanmax)
        extreme = (np.fmax if largest else np.fmin).reduce

        def place(data: np.ndarray, **how: Any) -> np.ndarray:  # numpy refuses a row of NaN
            return np.argmax(data == extreme(data, how["axis"], keepdims=True), **how)

        return original(op, x, extreme, idx_reduce_op and place)

    @around(InterpreterBuilder, "cast_impl")
    def _(original: Any, builder: Any, x: Any, dtype: Any) -> TensorHandle:
        target = interpreter._get_np_dtype(dtype)
        if x.data.dtype.kind == "f" and target.kind in "iu" and target.itemsize >= 4:
            return TensorHandle(saturated(np.trunc(x.data), target), dtype.scalar)
        return original(builder, x, dtype)

    @around(InterpreterBuilder, "create_gather")
    def _(original: Any, builder: Any, source: Any, indices: Any, axis: int) -> TensorHandle:
        size = source.data.shape[axis]
        if len(outside := indices.data[(indices.data < 0) | (indices.data >= size)]):
            raise KernelFault(f"tl.gather is given the index {outside[0]} on an axis of {size}.")
        return original(builder, source, indices, axis)


def saturated(whole: np.ndarray, dtype: Any) -> np.ndarray:
    """Floats as integers: the nearest that there is, and 0 for NaN."""
    limits, whole = np.iinfo(dtype), np.nan_to_num(whole.astype(np.float64))
    result = whole.clip(limits.min, limits.max).astype(dtype)
    result[whole >= limits.max] = limits.max  # which, in 64 bits, no float is
    return result


def _binary(builder: Any, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
    if a.data.dtype == bool and b.data.dtype == bool:  # integers of one bit, so 1 + 1 is 0
        return TensorHandle((op(a.data.view(np.int8), b.data.view(np.int8)) & 1) != 0, tl.int1)
    result = op(a.data, b.data)
    if result.dtype == bool:  # the interpreter would give a comparison its operands' dtype
        return TensorHandle(result, tl.int1)
    dtype = a.dtype.scalar
    return TensorHandle(result.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)
