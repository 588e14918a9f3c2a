"""The forward pass on FP8 tensor cores: one program for each tile of queries.

While the keys of a tile share one scale, and so do its values, both come out of the products for
nothing. From the first tile where they do not, and under a mask, a slower loop scales each column.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels import runtime
from flashlab.kernels.fp8 import weights
from flashlab.kernels.fp8.quantize import BLOCK, Quantized, interleave_keys
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory, tile
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import packed
from flashlab.kernels.variants.band import Band, key_tiles, visible
from flashlab.kernels.variants.scores import LOG2_E
from flashlab.options import Options


class Setting(NamedTuple):
    tiles: Tiles
    registers: int | None = None  # at most, for each thread. With 168, three programs fit at once.


HOPPER = Setting(Tiles(64, BLOCK, 4, 2), 168)  # timed by tools/recorders/record_frontier.py
ELSEWHERE = Setting(Tiles(64, BLOCK, 4, 2))  # not measured: sized to fit in 99 KB


@triton.jit(do_not_specialize=(*tile.SIZES, "group"))
def fp8_kernel(
    Q, K, V, O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL, scale,
    heads, group, n_q, n_k, right, n_tiles,
    block_q: tl.constexpr, block: tl.constexpr, d_v: tl.constexpr,
):  # fmt: skip
    batch, head, index = tile.locate(heads, n_tiles)
    i = (n_tiles - 1 - index) * block_q  # last first: under a causal mask it has the most to do
    span, band, key_head = packed.Span(batch, 0, 0, 0), Band(n_q, n_k, None, right), head // group
    rows = i + tl.arange(0, block_q)
    q = tile.load(Q, span, head, i)
    flat_head, in_tile = (batch * heads + head).to(tl.int64), tl.arange(0, block)
    q_unit = tl.load(Q_SCALES + flat_head * tl.cdiv(n_q, block) * block + rows) * (scale * LOG2_E)
    first_key = flat_head // group * tl.cdiv(n_k, block) * block
    K_SCALES, V_SCALES = K_SCALES + first_key, V_SCALES + 2 * first_key
    m = tl.full([block_q], float("-inf"), tl.float32)  # see weights.py
    peak = tl.full([block_q], float("-inf"), tl.float32)
    l = tl.zeros([block_q], tl.float32)
    acc = tl.zeros([block_q, d_v], tl.float32)

    _, _, whole, stop = key_tiles(i, band, block_q, block)
    whole = tl.minimum(whole, tl.load(SHARED_UNTIL + flat_head // group))
    for by_column in tl.static_range(2):  # unrolled: a loop of each kind
        for j in range(whole if by_column else 0, stop if by_column else whole, block):
            cols = tl.multiple_of(j, block) + in_tile
            at = cols if by_column else j
            dots = tl.dot(q, tile.load(K, span, key_head, j).T)
            # Loaded any sooner, the scales of a whole tile would push acc out of the registers.
            k_scale, log_v_scale = tl.load(K_SCALES + at), tl.load(V_SCALES + at + j)
            # A value's scale joins its key's weight, and is taken out again for that weight's sum.
            if by_column:
                power = dots * k_scale[None, :] * q_unit[:, None] + log_v_scale[None, :]
                seen = visible(rows[:, None], cols[None, :], band)
                p, ratio, m, peak = weights.by_column(tl.where(seen, power, float("-inf")), m, peak)
                l_tile = tl.sum(p * tl.load(V_SCALES + at + j + block)[None, :], 1)
            else:
                slope, shift, ratio, m, peak = weights.shared_scale(
                    tl.max(dots, 1), q_unit * k_scale, log_v_scale, m, peak
                )
                p = tl.exp2(dots * slope[:, None] - shift[:, None])
                l_tile = tl.sum(p, 1) * tl.load(V_SCALES + at + j + block)
            v = V.load([batch, key_head, 0, j]).reshape(d_v, block).T
            pv = tl.dot(interleave_keys(p).to(tl.float8e4nv), v)
            l = ratio * l + l_tile
            acc = tl.fma(ratio[:, None], acc, pv)  # Triton would move a `+` into the product

    l = tl.where(l == 0, 1.0, l)  # a row that saw no key ends with o = 0 and lse = -inf
    tile.store(O, span, head, i, acc * (1 / l)[:, None])
    tl.store(LSE + flat_head * n_q + rows, (m + tl.log2(l)) * (1 / LOG2_E), mask=rows < n_q)


def forward(
    x: Quantized, q: Tensor, v: Tensor, causal: bool, setting: Setting | None = None
) -> tuple[Tensor, Tensor]:
    """`(o, lse)`. `q` and `v` are the tensors that were quantised, and give only their shapes."""
    (batch, heads, n_q, _), (_, key_heads, n_k, _) = q.shape, v.shape
    d_v = x.v8.shape[2]
    on_hopper = runtime.target(q.get_device()).capability == 90
    tiles, registers = setting or (HOPPER if on_hopper else ELSEWHERE)
    n_tiles = -(-n_q // tiles.block_q)
    o = fresh(memory.writable(q, v.shape[3], Options()))
    lse = fresh(q.new_empty((batch, heads, n_q), dtype=torch.float32))
    launch(
        fp8_kernel, batch * heads * n_tiles, q, tiles,
        memory.describe(x.q8, tiles.block_q, None),
        memory.describe(x.k8, BLOCK, None),
        memory.describe(x.v8, d_v, None, BLOCK),
        memory.describe(o, tiles.block_q, None, d_v),
        lse, x.q_scales, x.k_scales, x.v_scales, x.shared_until, x.scale,
        heads, heads // key_heads, n_q, n_k, 0 if causal else None, n_tiles,
        tiles.block_q, BLOCK, d_v, maxnreg=registers,
    )  # fmt: skip
    return o.contiguous(), lse
