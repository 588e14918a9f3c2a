"""FlashAttention, from the naive formula to Triton kernels. docs/api.md lists what is public."""

from typing import Any

from flashlab import distributed as distributed
from flashlab import flash_attn as flash_attn
from flashlab import hf as hf
from flashlab import nn as nn
from flashlab.algorithms.flash import flash_attention_backward, flash_attention_forward
from flashlab.algorithms.function import FlashAttentionFunction
from flashlab.algorithms.merge import Partial, merge
from flashlab.attention import flops as _flops
from flashlab.attention.flash import explain, flash_attention
from flashlab.attention.fp8 import fp8_attention
from flashlab.attention.naive import naive_attention
from flashlab.attention.tensorized import tensorized_attention
from flashlab.course.check import check, hint, last_case
from flashlab.course.load_answer import load_answer
from flashlab.course.setup import setup
from flashlab.errors import CheckFailed
from flashlab.measure.trace import trace
from flashlab.sdpa import scaled_dot_product_attention

__version__ = "0.1.0"

__all__ = [
    "CheckFailed",
    "FlashAttentionFunction",
    "Partial",
    "check",
    "explain",
    "flash_attention",
    "flash_attention_backward",
    "flash_attention_forward",
    "fp8_attention",
    "hint",
    "last_case",
    "load_answer",
    "merge",
    "naive_attention",
    "scaled_dot_product_attention",
    "setup",
    "tensorized_attention",
    "trace",
]

_flops.register()


def __getattr__(name: str) -> Any:
    # Loaded on first use, and left out of `__all__`, so that the package works without Triton.
    if name == "TritonAttentionFunction":
        from flashlab.kernels.basic.function import TritonAttentionFunction

        return TritonAttentionFunction
    raise AttributeError(f"module 'flashlab' has no attribute {name!r}")
