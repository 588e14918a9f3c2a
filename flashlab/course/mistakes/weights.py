"""Turning a row of numbers into weights that add up to 1, and the ways in which that goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from flashlab.course.exercise import Mistake


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Called with scores, it gives their softmax."""

    shift: Callable[[Tensor], Tensor | float] = lambda x: x.amax(-1, keepdim=True)
    term: Callable[[Tensor], Tensor] = lambda x: x.exp()
    total: Callable[[Tensor], Tensor | float] = lambda terms: terms.sum(-1, keepdim=True)

    def __call__(self, x: Tensor) -> Tensor:
        terms = self.term(x - self.shift(x))
        return terms / self.total(terms)


_STABLE = "Stable softmax", "01_naive_attention"
_COLUMNS = "the sums run down the first dimension, not along each row"
_NO_KEEPDIM = "the sums lose their last dimension, so column j is divided by the sum of row j"

_TOTALS: dict[str, Callable[[Tensor], Tensor | float]] = {
    "there is one sum for the whole tensor, not one for each row": lambda terms: terms.sum(),
    _NO_KEEPDIM: lambda terms: terms.sum(-1),
    _COLUMNS: lambda terms: terms.sum(0, keepdim=True),
    "nothing is divided by its row's sum": lambda terms: 1,
}


def shares(**changes: Callable[[Tensor], Tensor | float]) -> Weights:
    """With no shift and no exp, a weight is a number's share of its row."""
    return Weights(shift=lambda x: 0, term=lambda x: x, **changes)


SHARES = [Mistake(when, shares(total=total)) for when, total in _TOTALS.items()]

# Right on paper, and wrong once the scores are large.
UNSTABLE = [
    Mistake(
        "exp is taken of scores that have not had their row's maximum subtracted",
        Weights(shift=lambda x: 0),
        *_STABLE,
    ),
    Mistake(
        "one maximum serves for all the rows, so a row far below it underflows to 0 / 0",
        Weights(shift=lambda x: x.max()),
        *_STABLE,
    ),
]

SOFTMAX = [
    *(Mistake(when, Weights(total=total)) for when, total in _TOTALS.items()),
    *UNSTABLE,
    Mistake(_COLUMNS, Weights(shift=lambda x: x.amax(0, keepdim=True), total=_TOTALS[_COLUMNS])),
    Mistake(_NO_KEEPDIM, Weights(shift=lambda x: x.amax(-1), total=_TOTALS[_NO_KEEPDIM])),
    Mistake(
        "the maxima lose their last dimension, so column j is shifted by the maximum of row j",
        Weights(shift=lambda x: x.amax(-1)),
    ),
    Mistake(
        "a row is shifted by less than its maximum, say by its mean, so exp can still overflow",
        Weights(shift=lambda x: x.mean(-1, keepdim=True)),
        *_STABLE,
    ),
]
