"""Which keys a query sees, and so which tiles are skipped: the kernels' `flashlab.pattern`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashlab.options import Options


class Band(NamedTuple):
    n_q: Any
    n_k: Any
    left: Any  # None for no limit, and then no code is compiled for that side
    right: Any


def sides(options: Options, n_q: int, n_k: int) -> tuple[int | None, int | None]:
    """`left` and `right` for a launch, small enough that no sum with them overflows."""
    left, right = options.left, options.right
    return left and min(left, n_k), right and min(right, n_q)


@triton.jit
def keys_seen(rows, band):
    """`(first, stop)`: the keys that each of these queries sees, if `first` is the less."""
    place = rows + (band.n_k - band.n_q)
    first, stop = 0, band.n_k
    if band.left is not None:
        first = tl.maximum(place - band.left, 0)
    if band.right is not None:
        stop = tl.minimum(tl.maximum(place + band.right + 1, 0), band.n_k)
    return first, stop


@triton.jit
def visible(rows, cols, band):
    """Whether query `rows` sees key `cols`. The two broadcast against each other."""
    first, stop = keys_seen(rows, band)
    seen = cols < stop
    if band.left is not None:
        seen = seen & (cols >= first)
    return seen


@triton.jit
def key_tiles(i, band, block_q: tl.constexpr, block_k: tl.constexpr):
    """`(start, low, high, stop)` for the query tile at `i`.

    It sees keys from `start` to `stop`, and the tiles from `low` to `high` need no mask.
    """
    start, high = keys_seen(i, band)
    low, stop = keys_seen(i + block_q - 1, band)
    high = high // block_k * block_k
    if band.left is not None:
        start, low = start // block_k * block_k, tl.cdiv(low, block_k) * block_k
        high = tl.maximum(high, low)
    return start, low, high, stop


@triton.jit
def query_tiles(j, band, block_q: tl.constexpr, block_k: tl.constexpr):
    """The same for the key tile at `j`. Seen from the keys, a band is a band with sides swapped."""
    turned = Band(band.n_k, band.n_q, band.right, band.left)
    start, low, high, stop = key_tiles(j, turned, block_k, block_q)
    return start, low, stop if band.left is None else high, stop  # a ragged end needs no mask
