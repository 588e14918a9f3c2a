"""Which backend serves a call, what is refused, and what the torch backend costs."""

import subprocess
import sys
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch

import flashlab
from flashlab import flash_attention, naive_attention
from flashlab.attention import backends, forward_only, hopper, tiled
from flashlab.attention.verified import Reference
from flashlab.errors import TritonMissing
from flashlab.kernels import runtime
from flashlab.options import SCHEMA, Options
from tests.attention.harness import qkv
from tests.notebook_files import ROOT

X = torch.zeros(2, 4, 8)


@pytest.mark.parametrize("attend", [flash_attention, naive_attention])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X.numpy()}, TypeError, "q must be a torch.Tensor, got ndarray"),
        ({"k": X.half()}, TypeError, "k is torch.float16 but q is torch.float32"),
        ({"v": X[:, :3]}, ValueError, r"k and v must agree.*v is \(2, 3, 8\)"),
        ({"causal": 1}, TypeError, "causal must be True or False, got int"),
        ({"return_lse": "yes"}, TypeError, "return_lse must be True or False, got str"),
        ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
        ({"scale": np.array(np.nan)}, ValueError, "scale must be finite, got nan"),
        ({"softcap": np.array(True)}, TypeError, "softcap must be a number or None, got bool"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number or None, got Tensor"),
        ({"window": 4}, TypeError, r"window must be a pair \(left, right\) or None, got 4"),
        ({"window": (-1, 0)}, ValueError, "window has a negative side.*None means no limit"),
        ({"window": (1.5, 0)}, TypeError, "each side of window must be an integer or None"),
        ({"mask": torch.ones(4, 4).long()}, TypeError, "mask must be boolean.*got torch.int64"),
        ({"mask": [[True]]}, TypeError, "mask must be a torch.Tensor, got list"),
        ({"mask": torch.ones(3, 4)}, ValueError, r"mask has shape \(3, 4\).*\(2, 4, 4\)"),
        ({"mask": torch.ones(1, 2, 4, 4)}, ValueError, "mask has shape.*does not broadcast"),
        ({"mask": torch.ones(4, device="meta")}, ValueError, "mask is on meta but q is on cpu"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes has shape \(3,\)"),
        ({"alibi_slopes": X[:, 0, 0].clone().requires_grad_()}, ValueError, "gets none"),
        ({"softcap": 0}, ValueError, "softcap must be above 0, or None"),
        ({"softcap": float("inf")}, ValueError, "softcap must be finite"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
        ({"deterministic": 1}, TypeError, "deterministic must be True or False"),
    ],
)
def test_bad_input(attend, change, error, message):
    with pytest.raises(error, match=message):
        attend(**{"q": X, "k": X, "v": X, **change})


@pytest.mark.parametrize(("name", "error"), [("cudnn", ValueError), (None, TypeError)])
def test_unknown_backend(name, error):
    with pytest.raises(error, match=r"backend must be one of .*'torch', 'triton'"):
        flash_attention(X, X, X, backend=name)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float64}, "float64"),
        ({"d": 257}, "dimension is 257"),
        ({"d_v": 300}, "dimension is 300"),
    ],
)
def test_what_triton_refuses_auto_gives_to_torch(options, reason):
    q, k, v = qkv(5, 7, **options)
    with pytest.raises(ValueError, match=f'"triton" cannot serve.*{reason}'):
        flash_attention(q, k, v, backend="triton")
    Reference(q, k, v).check(o=flash_attention(q, k, v))


def with_a_new_option(value):
    fields, defaults = (*Options._fields, "novelty"), (*Options(), 0)
    kind = namedtuple("Options", fields, defaults=defaults)
    kind.additive = Options.additive
    return kind(novelty=value)


