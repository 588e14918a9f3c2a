"""Where a program's tile lies, and how tiles move, for a dense batch and for a packed one."""

import triton
import triton.language as tl

from flashlab.kernels.variants.packed import corner

# Triton would otherwise compile afresh when one of these is 1, or a multiple of 16.
SIZES = ("heads", "n_q", "n_k", "left", "right", "count", "n_tiles")
# Or when one of these, which a caller made, does not start at a multiple of 16 bytes.
GIVEN = ("STARTS_Q", "STARTS_K")


@triton.jit
def locate(heads, n_tiles):
    """This program's batch, head and tile. Only a grid's first axis can exceed 65,535."""
    program = tl.program_id(0)
    return program // n_tiles // heads, program // n_tiles % heads, program % n_tiles


@triton.jit
def load(X, span, head, row):
    """A tile, with zeros past the end of its sequence."""
    x = X.load(corner(X, span, head, row, 0))
    return x.reshape(x.shape[-2], x.shape[-1])


@triton.jit
def store(X, span, head, row, x, column=0):
    X.store(corner(X, span, head, row, column), x.to(X.dtype).reshape(X.block_shape))
