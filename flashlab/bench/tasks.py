"""What the benchmark compares beyond the dense grid: windows, packing, options and decoding."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashlab.attention.flash import flash_attention
from flashlab.bench import off_grid
from flashlab.bench.contenders import sdpa
from flashlab.bench.ladder import ladder
from flashlab.bench.llama import llama
from flashlab.bench.peers import Flex
from flashlab.bench.rounds import Comparison, Entry, Tensors, against
from flashlab.bench.suite import suite
from flashlab.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flashlab.measure.results import CUDNN, FA2, FLASHLAB, FLEX, SDPA
from flashlab.torch_private import reusable_backward

DECODING = (1, 8192), (1, 131072), (16, 8192)  # batch, keys
PAGE = 16


@dataclass(frozen=True)
class Tasks:
    """Each public method but `all` is a task. `shrink` divides the lengths, for a quick trial."""

    device: torch.device
    dtype: torch.dtype
    heads: int = 16
    head_dim: int = 128
    shrink: int = 1

    def all(self) -> dict[str, Callable[[], Iterator[Comparison]]]:
        tasks = self.window, self.packed, self.options, self.decode, self.splits, self.host
        found: dict[str, Callable[[], Iterator[Comparison]]] = {t.__name__: t for t in tasks}
        for task in suite, llama, off_grid.dense, off_grid.threaded, ladder:
            found[task.__name__] = partial(task, self.device, self.dtype, self.shrink)
        return found

    def window(self) -> Iterator[Comparison]:
        """Each query sees its latest 1,024 keys, of 16,384."""
        n, size = 16384 // self.shrink, 1024 // self.shrink
        qkv = self._qkv(1, self.heads, n)
        options: dict[str, Any] = {"window": (size - 1, 0)}
        flops = self._flops(n * size - size * (size - 1) // 2)
        faults, flex = against(qkv, (-1, -1), **options), Flex(lambda b, i, j: i - j < size)
        yield from _both_passes(
            Entry(FLASHLAB, partial(flash_attention, **options), qkv, faults, flops),
            Entry(FLEX, flex, qkv, faults, flops, None, reusable_backward),
            _plain("flashlab, no window", qkv, self._flops(n * n / 2)),
        )

    def packed(self) -> Iterator[Comparison]:
        """16 causal sequences of 128 to 3,968 tokens, whose mean is 2,048."""
        mean, draw = 2048 // self.shrink, random.Random(0)
        spread = [draw.randint(0, mean * 15 // 16) for _ in range(8)]
        lengths = [mean + sign * x for x in spread for sign in (-1, 1)]
        draw.shuffle(lengths)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
        qkv, longest = self._qkv(sum(lengths), self.heads), max(lengths)
        dense, padded = (self._qkv(len(lengths), self.heads, n) for n in (mean, longest))
        flops = self._flops(sum(n * n / 2 for n in lengths))

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, causal=True)

        faults = against(qkv, (slice(-lengths[-1], None), -1), causal=True)
        yield from _both_passes(
            Entry(FLASHLAB, attend, qkv, faults, flops),
            _plain("dense, mean length", dense, self._flops(len(lengths) * mean * mean / 2)),
            _plain("padded to the longest", padded, flops),
        )

    def options(self) -> Iterator[Comparison]:
        """Each option alone, on 4 causal sequences of 4,096 tokens."""
        batch, n = 4, 4096 // self.shrink
        qkv, keys = self._qkv(batch, self.heads, n), torch.arange(n, device=self.device)
        slopes = 2 ** (-8 * torch.arange(1, self.heads + 1, device=self.device) / self.heads)
        each: dict[str, dict[str, Any]] = {
            "plain": {},
            "ALiBi": {"alibi_slopes": slopes},
            "softcap": {"softcap": 50.0},
            "dropout": {"dropout_p": 0.1},
            "padding mask": {"mask": keys >= keys[:batch, None, None, None] * (n // 64)},
            "additive mask": {"mask": self._qkv(n, head_dim=n)[0]},
        }
        flops = self._flops(batch * n * n / 2)
        yield from _both_passes(*(
            Entry(name, partial(_causal, **own), qkv, against(qkv, (), causal=True, **own), flops)
            for name, own in each.items()
        ))  # fmt: skip

    def decode(self) -> Iterator[Comparison]:
        """One query for each of 32 heads, over a cache of 8 key heads. Each has its own layout."""
        peers = {FA2: SDPBackend.FLASH_ATTENTION, CUDNN: SDPBackend.CUDNN_ATTENTION}
        for case, qkv in self._caches():
            entries = [_cached(FLASHLAB, qkv), _cached("flashlab, paged", qkv, paged=True)]
            attend, faults = partial(sdpa, causal=False, enable_gqa=True), against(qkv, (-1,))
            for name, kernel in peers.items():
                context = partial(sdpa_kernel, kernel)
                entries.append(Entry(name, attend, qkv, faults, None, entries[0].bytes, context))
            yield Comparison(case, "replay", entries)

    def splits(self) -> Iterator[Comparison]:
        """The same caches, with each number of splits."""
        for case, qkv in self._caches():
            cache = _length_first(qkv)
            yield Comparison(
                case, "replay", [_cached(str(2**i), cache, num_splits=2**i) for i in range(8)]
            )

    def host(self) -> Iterator[Comparison]:
        """Python's time for a call too small to keep a GPU busy."""
        qkv = self._qkv(1, 2, 128, head_dim=64)
        ours = Entry(FLASHLAB, flash_attention, qkv, against(qkv, ()))
        theirs = Entry(SDPA, partial(sdpa, causal=False), qkv, ours.faults)
        yield Comparison("inference_mode", "host", [ours, theirs])

    def _qkv(self, *shape: int, head_dim: int | None = None) -> Tensors:
        generator = torch.Generator(self.device).manual_seed(0)
        size = 3, *shape, head_dim or self.head_dim
        q, k, v = torch.randn(size, dtype=self.dtype, device=self.device, generator=generator)
        return q, k, v

    def _flops(self, scores: float) -> float:
        return 4.0 * self.heads * self.head_dim * scores

    def _caches(self) -> Iterator[tuple[str, Tensors]]:
        for batch, keys in DECODING:
            _, k, v = self._qkv(batch, self.heads // 2, keys // self.shrink)
            yield f"{batch} x {keys // self.shrink}", (self._qkv(batch, 2 * self.heads, 1)[0], k, v)


def _both_passes(*entries: Entry) -> Iterator[Comparison]:
    yield Comparison("forward", "forward", entries)
    yield Comparison("backward", "backward", entries)


def _causal(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """On the kernels that serve every option, so that a comparison shows the option's cost."""
    backend = "triton" if q.is_cuda else "auto"
    return flash_attention(q, k, v, causal=True, backend=backend, **options)


def _plain(name: str, qkv: Tensors, flops: float) -> Entry:
    return Entry(
        name, partial(flash_attention, causal=True), qkv, against(qkv, (-1, -1), causal=True), flops
    )


def _length_first(qkv: Tensors) -> Tensors:
    """The same shapes, laid out in memory as flash-attn's caches are."""
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
    return q, k, v


def _cached(name: str, qkv: Tensors, paged: bool = False, **options: Any) -> Entry:
    q, k, v = (x.transpose(1, 2) for x in _length_first(qkv))
    batch, n = k.shape[:2]
    options["cache_seqlens"] = torch.full((batch,), n, dtype=torch.int32, device=q.device)
    if paged:
        order = torch.randperm(batch * n // PAGE, generator=torch.Generator().manual_seed(0))
        options["block_table"] = order.argsort().view(batch, -1).to(q.device, torch.int32)
        k, v = (x.view(-1, PAGE, *x.shape[2:])[order.to(q.device)] for x in (k, v))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash_attn_with_kvcache(q, k, v, **options).transpose(1, 2)

    return Entry(name, attend, (q, k, v), against(qkv, (-1,)), None, k.nbytes + v.nbytes)
