"""What the Hopper kernels can serve, when they pay, and what happens where they do not compile."""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from flashlab.kernels import replay, runtime
from flashlab.options import LISTED_FROM, Gradients, Options, Saved, unsupported

MAX_HEAD_DIM = 256
# Fields of `Options`. The portable kernels stand in for these at times, and must support them too.
SUPPORTED = frozenset({
    "mask", "sinks", "slopes", "starts_q", "starts_k", "scale", "left", "right", "softcap",
    "heads_inside", "backend", "deterministic",
})  # fmt: skip

_failure: str | None = None  # why this process's Triton could not build them, once it has tried


def obstacle(q: Tensor, v: Tensor, options: Options) -> str | None:
    """Why the Hopper kernels cannot take this call, if they cannot."""
    if not q.is_cuda:
        return f"q is on {q.device}, and Gluon kernels have no interpreter"
    if runtime.mode() is not runtime.Mode.GPU:
        return f"Triton is {runtime.mode().value}"
    if not _is_hopper(q.get_device()):
        return "it needs an H100 or an H200 (compute capability 9.0)"
    return unfit(q, v, options) or _failure


def unfit(q: Tensor, v: Tensor, options: Options) -> str | None:
    """The part of `obstacle` that is the call's, and not the machine's."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"q, k and v are {q.dtype}, and it takes float16 and bfloat16"
    if (head_dim := max(q.shape[-1], v.shape[-1])) > MAX_HEAD_DIM:
        return f"the head dimension is {head_dim}, and it takes at most {MAX_HEAD_DIM}"
    if options.additive:
        return "it takes no floating-point mask"
    if options.mask is not None and options.starts_q is not None:
        return "it takes no mask on packed sequences"
    return unsupported(options, SUPPORTED)


def drawback(q: Tensor, k: Tensor, options: Options) -> str | None:
    """Why the portable kernels are faster on this call, where they were measured to be."""
    n_q, n_k = _lengths(q, k, options)
    if n_k <= 128:
        return "over one tile of keys, which leaves a loader nothing to run ahead of"
    if n_q <= 16:
        return "with so few queries"
    if options.mask is not None and n_q * n_k < LISTED_FROM:
        return "with a mask too small to be worth reading ahead"
    return None


def _lengths(q: Tensor, k: Tensor, options: Options) -> tuple[float, float]:
    """Of packed sequences, the means."""
    count = 1 if options.starts_q is None else max(options.starts_q.shape[0] - 1, 1)
    return q.shape[-2] / count, k.shape[-2] / count


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    return run("forward", ("hopper.passes", "portable.forward"), options.backend, q, k, v, options)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Saved,
    do: Tensor,
    dlse: Tensor | None,
    options: Options,
    with_dmask: bool,
) -> Gradients:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    arguments = q, k, v, saved, do, dlse, options, with_dmask
    # Clearing and rounding the sums for dQ costs more than few keys or small heads win back.
    slower = _lengths(q, k, options)[1] <= 512 or max(q.shape[3], v.shape[3]) <= 32
    # At head dimension 64 a step has twice the scores. With more to do for each, its loop does not
    # fit in the instruction cache.
    slower |= options.softcap is not None and max(q.shape[3], v.shape[3]) <= 64
    # Tiles can take turns at the sums only where the host knows which tiles meet.
    unordered = options.mask is not None or options.starts_q is not None
    if (options.deterministic and unordered) or (slower and options.backend == "auto"):
        return _launcher("portable.backward", "backward")(*arguments)
    return run("backward", ("hopper.passes", "portable.backward"), options.backend, *arguments)


def run(launcher: str, modules: tuple[str, str], backend: str, *arguments: Any) -> Any:
    """The first of these modules' `launcher`, and the second's if Gluon cannot build it."""
    global _failure
    try:
        return _launcher(modules[0], launcher)(*arguments)
    except Exception as error:  # a Gluon that has changed can fail in any way at all
        if _is_the_gpus(error):
            raise
        replay.forget()  # it must repeat neither half of this pass nor a choice of these kernels
        # If the fault is the call's and not Gluon's, this raises too, and nothing is concluded.
        results = _launcher(modules[1], launcher)(*arguments)
        if backend == "hopper":
            message = f'backend "hopper" cannot serve this call: {_describe(error)}. "triton" can.'
            raise ValueError(message) from error
        first, _failure = _failure is None, _describe(error)
    if first:
        warnings.warn(f"flashlab will use its portable kernels: {_failure}", stacklevel=2)
    return results


def _is_the_gpus(error: Exception) -> bool:
    """Whether the GPU ran out of memory or faulted, which says nothing about Gluon."""
    return isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error).partition("\n")[0]


def _describe(error: BaseException) -> str:
    while error.__cause__:  # Triton wraps an error once for each function that it is inside
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    version = import_module("triton").__version__
    return f"the Hopper kernels do not compile with Triton {version} ({last_line:.200})"


@functools.cache
def _launcher(module: str, name: str) -> Callable[..., Any]:
    runtime.require()
    return getattr(import_module(f"flashlab.kernels.{module}"), name)


@functools.cache
def _is_hopper(device: int) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
