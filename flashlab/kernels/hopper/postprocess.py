"""The small kernel after the backward kernel, in plain Triton. It turns the sums into dQ."""

import triton
import triton.language as tl

from flashlab.kernels.hopper.preprocess import SHARE, locate
from flashlab.kernels.portable import tile


@triton.jit(do_not_specialize=("STARTS", "count", "heads", "slots", "n_q"))
def postprocess_kernel(
    SUMS, TURNS, DQ, scale, STARTS, count, heads, slots, n_q,
    block_q: tl.constexpr, shares: tl.constexpr,
):  # fmt: skip
    """Scale one tile's sums, round them, and put them back in rows and columns."""
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last are still in the L2 cache
    span, head, i = locate(block, STARTS, count, heads, slots, n_q, block_q)
    written = (i >= 0) & (i < span.length)
    if written:
        if TURNS is not None:  # queries that see no key have had no turn
            written = tl.load(TURNS + 2 * block) != 0
        at = SUMS + block.to(tl.int64) * shares * SHARE + tl.arange(0, SHARE)
        sums = ()
        for share in tl.static_range(shares):
            sums += (tl.load(at + share * SHARE, mask=written, other=0.0),)
        for share in tl.static_range(shares):
            # (eighth of the columns, warp, row, thread, half of the warp's rows, column)
            dq = (sums[share] * scale).to(DQ.dtype).reshape(8, 4, 8, 4, 2, 2)
            dq = dq.permute(1, 4, 2, 0, 3, 5).reshape(64, 64)
            if block_q == 64:  # the shares lie side by side, or else one above the other
                tile.store(DQ, span, head, i, dq, 64 * share)
            else:
                tile.store(DQ, span, head, i + 64 * share, dq)
