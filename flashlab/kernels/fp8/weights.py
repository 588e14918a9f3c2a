"""A tile's weights, scaled to fill e4m3's range, and how the tile joins those before it.

Hopper's FP8 tensor cores keep too few bits of a running sum to be trusted with `acc`: thousands of
small terms would vanish in it. So each tile's product starts from 0, and is added in float32:

    acc = ratio * acc + p @ v

That is one instruction, because `acc` and `l` are kept in the units of the *latest* tile, `2 ** m`.
`peak` is the largest `m` so far. All of these are in base 2.
"""

import math

import triton
import triton.language as tl

LIFT = tl.constexpr(math.log2(448))  # a tile's largest weight goes to the top of e4m3
HUGE = tl.constexpr(2.0**14)  # an exponent that float32 holds to about a thousandth
DEEPEST = tl.constexpr(16.0)  # under `peak`. A tile so far down hardly counts, and `acc` must fit.


@triton.jit
def advance(m, peak, m_tile):
    """`(ratio, m, peak)` for the next tile, which would like `m_tile`."""
    peak = tl.maximum(peak, m_tile)
    m_new = tl.maximum(m_tile, peak - DEEPEST)
    return tl.exp2(m - m_new), m_new, peak


@triton.jit
def shared_scale(top, unit, offset, m, peak):
    """`(slope, shift, ratio, m, peak)` for a tile of powers `dots * unit + offset`.

    `top` is each row's largest of `dots`, and the weights are `2 ** (dots * slope - shift)`.
    """
    # That exponent is one fused instruction, off by the rounding of top * slope. It would show
    # with scores in the millions, so a row's are flattened to HUGE at the most.
    rough: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"  # `/` would keep every weight waiting
    inverse = tl.inline_asm_elementwise(rough, "=r,r", [tl.abs(top)], tl.float32, True, 1)
    slope = tl.minimum(unit, HUGE * inverse)
    m_tile = top * unit + (offset - LIFT)
    ratio, m, peak = advance(m, peak, m_tile)
    return slope, top * slope - LIFT + (m - m_tile), ratio, m, peak


@triton.jit
def by_column(power, m, peak):
    """`(p, ratio, m, peak)` for any powers. A row that has only -inf is left exactly as it was."""
    top = tl.max(power, 1)
    # Beside a huge maximum the lift would be rounded, and could carry a weight out of e4m3's range.
    ratio, m_new, peak = advance(m, peak, top - tl.where(tl.abs(top) < HUGE, LIFT, 0.0))
    blank = top == float("-inf")
    p = tl.exp2(power - tl.where(blank, 0.0, m_new)[:, None])
    return p, tl.where(blank, 1.0, ratio), tl.where(blank, m, m_new), peak
