"""The mask that a model asks for, described instead of built."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils as theirs
from transformers.utils.import_utils import is_tracing

from flashlab.attention import documents
from flashlab.hf import patches  # noqa: F401 (it labels the mask functions)
from flashlab.torch_private import as_plain_tensors, tree_map_only

# What a model, or torch.compile, may ask of a mask without reading it.
_METADATA = (
    "size", "dim", "numel", "stride", "storage_offset", "is_floating_point", "is_complex",
    "is_conj", "is_neg", "is_inference", "_is_view", "untyped_storage", "element_size",
)  # fmt: skip
_VIEWS = ("T", "mT", "H", "mH", "data", "real")  # the properties that do read it
_SKIPS = ("allow_is_causal_skip", "allow_is_bidirectional_skip")


class Visible(NamedTuple):
    """Who sees whom, in `flash_attention`'s terms, once the keys are cut to `first:stop`."""

    first: int
    stop: int
    causal: bool = False
    window: tuple[int, int] | None = None
    mask: Tensor | None = None  # (batch, 1, 1, keys) for padding; a row for each query for the rest
    real: Tensor | None = None  # (batch, keys), False at padding
    one_pass: bool = False  # no key came from a cache, and the queries are the last of them
    restarts: Tensor | None = None  # (batch, keys), True where a packed document starts
    chunk: int | None = None  # a query sees only its own piece of its document, of this size
    origin: Tensor | None = None  # (batch,): the token that the pieces are counted from
    note: Tensor | None = None  # holds what one layer has read of the packing, for the next

    def but(self, **changes: Any) -> "Visible":
        """`_replace`, whose result torch 2.11 cannot carry across a graph break."""
        values: list[Any] = [changes.get(name, self[i]) for i, name in enumerate(Visible._fields)]
        return Visible(*values)

    def to(self, device: torch.device) -> "Visible":
        tensors = self.mask, self.real, self.restarts, self.origin
        mask, real, restarts, origin = (None if x is None else x.to(device) for x in tensors)
        return self.but(mask=mask, real=real, restarts=restarts, origin=origin)


class LazyMask(Tensor):
    """Eager attention's `(batch, 1, n_q, n_k)` additive mask, built only if someone reads it.

    Most models only hand their mask on, and attention then uses `visible`. Some slice it, join it
    to a bias or add it to scores of their own, and they get what they would in eager attention.
    """

    visible: Visible
    dense: bool  # whether `visible.mask` is more than padding
    lengths: tuple[int, ...]  # `(n_q, n_k)`, without a trip through `__torch_function__`
    built: Tensor | None
    whole: "LazyMask | None"  # the mask that this is the last rows of, and a view of once built

    def build(self) -> Tensor:
        if self.built is None and self.whole is not None:
            self.built = self.whole.build()[:, :, self.whole.shape[2] - self.shape[2] :]
        if self.built is None:  # kept, since the model may change it in place
            first, stop, causal, window, mask, real, _, restarts, chunk, origin, _ = self.visible
            batch, _, n_q, _ = self.shape
            keys = torch.arange(first, stop, device=self.device)
            ahead = keys - torch.arange(stop - n_q, stop, device=self.device)[:, None]
            seen = ahead <= (0 if causal else n_q)
            if window is not None:
                seen &= (-window[0] <= ahead) & (ahead <= window[1])
            if restarts is not None or chunk:
                restarts = (keys < 0).expand(batch, -1) if restarts is None else restarts
                numbers = documents.number(restarts, real, chunk, origin)
                seen = seen & documents.visible(numbers, n_q)
            seen = seen if mask is None else seen & mask
            lowest = torch.finfo(self.dtype).min
            built = torch.full(self.shape, lowest, dtype=self.dtype, device=self.device)
            built[..., first:stop].masked_fill_(seen, 0)
            self.built = built
        return self.built

    def last_rows(self, index: Any) -> "LazyMask | None":
        """`self[index]`, if that only leaves out the first queries, as Gemma 4 does."""
        index = index if isinstance(index, tuple) else (index,)
        if len(index) > 1 and index[0] is Ellipsis:
            index = (slice(None),) * (5 - len(index)) + index[1:]
        if not 3 <= len(index) <= 4 or not all(_is_suffix(part) for part in index):
            return None
        start, (batch, _, n_q, n_k) = index[2].start, self.shape
        if not start or any(part.start for part in (*index[:2], *index[3:])):
            return None
        kept = min(-start, n_q) if start < 0 else max(n_q - start, 0)
        visible = self.visible
        if self.dense and visible.mask is not None:
            visible = visible.but(mask=visible.mask[:, :, start:])
        rows = _lazy(visible, self.dense, (batch, 1, kept, n_k), self.dtype, self.device)
        rows.whole = self
        return rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            asks = func.__self__.__name__ not in _VIEWS
        else:  # checkpointing sets `requires_grad` to False
            asks = name in _METADATA or (name == "__set__" and args[1] is False)
        if asks:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name in ("checkpoint", "tag_activation_checkpoint"):  # only torch.compile asks
            return _checkpoint(func, args[0], args[1:], kwargs)
        if args and isinstance(self := args[0], cls) and self.built is None:
            if name == "__getitem__" and (rows := self.last_rows(args[1])) is not None:
                return rows
            if name in ("contiguous", "detach", "to"):
                like = torch.empty(0, dtype=self.dtype, device=self.device)
                like = func(like, *args[1:], **kwargs)
                if like.dtype == self.dtype:  # at most a move, to the next layer's device
                    visible = self.visible.to(like.device)
                    return _lazy(visible, self.dense, self.shape, like.dtype, like.device)
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        return func(*args, **kwargs)


