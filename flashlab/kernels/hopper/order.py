"""A small kernel in plain Triton, for tiles whose cost only the GPU knows: it ranks them.

That is with packed sequences, or with a mask. ORDER has two numbers for each rank: the tile, and
its packed sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import masks, packed
from flashlab.kernels.variants.band import Band, keys_seen

CHUNK = tl.constexpr(256)  # tiles that are ranked among themselves
PART = tl.constexpr(16)  # of those, for each program


@triton.jit(
    do_not_specialize=(
        "STARTS", "OTHER_STARTS", "count", "length", "tiles", "n_rows", "n_columns", "left", "right"
    )
)  # fmt: skip
def order_kernel(
    ORDER, DRAWN, STARTS, OTHER_STARTS, count, LISTS, length,
    tiles, n_rows, n_columns, left, right, rows: tl.constexpr,
):  # fmt: skip
    """It also sets the counter of tickets to 0."""
    tl.store(DRAWN, 0, mask=tl.program_id(0) == 0)
    parts = tl.cdiv(tiles, PART)
    plane, first = tl.program_id(0) // parts * tiles, tl.program_id(0) % parts * PART
    own, rivals = first + tl.arange(0, PART), first // CHUNK * CHUNK + tl.arange(0, CHUNK)
    found = ()
    for each in tl.static_range(2):
        index = rivals if each else own
        if LISTS is None:
            sequence = packed.number(index[:, None] * rows, STARTS, count, rows)
            mine, other, row = packed.spans(
                0, sequence, index * rows, STARTS, OTHER_STARTS, count, n_rows, n_columns, rows
            )
            band = Band(mine.length, other.length, left, right)
            seen = keys_seen(row + rows - 1, band)[1] - keys_seen(row, band)[0]
            cost = tl.where(row < mine.length, tl.maximum(seen, 0), 0)
        else:
            LIST = LISTS + (plane + tl.minimum(index, tiles - 1)).to(tl.int64) * length
            sequence, cost = index * 0, masks.counts(LIST)[1]
        found += (sequence, tl.where(index < tiles, cost, -1))
    ahead = found[3][None, :] + (rivals[None, :] < own[:, None]) > found[1][:, None]
    entry = ORDER + 2 * (plane + first // CHUNK * CHUNK + tl.sum(ahead.to(tl.int32), 1))
    tl.store(entry, own, mask=own < tiles)
    tl.store(entry + 1, found[0], mask=own < tiles)


def rank(
    drawn: Tensor,
    starts: tuple[Tensor | None, Tensor | None, int | None],
    lists: masks.Lists,
    tiles: int,
    band: Band,
    rows: int,
) -> Tensor:
    """ORDER, with a part for each of a mask's batches and heads."""
    planes = 1 if lists.LISTS is None else lists.LISTS.shape[0] * lists.LISTS.shape[1]
    order = fresh(drawn.new_empty(2 * planes * tiles, dtype=torch.int32))
    launch(
        order_kernel, planes * -(-tiles // PART.value), drawn, Tiles(rows, rows, 8, 1),
        order, drawn, *starts, lists.LISTS, lists.length, tiles, *band, rows,
    )  # fmt: skip
    return order
