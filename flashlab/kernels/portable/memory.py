"""Give tensors the layout that a tensor descriptor needs, and describe them to the kernels."""

import functools

from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from flashlab.options import Options

ALIGNMENT = 16  # bytes; a descriptor's start and the start of each of its rows are multiples


@functools.cache
def padded_dim(head_dim: int) -> int:
    """A tile's columns for this head dimension: a power of two, and enough for `tl.dot`."""
    return max(16, 1 << (head_dim - 1).bit_length())


def writable(like: Tensor, head_dim: int, options: Options) -> Tensor:
    """A new `(batch, heads, length, head_dim)` tensor, its rows padded if a descriptor needs it."""
    padding = -head_dim % (ALIGNMENT // like.element_size())
    x = options.empty(like, head_dim + padding)
    return x[..., :head_dim] if padding else x


def unpadded(x: Tensor, options: Options) -> Tensor:
    """`x` in the layout that the caller asked for."""
    if not options.heads_inside:
        return x.contiguous()
    return x if x.transpose(1, 2).is_contiguous() else options.empty(x, x.shape[3]).copy_(x)


def readable(x: Tensor) -> Tensor:
    """`x` itself if a descriptor can address it, and otherwise a copy."""
    step = ALIGNMENT // x.element_size()
    batch, head, row, column = x.stride()
    in_step = batch and head and row and not (batch | head | row) % step
    if column == 1 and in_step and not x.data_ptr() % ALIGNMENT:
        return x
    return writable(x, x.shape[3], Options()).copy_(x)


class _Descriptor(TensorDescriptor):
    """Without the checks that `readable` has made, which are much of a small call's time."""

    def __init__(self, base: Tensor, shape: tuple[int, ...], block_shape: list[int]) -> None:
        self.base, self.shape, self.block_shape = base, shape, block_shape
        self.strides = base.stride()


def describe(x: Tensor, rows: int, count: int | None, columns: int = 0) -> TensorDescriptor:
    """`x` in tiles of this many rows of one head, and this many `columns` unless that is 0.

    Length and `head_dim` are axes of their own, so past either edge a load gives zeros and a
    store does nothing. Neither can spill into the next head. Triton's ragged descriptors have the
    same done at the end of each packed sequence.
    """
    shape = tuple(x.shape)
    columns = columns or padded_dim(shape[3])
    if count is None:
        return _Descriptor(x, shape, [1, 1, rows, columns])
    ragged = create_ragged_descriptor(x[0], [1, rows, columns], ragged_dim=1)
    ragged.base = x  # the same address, as a tensor that `replay` knows
    return ragged
