"""Sequences packed end to end: which of them a tile belongs to, and where its rows lie."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from flashlab.options import Options


class Span(NamedTuple):
    """One sequence's queries, or its keys. In a dense batch `packed` and `start` are 0."""

    batch: Any
    packed: Any  # its number among the sequences that are packed into this entry of the batch
    start: Any
    length: Any


def count(options: Options) -> int | None:
    """How many sequences are packed, or None for a dense batch."""
    return None if options.starts_q is None else options.starts_q.shape[0] - 1


def slots(length: int, count: int | None, step: int) -> int:
    """How many steps cover a head. Packed sequences each take whole ones: see `slot`."""
    return -(-length // step) if count is None else length // step + count + 1


@triton.jit
def slot(start, packed, step: tl.constexpr):
    """The row that a sequence would start at if every sequence had whole steps to itself.

    Sparing a step for each leaves room for any ragged end, and needs no sum over the lengths.
    """
    return (start // step + packed) * step


@triton.jit
def find(batch, row, STARTS, OTHER_STARTS, count, n, n_other, step: tl.constexpr):
    """The sequence that a row of the slots belongs to: its two spans, and the row within it."""
    packed = 0 if STARTS is None else number(row, STARTS, count, step)
    return spans(batch, packed, row, STARTS, OTHER_STARTS, count, n, n_other, step)


@triton.jit
def number(row, STARTS, count, step: tl.constexpr):
    """Of the sequence for one row of the slots, or for each of a column of them."""
    passed = row * 0 + tl.zeros([32], tl.int32)
    for first in range(1, count + 1, 32):
        later = first + tl.arange(0, 32)
        starts = tl.load(STARTS + later, mask=later <= count, other=0)
        passed += ((later <= count) & (slot(starts, later, step) <= row)).to(tl.int32)
    return tl.sum(passed, -1)


@triton.jit
def spans(batch, packed, row, STARTS, OTHER_STARTS, count, n, n_other, step: tl.constexpr):
    """`find`, given that number."""
    if STARTS is None:
        own, other = Span(batch, 0, 0, n), Span(batch, 0, 0, n_other)
    else:
        start, length = _bounds(STARTS, packed, count, n)
        other_start, other_length = _bounds(OTHER_STARTS, packed, count, n_other)
        # Rows after the last sequence count as one more, which meets nothing and so gets zeros.
        other_length = tl.where(packed < count, other_length, 0)
        own, other = Span(0, packed, start, length), Span(0, packed, other_start, other_length)
        row -= slot(start, packed, step)
    return own, other, row


@triton.jit
def _bounds(STARTS, packed, count, n):
    """Kept inside the tensor, since a CUDA graph may be replayed with starts that nobody saw."""
    start = tl.minimum(tl.maximum(tl.load(STARTS + packed), 0), n)
    end = tl.load(STARTS + packed + 1, mask=packed < count, other=n)
    return start, tl.minimum(tl.maximum(end, start), n) - start


@triton.jit
def corner(X, span, head, row, column):
    """A tile's place in the descriptor `X`. A ragged one ends where the sequence does."""
    if len(X.block_shape) == 5:
        far, end, row = to_ragged_indices(span.start, span.length, row)
        return far, end, head, row, column
    else:
        return span.batch, head, row, column
