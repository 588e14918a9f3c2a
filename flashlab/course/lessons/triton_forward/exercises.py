"""Exercises for lesson 08."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.attention.naive import naive_attention
from flashlab.course.common import cases
from flashlab.course.common.cases import Arguments
from flashlab.course.common.kernel_cases import (
    HELPERS,
    Pose,
    case,
    large_scores,
    large_totals,
    long_heads,
    ragged,
    several_heads,
    under_a_mask,
    whole_tiles,
)
from flashlab.course.common.kernel_rules import (
    in_tiles,
    loads_at_most,
    no_quadratic_buffer,
    reads_in_place,
    skips_hidden_tiles,
    traffic_under,
)
from flashlab.course.exercise import Exercise, Mistake, Rule, Rung

_LOOP, _EDGE = "Step 1: the key loop", "Step 2: the ragged edge"
_HEADS, _CAUSAL = "Step 3: heads", "Step 4: the causal mask"


def _one_head(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return q[0, 0], k[0, 0], v[0, 0]


def _unmasked(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return q, k, v


def _with_flag(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return q, k, v, causal


def _by_columns(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return tuple(x.mT.contiguous().mT for x in (q, k, v))


def _whole_tiles(pose: Pose) -> list[Rung]:
    return [
        *whole_tiles(pose),
        large_totals(lambda q, k, v, do: (*pose(q, k, v, False), 16, 16)),
        large_scores(case, pose, 16, 16),
    ]


def _up_to_heads(pose: Pose) -> list[Rung]:
    return [
        *_whole_tiles(pose),
        *ragged(pose, _EDGE),
        *several_heads(pose, _HEADS),
    ]


def _fused_in_one_head(pose: Pose) -> list[Rule]:
    make = long_heads(pose, heads=1)
    return [in_tiles(make, 3, "block of queries"), no_quadratic_buffer(make)]


def _fused(pose: Pose) -> list[Rule]:
    """One head comes first, so that an answer that cannot do two yet is judged as well."""
    every_head = in_tiles(long_heads(pose), 6, "block of queries of each head")
    return [*_fused_in_one_head(pose), every_head]


def _far_below() -> tuple[Any, ...]:
    """Scores so far apart that every weight is exactly 0 or 1, which any precision gets right."""
    q, k = torch.zeros(2, 1, 1, 6, 16)
    q[..., 0], k[..., 0] = 4, -1e20 * torch.tensor([5.0, 6, 3, 4, 1, 2])
    return q, k, torch.randn(1, 1, 6, 16), True, 16, 16


def _shared(batch: int, heads: int, n_q: int, n_k: int, **options: Any) -> Arguments:
    def pose(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
        return q, k[:, 0].contiguous(), v[:, 0].contiguous()

    return case(pose, n_q, n_k, heads=(batch, heads), blocks=(), **options)


def _from_one_projection() -> tuple[Any, ...]:
    q, k, v = torch.randn(2, 18, 3, 2, 24).permute(2, 0, 3, 1, 4)  # each (2, 2, 18, 24)
    return q, k, v, 16, 32


def _three_layouts() -> tuple[Any, ...]:
    q = torch.randn(2, 2, 24, 5).mT
    k = torch.randn(2, 1, 18, 24).expand(2, 2, 18, 24)
    v = torch.randn(2, 2, 40, 48)[:, :, 3:21, ::2]
    return q, k, v, 16, 32


def _features_by_block(q: Tensor, k: Tensor, v: Tensor, block_q: int, block_k: int) -> Any:
    unseen = torch.arange(q.shape[-1]) >= block_k
    o, lse = cases.forward(q.masked_fill(unseen, 0), k, v)
    return o.masked_fill(unseen, torch.nan), lse  # as is all that no program stores


def _stack_masked(q: Tensor, k: Tensor, v: Tensor, n_q: int) -> Tensor:
    rows, n_k = q.flatten(1, 2), k.shape[1]
    mask = torch.ones(rows.shape[1], n_k, dtype=torch.bool).tril(n_k - n_q)
    return naive_attention(rows, k, v, mask=mask).view(q.shape)


_exercise = partial(Exercise, lesson="08_triton_forward", triton=True)
_forward_pass = partial(_exercise, **cases.FORWARD_PASS)

EXERCISES = (
    _forward_pass(
        name="triton_key_loop",
        section=_LOOP,
        points=2,
        ladder=_whole_tiles(_one_head),
        rules=_fused_in_one_head(_one_head),
        hints=(
            "Write the body of lesson 04's outer loop. Its i is tl.program_id(0) * block_q.",
            "x[rows, :] is tl.load(x_ptr + rows[:, None] * d + dims[None, :]), where dims is "
            "tl.arange(0, d). lse has one number for each row, so its offsets are just rows.",
            "Start m, l and acc as float32 with tl.full and tl.zeros. Before the second product, "
            "round the weights with p.to(v_tile.dtype).",
        ),
    ),
    _forward_pass(
        name="triton_ragged_heads",
        section=_EDGE,
        points=2,
        ladder=_up_to_heads(_unmasked),
        rules=_fused(_unmasked),
        hints=(
            "Take the edges first. Every load and every store needs a mask, that of lse too.",
            "A mask on a load protects memory, and does nothing to the softmax. Set the scores "
            "of keys past the end to -inf before you take the maximum.",
            "Then add to each pointer the size of one head of its tensor, times the head's "
            "number. That size is n_q * d for q and o, n_k * d for k and v, and n_q for lse.",
        ),
    ),
    _exercise(
        name="triton_forward",
        section=_CAUSAL,
        points=4,
        parameters=("q", "k", "v", "causal", "block_q", "block_k"),
        returns=("o", "lse"),
        reference=lambda q, k, v, causal, *blocks: cases.forward(q, k, v, causal),
        may_call=HELPERS,
        ladder=[
            *_up_to_heads(_with_flag),
            *under_a_mask(_with_flag, _CAUSAL),
            Rung("scores below -1e20", _far_below),
        ],
        rules=[*_fused(_with_flag), skips_hidden_tiles(_with_flag)],
        hints=(
            "Go in the lesson's order, and check after each step: the check climbs the same "
            "steps, and says how far you got. The launcher makes its inputs contiguous, allocates "
            "o and a float32 lse, and works out the grid.",
            "Make causal a tl.constexpr. It changes two things: the mask on the scores, and "
            "where the key loop stops. Both need the offset n_k - n_q.",
            "For rows that see nothing, subtract 0 where m_new is -inf, and divide by 1 where l "
            "is 0. tl.where does both.",
        ),
    ),
    _forward_pass(
        name="fix_square_forward",
        section=_LOOP,
        points=3,
        may_call=HELPERS,
        ladder=_up_to_heads(_unmasked),
        rules=_fused(_unmasked),
        mistakes=[
            Mistake(
                "a row's features are counted up to block_k, which covers them only when that "
                "equals d",
                _features_by_block,
            )
        ],
        head_start=3,
        hints=(
            "List the sizes in the test: n_q, n_k, d, block_q, block_k, batch and heads. Which are "
            "equal? Change one at a time.",
            "For each tl.arange, say aloud what it counts. For each pointer, say how many numbers "
            "one head of its tensor holds. Then ask what the launcher assumes about strides.",
        ),
    ),
    _exercise(
        name="shared_keys_forward",
        section="What crosses to the chip",
        points=5,
        parameters=("q", "k", "v"),
        returns=("o",),
        reference=lambda q, k, v: cases.forward(q, k[:, None], v[:, None], causal=True)[0],
        may_call=HELPERS,
        ladder=[
            Rung("one head and one query", _shared(1, 1, 1, 16)),
            Rung("one head and five queries", _shared(1, 1, 5, 20)),
            Rung("three heads and one query", _shared(1, 3, 1, 20)),
            Rung("three heads and five queries", _shared(1, 3, 5, 20)),
            Rung("a batch", _shared(2, 3, 5, 20, d=32)),
            Rung("several blocks of keys and scores near -120", _shared(1, 2, 3, 150, near=-120)),
            Rung(
                "scores that fall from +100 to -100",
                _shared(1, 1, 3, 80, near=100, negated=slice(64, None)),
            ),
            Rung("more queries than one block holds", _shared(1, 3, 43, 70)),
            Rung("float16", _shared(1, 2, 3, 20, dtype=torch.float16)),
            large_totals(lambda q, k, v, do: (q, k[:, 0], v[:, 0])),
            large_scores(_shared, 1, 2, 3, 20),
        ],
        rules=[
            loads_at_most(64 * 16, _shared(1, 8, 16, 128), "The chip holds 64 rows at a time."),
            no_quadratic_buffer(_shared(1, 1, 64, 128)),
            traffic_under(
                96 * 1024,
                _shared(2, 8, 8, 256),
                "How many programs load each key, and how many queries does each load serve?",
            ),
        ],
        mistakes=[
            Mistake(
                "the mask goes by a row's place in the stack of heads, so later heads see the "
                "future",
                lambda q, k, v: _stack_masked(q, k, v, q.shape[2]),
                _CAUSAL,
            ),
            Mistake(
                "the stack of heads is masked as one long sequence, so earlier heads see too "
                "little",
                lambda q, k, v: _stack_masked(q, k, v, q.shape[1] * q.shape[2]),
                _CAUSAL,
            ),
        ],
        hints=(
            "Work out what q, k, v and o come to if each crosses once. How many times can you "
            "afford to read k and v? Would a larger block_q help a head that has 8 queries?",
            "The rows of a tile need only share their keys. They need not come from one head. "
            "In memory, one batch entry of q is already a matrix with heads * n_q rows.",
            "Row r of that matrix is query r % n_q of its head. Use r for loading and storing, "
            "and r % n_q for the mask.",
        ),
    ),
    _forward_pass(
        name="strided_forward",
        section=_HEADS,
        points=5,
        ladder=[
            *_up_to_heads(_unmasked),
            Rung("a head dimension of 24", case(_unmasked, 18, 20, d=24)),
            Rung("a head dimension of 5", case(_unmasked, 3, 4, d=5)),
            Rung(
                "a batch that is not contiguous",
                case(_unmasked, 3, 4, heads=(2, 2), transposed=True),
            ),
            Rung("inputs stored column by column", case(_by_columns, 3, 4)),
            Rung("slices of one projection", _from_one_projection),
            Rung("a different layout for each input", _three_layouts),
        ],
        rules=[
            *_fused(_unmasked),
            reads_in_place(_from_one_projection),
            reads_in_place(_three_layouts),
        ],
        hints=(
            "x[b, h, r, c] is at b * s0 + h * s1 + r * s2 + c * s3, where (s0, s1, s2, s3) is "
            "x.stride(). So a program needs its batch entry and its head separately.",
            "Make tiles max(16, triton.next_power_of_2(d)) wide, and mask the columns as well as "
            "the rows. Columns of zeros add nothing to a dot product, so the scores need no more.",
            "Write one helper that loads a tile, given a pointer and strides, and use it three "
            "times. Allocate o with q.new_empty(q.shape), which is contiguous whatever q is.",
        ),
    ),
)
