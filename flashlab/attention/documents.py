"""Attention in rows that may hold several documents, where only the values of a tensor tell.

`documents` is `(batch, n_k)`. Along a row it holds 0 for each token of the first document, 1 for
the next, and so on, and `~number` at padding, which nobody sees. The queries are the last tokens.

A compiled graph cannot branch on values, so the kernel is chosen here, inside the operator:

    one document in each row               the dense kernels, with a mask of keys for any padding
    several                                the packed kernels
    padding inside one, or a CUDA graph    a boolean mask with a row for each query
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashlab import dropout, torch_private
from flashlab.attention import backends
from flashlab.options import Gradients, Options, Saved

_NOTE = "flashlab_layout"  # the attribute under which a tensor carries what was read from it


class Layout(NamedTuple):
    """What the host knows of `documents`. It holds no GPU memory, which a CUDA graph would own."""

    several: bool
    padded: bool
    starts: Tensor | None = None  # in the rows laid end to end; each run of padding counts as one
    checksum: int = 0


def number(
    restarts: Tensor, real: Tensor | None, chunk: int | None = None, origin: Tensor | None = None
) -> Tensor:
    """`documents`, from where each starts and which tokens are real, both `(batch, n_k)`.

    With `chunk`, every document is cut further into pieces of that many tokens. The pieces of a
    row's first document are counted from `origin`, which is `(batch,)`.
    """
    real = torch.ones_like(restarts) if real is None else real
    restarts = restarts & real & (real.cumsum(-1) > 1)
    if chunk is not None and origin is not None:
        at = torch.arange(restarts.shape[-1], device=restarts.device)
        start = torch.where(restarts, at, origin[:, None]).cummax(-1).values
        restarts = ((at - start) % chunk == 0) & (at > 0)
    numbers = restarts.cumsum(-1, dtype=torch.int32)
    return torch.where(real, numbers, ~numbers)


def visible(documents: Tensor, n_q: int) -> Tensor:
    """`(batch, 1, n_q, n_k)`, True where the key is a real token of the query's document."""
    queries = documents[:, documents.shape[1] - n_q :]
    return torch.maximum(queries, ~queries)[:, None, :, None] == documents[:, None, None, :]


def layout(documents: Tensor) -> Layout:
    """This waits for the GPU, unless `documents` has been through `noted`."""
    if documents.is_cuda and torch.cuda.is_current_stream_capturing():
        return Layout(several=True, padded=True)
    if (known := getattr(documents, _NOTE, None)) is not None:
        return known
    values = documents.cpu().numpy()
    numbers, padded = np.maximum(values, ~values), bool((values < 0).any())
    checksum = int(values.sum(dtype=np.int64))
    if not numbers.any():
        return Layout(False, padded, None, checksum)
    begins = np.ones(values.shape, dtype=bool)
    begins[:, 1:] = values[:, 1:] != values[:, :-1]
    runs = (row[at & (row >= 0)] for row, at in zip(values, begins, strict=True))
    if any((np.diff(run) == 0).any() for run in runs):
        return Layout(True, padded, None, checksum)
    starts = np.append(np.flatnonzero(begins), values.size).astype(np.int32)
    return Layout(True, padded, torch.from_numpy(starts), checksum)


def new_note(device: torch.device | str) -> Tensor:
    """Somewhere for all the layers of one forward pass to share a `Layout`, compiled or not."""
    blank = torch.empty(0, device=device)
    return _fresh(blank) if torch.compiler.is_compiling() else blank


def noted(documents: Tensor, note: Tensor | None) -> Tensor:
    """A copy that carries its `Layout`, which is read only once for each `note`."""
    copy = documents.clone()
    if documents.is_cuda and torch.cuda.is_current_stream_capturing():
        return copy
    known = getattr(note, _NOTE, None)
    if known is None:
        known = layout(documents)
        if note is not None:
            setattr(note, _NOTE, known)
    else:
        same = documents.sum() == known.checksum
        torch_private.assert_async(same, "a mask was made for one packing and used with another")
    setattr(copy, _NOTE, known)
    return copy


# A compiler reuses the tensors that it makes itself, and these carry attributes.
noted_op = torch.library.custom_op("flashlab::noted", noted, mutates_args=())
noted_op.register_fake(lambda documents, note: torch.empty_like(documents))
noted_op.register_vmap(lambda info, dims, documents, note: (documents.clone(), dims[0]))


@torch.library.custom_op("flashlab::fresh", mutates_args=())
def _fresh(blank: Tensor) -> Tensor:
    return torch.empty_like(blank)


_fresh.register_fake(torch.empty_like)


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    """For options with `documents` and `heads_inside`, and no mask, slopes or starts."""
    options, batch = _resolve(q, options), q.shape[0]
    if options.starts_q is None:
        return backends.choose(q, k, v, options)[0].forward(q, k, v, options)
    q, k, v = map(end_to_end, (q, k, v))
    o, lse, _ = backends.choose(q, k, v, options)[0].forward(q, k, v, options)
    return Saved(in_rows(o, batch), in_rows(lse, batch).contiguous(), None)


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
    options, batch = _resolve(q, options), q.shape[0]
    if options.starts_q is not None:
        q, k, v, o, lse, do = map(end_to_end, (q, k, v, saved.o, saved.lse, do))
        saved = Saved(o, lse.contiguous(), None)
        dlse = None if dlse is None else end_to_end(dlse)
    backend, _ = backends.choose(q, k, v, options)
    dq, dk, dv, _, dsinks = backend.backward(q, k, v, saved, do, dlse, options, False)
    if options.starts_q is not None:
        dq, dk, dv = (in_rows(x, batch) for x in (dq, dk, dv))
        dsinks = None if dsinks is None else in_rows(dsinks, batch).contiguous()
    return Gradients(dq, dk, dv, None, dsinks)


def end_to_end(x: Tensor) -> Tensor:
    """`(batch, heads, length, ...)` as `(1, heads, batch * length, ...)`."""
    return x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)


def in_rows(x: Tensor, batch: int) -> Tensor:
    """The reverse of `end_to_end`."""
    return x.transpose(1, 2).squeeze(0).unflatten(0, (batch, x.shape[2] // batch)).transpose(1, 2)


def _resolve(q: Tensor, options: Options) -> Options:
    """The same attention, in options that the backends take."""
    documents, options = options.documents, options._replace(documents=None)
    assert documents is not None
    several, padded, starts, _ = layout(documents)
    if not several:
        return options._replace(mask=documents[:, None, None] >= 0) if padded else options
    if starts is None or q.shape[2] != documents.shape[1]:
        return options._replace(mask=visible(documents, q.shape[2]))
    starts, seeds = starts.to(q.device, non_blocking=True), options.seeds
    if seeds is not None:  # a row's seeds, made different for each of its documents
        row, place = starts[:-1] // q.shape[2], starts[:-1] % q.shape[2]
        seeds = seeds[row] ^ dropout.mix(place)[:, None, None]
    sinks = None if options.sinks is None else end_to_end(options.sinks)
    return options._replace(starts_q=starts, starts_k=starts, seeds=seeds, sinks=sinks)
