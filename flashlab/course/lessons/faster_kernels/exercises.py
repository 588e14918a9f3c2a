"""Exercises for lesson 18."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.course.common import cases
from flashlab.course.common.kernel_cases import HELPERS, case, large_scores, large_totals
from flashlab.course.common.kernel_rules import in_tiles
from flashlab.course.common.rules import BOTH_PASSES
from flashlab.course.exercise import Exercise, Mistake, Rule, Rung
from flashlab.course.lessons.faster_kernels import budget as limits
from flashlab.course.lessons.faster_kernels.budget import budget, head_by_head

_BASE_2, _EDGES = limits.SECTIONS[limits.base_2], limits.SECTIONS[limits.masks_on_edges]
_HALF, _DESCRIPTORS = limits.SECTIONS[limits.half_precision], limits.SECTIONS[limits.descriptors]
_BACKWARD, _BUDGET = limits.SECTIONS[limits.no_transposed_weights], "A budget"

Pose = Callable[..., tuple[Any, ...]]  # as in `kernel_cases`, and it can also be given `do`


def _forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Any = None) -> tuple[Any, ...]:
    return q, k, v, causal


def _both_passes(q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Any = None) -> tuple[Any, ...]:
    return q, k, v, torch.randn_like(q) if do is None else do, causal


def _saved(q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Any = None) -> tuple[Any, ...]:
    """`(q, k, v, o, lse, do, causal)`."""
    o, lse = cases.forward(q.double(), k.double(), v.double(), causal)
    return q, k, v, o.to(q.dtype), lse.float(), torch.randn_like(q) if do is None else do, causal


def _with_delta(q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Any = None) -> tuple[Any, ...]:
    """`(q, k, v, lse, do, delta, causal)`."""
    o, lse = cases.forward(q.double(), k.double(), v.double(), causal)
    do = torch.randn_like(q) if do is None else do
    return q, k, v, lse.float(), do, (do * o).sum(-1).float(), causal


def _from_a_sum(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return q, k, v, q.new_ones(()).expand(q.shape), causal


def _in_given_blocks(pose: Pose) -> list[Rung]:
    """An offset of 14 or 15 puts a tile's corner just off the diagonal, or just on it."""

    def rung(label: str, n_q: int, n_k: int, **options: Any) -> Rung:
        return Rung(label, case(pose, n_q, n_k, **options))

    causal = partial(rung, causal=True)
    return [
        rung("one tile", 16, 16),
        rung("every size different", 32, 48, d=64, blocks=(32, 16)),
        rung("scores that fall from +100 to -100", 16, 32, near=100, negated=slice(16, None)),
        large_totals(lambda q, k, v, do: (*pose(q, k, v, False, do), 16, 16)),
        rung("short last blocks and scores near -120", 36, 20, near=-120, blocks=(32, 16)),
        rung("a batch of heads that is not contiguous", 5, 20, heads=(2, 2), transposed=True),
        causal("causal, with longer blocks of queries", 40, 40, blocks=(32, 16)),
        causal("causal, with longer blocks of keys", 40, 40, blocks=(16, 32)),
        causal("a tile with one hidden score", 20, 34),
        causal("a tile with one visible score", 17, 18),
        causal("a hidden score 200 above the visible ones", 7, 7, near=-100, negated=slice(6, 7)),
        causal("rows that see nothing", 40, 20),
    ]


def _in_own_blocks(pose: Pose, first_section: str = "") -> list[Rung]:
    """Offsets of 126 and 1 try the loops' bounds, for any blocks of up to 128."""

    def rung(label: str, n_q: int, n_k: int, section: str = "", **options: Any) -> Rung:
        usual = partial(case, pose, d=64, blocks=(), dtype=torch.float16)
        return Rung(label, usual(n_q, n_k, **options), section=section)

    causal = partial(rung, causal=True, section=_EDGES)
    return [
        rung("128 queries and keys", 128, 128, first_section),
        rung("d = 128, with ragged edges and scores near -120", 150, 70, _EDGES, d=128, near=-120),
        rung("scores that fall from +100 to -100", 9, 140, near=100, negated=slice(128, None)),
        rung("a batch of short heads", 5, 12, _DESCRIPTORS, heads=(2, 2)),
        rung("inputs that are not contiguous", 9, 7, _DESCRIPTORS, heads=(2, 2), transposed=True),
        causal("a tile with one visible score", 129, 130),
        causal("a tile with one hidden score", 30, 156),
        causal("rows that see nothing", 200, 60, d=128),
        rung("bfloat16", 9, 12, _HALF, dtype=torch.bfloat16),
    ]


