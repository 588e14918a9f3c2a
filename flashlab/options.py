"""What a call to attention asks for, in the form that every backend takes."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashlab.pattern import Band

MAX_SPLITS = 128  # the most programs that share one sequence's keys in decoding
# Scores in a head. With fewer, listing a mask's tiles takes launches that cost more than they save.
LISTED_FROM = 1024 * 1024


class Options(NamedTuple):
    """The arguments beside q, k and v, once they are checked. The tensors come first.

    A field's default asks for nothing. Any other value is refused by each backend that does not
    list the field as supported.
    """

    mask: Tensor | None = None  # as many dimensions as q, of size 1 where it is broadcast
    sinks: Tensor | None = None  # (batch, heads, n_q)
    slopes: Tensor | None = None  # ALiBi's, (batch, heads)
    seeds: Tensor | None = None  # dropout's, (batch, heads, 2)
    # Sequences packed end to end into a batch of one: where each starts, and where the last ends.
    # Each then has a row of its own in `slopes` and `seeds`.
    starts_q: Tensor | None = None
    starts_k: Tensor | None = None
    # Or (batch, n_k), for `attention/documents.py` to turn into starts. No backend is given this.
    documents: Tensor | None = None
    scale: float = 1.0
    left: int | None = None  # the band; causal attention has `right` 0
    right: int | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    heads_inside: bool = False  # lay results out in memory as (batch, length, heads, head_dim)
    backend: str = "auto"
    deterministic: bool = False

    @property
    def additive(self) -> bool:
        return self.mask is not None and self.mask.dtype != torch.bool

    def band(self, q: Tensor, k: Tensor) -> Band:
        return Band(q.shape[-2], k.shape[-2], self.left, self.right)

    def empty(self, like: Tensor, head_dim: int) -> Tensor:
        """A new `(batch, heads, length, head_dim)` tensor for a result."""
        batch, heads, length, _ = like.shape
        if not self.heads_inside:
            return like.new_empty((batch, heads, length, head_dim))
        strides = length * heads * head_dim, head_dim, heads * head_dim, 1
        return like.new_empty_strided((batch, heads, length, head_dim), strides)


TENSORS = Options._fields.index("scale")  # how many of the options are tensors
SCHEMA = (  # `Options`, as the operators declare it
    "Tensor? mask, Tensor? sinks, Tensor? slopes, Tensor? seeds, Tensor? starts_q, "
    "Tensor? starts_k, Tensor? documents, float scale, SymInt? left, SymInt? right, "
    "float? softcap, float dropout_p, bool heads_inside, str backend, bool deterministic"
)

# How a refusal speaks of a field, if not by its name.
_IN_WORDS = dict.fromkeys(("dropout_p", "seeds"), "dropout")


def unsupported(options: Options, supported: frozenset[str]) -> str | None:
    """Why a backend that supports only these fields cannot take `options`, if it cannot."""
    kind: type = type(options)
    for name, default in _other_fields(kind, supported):
        value = getattr(options, name)
        if value is not default and (default is None or value != default):
            return f"it takes no {_IN_WORDS.get(name, name)}"
    return None


@functools.cache
def _other_fields(kind: Any, supported: frozenset[str]) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in kind._field_defaults.items() if name not in supported]


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    o: Tensor
    lse: Tensor
    # What rounding took from `lse = m + log(l)`. Kept only with an additive mask, which can make
    # `m` so large that it swallows `log(l)` whole.
    lse_residual: Tensor | None


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dmask: Tensor | None
    dsinks: Tensor | None = None


class Cache(NamedTuple):
    """Where each sequence's keys lie in a cache of `(rows, key heads, positions, head_dim)`."""

    ends: Tensor | None = None  # (batch,); the whole row if None
    starts: Tensor | None = None  # (batch,); 0 if None
    rows: Tensor | None = None  # (batch,): each sequence's row; its own index if None
    pages: Tensor | None = None  # (batch, pages): or else the rows that hold it, in order

    def capacity(self, k: Tensor) -> int:
        """The most positions that a sequence can have."""
        return k.shape[2] * (1 if self.pages is None else self.pages.shape[1])


def part_of(x: Tensor, *index: slice) -> Tensor:
    """`x[..., *index]`, except that a dimension of size 1 is being broadcast, and is left whole."""
    sizes = x.shape[x.ndim - len(index) :]
    kept: list[Any] = [slice(None) if n == 1 else at for n, at in zip(sizes, index, strict=True)]
    return x[..., *kept]
