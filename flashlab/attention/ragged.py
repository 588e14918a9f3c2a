"""The "torch" backend. Sequences of unequal lengths go through `tiled` one at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from flashlab.attention import sinks, tiled
from flashlab.inputs import statistics_dtype
from flashlab.options import Cache, Gradients, Options, Saved
from flashlab.pattern import Band

Span = tuple[slice, slice, slice]  # one sequence's part of a packed tensor


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    if options.sinks is not None:
        return sinks.absorb(forward(q, k, v, options._replace(sinks=None)), options.sinks)
    if options.starts_q is None or options.starts_k is None:
        return tiled.forward(q, k, v, options)
    o, lse = _unseen(q, v, options)
    for rows, cols, own in _sequences(options.starts_q, options.starts_k, options):
        o[rows], lse[rows], _ = tiled.forward(q[rows], k[cols], v[cols], own)
    return Saved(o, lse, None)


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
    """`dmask` may be left unsummed over dimensions in which the mask is broadcast."""
    if options.sinks is not None:
        dsinks = sinks.gradients(saved, do, dlse, options.sinks).sink.contiguous()
        saved, options = sinks.for_the_keys(saved), options._replace(sinks=None)
        return backward(q, k, v, saved, do, dlse, options, with_dmask)._replace(dsinks=dsinks)
    if options.starts_q is None or options.starts_k is None:
        return tiled.backward(q, k, v, saved, do, dlse, options, with_dmask)
    dq, dk, dv = (options.empty(x, x.shape[3]).zero_() for x in (q, k, v))
    for rows, cols, own in _sequences(options.starts_q, options.starts_k, options):
        part = Saved(saved.o[rows], saved.lse[rows], None)
        its_dlse = None if dlse is None else dlse[rows]
        dq[rows], dk[cols], dv[cols], *_ = tiled.backward(
            q[rows], k[cols], v[cols], part, do[rows], its_dlse, own, False
        )
    return Gradients(dq, dk, dv, None)


def decode(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, options: Options, splits: int
) -> tuple[Tensor, Tensor]:
    """`(o, lse)` over each sequence's keys in a cache.

    `splits` is how many programs share a sequence's keys, or 0 to choose. Here there is one loop.
    """
    o, lse = _unseen(q, v, options)
    batch, size = q.shape[0], k.shape[2]
    ends = [cache.capacity(k)] * batch if cache.ends is None else cache.ends.tolist()
    starts = [0] * batch if cache.starts is None else cache.starts.tolist()
    rows = range(batch) if cache.rows is None else cache.rows.tolist()
    for b, (start, end, row) in enumerate(zip(starts, ends, rows, strict=True)):
        start = max(start, Band(q.shape[2], end, options.left).keys(slice(None)).start)
        if cache.pages is None:
            keys, values = (x[row, :, start:end] for x in (k, v))
        else:
            at = torch.arange(start, max(start, end), device=q.device)
            keys, values = (
                x[cache.pages[b, at // size], :, at % size].movedim(0, 1) for x in (k, v)
            )
        one = slice(b, b + 1)
        o[one], lse[one], _ = tiled.forward(q[one], keys[None], values[None], _own(options, b))
    return o, lse


def _unseen(q: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """`(o, lse)` for queries that see no key."""
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=statistics_dtype(q.dtype))
    return options.empty(q, v.shape[3]).zero_(), lse


def _sequences(
    starts_q: Tensor, starts_k: Tensor, options: Options
) -> Iterator[tuple[Span, Span, Options]]:
    every = slice(None)
    bounds = (itertools.pairwise(starts.tolist()) for starts in (starts_q, starts_k))
    for i, (rows, cols) in enumerate(zip(*bounds, strict=True)):
        yield (every, every, slice(*rows)), (every, every, slice(*cols)), _own(options, i)


def _own(options: Options, i: int) -> Options:
    """The options of sequence `i` alone."""
    slopes, seeds = (x if x is None else x[i : i + 1] for x in (options.slopes, options.seeds))
    return options._replace(slopes=slopes, seeds=seeds, starts_q=None, starts_k=None)
