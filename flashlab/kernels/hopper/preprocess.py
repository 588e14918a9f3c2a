"""The small kernel before the backward kernel, in plain Triton. A program takes one tile."""

import triton
import triton.language as tl

from flashlab.kernels.portable import tile
from flashlab.kernels.variants import packed, sinks
from flashlab.kernels.variants.scores import LOG2_E

SHARE = tl.constexpr(64 * 64)  # of dQ's sums, in the order of `layouts.as_held`


@triton.jit
def locate(block, STARTS, count, heads, slots, n_q, block_q: tl.constexpr):
    """`(span, head, first query)`."""
    batch, row = block // slots // heads, block % slots * block_q
    span, _, i = packed.find(batch, row, STARTS, STARTS, count, n_q, n_q, block_q)
    return span, block // slots % heads, i


@triton.jit(
    do_not_specialize=("LSE", "DLSE", "STARTS", "count", "heads", "slots", "n_q", "cleared")
)
def preprocess_kernel(
    O, DO, LSE, DLSE, DSINKS, STATS, LARGEST, SUMS, FLAGS, DRAWN, extras, cleared,
    STARTS, count, heads, slots, n_q, block_q: tl.constexpr, shares: tl.constexpr,
):  # fmt: skip
    """Leave the tile's `delta`, its `lse` in base 2 and its `lse` in STATS.

    It also sets what `sums.py` needs to 0, with the sums of the first `cleared` tiles.
    """
    block = tl.program_id(0)
    span, head, i = locate(block, STARTS, count, heads, slots, n_q, block_q)
    rows = i + tl.arange(0, block_q)
    real = (rows >= 0) & (rows < span.length)
    at = (block // slots).to(tl.int64) * n_q + span.start + rows
    lse = tl.load(LSE + at, mask=real, other=float("-inf"))
    if block < cleared:
        for share in tl.static_range(shares):
            tl.store(
                SUMS + (block.to(tl.int64) * shares + share) * SHARE + tl.arange(0, SHARE), 0.0
            )
    tl.store(FLAGS + 2 * block + tl.arange(0, 2), 0)
    tl.store(DRAWN, 0, mask=block == 0)

    i = tl.where(i < 0, span.length, i)
    o, do = tile.load(O, span, head, i), tile.load(DO, span, head, i)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    if DLSE is not None:  # the gradient of lse with respect to the scores is p
        delta -= tl.load(DLSE + at, mask=real, other=0.0)
    if DSINKS is not None:
        sink = sinks.load(extras, span.batch, head, span.start + rows, real)
        tl.store(DSINKS + at, sinks.gradient(sink, lse, 0.0, delta), mask=real)
        lse = tl.where(lse < sinks.LOWEST, float("-inf"), lse)
    # +inf gives p = 0 to a row that saw no key, and to the padding, with no mask in any loop.
    fully_masked = lse == float("-inf")
    tl.store(LARGEST + block, tl.max(tl.where(fully_masked, 0.0, tl.abs(lse))) * LOG2_E)
    lse = tl.where(fully_masked, float("inf"), lse)
    stats = STATS + block.to(tl.int64) * 3 * block_q + tl.arange(0, block_q)
    tl.store(stats, tl.where(fully_masked, 0.0, delta))
    tl.store(stats + block_q, lse * LOG2_E)
    tl.store(stats + 2 * block_q, lse)
