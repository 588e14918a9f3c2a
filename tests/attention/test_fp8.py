"""`fp8_attention`: the kernel against its PyTorch twin, and both against the truth."""

from functools import partial

import pytest
import torch

import flashlab
from flashlab.algorithms import fp8
from flashlab.attention import hopper
from flashlab.measure.frontier import relative_error, with_outliers
from tests.attention.harness import DEVICE, LAYOUTS, ON_HOPPER, SLOW_IF_INTERPRETED, qkv
from tests.kernels import simulator

HALF = torch.float16
# FP8 tensor cores sum q·k in about 14 bits, so on a GPU some weights round the other way.
APART = 0.0125 if DEVICE == "cuda" else 0.005
SIMULATED = [pytest.mark.ci, pytest.mark.triton]
KERNELS = [
    pytest.param("triton", marks=pytest.mark.triton),
    pytest.param("hopper", marks=ON_HOPPER if DEVICE == "cuda" else SIMULATED),
]

if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
    pytest.skip("this GPU has no FP8", allow_module_level=True)


def simulated_if_need_be(name, monkeypatch):
    if name == "hopper" and DEVICE == "cpu":
        monkeypatch.setattr(hopper, "obstacle", hopper.unfit)
        monkeypatch.setattr(hopper, "_launcher", lambda *at: partial(simulator.run, ".".join(at)))
    return name


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    return simulated_if_need_be(request.param, monkeypatch)


@pytest.fixture(params=["torch", *KERNELS])
def backend(request, monkeypatch):
    return simulated_if_need_be(request.param, monkeypatch)


def exact(q, k, v, **options):
    return flashlab.naive_attention(q.double(), k.double(), v.double(), **options)


def assert_twins_agree(backend, q, k, v, **options):
    """FP8 itself costs about 5%, and two ways of rounding would differ by more than that."""
    kernel, twin = (
        flashlab.fp8_attention(q, k, v, return_lse=True, backend=name, **options)
        for name in (backend, "torch")
    )
    assert (kernel.o.shape, kernel.o.dtype) == (twin.o.shape, q.dtype)
    assert relative_error(kernel.o, twin.o) < APART
    torch.testing.assert_close(kernel.lse, twin.lse, atol=0.01, rtol=0.002)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("n_q", "n_k"), [(1, 1), (70, 300), (300, 70), (256, 256)])
def test_the_kernel_agrees_with_pytorch(kernel, n_q, n_k, causal):
    q, k, v = qkv(n_q, n_k, 64, lead=(2, 2), lead_k=(2, 1), dtype=HALF)
    growing = torch.linspace(0.2, 2, n_k, device=DEVICE, dtype=HALF)[:, None]  # so blocks differ
    assert_twins_agree(kernel, q, k * growing, v * growing, causal=causal)


@pytest.mark.parametrize(
    "options",
    [
        {"rotate": False},
        {"block_scales": False},
        {"rotate": False, "block_scales": False},
        {"scale": -0.2},
        {"scale": 0.0, "causal": True},
    ],
    ids=str,
)
def test_they_agree_under_each_option(kernel, options):
    assert_twins_agree(kernel, *with_outliers(3, 1, 2, 200, 64).to(DEVICE, HALF), **options)


@pytest.mark.parametrize(("d", "d_v"), [(128, 128), (80, 40), (5, 3)])
def test_they_agree_at_any_head_dim(kernel, d, d_v):
    assert_twins_agree(kernel, *qkv(130, 200, d, d_v, dtype=torch.bfloat16))


@pytest.mark.parametrize("layout", [pytest.param(x, marks=SLOW_IF_INTERPRETED) for x in LAYOUTS])
def test_the_layout_changes_nothing(kernel, layout):
    given = [LAYOUTS[layout](x) for x in qkv(70, 140, 64, lead=(2, 2), dtype=HALF)]
    found = flashlab.fp8_attention(*given, backend=kernel)
    expected = flashlab.fp8_attention(*(x.contiguous() for x in given), backend=kernel)
    assert torch.equal(found, expected)


@pytest.mark.gpu
def test_they_agree_over_many_keys(kernel):
    """A tensor core that kept the running sum would lose the late terms of values like these."""
    q, k, v = qkv(256, 65536, 128, dtype=torch.bfloat16)
    assert_twins_agree(kernel, q, k, v + 3)


@pytest.mark.parametrize("causal", [False, True])
def test_the_error_is_that_of_three_bits_and_no_more(backend, causal):
    q, k, v = qkv(256, 256, 64, dtype=HALF)
    found = flashlab.fp8_attention(q, k, v, causal=causal, backend=backend)
    assert 0.02 < relative_error(found, exact(q, k, v, causal=causal)) < 0.06


@pytest.mark.ci
@pytest.mark.parametrize(
    "backend",
    [
        "torch",
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=ON_HOPPER),
    ],
)
def test_block_scales_and_the_rotation_cut_the_error_of_outliers(backend):
    q, k, v = with_outliers(3, 1, 4, 4096, 128).to(DEVICE, torch.bfloat16)
    right = flashlab.flash_attention(q.float(), k.float(), v.float(), backend="torch")
    plain, both = (
        relative_error(flashlab.fp8_attention(q, k, v, backend=backend, **options), right)
        for options in ({"rotate": False, "block_scales": False}, {})
    )
    assert plain > 1.5 * both


