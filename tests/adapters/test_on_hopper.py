"""Each interface reaches the Hopper kernels by itself, and keeps its own conventions there."""

import pytest
import torch

import flashlab
from flashlab.attention import hopper
from flashlab.attention.verified import Reference
from flashlab.flash_attn import flash_attn_func
from tests.attention.harness import ON_HOPPER, qkv, randn

pytestmark = ON_HOPPER


@pytest.fixture
def passes(monkeypatch):
    run, seen = hopper.run, []
    monkeypatch.setattr(hopper, "run", lambda name, *args: seen.append(name) or run(name, *args))
    return seen


def leaves(n_q, n_k):
    tensors = qkv(n_q, n_k, 128, lead=(2, 4), lead_k=(2, 2), dtype=torch.bfloat16)
    return [x.requires_grad_() for x in tensors]


def check(o, q, k, v, **options):
    do = randn(*o.shape, dtype=o.dtype)
    dq, dk, dv = torch.autograd.grad(o, (q, k, v), do)
    Reference(q, k, v, do, **options).check(o=o, dq=dq, dk=dk, dv=dv)


def test_torchs_function_lines_up_first_with_first(passes):
    q, k, v = leaves(600, 700)
    o = flashlab.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    check(o, q, k, v, mask=torch.ones(600, 700, dtype=torch.bool, device=q.device).tril())
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("deterministic", [False, True])
def test_flash_attns_function_keeps_the_heads_inside(passes, deterministic):
    q, k, v = leaves(600, 700)
    inside = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    o = flash_attn_func(*inside, causal=True, deterministic=deterministic)
    assert o.is_contiguous()
    check(o.transpose(1, 2), q, k, v, causal=True)
    assert passes == ["forward", "backward"]
