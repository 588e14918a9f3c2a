"""`fp8_attention` and `tensorized_attention`: forward passes to be measured, with no gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from flashlab import inputs
from flashlab.algorithms import fp8
from flashlab.algorithms.merge import Partial
from flashlab.algorithms.tensorized import tensorized_forward
from flashlab.attention import backends, hopper
from flashlab.attention.arguments import check_backend, prepare
from flashlab.errors import TritonMissing
from flashlab.kernels import replay, runtime
from flashlab.options import Options, unsupported
from flashlab.softmax_ideas import Ideas

BACKENDS = ("auto", "torch", "triton")
MAX_HEAD_DIM = 128  # in the kernels
SUPPORTED = frozenset({"scale", "right"})  # the fields of `Options`, for both, on either backend
_FP8_MODULES = "fp8.hopper", "fp8.forward"

# On (batch, heads, length, head_dim) tensors, none of them empty.
Forward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    rotate: bool = True,
    block_scales: bool = True,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention with q, k, v and the weights rounded to FP8 (e4m3). Not exact, and forward only.

    Shapes, `causal`, `scale`, `return_lse` and the results are as for `flash_attention`.

    Args:
        rotate: multiply q and k by a Hadamard matrix first, which spreads their outliers.
        block_scales: give each query a scale, and each 128 keys or values one that looks at no
            later token. If False, each head has one, which depends on all of its tokens.
        backend: "torch" (the same rounding in PyTorch, on any device), "triton" (FP8 tensor cores;
            interpreted where there is no GPU), "hopper" (an H100 or H200), or "auto": the fastest
            kernel that a GPU can run.
    """
    q, k, v, options = prepare(q, k, v, causal=causal, scale=scale, return_lse=return_lse)
    inputs.check_flag("rotate", rotate)
    inputs.check_flag("block_scales", block_scales)

    def in_pytorch(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = inputs.repeat_key_heads(q, k.float(), v.float())
        o, lse = fp8.fp8_forward(q.float(), k, v, options.scale, causal, block_scales, rotate)
        return o.to(q.dtype), lse.to(inputs.statistics_dtype(q.dtype))

    chosen = _choose(backend, q, v, options, in_fp8=True)
    how = _Fp8(causal, options.scale, rotate, block_scales, chosen == "hopper", backend)
    result = _run("fp8_attention", in_pytorch if chosen == "torch" else how.attend, q, k, v)
    return result if return_lse else result.o


class _Fp8(NamedTuple):
    """All that the FP8 kernels' launches depend on, besides how their tensors are laid out."""

    causal: bool
    scale: float
    rotate: bool
    block_scales: bool
    on_hopper: bool
    backend: str  # as it was asked for

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Partial:
        from flashlab.kernels.fp8.forward import forward
        from flashlab.kernels.fp8.quantize import quantize_all

        signs, same = matrices(q.shape[3], v.shape[3], self.rotate, q.dtype, q.device)

        def launch_all() -> Partial:
            scale = self.scale / signs.shape[3] if self.rotate else self.scale
            given = quantize_all(q, k, v, signs, same, self.block_scales, scale), q, v, self.causal
            if not self.on_hopper:
                return Partial(*forward(*given))
            return Partial(*hopper.run("forward", _FP8_MODULES, self.backend, *given))

        return replay.repeat(self, (q, k, v, signs, same), launch_all)


@functools.cache
def matrices(
    d: int, d_v: int, rotate: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For `quantize_all`. The rotation is given as +1 and -1, which every dtype holds exactly."""
    signs = fp8.rotation(d).sign() if rotate else torch.eye(d)
    return signs.to(device, dtype)[None, None], torch.eye(d_v).to(device, dtype)[None, None]


def tensorized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    matmul_sum: bool = True,
    matmul_rescale: bool = True,
    lazy_rescale: bool = False,
    polynomial_exp: bool = False,
    guard: bool = True,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention with lesson 16's ideas switched on or off, to be measured. Forward only.

    Shapes, `causal`, `scale`, `return_lse` and the results are as for `flash_attention`.

    Args:
        matmul_sum: take row sums as a product with ones (FlashAttention-T).
        matmul_rescale: let 16 rows share a maximum, and rescale them by a product
            (FlashAttention-T).
        lazy_rescale: rescale only once a maximum has grown by more than 8 in base 2
            (FlashAttention-4).
        polynomial_exp: take a quarter of the exponentials from a polynomial (FlashAttention-4).
        guard: rows keep their own maxima where those lie more than 7 apart in base 2. Without it,
            `matmul_rescale` gives wrong results on such rows, and says nothing.
        backend: "torch" (any device), "triton" (interpreted where there is no GPU), or "auto":
            the kernel on a GPU that can run it.
    """
    q, k, v, options = prepare(q, k, v, causal=causal, scale=scale, return_lse=return_lse)
    ideas = Ideas(matmul_sum, matmul_rescale, lazy_rescale, polynomial_exp, guard)
    for name, value in ideas._asdict().items():
        inputs.check_flag(name, value)

    def in_pytorch(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = inputs.repeat_key_heads(q, k, v)
        return tensorized_forward(q, k, v, options.scale, causal, ideas)

    def in_triton(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flashlab.kernels.tensorized.forward import forward

        return forward(q, k, v, options, ideas)

    kernel = _choose(backend, q, v, options, in_fp8=False) == "triton"
    result = _run("tensorized_attention", in_triton if kernel else in_pytorch, q, k, v)
    return result if return_lse else result.o


def _choose(backend: str, q: Tensor, v: Tensor, options: Options, in_fp8: bool) -> str:
    """The backend that serves this call. One that is named and cannot, raises."""
    if torch.compiler.is_dynamo_compiling():  # which would trace the runtime's cached questions
        return torch.compiler.disable(_choose)(backend, q, v, options, in_fp8)
    check_backend(backend, (*BACKENDS, "hopper") if in_fp8 else BACKENDS)
    if why := unsupported(options, SUPPORTED):
        raise backends.refusal(backend, why)
    if backend == "auto":
        if not q.is_cuda or runtime.mode() is not runtime.Mode.GPU:
            return "torch"
        if _obstacle(q, v, options, in_fp8):
            return "torch"
        return "hopper" if in_fp8 and not hopper.obstacle(q, v, options) else "triton"
    if backend != "torch":
        if runtime.mode() is runtime.Mode.MISSING:
            raise TritonMissing(runtime.MISSING)
        if why := _obstacle(q, v, options, in_fp8):
            raise backends.refusal(backend, why, "torch")
        if backend == "hopper" and (why := hopper.obstacle(q, v, options)):
            raise backends.refusal(backend, why, "auto")
    return backend


def _obstacle(q: Tensor, v: Tensor, options: Options, in_fp8: bool) -> str | None:
    if q.element_size() != 2:
        return f"q, k and v are {q.dtype}, and it takes float16 and bfloat16"
    if (head_dim := max(q.shape[-1], v.shape[-1])) > MAX_HEAD_DIM:
        return f"the head dimension is {head_dim}, and it takes at most {MAX_HEAD_DIM}"
    if q.is_cuda:
        needs, has = (8, 9) if in_fp8 else (8, 0), torch.cuda.get_device_capability(q.device)
        if has < needs:
            return "it needs compute capability {}.{}, and this GPU has {}.{}".format(*needs, *has)
    return backends.triton_obstacle(q, v, options)


def _run(name: str, forward: Forward, q: Tensor, k: Tensor, v: Tensor) -> Partial:
    """`forward`'s results for checked tensors. Differentiating them is an error, by `name`."""
    if torch.compiler.is_dynamo_compiling():  # a compiled model breaks its graph here
        return torch.compiler.disable(_run)(name, forward, q, k, v)
    return Partial(*_NoGradient.apply(name, forward, q, k, v))


class _NoGradient(torch.autograd.Function):
    """Detaching the results instead would let a model train with its attention frozen."""

    @staticmethod
    def forward(name: str, forward: Forward, q: Tensor, k: Tensor, v: Tensor) -> Any:
        shape = *q.shape[:-1], v.shape[-1]
        if not q.numel() or not k.numel():
            wide = inputs.statistics_dtype(q.dtype)
            return q.new_zeros(shape), q.new_full(shape[:-1], -torch.inf, dtype=wide)
        if not shape[-1]:  # there is still an lse to find
            v = v.new_zeros(*v.shape[:-1], 1)
        with torch.autocast(q.device.type, enabled=False):
            o, lse = forward(*(x[None, None].flatten(0, -4) for x in (q, k, v)))
        # Detached, or autograd would take them for views and forbid changing them in place.
        return o[..., : shape[-1]].view(shape).detach(), lse.view(shape[:-1]).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.name = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"{ctx.name} has no gradient: it is a forward pass only. "
            "Train with flashlab.flash_attention."
        )

    jvp = backward

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], name: str, forward: Forward, *qkv: Tensor) -> Any:
        q, k, v = (
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(qkv, dims[2:], strict=True)
        )
        return _NoGradient.apply(name, forward, q, k, v), (0, 0)
