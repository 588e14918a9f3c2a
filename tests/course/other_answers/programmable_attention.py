"""Right answers to lesson 19's exercises, written differently from the solutions."""

import torch

import flashlab

flashlab.setup(require_triton=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from flashlab.kernels.basic.block_mask import block_mask, clamped, list_bounds  # noqa: E402
from flashlab.kernels.basic.tiles import load_tile, store_tile  # noqa: E402
from flashlab.kernels.basic.variants import documents  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# fmt: off


@triton.jit
def row_of_kinds(K, n_q, n_k, F: tl.constexpr, arg, BQ: tl.constexpr, BK: tl.constexpr):
    """A program for each row of tiles, with a maximum and a minimum, and positions that wrap."""
    i = tl.program_id(0) * BQ + tl.arange(0, BQ)[:, None]
    for t in range(tl.cdiv(n_k, BK)):
        j = t * BK + tl.arange(0, BK)[None, :]
        x = tl.where((i < n_q) & (j < n_k), F(i % n_q, j % n_k, arg).to(tl.int32), 0)
        tl.store(K + tl.program_id(0) * tl.cdiv(n_k, BK) + t, tl.max(x) + tl.min(x))


def by_rows(mask_mod, arg, n_q, n_k, block_q, block_k):
    kinds = torch.zeros(-(-n_q // block_q), -(-n_k // block_k), dtype=torch.int32, device=DEVICE)
    row_of_kinds[(len(kinds),)](kinds, n_q, n_k, mask_mod, arg, block_q, block_k)
    return kinds


@triton.jit
def flat_kind(K, n_q, n_k, across, F: tl.constexpr, arg, BQ: tl.constexpr, BK: tl.constexpr):
    """The tile as one long vector, and a branch for each kind."""
    t, x = tl.program_id(0), tl.arange(0, BQ * BK)
    i, j = t // across * BQ + x // BK, t % across * BK + x % BK
    real = (i < n_q) & (j < n_k)
    hidden = tl.sum(tl.where(real & F(tl.where(real, i, 0), tl.where(real, j, 0), arg), 0, 1))
    if hidden == 0:
        tl.store(K + t, 2)
    elif hidden < BQ * BK:
        tl.store(K + t, 1)
    else:
        tl.store(K + t, 0)


def flat(mask_mod, arg, n_q, n_k, block_q, block_k):
    down, across = triton.cdiv(n_q, block_q), triton.cdiv(n_k, block_k)
    kinds = torch.empty(down * across, dtype=torch.int32, device=DEVICE)
    flat_kind[(down * across,)](kinds, n_q, n_k, across, mask_mod, arg, block_q, block_k)
    return kinds.view(down, across)


@triton.jit
def merged(o, lse, s, v):
    """Lesson 03's merge of a finished result with one tile."""
    top = tl.maximum(lse, tl.max(s, 1))
    top = tl.where(top > -float("inf"), top, 0.0)
    old, p = tl.exp(lse - top), tl.exp(s - top[:, None])
    total = old + tl.sum(p, 1)
    o = tl.dot(p.to(v.dtype), v, o * old[:, None], input_precision="ieee")
    return o / tl.maximum(total, 1e-30)[:, None], top + tl.log(total)


@triton.jit
def walker(Q, K, V, out, L, T, S, n_q, n_k, F: tl.constexpr, arg, ONE_LOOP: tl.constexpr,
           D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    """Either one loop from the end of the lists, or a loop for each list."""
    h, b = tl.program_id(0), tl.program_id(1)
    r = b * BQ + tl.arange(0, BQ)
    q = load_tile(Q + h * n_q * D, r, n_q, D)
    o, lse = tl.zeros([BQ, D], tl.float32), tl.full([BQ], -float("inf"), tl.float32)
    first, middle, stop = list_bounds(S, b)
    for part in tl.static_range(1 if ONE_LOOP else 2):
        low = middle if part else first
        high = stop if part or ONE_LOOP else middle
        for back in range(high - low):
            t = high - 1 - back
            c = tl.load(T + t) * BK + tl.arange(0, BK)
            k = load_tile(K + h * n_k * D, c, n_k, D)
            s = tl.dot(q, tl.trans(k), input_precision="ieee") / D**0.5
            if t >= middle if ONE_LOOP else part:
                i, j, real = clamped(r[:, None], c[None, :], n_q, n_k)
                s += tl.where(real & F(i, j, arg), 0.0, -float("inf"))
            o, lse = merged(o, lse, s, load_tile(V + h * n_k * D, c, n_k, D))
    store_tile(out + h * n_q * D, r, n_q, D, o)
    tl.store(L + h * n_q + r, lse, r < n_q)


def walking(one_loop):
    def walk(q, k, v, mask_mod, arg, block_q, block_k):
        (batch, heads, n_q, d), n_k = q.shape, k.shape[2]
        mask = block_mask(mask_mod, arg, n_q, n_k, block_q, block_k, q.device)
        o, lse = torch.zeros_like(q), torch.zeros(q.shape[:3], device=q.device)
        walker[(batch * heads, len(mask.kinds))](
            q, k, v, o, lse, *mask.by_query, n_q, n_k, mask_mod, arg, one_loop, d, block_q, block_k)
        return o, lse
    return walk


@triton.jit
def block_ranges(DOC, K, n, BQ: tl.constexpr, BK: tl.constexpr):
    """Loads both blocks whole, and compares their least and greatest documents."""
    i = tl.program_id(0) * BQ + tl.arange(0, BQ)
    j = tl.program_id(1) * BK + tl.arange(0, BK)
    a, b = tl.load(DOC + tl.minimum(i, n - 1)), tl.load(DOC + tl.minimum(j, n - 1))
    kind = 1
    if tl.min(j) > tl.max(i) or tl.max(b) < tl.min(a):
        kind = 0
    if tl.max(i) < n and tl.max(j) <= tl.min(i) and tl.min(b) == tl.max(a):
        kind = 2
    tl.store(K + tl.program_id(0) * tl.cdiv(n, BK) + tl.program_id(1), kind)


def by_ranges(doc, block_q, block_k):
    kinds = doc.new_zeros(triton.cdiv(len(doc), block_q), triton.cdiv(len(doc), block_k))
    block_ranges[kinds.shape](doc, kinds, len(doc), block_q, block_k)
    return kinds


@triton.jit
def many_tiles(DOC, K, n, across, total, BQ, BK):
    """Each lane takes a tile."""
    t = tl.program_id(0) * 256 + tl.arange(0, 256)
    i, j, on = t // across * BQ, t % across * BK, t < total
    near = tl.load(DOC + i, on, 0) == tl.load(DOC + j + BK - 1, on & (j + BK <= i), -1)
    far = tl.load(DOC + j, on, 0) == tl.load(DOC + i + BQ - 1, i + BQ <= n, -1)
    below = tl.where(far, 2, tl.where(near, 1, 0))
    tl.store(K + t, tl.where(j + BK <= i, below, tl.where(j < i + BQ, 1, 0)), on)


def by_lanes(doc, block_q, block_k):
    kinds = doc.new_empty(triton.cdiv(len(doc), block_q), triton.cdiv(len(doc), block_k))
    many_tiles[(triton.cdiv(kinds.numel(), 256),)](
        doc, kinds, len(doc), kinds.shape[1], kinds.numel(), block_q, block_k)
    return kinds


@triton.jit
def window_keys(Q, K, V, L, DO, DELTA, DK, DV, n_q, n_k, left, right, SCAN: tl.constexpr,
                D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    """Queries down. Either aligned ends, or a loop over every block that tests each."""
    h, j = tl.program_id(0), tl.program_id(1) * BK
    c = j + tl.arange(0, BK)
    k, v = load_tile(K + h * n_k * D, c, n_k, D), load_tile(V + h * n_k * D, c, n_k, D)
    dk, dv = tl.zeros([BK, D], tl.float32), tl.zeros([BK, D], tl.float32)
    first, stop = tl.maximum(j - right, 0), tl.minimum(tl.minimum(j + BK, n_k) + left, n_q)
    low = 0 if SCAN else first // BQ
    high = tl.cdiv(n_q if SCAN else tl.where(first < stop, stop, 0), BQ)
    for b in range(low, high):
        r = b * BQ + tl.arange(0, BQ)
        gap = c[None, :] - r[:, None]
        seen = (gap >= -left) & (gap <= right) & (r[:, None] < n_q) & (c[None, :] < n_k)
        if tl.max(seen.to(tl.int32)) > 0 if SCAN else True:
            q, do = load_tile(Q + h * n_q * D, r, n_q, D), load_tile(DO + h * n_q * D, r, n_q, D)
            s = tl.dot(q, k.T, input_precision="ieee") * D**-0.5
            s -= tl.load(L + h * n_q + r, r < n_q, 0.0)[:, None]
            p = tl.exp(tl.where(seen, s, -float("inf")))
            dp = tl.dot(do, v.T, input_precision="ieee")
            ds = p * (dp - tl.load(DELTA + h * n_q + r, r < n_q, 0.0)[:, None]) * D**-0.5
            dv = tl.dot(p.T.to(q.dtype), do, dv, input_precision="ieee")
            dk = tl.dot(ds.T.to(q.dtype), q, dk, input_precision="ieee")
    store_tile(DK + h * n_k * D, c, n_k, D, dk)
    store_tile(DV + h * n_k * D, c, n_k, D, dv)


def window_gradients(scan):
    def launch(q, k, v, lse, do, delta, left, right, block_q, block_k):
        (batch, heads, n_k, d), dk, dv = k.shape, torch.zeros_like(k), torch.zeros_like(v)
        window_keys[(batch * heads, triton.cdiv(n_k, block_k))](
            q, k, v, lse, do, delta, dk, dv, q.shape[2], n_k, left, right, scan, d,
            block_q, block_k)
        return dk, dv
    return launch


@triton.jit
def sunk_rows(old, L, DO, new, sink, at, r, n, D: tl.constexpr):
    lse = tl.load(L + at + r, r < n, -float("inf"))
    top = tl.maximum(lse, sink)
    keys, own = tl.exp(lse - top), tl.exp(sink - top)
    o = load_tile(old + at * D, r, n, D).to(tl.float32) * (keys / (keys + own))[:, None]
    store_tile(new + at * D, r, n, D, o)
    do = load_tile(DO + at * D, r, n, D).to(tl.float32)
    return -tl.sum(o * do * (own / (keys + own))[:, None])


@triton.jit
def atomic_sinks(old, L, DO, S, new, DS, n, D: tl.constexpr, B: tl.constexpr):
    h = tl.program_id(1)
    at, r = (tl.program_id(0) * tl.num_programs(1) + h) * n, tl.program_id(2) * B + tl.arange(0, B)
    tl.atomic_add(DS + h, sunk_rows(old, L, DO, new, tl.load(S + h).to(tl.float32), at, r, n, D))


def with_atomics(o, lse, do, sinks, block_q):
    new, total = torch.empty_like(o), torch.zeros_like(sinks, dtype=torch.float32)
    atomic_sinks[(*o.shape[:2], triton.cdiv(o.shape[2], block_q))](
        o, lse, do, sinks, new, total, *o.shape[2:], block_q)
    return new, total.to(o.dtype)


@triton.jit
def owned_sinks(old, L, DO, S, new, DS, batch, heads, n, D: tl.constexpr, B: tl.constexpr):
    h, total = tl.program_id(0), 0.0
    sink = tl.load(S + h).to(tl.float32)
    for b in range(batch):
        for i in range(0, n, B):
            r = i + tl.arange(0, B)
            total += sunk_rows(old, L, DO, new, sink, (b * heads + h) * n, r, n, D)
    tl.store(DS + h, total)


def one_owner(o, lse, do, sinks, block_q):
    new, total = torch.empty_like(o), torch.empty_like(sinks)
    owned_sinks[(len(sinks),)](o, lse, do, sinks, new, total, *o.shape, block_q)
    return new, total


@triton.jit
def biased(q, k, C, DOC, r, c, n, D: tl.constexpr):
    i, j, real = clamped(r[:, None], c[None, :], n, n)
    s = tl.dot(q, k.T, input_precision="ieee") * D**-0.5 + tl.load(C + i) - tl.load(C + j)
    return tl.where(real & documents(i, j, DOC), s, -float("inf"))


@triton.jit
def gated_forward(Q, K, V, C, DOC, out, L, T, S, n,
                  D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    at, b = tl.program_id(0) * n, tl.program_id(1)
    r = b * BQ + tl.arange(0, BQ)
    q = load_tile(Q + at * D, r, n, D)
    o, lse = tl.zeros([BQ, D], tl.float32), tl.full([BQ], -float("inf"), tl.float32)
    for t in range(tl.load(S + 2 * b), tl.load(S + 2 * b + 2)):
        c = tl.load(T + t) * BK + tl.arange(0, BK)
        s = biased(q, load_tile(K + at * D, c, n, D), C + at, DOC, r, c, n, D)
        o, lse = merged(o, lse, s, load_tile(V + at * D, c, n, D))
    store_tile(out + at * D, r, n, D, o)
    tl.store(L + at + r, lse, r < n)


@triton.jit
def gated_backward(Q, K, V, C, DOC, out, L, DO, DQ, DK, DV, DC, T, S, n, BY_KEY: tl.constexpr,
                   D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    """One kernel, which adds everything with atomics, both sums of dc included."""
    at, b, f = tl.program_id(0) * n, tl.program_id(1), tl.arange(0, D)[None, :]
    for t in range(tl.load(S + 2 * b), tl.load(S + 2 * b + 2)):
        other = tl.load(T + t)
        r = (other if BY_KEY else b) * BQ + tl.arange(0, BQ)
        c = (b if BY_KEY else other) * BK + tl.arange(0, BK)
        q, do = load_tile(Q + at * D, r, n, D), load_tile(DO + at * D, r, n, D)
        k, v = load_tile(K + at * D, c, n, D), load_tile(V + at * D, c, n, D)
        delta = tl.sum(do.to(tl.float32) * load_tile(out + at * D, r, n, D), 1)
        p = tl.exp(biased(q, k, C + at, DOC, r, c, n, D) - tl.load(L + at + r, r < n, 0.0)[:, None])
        ds = p * (tl.dot(do, v.T, input_precision="ieee") - delta[:, None])
        tl.atomic_add(DC + at + r, tl.sum(ds, 1), r < n)
        tl.atomic_add(DC + at + c, -tl.sum(ds, 0), c < n)
        ds = (ds * D**-0.5).to(q.dtype)
        r, c = r[:, None], c[:, None]
        tl.atomic_add(DQ + (at + r) * D + f, tl.dot(ds, k, input_precision="ieee"), r < n)
        tl.atomic_add(DK + (at + c) * D + f, tl.dot(ds.T, q, input_precision="ieee"), c < n)
        dv = tl.dot(p.to(q.dtype).T, do, input_precision="ieee")
        tl.atomic_add(DV + (at + c) * D + f, dv, c < n)


def forgetting(by_key):
    class Atomic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, c, doc, block_q, block_k):
            given = [x.contiguous() for x in (q, k, v, c, doc)]
            batch, heads, n, d = q.shape
            ctx.mask = mask = block_mask(documents, doc, n, n, block_q, block_k, q.device)
            o, lse = q.new_empty(q.shape), c.new_empty(c.shape)
            gated_forward[(batch * heads, len(mask.kinds))](
                *given, o, lse, *mask.by_query, n, d, block_q, block_k)
            ctx.save_for_backward(*given, o, lse)
            return o

        @staticmethod
        def backward(ctx, do):
            saved, mask, (batch, heads, n, d) = ctx.saved_tensors, ctx.mask, do.shape
            sums = [torch.zeros_like(x, dtype=torch.float32) for x in saved[:4]]
            gated_backward[(batch * heads, mask.kinds.shape[by_key])](
                *saved, do.contiguous(), *sums, *(mask.by_key if by_key else mask.by_query), n,
                by_key, d, mask.block_q, mask.block_k)
            return *sums, None, None, None
    return Atomic


ANSWERS = {
    "classify_tiles": [by_rows, flat],
    "walk_tiles": [walking(True), walking(False)],
    "document_tiles": [by_ranges, by_lanes],
    "window_dk_dv": [window_gradients(False), window_gradients(True)],
    "add_sinks": [with_atomics, one_owner],
    "ForgettingAttention": [forgetting(True), forgetting(False)],
}
