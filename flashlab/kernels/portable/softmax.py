"""Online softmax on one tile of scores, in base 2."""

import triton
import triton.language as tl


@triton.jit
def softmax_step(scores, m, l, unit, check_inf: tl.constexpr):
    """One step of online softmax: `(p, alpha, m, l)`. `unit` turns a score into a power of 2.

    Subtracting the maximum first makes the largest exponent exactly 0. A fused
    `score * unit - m` is off by a rounding error, which can overflow exp2.
    """
    m_new = tl.maximum(m, tl.max(scores, 1))
    # A row that has seen no key has m_new = -inf, and -inf - -inf is NaN.
    base = tl.where(m_new == float("-inf"), 0.0, m_new) if check_inf else m_new
    alpha = tl.exp2((m - base) * unit)
    p = tl.exp2((scores - base[:, None]) * unit)
    return p, alpha, m_new, alpha * l + tl.sum(p, 1)
