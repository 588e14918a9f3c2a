"""Explain an error in a Triton kernel. Most are PyTorch's habits, which a kernel does not have."""

import ast
import re

from torch import Tensor

from flashlab.kernels import blame
from flashlab.workbench.translating import operands, torch_errors
from flashlab.workbench.translating.failed_step import Step, failed_step

_LAUNCH = "GridExecutor.__call__"
# By the name that a block, or `tl`, lacks.
_IN_PLACE_OF = {
    **dict.fromkeys(("mT", "t", "transpose"), "tl.trans(x)"),
    **dict.fromkeys(("masked_fill", "masked_fill_"), "tl.where(hidden, value, x)"),
    **dict.fromkeys(("matmul", "mm", "dot"), "tl.dot(x, y)"),
    **dict.fromkeys(("maximum", "minimum"), "tl.{}(x, y)"),
    "float": "x.to(tl.float32)",
    "half": "x.to(tl.float16)",
    "unsqueeze": "x[:, None] or x[None, :]",
    "amax": "tl.max(x, axis)",
    "inf": 'float("inf")',
    "ones": "tl.full(shape, 1, dtype)",
}
# By Triton's words. `{0}` is the first thing that the pattern captures.
_BY_MESSAGE = {
    r"'function' object is not subscriptable": (
        "Only a kernel can be launched with [grid], so check that @triton.jit is above its def."
    ),
    r"arange's arguments must be of type tl.constexpr": (
        "Both ends of a tl.arange are fixed at compile time: mark the size `: tl.constexpr` in "
        "the signature, pass it straight in, and add any start afterwards."
    ),
    r"'int' object has no attribute 'to'": (
        "A compile-time constant has no methods, and an integer argument that happens to be 1 is "
        "compiled as one. tl.cast(x, dtype) takes either kind."
    ),
    r"Block pointers have been removed": (
        "This Triton has no block pointers. Make the addresses yourself, as in "
        "tl.load(x_ptr + rows[:, None] * stride + cols[None, :], mask=rows[:, None] < n, "
        'other=0.0), with rows = start + tl.arange(0, block). Lesson 07, "Block pointers", '
        "translates each part."
    ),
    r"must be a power of 2": (
        "Every side of a block is a power of two. Round the size up with triton.next_power_of_2 in "
        "the launcher, and mask the spare lanes."
    ),
    r"^(load|store)\(\) got multiple values for argument 'mask'|if pointer argument is not a bl": (
        "The first argument is all the addresses, pointer and offsets added: x_ptr + offsets."
    ),
    r"Unsupported ptr type": "This takes an address first: a pointer argument, plus offsets.",
    r"unexpected keyword argument 'keepdims?'": "Triton spells that keyword keep_dims.",
    r"unexpected keyword argument 'dim'": "Triton calls that keyword axis.",
    r"for \*\*.*'tensor'": "A kernel's values have no **: write x * x, tl.sqrt(x) or tl.exp2(x).",
    r"Expected dtype .* but got int|exceeds dtype primitive_bitwidth": (
        "This function takes floats, and was given a whole number: multiply it by 1.0 first."
    ),
    r"for @=?: 'tensor'": "A kernel has no @: multiply two tiles with tl.dot(a, b).",
    r"'torch.dtype' object": "A kernel takes Triton's dtypes, such as tl.float32, and not torch's.",
    r"Both operands must be same dtype": (
        "tl.dot needs one dtype on both sides: convert one of them, as in p.to(v.dtype)."
    ),
    r"rank mismatch: TensorDescriptor|expected \d+ offsets": (
        "A descriptor has one stride, one side of its block and one index for each axis of the "
        "tensor that it describes. For one head of a (heads, n, d) tensor, the block is "
        "[1, rows, d] and the indices are [head, first_row, 0]."
    ),
    r"'tensor' object does not support item": "A block cannot be changed in part: use tl.where.",
    r"unsupported tensor index: Ellipsis": "A kernel has no `...`: write x[:, None].",
}


def translate(error: BaseException) -> str:
    """One line on what a function raised, or nothing if the evidence points nowhere."""
    stack, cause = blame.frames(error), blame.unwrapped(error)
    callers = [frame.f_code.co_qualname for frame in stack]
    if "InterpretedFunction.__call__" in callers and _LAUNCH not in callers:
        return "A kernel was called like a plain function: launch it as kernel[grid](...)."
    step = failed_step(error) if _LAUNCH in callers else None
    if step and stack.index(step.frame) < callers.index(_LAUNCH):
        step = None  # no line of the kernel had run
    if step and (foreign := _foreign(step)):
        return foreign
    for pattern, sentence in _BY_MESSAGE.items():
        if re.search(pattern, str(cause)):
            return sentence
    if _LAUNCH not in callers:
        return torch_errors.translate(error)
    if not step or isinstance(cause, NameError):
        return ""
    if (
        isinstance(cause, AttributeError)
        and cause.name in _IN_PLACE_OF
        and type(cause.obj) is not int
    ):
        instead = _IN_PLACE_OF[cause.name].format(cause.name)
        return f".{cause.name} is PyTorch's: in a kernel, write {instead}."
    return f"{operands.stated(step, cause)} {_lesson(step, cause)}".strip()


def _foreign(step: Step) -> str:
    if call := re.search(r"(?<![\w.])((?:torch|math|np)\.[\w.]+)\(", ast.unparse(step.node)):
        return (
            f"This line calls {call[1]}, but only Triton's own functions can make or take a "
            "kernel's values, so look for one in tl."
        )
    for name, x in step.frame.f_locals.items():
        if isinstance(x, Tensor):
            return f"{name} is a PyTorch tensor, which a kernel cannot use: make it with tl."
    return ""


def _lesson(step: Step, cause: BaseException) -> str:
    """What the kinds of its operands say of the operation."""
    blocks = [x for _, x in operands.given(step) if operands.is_block(x)]
    accesses = step.called.startswith(("load", "store", "atomic_"))
    if re.search(r"make_shape_compatible|Cannot broadcast", str(cause)):
        if column := operands.needs_a_column(step):
            return f"{column}, from [:, None]."
        if blocks and all(len(x.shape) == 1 and not x.dtype.is_floating() for x in blocks):
            return "Two vectors make a tile only as rows[:, None] and cols[None, :]."
        return ""
    if step.called == "store" and blocks and isinstance(cause, AssertionError):
        wanted = tuple(map(int, getattr(step.value(step.operands()[0]), "block_shape", ())))
        if wanted and wanted != tuple(map(int, blocks[-1].shape)):
            return f"This descriptor stores blocks of {wanted}: use .reshape."
    if any(x.dtype.is_ptr() for x in blocks[accesses:]):
        return (
            "A pointer only says where numbers are, and knows no sizes. Add whole numbers to it, "
            "and read with tl.load."
        )
    if (
        isinstance(step.node, ast.Subscript)
        and blocks
        and blocks[0] is step.value(step.node.value)
        and blocks[0].shape
    ):
        return "A block cannot be indexed or sliced: load just that part, or use tl.where."
    if step.called in ("zeros", "full") and "not iterable" in str(cause):
        return f"tl.{step.called} takes its shape as one list, as in [block] or [rows, cols]."
    if step.called in ("max", "min", "maximum", "minimum") and (
        len(blocks) != 1 or "out of bounds" not in str(cause)
    ):
        name = step.called[:3]
        return f"tl.{name}(x, axis) reduces one block, and tl.{name}imum(a, b) compares two."
    return ""
