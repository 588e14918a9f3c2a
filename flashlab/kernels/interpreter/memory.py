"""Block pointers, tensor descriptors and atomics, which the interpreter has only in part."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flashlab.errors import KernelFault
from flashlab.kernels.interpreter.patching import around


def install() -> None:
    around(interpreter.TensorDescHandle, "validate")(_as_a_fault)
    around(interpreter.TensorDescHandle, "materialize_pointers")(_pointers_and_mask)
    if block_pointer := getattr(interpreter, "BlockPointerHandle", None):  # gone in Triton 3.9
        around(block_pointer, "materialize_pointers")(_pointers_and_mask)
    InterpreterBuilder.create_descriptor_reduce = _descriptor_reduce
    # These order one launch after another, and the interpreter never lets two overlap.
    InterpreterBuilder.create_grid_dependency_wait = lambda builder: None
    InterpreterBuilder.create_grid_dependency_launch_dependents = lambda builder: None

    @around(InterpreterBuilder, "create_atomic_rmw")
    def _(original: Any, builder: Any, op: Any, pointers: Any, x: Any, *rest: Any) -> Any:
        if op != interpreter._ir.ATOMIC_OP.XCHG:
            return original(builder, op, pointers, x, *rest)
        bits = TensorHandle(x.data.view(f"u{x.data.itemsize}"), x.dtype)  # it swaps only integers
        before = original(builder, op, pointers, bits, *rest)
        return TensorHandle(before.data.view(x.data.dtype), x.dtype)


def _as_a_fault(original: Any, *args: Any) -> Any:
    try:
        return original(*args)
    except AssertionError as error:
        raise KernelFault(f"A GPU refuses this tensor descriptor: {error}.") from None


def _pointers_and_mask(original: Any, *args: Any) -> tuple[TensorHandle, TensorHandle]:
    # Triton 3.6 gives the mask as a bare array, where everything else takes a handle.
    pointers, mask = _as_a_fault(original, *args)
    return pointers, TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask


def _descriptor_reduce(builder: Any, kind: Any, descriptor: Any, x: Any, offsets: Any) -> None:
    name = kind.name
    if name == "ADD" and x.dtype.is_floating():
        name = "FADD"
    elif name in ("MIN", "MAX") and x.dtype.is_int_unsigned():
        name = f"U{name}"
    pointers, mask = descriptor.materialize_pointers(offsets)
    op, order = getattr(interpreter._ir.ATOMIC_OP, name), interpreter._ir.MEM_SEMANTIC.RELAXED
    builder.create_atomic_rmw(op, pointers, x, mask, order, None)
