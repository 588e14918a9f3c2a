"""Online softmax on one tile of scores, in base 2. `unit` turns a product into a power of 2.

The maximum `m` cancels out of the result. It is there only to keep the exponentials in range, and
at these speeds the instructions spent on it count. So there are three forms:

    FIXED_MAX     `m` is the first tile's maximum, and stays. Nothing is ever rescaled. Weights may
                  be far above 1, which bfloat16 can hold and float16 cannot.
    RUNNING_MAX   `m` is the running maximum, as in every lesson.
    EXACT_MAX     the same, but `m` is subtracted before scaling. That takes two instructions, not
                  one, and makes the largest exponent exactly 0 however large the scores.

The first two can leave the range of a float, and lose accuracy once `m` is `HUGE`. `in_range` says
afterwards whether a row is clear of both.

Weights are rounded for their product with the values. With a running maximum the largest is 1, and
rounds to itself. Under FIXED_MAX it does not, and a row that rests on one key would be off by that
whole rounding. So FIXED_MAX divides by `used`, the sum of the weights as they were rounded, which
cancels it. `lse` still comes from `l`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper.layouts import by_row, thread_sums

FIXED_MAX, RUNNING_MAX, EXACT_MAX = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
MASKED_MAX = gl.constexpr(-3e38)  # `m` for a row that has seen no key: -inf - -inf would be NaN
LN_2 = gl.constexpr(0.6931471805599453)
# From here on, float32's rounding of an exponent is about as large as float16's of a weight.
HUGE = gl.constexpr(2048.0)


@gluon.jit
def largest(s, unit, form: gl.constexpr):
    return gl.max(s, 1) if form == EXACT_MAX else gl.max(s, 1) * unit


@gluon.jit
def weights(s, m, unit, form: gl.constexpr):
    return gl.exp2((s - m[:, None]) * unit if form == EXACT_MAX else s * unit - m[:, None])


@gluon.jit
def start(s, unit, form: gl.constexpr):
    """`(p, alpha, m, l)` for the first tile. `l` stays split among the threads until the end."""
    m = gl.maximum(largest(s, unit, form), MASKED_MAX)
    p = weights(s, m, unit, form)
    return p, gl.full_like(m, 1.0), m, thread_sums(p)


@gluon.jit
def softmax_step(s, alpha, m, l, unit, form: gl.constexpr):
    """`(p, alpha, m, l)` after one more tile."""
    if form != FIXED_MAX:
        m_new = gl.maximum(m, largest(s, unit, form))
        alpha = gl.exp2((m - m_new) * unit if form == EXACT_MAX else m - m_new)
        m, l = m_new, l * by_row(alpha, l)
    p = weights(s, m, unit, form)
    return p, alpha, m, l + thread_sums(p)


@gluon.jit
def rounded(p, dtype: gl.constexpr):
    """`p` in bfloat16, and each thread's share of each row's sum of that."""
    p = p.to(dtype)
    # Two weights share a register, and each is the upper half of a float32.
    unpack: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return p, thread_sums(gl.inline_asm_elementwise(unpack, "=r,=r,r", [p], gl.float32, True, 2))


@gluon.jit
def rescale(acc, alpha, form: gl.constexpr):
    return acc if form == FIXED_MAX else times(acc, alpha)


@gluon.jit
def times(acc, factor):
    return acc * by_row(factor, acc)


@gluon.jit
def saw_nothing(m, unit):
    """From a running `m` alone. With a larger `unit`, a real score could be as low."""
    return (m == MASKED_MAX) & (unit < 0.8)


@gluon.jit
def finish(acc, m, l, used, fully_masked, scale, form: gl.constexpr):
    """`(1 / l, lse, in_range)`. A row that saw no key has `l` 0, and gets `o` 0 and `lse` -inf."""
    l = gl.convert_layout(gl.sum(l, 1), m.type.layout)
    size = l + gl.convert_layout(gl.sum(gl.abs(acc), 1), m.type.layout)
    # The key that set `m` weighs 1, unless rounding went badly wrong. NaN fails both tests.
    in_range = (size < 1e36) & ((l > 0.5) & (gl.abs(m) < HUGE) | fully_masked)
    lse = m * (scale if form == EXACT_MAX else LN_2) + gl.log2(l) * LN_2
    if form == FIXED_MAX:
        l = gl.convert_layout(gl.sum(used, 1), m.type.layout)
    return 1 / gl.where(l == 0, 1.0, l), lse, in_range
