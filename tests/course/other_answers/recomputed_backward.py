"""Right answers for lesson 05, written in other ways than its solutions."""

import math

import torch
from torch.nn.functional import pad

from flashlab.algorithms.backward import tiled_backward
from flashlab.algorithms.forward import tiled_forward


def blocks_of(n, block):
    return [slice(start, start + block) for start in range(0, n, block)]


def multiplied_out(p, dp):
    ds = p * dp
    return ds.addcmul_(p, ds.sum(-1).unsqueeze(-1), value=-1)


def row_by_row(p, dp):
    rows = zip(p.reshape(-1, p.shape[-1]), dp.reshape(-1, p.shape[-1]), strict=True)
    return torch.stack([a * (b - torch.dot(a, b)) for a, b in rows]).view_as(p)


def two_loops_by_einsum(q, k, v, o, lse, do, block_q, block_k, dlse=None):
    """One loop for dq and one for dk and dv, with transposed tiles, as the kernels have."""
    scale, delta = q.shape[-1] ** -0.5, torch.einsum("...d,...d->...", o, do)
    rows, columns = blocks_of(q.shape[-2], block_q), blocks_of(k.shape[-2], block_k)

    def p(i, j):
        scores = torch.einsum("...jd,...id->...ji", k[..., j, :], q[..., i, :])
        return scores.mul_(scale).sub_(lse[..., None, i]).exp_()

    def ds(i, j):
        from_o = p(i, j) * (v[..., j, :] @ do[..., i, :].mT - delta[..., None, i])
        return scale * (from_o if dlse is None else from_o + p(i, j) * dlse[..., None, i])

    dq = [sum(ds(i, j).mT @ k[..., j, :] for j in columns) for i in rows]
    dk = [sum(ds(i, j) @ q[..., i, :] for i in rows) for j in columns]
    dv = [sum(p(i, j) @ do[..., i, :] for i in rows) for j in columns]
    return [torch.cat(blocks, -2) for blocks in (dq, dk, dv)]


def head_by_head(q, k, v, o, lse, do, block_q, block_k):
    heads = [x.reshape(-1, *x.shape[q.ndim - 2 :]) for x in (q, k, v, o, lse, do)]
    found = [two_loops_by_einsum(*head, block_q, block_k) for head in zip(*heads, strict=True)]
    gradients = zip(zip(*found, strict=True), (q, k, v), strict=True)
    return [torch.stack(parts).reshape(x.shape) for parts, x in gradients]


def padded_in_base_2(q, k, v, o, lse, do, block_q, block_k, dlse=0):
    """Every tile is full size, as in a kernel."""
    n_q, n_k, scale = q.shape[-2], k.shape[-2], 1 / math.sqrt(q.shape[-1])
    columns = (lse / math.log(2))[..., None], ((o * do).sum(-1) - dlse)[..., None]
    q, do, lse, delta = (pad(x, (0, 0, 0, -n_q % block_q)) for x in (q, do, *columns))
    k, v = (pad(x, (0, 0, 0, -n_k % block_k)) for x in (k, v))
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for i in reversed(blocks_of(n_q, block_q)):
        for j in reversed(blocks_of(n_k, block_k)):
            p = torch.exp2(q[..., i, :] @ k[..., j, :].mT * (scale / math.log(2)) - lse[..., i, :])
            p[..., n_k - j.start :] = 0
            dv[..., j, :].add_(p.mT @ do[..., i, :])
            p *= do[..., i, :] @ v[..., j, :].mT - delta[..., i, :]
            dq[..., i, :].add_(p @ k[..., j, :], alpha=scale)
            dk[..., j, :].add_(p.mT @ q[..., i, :], alpha=scale)
    return dq[..., :n_q, :], dk[..., :n_k, :], dv[..., :n_k, :]


class SavesCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, *blocks):
        o, lse = tiled_forward(q, k, v, *blocks)
        ctx.save_for_backward(*(x.clone() for x in (q, k, v, o, lse)))
        ctx.blocks = blocks
        return o

    @staticmethod
    def backward(ctx, do):
        return *padded_in_base_2(*ctx.saved_tensors, do, *ctx.blocks), None, None


class SavesOnlyItsInputs(torch.autograd.Function):
    @staticmethod
    def forward(q, k, v, block_q, block_k):
        return tiled_forward(q, k, v, block_q, block_k)[0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:3])
        ctx.blocks = inputs[3:]

    @staticmethod
    def backward(ctx, do):
        saved = *ctx.saved_tensors, *tiled_forward(*ctx.saved_tensors, *ctx.blocks)
        return *tiled_backward(*saved, do, *ctx.blocks), None, None


def dq_in_two_passes(q, k, v, lse, do, block_q, block_k):
    o = torch.zeros_like(do)
    for i in blocks_of(q.shape[-2], block_q):
        for j in blocks_of(k.shape[-2], block_k):
            scores = q[..., i, :] @ k[..., j, :].mT * q.shape[-1] ** -0.5
            o[..., i, :] += (scores - lse[..., i, None]).exp() @ v[..., j, :]
    return two_loops_by_einsum(q, k, v, o, lse, do, block_q, block_k)[0]


def dq_after_a_forward_pass(q, k, v, lse, do, *blocks):
    return padded_in_base_2(q, k, v, *tiled_forward(q, k, v, *blocks), do, *blocks)[0]


def dlse_as_a_second_term(q, k, v, o, lse, do, dlse, *blocks):
    return two_loops_by_einsum(q, k, v, o, lse, do, *blocks, dlse)


def dlse_in_padded_tiles(q, k, v, o, lse, do, dlse, *blocks):
    return padded_in_base_2(q, k, v, o, lse, do, *blocks, dlse)


def targets_outside_the_loop(h, w, targets, lse, block_q, block_k):
    dh, dw = -w[targets], torch.zeros_like(w).index_add_(0, targets, -h)
    for j in blocks_of(len(w), block_k):
        for i in blocks_of(len(h), block_q):
            p = (h[i] @ w[j].T - lse[i, None]).exp()
            dh[i] += p @ w[j]
            dw[j] += p.T @ h[i]
    return dh, dw


def targets_by_index(h, w, targets, lse, block_q, block_k):
    dh, dw = [], torch.zeros_like(w)
    for tokens, wanted, shift in zip(*(x.split(block_q) for x in (h, targets, lse)), strict=True):
        dh.append(0)
        for j in range(0, len(w), block_k):
            words = w[j : j + block_k]
            dz = torch.einsum("jd,id->ji", words, tokens).sub_(shift).exp_()
            [here] = torch.where(wanted // block_k == j // block_k)
            dz[wanted[here] - j, here] -= 1
            dh[-1] = dh[-1] + dz.T @ words
            dw[j : j + block_k].addmm_(dz, tokens)
    return torch.cat(dh), dw


ANSWERS = {
    "softmax_backward": [multiplied_out, row_by_row],
    "tiled_backward": [two_loops_by_einsum, head_by_head, padded_in_base_2],
    "TiledAttention": [SavesCopies, SavesOnlyItsInputs],
    "fix_query_gradient": [dq_in_two_passes, dq_after_a_forward_pass],
    "backward_with_lse": [dlse_as_a_second_term, dlse_in_padded_tiles],
    "cross_entropy_backward": [targets_outside_the_loop, targets_by_index],
}