@pytest.fixture
def on_an_h100(monkeypatch):
    """A tensor that the choice of a backend takes to be on one."""
    monkeypatch.setattr(runtime, "mode", lambda: runtime.Mode.GPU)
    monkeypatch.setattr(hopper, "_is_hopper", lambda device: True)
    monkeypatch.setattr(backends, "_gpu_obstacle", lambda device, dtype: None)
    for name in ("triton", "hopper"):
        monkeypatch.setattr(backends, f"_{name}", partial(backends.TORCH._replace, name=name))
    kind = type("OnGpu", (torch.Tensor,), {"is_cuda": True})
    return torch.zeros(1, 1, 256, 64, dtype=torch.float16).as_subclass(kind)


@pytest.mark.parametrize("backend", ["torch", "triton", "hopper"])
def test_a_new_option_is_refused_by_a_backend_that_has_not_taken_it_up(on_an_h100, backend):
    qkv = [on_an_h100] * 3
    assert backends.choose(*qkv, with_a_new_option(0)._replace(backend=backend))[0].name == backend
    with pytest.raises(ValueError, match=rf'^backend "{backend}" cannot.*takes no novelty\.$'):
        backends.choose(*qkv, with_a_new_option(1)._replace(backend=backend))


def test_auto_gives_a_new_option_to_the_fastest_backend_that_has_taken_it_up(
    on_an_h100, monkeypatch
):
    choose = partial(backends.choose, *[on_an_h100] * 3, with_a_new_option(1))
    with pytest.raises(ValueError, match="takes no novelty"):
        choose()
    for name, module, declaration in (
        ("torch", backends, "TORCH_SUPPORTED"),
        ("triton", backends, "TRITON_SUPPORTED"),
        ("hopper", hopper, "SUPPORTED"),
    ):
        monkeypatch.setattr(module, declaration, getattr(module, declaration) | {"novelty"})
        backend, reason = choose()
        assert (backend.name, "takes no novelty" in reason) == (name, name != "hopper")


@pytest.mark.parametrize("attend", [flashlab.fp8_attention, flashlab.tensorized_attention])
@pytest.mark.parametrize("backend", forward_only.BACKENDS)
def test_the_forward_only_attentions_refuse_a_new_option(monkeypatch, attend, backend):
    monkeypatch.setattr(forward_only, "prepare", lambda *qkv, **_: (*qkv, with_a_new_option(1)))
    with pytest.raises(ValueError, match="takes no novelty"):
        attend(X, X, X, backend=backend)


def test_a_backend_supports_all_that_those_it_stands_in_for_do():
    assert hopper.SUPPORTED <= backends.TRITON_SUPPORTED <= backends.TORCH_SUPPORTED
    assert set(Options._fields) - {"documents"} == backends.TORCH_SUPPORTED


def test_the_operators_schema_has_every_option():
    assert tuple(each.split()[1] for each in SCHEMA.split(", ")) == Options._fields


def test_auto_never_takes_the_interpreter():
    assert flashlab.explain(X, X, X).backend == "torch"


def test_explain_says_which_and_why_and_draws_nothing():
    before = torch.get_rng_state()
    said = flashlab.explain(X, X, X, dropout_p=0.5, window=(2, 0), return_lse=True)
    assert str(said).startswith('backend "torch", because q is on cpu')
    assert torch.equal(torch.get_rng_state(), before)
    assert "by name" in flashlab.explain(X, X, X, backend="torch").reason
    with pytest.raises(ValueError, match="negative side"):
        flashlab.explain(X, X, X, window=(-1, 0))
    with pytest.raises(TypeError, match="no argument 'is_causal'"):
        flashlab.explain(X, X, X, is_causal=True)


def test_triton_missing(monkeypatch):
    monkeypatch.setattr(runtime, "mode", lambda: runtime.Mode.MISSING)
    with pytest.raises(TritonMissing, match="require_triton=True"):
        flash_attention(X, X, X, backend="triton")
    q, k, v = qkv(5, 7)
    Reference(q, k, v).check(o=flash_attention(q, k, v))


def test_compiled_triton_refuses_cpu_tensors(monkeypatch):
    monkeypatch.setattr(runtime, "mode", lambda: runtime.Mode.GPU)
    with pytest.raises(ValueError, match=r"q is on cpu.*compiled for the GPU"):
        flash_attention(X, X, X, backend="triton")


