"""Right answers for lesson 09, written in other ways than its solutions."""

import math

import torch
from torch.nn.functional import pad

import flashlab

flashlab.setup(require_triton=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def place(head, rows, n, D: tl.constexpr):
    return (head * n + rows)[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def fetch(X, head, rows, n, D: tl.constexpr):
    return tl.load(X + place(head, rows, n, D), rows[:, None] < n, 0.0)


@triton.jit
def delta_of_heads(OUT, DO, DELTA, n, D: tl.constexpr, BQ: tl.constexpr):
    h, r = tl.program_id(0), tl.program_id(1) * BQ + tl.arange(0, BQ)
    products = fetch(OUT, h, r, n, D).T.to(tl.float32) * fetch(DO, h, r, n, D).T
    tl.store(DELTA + h * n + r, tl.sum(products, 0), r < n)


def delta_head_by_head(o, do, block_q):
    (b, h, n, d), delta = o.shape, torch.empty(o.shape[:-1], device=o.device)
    delta_of_heads[b * h, triton.cdiv(n, block_q)](o, do, delta, n, d, block_q)
    return delta


@triton.jit
def delta_of_products(OUT, DO, DELTA, n, D: tl.constexpr, BQ: tl.constexpr):
    r = tl.program_id(0) * BQ + tl.arange(0, BQ)
    pairs = dot(fetch(DO, 0, r, n, D), fetch(OUT, 0, r, n, D).T)
    tl.store(DELTA + r, tl.sum(tl.where(r[:, None] == r[None, :], pairs, 0.0), 1), r < n)


def delta_from_a_diagonal(o, do, block_q):
    delta = torch.empty(o.shape[:-1], device=o.device)
    n = delta.numel()
    delta_of_products[(triton.cdiv(n, block_q),)](o, do, delta, n, o.shape[-1], block_q)
    return delta


# fmt: off
@triton.jit
def transposed(
    Q, K, V, L, DO, DELTA, h, r, c, n_q, n_k, reach, bias, scale, D: tl.constexpr
):
    """p and ds, in base 2, with the keys down the side. Query r sees the keys up to r + reach."""
    lse = tl.load(L + h * n_q + r, r < n_q, float("inf"))[None, :]
    delta = tl.load(DELTA + h * n_q + r, r < n_q, 0.0)[None, :]
    scores = dot(fetch(K, h, c, n_k, D), fetch(Q, h, r, n_q, D).T) * scale + bias
    p = tl.exp2((scores - lse) * 1.4426950408889634)
    p = tl.where((c[:, None] < n_k) & (c[:, None] <= r[None, :] + reach), p, 0.0)
    return p, p * (dot(fetch(V, h, c, n_k, D), fetch(DO, h, r, n_q, D).T) - delta)


@triton.jit
def fused(
    Q, K, V, L, DO, DELTA, DQ, DK, DV, n_q, n_k, reach, scale,
    D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, WITH_DQ: tl.constexpr,
):
    h, j = tl.program_id(0), tl.program_id(1) * BK
    c = j + tl.arange(0, BK)
    dk, dv = tl.zeros([BK, D], tl.float32), tl.zeros([BK, D], tl.float32)
    for i in range(tl.maximum(0, j - reach), n_q, BQ):
        r = i + tl.arange(0, BQ)
        p, ds = transposed(Q, K, V, L, DO, DELTA, h, r, c, n_q, n_k, reach, 0.0, scale, D)
        ds = (ds * scale).to(Q.dtype.element_ty)
        dv += dot(p.to(ds.dtype), fetch(DO, h, r, n_q, D))
        dk += dot(ds, fetch(Q, h, r, n_q, D))
        if WITH_DQ:
            share = dot(ds.T, fetch(K, h, c, n_k, D))
            tl.atomic_add(DQ + place(h, r, n_q, D), share, r[:, None] < n_q)
    tl.store(DK + place(h, c, n_k, D), dk, c[:, None] < n_k)
    tl.store(DV + place(h, c, n_k, D), dv, c[:, None] < n_k)


@triton.jit
def dq_of_a_range(
    Q, K, V, L, DO, DELTA, DQ, n_q, n_k, reach, span, scale,
    D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, ATOMIC: tl.constexpr,
):
    """Each program along axis 2 takes a run of `span` keys. Without atomics, it has its own DQ."""
    h, i, split = tl.program_id(0), tl.program_id(1) * BQ, tl.program_id(2)
    r, dq = i + tl.arange(0, BQ), tl.zeros([D, BQ], tl.float32)
    stop = tl.minimum(n_k, (split + 1) * span)
    for j in range(split * span, tl.minimum(i + BQ + reach, stop), BK):
        c = j + tl.arange(0, BK)
        _, ds = transposed(Q, K, V, L, DO, DELTA, h, r, c, n_q, n_k, reach, 0.0, scale, D)
        dq = tl.dot(fetch(K, h, c, n_k, D).T, ds.to(K.dtype.element_ty), dq, input_precision="ieee")
    if ATOMIC:
        tl.atomic_add(DQ + place(h, r, n_q, D), dq.T * scale, r[:, None] < n_q)
    else:
        at = place(h * tl.num_programs(2) + split, r, n_q, D)
        tl.store(DQ + at, dq.T * scale, r[:, None] < n_q)


@triton.jit
def dbias_on_a_flat_grid(
    Q, K, V, L, DO, DELTA, BIAS, DBIAS, batch, heads, n_q, n_k, scale,
    D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
):
    h, tile, across = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.cdiv(n_k, BK)
    r, c = tile // across * BQ + tl.arange(0, BQ), tile % across * BK + tl.arange(0, BK)
    at, real = (h * n_q + r[None, :]) * n_k + c[:, None], (r[None, :] < n_q) & (c[:, None] < n_k)
    bias, total = tl.load(BIAS + at, real, 0.0), tl.zeros([BK, BQ], tl.float32)
    for head in range(h, batch * heads, heads):
        total += transposed(Q, K, V, L, DO, DELTA, head, r, c, n_q, n_k, n_k, bias, scale, D)[1]
    tl.store(DBIAS + at, total, real)


@triton.jit
def unmasked(Q, K, V, L, DO, DELTA, h, r, c, N_Q, N_K, added, scale, D: tl.constexpr):
    """p and ds from padded tensors, which need no masked load. `added` goes into the scores."""
    rows, keys = place(h, r, N_Q, D), place(h, c, N_K, D)
    scores = dot(tl.load(Q + rows), tl.load(K + keys).T) * scale + added
    p = tl.exp(scores - tl.load(L + h * N_Q + r)[:, None])
    dp = dot(tl.load(DO + rows), tl.load(V + keys).T)
    return p, p * dp - p * tl.load(DELTA + h * N_Q + r)[:, None]


@triton.jit
def either_owner(
    Q, K, V, L, DO, DELTA, FIRST, DV, N_Q, N_K, n_k, reach, scale,
    D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, OWNS_KEYS: tl.constexpr,
):
    """dk and dv, or else dq. It walks back from the last tile, and tests each for being hidden."""
    OWN: tl.constexpr = BK if OWNS_KEYS else BQ
    h, own = tl.program_id(1), tl.program_id(0)
    first, dv = tl.zeros([OWN, D], tl.float32), tl.zeros([OWN, D], tl.float32)
    for other in range((N_Q // BQ if OWNS_KEYS else N_K // BK) - 1, -1, -1):
        i, j = (other if OWNS_KEYS else own) * BQ, (own if OWNS_KEYS else other) * BK
        if j < i + BQ + reach:
            r, c = i + tl.arange(0, BQ), j + tl.arange(0, BK)
            seen = c[None, :] <= tl.minimum(r[:, None] + reach, n_k - 1)
            added = tl.where(seen, 0.0, -float("inf"))
            p, ds = unmasked(Q, K, V, L, DO, DELTA, h, r, c, N_Q, N_K, added, scale, D)
            p, ds = p.to(Q.dtype.element_ty), ds.to(Q.dtype.element_ty)
            if OWNS_KEYS:
                first += dot(ds.T, tl.load(Q + place(h, r, N_Q, D)))
                dv += dot(p.T, tl.load(DO + place(h, r, N_Q, D)))
            else:
                first += dot(ds, tl.load(K + place(h, c, N_K, D)))
    at = place(h, own * OWN + tl.arange(0, OWN), N_K if OWNS_KEYS else N_Q, D)
    tl.store(FIRST + at, first * scale)
    if OWNS_KEYS:
        tl.store(DV + at, dv)


@triton.jit
def dbias_of_padded(
    Q, K, V, L, DO, DELTA, BIAS, DBIAS, N_Q, N_K, scale,
    BATCH: tl.constexpr, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
):
    h, heads = tl.program_id(0), tl.num_programs(0)
    r, c = tl.program_id(2) * BQ + tl.arange(0, BQ), tl.program_id(1) * BK + tl.arange(0, BK)
    at = (h * N_Q + r)[:, None] * N_K + c[None, :]
    bias, total = tl.load(BIAS + at), tl.zeros([BQ, BK], tl.float32)
    for b in tl.static_range(BATCH):
        total += unmasked(Q, K, V, L, DO, DELTA, b * heads + h, r, c, N_Q, N_K, bias, scale, D)[1]
    tl.store(DBIAS + at, total)


@triton.jit
def forward_in_base_2(
    Q, K, V, OUT, L, n_q, n_k, reach, scale, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr
):
    h, i = tl.program_id(0), tl.program_id(1) * BQ
    r, m = i + tl.arange(0, BQ), tl.full([BQ], -3e38, tl.float32)
    q, l, acc = fetch(Q, h, r, n_q, D), tl.zeros([BQ], tl.float32), tl.zeros([BQ, D], tl.float32)
    for j in range(0, tl.minimum(n_k, i + BQ + reach), BK):
        c = j + tl.arange(0, BK)
        scores = dot(q, fetch(K, h, c, n_k, D).T) * scale
        seen = (c[None, :] < n_k) & (c[None, :] <= r[:, None] + reach)
        scores = tl.where(seen, scores, -float("inf"))
        top = tl.maximum(m, tl.max(scores, 1))
        alpha, p = tl.exp2(m - top), tl.exp2(scores - top[:, None])
        acc = acc * alpha[:, None] + dot(p.to(q.dtype), fetch(V, h, c, n_k, D))
        m, l = top, l * alpha + tl.sum(p, 1)
    tl.store(OUT + place(h, r, n_q, D), acc / tl.maximum(l, 1e-30)[:, None], r[:, None] < n_q)
    tl.store(L + h * n_q + r, m + tl.log2(l), r < n_q)
# fmt: on


def reach_of(q, k, causal):
    return k.shape[-2] - q.shape[-2] * causal


def one_launch(q, k, v, lse, do, delta, causal, block_q, block_k, with_dq=True, total=None):
    """FlashAttention-2's design: programs own keys, and add to a dq of dtype `total`."""
    (b, h, n_q, d), n_k = q.shape, k.shape[2]
    inputs = [x.contiguous() for x in (q, k, v, lse, do, delta)]
    results = (
        torch.zeros(q.shape, dtype=total, device=q.device),
        torch.zeros(k.shape, device=q.device),
        torch.zeros(k.shape, device=q.device),
    )
    sizes = n_q, n_k, reach_of(q, k, causal), d**-0.5, d, block_q, block_k
    fused[b * h, triton.cdiv(n_k, block_k)](*inputs, *results, *sizes, with_dq)
    return tuple(x.to(q.dtype) for x in results)


def dk_dv_transposed(*arguments):
    return one_launch(*arguments, with_dq=False)[1:]


def dq_by_ranges(dq, inputs, causal, blocks, splits=1, atomic=False):
    q, k = inputs[:2]
    (n_q, d), n_k = q.shape[-2:], k.shape[-2]
    span = triton.cdiv(triton.cdiv(n_k, blocks[1]), splits) * blocks[1]
    grid = q.shape[:-2].numel(), triton.cdiv(n_q, blocks[0]), splits
    sizes = n_q, n_k, reach_of(q, k, causal), span, d**-0.5, d, *blocks
    dq_of_a_range[grid](*(x.contiguous() for x in inputs), dq, *sizes, atomic)
    return dq


def dq_transposed(q, k, v, lse, do, delta, causal, *blocks):
    return dq_by_ranges(q.new_empty(q.shape), (q, k, v, lse, do, delta), causal, blocks)


def splits_by_atomics(q, k, v, lse, do, delta, splits, block):
    inputs = q, k, v, lse, do, delta
    return dq_by_ranges(torch.zeros_like(q), inputs, False, (block, block), splits, atomic=True)


def splits_by_ranges(q, k, v, lse, do, delta, splits, block):
    shares = q.new_empty(splits, *q.shape)
    return sum(dq_by_ranges(shares, (q, k, v, lse, do, delta), False, (block, block), splits))


def dbias_transposed(q, k, v, bias, lse, do, delta, block_q, block_k):
    (batch, heads, n_q, d), n_k, dbias = q.shape, k.shape[2], torch.empty_like(bias)
    grid = (heads * triton.cdiv(n_q, block_q) * triton.cdiv(n_k, block_k),)
    sizes = batch, heads, n_q, n_k, d**-0.5, d, block_q, block_k
    dbias_on_a_flat_grid[grid](q, k, v, lse, do, delta, bias, dbias, *sizes)
    return dbias


def padded(q, k, v, lse, do, delta, block_q, block_k):
    """Whole blocks. An lse of +inf gives weights of 0, in padding and in rows that see nothing."""
    rows, keys = -q.shape[2] % block_q, -k.shape[2] % block_k
    lse = pad(lse.masked_fill(lse.isneginf(), torch.inf), (0, rows), value=torch.inf)
    q, do, k, v = (pad(x, (0, 0, 0, n)) for x, n in ((q, rows), (do, rows), (k, keys), (v, keys)))
    return [x.contiguous() for x in (q, k, v, lse, do, pad(delta, (0, rows)))]


def by_owner(owns_keys, q, k, v, lse, do, delta, causal, *blocks):
    inputs, (b, h, _, d) = padded(q, k, v, lse, do, delta, *blocks), q.shape
    first, dv = torch.empty_like(inputs[owns_keys]), torch.empty_like(inputs[2])
    lengths = inputs[0].shape[2], inputs[1].shape[2]
    sizes = *lengths, k.shape[2], reach_of(q, k, causal), d**-0.5, d, *blocks
    either_owner[first.shape[2] // blocks[owns_keys], b * h](*inputs, first, dv, *sizes, owns_keys)
    return first[:, :, : (q, k)[owns_keys].shape[2]], dv[:, :, : k.shape[2]]


def dk_dv_padded(*arguments):
    return by_owner(True, *arguments)


def dq_padded(*arguments):
    return by_owner(False, *arguments)[0]


def dbias_padded(q, k, v, bias, lse, do, delta, block_q, block_k):
    inputs, (heads, n_q, n_k) = padded(q, k, v, lse, do, delta, block_q, block_k), bias.shape
    bias = pad(bias, (0, -n_k % block_k, 0, -n_q % block_q))
    (_, rows, keys), d, dbias = bias.shape, q.shape[-1], torch.empty_like(bias)
    sizes = rows, keys, d**-0.5, len(q), d, block_q, block_k
    dbias_of_padded[heads, keys // block_k, rows // block_q](*inputs, bias, dbias, *sizes)
    return dbias[:, :n_q, :n_k]


def function_with(gradients):
    """A capstone that saves lse in base 2, and leaves delta to PyTorch."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, block_q, block_k):
            (b, h, n_q, d), ctx.options = q.shape, (causal, block_q, block_k)
            o, lse = q.new_empty(q.shape), torch.empty(b, h, n_q, device=q.device)
            sizes = n_q, k.shape[2], reach_of(q, k, causal), d**-0.5 / math.log(2), d
            forward_in_base_2[b * h, triton.cdiv(n_q, block_q)](
                *(x.contiguous() for x in (q, k, v)), o, lse, *sizes, block_q, block_k
            )
            ctx.save_for_backward(q, k, v, o, lse)
            return o

        @staticmethod
        def backward(ctx, do):
            q, k, v, o, lse = ctx.saved_tensors
            known = q, k, v, lse * math.log(2), do, (do.float() * o).sum(-1)
            return *gradients(*known, *ctx.options), None, None, None

    return Attention


ANSWERS = {
    "triton_delta": [delta_head_by_head, delta_from_a_diagonal],
    "triton_dk_dv": [dk_dv_transposed, dk_dv_padded],
    "triton_dq": [dq_transposed, dq_padded],
    "fix_split_dq": [splits_by_atomics, splits_by_ranges],
    "triton_dbias": [dbias_transposed, dbias_padded],
    "MyTritonAttention": [
        function_with(one_launch),
        function_with(lambda *x: (dq_padded(*x), *dk_dv_padded(*x))),
    ],
}
