"""What the options do to a tile of scores and of weights, for every kernel alike.

`rows`, `cols` and `head` broadcast against the tile, which may therefore be transposed, or hold
several heads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flashlab import dropout
from flashlab.kernels.variants.band import visible
from flashlab.options import Options

LOG2_E = tl.constexpr(1.4426950408889634)
FIRST, SECOND = tl.constexpr(dropout.FIRST % 2**32), tl.constexpr(dropout.SECOND % 2**32)


class Extras(NamedTuple):
    """The options that act on single scores, as one argument of a kernel.

    Each tensor is followed by its strides. Triton 3.6 loses constants in a nested tuple.
    """

    softcap: Any = None
    SINKS: Any = None
    sinks_batch: Any = None
    sinks_head: Any = None
    sinks_row: Any = None
    SLOPES: Any = None
    slopes_batch: Any = None
    slopes_head: Any = None
    MASK: Any = None
    mask_batch: Any = None
    mask_head: Any = None
    mask_row: Any = None  # None too if every query has the same row
    mask_col: Any = None
    SEEDS: Any = None
    seeds_batch: Any = None
    seeds_head: Any = None
    seeds_pair: Any = None
    threshold: Any = None
    dropout_scale: Any = None


NONE = Extras()


def extras(options: Options) -> Extras:
    mask, sinks, slopes, seeds = options[:4]
    if sinks is None and not in_the_loop(options):
        return NONE
    masking: tuple[Any, ...] = (None,) * 5
    if mask is not None:
        mask = mask.resolve_neg()  # a view may only be marked as negated
        batch, head, row, col = _strides(mask)
        masking = mask, batch, head, row or None, col
    dropping: tuple[Any, ...] = ()
    if seeds is not None:
        p = options.dropout_p
        dropping = seeds, *seeds.stride(), dropout.threshold(p), dropout.dropout_scale(p)
    return Extras(options.softcap, *_strided(sinks, 3), *_strided(slopes, 2), *masking, *dropping)


def _strided(x: Tensor | None, ndim: int) -> tuple[Any, ...]:
    return (None,) * (1 + ndim) if x is None else (x := x.resolve_neg(), *_strides(x))


def _strides(x: Tensor) -> list[int]:
    """0 for a dimension of size 1, whose own could be anything. Triton compiles by their values."""
    return [0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]


def in_the_loop(options: Options) -> bool:
    """Whether there is a mask, ALiBi, a softcap or dropout."""
    mask, _, slopes, seeds = options[:4]
    return not (mask is None and slopes is None and seeds is None and options.softcap is None)


def scaled_early(options: Options) -> bool:
    """Whether `score_mod` applies the scale. If not, it is folded into the exponential for free.

    That takes the maximum of unscaled products, so it needs a positive scale and nothing added.
    """
    changed = options.softcap is not None or options.slopes is not None or options.additive
    return changed or options.scale < 1e-30


@triton.jit
def score_mod(dots, scale, extras, batch, head, rows, cols, band, EARLY: tl.constexpr):
    """Scores from the products q·k, and each one's derivative by the scaled product."""
    scores, gain = dots, 1.0
    if extras.softcap is not None:
        t = _tanh(dots * (scale / extras.softcap))
        scores, gain = t * extras.softcap, 1 - t * t
    elif EARLY:
        scores = dots * scale
    if extras.SLOPES is not None:
        slope = tl.load(extras.SLOPES + batch * extras.slopes_batch + head * extras.slopes_head)
        place = rows + (band.n_k - band.n_q)
        scores -= slope * tl.abs(cols - place).to(tl.float32)
    return scores, gain


@triton.jit
def mask_mod(scores, extras, batch, head, rows, cols, band, edge: tl.constexpr, LIST):
    """`scores`, -inf where hidden. Only a tile on an `edge` is checked against the band.

    With a `LIST` of tiles, any that the mask hides a part of is on an edge.
    """
    if extras.MASK is not None and (edge or LIST is None):
        mask = _mask_tile(extras, batch, head, rows, cols, band, edge)
        if mask.dtype.is_floating():
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, float("-inf"))
    if edge:
        scores = tl.where(visible(rows, cols, band), scores, float("-inf"))
    return scores


@triton.jit
def _mask_tile(extras, batch, head, rows, cols, band, edge: tl.constexpr):
    at = extras.MASK + batch.to(tl.int64) * extras.mask_batch + head.to(tl.int64) * extras.mask_head
    if edge:
        cols = tl.minimum(cols, band.n_k - 1)
    at += cols.to(tl.int64) * extras.mask_col
    if extras.mask_row is not None:
        at += tl.minimum(rows, band.n_q - 1).to(tl.int64) * extras.mask_row
    return tl.load(at)


@triton.jit
def _tanh(x):
    """Accurate to float32. Near 0 the exponentials would cancel, so there it is Taylor's series."""
    e, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    far = (1 - e) / (1 + e)
    near = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, x * near, tl.where(x < 0, -far, far))


@triton.jit
def keep(extras, batch, head, rows, cols):
    """What dropout multiplies each weight by: `flashlab.dropout.kept`, times `dropout_scale`."""
    at = extras.SEEDS + batch * extras.seeds_batch + head * extras.seeds_head
    hashed = _mix(_mix(tl.load(at) ^ rows) ^ _mix(tl.load(at + extras.seeds_pair) ^ cols))
    return tl.where(hashed >= extras.threshold, extras.dropout_scale, 0.0)


@triton.jit
def _mix(x):
    x = x.to(tl.uint32, bitcast=True)
    x = (x ^ x >> 16) * FIRST
    x = (x ^ x >> 13) * SECOND
    return (x ^ x >> 16).to(tl.int32, bitcast=True)
