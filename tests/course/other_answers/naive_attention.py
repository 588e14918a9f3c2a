"""Other right answers for lesson 01."""

import math

import torch
import torch.nn.functional as F

from flashlab.algorithms import softmax


def softmax_in_base_2(x):
    weights = (x - x.max(-1).values[..., None]).mul_(1.4426950408889634).exp2_()
    return weights.div_(weights.sum(-1)[..., None])


def softmax_by_differences(x):
    return 1 / (x[..., None, :] - x[..., None]).exp().sum(-1)


def attention_by_einsum(q, k, v):
    scores = torch.einsum("...id,...jd->...ij", q / q.shape[-1] ** 0.5, k)
    return torch.einsum("...ij,...jd->...id", softmax.stable_softmax(scores), v)


def attention_query_by_query(q, k, v):
    scores = [(row[..., None, :] * k).sum(-1) / q.shape[-1] ** 0.5 for row in q.unbind(-2)]
    return torch.stack([(s.softmax(-1)[..., None] * v).sum(-2) for s in scores], -2)


def bytes_from_bits(batch, heads, n_q, n_k, dtype):
    return math.prod((batch, heads, n_q, n_k, torch.finfo(dtype).bits)) // 8


def bytes_of_a_tensor_with_no_storage(batch, heads, n_q, n_k, dtype):
    return torch.empty(batch, heads, n_q, n_k, dtype=dtype, device="meta").nbytes


def heads_by_einsum(q, k, v, heads):
    q, k, v = (x.unflatten(-1, (heads, -1)) for x in (q, k, v))
    p = (torch.einsum("bihd,bjhd->bijh", q, k) / math.sqrt(q.shape[-1])).softmax(2)
    return torch.einsum("bijh,bjhd->bihd", p, v).flatten(2)


def head_by_head(q, k, v, heads):
    pieces = zip(*(x.chunk(heads, -1) for x in (q, k, v)), strict=True)
    return torch.cat([attention_by_einsum(*head) for head in pieces], -1)


def longest_by_counting(memory_bytes, heads, d, size):
    n = 1
    while heads * size * (2 * n * n + 4 * n * d) <= memory_bytes:
        n += 1
    return n - 1


def longest_by_the_quadratic_formula(memory_bytes, heads, d, size):
    a, b = 2 * heads * size, 4 * heads * size * d
    return math.floor((math.sqrt(b * b + 4 * a * memory_bytes) - b) / (2 * a))


def linear_with_a_column_of_ones(q, k, v):
    summary = torch.einsum("...jd,...je->...de", k, F.pad(v, (0, 1), value=1.0))
    both = q @ summary
    return both[..., :-1] / both[..., -1:]


def linear_by_outer_products(q, k, v):
    summary = (k[..., None] * v[..., None, :]).sum(-3, keepdim=True)
    return (q[..., None] * summary).sum(-2) / (q * k.sum(-2, keepdim=True)).sum(-1, keepdim=True)


ANSWERS = {
    "stable_softmax": [softmax_in_base_2, softmax_by_differences],
    "attention": [attention_by_einsum, attention_query_by_query],
    "score_matrix_bytes": [bytes_from_bits, bytes_of_a_tensor_with_no_storage],
    "fix_multi_head": [head_by_head, heads_by_einsum],
    "longest_sequence": [longest_by_counting, longest_by_the_quadratic_formula],
    "linear_attention": [linear_with_a_column_of_ones, linear_by_outer_products],
}
