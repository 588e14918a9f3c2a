"""The attention that today's models use: causal, with 16,384 tokens in a batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashlab.attention.flash import flash_attention
from flashlab.bench import peers
from flashlab.bench.contenders import sdpa
from flashlab.bench.rounds import Comparison, Entry, against
from flashlab.flash_attn import flash_attn_varlen_func
from flashlab.measure.results import CUDNN, DIRECTIONS, FA4, FLASHLAB, FLEX
from flashlab.torch_private import reusable_backward

TOKENS = 16384
DOCUMENTS = 3900, 310, 2750, 1210, 96, 2048, 1675, 640, 825, 2930
PADDING = 0, 300, 700, 1500  # tokens, at the left of each sequence


class Case(NamedTuple):
    length: int = 4096
    heads: int = 16
    key_heads: int = 16
    d: int = 128
    d_v: int = 128
    window: int | None = None  # keys, the query's own among them
    sinks: bool = False
    softcap: float | None = None
    layout: str = "dense"  # or "packed", "documents" or "padded"
    dtype: torch.dtype | None = None
    deterministic: bool = False


CASES = {
    "32 heads on 8": Case(heads=32, key_heads=8),
    "window of 1,024": Case(TOKENS, window=1024),
    "64 heads on 8, window of 128, sinks": Case(TOKENS, 64, 8, 64, 64, window=128, sinks=True),
    "ten packed documents": Case(TOKENS, layout="packed"),
    "the same as a boolean mask": Case(TOKENS, layout="documents"),
    "left padding": Case(layout="padded"),
    "softcap": Case(softcap=50.0),
    "head dimensions 192 and 128": Case(d=192),
    "head dimension 256": Case(heads=8, key_heads=8, d=256, d_v=256),
    "float16": Case(dtype=torch.float16),
    "deterministic": Case(deterministic=True),
}


def suite(device: torch.device, dtype: torch.dtype, shrink: int = 1) -> Iterator[Comparison]:
    """Each case, forward and backward. `shrink` divides the lengths."""
    for name, case in CASES.items():
        each = entries(case, device, dtype, shrink)
        for direction in DIRECTIONS:
            yield Comparison(f"{name}, {direction}", direction, each)


def entries(case: Case, device: torch.device, dtype: torch.dtype, shrink: int = 1) -> list[Entry]:
    """flashlab, and each peer that has this attention."""
    n, batch, generator = case.length // shrink, TOKENS // case.length, torch.Generator(device)
    generator.manual_seed(0)
    draw = partial(torch.randn, dtype=case.dtype or dtype, device=device, generator=generator)
    sizes = (case.heads, case.d), (case.key_heads, case.d), (case.key_heads, case.d_v)
    q, k, v = (draw(batch, n, heads, d).transpose(1, 2) for heads, d in sizes)  # as models do
    window = (max(case.window // shrink, 1) - 1, 0) if case.window else None
    sinks = draw(case.heads) if case.sinks else None
    ends = [end // shrink for end in accumulate(DOCUMENTS)]
    first, seen = _first_keys(case, batch, n, ends, shrink, device)

    # The last key head of the last sequence is checked, with the query heads that share it.
    group, tokens = case.heads // case.key_heads, slice(None)
    options: dict[str, Any] = {"causal": True, "window": window, "softcap": case.softcap}
    checked: dict[str, Any] = options | {"sinks": None if sinks is None else sinks[-group:]}
    options |= {"sinks": sinks, "deterministic": case.deterministic}
    ours: Callable[..., Tensor] = partial(flash_attention, **options)
    packing: dict[str, Any] = {}
    if case.layout == "packed":
        starts = torch.tensor([0, *ends], dtype=torch.int32, device=device)
        packing = {"starts": starts, "longest": int(starts.diff().max())}
        ours, tokens = partial(_packed, **packing), slice(ends[-2], None)
    elif case.layout != "dense":
        mask = torch.arange(n, device=device) >= first[:, None, :, None]
        mask = mask[:, :, :1].clone() if case.layout == "padded" else mask
        ours, checked["mask"] = partial(ours, mask=mask), mask[-1]
        seen = _reading(mask.expand(batch, 1, n, n))
    of_q, of_k = (-1, slice(-group, None), tokens), (-1, slice(-1, None), tokens)
    scores = (torch.arange(1, n + 1, device=device) - first).clamp(min=0).sum().item()
    flops = 2.0 * case.heads * (case.d + case.d_v) * scores

    def entry(name: str, attend: Callable[..., Tensor], **more: Any) -> Entry:
        faults = against((q, k, v), of_q, of_k, 1 if name == FLASHLAB else peers.SLACK, **checked)
        return Entry(name, attend, (q, k, v), faults, flops, **more)

    flex = peers.Flex(seen, case.softcap, sinks)
    found = [entry(FLASHLAB, ours), entry(FLEX, flex, context=reusable_backward)]
    if case.layout in ("dense", "packed"):
        own: dict[str, Any] = {
            "window_size": window or (None, None),
            "softcap": case.softcap or 0.0,
        }
        own |= {"causal": True, "learnable_sink": sinks, "deterministic": case.deterministic}
        found.append(entry(FA4, partial(peers.fa4, **packing, **own)))
    if case.layout == "dense" and not (case.window or case.softcap or case.deterministic):
        cudnn = partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)
        found.append(entry(CUDNN, partial(sdpa, causal=True, enable_gqa=group > 1), context=cudnn))
    return found


def _first_keys(
    case: Case, batch: int, n: int, ends: list[int], shrink: int, device: torch.device
) -> tuple[Tensor, Callable[..., Tensor] | None]:
    """The first key that each query sees, `(batch, n)`, and the same as FlexAttention's mask."""
    at = torch.arange(n, device=device)
    if case.window:
        size = max(case.window // shrink, 1)
        return (at - size + 1).clamp(min=0).expand(batch, n), lambda b, i, j: i - j < size
    if case.layout == "dense":
        return at.new_zeros(batch, n), None
    if case.layout == "padded":
        return (at.new_tensor(PADDING) // shrink)[:, None].expand(batch, n), None
    first = at.new_tensor([0, *ends])[torch.bucketize(at, at.new_tensor(ends), right=True)]
    return first[None], lambda b, i, j: j >= first[i]


def _reading(mask: Tensor) -> Callable[..., Tensor]:
    return lambda b, i, j: mask[b, 0, i, j]


def _packed(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Tensor:
    q, k, v = (x.transpose(1, 2).squeeze(0) for x in (q, k, v))
    o = flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, causal=True)
    return o[None].transpose(1, 2)
