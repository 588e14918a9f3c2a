"""Overflow flags: how a program's warps agree on the tiles to do again, with the exact max.

A branch in the inner loop would cost what the faster forms of softmax save. So a program first does
all its tiles, and each warp group flags those that left the range, as bits of one integer. The
loader pools those, and hands the flagged jobs out a second time. As a rule there are none.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper.ring import integers, read, ring_of, write

ALL = gl.constexpr(-1)


@gluon.jit
def bit(r):
    """For a program's job `r`. Jobs that share a bit are all done again, which does no harm."""
    return 1 << (r % 31)


@gluon.jit
def new_flags(groups: gl.constexpr):
    """A ring that goes round once, with one integer from each warp group."""
    return ring_of(integers(groups), 1, 1)


@gluon.jit
def post(flags, g: gl.constexpr, bits_by_row):
    write(flags.slots, g, gl.reduce_or(bits_by_row, 0))
    flags.publish(gl.to_tensor(g))


@gluon.jit
def pooled(flags):
    """Everyone's bits, once everyone has posted."""
    bits = 0
    for g in gl.static_range(flags.stages):
        flags.wait(gl.to_tensor(g))
        bits |= read(flags.slots, g)
    return bits
