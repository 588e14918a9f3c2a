"""Which tiles a boolean mask leaves whole, in part, or empty.

The mask is read once, before the attention. Each tile of rows gets a list of the tiles that it
sees: first the whole ones, for which the mask is not read again, and then those on an edge. The
rows are queries, or else keys if the mask is `turned`, as it is for dK and dV.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.variants.band import Band, key_tiles, sides
from flashlab.options import LISTED_FROM, Options

EMPTY, PARTIAL, WHOLE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# A list begins with how many tiles are whole, how many are listed, and two numbers for `bits`.
HEADER = tl.constexpr(4)


class Lists(NamedTuple):
    """As one argument of a kernel."""

    LISTS: Any = None  # (batch or 1, heads or 1, tiles of rows, HEADER + tiles of columns)
    batch_step: Any = None  # in lists; 0 where the mask is broadcast
    head_step: Any = None
    length: Any = None  # of one list
    BITS: Any = None  # the tiles that are not empty, with 32 columns in each integer


NONE = Lists()


@triton.jit
def find(lists, batch, head, index):
    """The list for this tile of rows."""
    return numbered(lists, batch * lists.batch_step + head * lists.head_step + index)


@triton.jit
def numbered(lists, number):
    return lists.LISTS + number.to(tl.int64) * lists.length


@triton.jit
def counts(LIST):
    """`(whole, listed)`."""
    return tl.load(LIST), tl.load(LIST + 1)


@triton.jit
def tile(LIST, t):
    """Which tile of columns is this far down the list."""
    return tl.load(LIST + HEADER + t)


@triton.jit
def bits(lists, LIST, t, rows: tl.constexpr, columns: tl.constexpr):
    """Where that tile is in BITS."""
    number = tl.load(LIST + 2) + tl.load(LIST + 3) * tile(LIST, t)
    return lists.BITS + number.to(tl.int64) * (rows * columns // 32)


@triton.jit(do_not_specialize=("heads", "down", "across"))
def kinds_kernel(
    MASK, KINDS, BITS, strides, n_rows, n_columns, heads, down, across,
    rows: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    """Read one tile. Of a dimension in which the mask is broadcast, there is only one."""
    number = tl.program_id(0).to(tl.int64)
    plane = number // across // down
    i = (number // across % down).to(tl.int32) * rows + tl.arange(0, rows)[:, None]
    j = (number % across).to(tl.int32) * columns + tl.arange(0, columns)[None, :]
    MASK += plane // heads * strides[0] + plane % heads * strides[1]
    inside = (i < n_rows) & (j < n_columns)
    at = i.to(tl.int64) * strides[2] + j.to(tl.int64) * strides[3]
    seen = (tl.load(MASK + at, mask=inside, other=0) != 0).to(tl.int32)
    total = tl.sum(seen)
    kind = tl.where(total == 0, EMPTY, tl.where(total == rows * columns, WHOLE, PARTIAL))
    tl.store(KINDS + number, kind)
    if BITS is not None:  # noqa: SIM102  (the first is settled as it compiles)
        if total > 0:
            words: tl.constexpr = rows * columns // 32
            word = tl.sum((seen << (j % 32)).reshape(words, 32), 1)
            tl.store(BITS + number * words + tl.arange(0, words), word)


@triton.jit(do_not_specialize=("down", "across", "n_rows", "n_columns", "left", "right"))
def lists_kernel(
    KINDS, LISTS, down, across, n_rows, n_columns, left, right,
    rows: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    """One list, from the kinds of its tiles and from the band."""
    number, tiles = tl.program_id(0), tl.cdiv(n_rows, rows)
    LIST = LISTS + number.to(tl.int64) * (HEADER + tl.cdiv(n_columns, columns))
    first = (number // tiles * down + number % tiles % down) * across
    step = (across > 1).to(tl.int32)
    band = Band(n_rows, n_columns, left, right)
    start, low, high, stop = key_tiles(number % tiles * rows, band, rows, columns)
    listed = 0
    for edge in tl.static_range(2):
        for chunk in range(start // columns, tl.cdiv(stop, columns), 256):
            t = chunk + tl.arange(0, 256)
            kind = tl.load(KINDS + first + t * step, mask=t * columns < stop, other=EMPTY)
            whole = (kind == WHOLE) & (low <= t * columns) & (t * columns < high)
            taken = ((kind != EMPTY) & ~whole if edge else whole).to(tl.int32)
            tl.store(LIST + HEADER + listed + tl.cumsum(taken) - 1, t, mask=taken != 0)
            listed += tl.sum(taken)
        tl.store(LIST + edge, listed)
    tl.store(LIST + 2, first)
    tl.store(LIST + 3, step)
    tl.store(LIST + HEADER, 0, mask=listed == 0)  # for a loop that always takes one step


def lists(
    options: Options,
    n_q: int,
    n_k: int,
    rows: int,
    columns: int,
    turned: bool = False,
    with_bits: bool = False,
) -> Lists:
    """For tiles of `rows` by `columns`, from the boolean mask and the band of these options."""
    assert options.mask is not None
    mask, sizes = options.mask, (n_q, n_k, *sides(options, n_q, n_k))
    if turned:
        mask, sizes = mask.mT, (n_k, n_q, sizes[3], sizes[2])
    # Of a dimension that is broadcast, by its size or by its stride, one entry says it all.
    shape = [n if step else 1 for n, step in zip(mask.shape, mask.stride(), strict=True)]
    strides = tuple(step if n > 1 else 0 for n, step in zip(shape, mask.stride(), strict=True))
    batch, heads = shape[:2]
    n_rows, n_columns = shape[2] if strides[2] else rows, shape[3] if strides[3] else columns
    down, across = -(-n_rows // rows), -(-n_columns // columns)
    kinds = mask.new_empty(batch * heads * down * across, dtype=torch.int8)
    packed = None
    if with_bits:
        packed = mask.new_empty(len(kinds) * rows * columns // 32, dtype=torch.int32)
    launch(
        kinds_kernel, len(kinds), mask, Tiles(rows, columns, 4, 1),
        mask, kinds, packed, strides, n_rows, n_columns, heads, down, across, rows, columns,
    )  # fmt: skip
    tiles, length = -(-sizes[0] // rows), HEADER.value + -(-sizes[1] // columns)
    found = mask.new_empty((batch, heads, tiles, length), dtype=torch.int32)
    launch(
        lists_kernel, batch * heads * tiles, mask, Tiles(rows, columns, 1, 1),
        kinds, found, down, across, *sizes, rows, columns,
    )  # fmt: skip
    return Lists(found, heads * tiles * (batch > 1), tiles * (heads > 1), length, packed)


def where_it_pays(
    options: Options, n_q: int, n_k: int, rows: int, columns: int, turned: bool = False
) -> Lists:
    """`lists`, for a kernel that can also read the mask at every tile."""
    if options.mask is None or options.additive or options.starts_q is not None:
        return NONE
    return NONE if n_q * n_k < LISTED_FROM else lists(options, n_q, n_k, rows, columns, turned)
