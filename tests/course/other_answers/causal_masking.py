"""Right answers to lesson 06's exercises, written differently from the solutions."""

import itertools
import math

import torch

import flashlab
from flashlab.algorithms.forward import tiled_forward


def hidden(q, k, rows, cols):
    n_q, n_k = q.shape[-2], k.shape[-2]
    return torch.arange(n_k)[cols] > torch.arange(n_q)[rows, None] + n_k - n_q


def tiles(q, k, block_q, block_k, is_causal=True):
    """Keys outside, and a test of each tile's mask in place of loop bounds."""
    for j, i in itertools.product(range(0, k.shape[-2], block_k), range(0, q.shape[-2], block_q)):
        rows, cols = slice(i, i + block_q), slice(j, j + block_k)
        mask = hidden(q, k, rows, cols) & is_causal
        if not mask.all():
            yield rows, cols, mask


def forward_in_base_two(q, k, v, block_q, block_k, is_causal=True):
    acc = q.new_zeros(*q.shape[:-1], v.shape[-1])
    m, l = torch.full_like(acc[..., 0], -torch.inf), torch.zeros_like(acc[..., 0])
    q = q * (q.shape[-1] ** -0.5 / math.log(2))
    for rows, cols, mask in tiles(q, k, block_q, block_k, is_causal):
        s = torch.einsum("...id,...jd->...ij", q[..., rows, :], k[..., cols, :])
        m_new = torch.maximum(m[..., rows], s.masked_fill_(mask, -torch.inf).amax(-1))
        alpha = (m[..., rows] - m_new).exp2().nan_to_num(0)
        p = (s - m_new[..., None]).exp2().nan_to_num(0)
        l[..., rows] = alpha * l[..., rows] + p.sum(-1)
        acc[..., rows, :] = alpha.diag_embed() @ acc[..., rows, :] + p @ v[..., cols, :]
        m[..., rows] = m_new
    return acc / l.clamp(min=1)[..., None], (m + l.log2()) * math.log(2)


def forward_with_no_matmul(q, k, v, block_q, block_k, is_causal=True):
    """It also cuts the last key block short at the diagonal, and loops over heads."""
    if q.ndim > 2:
        options = block_q, block_k, is_causal
        heads = [forward_with_no_matmul(*x, *options) for x in zip(q, k, v, strict=True)]
        return [torch.stack(column) for column in zip(*heads, strict=True)]
    o, lse = q.new_zeros(len(q), v.shape[-1]), q.new_full((len(q),), -torch.inf)
    for i in range(0, len(q), block_q):
        rows, stop = slice(i, i + block_q), min(i + block_q, len(q)) + len(k) - len(q)
        stop = stop if is_causal else len(k)
        for j in range(0, stop, block_k):
            cols = slice(j, min(j + block_k, stop))
            s = (q[rows, None] * k[cols]).sum(-1) / math.sqrt(q.shape[-1])
            s[hidden(q, k, rows, cols) & is_causal] = -torch.inf
            new = torch.logaddexp(lse[rows], s.logsumexp(-1))
            old, p = ((x - new[:, None]).exp().nan_to_num(0) for x in (lse[rows, None], s))
            o[rows], lse[rows] = old * o[rows] + (p[..., None] * v[cols]).sum(1), new
    return o, lse


def backward_in_two_sweeps(q, k, v, o, lse, do, block_q, block_k, is_causal=True):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta, scale = torch.einsum("...d,...d->...", o, do), q.shape[-1] ** -0.5
    for sweep in ("dq", "dk and dv"):
        for rows, cols, mask in tiles(q, k, block_q, block_k, is_causal):
            s = (scale * q[..., rows, :]) @ k[..., cols, :].mT
            p = torch.where(mask, 0, (s - lse[..., rows, None]).exp())
            ds = scale * p * (do[..., rows, :] @ v[..., cols, :].mT - delta[..., rows, None])
            if sweep == "dq":
                dq[..., rows, :] += ds @ k[..., cols, :]
            else:
                dk[..., cols, :] += ds.mT @ q[..., rows, :]
                dv[..., cols, :] += p.mT @ do[..., rows, :]
    return dq, dk, dv


