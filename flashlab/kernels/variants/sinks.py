"""A sink is one more score in each row, whose value is 0. So no loop needs to know of it.

It adds `exp(sink)` to the row's sum: `o` shrinks, and `lse` grows. From those two, the backward
pass rebuilds the right weights. `attention/sinks.py` is the same in PyTorch.
"""

import triton
import triton.language as tl

# A row with no key has its sink for `lse`. Below this, that would overflow in base 2.
LOWEST = tl.constexpr(-1.7e38)


@triton.jit
def load(extras, batch, head, rows, real):
    at = batch.to(tl.int64) * extras.sinks_batch + head.to(tl.int64) * extras.sinks_head
    return tl.load(extras.SINKS + at + rows.to(tl.int64) * extras.sinks_row, mask=real, other=0.0)


@triton.jit
def absorb(sink, lse, residual):
    """`(share, lse, residual)` with the sink in the sum. `share` is the weight left to the keys."""
    m = tl.maximum(lse, sink)
    base = tl.where(m == float("-inf"), 0.0, m)
    keys = tl.exp(lse - base + residual)
    total = tl.where(m == float("-inf"), 1.0, keys + tl.exp(sink - base))
    lse = m + tl.log(total)
    return keys / total, lse, tl.where(m == float("-inf"), 0.0, tl.log(total) - (lse - m))


@triton.jit
def gradient(sink, lse, residual, delta):
    """`ds = p * (dp - delta)`, where `dp` is 0."""
    return tl.where(lse == float("-inf"), 0.0, -tl.exp(sink - lse - residual) * delta)
