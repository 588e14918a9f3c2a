"""The forward pass, with a switch for each idea. One that is off is compiled out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab import softmax_ideas
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory, table, tile
from flashlab.kernels.portable.loops import loop
from flashlab.kernels.tensorized import ideas as idea
from flashlab.kernels.variants import packed, scores
from flashlab.kernels.variants.band import Band, key_tiles, visible
from flashlab.kernels.variants.scores import LOG2_E
from flashlab.options import Options
from flashlab.softmax_ideas import Ideas

SLACK = tl.constexpr(softmax_ideas.SLACK)


@triton.jit(do_not_specialize=(*tile.SIZES, "group"))
def tensorized_kernel(
    Q, K, V, O, LSE, scale, heads, group, n_q, n_k, right, n_tiles,
    block_q: tl.constexpr, block_k: tl.constexpr, d_v: tl.constexpr, EARLY: tl.constexpr,
    SUM: tl.constexpr, RESCALE: tl.constexpr, LAZY: tl.constexpr, POLYNOMIAL: tl.constexpr,
    GUARD: tl.constexpr, LIFT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    batch, head, index = tile.locate(heads, n_tiles)
    i = (n_tiles - 1 - index) * block_q  # last first: under a causal mask it has the most to do
    span, band = packed.Span(batch, 0, 0, 0), Band(n_q, n_k, None, right)
    rows = i + tl.arange(0, block_q)
    q = tile.load(Q, span, head, i)
    m = tl.full([block_q], float("-inf"), tl.float32)  # each row's true maximum
    base = m  # what has been subtracted from the scores in l and acc
    l = tl.zeros([block_q, 8 if SUM else 1], tl.float32)  # a tensor core writes 8 columns at least
    acc = tl.zeros([block_q, d_v], tl.float32)
    late = 1.0 if EARLY else scale  # what a score has yet to be multiplied by
    unit = late * LOG2_E

    tiles = key_tiles(i, band, block_q, block_k)
    for edge in tl.static_range(2):  # unrolled: one loop with no mask in it, and one with
        first, last = loop(tiles, None, block_k, edge, False, True)
        for j in range(first, last, block_k):
            s = tl.dot(q, tile.load(K, span, head // group, j).T)
            if EARLY:
                s *= scale
            if edge:
                seen = visible(rows[:, None], j + tl.arange(0, block_k)[None, :], band)
                s = tl.where(seen, s, float("-inf"))
            m = tl.maximum(m, tl.max(s, 1))
            target = idea.shared_maximum(m, unit, GUARD) if RESCALE else m
            moved = tl.max(((target - base) * unit > SLACK).to(tl.int32)) > 0 if LAZY else True
            if moved:
                alpha = tl.exp2((base - _finite(target, edge)) * unit)
                l, base = alpha[:, None] * l, target
                if RESCALE:
                    acc = idea.rescale_by_matmul(acc, alpha, GUARD, PRECISION)
                else:
                    acc = alpha[:, None] * acc
            x = (s - _finite(base, edge)[:, None]) * unit
            if LIFT:
                x += LIFT
            p = idea.mixed_exp2(x) if POLYNOMIAL else tl.exp2(x)
            v = tile.load(V, span, head // group, j)
            rounded = p.to(v.dtype)
            l = idea.add_by_matmul(rounded, l) if SUM else l + tl.sum(p, 1)[:, None]
            acc = tl.dot(rounded, v, acc)

    total = tl.max(l, 1)  # its columns are all the same
    fully_masked = total == 0  # such a row ends with o = 0 and lse = -inf
    tile.store(O, span, head, i, acc * (1 / tl.where(fully_masked, 1.0, total))[:, None])
    at = (batch * heads + head).to(tl.int64) * n_q + rows
    tl.store(LSE + at, base * late + tl.log(total * 0.5**LIFT), mask=rows < n_q)


@triton.jit
def _finite(m, edge: tl.constexpr):
    """On an edge, a row may have seen no key. It has m = -inf, and -inf - -inf is NaN."""
    return tl.where(m == float("-inf"), 0.0, m) if edge else m


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    ideas: Ideas,
    tiles: Tiles | None = None,
    precision: str = "tf32x3",
) -> tuple[Tensor, Tensor]:
    """`(o, lse)`, in the portable forward's tiles unless others are given.

    `precision` is that of the rescaling product. "tf32" cuts acc to 11 bits at every step, so the
    default splits it in two, and takes three products.
    """
    (batch, heads, n_q, _), (_, key_heads, n_k, d_v) = q.shape, v.shape
    branches = ideas.matmul_rescale or ideas.lazy_rescale  # which costs registers, as a mask does
    tiles = tiles or table.choose(q, v, extras=branches).forward
    n_tiles = -(-n_q // tiles.block_q)
    o = memory.writable(q, d_v, options)
    lse = q.new_empty((batch, heads, n_q), dtype=torch.float32)
    early = scores.scaled_early(options)
    constants = memory.padded_dim(d_v), early, *ideas, ideas.lift, precision
    launch(
        tensorized_kernel, batch * heads * n_tiles, q, tiles,
        memory.describe(memory.readable(q), tiles.block_q, None),
        memory.describe(memory.readable(k), tiles.block_k, None),
        memory.describe(memory.readable(v), tiles.block_k, None),
        memory.describe(o, tiles.block_q, None),
        lse, options.scale, heads, heads // key_heads, n_q, n_k, options.right, n_tiles,
        tiles.block_q, tiles.block_k, *constants,
    )  # fmt: skip
    return o.contiguous(), lse