def _blocks_of_64(pose: Pose) -> Pose:
    return lambda *arguments: (*pose(*arguments), 64, 64)


def _given_tiles(pose: Pose) -> Rule:
    return in_tiles(case(pose, 64, 32, d=64, blocks=(32, 16)), 2, "block")


def _lse_as(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """An answer whose lse is made of the largest score and the log of the sum, in this way."""

    def answer(q: Tensor, k: Tensor, v: Tensor, causal: bool, *blocks: int) -> Any:
        o, lse = cases.forward(q, k, v, causal)
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        if causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            scores = scores.masked_fill(~seen, -math.inf)
        m = scores.amax(-1)
        return o, torch.where(lse.isinf(), lse, combine(m, lse - m))

    return answer


_TWO_BASES = [
    Mistake(
        "lse adds the natural log of l to an m that is still in base 2",
        _lse_as(lambda m, log_l: m / math.log(2) + log_l),
        _BASE_2,
    ),
    Mistake(
        "lse adds the natural log of l to m, and only then leaves base 2",
        _lse_as(lambda m, log_l: m + log_l * math.log(2)),
        _BASE_2,
    ),
]
_LEAN = limits.half_precision, limits.base_2, limits.arithmetic, limits.settings

_exercise = partial(Exercise, lesson="18_faster_kernels", triton=True, may_call=HELPERS)
_forward_pass = partial(
    _exercise,
    returns=("o", "lse"),
    reference=lambda q, k, v, causal, *blocks: cases.forward(q, k, v, causal),
    mistakes=_TWO_BASES,
)
_OWN_BLOCKS: dict[str, Any] = BOTH_PASSES | {"parameters": ("q", "k", "v", "do", "causal")}
_FORWARD_IN_GIVEN_BLOCKS = *_in_given_blocks(_forward), large_scores(case, _forward, 16, 16)
_ONE_FORWARD_KERNEL = limits.products(2), limits.traffic(1), limits.launches(1), *_LEAN

EXERCISES = (
    _forward_pass(
        name="base_two_forward",
        section=_BASE_2,
        points=2,
        parameters=("q", "k", "v", "causal", "block_q", "block_k"),
        ladder=_FORWARD_IN_GIVEN_BLOCKS,
        rules=[_given_tiles(_forward), budget(_blocks_of_64(_forward), [64], *_ONE_FORWARD_KERNEL)],
        hints=(
            "Start from your kernel of lesson 08. Before the loop, multiply scale by LOG2_E. "
            "Every tl.exp then becomes tl.exp2.",
            "Keep m in base 2: it is the largest dot product so far, times the new scale. The "
            "two repairs for a row that sees nothing stay as they were.",
            "l is the same number in either base, and m is not. So lse is m / LOG2_E + tl.log(l).",
        ),
    ),
    _forward_pass(
        name="edge_masked_forward",
        section=_EDGES,
        points=3,
        parameters=("q", "k", "v", "causal", "block_q", "block_k"),
        ladder=_FORWARD_IN_GIVEN_BLOCKS,
        rules=[
            _given_tiles(_forward),
            budget(_blocks_of_64(_forward), [64], *_ONE_FORWARD_KERNEL, limits.masks_on_edges),
        ],
        hints=(
            "Find one number, whole, such that every row of the block sees every key before it. "
            "Which row sees the fewest? With no causal mask, what is it that ends the whole tiles?",
            "The block's first row sees i + 1 + n_k - n_q keys, or none if that is negative. "
            "Round that down to a multiple of block_k. With no causal mask, round n_k down.",
            "Run one loop from 0 to whole with no mask, and one from whole to your old stop with "
            "it. A loop over tl.static_range(2) around them saves writing the body twice.",
        ),
    ),
    _forward_pass(
        name="tuned_forward",
        section=_DESCRIPTORS,
        points=4,
        parameters=("q", "k", "v", "causal"),
        ladder=_in_own_blocks(_forward, _DESCRIPTORS),
        rules=[
            budget(
                _forward, [64, 128], *_ONE_FORWARD_KERNEL,
                limits.masks_on_edges, limits.descriptors, limits.longest_first,
            ),
            head_by_head(_forward),
        ],
        hints=(
            "Describe each tensor as (batch * heads, length, d), in blocks of [1, rows, d]. If "
            "the heads were run together, a short last block would reach into the next head.",
            "K.load([head, j, 0]) gives a tile of shape (1, block_k, d), which you .reshape. The "
            "indices must be 32-bit. To store, convert to O.dtype and reshape the other way.",
            "A descriptor's zeros keep you inside the tensor, and still get a score of 0, so the "
            "edge loop keeps its mask. Take i from tl.num_programs(0) - 1 - tl.program_id(0).",
        ),
    ),
    _exercise(
        name="lean_dk_dv",
        section=_BACKWARD,
        points=5,
        parameters=("q", "k", "v", "lse", "do", "delta", "causal", "block_q", "block_k"),
        returns=("dk", "dv"),
        reference=lambda q, k, v, lse, do, _, causal, *b: cases.backward(q, k, v, do, causal)[1:],
        ladder=_in_given_blocks(_with_delta),
        rules=[
            _given_tiles(_with_delta),
            budget(
                _blocks_of_64(_with_delta), [64], limits.no_transposed_weights,
                limits.products(4), limits.masks_on_edges, limits.traffic(2), limits.launches(1),
                *_LEAN,
            ),
        ],
        hints=(
            "Make the tile as tl.dot(k_tile, q_tile.T). Now lse and delta run along its rows, as "
            "lse[None, :], and the mask is turned too. The lse that you are given is in base e.",
            "Under a causal mask the edge comes first. A block of queries is whole once its first "
            "row sees this block's last key, j + block_k - 1. Round that row up to a block.",
            "Neither ragged edge needs a mask on p. A query past the end has do = 0 and "
            "delta = 0, and a key past the end spoils only its own row, which is never stored.",
        ),
    ),
    _exercise(
        name="fix_slow_dq",
        section=_BUDGET,
        points=4,
        parameters=("q", "k", "v", "o", "lse", "do", "causal", "block_q", "block_k"),
        returns=("dq",),
        reference=lambda q, k, v, o, lse, do, causal, *b: cases.backward(q, k, v, do, causal)[0],
        ladder=_in_given_blocks(_saved),
        rules=[
            _given_tiles(_saved),
            budget(
                _blocks_of_64(_saved), [64], limits.products(3), limits.traffic(1),
                limits.launches(1), limits.masks_on_edges, limits.no_transposed_weights, *_LEAN,
            ),
        ],
        hints=(
            "Profile it with a causal mask. Read the rows on wasted tiles and on what is loaded "
            "again, and the part about PyTorch's operations.",
            "Which lines of the loop give the same result at every step? And does dq need to "
            "start as zeros, or to be float32 in memory?",
            "The last fault shows in no count of work. Which kind of loop can the compiler not "
            "load ahead for, since it cannot tell how many steps are coming?",
        ),
    ),
    _exercise(
        name="FastAttention",
        section=_BUDGET,
        points=12,
        **_OWN_BLOCKS,
        ladder=[
            *_in_own_blocks(_both_passes),
            Rung(
                "the gradient of o.sum()",
                case(_from_a_sum, 5, 7, d=64, blocks=(), causal=True, dtype=torch.float16),
            ),
        ],
        rules=[
            budget(
                _both_passes, [64, 128], limits.products(9), limits.traffic(4, reads=2),
                limits.launches(4), limits.masks_on_edges, limits.no_transposed_weights,
                limits.descriptors, *_LEAN,
            ),
            head_by_head(_both_passes),
        ],
        hints=(
            "You have all three kernels, in exercises 3 to 5. Join them as in lesson 09, get the "
            "values right, and only then move the backward kernels to descriptors.",
            "The dq kernel already works out delta. Have it store that, and launch it first. Make "
            "do contiguous, since a descriptor cannot follow a stride of 0.",
            "Each kernel needs descriptors for its own blocks, and settings of its own. The dk "
            "and dv kernel holds two running totals, so at d = 128 it has the least room.",
        ),
    ),
)  # fmt: skip
