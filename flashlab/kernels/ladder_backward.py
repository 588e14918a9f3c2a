"""Lesson 09's kernels with a switch for each change that lesson 18 makes to them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.basic.backward import triton_delta
from flashlab.kernels.basic.limits import check_backward
from flashlab.kernels.basic.tiles import store_tile
from flashlab.kernels.ladder import fetch
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.kernels.variants.scores import LOG2_E


class BackwardRung(NamedTuple):
    """The defaults are lesson 09's kernels."""

    base_2: bool = False
    edges: bool = False  # mask only the tiles that need it
    keys_down: bool = False  # for dk and dv, make each tile with a row for each key
    tma: bool = False
    dq_tiles: Tiles = Tiles(64, 64, num_warps=4, num_stages=2)
    dk_dv_tiles: Tiles = Tiles(64, 64, num_warps=4, num_stages=2)


@triton.jit
def put(X, head, at, n, tile, tma: tl.constexpr):
    """`x[head, at : at + len(tile)] = tile`. Rows past the end are dropped."""
    block: tl.constexpr = tile.shape[0]
    d: tl.constexpr = tile.shape[1]
    if tma:
        X.store([0, head, at, 0], tile.to(X.dtype).reshape(1, 1, block, d))
    else:
        store_tile(X + head.to(tl.int64) * n * d, at + tl.arange(0, block), n, d, tile)


@triton.jit
def statistics(lse_ptr, delta_ptr, head, rows, n_q, base_2: tl.constexpr):
    at = head.to(tl.int64) * n_q + rows
    lse = tl.load(lse_ptr + at, mask=rows < n_q, other=0.0)
    return lse * LOG2_E if base_2 else lse, tl.load(delta_ptr + at, mask=rows < n_q, other=0.0)


@triton.jit
def weights(
    s, lse, scale, rows, cols, n_q, n_k,
    causal: tl.constexpr, masked: tl.constexpr, base_2: tl.constexpr,
):  # fmt: skip
    """`lse`, `rows` and `cols` broadcast against `s`, whichever way round that is."""
    p = tl.exp2(s * (scale * LOG2_E) - lse) if base_2 else tl.exp(s * scale - lse)
    if masked:
        seen = cols < n_k
        if causal:
            seen = seen & (cols <= rows + (n_k - n_q))
        p = tl.where(seen, p, 0.0)
    return p


