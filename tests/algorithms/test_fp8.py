import pytest
import torch

from flashlab.algorithms import fp8
from flashlab.kernels import runtime
from tests.attention.harness import DEVICE

ALL = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # 0 to 448


def hard_cases():
    """Every e4m3 number, every tie between two, and the float32 on each side of those."""
    x = torch.cat([ALL, (ALL[1:] + ALL[:-1]) / 2])
    x = torch.cat([x, x.nextafter(x - 1), x.nextafter(x + 1)])
    return torch.cat([x, -x])


def test_rounding_is_torchs_own():
    x = hard_cases()
    assert torch.equal(fp8.round_to_fp8(x), x.to(torch.float8_e4m3fn).float())


def test_rounding_saturates_and_keeps_nan():
    found = fp8.round_to_fp8(torch.tensor([500, -1e30, torch.inf, torch.nan]))
    assert found[:3].tolist() == [448, -448, 448]
    assert found[3].isnan()


@pytest.mark.triton
def test_triton_rounds_the_same_way():
    runtime.require()
    import triton
    import triton.language as tl

    @triton.jit
    def there_and_back(X):
        at = X + tl.arange(0, 2048)
        tl.store(at, tl.load(at).to(tl.float8e4nv).to(tl.float32))

    x = torch.cat([hard_cases(), torch.linspace(-1000, 1000, 2048)])[:2048]
    found = x.to(DEVICE, copy=True)
    there_and_back[(1,)](found)
    assert torch.equal(found.cpu(), fp8.round_to_fp8(x))


@pytest.mark.triton
def test_the_kernels_division_is_correctly_rounded():
    """It needs an fma that rounds once, in the interpreter too."""
    runtime.require()
    import triton
    import triton.language as tl

    from flashlab.kernels.fp8.quantize import _divided

    @triton.jit
    def divide(X, BY, divided: tl.constexpr):
        rows = tl.arange(0, 64)
        at = X + rows[:, None] * 64 + rows[None, :]
        tl.store(at, divided(tl.load(at), tl.load(BY + rows)))

    torch.manual_seed(0)
    x, by = torch.randn(64, 64), (10 * torch.randn(64)).exp()
    found = x.to(DEVICE, copy=True)
    divide[(1,)](found, by.to(DEVICE), _divided)
    assert torch.equal(found.cpu(), x / by[:, None])


@pytest.mark.parametrize("seed", range(10))
def test_quantising_is_off_by_half_a_step_at_most(seed):
    torch.manual_seed(seed)
    n, block = torch.randint(1, 50, (2,)).tolist()
    x = torch.randn(2, n, 8) * (4 * torch.randn(2, n, 1)).exp()
    x8, scales = fp8.quantize(x, block)
    assert scales.shape == (2, -(-n // block))
    assert all((rows.abs().amax((1, 2)) == 448).all() for rows in x8.split(block, 1))
    finest = fp8.dequantize(torch.full_like(x, 2**-10), scales, block)
    allowed = torch.maximum(x.abs() / 16, finest) * 1.001
    assert ((fp8.dequantize(x8, scales, block) - x).abs() <= allowed).all()


@pytest.mark.parametrize("head_dim", [1, 2, 5, 64, 80, 128])
def test_the_rotation_keeps_products_and_spreads_each_feature(head_dim):
    state = torch.get_rng_state()
    r = fp8.rotation(head_dim)
    torch.testing.assert_close(r @ r.T, torch.eye(head_dim))
    assert r.abs().unique().numel() == 1
    assert torch.equal(state, torch.get_rng_state())