def test_block_scales_save_a_quiet_block_beside_a_loud_one(backend):
    q, k, v = qkv(256, 256, 64, dtype=torch.bfloat16)
    v[..., 128:, :] *= 1e6
    right = exact(q, k, v, causal=True)[..., :128, :]
    for block_scales, within in (True, (0, 0.06)), (False, (0.5, 1)):
        o = flashlab.fp8_attention(q, k, v, causal=True, block_scales=block_scales, backend=backend)
        assert within[0] < relative_error(o[..., :128, :], right) <= within[1]


@pytest.mark.parametrize(("n_q", "n_k", "token"), [(128, 128, 127), (150, 300, 270)])
def test_a_later_token_changes_no_bit_of_an_earlier_row(backend, n_q, n_k, token):
    q, k, v = qkv(n_q, n_k, 64, dtype=torch.bfloat16)
    row = token - (n_k - n_q)
    before = flashlab.fp8_attention(q, k, v, causal=True, backend=backend)
    for factor in 1e5, torch.nan:
        q[..., row, :] *= factor
        k[..., token, :] *= factor
        v[..., token, :] *= 1e5
        after = flashlab.fp8_attention(q, k, v, causal=True, backend=backend)
        assert torch.equal(after[..., :row, :], before[..., :row, :])


def test_a_huge_token_that_gets_no_weight_spoils_no_other(backend):
    q, k, v = qkv(64, 200, 64, dtype=torch.bfloat16)
    q[..., 0], k[..., 70, :], k[..., 70, 0] = 2, 0, -1e6
    v[..., 70, :] *= 1e6
    assert relative_error(flashlab.fp8_attention(q, k, v, backend=backend), exact(q, k, v)) < 0.06


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e12])
def test_a_value_of_zeros_keeps_its_weight(backend, size):
    q, k, v = qkv(64, 200, 64, dtype=torch.bfloat16)
    v[..., ::2, :] = 0
    o = flashlab.fp8_attention(q, k, v * size, backend=backend)
    assert relative_error(o, exact(q, k, v * size)) < 0.06


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e6])
def test_zeros_and_extremes_stay_finite(backend, size):
    q, k, v = (x * size for x in qkv(70, 200, 64, dtype=torch.bfloat16))
    o = flashlab.fp8_attention(q, k, v, causal=True, backend=backend)
    assert o.abs().max() <= v.abs().max() * 1.07  # a mean of values, each within a rounding


def test_a_row_that_sees_nothing_is_zero(backend):
    q, k, v = qkv(200, 50, 64, dtype=HALF)
    o, lse = flashlab.fp8_attention(q, k, v, causal=True, return_lse=True, backend=backend)
    assert not o[..., :150, :].any()
    assert lse[..., :150].isneginf().all()
    assert lse[..., 150:].isfinite().all()


@pytest.mark.triton
def test_the_kernel_rounds_to_the_same_bits():
    from flashlab.kernels.fp8.quantize import quantize

    x = with_outliers(1, 3, 384, 64).to(DEVICE, torch.bfloat16)
    x[0, 0, 5], x[0, 1, 130], x[0, 1, 300], x[0, 2, 300] = 0, 1e4, 1e4, 1e-4
    same = torch.eye(64).to(x)[None, None]
    x8, scales = quantize(x, same, True)
    assert all(map(torch.equal, (x8.float(), scales), fp8.quantize(x.float(), 1)))

    shared_until = torch.full((1, 3), 384, dtype=torch.int32, device=DEVICE)
    x8, scales = quantize(x, same, True, shared_until)
    expected = fp8.causal_scales(x.float())
    assert torch.equal(scales[..., None], expected)
    assert torch.equal(x8.float(), fp8.round_to_fp8(x.float() / expected))
    assert shared_until.tolist() == [[384, 128, 256]]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_they_agree_where_some_tokens_keep_their_own_scales(kernel, seed, causal):
    q, k, v = qkv(64, 400, 64, lead=(1, 2), lead_k=(1, 1), dtype=torch.bfloat16, seed=seed)
    k[..., 128 + seed :: 50, :] *= 1e-4
    v[..., 256 + seed :: 70, :] *= 1e3
    assert_twins_agree(kernel, q, k, v, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=SLOW_IF_INTERPRETED) for n in (1, 2))])
def test_they_agree_where_tiles_lie_far_above_and_below_each_other(kernel, seed, causal):
    """Past `weights.DEEPEST` a tile keeps the scale of those before it."""
    q, k, v = qkv(600, 700, 64, dtype=torch.bfloat16, seed=seed)
    levels = torch.randperm(6, generator=torch.Generator().manual_seed(seed)) * -8.0
    v *= levels.exp2().repeat_interleave(128)[:700, None].to(v)
    assert_twins_agree(kernel, q, k, v, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [32, 64, 128])
def test_they_agree_when_each_program_has_many_tiles_and_again_when_replayed(kernel, d, causal):
    for seed in range(2):
        given = qkv(1500, 1400, d, lead=(4, 12), lead_k=(4, 3), dtype=torch.bfloat16, seed=seed)
        given[1][seed, 1, 700] *= 1e-4
        assert_twins_agree(kernel, *given, causal=causal)
