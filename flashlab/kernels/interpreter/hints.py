"""Hold a kernel to its promises. The compiler takes them on trust, and acts on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from flashlab.errors import KernelFault
from flashlab.kernels.interpreter.patching import plain

_TRUST = "The compiler relies on such a hint, so on a GPU a false one can give wrong results."


def assume(cond: Any) -> None:
    if not np.all(cond.handle.data if isinstance(cond, tl.tensor) else plain(cond)):
        raise KernelFault(f"What tl.assume is told is false here. {_TRUST}")


def multiple_of(input: Any, values: Any) -> Any:
    """Of a block, this speaks only of the first in each run of consecutive values."""
    if (found := _numbers(input, values)) is None:
        return input
    data, unit, divisors = found
    follows = [np.diff(data, axis=i, prepend=data.take([0], i)) == unit for i in range(data.ndim)]
    axis = max(range(data.ndim), key=lambda i: (follows[i].sum(), i))  # the contiguous one
    starts = data[~np.any(follows, 0)]
    if len(wrong := starts[starts % divisors[axis] != 0]):
        what = "an address that is none" if input.dtype.is_ptr() else wrong[0]
        raise KernelFault(
            f"tl.multiple_of promises a multiple of {divisors[axis]}, and is given {what}. {_TRUST}"
        )
    return input


def _in_groups(name: str, promise: str, step: int) -> Callable[..., Any]:
    def hint(input: Any, values: Any) -> Any:
        if (found := _numbers(input, values)) is None:
            return input
        data, unit, sizes = found
        for axis, size in enumerate(sizes):
            steps = np.moveaxis(np.diff(data, axis=axis), axis, 0)
            inside = np.arange(1, data.shape[axis]) % size != 0
            if (steps[inside] != step * unit).any():
                raise KernelFault(
                    f"tl.{name} promises groups of {size} {promise} values, and this block does "
                    f"not have them. {_TRUST}"
                )
        return input

    return hint


max_contiguous = _in_groups("max_contiguous", "consecutive", 1)
max_constancy = _in_groups("max_constancy", "equal", 0)


def _numbers(x: Any, values: Any) -> tuple[np.ndarray, int, list[int]] | None:
    """Its integers, the step between neighbours, and a hint for each axis. None if it has none."""
    if not isinstance(x, tl.tensor) or x.dtype.is_floating():
        return None
    values = plain(values)
    hints = list(map(plain, values if isinstance(values, tuple | list | tl.tuple) else [values]))
    if len(hints) != x.handle.data.ndim or not all(isinstance(n, int) for n in hints):
        raise KernelFault("A hint takes one tl.constexpr integer for each axis of its block.")
    unit = max(x.dtype.element_ty.primitive_bitwidth // 8, 1) if x.dtype.is_ptr() else 1
    return x.handle.data.astype(np.int64), unit, [max(n, 1) for n in hints]
