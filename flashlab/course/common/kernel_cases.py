"""Cases for attention kernels, at sizes that a GPU accepts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashlab.course.common.cases import Arguments, qkv
from flashlab.course.exercise import Rung

# Turns q, k and v of shape (batch, heads, length, head_dim), and `causal`, into the first arguments
# of an exercise. The two block sizes follow them.
Pose = Callable[[Tensor, Tensor, Tensor, bool], tuple[Any, ...]]

HELPERS = ("load_tile", "store_tile", "visible")  # of kernels/basic/tiles.py


def case(
    pose: Pose,
    n_q: int,
    n_k: int,
    *,
    d: int = 16,
    heads: tuple[int, int] = (1, 1),
    blocks: tuple[int, ...] = (16, 16),
    causal: bool = False,
    near: int = 0,
    negated: slice = slice(0),
    dtype: torch.dtype = torch.float32,
    transposed: bool = False,
) -> Arguments:
    """Random arguments whose scores are near `near`, or near `-near` for the `negated` keys."""

    def make() -> tuple[Any, ...]:
        q, k, v = (x.to(dtype) for x in qkv(n_q, n_k, d, batch=heads, near=near, negated=negated))
        arguments = (*pose(q, k, v, causal), *blocks)
        return tuple(map(_heads_inside, arguments)) if transposed else arguments

    return make


def _heads_inside(x: Any) -> Any:
    """The same numbers as a model lays them out, with a token's heads side by side.

    Only with several entries and several heads do those two axes fail to flatten into one.
    """
    return x.transpose(1, 2).contiguous().transpose(1, 2) if isinstance(x, Tensor) else x


def whole_tiles(pose: Pose) -> list[Rung]:
    """The first rungs: one head, no mask, and lengths that are multiples of the blocks."""
    return [
        Rung("one tile", case(pose, 16, 16)),
        Rung("two blocks of queries", case(pose, 32, 16)),
        Rung("two blocks of keys", case(pose, 16, 32)),
        Rung("every size different", case(pose, 96, 48, d=64, blocks=(32, 16))),
        Rung("scores near -120", case(pose, 16, 16, near=-120)),
        Rung(
            "scores that fall from +100 to -100",
            case(pose, 16, 32, near=100, negated=slice(16, None)),
        ),
        Rung(
            "scores that rise by 200 inside a tile", case(pose, 16, 32, near=100, negated=slice(24))
        ),
        Rung("float16", case(pose, 16, 32, dtype=torch.float16)),
    ]


def large_totals(arguments: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Any, ...]]) -> Rung:
    """A float16 case, `arguments(q, k, v, do)`, that needs every running total in float32.

    The first and last of three blocks of 16 are twins, but for a large factor of opposite sign.
    Rounding p or ds treats both alike, so they still cancel. A rounded total loses the middle one.
    """

    def make() -> tuple[Any, ...]:
        q, k, v, do = inputs = torch.randn(4, 1, 1, 48, 16).half()
        inputs[..., 32:, :] = inputs[..., :16, :]
        do[..., :16, :] *= 512  # for dk and dv
        do[..., 32:, :] *= -512
        q[..., 0], k[..., :16, 0], k[..., 32:, 0] = 0, 1024, -1024  # for dq; no score sees it
        do[..., 1], v[..., 1] = 0, 30_000  # acc overflows float16; no gradient sees it
        return arguments(*(x.clone() for x in inputs))

    return Rung("large running totals in float16", make)


def large_scores(build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Rung:
    """For a forward pass. float32 has the range to hide a maximum that is a third too small."""
    return Rung(
        "scores near +50 in float16",
        build(*sizes, near=50, dtype=torch.float16, **options),
        "p overflows float16 unless the maximum is scaled just as the scores are.",
    )


def ragged(pose: Pose, section: str) -> list[Rung]:
    return [
        Rung("a short last block of queries", case(pose, 20, 16), section=section),
        Rung("a short last block of keys", case(pose, 16, 20), section=section),
        Rung("one query and three keys", case(pose, 1, 3), section=section),
        Rung(
            "a short last block of keys and scores near -120",
            case(pose, 5, 20, near=-120),
            section=section,
        ),
    ]


def several_heads(pose: Pose, section: str, *, layout_section: str = "") -> list[Rung]:
    return [
        Rung("two heads", case(pose, 16, 16, heads=(1, 2)), section=section),
        Rung(
            "two heads with more keys than queries",
            case(pose, 5, 12, heads=(1, 2)),
            section=section,
        ),
        Rung(
            "a batch of heads and unequal lengths", case(pose, 20, 7, heads=(2, 3)), section=section
        ),
        Rung(
            "inputs that are not contiguous",
            case(pose, 9, 12, heads=(2, 2), transposed=True),
            section=layout_section or section,
        ),
    ]


def under_a_mask(pose: Pose, section: str, *, bounds_section: str = "") -> list[Rung]:
    def rung(label: str, n_q: int, n_k: int, see: str = "", **options: Any) -> Rung:
        return Rung(label, case(pose, n_q, n_k, causal=True, **options), section=see or section)

    return [
        rung("one causal tile", 16, 16),
        rung("four causal tiles", 32, 32),
        rung("causal, with longer blocks of queries", 40, 40, bounds_section, blocks=(32, 16)),
        rung("causal, with longer blocks of keys", 40, 40, bounds_section, blocks=(16, 32)),
        rung("causal, with more keys than queries", 20, 45, bounds_section),
        rung("a hidden score 200 above the visible ones", 7, 7, near=-100, negated=slice(-1, None)),
        rung("rows that see nothing", 40, 20),
        rung("two causal heads in float16", 18, 17, heads=(1, 2), dtype=torch.float16),
        rung("a tile with one visible score", 17, 18, bounds_section),
    ]


def long_heads(pose: Pose, heads: int = 2) -> Arguments:
    """The case for rules: each head has 3 blocks of 32 queries and 2 blocks of 64 keys."""
    return case(pose, 96, 128, heads=(1, heads), blocks=(32, 64))
