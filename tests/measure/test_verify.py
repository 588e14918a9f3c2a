"""The rule passes a kernel that is known to be right, and rejects results that are wrong."""

import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from flashlab import flash_attention, naive_attention
from flashlab.measure.verify import Reference

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def problem(dtype, n_q=40, n_k=50, heads=2, key_heads=2):
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, n_q), (key_heads, n_k), (key_heads, n_k), (heads, n_q)
    return [torch.randn(1, *shape, 16, generator=generator).to(dtype) for shape in shapes]


def results(attend, q, k, v, do, **options):
    args = [x.clone().requires_grad_() for x in (q, k, v)]
    o = attend(*args, **options)
    return dict(zip(("o", "dq", "dk", "dv"), (o, *torch.autograd.grad(o, args, do)), strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n_k", "scale"), [(50, None), (1, None), (50, 100.0)])
def test_torchs_kernel_passes(dtype, n_k, scale):
    tensors = problem(dtype, n_k=n_k, heads=4)
    found = results(scaled_dot_product_attention, *tensors, scale=scale, enable_gqa=True)
    assert Reference(*tensors, scale=scale).faults(**found) == []


@pytest.mark.parametrize("name", ["dq", "dk"])
def test_only_the_second_test_sees_a_lost_gradient_in_bfloat16(name):
    tensors = torch.randn(4, 2, 1000, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    right = results(scaled_dot_product_attention, *tensors)[name]
    plain, strict = Reference(*tensors), Reference(*tensors, ordinary=True)
    assert strict.faults(**{name: right}) == plain.faults(**{name: right / 2}) == []
    one_row_lost = right.clone()
    one_row_lost[1, 500] = 0
    for wrong in right * 0.96, one_row_lost:
        assert "times the norm allowed" in strict.faults(**{name: wrong})[0]


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("seed", range(10))
def test_right_kernels_pass_the_second_test(dtype, seed):
    draw = random.Random(seed)
    n_q, n_k = (draw.choice([1, 2, 31, 32, draw.randint(33, 300)]) for _ in range(2))
    tensors, causal = problem(dtype, n_q, n_k, heads=8), draw.random() < 0.5
    for attend in naive_attention, flash_attention:
        found = results(attend, *tensors, causal=causal)
        assert Reference(*tensors, ordinary=True, causal=causal).faults(**found) == []


def test_a_long_problem_is_solved_in_strips():
    tensors = problem(torch.float64, 1100, 1000, 1, 1)
    found = results(naive_attention, *tensors, causal=True)
    assert Reference(*tensors, causal=True).faults(**found) == []


MISTAKES = {
    "no scale": lambda q, k, v: naive_attention(q, k, v, causal=True, scale=1.0),
    "no mask": naive_attention,
    "first with first": lambda *args: scaled_dot_product_attention(*args, is_causal=True),
    "a key dropped": lambda q, k, v: naive_attention(q, k[:, :, 1:], v[:, :, 1:], causal=True),
    "heads swapped": lambda q, k, v: naive_attention(q, k.flip(1), v.flip(1), causal=True),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_fail_in_every_result(mistake, dtype):
    tensors = problem(dtype)
    faults = Reference(*tensors, causal=True).faults(**results(MISTAKES[mistake], *tensors))
    assert [fault.split()[0] for fault in faults] == ["o", "dq", "dk", "dv"]


@pytest.mark.parametrize(
    ("dtype", "narrower"), [(torch.float32, torch.float16), (torch.float64, torch.float32)]
)
def test_lost_precision_fails(dtype, narrower):
    tensors = problem(dtype)
    found = results(naive_attention, *(x.to(narrower) for x in tensors))
    assert len(Reference(*tensors).faults(**{name: x.to(dtype) for name, x in found.items()})) == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, lse: {"o": o.index_fill(2, torch.tensor(4), math.nan)}, "o is off by nan"),
        (lambda o, lse: {"o": o[0]}, "o has shape"),
        (lambda o, lse: {"o": o.float()}, "o is torch.float32, not torch.bfloat16"),
        (lambda o, lse: {"lse": lse.bfloat16()}, "lse is torch.bfloat16, not torch.float32"),
        (lambda o, lse: {"lse": lse / math.log(2)}, "lse is off by"),
        (lambda o, lse: {"lse": lse.clamp(min=-1e30)}, "lse is off by inf"),
    ],
)
def test_form_and_special_values(spoil, message):
    q, k, v, _ = problem(torch.bfloat16, 12, 9)
    o, lse = naive_attention(q, k, v, causal=True, return_lse=True)
    reference = Reference(q, k, v, causal=True)
    reference.check(o=o, lse=lse)
    with pytest.raises(AssertionError, match=message):
        reference.check(**spoil(o, lse))


def test_an_overflow_in_naive_attention_excuses_nothing():
    q, k, v, _ = problem(torch.float16)
    q, k = q * 100, k * 100
    assert (q @ k.mT).isinf().any()
    assert Reference(q, k, v).faults(o=torch.zeros_like(q))
