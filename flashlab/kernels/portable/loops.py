"""A kernel has one loop over whole tiles, and one over those on an edge, which need a mask.

`tiles` is `(start, low, high, stop)`, from the band. A mask's `LIST` of tiles takes its place.
"""

import triton
import triton.language as tl

from flashlab.kernels.variants import masks


@triton.jit
def loop(
    tiles, LIST, block: tl.constexpr, edge: tl.constexpr, before: tl.constexpr, after: tl.constexpr
):
    """The bounds of a loop over the whole tiles, or of one over the edge `before` or `after` them.

    One loop takes both edges, with the gap between them closed: a third would spill registers.
    """
    start, low, high, stop = tiles
    if LIST is not None:
        whole, listed = masks.counts(LIST)
        low, high = (whole if edge else 0) * block, (listed if edge else whole) * block
    elif edge and before and after:
        low, high = start, stop - (high - low)
    elif edge and before:
        low, high = start, tl.minimum(low, stop)
    elif edge:
        low, high = high, stop
    return low, high


@triton.jit
def position(step, tiles, LIST, block: tl.constexpr, both_edges: tl.constexpr):
    """The tile that a step of that loop stands for."""
    _, low, high, _ = tiles
    if LIST is not None:
        step = masks.tile(LIST, step // block) * block
    elif both_edges:
        step += tl.where(step < low, 0, high - low)
    return step
