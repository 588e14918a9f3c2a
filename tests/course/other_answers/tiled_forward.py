"""Right answers to lesson 04's exercises, written differently from the solutions."""

import itertools
import math

import torch
from torch.nn.functional import pad

import flashlab


def scores_of(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def step_in_base_2(q, k, v, m, l, acc):
    s = torch.einsum("...id,...jd->...ij", q, k) / math.sqrt(q.shape[-1])
    top = torch.cat([s, m.unsqueeze(-1)], -1).max(-1).values
    alpha, p = (((x - top[..., None]) / math.log(2)).exp2() for x in (m[..., None], s))
    return top, alpha[..., 0] * l + p.sum(-1), torch.addcmul(p @ v, alpha, acc)


def step_key_by_key(q, k, v, m, l, acc):
    for score, value in zip(scores_of(q, k).unbind(-1), v.split(1, -2), strict=True):
        m, old = m.maximum(score), m
        alpha, p = (old - m).exp(), (score - m).exp()
        l, acc = alpha * l + p, alpha[..., None] * acc + p[..., None] * value
    return m, l, acc


def keys_outside_in_base_2(q, k, v, block_q, block_k):
    q = q * (math.log2(math.e) / math.sqrt(q.shape[-1]))
    m = torch.full((*q.shape[:-1], 1), -torch.inf)
    l, acc = torch.zeros_like(m), torch.zeros(*q.shape[:-1], v.shape[-1])
    for k_j, v_j in zip(k.split(block_k, -2), v.split(block_k, -2), strict=True):
        blocks = (x.split(block_q, -2) for x in (q, m, l, acc))
        for q_i, m_i, l_i, acc_i in zip(*blocks, strict=True):
            s = torch.einsum("...id,...jd->...ij", q_i, k_j)
            top = m_i.maximum(s.max(-1, keepdim=True).values)
            alpha, p = (m_i - top).exp2(), s.sub_(top).exp2_()
            l_i.mul_(alpha).add_(p.sum(-1, keepdim=True))
            acc_i.mul_(alpha).add_(torch.einsum("...ij,...jd->...id", p, v_j))
            m_i.copy_(top)
    return acc / l, ((m + l.log2()) * math.log(2))[..., 0]


def head_by_head_without_products(q, k, v, block_q, block_k):
    outputs, lses = [], []
    for q_h, k_h, v_h in zip(*(x.reshape(-1, *x.shape[-2:]) for x in (q, k, v)), strict=True):
        for q_i in q_h.split(block_q):
            parts = []
            for k_j, v_j in zip(k_h.split(block_k), v_h.split(block_k), strict=True):
                s = (q_i[:, None] * k_j).sum(-1) / q.shape[-1] ** 0.5
                parts.append(((s.softmax(-1)[..., None] * v_j).sum(1), s.logsumexp(-1)))
            o, lse = map(torch.stack, zip(*parts, strict=True))
            outputs.append((lse.softmax(0)[..., None] * o).sum(0))
            lses.append(lse.logsumexp(0))
    return torch.cat(outputs).reshape(*q.shape[:-1], -1), torch.cat(lses).reshape(q.shape[:-1])


def padded_once(q, k, v, block_q, block_k):
    n_q, n_k = q.shape[-2], k.shape[-2]
    bias = pad(torch.zeros(n_k), (0, -n_k % block_k), value=-torch.inf).split(block_k)
    k, v = (pad(x, (0, 0, 0, -n_k % block_k)).split(block_k, -2) for x in (k, v))
    outputs, lses = [], []
    for q_i in pad(q, (0, 0, 0, -n_q % block_q)).split(block_q, -2):
        m, l, acc = torch.tensor(-torch.inf), 0, 0
        for k_j, v_j, bias_j in zip(k, v, bias, strict=True):
            s = scores_of(q_i, k_j) + bias_j
            m, old = m.maximum(s.amax(-1, keepdim=True)), m
            l = (old - m).exp() * l + (s - m).exp().sum(-1, keepdim=True)
            acc = (old - m).exp() * acc + (s - m).exp() @ v_j
        outputs.append(acc / l)
        lses.append(m + l.log())
    return torch.cat(outputs, -2)[..., :n_q, :], torch.cat(lses, -2)[..., :n_q, 0]


def keys_outside_backwards(q, k, v, block_q, block_k):
    """It keeps o normalised, as FlashAttention-1 does, in a list with one entry for each block."""
    blocks = q.split(block_q, -2)
    outputs, lses = [0] * len(blocks), [torch.tensor(-torch.inf)] * len(blocks)
    for j in reversed(range(0, k.shape[-2], block_k)):
        for n, q_i in enumerate(blocks):
            s = scores_of(q_i, k[..., j : j + block_k, :])
            lse = lses[n].logaddexp(s.logsumexp(-1, keepdim=True))
            new = (s - lse).exp() @ v[..., j : j + block_k, :]
            outputs[n], lses[n] = (lses[n] - lse).exp() * outputs[n] + new, lse
    return torch.cat(outputs, -2), torch.cat(lses, -2)[..., 0]


def padded_then_trimmed(q, k, v, block_q, block_k):
    """Each product is between full blocks, and the padding's scores are then sliced off."""

    def full(x, block):
        return pad(x, (0, 0, 0, block - x.shape[-2]))

    parts = []
    for q_i in q.split(block_q, -2):
        so_far = q_i.new_zeros(*q_i.shape[:-1], v.shape[-1]), torch.full(q_i.shape[:-1], -torch.inf)
        for k_j, v_j in zip(k.split(block_k, -2), v.split(block_k, -2), strict=True):
            s = scores_of(full(q_i, block_q), full(k_j, block_k))[..., : k_j.shape[-2]]
            o = pad(s.softmax(-1), (0, block_k - s.shape[-1])) @ full(v_j, block_k)
            rows = q_i.shape[-2]
            so_far = joined(so_far, (o[..., :rows, :], s.logsumexp(-1)[..., :rows]))
        parts.append(so_far)
    return torch.cat([o for o, _ in parts], -2), torch.cat([lse for _, lse in parts], -1)


def joined(a, b):
    share = (a[1] - b[1]).sigmoid()[..., None]
    return torch.lerp(b[0], a[0], share), a[1].logaddexp(b[1])


def extend_by_one_merge(q, k, v, o, lse, block_q, block_k):
    return flashlab.merge((o, lse), padded_once(q, k, v, block_q, block_k))


def extend_in_place_with_keys_outside(q, k, v, o, lse, block_q, block_k):
    o, lse = o.clone(), lse.clone()
    for k_j, v_j in zip(k.split(block_k, -2), v.split(block_k, -2), strict=True):
        blocks = q.split(block_q, -2), o.split(block_q, -2), lse.split(block_q, -1)
        for q_i, o_i, lse_i in zip(*blocks, strict=True):
            s = scores_of(q_i, k_j)
            new_o, new_lse = joined((o_i, lse_i), (s.softmax(-1) @ v_j, s.logsumexp(-1)))
            o_i.copy_(new_o)
            lse_i.copy_(new_lse)
    return o, lse


def received_from_a_forward_pass(q, k, block_q, block_k):
    """The keys are outside in the second sweep, and run down each tile."""
    _, lse = keys_outside_in_base_2(q, k, k, block_q, block_k)
    blocks = list(zip(q.split(block_q, -2), lse[..., None, :].split(block_q, -1), strict=True))
    totals = [
        sum((scores_of(k_j, q_i) - lse_i).exp().sum(-1) for q_i, lse_i in blocks)
        for k_j in k.split(block_k, -2)
    ]
    return torch.cat(totals, -1)


def received_from_m_and_l(q, k, block_q, block_k):
    m = torch.full((*q.shape[:-1], 1), -torch.inf)
    l, received = torch.zeros_like(m), torch.zeros(k.shape[:-1])
    starts = range(0, k.shape[-2], block_k), range(0, q.shape[-2], block_q)
    for final, j, i in itertools.product((False, True), *starts):
        q_i, m_i, l_i = (x[..., i : i + block_q, :] for x in (q, m, l))
        s = scores_of(q_i, k[..., j : j + block_k, :])
        if final:
            received[..., j : j + block_k] += ((s - m_i).exp() / l_i).sum(-2)
        else:
            top = m_i.maximum(s.amax(-1, keepdim=True))
            l_i.mul_((m_i - top).exp()).add_((s - top).exp().sum(-1, keepdim=True))
            m_i.copy_(top)
    return received


ANSWERS = {
    "tile_step": [step_in_base_2, step_key_by_key],
    "tiled_forward": [keys_outside_in_base_2, head_by_head_without_products, padded_once],
    "keys_outer_forward": [keys_outside_in_base_2, keys_outside_backwards],
    "fix_extend_attention": [extend_by_one_merge, extend_in_place_with_keys_outside],
    "fix_padded_forward": [padded_once, padded_then_trimmed],
    "attention_received": [received_from_a_forward_pass, received_from_m_and_l],
}