@pytest.mark.parametrize(
    ("capability", "dtype", "needs"),
    [
        ((7, 0), torch.float16, "7.5"),
        ((7, 5), torch.float16, None),
        ((7, 5), torch.bfloat16, "8.0"),
        ((8, 0), torch.bfloat16, None),
        ((12, 0), torch.float32, None),
    ],
)
def test_old_gpus(monkeypatch, capability, dtype, needs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    obstacle = backends._gpu_obstacle.__wrapped__(0, dtype)
    assert f"needs compute capability {needs}" in obstacle if needs else obstacle is None


def test_eager_use_loads_neither_the_compiler_nor_triton():
    script = """
import sys, torch, flashlab
x = torch.ones(2, 4, 8, requires_grad=True)
flashlab.flash_attention(x, x, x, causal=True).sum().backward()
assert not {"torch._dynamo", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def both_passes(attend):
    def run(*args):
        o = attend(*args)
        return o, torch.autograd.grad(o, args, torch.ones_like(o))

    return run


def cpu_leaves(*args, **options):
    return [x.cpu().requires_grad_() for x in qkv(*args, **options)]


@pytest.mark.parametrize("attend", [flash_attention, flashlab.FlashAttentionFunction.apply])
def test_memory_is_linear_in_the_length(attend):
    short, long = (
        flashlab.trace(both_passes(attend), *cpu_leaves(n, n)).peak_bytes for n in (1024, 2048)
    )
    assert long <= 2 * short
    assert long < 2048 * 2048  # a quarter of the score matrix


def test_only_inputs_and_results_are_saved():
    saved = flashlab.trace(flash_attention, *cpu_leaves(300, 200)).saved
    assert sum(info.nbytes for info in saved) == 4 * (2 * 300 * 16 + 2 * 200 * 16 + 300)


def test_the_tile_is_bounded_over_batch_and_heads():
    traced = flashlab.trace(both_passes(flash_attention), *cpu_leaves(128, 128, 4, lead=(20, 16)))
    assert traced.largest.nbytes <= 4 * tiled.CPU_TILE.numel


def test_shared_keys_and_transposed_heads_are_not_copied():
    q, k, v = qkv(8, 4096, 32, lead=(2, 16), lead_k=(2, 2))
    k, v = (x.cpu().transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    traced = flashlab.trace(flash_attention, q.cpu()[None], k[None], v[None])
    assert traced.largest.nbytes < k.nbytes


def test_causal_skips_hidden_tiles():
    args = cpu_leaves(2048, 2048, 4)
    full, causal = (flashlab.trace(flash_attention, *args, causal=c).flops for c in (False, True))
    assert 0.5 * full < causal < 0.6 * full


def test_a_window_costs_work_linear_in_the_length():
    short, long = (
        flashlab.trace(both_passes(partial(flash_attention, window=(63, 0))), *cpu_leaves(n, n, 4))
        for n in (2048, 4096)
    )
    assert long.flops < 2.05 * short.flops


@pytest.mark.parametrize("lead", [(1, 2), (2, 2, 1)])
def test_no_option_makes_or_saves_a_score_matrix(lead):
    n, q_k_v = 2048, cpu_leaves(2048, 2048, 4, lead=lead)
    options = {"window": (900, 900), "alibi_slopes": torch.ones(1), "softcap": 9, "dropout_p": 0.1}
    padding = torch.zeros(lead[0], *(1,) * len(lead), n, requires_grad=True)
    attend = partial(flash_attention, mask=padding, **options)
    assert flashlab.trace(both_passes(attend), *q_k_v).largest.nbytes <= 4 * tiled.CPU_TILE.numel
    assert flashlab.trace(attend, *q_k_v).saved_bytes < 6 * q_k_v[0].nbytes


def test_a_mask_shared_by_part_of_the_batch_is_not_expanded():
    q, k, v = (x.cpu() for x in qkv(1024, 1024, 4, lead=(2, 4, 1)))
    mask = torch.zeros(2, 1, 1, 1024, 1024)
    assert flashlab.trace(flash_attention, q, k, v, mask=mask).largest.nbytes < mask.nbytes
