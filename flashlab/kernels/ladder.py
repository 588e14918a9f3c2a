"""Lesson 08's kernel with a switch for each idea that plain Triton can add (lessons 15, 18)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.basic.limits import check_launch
from flashlab.kernels.basic.tiles import load_tile, store_tile, visible
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.kernels.variants.scores import LOG2_E


class Rung(NamedTuple):
    """The defaults are lesson 08's kernel."""

    base_2: bool = False
    edges: bool = False  # mask only the tiles that need it
    tma: bool = False
    longest_first: bool = False
    tiles: Tiles = Tiles(64, 64, num_warps=4, num_stages=3)
    widened: bool = False  # the values are widened to float32, in place of rounding the weights
    into_acc: bool = False  # the second product is told to add to acc


def rungs() -> dict[str, Rung]:
    """Each rung is the one before it, with one change."""
    changes: dict[str, dict] = {
        "base 2": {"base_2": True},
        "masks on edges only": {"edges": True},
        "copy engine": {"tma": True},  # TMA, by the name that it has in the recorded runs
        # The Gluon kernel's size: two warp groups, with 64 queries each.
        "larger tiles": {"tiles": Tiles(128, 128, num_warps=8, num_stages=3)},
        "longest first": {"longest_first": True},
    }
    rung = Rung()
    return {name: (rung := rung._replace(**change)) for name, change in changes.items()}


@triton.jit
def fetch(X, head, at, n, block: tl.constexpr, d: tl.constexpr, tma: tl.constexpr):
    """`x[head, at : at + block]`. Rows past the end come back as zeros."""
    if tma:  # X is a descriptor: it knows the shape, the strides and the tile's size
        return X.load([0, head, at, 0]).reshape(block, d)
    else:  # X is a pointer: an address and a mask for every number
        return load_tile(X + head.to(tl.int64) * n * d, at + tl.arange(0, block), n, d)


@triton.jit
def ladder_kernel(
    Q, K, V, O, lse_ptr, n_q, n_k, scale,
    d: tl.constexpr, causal: tl.constexpr, block_q: tl.constexpr, block_k: tl.constexpr,
    base_2: tl.constexpr, edges: tl.constexpr, tma: tl.constexpr,
    longest_first: tl.constexpr, widened: tl.constexpr, into_acc: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(n_q, block_q)
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    i = (tiles - 1 - tile if longest_first else tile) * block_q
    rows = i + tl.arange(0, block_q)
    q_tile = fetch(Q, head, i, n_q, block_q, d, tma)
    m = tl.full([block_q], -float("inf"), tl.float32)
    l = tl.zeros([block_q], tl.float32)
    acc = tl.zeros([block_q, d], tl.float32)
    whole, stop = n_k, n_k  # every row sees the keys before `whole`, and none those from `stop`
    if causal:
        whole = tl.maximum(i + 1 + (n_k - n_q), 0)
        stop = tl.minimum(i + block_q, n_q) + (n_k - n_q)
    whole = whole // block_k * block_k if edges else 0
    unit = scale * LOG2_E  # exp(scale * x) = exp2(unit * x)

    for masked in tl.static_range(0 if edges else 1, 2):  # unrolled into one loop or two
        for j in range(whole if masked else 0, stop if masked else whole, block_k):
            k_tile = fetch(K, head, j, n_k, block_k, d, tma)
            v_tile = fetch(V, head, j, n_k, block_k, d, tma)
            s = tl.dot(q_tile, k_tile.T, input_precision="ieee")
            s = s if base_2 else s * scale
            if masked:
                seen = visible(rows, j + tl.arange(0, block_k), n_q, n_k, causal)
                s = tl.where(seen, s, -float("inf"))
            m_new = tl.maximum(m, tl.max(s, 1) * unit if base_2 else tl.max(s, 1))
            base = tl.where(m_new == -float("inf"), 0.0, m_new) if masked else m_new
            if base_2:  # for each score, one multiply-add and one exp2
                alpha, p = tl.exp2(m - base), tl.exp2(s * unit - base[:, None])
            else:
                alpha, p = tl.exp(m - base), tl.exp(s - base[:, None])
            l = alpha * l + tl.sum(p, 1)
            v_tile = v_tile.to(tl.float32) if widened else v_tile
            p = p.to(v_tile.dtype)
            if into_acc:
                acc = tl.dot(p, v_tile, alpha[:, None] * acc, input_precision="ieee")
            else:
                acc = alpha[:, None] * acc + tl.dot(p, v_tile, input_precision="ieee")
            m = m_new

    o = acc / tl.where(l == 0, 1.0, l)[:, None]
    first = head.to(tl.int64) * n_q  # this head's first row
    if tma:
        O.store([0, head, i, 0], o.to(O.dtype).reshape(1, 1, block_q, d))
    else:
        store_tile(O + first * d, rows, n_q, d, o)
    tl.store(lse_ptr + first + rows, (m / LOG2_E if base_2 else m) + tl.log(l), mask=rows < n_q)


def ladder_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, rung: Rung
) -> tuple[Tensor, Tensor]:
    """`(o, lse)`, as from lesson 08's `triton_forward`."""
    block_q, block_k = rung.tiles[:2]
    check_launch(q, k, v, causal, block_q, block_k)
    if not (q.numel() and k.numel()):
        raise ValueError(f"q {tuple(q.shape)} and k {tuple(k.shape)} must not be empty")
    (batch, heads, n_q, d), n_k = q.shape, k.shape[2]
    o, lse = q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)
    flat = [memory.readable(x.contiguous().view(1, batch * heads, -1, d)) for x in (q, k, v, o)]
    described = map(memory.describe, flat, (block_q, block_k, block_k, block_q), [None] * 4)
    launch(
        ladder_kernel, batch * heads * triton.cdiv(n_q, block_q), q, rung.tiles,
        *(described if rung.tma else flat), lse, n_q, n_k, d**-0.5, d, causal,
        block_q, block_k, rung.base_2, rung.edges, rung.tma, rung.longest_first,
        rung.widened, rung.into_acc,
    )  # fmt: skip
    return o, lse
