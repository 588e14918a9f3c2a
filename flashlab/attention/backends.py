"""The backends, and the choice among them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flashlab.attention import hopper, ragged
from flashlab.errors import TritonMissing
from flashlab.kernels import runtime
from flashlab.options import Gradients, Options, Saved, unsupported

TRITON_MAX_HEAD_DIM = 256
# The fields of `Options` that a backend has taken up.
TRITON_SUPPORTED = frozenset({
    "mask", "sinks", "slopes", "seeds", "starts_q", "starts_k", "scale", "left", "right",
    "softcap", "dropout_p", "heads_inside", "backend", "deterministic",
})  # fmt: skip
TORCH_SUPPORTED = frozenset({
    "mask", "sinks", "slopes", "seeds", "starts_q", "starts_k", "scale", "left", "right",
    "softcap", "dropout_p", "heads_inside", "backend", "deterministic",
})  # fmt: skip


class Backend(NamedTuple):
    """Three functions with the signatures of those in `ragged`."""

    name: str
    forward: Callable[..., Saved]
    backward: Callable[..., Gradients]
    decode: Callable[..., tuple[Tensor, Tensor]]


TORCH = Backend("torch", ragged.forward, ragged.backward, ragged.decode)


def choose(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Backend, str]:
    """The backend that serves this call, and why. One that is named and cannot, raises."""
    if options.backend == "auto":
        name, reason = _fastest(q, k, v, options)
    else:
        name, reason = options.backend, "it was asked for by name"
        _require(name, q, v, options)
    if name != "torch":
        if q.numel() and v.numel():
            return _hopper() if name == "hopper" else _triton(), reason
        reason = "an empty tensor leaves no kernel to launch"
    if obstacle := unsupported(options, TORCH_SUPPORTED):
        raise refusal("torch", obstacle)
    return TORCH, reason


def refusal(backend: str, obstacle: str, instead: str | None = None) -> ValueError:
    advice = f' "{instead}" can.' if instead else ""
    return ValueError(f'backend "{backend}" cannot serve this call: {obstacle}.{advice}')


def _fastest(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[str, str]:
    if not q.is_cuda:
        return "torch", f"q is on {q.device}, and Triton's kernels are fast only on a GPU"
    if runtime.mode() is not runtime.Mode.GPU:
        return "torch", f"Triton is {runtime.mode().value}"
    if obstacle := triton_obstacle(q, v, options):
        return "torch", f'"triton" cannot serve this call: {obstacle}'
    if q.dtype == torch.float32 and max(q.shape[-1], v.shape[-1]) > 128:
        return "torch", "float32 head dimensions over 128 overflow the Triton kernels' registers"
    if obstacle := hopper.obstacle(q, v, options):
        return "triton", f'q is on a GPU, and "hopper" cannot serve this call: {obstacle}'
    if drawback := hopper.drawback(q, k, options):
        return "triton", f'it is faster than "hopper" {drawback}'
    return "hopper", "q is on a Hopper GPU, where it is the fastest that can serve"


def _require(name: str, q: Tensor, v: Tensor, options: Options) -> None:
    if name == "torch":
        return
    if runtime.mode() is runtime.Mode.MISSING:
        raise TritonMissing(runtime.MISSING)
    if name == "triton" and (obstacle := triton_obstacle(q, v, options)):
        raise refusal(name, obstacle, None if unsupported(options, TORCH_SUPPORTED) else "torch")
    if name == "hopper" and (obstacle := hopper.obstacle(q, v, options)):
        raise refusal(name, obstacle, None if unsupported(options, TORCH_SUPPORTED) else "auto")


def triton_obstacle(q: Tensor, v: Tensor, options: Options) -> str | None:
    """Why the Triton kernels cannot take this call, if they cannot."""
    if q.dtype == torch.float64:
        return "q, k and v are float64, and it takes float16, bfloat16 and float32"
    if (head_dim := max(q.shape[-1], v.shape[-1])) > TRITON_MAX_HEAD_DIM:
        return f"the head dimension is {head_dim}, and it takes at most {TRITON_MAX_HEAD_DIM}"
    if obstacle := unsupported(options, TRITON_SUPPORTED):
        return obstacle
    if q.is_cuda:
        return _gpu_obstacle(q.get_device(), q.dtype)
    if not runtime.runs_on(q.device):
        return f"q is on {q.device}, and this process's kernels are {runtime.mode().value}"
    return None


@functools.cache
def _gpu_obstacle(device: int, dtype: torch.dtype) -> str | None:
    if torch.version.hip:
        return "its tile sizes are for NVIDIA GPUs"
    has = torch.cuda.get_device_capability(device)
    needs = (8, 0) if dtype == torch.bfloat16 else (7, 5)
    if has < needs:
        return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(
            dtype, *needs, *has
        )
    return None


@functools.cache
def _triton() -> Backend:
    runtime.require()
    from flashlab.kernels.portable.backward import backward
    from flashlab.kernels.portable.decode import decode
    from flashlab.kernels.portable.forward import forward

    return Backend("triton", forward, backward, decode)


@functools.cache
def _hopper() -> Backend:
    return Backend("hopper", hopper.forward, hopper.backward, _triton().decode)
