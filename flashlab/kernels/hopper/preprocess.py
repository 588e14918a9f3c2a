"""The small kernel before the backward kernel, in plain Triton.

Each program takes one tile of queries. Its sums for dQ are two blocks of 64 by 64, one for each
warp group of the backward kernel, in the order of `layouts.as_held`.
"""

import triton
import triton.language as tl

from flashlab.kernels.variants.scores import LOG2_E

SUMS_PER_TILE = tl.constexpr(2 * 64 * 64)


@triton.jit
def locate(block, heads, steps, block_q: tl.constexpr):
    """`(batch, head, first query)`."""
    return block // steps // heads, block // steps % heads, block % steps * block_q


@triton.jit(do_not_specialize=("heads", "steps", "n_q", "LSE", "DLSE"))
def preprocess_kernel(
    O, DO, LSE, DLSE, STATS, LARGEST, SUMS, heads, steps, n_q, block_q: tl.constexpr
):
    """Clear the tile's sums, and leave its `delta`, its `lse` in base 2 and its `lse` in STATS."""
    block = tl.program_id(0)
    batch, head, i = locate(block, heads, steps, block_q)
    o, do = O.load([batch, head, i, 0]), DO.load([batch, head, i, 0])
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 3).reshape(block_q)
    rows = i + tl.arange(0, block_q)
    at = (block // steps).to(tl.int64) * n_q + rows
    if DLSE is not None:  # the gradient of lse with respect to the scores is p
        delta -= tl.load(DLSE + at, mask=rows < n_q, other=0.0)
    lse = tl.load(LSE + at, mask=rows < n_q, other=float("-inf"))
    # +inf gives p = 0 to a row that saw no key, and to the padding, with no mask in any loop.
    fully_masked = lse == float("-inf")
    tl.store(LARGEST + block, tl.max(tl.where(fully_masked, 0.0, tl.abs(lse))) * LOG2_E)
    lse = tl.where(fully_masked, float("inf"), lse)
    stats = STATS + block.to(tl.int64) * 3 * block_q + tl.arange(0, block_q)
    tl.store(stats, tl.where(fully_masked, 0.0, delta))
    tl.store(stats + block_q, lse * LOG2_E)
    tl.store(stats + 2 * block_q, lse)
    tl.store(SUMS + block.to(tl.int64) * SUMS_PER_TILE + tl.arange(0, SUMS_PER_TILE), 0.0)
