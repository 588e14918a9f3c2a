"""Exercises for lesson 21."""

from functools import partial
from typing import Any

import torch
from torch import inf

from flashlab.course.common.cases import Arguments
from flashlab.course.common.kernel_cases import HELPERS, large_scores, large_totals
from flashlab.course.common.kernel_rules import (
    launcher_only_prepares,
    loads_at_most,
    traffic_under,
)
from flashlab.course.exercise import Exercise, Mistake, Rule, Rung, Wrong
from flashlab.course.lessons.sparse_attention import formulas
from flashlab.course.lessons.sparse_attention.sparse_cases import (
    attending,
    indexing,
    keys,
    ranking,
    scoring,
)
from flashlab.tracing.trace import trace
from flashlab.workbench.spec import Answer

_SUMMARY, _SHARING = "A summary of each block", "Who shares a list?"
_CHOICE, _KERNEL, _FUTURE = "The whole choice", "The kernel", "The choice can see the future"


def _one_launch(make: Arguments) -> Rule:
    def rule(answer: Answer) -> None:
        if (launches := len(trace(answer, *make()).launches)) > 1:
            raise Wrong(f"It makes {launches} launches. Do all the queries in one.")

    return rule


def _all_three_blocks(*qkv_do: torch.Tensor) -> tuple[Any, ...]:
    return *qkv_do[:3], torch.arange(3, dtype=torch.int32).repeat(1, 1, 3, 1), 16, 16


def _leak(when: str, *steps: str) -> Mistake:
    return Mistake(when, partial(formulas.margins, leaks=steps))


_exercise = partial(Exercise, lesson="21_sparse_attention", triton=True, may_call=HELPERS)

