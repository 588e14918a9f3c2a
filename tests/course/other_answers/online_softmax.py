"""Other right answers for lesson 03."""

import functools
import math

import torch


def stats_by_merging(x, block):
    pairs = [(s.amax(-1), (s - s.amax(-1, keepdim=True)).exp().sum(-1)) for s in x.split(block, -1)]
    ms, ls = (torch.stack(column) for column in zip(*pairs, strict=True))
    return ms.amax(0), (ls * (ms - ms.amax(0)).exp()).sum(0)


def stats_row_by_row(x, block):
    pairs = [stats_by_merging(row, block) for row in x.reshape(-1, x.shape[-1])]
    return [torch.stack(column).reshape(x.shape[:-1]) for column in zip(*pairs, strict=True)]


def mean_kept_normalised(scores, values, block):
    lse, o = torch.tensor(-math.inf), 0
    for s, v in zip(scores.split(block, -1), values.split(block, -2), strict=True):
        whole = torch.logaddexp(lse, s.logsumexp(-1, keepdim=True))
        o = (lse - whole).exp() * o + torch.einsum("...j,...jd->...d", (s - whole).exp(), v)
        lse = whole
    return o


def mean_backwards_in_base_2(scores, values, block):
    m = torch.full_like(scores[..., :1], -math.inf)
    l, acc = torch.zeros_like(m), torch.zeros_like(values[..., 0, :])
    for j in reversed(range(0, scores.shape[-1], block)):
        s = scores[..., j : j + block] / math.log(2)
        m, before = m.maximum(s.amax(-1, keepdim=True)), m
        alpha, p = (before - m).exp2_(), s.sub_(m).exp2_()
        l.mul_(alpha).add_(p.sum(-1, keepdim=True))
        acc.mul_(alpha).add_((p[..., None, :] @ values[..., j : j + block, :])[..., 0, :])
    return acc.div_(l)


def merge_by_softmax(o1, lse1, o2, lse2):
    lses = torch.stack([lse1, lse2])
    shares = lses.softmax(0).nan_to_num(0)
    return torch.einsum("s...,s...d->...d", shares, torch.stack([o1, o2])), lses.logsumexp(0)


def merge_by_sigmoid(o1, lse1, o2, lse2):
    gap = torch.where(lse1 == lse2, 0, lse2 - lse1)
    return o1.lerp(o2, gap.sigmoid()[..., None]), lse1.maximum(lse2) + (-gap.abs()).exp().log1p()


def logsumexp_by_logaddexp(x, block):
    return functools.reduce(torch.logaddexp, (s.logsumexp(-1) for s in x.split(block, -1)))


def logsumexp_from_the_lowest_float(x, block):
    m, l = torch.tensor(torch.finfo(x.dtype).min), 0
    for s in x.split(block, -1):
        m, before = m.maximum(s.amax(-1, keepdim=True)), m
        l = l * (before - m).exp() + (s - m).exp().sum(-1, keepdim=True)
    return (m + l.log()).squeeze(-1)


def unmerge_in_logs(o, lse, o2, lse2):
    lse1 = lse + (-(lse2 - lse).expm1()).log()
    return (lse - lse1).exp()[..., None] * o - (lse2 - lse1).exp()[..., None] * o2, lse1


def unmerge_by_stepping_away(o, lse, o2, lse2):
    odds = 1 / (lse - lse2).expm1()
    return o + odds[..., None] * (o - o2), lse - odds.log1p()


def entropy_by_the_chain_rule(scores, block):
    pieces = [
        (s.logsumexp(-1), torch.special.entr(s.softmax(-1)).sum(-1))
        for s in scores.split(block, -1)
    ]
    lses, within = (torch.stack(column) for column in zip(*pieces, strict=True))
    return (torch.special.entr(lses.softmax(0)) + lses.softmax(0) * within).sum(0)


def entropy_from_shifted_scores(scores, block):
    m, l, acc = None, 0, 0
    for s in scores.split(block, -1):
        top = s.amax(-1, keepdim=True)
        before = top if m is None else m
        m = before.maximum(top)
        alpha, p = (before - m).exp(), (s - m).exp()
        acc = alpha * (acc + (before - m) * l) + (p * (s - m)).sum(-1, keepdim=True)
        l = alpha * l + p.sum(-1, keepdim=True)
    return (l.log() - acc / l).squeeze(-1)


ANSWERS = {
    "online_softmax_stats": [stats_by_merging, stats_row_by_row],
    "online_weighted_mean": [mean_kept_normalised, mean_backwards_in_base_2],
    "merge": [merge_by_softmax, merge_by_sigmoid],
    "fix_online_logsumexp": [logsumexp_by_logaddexp, logsumexp_from_the_lowest_float],
    "unmerge": [unmerge_in_logs, unmerge_by_stepping_away],
    "online_entropy": [entropy_by_the_chain_rule, entropy_from_shifted_scores],
}