def function_of(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, is_causal, block_q, block_k):
            ctx.options = block_q, block_k, is_causal
            o, ctx.lse = forward(q, k, v, *ctx.options)
            ctx.save_for_backward(q, k, v, o)
            return o

        @staticmethod
        def backward(ctx, do):
            return *backward(*ctx.saved_tensors, ctx.lse, do, *ctx.options), None, None, None

    return Function


def maskless_by_rows(q, k, v, block, *, big_tiles=True):
    parts = []
    for i in range(q.shape[-2]):
        keys = slice(i // block * block if big_tiles else 0, i + 1)
        parts.append(tiled_forward(q[..., [i], :], k[..., keys, :], v[..., keys, :], 1, 1000))
    o, lse = torch.cat([p[0] for p in parts], -2), torch.cat([p[1] for p in parts], -1)
    for i in range(block, q.shape[-2] * big_tiles, block):
        rows = slice(i, i + block)
        left = tiled_forward(q[..., rows, :], k[..., :i, :], v[..., :i, :], block, block)
        o[..., rows, :], lse[..., rows] = flashlab.merge(left, (o[..., rows, :], lse[..., rows]))
    return o, lse


def backward_transposed(q, k, v, o, lse, do, block_q, block_k, is_causal=True):
    """Keys run down each tile, the scores are masked, and an empty row's lse becomes +inf."""
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    lse, delta = lse.nan_to_num(neginf=torch.inf)[..., None, :], (o * do).sum(-1)[..., None, :]
    root = math.sqrt(q.shape[-1])
    for rows, cols, mask in tiles(q, k, block_q, block_k, is_causal):
        s = (k[..., cols, :] @ q[..., rows, :].mT / root).masked_fill_(mask.T, -torch.inf)
        p = s.sub_(lse[..., rows]).exp_()
        dv[..., cols, :].add_(p @ do[..., rows, :])
        ds = p.mul_(v[..., cols, :] @ do[..., rows, :].mT - delta[..., rows])
        dk[..., cols, :].add_(ds @ q[..., rows, :])
        dq[..., rows, :].add_(ds.mT @ k[..., cols, :])
    return dq / root, dk / root, dv


def maskless_by_doubling(q, k, v, block):
    """From single tokens up: each run of `size` queries takes in the run of keys before it."""
    o, lse = v.clone(), (q * k).sum(-1) * q.shape[-1] ** -0.5
    n, size = q.shape[-2], 1
    while size < n:
        for i in range(size, n, 2 * size):
            rows, cols = slice(i, i + size), slice(i - size, i)
            left = tiled_forward(q[..., rows, :], k[..., cols, :], v[..., cols, :], block, block)
            so_far = o[..., rows, :], lse[..., rows]
            o[..., rows, :], lse[..., rows] = flashlab.merge(so_far, left)
        size *= 2
    return o, lse


def starts_by_search(j, n_q, n_k, block_q, block_k):
    firsts, last = range(0, n_q, block_q), min(j + block_k, n_k) - 1
    start = next(i for i in firsts if j <= min(i + block_q, n_q) - 1 + n_k - n_q)
    return start, next((i for i in firsts if last <= i + n_k - n_q), n_q)


def starts_by_remainders(j, n_q, n_k, block_q, block_k):
    first, last = (max(0, n_q - n_k + key) for key in (j, min(j + block_k - 1, n_k - 1)))
    return [first - first % block_q, min(n_q, block_q * math.ceil(last / block_q))]


ANSWERS = {
    "causal_forward": [forward_in_base_two, forward_with_no_matmul],
    "causal_backward": [backward_in_two_sweeps, backward_transposed],
    "query_starts": [starts_by_search, starts_by_remainders],
    "fix_merged_causal": [forward_in_base_two, forward_with_no_matmul],
    "maskless_attention": [maskless_by_rows, maskless_by_doubling],
    "MyFlashAttention": [
        function_of(forward_in_base_two, backward_in_two_sweeps),
        function_of(forward_with_no_matmul, backward_transposed),
    ],
}
