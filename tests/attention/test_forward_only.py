"""What `fp8_attention` and `tensorized_attention` share: no gradient, any shapes, clear errors."""

import pytest
import torch

import flashlab
from tests.attention.harness import qkv

pytestmark = pytest.mark.parametrize(
    "attend", [flashlab.fp8_attention, flashlab.tensorized_attention], ids=["fp8", "tensorized"]
)


def test_asking_for_a_gradient_is_an_error(attend):
    q, k, v = qkv(8, 8)
    o = attend(q, k, v.requires_grad_())
    with pytest.raises(RuntimeError, match=f"{attend.__name__} has no gradient.*flash_attention"):
        o.sum().backward()
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.func.grad(lambda q: attend(q, k, v).sum())(q)
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.func.jvp(lambda q: attend(q, k, v), (q,), (q,))


@pytest.mark.parametrize("lead", [(), (3,), (2, 1, 3)])
def test_any_leading_dimensions(attend, lead):
    q, k, v = qkv(5, 9, lead=lead)
    o, lse = attend(q, k, v, return_lse=True)
    assert (o.shape, lse.shape) == (q.shape, q.shape[:-1])
    last = (-1,) * len(lead)
    torch.testing.assert_close(o[last], attend(q[last], k[last], v[last]))


@pytest.mark.parametrize(
    ("n_q", "n_k", "d_v", "batch"), [(0, 4, 8, 1), (4, 0, 8, 1), (4, 4, 0, 1), (4, 4, 8, 0)]
)
def test_empty_tensors_give_what_flash_attention_gives(attend, n_q, n_k, d_v, batch):
    given = qkv(n_q, n_k, 16, d_v, lead=(batch, 1))
    expected = flashlab.flash_attention(*given, return_lse=True, backend="torch")
    torch.testing.assert_close(attend(*given, return_lse=True), expected, atol=0.1, rtol=0)


def test_vmap_and_compile(attend):
    q, k, v = qkv(5, 9, lead=(3, 2))
    expected = attend(q, k, v)
    torch.testing.assert_close(torch.vmap(attend)(q, k, v), expected)
    torch.testing.assert_close(torch.compile(attend, backend="eager")(q, k, v), expected)


def test_the_default_dtype_changes_nothing(attend):
    given = qkv(5, 9)
    expected = attend(*given)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(attend(*given), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_bad_arguments_are_named(attend):
    q, k, v = qkv(4, 4)
    switch = "rotate" if attend is flashlab.fp8_attention else "guard"
    with pytest.raises(TypeError, match=switch):
        attend(q, k, v, **{switch: "no"})
    with pytest.raises(ValueError, match="backend must be one of"):
        attend(q, k, v, backend="cudnn" if attend is flashlab.fp8_attention else "hopper")
    with pytest.raises(ValueError, match="k and v"):
        attend(q, k, v[..., :3, :])


@pytest.mark.triton
def test_a_kernel_that_is_named_says_why_it_cannot_serve(attend):
    with pytest.raises(ValueError, match=r'float32, and it takes float16.*"torch" can'):
        attend(*qkv(4, 4), backend="triton")
    wide = qkv(4, 4, 256, dtype=torch.float16)
    with pytest.raises(ValueError, match="dimension is 256"):
        attend(*wide, backend="triton")
    assert torch.equal(attend(*wide), attend(*wide, backend="torch"))