EXERCISES = (
    _exercise(
        name="summarize_blocks",
        section=_SUMMARY,
        points=2,
        parameters=("k", "block_k"),
        returns=("means",),
        reference=formulas.means,
        ladder=[
            Rung("one block", keys(16)),
            Rung("three blocks", keys(48)),
            Rung("every size different", keys(24, 8, d=32)),
            Rung("a short last block", keys(37)),
            Rung("a batch of heads", keys(20, heads=(2, 3))),
            Rung("keys that are not contiguous", keys(20, heads=(2, 2), strided=True)),
            Rung("float16", keys(20, dtype=torch.float16)),
            Rung(
                "keys near 30,000 in float16",
                keys(20, near=30_000, dtype=torch.float16),
                "float16 ends at 65,504, and tl.sum adds in the dtype that it is given.",
            ),
        ],
        rules=[launcher_only_prepares(keys(37))],
        mistakes=[
            Mistake(
                "a short last block is divided by block_k, as if its padding were keys",
                partial(formulas.means, padding_counts=True),
            )
        ],
        hints=(
            "Give each block of each head a program. It loads one tile and stores one row.",
            "load_tile pads with zeros, which do a sum no harm. The block that starts at key j has "
            "tl.minimum(block_k, n_k - j) real keys. Widen the tile to float32 before the sum.",
        ),
    ),
    _exercise(
        name="score_blocks",
        section=_CHOICE,
        points=5,
        parameters=("q", "means", "own"),
        returns=("importance",),
        reference=formulas.importance,
        ladder=[
            Rung("one head and one query, in the last block", scoring([7], 8)),
            Rung("a query with blocks after it", scoring([5], 11)),
            Rung("a group of four heads", scoring([6], 9, group=4), section=_SHARING),
            Rung("three queries", scoring([4, 8, 6], 9, group=2, d=32)),
            Rung("queries in the first blocks", scoring([0, 1, 2, 3], 5, group=2)),
            Rung("a batch of key heads", scoring([5, 4], 7, group=4, heads=(2, 3))),
            Rung(
                "more blocks than one load holds",
                scoring([149, 3, 65, 64], 150, group=2),
                "A weight needs the lse of its whole row, which is known only after the last load.",
            ),
            Rung("scores near -120", scoring([6], 9, group=2, near=-120)),
            Rung(
                "scores that fall from +100 to -100",
                scoring([79], 80, near=100, negated=slice(64, None)),
            ),
            Rung(
                "scores that rise by 200",
                scoring([79, 60], 80, near=100, negated=slice(64)),
            ),
            Rung(
                "inputs that are not contiguous",
                scoring([4, 6], 7, group=2, heads=(2, 1), strided=True),
            ),
            Rung("float16", scoring([5, 9], 10, group=16, dtype=torch.float16)),
        ],
        rules=[
            launcher_only_prepares(scoring([5, 4], 7, group=2)),
            loads_at_most(
                64 * 16,
                scoring([149], 150, group=2),
                "Go through the means 64 at a time, or fewer.",
            ),
        ],
        mistakes=[
            Mistake(
                "the softmax takes in the query's own block, whose mean has later keys in it",
                partial(formulas.importance, ahead=1),
                _FUTURE,
            ),
            Mistake(
                "the softmax is over all the blocks, and the later ones are hidden only afterwards",
                partial(formulas.importance, ahead=1_000),
                _FUTURE,
            ),
            Mistake(
                "the scores are not scaled by d ** -0.5", partial(formulas.importance, scaled=False)
            ),
            Mistake(
                "the heads' scores are added before the softmax, and not their weights after it",
                partial(formulas.importance, sum_first=True),
            ),
            Mistake(
                "the heads' weights are averaged, and not added",
                partial(formulas.importance, averaged=True),
            ),
        ],
        hints=(
            "Give each query of each key head a program. Its tile has a row for each head of the "
            "group, and those rows are n_q * d apart in memory.",
            "Go through the means twice. The first loop is lesson 08's with no values, and gives "
            "each row's lse. The second rebuilds the weights as exp(scores - lse), as a backward "
            "pass does, and adds them up down the tile with tl.sum(p, 0).",
            "The first loop may stop at own. The second must store every block, so it goes to the "
            "end. Put in the +inf and then the -inf with tl.where, just before the store.",
        ),
    ),
    _exercise(
        name="top_blocks",
        section=_CHOICE,
        points=3,
        parameters=("importance", "count"),
        returns=("chosen",),
        reference=formulas.top,
        ladder=[
            Rung("the best of 8 blocks", ranking((1, 1, 1, 8), 1)),
            Rung("the best 3 of 8", ranking((1, 1, 1, 8), 3)),
            Rung("11 blocks, all below 0", ranking((1, 1, 1, 11), 4, times=-1)),
            Rung("a batch of rows", ranking((2, 3, 2, 7), 3)),
            Rung("three blocks at +inf", ranking((1, 1, 2, 9), 5, fixed={0: inf, 7: inf, 8: inf})),
            Rung("many ties", ranking((1, 1, 2, 12), 7, levels=3)),
            Rung(
                "too few blocks above -inf",
                ranking((1, 1, 2, 5), 4, fixed={0: -inf, 3: -inf, 4: -inf}),
                "Once only -inf is left, every further entry of the list is -1.",
            ),
            Rung("a list longer than the row", ranking((1, 1, 2, 3), 6)),
            Rung("blocks below -1e38", ranking((1, 1, 1, 5), 5, times=-1.5e38)),
            Rung("rows that are not contiguous", ranking((2, 2, 2, 6), 2, strided=True)),
            Rung("300 blocks", ranking((1, 1, 1, 300), 3, fixed={299: 3})),
        ],
        rules=[launcher_only_prepares(ranking((1, 1, 2, 8), 3))],
        mistakes=[
            Mistake("a tie goes to the later block", partial(formulas.top, later_wins=True)),
            Mistake(
                "every block that equals the best is struck out with it, so tied blocks are lost",
                partial(formulas.top, ties_dropped=True),
            ),
        ],
        hints=(
            "Give each row a program, and load all of it, padded with -inf to a power of two. "
            "Then repeat count times: find the best, store its number, and strike it out.",
            "tl.argmax(x, 0) gives the earliest of the largest entries. A kernel cannot assign to "
            "x[block], but tl.where(cols == block, -inf, x) does the same.",
        ),
    ),
    _exercise(
        name="attend_to_chosen",
        section=_KERNEL,
        points=5,
        parameters=("q", "k", "v", "chosen", "block_q", "block_k"),
        returns=("o",),
        reference=formulas.attention,
        ladder=[
            Rung("one query, and one block of three", attending(1, 48, [[1]], (1, 16))),
            Rung("one query, and three blocks of five", attending(1, 80, [[4, 0, 2]], (1, 16))),
            Rung("a list that ends in -1", attending(1, 64, [[2, 1, -1, -1, -1]], (1, 16))),
            Rung("a short last block of keys", attending(1, 37, [[2, 0]], (1, 16))),
            Rung("three queries, each with a list", attending(3, 40, [[2], [0], [1]], (1, 16))),
            Rung("16 queries that share a list", attending(16, 48, [[2, 0]]), section=_SHARING),
            Rung("two lists, the second for 5 queries", attending(21, 60, [[0, 2], [3, 1]])),
            Rung(
                "a group of four heads",
                attending(2, 40, [[2, 0], [1, 2]], (1, 16), group=4),
                section=_SHARING,
            ),
            Rung(
                "a group that shares lists, and every size different",
                attending(13, 100, [[2, 0, 3], [1, 2, 3]], (8, 32), group=2, d=64),
                section=_SHARING,
            ),
            Rung("a batch of key heads", attending(5, 64, 2, (4, 16), group=4, heads=(2, 2))),
            Rung(
                "a first block that some of its rows cannot see",
                attending(16, 40, [[2, 1]]),
                "Such a row's maximum is still -inf after that block, and -inf - -inf is NaN.",
            ),
            Rung("rows that read nothing", attending(32, 32, [[1, -1], [-1, -1]])),
            Rung("scores near -120", attending(5, 37, [[1, 2]], near=-120)),
            Rung(
                "scores that fall from +100 to -100",
                attending(2, 48, [[0, 2]], near=100, negated=slice(16, None)),
            ),
            Rung(
                "inputs that are not contiguous",
                attending(3, 40, [[2, 1], [1, 0]], (2, 16), group=2, heads=(2, 1), strided=True),
            ),
            Rung("float16", attending(8, 48, [[2, 0]], (8, 16), group=2, dtype=torch.float16)),
            large_scores(attending, 5, 37, [[1, 2]]),
            large_totals(_all_three_blocks),
        ],
        rules=[
            traffic_under(
                18 * 1024,
                attending(8, 256, 3, (4, 16), group=4),
                "Load only the blocks on a list, and each just once for all who share that list.",
            ),
            traffic_under(
                10 * 1024,
                attending(8, 256, [[3, -1, -1, -1], [9, -1, -1, -1]], (4, 16), group=4),
                "A -1 names no block, so load nothing for it, not even a block that you then mask.",
            ),
        ],
        mistakes=[
            Mistake(
                "every key of a listed block is seen, even one that comes after the query",
                partial(formulas.attention, offset=1_000),
            ),
            Mistake(
                "the mask lines up the first query with the first key, and not last with last",
                partial(formulas.attention, offset=0),
            ),
            Mistake(
                "query head h is given key head h % key_heads, and not h // group",
                partial(formulas.attention, interleaved=True),
                _SHARING,
            ),
        ],
        hints=(
            "Give each list a program, with a tile of group * block_q rows. If the list's first "
            "query is i, row r of the tile is query i + r % block_q of the group's head "
            "r // block_q. The head matters for the addresses of q and o, and not for the mask.",
            "Loop over the list's slots. Load one number, block, and the keys are "
            "block * block_k + tl.arange(0, block_k). load_tile does not guard against negative "
            "rows, so keep a -1 away from it.",
            "A list is in no particular order, so a row may see nothing in its first block, or in "
            "any. You need both of lesson 06's repairs: subtract 0 where m_new is -inf, and "
            "divide by 1 where l is 0.",
        ),
    ),
    _exercise(
        name="fix_block_margins",
        section=_FUTURE,
        points=3,
        parameters=("q", "w", "k", "block_k"),
        returns=("margins",),
        reference=formulas.margins,
        ladder=[
            Rung("one query", indexing(1, 48)),
            Rung("one query, and no score above 0", indexing(1, 37, heads=16, negative=True)),
            Rung("eight queries in one block", indexing(8, 32, rising=True)),
            Rung("queries in two blocks", indexing(12, 38)),
            Rung("as many queries as keys", indexing(18, 18, heads=8, negative=True)),
            Rung("every size different", indexing(7, 67, 32, heads=2, d=64)),
            Rung("inputs that are not contiguous", indexing(3, 18, strided=True)),
        ],
        rules=[launcher_only_prepares(indexing(3, 20)), _one_launch(indexing(3, 20))],
        mistakes=[
            _leak("a block's best score is taken over later keys too", "best"),
            Mistake(
                "a later key scores 0, and so is its block's best when the others are below 0",
                partial(formulas.margins, hidden=0),
            ),
            _leak("the mean is taken over later keys too", "total", "number"),
            _leak("later keys are in the total, though not in the number of keys", "total"),
            _leak("the total is divided by n_k, which counts the keys yet to come", "number"),
            _leak("every step takes in all n_k keys, later ones too", "best", "total", "number"),
        ],
        head_start=2,
        hints=(
            "Test it as the lesson does. Compare row i of a whole call with a call that has only "
            "query i, and only the keys up to its position.",
            "The last query sees all n_k keys, and the others see fewer. Go through every use of "
            "n_k, and ask whether it means the keys that exist, or the keys that this query sees.",
        ),
    ),
)
