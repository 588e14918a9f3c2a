"""Hold an answer's results against the right ones: first their form, then their values."""

import itertools
import math
from collections.abc import Sequence
from numbers import Integral, Real
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flashlab.inputs import statistics_dtype
from flashlab.tracing.torch_trace import tensors_in
from flashlab.workbench.spec import Fault

# Results with these names are float32 even when the inputs are in half precision.
STATISTICS = ("m", "l", "lse", "delta")

# Allowed error, as a share of the largest right value (or of 1, if that is more). Each leaves room
# for any order of summation, and is far below what a mistake in the algorithm costs.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3}
TOLERANCE[torch.bfloat16] = 8 * TOLERANCE[torch.float16]  # it has three bits fewer

_LONGEST_LIST = 80  # characters of a list's items in a message

_NEW_TENSORS = (
    " torch.zeros and the like always give float32, while x.new_zeros(shape) and"
    " x.new_full(shape, value) follow x."
)


def unpack(result: Any, names: Sequence[str]) -> Sequence[Any]:
    """The results one by one, or `Fault` if there are not as many as there are names."""
    wanted = names[0] if len(names) == 1 else f"a tuple ({', '.join(names)})"
    if result is None:
        raise Fault(f"It returned None, and should return {wanted}. Is a `return` missing?")
    if len(names) == 1:
        return [result]
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise Fault(f"It should return {wanted}, and returned {describe(result)}.")
    return result


def precision(arguments: Sequence[Any]) -> torch.dtype:
    """The dtype that results are held to: that of the first floating-point argument."""
    return next((x.dtype for x in tensors_in(arguments) if x.dtype in TOLERANCE), torch.float32)


def describe(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a tensor of shape {tuple(x.shape)}"
    if isinstance(x, tuple | list):
        return f"a {type(x).__name__} of {len(x)}"
    return "None" if x is None else f"a value of type {type(x).__name__}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def brief(x: Any) -> str:
    """Like `repr`, but a long list or dict shows only its first few items, and how many it has."""
    if isinstance(x, FunctionType):
        return x.__name__
    if hasattr(x, "arg_names"):  # a @triton.jit function
        return brief(x.fn)
    if type(x) is dict:
        items = [f"{brief(key)}: {brief(value)}" for key, value in x.items()]
    elif type(x) in (list, tuple):
        items = list(map(brief, x))
    else:
        return repr(x)
    ends = itertools.accumulate(len(item) + 2 for item in items)
    fitting = max(1, sum(end <= _LONGEST_LIST for end in ends))
    if fitting < len(items):
        items[fitting:] = [f"... {len(items):,} in all"]
    inside = ", ".join(items)
    if isinstance(x, tuple):
        return f"({inside}{',' * (len(x) == 1)})"
    return f"[{inside}]" if isinstance(x, list) else f"{{{inside}}}"


def check_form(name: str, got: Any, right: Any, dtype: torch.dtype | None) -> None:
    """`got` must be the same kind of thing as `right`, and suit inputs of any `dtype` given."""
    if isinstance(right, Tensor):
        if not isinstance(got, Tensor) or got.shape != right.shape:
            raise Fault(f"{name} should be {describe(right)}, and is {describe(got)}.")
        if dtype is None:
            return
        wanted = statistics_dtype(dtype) if name in STATISTICS else dtype
        wanted = wanted if right.is_floating_point() else right.dtype
        if got.dtype != wanted:
            advice = _NEW_TENSORS if wanted == dtype and got.dtype == torch.float32 else ""
            raise Fault(f"{name} should have dtype {wanted}, and has {got.dtype}.{advice}")
    elif isinstance(right, Real) and not isinstance(_plain(got), Real):
        raise Fault(f"{name} should be a number, and is {describe(got)}.")


def check_order(
    names: Sequence[str], got: Sequence[Any], right: Sequence[Any], dtype: torch.dtype
) -> None:
    """Results that are wrong as they stand must not be the right tensors in another order."""
    if len(names) < 2 or not all(isinstance(x, Tensor) for x in right):
        return
    for order in itertools.permutations(range(len(names))):
        if all(alike(x, right[place], dtype) for x, place in zip(got, order, strict=True)):
            if list(order) == sorted(order):
                return
            returned = ", ".join(names[place] for place in order)
            raise Fault(f"It should return ({', '.join(names)}), and returned ({returned}).", got)


def difference(
    name: str, got: Any, right: Any, dtype: torch.dtype, allowed: Tensor | None = None
) -> str | None:
    """How `got` differs from `right`, if it does. It never gives the right value away."""
    if isinstance(right, Tensor):
        return _tensor_difference(name, got.detach().cpu(), errors(got, right, dtype, allowed))
    got = _plain(got)
    if isinstance(right, Real):
        exact = isinstance(right, Integral)
        if got == right or (not exact and math.isclose(got, right, rel_tol=1e-6)):
            return None
        if math.isnan(got):
            return f"{name} is NaN"
        return f"{name} is {got:,}, which is too {'large' if got > right else 'small'}"
    return None if got == _plain(right) else f"{name} is {brief(got)}, which is not right"


def _plain(x: Any) -> Any:
    """Without the differences that are only style: a tuple for a list, a tensor for a number."""
    if isinstance(x, Tensor):
        return x.tolist()
    return [_plain(item) for item in x] if isinstance(x, tuple | list | range) else x


def errors(got: Tensor, right: Tensor, dtype: torch.dtype, allowed: Tensor | None = None) -> Tensor:
    """The size of each entry's error, or 0 where that is allowed. NaN counts as an error."""
    got, right = got.detach().cpu().double(), right.detach().double()
    error = torch.where(got == right, 0, (got - right).abs())  # -inf is right where -inf is due
    if allowed is not None:
        return error.masked_fill((error <= allowed) | allowed.isinf(), 0)
    size = max(1.0, right.nan_to_num(0, 0, 0).abs().max().item()) if right.numel() else 1.0
    return error.masked_fill(error <= TOLERANCE[dtype] * size, 0)


def alike(got: Any, other: Any, dtype: torch.dtype) -> bool:
    """Whether two results, either of which may be wrong, hold the same numbers and the same NaN."""
    if not isinstance(other, Tensor):
        return difference("", got, other, dtype) is None or (got != got and other != other)
    if not isinstance(got, Tensor) or got.shape != other.shape:
        return False
    both_nan = got.isnan().cpu() & other.isnan()
    return not errors(got, other, dtype).masked_fill(both_nan, 0).any()


def _tensor_difference(name: str, got: Tensor, error: Tensor) -> str | None:
    bad = error != 0
    if not bad.any():
        return None
    worst = error.nan_to_num(math.inf, math.inf).argmax()
    index = tuple(map(int, np.unravel_index(int(worst), got.shape)))  # torch's imports SymPy
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    count = f" ({int(bad.sum())} of {bad.numel()} entries are wrong)" if bad.numel() > 1 else ""
    if not got.is_floating_point():  # a label or an index says more than its distance
        return f"{place} is {got[index].item()}, which is off by {error[index]:.0f}{count}"
    if error[index].isfinite():
        return f"{place} is off by {error[index]:.2g}{count}"
    if got[index].isfinite():
        return f"{place} is {got[index]:.3g} where it should not be finite{count}"
    return f"{place} is {got[index]}{count}".replace("is nan", "is NaN")
