"""Right answers to lesson 08's exercises, written differently from the solutions."""

import math

import torch
from torch.nn.functional import pad

import flashlab

flashlab.setup(require_triton=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

# fmt: off


@triton.jit
def transposed_kernel(Q, K, V, out, L, n_q, n_k, pad_q, pad_k, group, C: tl.constexpr,
                      D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    """Keys down and queries across, base 2, a loop for whole tiles, and long rows first.

    The inputs are padded, and each token has `group` rows of Q side by side.
    """
    h, i = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BQ
    r, f = i + tl.arange(0, BQ), tl.arange(0, D)
    at = (h * pad_q + r)[None, :] * D + f[:, None]
    q = tl.load(Q + at)
    m, l = tl.zeros([BQ], tl.float32) - float("inf"), tl.zeros([BQ], tl.float32)
    acc = tl.zeros([D, BQ], tl.float32)
    whole = tl.maximum(i // group + n_k - n_q + 1 if C else n_k, 0) // BK * BK
    end = tl.minimum(n_k, (i + BQ - 1) // group + 1 + n_k - n_q) if C else n_k
    for edge in tl.static_range(2):
        for j in range(whole if edge else 0, end if edge else whole, BK):
            c = j + tl.arange(0, BK)
            kv = (h * pad_k + c)[:, None] * D + f[None, :]
            s = tl.dot(tl.load(K + kv), q, input_precision="ieee")
            s *= 1.4426950408889634 * D**-0.5
            if edge:
                s = tl.where(c[:, None] < n_k, s, -float("inf"))
                if C:
                    s = tl.where(c[:, None] <= r[None, :] // group + n_k - n_q, s, -float("inf"))
            top = tl.maximum(m, tl.max(s, 0))
            p = tl.where(s > -float("inf"), tl.exp2(s - top[None, :]), 0.0)
            a = tl.where(m > -float("inf"), tl.exp2(m - top), 0.0)
            l, m = a * l + tl.sum(p, 0), top
            v = tl.trans(tl.load(V + kv))
            acc = tl.dot(v, p.to(q.dtype), acc * a[None, :], input_precision="ieee")
    tl.store(out + at, acc / tl.maximum(l, 1e-30)[None, :])
    tl.store(L + h * pad_q + r, (m + tl.log2(l)) * 0.6931471805599453)


def transposed(q, k, v, causal, block_q, block_k, group=1):
    (*heads, rows, d), n_k = q.shape, k.shape[-2]
    q = pad(q, (0, 0, 0, -rows % block_q)).contiguous()
    k, v = (pad(x, (0, 0, 0, -n_k % block_k)).contiguous() for x in (k, v))
    o, lse = torch.zeros_like(q), torch.zeros(q.shape[:-1], device=q.device)
    transposed_kernel[math.prod(heads), q.shape[-2] // block_q](
        q, k, v, o, lse, rows // group, n_k, q.shape[-2], k.shape[-2], group, causal, d,
        block_q, block_k)
    return o[..., :rows, :], lse[..., :rows]


@triton.jit
def merging_kernel(Q, K, V, out, L, q_b, q_h, q_n, q_d, k_b, k_h, k_n, k_d, v_b, v_h, v_n, v_d,
                   n_rows, n_q, n_k, d, reach, scale, D: tl.constexpr, BQ: tl.constexpr,
                   BK: tl.constexpr):
    """The merge rule on (o, lse), a test of each tile for a loop bound, and moving pointers."""
    b, h = tl.program_id(0), tl.program_id(1)
    r, f, c = tl.program_id(2) * BQ + tl.arange(0, BQ), tl.arange(0, D)[None, :], tl.arange(0, BK)
    mine, last = (r[:, None] < n_rows) & (f < d), r % n_q + reach
    q = tl.load(Q + b * q_b + h * q_h + r[:, None] * q_n + f * q_d, mine, 0.0).to(tl.float32)
    K += b * k_b + h * k_h + c[:, None] * k_n + f * k_d
    V += b * v_b + h * v_h + c[:, None] * v_n + f * v_d
    o, lse = tl.zeros([BQ, D], tl.float32), tl.full([BQ], -float("inf"), tl.float32)
    for j in range(0, n_k, BK):
        if j <= tl.max(last):
            real = (j + c[:, None] < n_k) & (f < d)
            k, v = tl.load(K, real, 0.0).to(tl.float32), tl.load(V, real, 0.0).to(tl.float32)
            seen = j + c[None, :] <= tl.minimum(last, n_k - 1)[:, None]
            s = tl.where(seen, tl.dot(q * scale, k.T, input_precision="ieee"), -float("inf"))
            top = tl.maximum(lse, tl.max(s, 1))
            top = tl.where(top == -float("inf"), 0.0, top)
            old, p = tl.exp(lse - top), tl.exp(s - top[:, None])
            total = old + tl.sum(p, 1)
            o = old[:, None] * o + tl.dot(p, v, input_precision="ieee")
            o /= tl.maximum(total, 1.0)[:, None]
            lse = top + tl.log(total)
        K += BK * k_n
        V += BK * v_n
    row = (b * tl.num_programs(1) + h) * n_rows + r
    tl.store(out + row[:, None] * d + f, o, mine)
    tl.store(L + row, lse, r < n_rows)


def merging(q, k, v, causal, block_q, block_k, n_q=None):
    (b, h, rows, d), n_k = q.shape, k.shape[2]
    o, lse, n_q = q.new_empty(q.shape).float(), q.new_empty(b, h, rows).float(), n_q or rows
    merging_kernel[lambda meta: (b, h, triton.cdiv(rows, meta["BQ"]))](
        q, k, v, o, lse, *q.stride(), *k.stride(), *v.stride(), rows, n_q, n_k, d,
        n_k - n_q if causal else n_k, 1 / math.sqrt(d),
        D=max(16, triton.next_power_of_2(d)), BQ=block_q, BK=block_k)
    return o.to(q.dtype), lse


@triton.jit
def strided_block(X, strides, start, n, d, rows: tl.constexpr, D: tl.constexpr, heads):
    X += tl.program_id(1) // heads * strides[0] + tl.program_id(1) % heads * strides[1]
    r, f = start + tl.arange(0, rows)[:, None], tl.arange(0, D)[None, :]
    x = tl.load(X + tl.minimum(r, n - 1) * strides[2] + tl.minimum(f, d - 1) * strides[3])
    return tl.where(f < d, x, 0.0).to(x.dtype)


@triton.jit
def two_sweeps_kernel(Q, K, V, out, L, q_s, k_s, v_s, heads, n_q, n_k, d, scale,
                      D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    """One sweep finds the maxima, so that the next rescales nothing. Addresses are clamped."""
    i = tl.program_id(0) * BQ
    q = strided_block(Q, q_s, i, n_q, d, BQ, D, heads)
    m, l = tl.full([BQ], -float("inf"), tl.float32), tl.zeros([BQ], tl.float32)
    acc = tl.zeros([BQ, D], tl.float32)
    for sweep in tl.static_range(2):
        for j in range(0, n_k, BK):
            k = strided_block(K, k_s, j, n_k, d, BK, D, heads)
            s = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if sweep == 0:
                m = tl.maximum(m, tl.max(s, 1))
            else:
                p = tl.exp(s - m[:, None]) * (j + tl.arange(0, BK) < n_k)[None, :]
                v = strided_block(V, v_s, j, n_k, d, BK, D, heads)
                l += tl.sum(p, 1)
                acc += tl.dot(p.to(v.dtype), v, input_precision="ieee")
    r, f = i + tl.arange(0, BQ), tl.arange(0, D)[None, :]
    row = tl.program_id(1) * n_q + r
    tl.store(out + row[:, None] * d + f, acc / l[:, None], (r[:, None] < n_q) & (f < d))
    tl.store(L + row, m + tl.log(l), r < n_q)


def two_sweeps(q, k, v, block_q, block_k):
    b, h, n_q, d = q.shape
    o, lse = q.new_empty(q.shape), torch.empty(b, h, n_q, device=q.device)
    two_sweeps_kernel[triton.cdiv(n_q, block_q), b * h](
        q, k, v, o, lse, q.stride(), k.stride(), v.stride(), h, n_q, k.shape[2], d, d**-0.5,
        max(16, triton.next_power_of_2(d)), block_q, block_k)
    return o, lse

# fmt: on


def transposed_unmasked(q, k, v, block_q, block_k):
    return transposed(q, k, v, False, block_q, block_k)


def merging_unmasked(q, k, v, block_q, block_k):
    return merging(q, k, v, False, block_q, block_k)


def merging_one_head(q, k, v, block_q, block_k):
    o, lse = merging_unmasked(q[None, None], k[None, None], v[None, None], block_q, block_k)
    return o[0, 0], lse[0, 0]


def heads_interleaved(q, k, v):
    batch, heads, n_q, d = q.shape
    o, _ = transposed(q.transpose(1, 2).reshape(batch, -1, d), k, v, True, 64, 32, heads)
    return o.reshape(batch, n_q, heads, d).transpose(1, 2)


def heads_end_to_end(q, k, v):
    stack = q.flatten(1, 2)[:, None]
    return merging(stack, k[:, None], v[:, None], True, 64, 16, q.shape[2])[0].view(q.shape)


ANSWERS = {
    "triton_key_loop": [transposed_unmasked, merging_one_head],
    "triton_ragged_heads": [transposed_unmasked, two_sweeps],
    "triton_forward": [transposed, merging],
    "fix_square_forward": [transposed_unmasked, merging_unmasked],
    "shared_keys_forward": [heads_interleaved, heads_end_to_end],
    "strided_forward": [merging_unmasked, two_sweeps],
}
