"""Rotate, scale and round q, k and v to e4m3, each in one pass over memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory, tile
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import packed

BLOCK = 128  # keys in a tile, which share a scale if they can
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
TINY_FOR_V = tl.constexpr(2.0**-80)  # `forward` adds up many weights divided by such a scale


class Quantized(NamedTuple):
    """Each tensor is padded with zeros to whole tiles, and has its scales beside it."""

    q8: Tensor  # (batch, heads, n_q, head_dim)
    q_scales: Tensor  # (batch, heads, n_q)
    k8: Tensor  # (batch, key heads, n_k, head_dim)
    k_scales: Tensor
    v8: Tensor  # (batch, key heads, head_dim, n_k): FP8 tensor cores want the summed axis last
    v_scales: Tensor  # (batch, key heads, tiles, 2, BLOCK): their log2, and their inverses
    shared_until: Tensor  # (batch, key heads): the first key of the first tile whose scales differ
    scale: float  # what q·k has still to be multiplied by; never negative


@triton.jit
def interleave_keys(x):
    """Reorder each 16 columns from (0, 1, 2, ...) to (0, 1, 8, 9, 2, 3, 10, 11, ...).

    A thread ends q·k holding keys 0, 1, 8 and 9, and must begin p·v holding four in a row. A sum
    over keys may go in any order, so v is stored in this one, and no weight changes threads.
    """
    rows: tl.constexpr = x.shape[0]
    cols: tl.constexpr = x.shape[1]
    return x.reshape(rows, cols // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, cols)


@triton.jit
def _divided(x, by):
    """`x / by[:, None]`, correctly rounded: `/` is approximate, and would move ties.

    It divides once for each row. The remainder then mends each product, as in Markstein's method.
    """
    by, inverse = by[:, None], tl.math.div_rn(1.0, by)[:, None]
    rough = x * inverse
    return tl.fma(tl.fma(-by, rough, x), inverse, rough)


@triton.jit(do_not_specialize=("heads", "n_tiles", "key_heads", "n_k"))
def quantize_kernel(
    X, X8, SCALES, FOLDED, SHARED_UNTIL, MATRIX, HEAD_SCALES, sign, heads, n_tiles,
    START, key_heads, n_k, block: tl.constexpr,
):  # fmt: skip
    if START is not None:  # this launch comes first, so it readies `SHARED_UNTIL` for the others
        tl.store(START + tl.program_id(0), n_k, mask=tl.program_id(0) < key_heads)
    batch, head, index = tile.locate(heads, n_tiles)
    span = packed.Span(batch, 0, 0, 0)
    x = tile.load(X, span, head, index * block)
    # Even by the identity. A product leaves each row with four threads, and what follows is then
    # over twice as fast.
    x = tl.dot(x, MATRIX.load([0, 0, 0, 0]).reshape(x.shape[1], x.shape[1]))
    first, rows = tl.program_id(0).to(tl.int64) * block, tl.arange(0, block)
    largest = tl.max(tl.abs(x), 1)
    scale = tl.maximum(largest * (1 / 448), TINY if FOLDED is None else TINY_FOR_V)
    if HEAD_SCALES is not None:
        scale = tl.load(HEAD_SCALES + batch * heads + head) + tl.zeros_like(scale)
    elif SHARED_UNTIL is not None:  # as `algorithms.fp8.causal_scales`
        shared = 64 * tl.sum(tl.where(rows == 0, scale, 0.0))
        fits = (scale <= shared) & (scale >= shared * (1 / 2048)) | (largest == 0)
        scale = tl.where(fits, shared, scale)
        UNTIL = SHARED_UNTIL + batch * heads + head + tl.zeros_like(rows)
        tl.atomic_min(UNTIL, index * block, mask=~fits, sem="relaxed")
    tl.store(SCALES + first + rows, scale)
    x = _divided(x, scale * sign)
    if FOLDED is not None:
        tl.store(FOLDED + 2 * first + rows, tl.log2(scale))
        tl.store(FOLDED + 2 * first + block + rows, 1 / scale)
        x = interleave_keys(x.to(tl.float8e4nv).T)
        X8.store([batch, head, 0, index * block], x.reshape(1, 1, x.shape[0], block))
    else:
        tile.store(X8, span, head, index * block, x)


def quantize(
    x: Tensor,
    matrix: Tensor,
    block_scales: bool,
    shared_until: Tensor | None = None,
    sign: float = 1.0,
    turned: bool = False,
    start: tuple[Tensor | None, int, int] = (None, 0, 0),
) -> tuple[Tensor, Tensor]:
    """`(x8, scales)` for `sign * x @ matrix`. `turned` gives both as `Quantized` holds v's.

    Given `shared_until`, a tile's rows share a scale, and it is lowered where they cannot.
    `start` is such a tensor to fill on the way, its size, and the number of keys.
    """
    batch, heads, n, d = x.shape
    n_tiles, d = -(-n // BLOCK), max(32, memory.padded_dim(d))  # an FP8 product sums 32
    shape = (d, n_tiles * BLOCK) if turned else (n_tiles * BLOCK, d)
    x8 = fresh(x.new_empty((batch, heads, *shape), dtype=torch.float8_e4m3fn))
    scales = fresh(x.new_empty((batch, heads, n_tiles * BLOCK), dtype=torch.float32))
    folded = fresh(scales.new_empty((batch, heads, n_tiles, 2, BLOCK))) if turned else None
    source = memory.describe(memory.readable(x), BLOCK, None, d)
    target = memory.describe(x8, d if turned else BLOCK, None, BLOCK if turned else d)
    square = memory.describe(memory.readable(matrix), d, None, d)

    def once(head_scales: Tensor | None) -> None:
        launch(
            quantize_kernel, batch * heads * n_tiles, x, Tiles(BLOCK, BLOCK, 4, 1),
            source, target, scales, folded, shared_until if block_scales else None, square,
            head_scales, sign, heads, n_tiles, *start, BLOCK,
        )  # fmt: skip

    once(None)
    if not block_scales:  # a head's largest entry is known only once all of it has been read
        once(scales.amax(-1))
    return x8, scales if folded is None else folded


def quantize_all(
    q: Tensor, k: Tensor, v: Tensor, signs: Tensor, same: Tensor, block_scales: bool, scale: float
) -> Quantized:
    """q and k are multiplied by `signs`, and v by `same`, the identity. Both are `(1, 1, d, _)`."""
    shared_until = fresh(k.new_empty(k.shape[:2], dtype=torch.int32))
    start = shared_until, shared_until.numel(), k.shape[2]
    return Quantized(
        *quantize(q, signs, block_scales, sign=-1.0 if scale < 0 else 1.0, start=start),
        *quantize(k, signs, block_scales, shared_until),
        *quantize(v, same, block_scales, shared_until, turned=True),
        shared_until,
        abs(scale),
    )
