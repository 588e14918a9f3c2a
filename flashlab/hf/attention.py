"""transformers' attention interface, over a function with `flash_attention`'s arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing

from flashlab.hf import packed
from flashlab.hf.masks import LazyMask, Visible
from flashlab.hf.own import OwnAttention
from flashlab.hf.packing import keep_apart, within

# A model hands on every keyword that it was called with. These would change the result.
REFUSED = {
    "head_mask": "head_mask",
    "block_indices": "sparse attention over chosen blocks (block_indices)",
}
_EAGER = 'Use model.set_attn_implementation("eager") for this.'


def forward(
    run: Callable[..., Any],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`(batch, heads, length, head_dim)` in, and `(batch, length, heads, head_dim)` out."""
    _refuse(module, others)
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], *query.shape[1:])
    n_q, n_k = query.shape[-2], key.shape[-2]
    visible, dense = _visible(module, attention_mask, n_q, n_k, is_causal, others)
    first, stop, causal, window, mask = visible[:5]
    if indices is not None:
        mask = within(mask, _chosen(module, indices, attention_mask, query, n_k))
    if position_bias is not None:
        bias = position_bias if position_bias.shape[-1] == 1 else position_bias[..., first:stop]
        mask, dense = _with_bias(mask, bias), True
    if mask is not visible.mask:
        visible = visible.but(mask=mask)
    mask, packing = keep_apart(module, query, visible, dense, others)

    if n_q == 1 and causal and window is not None and packing is None and not dense:
        seen = window[0] + 1  # the last row of a longer mask, whose window is then a range of keys
        first, window = max(first, stop - seen), None
        mask = None if mask is None else mask[..., -seen:]
    if stop - first < n_k:
        key, value = key[..., first:stop, :], value[..., first:stop, :]

    keywords = {
        "causal": causal,
        "window": window,
        "scale": None if scaling is None else float(scaling),
        "mask": mask,
        "softcap": softcap,
        "sinks": sinks if s_aux is None else s_aux.flatten(),  # for each query, or each head
        "dropout_p": dropout if module.training else 0.0,
    }
    if packing is None:
        o = run(query, key, value, **keywords)
    elif isinstance(run, OwnAttention):
        o = packed.one_at_a_time(run, query, key, value, packing, **keywords)
    else:
        keywords |= getattr(run, "keywords", {})  # the backend
        o = packed.in_one_launch(query, key, value, packing, **keywords)
    return o.transpose(1, 2).contiguous(), None


def _visible(
    module: torch.nn.Module,
    mask: Tensor | None,
    n_q: int,
    n_k: int,
    is_causal: bool | None,
    others: dict[str, Any],
) -> tuple[Visible, bool]:
    """The pattern, and whether its mask is more than padding."""
    if mask is None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        # A caller that gives lengths in place of a mask gives the window as it would to flash-attn.
        size = None if others.get("cu_seq_lens_q") is None else others.get("sliding_window")
        window = (size - 1, size - 1) if isinstance(size, int) else size
        return Visible(0, n_k, causal, window, one_pass=n_q == n_k), False
    if not isinstance(mask, LazyMask):
        return Visible(0, n_k, mask=mask, one_pass=n_q == n_k), True
    visible, fits = mask.visible, mask.lengths == (n_q, n_k)
    if fits and mask.built is None:
        return visible, mask.dense
    if fits and visible.one_pass and visible.stop == n_k:
        return visible.but(causal=False, window=None, mask=mask.build()), True
    return Visible(0, n_k, mask=mask.build()), True


def _chosen(
    module: torch.nn.Module, indices: Tensor, mask: Tensor | None, q: Tensor, n_k: int
) -> Tensor:
    """The keys that sparse attention chose for each query, as a boolean mask.

    Such a model has put them into a mask of its own making, along with causality and padding.
    One that has not is counting on a sparse kernel, whose conventions are not known here.
    """
    if type(mask) is not Tensor or indices.ndim != 3 or indices.shape[1] != q.shape[2]:
        raise NotImplementedError(
            f"{type(module).__name__} asks for sparse attention over chosen keys (indices) with no "
            f"mask of them, which flashlab lacks. {_EAGER}"
        )
    at = torch.where((indices >= 0) & (indices < n_k), indices, n_k).long()
    chosen = at.new_zeros((*at.shape[:2], n_k + 1), dtype=torch.bool).scatter(-1, at, True)
    return chosen[:, None, :, :n_k]


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _refuse(module: torch.nn.Module, others: dict[str, Any]) -> None:
    who = type(module).__name__
    for keyword, what in REFUSED.items():
        if others.get(keyword) is not None:
            raise NotImplementedError(f"{who} asks for {what}, which flashlab lacks. {_EAGER}")

    if others.get("output_attentions") or _weights_are_collected():
        raise NotImplementedError(
            f"output_attentions asks for the weights, which tiled attention never holds. {_EAGER}"
        )


def _weights_are_collected() -> bool:
    """Some models, GPT-2 among them, do not hand `output_attentions` on, and use hooks instead."""
    collector = getattr(output_capturing, "_active_collector", None)
    if collector is None or (torch.compiler.is_compiling() and not collector.compiling):
        return False  # a layer compiled by itself cannot read a context variable
    return "attentions" in (collector.get() or ())
