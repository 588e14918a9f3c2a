"""Replace a part of Triton, and make the values that its interpreter works with."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which is given the original first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return replace


def plain(x: Any) -> Any:
    """A compile-time constant as a Python value. The interpreter holds them in either form."""
    return x.value if isinstance(x, tl.constexpr) else x


def tensor(data: Any, dtype: Any, shape: Any = ()) -> Any:
    """A Triton tensor of this shape. A scalar's data has one element, and no fewer dimensions."""
    data = np.asarray(data, interpreter._get_np_dtype(dtype)).reshape(shape or 1)
    kind = tl.block_type(dtype, list(shape)) if shape else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def shape_of(x: Any) -> tuple[int, ...]:
    return tuple(map(plain, x.shape))