@triton.jit
def dk_dv_kernel(
    Q, K, V, DO, DK, DV, lse_ptr, delta_ptr, n_q, n_k, scale,
    d: tl.constexpr, causal: tl.constexpr, block_q: tl.constexpr, block_k: tl.constexpr,
    base_2: tl.constexpr, edges: tl.constexpr, tma: tl.constexpr, keys_down: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(n_k, block_k)
    head, j = tl.program_id(0) // tiles, tl.program_id(0) % tiles * block_k
    cols = j + tl.arange(0, block_k)
    k_tile = fetch(K, head, j, n_k, block_k, d, tma)
    v_tile = fetch(V, head, j, n_k, block_k, d, tma)
    dk = tl.zeros([block_k, d], tl.float32)
    dv = tl.zeros([block_k, d], tl.float32)
    # No query before `start` sees a key of this block, and those from `whole` on see them all.
    # Keys past the end need no mask: they spoil only their own rows, which are never stored.
    start, whole = 0, 0
    if causal:
        start = tl.maximum(j - (n_k - n_q), 0) // block_q * block_q
        whole = tl.cdiv(tl.maximum(j + block_k - 1 - (n_k - n_q), 0), block_q) * block_q
    whole = tl.minimum(whole, n_q) if edges else n_q

    for plain in tl.static_range(1 if edges and not causal else 0, 2 if edges else 1):
        for i in range(whole if plain else start, n_q if plain else whole, block_q):
            rows = i + tl.arange(0, block_q)
            q_tile = fetch(Q, head, i, n_q, block_q, d, tma)
            do_tile = fetch(DO, head, i, n_q, block_q, d, tma)
            lse, delta = statistics(lse_ptr, delta_ptr, head, rows, n_q, base_2)
            if keys_down:  # (block_k, block_q)
                s = tl.dot(k_tile, q_tile.T, input_precision="ieee")
                p = weights(
                    s, lse[None, :], scale, rows[None, :], cols[:, None], n_q, n_k,
                    causal, not plain, base_2,
                )  # fmt: skip
                ds = p * (tl.dot(v_tile, do_tile.T, input_precision="ieee") - delta[None, :])
                p, ds = p.to(do_tile.dtype), ds.to(q_tile.dtype)
            else:  # (block_q, block_k), and then transposed
                s = tl.dot(q_tile, k_tile.T, input_precision="ieee")
                p = weights(
                    s, lse[:, None], scale, rows[:, None], cols[None, :], n_q, n_k,
                    causal, not plain, base_2,
                )  # fmt: skip
                ds = p * (tl.dot(do_tile, v_tile.T, input_precision="ieee") - delta[:, None])
                p, ds = p.to(do_tile.dtype).T, ds.to(q_tile.dtype).T
            dv += tl.dot(p, do_tile, input_precision="ieee")
            dk += tl.dot(ds, q_tile, input_precision="ieee")
    put(DK, head, j, n_k, dk * scale, tma)
    put(DV, head, j, n_k, dv, tma)


@triton.jit
def dq_kernel(
    Q, K, V, DO, DQ, lse_ptr, delta_ptr, n_q, n_k, scale,
    d: tl.constexpr, causal: tl.constexpr, block_q: tl.constexpr, block_k: tl.constexpr,
    base_2: tl.constexpr, edges: tl.constexpr, tma: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(n_q, block_q)
    head, i = tl.program_id(0) // tiles, tl.program_id(0) % tiles * block_q
    rows = i + tl.arange(0, block_q)
    q_tile = fetch(Q, head, i, n_q, block_q, d, tma)
    do_tile = fetch(DO, head, i, n_q, block_q, d, tma)
    lse, delta = statistics(lse_ptr, delta_ptr, head, rows, n_q, base_2)
    dq = tl.zeros([block_q, d], tl.float32)
    whole, stop = n_k, n_k  # as in the forward kernel
    if causal:
        whole = tl.maximum(i + 1 + (n_k - n_q), 0)
        stop = tl.minimum(i + block_q, n_q) + (n_k - n_q)
    whole = whole // block_k * block_k if edges else 0

    for masked in tl.static_range(0 if edges else 1, 2):
        for j in range(whole if masked else 0, stop if masked else whole, block_k):
            cols = j + tl.arange(0, block_k)
            k_tile = fetch(K, head, j, n_k, block_k, d, tma)
            v_tile = fetch(V, head, j, n_k, block_k, d, tma)
            s = tl.dot(q_tile, k_tile.T, input_precision="ieee")
            p = weights(
                s, lse[:, None], scale, rows[:, None], cols[None, :], n_q, n_k,
                causal, masked, base_2,
            )  # fmt: skip
            ds = p * (tl.dot(do_tile, v_tile.T, input_precision="ieee") - delta[:, None])
            dq += tl.dot(ds.to(k_tile.dtype), k_tile, input_precision="ieee")
    put(DQ, head, i, n_q, dq * scale, tma)


def ladder_backward(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, do: Tensor,
    causal: bool, rung: BackwardRung,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`(dq, dk, dv)`, as from lesson 09's `triton_backward`."""
    delta = triton_delta(o, do)
    check_backward(q, k, v, lse, do, delta, causal, *rung.dq_tiles[:2], owns="q")
    check_backward(q, k, v, lse, do, delta, causal, *rung.dk_dv_tiles[:2], owns="k")
    if not (q.numel() and k.numel()):
        raise ValueError(f"q {tuple(q.shape)} and k {tuple(k.shape)} must not be empty")
    (batch, heads, n_q, d), n_k = q.shape, k.shape[2]
    dq, dk, dv = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (q, k, v))
    flat = [
        memory.readable(x.contiguous().view(1, batch * heads, -1, d))
        for x in (q, k, v, do, dq, dk, dv)
    ]

    def arguments(tiles: Tiles, results: list[Tensor], owned: int) -> list[Any]:
        block_q, block_k = tiles[:2]
        tensors = [*flat[:4], *results]
        blocks = block_q, block_k, block_k, block_q, owned, owned
        described = map(memory.describe, tensors, blocks, [None] * 6)
        return [
            *(described if rung.tma else tensors), lse.contiguous(), delta, n_q, n_k, d**-0.5,
            d, causal, block_q, block_k, rung.base_2, rung.edges, rung.tma,
        ]  # fmt: skip

    tiles = rung.dk_dv_tiles
    programs = batch * heads * triton.cdiv(n_k, tiles.block_k)
    given = arguments(tiles, flat[5:], tiles.block_k)
    launch(dk_dv_kernel, programs, q, tiles, *given, rung.keys_down)
    tiles = rung.dq_tiles
    programs = batch * heads * triton.cdiv(n_q, tiles.block_q)
    launch(dq_kernel, programs, q, tiles, *arguments(tiles, flat[4:5], tiles.block_q))
    return dq, dk, dv
