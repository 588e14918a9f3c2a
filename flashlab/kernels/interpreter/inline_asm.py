"""Inline assembly, where it is one PTX instruction of float32 arithmetic."""

import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from triton.runtime import interpreter

from flashlab.errors import InterpreterLimit

_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "mov": np.positive,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_ONE = re.compile(
    r"[\s{]*(\w+)(?:\.(?:approx|full|rn|ftz))*\.[fb]32\s+\$0((?:\s*,\s*\$\d)+)\s*;[\s}]*"
)


def install() -> None:
    interpreter.InterpreterBuilder.create_inline_asm = _run


def _run(builder: Any, asm: str, _: str, args: Any, kinds: Any, is_pure: bool, pack: int) -> Any:
    if asm.startswith("griddepcontrol"):  # Triton 3.6's `gdc_wait`; launches never overlap here
        return types.SimpleNamespace(get_result=lambda place: None)
    found = _ONE.fullmatch(asm)
    dtypes = [*(x.dtype for x in args), *kinds]
    if not (found and found[1] in _INSTRUCTIONS and all(x.scalar.is_fp32() for x in dtypes)):
        raise InterpreterLimit(
            "The interpreter runs inline assembly only if it is one instruction of float32 "
            "arithmetic, such as ex2.approx.f32."
        )
    operands = [args[int(n) - 1].data.astype(np.float64) for n in re.findall(r"\d", found[2])]
    data = _INSTRUCTIONS[found[1]](*operands).astype(np.float32)
    result = interpreter.TensorHandle(data, kinds[0].scalar)
    return types.SimpleNamespace(get_result=lambda place: result)
