"""Every implementation of attention behind one interface, and the check that each must pass."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import flashlab
from flashlab.attention.verified import Reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter is slow, so the quick suite gives it only some of the cases.
SLOW_IF_INTERPRETED = [pytest.mark.slow] if DEVICE == "cpu" else []
DTYPE = torch.float32  # of inputs, where a test does not say. conftest.py changes it for "hopper".
ON_HOPPER = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.triton]


def needs_bfloat16():
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")


@dataclass(frozen=True)
class Implementation:
    name: str
    run: Callable  # (q, k, v, do, dlse, **options) -> results by name
    triton: bool = False
    takes: tuple[str, ...] = ("scale", "dlse", "sinks", "options", "large_heads")


def _through_autograd(attend):
    def run(q, k, v, do, dlse, **options):
        tensors = [x.detach().requires_grad_() for x in (q, k, v)]
        leaves = dict(zip(("dq", "dk", "dv"), tensors, strict=True))
        for name in "mask", "sinks":
            if options.get(name) is not None and options[name].is_floating_point():
                leaves[f"d{name}"] = options[name] = options[name].detach().requires_grad_()
        results = attend(*tensors, **options)
        outputs, grads = [results["o"]], [do]
        if dlse is not None:
            outputs, grads = [results["o"], results["lse"]], [do, dlse]
        grads = torch.autograd.grad(outputs, list(leaves.values()), grads)
        return results | dict(zip(leaves, grads, strict=True))

    return run


def _public(name, **fixed):
    def attend(q, k, v, **options):
        return getattr(flashlab, name)(q, k, v, return_lse=True, **fixed, **options)._asdict()

    return _through_autograd(attend)


def _function(name):
    def attend(q, k, v, causal=False):
        return {"o": getattr(flashlab, name).apply(q, k, v, causal)}

    return _through_autograd(attend)


def _two_passes(q, k, v, do, dlse, **options):
    options |= {"block_q": 48, "block_k": 32}
    o, lse = flashlab.flash_attention_forward(q, k, v, **options)
    dq, dk, dv = flashlab.flash_attention_backward(q, k, v, o, lse, do, **options)
    return {"o": o, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


def _small_tiles(*args, **options):
    """The torch backend, with tiles so small that a test takes several in each dimension."""
    from flashlab.attention import tiled

    with pytest.MonkeyPatch.context() as patch:
        for name in "CPU_TILE", "GPU_TILE":
            patch.setattr(tiled, name, tiled.Tile(24, 40, 2 * 24 * 40))
        return TORCH.run(*args, **options)


def _no_maximum(*args, **options):
    """The same, leaving out the running maximum wherever a long sequence on a CPU would."""
    from flashlab.attention import tiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "TAME_LENGTH", 1)
        return _small_tiles(*args, **options)


TORCH = Implementation("torch", _public("flash_attention", backend="torch"))
TRITON = Implementation("triton", _public("flash_attention", backend="triton"), triton=True)
HOPPER = Implementation(
    "hopper",
    _public("flash_attention", backend="hopper"),
    True,
    ("scale", "dlse", "sinks", "large_heads"),
)
LESSON_KERNELS = Implementation(
    "TritonFunction", _function("TritonAttentionFunction"), True, ("large_heads",)
)
ALL = (
    TORCH,
    Implementation("torch_small_tiles", _small_tiles),
    Implementation("torch_no_maximum", _no_maximum),
    TRITON,
    HOPPER,
    Implementation("naive", _public("naive_attention")),
    Implementation("two_passes", _two_passes, takes=("scale", "large_heads")),
    Implementation("FlashFunction", _function("FlashAttentionFunction"), takes=("large_heads",)),
    LESSON_KERNELS,
)


def over(cases=((),), *, needs=(), triton=True, quick=None):
    """Parameters `(implementation, *case)`, for each implementation that takes what is needed.

    Where Triton is interpreted, only the cases in `quick` (by default, all) are not marked slow.
    """
    params = []
    for implementation in ALL:
        if not set(needs) <= set(implementation.takes) or (implementation.triton and not triton):
            continue
        for case in cases:
            values, marks = case if isinstance(case, tuple) else (case,), []
            if implementation is HOPPER:
                marks = ON_HOPPER
            elif implementation.triton:
                marks = [pytest.mark.triton]
                marks += SLOW_IF_INTERPRETED if quick is not None and case not in quick else []
            name = "-".join(str(x).removeprefix("torch.") for x in (implementation.name, *values))
            params.append(pytest.param(implementation, *values, marks=marks, id=name))
    return params


BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.triton)]
EVERY_BACKEND = [*BACKENDS, pytest.param("hopper", marks=ON_HOPPER)]


def randn(*shape, dtype=None, seed=0):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(shape, dtype=dtype or DTYPE, device=DEVICE, generator=generator)


def qkv(n_q, n_k, d=16, d_v=None, *, lead=(1, 1), lead_k=None, dtype=None, seed=0):
    """Random inputs. A GPU compiles for each dtype, `d` and grouping, so reuse the defaults."""
    lead_k, d_v = lead if lead_k is None else lead_k, d if d_v is None else d_v
    shapes = (*lead, n_q, d), (*lead_k, n_k, d), (*lead_k, n_k, d_v)
    return [randn(*shape, dtype=dtype, seed=3 * seed + i + 1) for i, shape in enumerate(shapes)]


def assert_same(found, expected, **tolerance):
    """To torch's tolerance, or the one given. Half precision on both sides gets 8 of its ulps."""
    if torch.float32 != DTYPE:
        pairs = expected if isinstance(expected, tuple | list) else [expected]
        size = max(x.float().nan_to_num(neginf=0).abs().max().item() for x in pairs)
        tolerance = {"atol": 8 * torch.finfo(DTYPE).eps * size, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(found, expected, **tolerance)


def verify(implementation, q, k, v, do=None, dlse=None, *, by_batch=False, **options):
    """Run both passes, hold them to the reference, and return the results.

    `by_batch` checks one sequence at a time, so that several test processes fit on one GPU.
    """
    if do is None:
        do = randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, seed=1000)
    given = [x for x in (q, k, v, do, dlse) if x is not None]
    before = [x.clone() for x in given]
    torch.manual_seed(7)  # for dropout
    results = implementation.run(q, k, v, do, dlse, **options)
    torch.manual_seed(7)
    assert all(map(torch.equal, given, before)), "an input was changed"
    for at in range(len(q)) if by_batch else [...]:
        reference = Reference(*(x[at] for x in given), **options)
        reference.check(**{name: x[at] for name, x in results.items()})
    return {name: x.detach() for name, x in results.items()}


def in_poison(x, before, after):
    """A copy of `x` with NaN around it in every dimension."""
    big = x.new_full([before + n + after for n in x.shape], torch.nan)
    return big[tuple(slice(before, before + n) for n in x.shape)].copy_(x)


def at_odd_offset(x):
    return x.new_full((x.numel() + 2,), torch.nan)[1:-1].view(x.shape).copy_(x)


LAYOUTS = {
    "heads_transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "head_dim_transposed": lambda x: x.mT.contiguous().mT,
    "fused_qkv": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
    "every_other": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "odd_offset": at_odd_offset,
    "poison_unaligned": lambda x: in_poison(x, 1, 2),
    "poison_aligned": lambda x: in_poison(x, 4, 8),
    "expanded_batch": lambda x: x[:1].expand_as(x),
    "expanded_heads": lambda x: x[:, :1].expand_as(x),
    "expanded_length": lambda x: x[:, :, :1].expand_as(x),
}
