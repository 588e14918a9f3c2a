"""Dropout with no stored mask: whether a weight is kept is a hash of its place and a seed.

So any tile of the mask can be made again, in the backward pass or by another backend, whatever
the tile sizes. kernels/variants/scores.py has the same hash in Triton.
"""

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, as signed 32-bit integers.
FIRST, SECOND = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


def draw_seeds(heads: tuple[int, ...], device: torch.device) -> Tensor:
    """`(*heads, 2)` from torch's generator: for each head, a seed for queries and one for keys."""
    return torch.randint(-(2**31), 2**31, (*heads, 2), dtype=torch.int32, device=device)


def mix(x: Tensor) -> Tensor:
    """Scramble int32s, one to one, so that each bit of the result depends on every bit of `x`."""
    # Products wrap around. `>>` copies the sign bit, and `&` clears the copies.
    x = (x ^ (x >> 16 & 0xFFFF)) * FIRST
    x = (x ^ (x >> 13 & 0x7FFFF)) * SECOND
    return x ^ (x >> 16 & 0xFFFF)


def threshold(p: float) -> int:
    """The int32 that a share `p` of all int32s lie below."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def dropout_scale(p: float) -> float:
    """What a kept weight is multiplied by, so that dropout changes no mean."""
    return 1 / (1 - p) if p < 1 else 0.0


def kept(seeds: Tensor, rows: slice, cols: slice, p: float) -> Tensor:
    """`(*heads, rows, cols)`, False for each weight that is dropped."""
    i = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=seeds.device)
    j = torch.arange(cols.start, cols.stop, dtype=torch.int32, device=seeds.device)
    by_query, by_key = mix(seeds[..., :1] ^ i), mix(seeds[..., 1:] ^ j)
    return mix(by_query[..., :, None] ^ by_key[..., None, :]) >= threshold(p)