def _checkpoint(checkpoint: Any, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`checkpoint(layer, *args, **kwargs)`, with masks handed to the layer out of its sight."""
    named = {name: x for name, x in kwargs.items() if isinstance(x, LazyMask)}

    def run(*given: Any, **keywords: Any) -> Any:
        whole = [args[i] if isinstance(args[i], LazyMask) else x for i, x in enumerate(given)]
        return layer(*whole, **keywords, **named)

    hidden = [None if isinstance(x, LazyMask) else x for x in args]
    return checkpoint(run, *hidden, **{name: x for name, x in kwargs.items() if name not in named})


def _is_suffix(part: Any) -> bool:
    plain = isinstance(part, slice) and part.stop is None and part.step is None
    return plain and not isinstance(part.start, Tensor)


def _lazy(
    visible: Visible, dense: bool, shape: tuple[int, ...], dtype: torch.dtype, device: Any
) -> LazyMask:
    # NaN, so that code which gets round `__torch_function__` cannot pass for right.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.visible, mask.dense, mask.built, mask.whole = visible, dense, None, None
    mask.lengths = tuple(shape[-2:])
    return mask


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = theirs.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor:
    """transformers' mask interface. Query `i` is token `q_offset + i`, and key `j` likewise."""
    shape = (batch_size, 1, q_length, kv_length)
    request = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    in_full = {**hints, **dict.fromkeys(_SKIPS, False), "device": device}
    # A step with a static cache is compiled, so it needs a plain tensor of a fixed size.
    static = q_length == 1 and not any(hints.get(skip) for skip in _SKIPS)
    exporting = not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
    if static or exporting:
        return theirs.eager_mask(*request, dtype=dtype, **in_full)

    visible, one_pass = None, False
    if not (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        diagonal = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) - kv_offset
        visible = _pattern(mask_function, q_length, kv_length, diagonal, kv_offset)
        keys = kv_length if visible is None else visible.stop
        one_pass = bool(diagonal == 0 and keys == q_length)
    dense = visible is None
    if visible is None:
        visible = Visible(0, kv_length, mask=theirs.sdpa_mask(*request, **in_full))
    if attention_mask is not None and (one_pass or not dense):
        real = theirs.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:batch_size, kv_offset + visible.first : kv_offset + visible.stop].bool()
        if is_tracing(real) or not real.all():
            mask = visible.mask if dense else real[:, None, None]
            visible = visible.but(mask=mask, real=real)
    visible = visible.but(one_pass=one_pass, note=documents.new_note(device))
    return _lazy(visible, dense, shape, dtype, device)


def _pattern(function: Any, n_q: int, n_k: int, diagonal: int, kv_offset: int) -> Visible | None:
    """A band within documents, if it is that. Query `i` is the same token as key `i + diagonal`."""
    if function is theirs.bidirectional_mask_function:
        return Visible(0, n_k)
    stop = diagonal + n_q  # a static cache is empty from here on
    if diagonal < 0 or stop > n_k:
        return None
    if function is theirs.causal_mask_function:
        return Visible(0, stop, causal=True)
    factory, args = _made_by(function)
    if factory == "sliding_window_causal_mask_function":
        first, size = max(diagonal - args[0] + 1, 0), args[0]
        return Visible(first, stop, True, (size - 1, 0) if stop - first > size else None)
    if factory == "sliding_window_bidirectional_mask_function" and stop == n_k:
        return Visible(0, n_k, False, (args[0], args[0]) if n_k > args[0] + 1 else None)
    if diagonal or kv_offset:
        return None
    if factory == "chunked_causal_mask_function":
        return Visible(0, stop, causal=True, chunk=args[0], origin=args[1])
    if factory == "and_masks" and len(args) == 2 and n_q == n_k:
        (outer, numbers), (inner, remapped) = _made_by(args[1]), _made_by(args[0])
        # Within a document, positions count up by one, so a band over them is the same band.
        band = remapped[0] if inner == "remap_positions_for_packed_sequence" else args[0]
        if outer == "packed_sequence_mask_function":
            visible = _pattern(band, n_q, n_k, 0, 0)
            if visible is not None and visible.restarts is None:
                return visible.but(restarts=numbers[0] != numbers[0].roll(1, -1))
    return None


def _made_by(function: Any) -> tuple[str | None, tuple[Any, ...]]:
    return getattr(function, "made_by", (None, ()))
