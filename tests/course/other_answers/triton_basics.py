"""Right answers to lesson 07, designed differently from its solutions."""

import torch

import flashlab

flashlab.setup(require_triton=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def dealt(x, y, out, alpha, n, block: tl.constexpr):
    at = tl.program_id(0) + tl.num_programs(0) * tl.arange(0, block)
    tl.store(out + at, tl.fma(tl.load(x + at, at < n), alpha, tl.load(y + at, at < n)), at < n)


def lanes_dealt_in_turn(x, y, alpha, block):
    out = torch.zeros(len(x), device=x.device)
    dealt[lambda meta: (triton.cdiv(len(x), meta["block"]),)](x, y, out, alpha, len(x), block=block)
    return out


@triton.jit
def add_into(x, out, alpha, n, block: tl.constexpr):
    for start in range(0, n, block):
        at = start + tl.arange(0, block)
        tl.atomic_add(out + at, tl.load(x + at, mask=at < n, other=0.0) * alpha, mask=at < n)


def one_program_adding_into_zeros(x, y, alpha, block):
    out = torch.zeros_like(x)
    add_into[(1,)](y, out, 1.0, len(x), block)
    add_into[(1,)](x, out, alpha, len(x), block)
    return out


@triton.jit
def flat_copy(x, y, total, n, d, s0, s1, s2, size: tl.constexpr):
    at = tl.program_id(0) * size + tl.arange(0, size)
    source = at // (n * d) * s0 + at // d % n * s1 + at % d * s2
    tl.store(y + at, tl.load(x + source, mask=at < total), mask=at < total)


def copy_in_the_order_of_y(x, block_rows, block_cols):
    y, size = torch.empty(x.shape, device=x.device), block_rows * block_cols
    flat_copy[(triton.cdiv(x.numel(), size),)](x, y, x.numel(), *x.shape[1:], *x.stride(), size)
    return y


@triton.jit
def walk_across(x, y, n, d, s1, s2, tall: tl.constexpr, wide: tl.constexpr):
    r = tl.program_id(0) * tall + tl.arange(0, tall)[None, :]
    for start in range(0, d, wide):
        c = start + tl.arange(0, wide)[:, None]
        tile = tl.load(x + tl.minimum(r, n - 1) * s1 + tl.minimum(c, d - 1) * s2)
        tl.store(y + r * d + c, tile, mask=(r < n) & (c < d))


def a_launch_for_each_head(x, block_rows, block_cols):
    y = x.new_zeros(x.shape)
    for source, target in zip(x, y, strict=True):
        grid = (triton.cdiv(len(source), block_rows),)
        walk_across[grid](source, target, *source.shape, *source.stride(), block_rows, block_cols)
    return y


@triton.jit
def welford(x, out, n, s0, s1, block: tl.constexpr):
    count, mean, squares = 0.0, 0.0, 0.0
    x += tl.program_id(0) * s0
    origin = tl.load(x).to(tl.float32)
    for start in range(0, n, block):
        c = start + tl.arange(0, block)
        part = tl.where(c < n, tl.load(x + c * s1, mask=c < n).to(tl.float32) - origin, 0.0)
        more = tl.sum((c < n).to(tl.float32), 0)
        centre = tl.sum(part, 0) / more
        gaps, step = tl.where(c < n, part - centre, 0.0), centre - mean
        squares += tl.sum(gaps * gaps, 0) + step * step * count * more / (count + more)
        count += more
        mean += step * more / count
    tl.store(out + tl.program_id(0), squares / count)


def variance_in_one_pass(x, block):
    out = torch.empty(len(x), dtype=x.dtype, device=x.device)
    welford[(len(x),)](x, out, x.shape[1], *x.stride(), block)
    return out


@triton.jit
def moment(x, centres, out, n, s0, s1, square: tl.constexpr, block: tl.constexpr):
    row, lanes = tl.program_id(0), tl.zeros([block], tl.float32)
    for step in range(tl.cdiv(n, block)):
        c = step * block + tl.arange(0, block)
        gap = tl.load(x + row * s0 + c * s1, c < n, 0.0) - tl.load(centres + row)
        lanes += (gap * gap if square else gap) * (c < n)
    tl.store(out + row, tl.sum(lanes, 0) / n)


def variance_in_two_launches(x, block):
    zeros, mean, out = (
        torch.zeros(len(x), device=x.device),
        torch.empty(len(x), device=x.device),
        torch.empty(len(x), device=x.device),
    )
    moment[(len(x),)](x, zeros, mean, x.shape[1], *x.stride(), False, block)
    moment[(len(x),)](x, mean, out, x.shape[1], *x.stride(), True, block)
    return out.to(x.dtype)


@triton.jit
def stats(x_ptr, lse_ptr, rows, n, block: tl.constexpr):
    r = tl.program_id(0) * 2 + tl.arange(0, 2)
    m, l = tl.full([2], -float("inf"), tl.float32), tl.zeros([2], tl.float32)
    for step in range(tl.cdiv(n, block)):
        c = (tl.cdiv(n, block) - 1 - step) * block + tl.arange(0, block)[None, :]
        s = tl.load(x_ptr + r[:, None] * n + c, mask=(r[:, None] < rows) & (c < n), other=0.0)
        s = tl.where(c < n, s.to(tl.float32), -float("inf"))
        top = tl.maximum(m, tl.max(s, 1))
        l = l * tl.exp2((m - top) * 1.442695) + tl.sum(tl.exp2((s - top[:, None]) * 1.442695), 1)
        m = top
    tl.store(lse_ptr + 2 * r, m, mask=r < rows)
    tl.store(lse_ptr + 2 * r + 1, l, mask=r < rows)


@triton.jit
def weights(x_ptr, lse_ptr, p_ptr, n, block: tl.constexpr):
    r, c = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    m, l = tl.load(lse_ptr + 2 * r), tl.load(lse_ptr + 2 * r + 1)
    tl.store(p_ptr + r * n + c, tl.exp(tl.load(x_ptr + r * n + c, mask=c < n) - m) / l, mask=c < n)


def softmax_in_two_launches(x, block):
    (rows, n), p = x.shape, torch.zeros_like(x)
    both = torch.empty(rows, 2, device=x.device)
    stats[(triton.cdiv(rows, 2),)](x, both, rows, n, block)
    weights[(rows, triton.cdiv(n, block))](x, both, p, n, block)
    return p


@triton.jit
def lane_totals(x, p, n, block: tl.constexpr):
    first, lanes = tl.program_id(0) * n, tl.arange(0, block)
    m, l = tl.full([block], -1e38, tl.float32), tl.zeros([block], tl.float32)
    for start in range(0, n, block):
        s = tl.load(x + first + start + lanes, lanes < n - start, float("-inf")).to(tl.float32)
        grown = tl.maximum(m, s)
        l = l * tl.exp(m - grown) + tl.exp(s - grown)
        m = grown
    top = tl.max(m, 0)
    share = 1 / tl.sum(l * tl.exp(m - top), 0)
    for start in range(0, n, block):
        at, real = first + start + lanes, lanes < n - start
        tl.store(p + at, tl.exp(tl.load(x + at, real) - top) * share, real)


def softmax_with_totals_for_each_lane(x, block):
    p = x.new_empty(x.shape)
    lane_totals[(x.shape[0],)](x, p, x.shape[-1], block=block)
    return p


@triton.jit
def split(a, b, c, M, N, K, am, ak, bk, bn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    k = tl.program_id(1) * BK + tl.arange(0, BK)[None, :]
    left = tl.load(a + m * am + k * ak, mask=(m < M) & (k < K), other=0.0)
    right = tl.load(b + n[:, None] * bn + k * bk, mask=(n[:, None] < N) & (k < K), other=0.0)
    share = tl.dot(left, right.T, input_precision="ieee")
    tl.atomic_add(c + m * N + n[None, :], share, mask=(m < M) & (n[None, :] < N))


def matmul_with_atomics(a, b, BM, BN, BK):
    (M, K), N = a.shape, b.shape[1]
    c = torch.zeros(M, N, device=a.device)
    grid = (triton.cdiv(M, BM) * triton.cdiv(N, BN), triton.cdiv(K, BK))
    split[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), BM, BN, BK)
    return c.to(a.dtype)


@triton.jit
def moving(a, b, c, M, N, K, am, ak, bk, bn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    k, total = tl.arange(0, BK), tl.zeros([BM, BN], tl.float32)
    lefts = a + (m % M)[:, None] * am + k[None, :] * ak
    rights = b + k[:, None] * bk + (n % N)[None, :] * bn
    for done in range(0, K, BK):
        left = tl.load(lefts, k[None, :] < K - done, 0.0)
        right = tl.load(rights, k[:, None] < K - done, 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
        lefts += BK * ak
        rights += BK * bk
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


def matmul_with_moving_pointers(a, b, BM, BN, BK):
    c = torch.empty(len(a), b.shape[1], dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(c.shape[1], BN), triton.cdiv(len(c), BM))
    moving[grid](a, b, c, *c.shape, len(b), *a.stride(), *b.stride(), BM, BN, BK)
    return c


@triton.jit
def one_key(q, k, chosen, scores, n_chosen, d: tl.constexpr):
    at, dims = tl.program_id(0), tl.arange(0, d)
    j = tl.load(chosen + at)
    score = -float("inf")
    if j >= 0:
        score = tl.sum(tl.load(q + at // n_chosen * d + dims) * tl.load(k + j * d + dims), 0)
    tl.store(scores + at, score)


def a_program_for_each_score(q, k, chosen, block):
    scores = torch.empty(chosen.shape, device=q.device)
    one_key[(chosen.numel(),)](q, k, chosen.int(), scores, chosen.shape[1], q.shape[1])
    return scores


@triton.jit
def whole_list(q, k, chosen, scores, length, d: tl.constexpr, block: tl.constexpr):
    dims = tl.arange(0, d)[:, None]
    query = tl.load(q + tl.program_id(0) * d + dims)
    for start in range(0, length, block):
        slots = start + tl.arange(0, block)
        at = tl.program_id(0) * length + slots
        j = tl.load(chosen + at, slots < length, 0)
        keys = tl.load(k + tl.maximum(j, 0)[None, :] * d + dims)
        tl.store(scores + at, tl.sum(query * keys, 0), (slots < length) & (j != -1))


def scores_over_a_filling_of_minus_infinity(q, k, chosen, block):
    scores = torch.full(chosen.shape, -torch.inf, device=q.device)
    whole_list[(len(q),)](q, k, chosen, scores, chosen.shape[1], k.shape[1], block)
    return scores


ANSWERS = {
    "scale_and_add": [lanes_dealt_in_turn, one_program_adding_into_zeros],
    "strided_copy": [copy_in_the_order_of_y, a_launch_for_each_head],
    "fix_row_variance": [variance_in_one_pass, variance_in_two_launches],
    "row_softmax": [softmax_in_two_launches, softmax_with_totals_for_each_lane],
    "tiled_matmul": [matmul_with_atomics, matmul_with_moving_pointers],
    "chosen_scores": [a_program_for_each_score, scores_over_a_filling_of_minus_infinity],
}
