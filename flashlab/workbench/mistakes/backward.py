"""Mistakes of the backward pass: in the rebuilt weights, in ds, and in adding up a gradient."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flashlab.workbench.explaining.problem import transposed
from flashlab.workbench.mistakes import loops, scores, see
from flashlab.workbench.mistakes.model import Array, Known, Steps
from flashlab.workbench.mistakes.tiling import Tiling

_LOG2_E = float(np.log2(np.e))


def _either_delta(steps: Steps) -> tuple[Steps, Steps]:
    """With no o to be had, delta comes from the rebuilt weights, and shares their fault."""
    return steps, replace(steps, delta=lambda t, delta, terms: terms.sum(-1, keepdims=True))


def _shifted_by(wrong: Callable[[Tiling, Array], Array]) -> Steps:
    return Steps(rebuilt=lambda t, s, lse: np.exp(s - wrong(t, lse)))


def _maximum(t: Tiling, lse: Array) -> Array:
    return t.x.masked.max(-1, keepdims=True)


def _softmax_of_tiles(t: Tiling, s: Array, lse: Array) -> Array:
    return np.exp(s - lse) / t.tile_sums(np.exp(s - lse))


def _delta_along_columns(t: Tiling, delta: Array, terms: Array) -> Array:
    return t.along_columns(delta)


_WEIGHTS = [
    Known(
        f"in the backward pass, {scores.UNSCALED}",
        see.REBUILDING,
        *_either_delta(Steps(scale=lambda t: 1)),
        Steps(scale=lambda t: 1, factors=lambda scale: (1, 1, 1)),
    ),
    Known(
        "the weights are rebuilt as the softmax of one tile, though a row's span all its tiles",
        see.REBUILDING,
        *_either_delta(Steps(rebuilt=_softmax_of_tiles)),
        tiles="loop",
    ),
    Known(
        "the weights are rebuilt with the row's maximum in place of its lse",
        see.REBUILDING,
        _shifted_by(_maximum),
    ),
    Known(
        "the weights are rebuilt with log(l) in place of lse, though l is in units of exp(m)",
        see.REBUILDING,
        _shifted_by(lambda t, lse: lse - _maximum(t, lse)),
    ),
    Known(
        "lse is saved in one base, e or 2, and read in the other",
        see.REBUILDING,
        _shifted_by(lambda t, lse: lse * _LOG2_E),
        _shifted_by(lambda t, lse: lse / _LOG2_E),
    ),
    Known(
        "lse or delta is lined up with a tile's keys, though each number belongs to a query",
        see.REBUILDING,
        *_either_delta(_shifted_by(Tiling.along_columns)),
        Steps(delta=_delta_along_columns),
        replace(_shifted_by(Tiling.along_columns), delta=_delta_along_columns),
        tiles="loop",
    ),
    Known(
        "the scores and lse each go through exp alone, and overflow before they can cancel",
        see.REBUILDING,
        Steps(rebuilt=lambda t, s, lse: np.exp(s) / np.exp(lse)),
    ),
    Known(
        "the weights are multiplied by the mask, and a hidden one has overflowed: inf * 0 is NaN",
        see.MASKING_AGAIN,
        Steps(
            visible=lambda t: t.j >= 0,
            shift=lambda lse: lse,
            rebuilt=lambda t, s, lse: np.exp(s - lse) * t.x.visible,
        ),
        tiles="skipping",
    ),
    Known(
        "keys past the end keep their weights: exp(0 - lse) overflows, and inf * 0 is NaN",
        see.RAGGED,
        Steps(padding=0),
        tiles="loop",
    ),
]

SOFTMAX = [
    Known("delta is never subtracted from dp", see.SOFTMAX, Steps(ds=lambda p, dp, delta: p * dp)),
    Known(
        "only the diagonal of the Jacobian is kept, as if each score moved no weight but its own",
        see.SOFTMAX,
        Steps(ds=lambda p, dp, delta: p * (1 - p) * dp),
    ),
    Known(
        "delta is subtracted after the multiplication by p, and not before it",
        see.SOFTMAX,
        Steps(ds=lambda p, dp, delta: p * dp - delta),
    ),
]

_DELTA = [
    Known(
        "delta, the sum of p * dp, is taken over one tile instead of the whole row",
        see.WHOLE_ROW,
        Steps(delta=lambda t, delta, terms: t.tile_sums(terms)),
        tiles="loop",
    ),
    Known(
        "delta is used while it is still a running total, before the last tile has added to it",
        see.WHOLE_ROW,
        Steps(delta=lambda t, delta, terms: t.tile_sums(terms, running=True)),
        tiles="loop",
    ),
    Known("dlse is never used", see.SOFTMAX, Steps(dlse=0)),
    Known(
        "dlse enters ds with the wrong sign, as it does if it is added to delta",
        see.SOFTMAX,
        Steps(dlse=-1),
    ),
]


def _in_dq_or_dk(factor: Callable[[float], float]) -> tuple[Steps, ...]:
    return (
        Steps(factors=lambda scale: (factor(scale), factor(scale), 1)),
        Steps(factors=lambda scale: (factor(scale), scale, 1)),
        Steps(factors=lambda scale: (scale, factor(scale), 1)),
    )


def _in_dk_or_dv(change: Callable[[Tiling, Array], Array]) -> tuple[Steps, ...]:
    return Steps(for_dk=change, for_dv=change), Steps(for_dk=change), Steps(for_dv=change)


_GRADIENTS = [
    Known("the scale is left out of {}", see.PRODUCTS, *_in_dq_or_dk(lambda scale: 1)),
    Known(
        "{} is multiplied by the scale once too often",
        see.PRODUCTS,
        *_in_dq_or_dk(lambda scale: scale**2),
        Steps(factors=lambda scale: (scale, scale, scale)),
    ),
    Known(
        "the factor log2(e), which is there for exp2 alone, is in the scale of {} too",
        see.PRODUCTS,
        *_in_dq_or_dk(lambda scale: scale * _LOG2_E),
    ),
    Known(
        "the product for {} lacks a transpose, which a square tile lets pass",
        see.PRODUCTS,
        *_in_dk_or_dv(lambda t, x: transposed(x)),
    ),
    Known(
        "each block of keys overwrites {}, so that only the last one's share is left",
        see.BACKWARD_LOOP,
        Steps(for_dq=lambda t, ds: ds * t.last_visited(-1)),
        tiles="loop",
    ),
    Known(
        "each block of queries overwrites {}, so that only the last one's share is left",
        see.BACKWARD_LOOP,
        *_in_dk_or_dv(lambda t, x: x * t.last_visited(-2)),
        tiles="loop",
    ),
    Known(
        "a key head's gradient is the mean of its query heads' shares, and not their sum",
        see.GROUPS,
        Steps(gathered=lambda shares: shares.mean(1)),
    ),
    Known(
        "a key head's gradient is the share of just one of its query heads",
        see.GROUPS,
        Steps(gathered=lambda shares: shares[:, 0]),
        Steps(gathered=lambda shares: shares[:, -1]),
    ),
]

MISTAKES = [
    *_WEIGHTS,
    *SOFTMAX,
    *_DELTA,
    *_GRADIENTS,
    *(
        Known(f"in the backward pass, {each.when}", each.where, *each.versions, tiles=each.tiles)
        for each in (*scores.MISTAKES, *loops.MISTAKES)
        if each.when != scores.UNSCALED
    ),
]
