"""The fastest peers outside torch's SDPA, as functions of `(batch, heads, length, head_dim)`."""

import types
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# They do not claim to be verified, and one that is not timed would flatter flashlab.
SLACK = 3


class Unsupported(Exception):
    """This contender does not run on this machine."""


def fa4(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None = None, longest: int = 0, **options: Any
) -> Tensor:
    """FlashAttention-4, with its own names for `options`. With `starts`, the batch is packed."""
    try:
        cute = import_module("flash_attn.cute")
    except ModuleNotFoundError:
        raise Unsupported("it is not installed: pip install --pre flash-attn-4") from None
    qkv = [x.transpose(1, 2) for x in (q, k, v)]
    if starts is None:
        return cute.flash_attn_func(*qkv, **options)[0].transpose(1, 2)
    for side in "qk":
        options |= {f"cu_seqlens_{side}": starts, f"max_seqlen_{side}": longest}
    o = cute.flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), **options)[0]
    return o[None].transpose(1, 2)


class Flex:
    """Compiled FlexAttention. Its block mask is made once for each shape, off the clock."""

    def __init__(
        self,
        seen: Callable[..., Tensor] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`seen(batch, i, j)` is a mask, which `causal` narrows."""
        self.seen, self.softcap, self.sinks = seen, softcap, sinks
        self.compiled: dict[Any, Callable[..., Tensor]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
        if not q.is_cuda:
            raise Unsupported("it is raced only on a GPU")
        if (key := (q.shape, causal)) not in self.compiled:
            self.compiled[key] = self._compile(q, causal)
        return self.compiled[key](q, k, v)

    def _compile(self, q: Tensor, causal: bool) -> Callable[..., Tensor]:
        from torch.nn.attention import flex_attention as flex

        seen, cap, sinks, (batch, _, n, _) = self.seen, self.softcap, self.sinks, q.shape

        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            in_band = j <= i if causal else j >= 0
            return in_band if seen is None else in_band & seen(b, i, j)

        options: dict[str, Any] = {"enable_gqa": True}
        if causal or seen:
            rows = batch if seen else None
            options["block_mask"] = flex.create_block_mask(mask_mod, rows, None, n, n, q.device)
        if cap is not None:
            options["score_mod"] = lambda score, *place: cap * (score / cap).tanh()
        if sinks is not None:
            options["return_aux"] = flex.AuxRequest(lse=True)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
            result: Any = flex.flex_attention(q, k, v, **options)
            if sinks is None:
                return result
            return (result[0] * (result[1].lse - sinks[:, None]).sigmoid()[..., None]).to(q.dtype)

        # Code of its own, since torch compiles one function's for only a few shapes.
        own = types.FunctionType(attend.__code__.replace(), globals(), closure=attend.__closure__)
        return torch.compile(own, dynamic=False, fullgraph=True)
