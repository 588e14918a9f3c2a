"""Which thread of a warp group holds which entry of a tile. In Gluon, every tensor says."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

HELD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.constexpr_function
def product_layout(columns: int, bits: int = 16) -> Any:
    """How the tensor cores leave a product: each warp has 16 rows, and 4 threads share a row."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.jit
def accumulator(rows: gl.constexpr, columns: gl.constexpr, bits: gl.constexpr = 16):
    """For a product of numbers that have this many bits."""
    return gl.zeros([rows, columns], gl.float32, product_layout(columns, bits))


@gluon.jit
def product(a, b):
    """Start `a @ b` on the tensor cores. `warpgroup_mma_wait` turns what this returns into it."""
    acc = accumulator(a.shape[0], b.shape[1], b.dtype.primitive_bitwidth)
    return warpgroup_mma(a, b, acc, use_acc=False, is_async=True)


@gluon.jit
def dots(a, b):
    """Start `a @ b.T`, for two tiles that are each a tuple of panels."""
    soon = product(a[0], b[0].permute((1, 0)))
    for panel in gl.static_range(1, len(a)):
        soon = warpgroup_mma(a[panel], b[panel].permute((1, 0)), soon, is_async=True)
    return soon


@gluon.jit
def operand(x, dtype: gl.constexpr, acc):
    """`x` as the left side of a product that adds to `acc`. It stays in the same registers."""
    return gl.convert_layout(x.to(dtype), gl.DotOperandLayout(0, acc.type.layout, k_width=2))


@gluon.jit
def by_row(column, x):
    """A number for each row of `x`, ready to broadcast against it."""
    return gl.convert_layout(column, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def row_numbers(x):
    return gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))


@gluon.jit
def column_numbers(x):
    return gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))


@gluon.jit
def left_of(x, limit):
    """Whether each entry's column is below its row's `limit`."""
    columns = column_numbers(x)[None, :]
    # Two bits of a column say which thread holds it. The rest are constants, and take no registers.
    return (columns & ~6) < limit[:, None] - (columns & 6)


@gluon.jit
def picked(x, words):
    """Each entry's bit, where each row has a word for every 32 columns."""
    columns, word = column_numbers(x)[None, :], gl.zeros_like(x).to(gl.int32)
    for i in gl.static_range(len(words)):
        word = gl.where((columns & ~31) == 32 * i, words[i][:, None] >> (columns & 6), word)
    return (word & (1 << (columns & 25))) != 0


@gluon.jit
def pieces(x, width: gl.constexpr):
    """`x` whole, or its left and right halves. They stay in their registers."""
    if x.shape[1] == width:
        return (x,)
    else:
        return gl.split(x.reshape([x.shape[0], 2, width]).permute(0, 2, 1))


@gluon.jit
def joined(halves):
    """The reverse of `pieces`."""
    x = halves[0]
    if len(halves) == 2:
        x = gl.join(x, halves[1]).permute(0, 2, 1).reshape([x.shape[0], 2 * x.shape[1]])
        x = gl.convert_layout(x, product_layout(x.shape[1]), assert_trivial=True)
    return x


@gluon.jit
def thread_sums(x):
    """`(rows, 4)`: each thread's share of each row's sum, which takes no word between threads."""
    return gl.sum(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def as_held(x):
    """A 64 by 64 product, flat in the order that its threads hold it.

    Nothing moves. Stored in this order, a warp writes 512 bytes in a row with each instruction.
    """
    # (warp, half of its rows, row, eighth of the columns, thread, column)
    x = x.reshape([4, 2, 8, 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([64 * 64])
    return gl.convert_layout(x, HELD, assert_trivial=True)


@gluon.jit
def as_product(x):
    """The reverse of `as_held`."""
    x = x.reshape([8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape([64, 64])
    return gl.convert_layout(x, product_layout(64), assert_trivial=True)
