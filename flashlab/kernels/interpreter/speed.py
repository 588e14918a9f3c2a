"""Remember what the interpreter would work out again at nearly every operation."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from flashlab.kernels.interpreter.patching import around, plain


def install() -> None:
    dtypes: dict[str, np.dtype] = {}
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    @around(interpreter, "_get_np_dtype")
    def _(original: Any, dtype: Any) -> np.dtype:
        if dtype.name not in dtypes:
            dtypes[dtype.name] = original(dtype)
        return dtypes[dtype.name]

    @around(tl.block_type, "__init__")
    def _(original: Any, self: Any, element_ty: Any, shape: Any) -> None:
        sizes = list(map(plain, shape)) if isinstance(shape, list | tl.tuple) else [None]
        if not isinstance(element_ty, tl.dtype) or any(type(n) is not int for n in sizes):
            return original(self, element_ty, shape)
        if (key := (element_ty.name, *sizes)) not in blocks:
            original(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    @around(tl.tensor, "__init__")
    def _(original: Any, self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            original(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)
