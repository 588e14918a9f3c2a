"""The forward pass: one program for each tile of queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.launch import launch
from flashlab.kernels.portable import decode, memory, table, tile
from flashlab.kernels.portable.loops import loop, position
from flashlab.kernels.portable.softmax import softmax_step
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import masks, packed, scores, sinks
from flashlab.kernels.variants.band import Band, key_tiles, sides
from flashlab.kernels.variants.scores import LOG2_E, keep, mask_mod, score_mod
from flashlab.options import Cache, Options, Saved


@triton.jit(do_not_specialize=(*tile.SIZES, *tile.GIVEN, "group"))
def forward_kernel(
    Q, K, V, O, LSE, RESIDUAL, STARTS_Q, STARTS_K, lists, extras, scale,
    heads, group, n_q, n_k, left, right, count, n_tiles,
    block_q: tl.constexpr, block_k: tl.constexpr, d_v: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    batch, head, index = tile.locate(heads, n_tiles)
    i = (n_tiles - 1 - index) * block_q  # last first: under a causal mask it has the most to do
    queries, keys, i = packed.find(batch, i, STARTS_Q, STARTS_K, count, n_q, n_k, block_q)
    if STARTS_Q is not None:  # noqa: SIM102  (the first is settled as it compiles)
        if (i < 0) | (i >= queries.length):
            return
    band = Band(queries.length, keys.length, left, right)
    sequence, key_head = batch + queries.packed, head // group
    rows = i + tl.arange(0, block_q)
    q = tile.load(Q, queries, head, i)
    m = tl.full([block_q], float("-inf"), tl.float32)
    l = tl.zeros([block_q], tl.float32)
    acc = tl.zeros([block_q, d_v], tl.float32)
    late = 1.0 if EARLY else scale  # what a score has yet to be multiplied by

    tiles = key_tiles(i, band, block_q, block_k)
    LIST = None if lists.LISTS is None else masks.find(lists, batch, head, i // block_q)
    for edge in tl.static_range(2):  # unrolled: one loop with no band to check in it, and one with
        first, last = loop(tiles, LIST, block_k, edge, left is not None, True)
        for t in range(first, last, block_k):
            j = position(t, tiles, LIST, block_k, edge and left is not None)
            cols = (tl.multiple_of(j, block_k) + tl.arange(0, block_k))[None, :]
            dots = tl.dot(q, tile.load(K, keys, key_head, j).T, input_precision=PRECISION)
            s, _ = score_mod(dots, scale, extras, sequence, head, rows[:, None], cols, band, EARLY)
            s = mask_mod(s, extras, sequence, head, rows[:, None], cols, band, edge, LIST)
            p, alpha, m, l = softmax_step(s, m, l, late * LOG2_E, edge or extras.MASK is not None)
            if extras.SEEDS is not None:
                p *= keep(extras, sequence, head, rows[:, None], cols)
            v = tile.load(V, keys, key_head, j)
            acc = tl.dot(p.to(v.dtype), v, alpha[:, None] * acc, input_precision=PRECISION)

    fully_masked = l == 0  # such a row ends with o = 0 and lse = -inf
    l = tl.where(fully_masked, 1.0, l)
    lse, factor, real = m * late + tl.log(l), 1 / l, rows < queries.length
    residual = 0.0 if RESIDUAL is None else tl.where(fully_masked, 0.0, tl.log(l) - (lse - m))
    if extras.SINKS is not None:
        sink = sinks.load(extras, batch, head, queries.start + rows, real)
        share, lse, residual = sinks.absorb(sink, lse, residual)
        factor *= share
    tile.store(O, queries, head, i, acc * factor[:, None])
    at = (batch * heads + head).to(tl.int64) * n_q + queries.start + rows
    tl.store(LSE + at, lse, mask=real)
    if RESIDUAL is not None:
        tl.store(RESIDUAL + at, residual, mask=real)


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    """For non-empty `(batch, heads, length, head_dim)` tensors with any strides."""
    (batch, heads, n_q, _), (_, key_heads, n_k, d_v) = q.shape, v.shape
    if decode.pays(n_q, n_k, options):
        return Saved(*decode.decode(q, k, v, Cache(), options, 0), None)
    extras, count = scores.extras(options), packed.count(options)
    tiles = table.choose(q, v, scores.in_the_loop(options)).forward
    block_q, block_k = tiles.block_q, tiles.block_k
    n_tiles = packed.slots(n_q, count, block_q)
    o = fresh(memory.writable(q, d_v, options))
    lse = fresh(q.new_empty((batch, heads, n_q), dtype=torch.float32))
    residual = torch.empty_like(lse) if options.additive else None
    constants = memory.padded_dim(d_v), scores.scaled_early(options), table.precision(q, v)
    launch(
        forward_kernel, batch * heads * n_tiles, q, tiles,
        memory.describe(memory.readable(q), block_q, count),
        memory.describe(memory.readable(k), block_k, count),
        memory.describe(memory.readable(v), block_k, count),
        memory.describe(o, block_q, count),
        lse, residual, options.starts_q, options.starts_k,
        masks.where_it_pays(options, n_q, n_k, block_q, block_k), extras, options.scale,
        heads, heads // key_heads, n_q, n_k, *sides(options, n_q, n_k), count, n_tiles,
        block_q, block_k, *constants,
    )  # fmt: skip
    return Saved(memory.unpadded(o, options), lse, residual)
