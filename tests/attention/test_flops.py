"""torch's FlopCounterMode counts our attention as it counts its own fused kernels."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import flashlab
from flashlab.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.derivatives import leaves
from tests.attention.harness import DEVICE, randn


def counted(fn):
    with FlopCounterMode(display=False) as counter:
        result = fn()
    return counter.get_total_flops(), result


def torchs(heads, n_q, n_k, d, d_v):
    q, k, v, o = ((1, heads, *shape) for shape in ((n_q, d), (n_k, d), (n_k, d_v), (n_q, d_v)))
    return sdpa_flop_count(q, k, v), sdpa_backward_flop_count(o, q, k, v)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_forward_and_backward(device, is_causal):
    args = [x.to(device) for x in leaves(9, 12, d=16, d_v=8, lead=(2, 4), lead_k=(2, 2))]

    def attend():
        return flashlab.scaled_dot_product_attention(*args, is_causal=is_causal, enable_gqa=True)

    forward, o = counted(attend)
    backward, grads = counted(lambda: torch.autograd.grad(o.sum(), args))
    assert (forward, backward) == torchs(8, 9, 12, 16, 8)
    assert counted(torch.no_grad()(attend))[0] == forward
    if device != "meta":
        plain = attend()
        assert all(map(torch.equal, (o, *grads), (plain, *torch.autograd.grad(plain.sum(), args))))


def test_every_backend_counts_the_same(flash):
    args = leaves(9, 12, d=16, d_v=16, lead=(1, 2))
    total, _ = counted(lambda: flash(*args).sum().backward())
    assert total == sum(torchs(2, 9, 12, 16, 16))


def test_a_checkpoint_made_under_the_counter_can_be_finished_outside_it():
    args = leaves()
    _, o = counted(lambda: checkpoint(flashlab.flash_attention, *args, use_reentrant=False))
    expected = torch.autograd.grad(flashlab.flash_attention(*args).sum(), args)
    assert all(map(torch.equal, torch.autograd.grad(o.sum(), args), expected))


def test_packed_sequences_count_their_own_lengths_and_are_still_checked():
    x, starts = randn(12, 2, 16), torch.tensor([0, 3, 12], device=DEVICE)
    found, _ = counted(lambda: flash_attn_varlen_func(x, x, x, starts, starts, 9, 9))
    assert found == sum(torchs(2, n, n, 16, 16)[0] for n in (3, 9))
    with pytest.raises(ValueError, match="max_seqlen_q is 8"):
        counted(lambda: flash_attn_varlen_func(x, x, x, starts, starts, 8, 9))


def test_a_cache_counts_what_it_holds():
    q, cache, held = randn(2, 1, 2, 16), randn(2, 20, 2, 16), torch.tensor([3, 9], device=DEVICE)
    found, _ = counted(lambda: flash_attn_with_kvcache(q, cache, cache, cache_seqlens=held))
    assert found == sum(torchs(2, 1, n, 16, 16)[0] for n in (3, 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import flashlab, sys; assert 'triton' not in sys.modules; import torch.utils.flop_counter",
        "import torch.utils.flop_counter, flashlab",
    ],
)
def test_whichever_is_imported_first(imports):
    program = f"""{imports}
q = torch.empty(1, 1, 3, 5, device="meta")
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    flashlab.flash_attention(q, q, q)
assert counter.get_total_flops() == 4 * 3 * 3 * 5
"""
    subprocess.run([sys.executable, "-c", program], check=True)
