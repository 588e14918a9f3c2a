"""One tile's weights, scaled to fill e4m3's range, and how the tile then joins those before it."""

import math

import triton
import triton.language as tl

LIFT = tl.constexpr(math.log2(448))  # a tile's largest weight goes to the top of e4m3
HUGE = tl.constexpr(2.0**14)  # an exponent that float32 holds to about a thousandth


@triton.jit
def shared_scale(dots, unit, offset):
    """`(p, m)` for one tile on its own, where `p` is `2 ** (dots * unit + offset - m)`."""
    top = tl.max(dots, 1)
    # The exponent below is one fused instruction, off by the rounding of top * unit. That would
    # show with scores in the millions, so a row's are flattened to HUGE at the most.
    flat = tl.minimum(unit, HUGE / tl.abs(top))
    return tl.exp2(dots * flat[:, None] - (top * flat - LIFT)[:, None]), top * unit + offset - LIFT


@triton.jit
def by_column(power):
    """The same for `2 ** (power - m)`."""
    top = tl.max(power, 1)
    # Beside a huge maximum the lift would be rounded, and could carry a weight out of e4m3's range.
    m = top - tl.where(tl.abs(top) < HUGE, LIFT, 0.0)
    return tl.exp2(power - tl.where(m == float("-inf"), 0.0, m)[:, None]), m


@triton.jit
def merge(m, m_tile, check_inf: tl.constexpr):
    """`(alpha, beta, m)`, where `acc` becomes `alpha * acc + beta * pv`, and `l` likewise.

    Each tile's `pv` starts from 0. Hopper's FP8 tensor cores keep too few bits of a running sum to
    be trusted with `acc`: thousands of small terms would vanish in it.
    """
    m_new = tl.maximum(m, m_tile)
    base = tl.where(m_new == float("-inf"), 0.0, m_new) if check_inf else m_new
    return tl.exp2(m - base), tl.exp2(m_tile - base), m_new
