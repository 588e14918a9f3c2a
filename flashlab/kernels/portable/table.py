"""Tile sizes and precision for each kind of GPU, so that no call waits for a search."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashlab.kernels import runtime
from flashlab.kernels.launch import Tiles


class Plan(NamedTuple):
    forward: Tiles
    dq: Tiles
    dkdv: Tiles


def _plan(*tiles: tuple[int, int, int, int]) -> Plan:
    return Plan(*(Tiles(*sizes) for sizes in tiles))


# Keys are (bytes in an element, head dimension up to). Columns: the forward, dQ and dK/dV kernels.

# Measured on an H100 by tools/sweep_tiles.py.
HOPPER = {
    (2, 64): _plan((64, 128, 4, 2), (64, 64, 4, 3), (64, 64, 4, 3)),
    (2, 128): _plan((128, 64, 4, 2), (128, 64, 8, 3), (64, 64, 4, 2)),
    (2, 256): _plan((128, 64, 8, 2), (64, 64, 4, 2), (64, 64, 8, 2)),
    (4, 64): _plan((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    (4, 128): _plan((128, 32, 8, 2), (128, 32, 8, 2), (32, 128, 8, 2)),
    (4, 256): _plan((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}

# Not measured: sized to fit in 99 KB, the least that any other GPU from Ampere on has.
AMPERE = {
    (2, 64): _plan((128, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    (2, 128): _plan((128, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    (2, 256): _plan((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 8, 1)),
    (4, 64): _plan((64, 32, 4, 1), (64, 16, 4, 1), (16, 64, 4, 1)),
    (4, 128): _plan((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    (4, 256): _plan((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}

# Not swept: smaller, since options that act on single scores need registers, and a mask's tiles
# need shared memory too.
HOPPER_EXTRAS = HOPPER | {
    (2, 64): _plan((64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    (2, 128): _plan((64, 64, 4, 2), (64, 64, 4, 2), (32, 64, 4, 2)),
    (2, 256): _plan((128, 32, 8, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
    (4, 128): _plan((64, 32, 4, 2), (64, 32, 4, 1), (32, 64, 4, 1)),
}
AMPERE_EXTRAS = AMPERE | {
    (2, 64): _plan((64, 64, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    (2, 128): _plan((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
}

# Not measured: sized to fit in 64 KB, and to compile quickly without matrix instructions.
TURING = {
    (2, 64): _plan((32, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    (2, 128): _plan((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    (2, 256): _plan((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    (4, 64): _plan((32, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 128): _plan((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    (4, 256): _plan((16, 16, 4, 1), (8, 16, 4, 1), (16, 8, 4, 1)),
}


def choose(q: Tensor, v: Tensor, extras: bool = False) -> Plan:
    """The tiles for these tensors on their GPU. Lengths play no part, so none forces a compile.

    `extras` is whether there is a mask, ALiBi, a softcap or dropout.
    """
    gpu, key = runtime.target(q.get_device()), (q.element_size(), _padded_dim(q, v))
    if gpu.capability == 90:
        return HOPPER_EXTRAS[key] if extras else HOPPER[key]
    if gpu.shared_memory < runtime.SHARED_MEMORY[86]:
        return TURING[key]
    return AMPERE_EXTRAS[key] if extras else AMPERE[key]


def for_decoding(q: Tensor, v: Tensor, rows: int) -> Tiles:
    """The tiles for this many stacked queries. What counts is how many bytes are on their way."""
    gpu, row_bytes = runtime.target(q.device), q.element_size() * _padded_dim(q, v)
    if gpu.shared_memory < runtime.SHARED_MEMORY[86]:
        return Tiles(16, 32 if row_bytes <= 256 else 16, 4, 1)
    block_q = 16 if rows <= 16 or row_bytes > 256 else 64
    return Tiles(block_q, 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16, 4, 3)


def precision(q: Tensor, v: Tensor) -> str:
    """How `tl.dot` multiplies float32: in TF32 only where torch's own setting allows it."""
    if q.dtype != torch.float32 or runtime.mode() is not runtime.Mode.GPU:
        return "ieee"
    if runtime.target(q.device).capability < 80:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    # "bf16x6" splits each float32 into three bfloat16s, which between them keep all 24 bits.
    # Tensor cores then do six products in less time than ordinary cores do one. At the largest
    # head dimensions the pieces overflow the registers, and a compile takes most of a minute.
    return "bf16x6" if _padded_dim(q, v) <= 128 else "ieee"


def _padded_dim(q: Tensor, v: Tensor) -> int:
    head_dim = max(q.size(3), v.size(3))
    return 64 if head_dim <= 64 else 128 if head_dim <= 128 else 256
