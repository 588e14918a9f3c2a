"""The implementations that the benchmark compares, and its grid of shapes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashlab.attention.flash import flash_attention
from flashlab.bench import peers
from flashlab.bench.peers import Unsupported
from flashlab.kernels import runtime
from flashlab.measure.results import (
    CUDNN,
    FA2,
    FA4,
    FLASHLAB,
    FLEX,
    FUSED,
    LESSON,
    NAIVE,
    PORTABLE,
    Shape,
)
from flashlab.pattern import Pattern
from flashlab.torch_private import reusable_backward

# Every shape holds 16,384 tokens of a model that is 2,048 wide.
GPU_GRID = tuple(
    Shape(16384 // length, 2048 // head_dim, length, head_dim, causal)
    for head_dim in (64, 128)
    for causal in (False, True)
    for length in (1024, 4096, 16384)
)
CPU_GRID = (
    *(Shape(1, 4, length, 64, False) for length in (256, 1024, 4096)),
    *(Shape(1, 4, length, 64, True) for length in (256, 1024)),
)


@dataclass(frozen=True)
class Contender:
    name: str
    attend: Callable[..., Tensor]  # (q, k, v, causal) -> o
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered off the clock
    slack: float = 1  # times the error that a verified kernel may have


def on_gpu() -> list[Contender]:
    portable = Contender(PORTABLE, _flashlab("triton"), _compiled_triton)
    return [
        Contender(FLASHLAB, _flashlab("auto"), _compiled_triton),
        *([portable] if runtime.target().capability == 90 else []),
        Contender(LESSON, _lesson_kernels, _compiled_triton),
        Contender(NAIVE, _naive, slack=3),  # in half precision it rounds its scores too
        Contender(FA2, sdpa, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
        Contender(CUDNN, sdpa, lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)),
        Contender(FLEX, peers.Flex(), reusable_backward, peers.SLACK),
        Contender(FA4, peers.fa4, slack=peers.SLACK),
    ]


def on_cpu() -> list[Contender]:
    return [
        Contender(FLASHLAB, _flashlab("torch")),
        Contender(NAIVE, _naive),
        Contender(FUSED, sdpa, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
    ]


def _flashlab(backend: str) -> Callable[[Tensor, Tensor, Tensor, bool], Tensor]:
    return lambda q, k, v, causal: flash_attention(q, k, v, causal=causal, backend=backend)


def triton_obstacle() -> str | None:
    if runtime.mode() is not runtime.Mode.GPU:
        return f"Triton is {runtime.mode().value}"
    if runtime.target().capability < min(runtime.SHARED_MEMORY):
        return "this GPU is too old for Triton"
    return None


def _compiled_triton() -> AbstractContextManager[Any]:
    if obstacle := triton_obstacle():
        raise Unsupported(obstacle)
    runtime.require()
    return nullcontext()


def _lesson_kernels(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    from flashlab.kernels.basic.function import TritonAttentionFunction

    return TritonAttentionFunction.apply(q, k, v, causal)


def _naive(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The formula in the inputs' dtype, with no pass over the scores that it can do without."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if causal:
        visible = Pattern(q.shape[-2], k.shape[-2], causal).visible(device=q.device)
        scores = torch.where(visible, scores, -torch.inf)
    return scores.softmax(-1) @ v


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, **options: Any) -> Tensor:
    try:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, **options
        )
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise Unsupported("torch has no such kernel for this GPU and shape") from None
        raise
