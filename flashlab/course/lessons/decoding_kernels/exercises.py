"""Exercises for lesson 20."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.course.common.kernel_cases import HELPERS, large_scores
from flashlab.course.common.kernel_rules import launcher_only_prepares
from flashlab.course.exercise import Exercise, Mistake, Rung
from flashlab.course.lessons.decoding_kernels import references, rules
from flashlab.course.lessons.decoding_kernels.cases import (
    latents,
    packed,
    pages,
    parts,
    rotations,
    splits,
)

_SPLIT, _MERGE, _STACK = "The split kernel", "The merge kernel", "Rows that come free"
_PAGES, _BITS = "Through a page table", "The same bits in any batch"
_ROPE, _LATENT = "Positions as rotations", "One head for all: MLA"

_HALF = torch.float16
_WITH_MERGE = (*HELPERS, "merge_parts")
_DEALT = "query head h reads key head h % kv_heads, though a group's heads are neighbours"
_STACK_THEM = "Give one program all the query rows that share a key head, as the rows of one tile."


@dataclass(frozen=True, kw_only=True)
class _Partials(Exercise):
    """Its results are float32 whatever its inputs are, and its launcher is given."""

    @property
    def fixes_dtypes(self) -> bool:
        return False


def _latent_only(q: Tensor, cache: Tensor, lengths: Tensor, d_c: int, scale: float) -> Tensor:
    return references.mla_decode(q[..., :d_c], cache[..., :d_c], lengths, d_c, scale)


def _scaled_by_width(q: Tensor, cache: Tensor, lengths: Tensor, d_c: int, scale: float) -> Tensor:
    return references.mla_decode(q, cache, lengths, d_c, q.shape[2] ** -0.5)


def _rotary_unscaled(q: Tensor, cache: Tensor, lengths: Tensor, d_c: int, scale: float) -> Tensor:
    q = torch.cat([q[..., :d_c] * scale, q[..., d_c:]], -1)
    return references.mla_decode(q, cache, lengths, d_c, 1)


_LESSON: dict[str, Any] = {"lesson": "20_decoding_kernels", "triton": True}
_exercise = partial(Exercise, **_LESSON)

EXERCISES = (
    _Partials(
        **_LESSON,
        name="split_partials",
        section=_SPLIT,
        points=2,
        parameters=("q", "k", "v", "lengths", "split_size"),
        returns=("o_parts", "lse_parts"),
        reference=references.split_partials,
        may_call=HELPERS,
        ladder=[
            Rung("one split of one tile", splits([16], 16, 16)),
            Rung("two splits of two tiles", splits([64], 64, 32)),
            Rung(
                "splits that end inside a tile",
                splits([40], 40, 20),
                "A split's last tile runs on into the next split, whose keys must be masked too.",
            ),
            Rung("unused slots, and an empty split", splits([21], 50, 20)),
            Rung("a group of three heads", splits([20], 20, 16, 3)),
            Rung("two key heads", splits([20], 20, 16, 6, 2, d=32)),
            Rung("a batch", splits([19, 0, 5], 20, 16, 4, 2)),
            Rung("scores near -120", splits([5], 8, 8, near=-120)),
            Rung("scores that fall by 200", splits([32], 32, 32, near=100, turns_at=16)),
            Rung("scores that rise by 200", splits([32], 32, 32, near=-100, turns_at=20)),
            Rung("float16", splits([40], 40, 40, 2, dtype=_HALF)),
            large_scores(splits, [5], 8, 8),
        ],
        rules=[
            rules.reads_cache_once(splits([64], 64, 32, 4), (1, 2), _STACK_THEM),
            rules.shares_the_keys(splits([128], 128, 32), 4),
        ],
        mistakes=[
            Mistake(_DEALT, partial(references.split_partials, dealt=True)),
            Mistake(
                "the cache is read as if its heads came before its slots, as they do in the lesson",
                partial(references.split_partials, heads_first=True),
            ),
            Mistake(
                "a split stores acc without dividing it by l",
                partial(references.split_partials, undivided=True),
            ),
        ],
        hints=(
            "It is lesson 08's key loop, from start = split * split_size to the lesser of "
            "start + split_size and the text's length. Mask the loads and the scores by that stop.",
            "The tile's rows are heads: kv_head * group + tl.arange(0, 16), of which the first "
            "`group` are real. Slot j of a text starts at ((text * slots + j) * kv_heads + "
            "kv_head) * d.",
            "Head h's result for this split is number (text * heads + h) * splits + split. In an "
            "empty split l stays 0, so divide by 1 there. m is -inf, which makes lse right.",
        ),
    ),
    _exercise(
        name="merge_used_splits",
        section=_MERGE,
        points=2,
        parameters=("o_parts", "lse_parts", "counts"),
        returns=("o", "lse"),
        reference=references.merge_used_splits,
        may_call=HELPERS,
        ladder=[
            Rung("two splits", parts([2], 2)),
            Rung("three splits of three heads", parts([3], 3, 3, d=32)),
            Rung("splits that were never written", parts([3], 5)),
            Rung("a batch", parts([2, 5, 1], 5, 2)),
            Rung("a text with no splits", parts([0, 2], 3)),
            Rung("an lse near -120", parts([3], 5, near=-120)),
            Rung("seventy splits", parts([70], 72)),
            Rung("an lse that falls by 200", parts([70], 70, near=100, jump=-200)),
            Rung("an lse that rises by 200", parts([70], 70, near=-100, jump=200)),
        ],
        rules=[
            launcher_only_prepares(parts([3], 5)),
            rules.one_grid(parts([2], 3), parts([2, 3, 1], 3)),
        ],
        mistakes=[
            Mistake(
                "every split gets the same share, whatever its lse",
                partial(references.merge_used_splits, evenly=True),
            )
        ],
        hints=(
            "The merge is attention with one query: the splits' lse are its scores, and their "
            "outputs are its values. Give each head of each text a program.",
            "Mask both loads by the text's count. Let a missing lse load as -inf, and a missing "
            "output as 0. There is one row, so tl.sum(p[:, None] * o, 0) serves for tl.dot.",
            "Either load all the splits at once, or loop over blocks of them with m, l and acc. "
            "With a count of 0, keep -inf - -inf and 0 / 0 from happening.",
        ),
    ),
    _exercise(
        name="paged_drafts",
        section=_PAGES,
        points=4,
        parameters=("q", "k_pages", "v_pages", "table", "lengths"),
        returns=("o",),
        reference=references.paged_drafts,
        may_call=_WITH_MERGE,
        ladder=[
            Rung("one token and one page", pages([16], 16)),
            Rung("pages of 4", pages([16], 4, others=3)),
            Rung("pages of 3, the last not full", pages([20], 3, others=1)),
            Rung("pages of 24", pages([70], 24, others=1)),
            Rung("three new tokens", pages([18], 4, n_new=3), section=_STACK),
            Rung(
                "three new tokens and a group",
                pages([9], 4, 2, n_new=3),
                "Rows 0 to 2 are the first head's new tokens, and row 3 is the first token again.",
                _STACK,
            ),
            Rung("two key heads", pages([9], 4, 6, 2, n_new=2, d=32)),
            Rung("a batch", pages([9, 2, 21], 4, 4, 2, n_new=2)),
            Rung("forty rows that share a key head", pages([9], 4, 8, n_new=5), section=_STACK),
            Rung("scores near -120", pages([5], 4, n_new=2, near=-120)),
            Rung("scores that fall by 200", pages([70], 8, near=100, turns_at=16)),
            Rung("scores that rise by 200", pages([70], 8, near=-100, turns_at=66)),
            Rung("float16", pages([40], 8, 2, n_new=2, dtype=_HALF)),
            large_scores(pages, [5], 4),
        ],
        rules=[
            rules.reads_cache_once(pages([64], 16, 4, n_new=3), (1, 2), _STACK_THEM),
            rules.one_grid(pages([9], 4), pages([9, 2, 5], 4)),
        ],
        mistakes=[
            Mistake(
                "a tile's keys are all found from its first key's page, as if the pages were in "
                "order",
                partial(references.paged_drafts, block=16),
            ),
            Mistake(
                "every new token sees the new tokens after it",
                partial(references.paged_drafts, causal=False),
                _STACK,
            ),
            Mistake(
                "the mask goes by a row's place in the stack, so later heads see the future",
                partial(references.paged_drafts, by_row=True),
                _STACK,
            ),
            Mistake(_DEALT, partial(references.paged_drafts, dealt=True), _STACK),
        ],
        hints=(
            "Start with one new token. Every key of a tile looks up its own page, with one masked "
            "load from the table. An entry past the text's end must never become an address.",
            "In memory, the queries that share a key head are already a matrix of group * n_new "
            "rows. Round that up to a power of two, 16 or more, for the tile.",
            "Row r of that matrix is new token r % n_new. It sees the keys up to "
            "length - n_new + r % n_new, that one included.",
        ),
    ),
    _exercise(
        name="fix_packed_decode",
        section=_BITS,
        points=4,
        parameters=("q", "k", "v", "starts"),
        returns=("o",),
        reference=references.packed_decode,
        may_call=_WITH_MERGE,
        ladder=[
            Rung("one short text", packed([5])),
            Rung("one long text", packed([150], 3, d=32)),
            Rung("a batch", packed([5, 70, 1, 20])),
            Rung("scores near -120", packed([3, 20], near=-120)),
            Rung("scores that fall by 200", packed([70], near=100, turns_at=16)),
            Rung("scores that rise by 200", packed([70], near=-100, turns_at=40)),
            Rung("float16", packed([7, 40], 16, dtype=_HALF)),
            large_scores(packed, [3, 20]),
            Rung(
                "a text of 2,100 tokens",
                packed([2100]),
                "If the size of a split is fixed, their number must grow with the longest text.",
            ),
        ],
        rules=[
            rules.batch_invariant,
            rules.shares_the_keys(packed([512]), 4),
            rules.one_grid(packed([9]), packed([9, 2, 5])),
            rules.reads_cache_once(packed([160], 2), (1, 2), _STACK_THEM),
        ],
        hints=(
            "Take one text, and write down the tokens at which its splits and its tiles begin. "
            "Then list every quantity that those depend on. Which belong to another text?",
            "Try a neighbour of another length, on either side of it. Two of the faults are in "
            "the launcher. The one in the kernel needs a neighbour that comes first.",
            "The number of splits may depend on the batch, since an empty split changes nothing. "
            "Their size may not, nor the size of a tile, nor where a text's first tile begins.",
        ),
    ),
    _exercise(
        name="triton_rope",
        section=_ROPE,
        points=2,
        parameters=("x", "positions", "theta"),
        returns=("y",),
        reference=references.rope,
        may_call=HELPERS,
        ladder=[
            Rung("one pair", rotations([1], 1, 2, 2)),
            Rung("eight pairs", rotations([3], 1, 16, 16)),
            Rung("features that are not rotated", rotations([3], 1, 13, 8)),
            Rung("three heads", rotations([70], 3, 24, 8)),
            Rung("a batch", rotations([5, 0, 200], 2, 24, 8)),
            Rung(
                "float16 at position 3,001",
                rotations([3001], 2, 192, 64, _HALF),
                "float16 cannot hold 3,001, so the angle has to be worked out in float32.",
            ),
        ],
        rules=[
            launcher_only_prepares(rotations([3], 2, 24, 8)),
            rules.one_grid(rotations([3], 1, 8, 8), rotations([3, 1, 2], 2, 8, 8)),
        ],
        mistakes=[
            Mistake(
                "feature i is paired with feature i + d_r / 2, as in the lesson, and not with its "
                "neighbour",
                partial(references.rope, halves=True),
            ),
            Mistake("each pair turns clockwise", partial(references.rope, backwards=True)),
            Mistake(
                "a pair's second number is made from the first one after that has been rotated",
                partial(references.rope, reused=True),
            ),
        ],
        hints=(
            "Give each head of each text a program. It has two jobs: copy the first d - d_r "
            "features, under a mask, and rotate the rest.",
            "With i = tl.arange(0, d_r // 2), load the pairs' first numbers from d - d_r + 2 * i, "
            "and their second numbers from the places after those. Triton has tl.cos and tl.sin.",
        ),
    ),
    _exercise(
        name="mla_decode",
        section=_LATENT,
        points=5,
        parameters=("q", "cache", "lengths", "d_c", "scale"),
        returns=("o",),
        reference=references.mla_decode,
        may_call=_WITH_MERGE,
        ladder=[
            Rung("one head and sixteen tokens", latents([16], 16, 1)),
            Rung("seventy tokens, and unused slots", latents([70], 75, 1)),
            Rung("three heads and a wider rotary part", latents([20], 20, 3, 16, 32)),
            Rung("a batch", latents([5, 20, 1], 20, 3)),
            Rung("65 heads", latents([5, 3], 6, 65)),
            Rung("scores near -120", latents([5], 8, 2, near=-96)),
            Rung("scores that fall by 200", latents([70], 70, 1, near=80, turns_at=16)),
            Rung("scores that rise by 200", latents([70], 70, 1, near=-80, turns_at=66)),
            Rung("DeepSeek's sizes in float16", latents([40], 48, 128, 512, 64, dtype=_HALF)),
            large_scores(latents, [5], 8, 2),
        ],
        rules=[
            rules.reads_cache_once(
                latents([64], 64, 16, 128),
                (1,),
                "Load a tile of the cache once, and use it as the keys and the values of at least "
                "16 heads.",
            ),
            rules.multiplies_at_most(
                2 * 64 * 128 * (144 + 128),
                latents([128], 128, 64, 128),
                "A row of 144 numbers padded to 256 is nearly half zeros. Make the scores as the "
                "sum of two products, one for the latent part and one for the rotary part.",
            ),
            rules.one_grid(latents([5], 5, 1), latents([5, 2, 3], 5, 1)),
        ],
        mistakes=[
            Mistake("the rotary features are left out of the scores", _latent_only),
            Mistake("the scale is taken from the row's width, not as given", _scaled_by_width),
            Mistake("only the latent part of each score is scaled", _rotary_unscaled),
        ],
        hints=(
            "It is exercise 1 with one key head. A program takes a block of 16 heads of one text, "
            "and you need not split the keys.",
            "tl.arange needs a power of two, and d_c + d_r is not one. So load each row as two "
            "tiles, d_c and d_r wide, for the queries and the cache alike. Rows are d_c + d_r "
            "apart, so load_tile will not do.",
            "The scores are (tl.dot(q_c, c.T) + tl.dot(q_r, k_r.T)) * scale, and the values are c "
            "again. With d_c = 512, keep to 32 keys in a tile, to fit in shared memory.",
        ),
    ),
)
