"""Exercises for lesson 19."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.course.common.kernel_cases import HELPERS, large_scores, large_totals
from flashlab.course.common.kernel_rules import in_tiles, no_quadratic_buffer
from flashlab.course.common.rules import through_autograd
from flashlab.course.exercise import Exercise, Mistake, Rung
from flashlab.course.lessons.programmable_attention import mask_cases as cases
from flashlab.course.lessons.programmable_attention import mistakes, rules
from flashlab.course.lessons.programmable_attention.mask_cases import (
    documents,
    finished,
    gated,
    keeping,
    to_classify,
    under,
    windowed,
)
from flashlab.course.lessons.programmable_attention.mistakes import KINDS, SINKS, TRANSPOSE, YOURS

_WALK = "Walking the lists"
_LISTS = (*HELPERS, "clamped", "list_bounds", "block_mask")
_HALF: dict[str, Any] = {"dtype": torch.float16}


def _classified(mask_mod: Any, arg: Any, n_q: int, n_k: int, *rest: Any) -> tuple[Tensor, int, int]:
    return cases.seen_by(mask_mod.fn.__name__, arg, n_q, n_k), rest[0], rest[1]


def _walked(q: Tensor, k: Tensor, v: Tensor, mask_mod: Any, arg: Any, *blocks: int) -> Any:
    seen = cases.seen_by(mask_mod.fn.__name__, arg, q.shape[-2], k.shape[-2])
    return cases.masked_forward(q, k, v, seen)


def _packed(label: str, *lengths: int, blocks: tuple[int, int] = (16, 16)) -> Rung:
    return Rung(label, lambda: (documents(*lengths), *blocks))


def _both_passes(
    answer: Any, q: Tensor, k: Tensor, v: Tensor, c: Tensor, do: Tensor | None, *options: Any
) -> Any:
    """`dc` is float32, and is judged in the precision of the products that it came from."""
    results = through_autograd(answer, q, k, v, do, *options, also=(c,))
    if do is None or results[-1] is None:
        return results
    return *results[:-1], results[-1].to(q.dtype)


def _forward_alone(answer: Any, *arguments: Any) -> Tensor:
    return _both_passes(answer, *arguments[:4], None, *arguments[5:]).detach()


_visits = partial(rules.visits_at_most, one_tile=windowed(99, 99, 16, 16))
_exercise = partial(Exercise, lesson="19_programmable_attention", triton=True)

EXERCISES = (
    _exercise(
        name="classify_tiles",
        section=KINDS,
        points=2,
        parameters=("mask_mod", "arg", "n_q", "n_k", "block_q", "block_k"),
        returns=("kinds",),
        reference=lambda *arguments: cases.kinds(*_classified(*arguments)),
        ladder=[
            Rung("a causal mask", to_classify("band", (99, 0), 32, 32)),
            Rung("every size different", to_classify("band", (60, 5), 96, 64, 32, 16)),
            Rung("one visible score inside a tile", to_classify("one_score", (21, 6), 32, 48)),
            Rung(
                "one hidden score inside a tile", to_classify("all_but_one_score", (5, 22), 32, 32)
            ),
            Rung("tiles that stick out", to_classify("band", (99, 99), 31, 47)),
            Rung("only the very last score visible", to_classify("one_score", (19, 40), 20, 41)),
            Rung("a visible score just past the end", to_classify("one_score", (20, 3), 20, 20)),
            Rung(
                "a function that ignores i",
                to_classify("kept_keys", lambda: keeping(48, (0, 20)), 32, 48),
                "What it returns has one row, and stands for block_q of them.",
            ),
            Rung(
                "a function that loads, in tiles that stick out",
                to_classify("same_document", lambda: documents(35, 6), 41, 41),
            ),
        ],
        mistakes=[
            *mistakes.of_kinds(_classified),
            Mistake("a tile is judged by its four corners", mistakes.by_corners),
            Mistake("queries and keys have changed places", mistakes.exchanged),
        ],
        tiles={},
        hints=(
            "Make a column of query positions and a row of key positions, and call mask_mod on "
            "them as you would call any helper. Then count the visible scores.",
            "Positions past the end need two things. They count as hidden, and mask_mod must not "
            "be given them, since it may load there. tl.minimum keeps a position inside.",
            "tl.sum(x) with no axis adds up a whole tile. Convert the booleans with "
            ".to(tl.int32) first, and store one number.",
        ),
    ),
    _exercise(
        name="walk_tiles",
        section=_WALK,
        points=3,
        parameters=("q", "k", "v", "mask_mod", "arg", "block_q", "block_k"),
        returns=("o", "lse"),
        reference=_walked,
        may_call=_LISTS,
        ladder=[
            Rung("one whole tile", under("band", (99, 99), 16, 16)),
            Rung("one partial tile", under("band", (99, 0), 16, 16)),
            Rung("a causal mask", under("band", (99, 0), 32, 32)),
            Rung(
                "a gap between the tiles of a list",
                under("kept_keys", lambda: keeping(64, (5, 9), (48, 64)), 16, 64),
            ),
            Rung("rows that see nothing in their first tile", under("band", (3, 0), 32, 32)),
            Rung("rows and blocks that see nothing at all", under("band", (2, 0), 40, 16)),
            Rung(
                "a function that loads, in tiles that stick out",
                under("same_document", lambda: documents(3, 17), 20, 20, near=-120),
            ),
            Rung(
                "scores that fall from +100 to -100",
                under("band", (99, 99), 16, 32, near=100, negated=slice(16, None)),
            ),
            Rung(
                "a batch of heads, and every size different",
                under("band", (30, 20), 40, 23, d=64, heads=(2, 2), blocks=(32, 16)),
            ),
            Rung("float16", under("band", (9, 2), 18, 20, **_HALF)),
            large_scores(under, "band", (9, 2), 18, 20),
        ],
        rules=[
            in_tiles(under("band", (99, 99), 32, 16), 2, "block of queries"),
            rules.visits_at_most(
                2,
                under("kept_keys", lambda: keeping(64, (5, 9), (48, 64)), 16, 64),
                under("band", (99, 99), 16, 16),
                "16 queries that see a few of the first keys and the last 16 of 64",
            ),
            rules.asks_only_about_partial_tiles,
        ],
        hints=(
            "Start from lesson 08's kernel, and change what the loop runs over. Its t goes through "
            "places in tiles, from starts[2 * block] up to starts[2 * block + 2].",
            "tiles[t] is the number of a block of keys, so cols begins at that times block_k. From "
            "t = starts[2 * block + 1] on, the tiles are partial. A plain if can test that.",
            "In a partial tile, hide what mask_mod hides and all that is past the end, and give "
            "mask_mod no position past the end. Keep both guards for a row that sees nothing.",
        ),
    ),
    _exercise(
        name="document_tiles",
        section=KINDS,
        points=4,
        parameters=("doc", "block_q", "block_k"),
        returns=("kinds",),
        reference=lambda doc, *blocks: cases.kinds(cases.seen_in(doc), *blocks),
        ladder=[
            _packed("one document", 48),
            _packed("documents that fill whole blocks", 32, 48),
            _packed("a boundary inside a block", 40, 40),
            _packed("boundaries one token from a block's edge", 17, 30, 34, 15),
            _packed("a document that ends one token short of a block's edge", 31, 33),
            _packed("several documents in one block", 3, 1, 5, 2, 9, 4, 40),
            _packed("longer blocks of queries", 70, 58, blocks=(32, 16)),
            _packed("longer blocks of keys", 38, 90, blocks=(16, 32)),
            _packed("tiles that stick out", 47),
            _packed("one token in the last block", 20, 13),
            _packed("unequal blocks that stick out", 5, 36, blocks=(16, 32)),
        ],
        rules=[rules.looks_at_few_scores],
        mistakes=[
            *mistakes.of_kinds(lambda doc, *blocks: (cases.seen_in(doc), *blocks)),
            Mistake("a query sees all of its document, the future too", mistakes.both_ways),
        ],
        tiles={},
        hints=(
            "Draw a tile below the diagonal. Which of its scores has its query and key closest "
            "together, and which furthest apart? What does each tell you about the others?",
            "It is whole if it lies inside the matrix, its last key is no later than its first "
            "query, and its first key and last query are of one document.",
            "It is empty if its first key comes after its last query, or its last key's document "
            "comes before its first query's. Keep a position inside doc before you load there.",
        ),
    ),
    _exercise(
        name="window_dk_dv",
        section=TRANSPOSE,
        points=4,
        parameters=("q", "k", "v", "lse", "do", "delta", "left", "right", "block_q", "block_k"),
        returns=("dk", "dv"),
        reference=cases.window_gradients,
        may_call=HELPERS,
        ladder=[
            Rung("a window that hides nothing", windowed(99, 99, 16, 16)),
            Rung("one tile", windowed(5, 2, 16, 16)),
            Rung("equal sides", windowed(4, 4, 32, 32)),
            Rung("a causal window", windowed(17, 0, 48, 48)),
            Rung("a window that looks ahead", windowed(0, 17, 48, 48)),
            Rung("short last blocks and scores near -120", windowed(6, 3, 20, 23, near=-120)),
            Rung("queries that see nothing", windowed(2, 1, 36, 10)),
            Rung("keys that nobody sees", windowed(2, 1, 10, 52, blocks=(16, 32))),
            Rung(
                "a batch of heads, and every size different",
                windowed(9, 3, 40, 23, d=64, heads=(2, 2), blocks=(32, 16)),
            ),
            large_totals(lambda q, k, v, do: (*cases.known(q, k, v, 99, 99, do), 16, 16)),
        ],
        rules=[
            in_tiles(windowed(4, 4, 32, 32), 2, "block of keys"),
            _visits(7, windowed(16, 0, 64, 64), what="64 tokens and left = 16"),
            _visits(7, windowed(0, 16, 64, 64), what="64 tokens and right = 16"),
            _visits(3, windowed(4, 0, 64, 20), what="left = 4 and a last block of only 4 keys"),
            _visits(1, windowed(2, 1, 10, 32), what="a block of keys that no query sees"),
            rules.needs_no_lists(windowed(4, 4, 32, 32)),
        ],
        mistakes=mistakes.WINDOW,
        hints=(
            "The window says which keys a query sees. Solve its two inequalities for i, to get "
            "the queries that see key j.",
            "The block's first key decides where the loop starts, and its last key where it "
            "stops. Keep both ends between 0 and n_q.",
            "The body is lesson 09's. Hide entries of p with tl.where after the exponential, "
            "which also clears the inf of a row whose lse is -inf, and of a key past the end.",
        ),
    ),
    _exercise(
        name="add_sinks",
        section=SINKS,
        points=4,
        parameters=("o", "lse", "do", "sinks", "block_q"),
        returns=("new_o", "dsinks"),
        reference=cases.with_sinks,
        may_call=HELPERS,
        ladder=[
            Rung("one block", finished(16)),
            Rung("two blocks", finished(64, block_q=32)),
            Rung("a short last block", finished(20, d=32)),
            Rung("three heads", finished(16, heads=(1, 3))),
            Rung("a batch of heads", finished(20, heads=(2, 3))),
            Rung("lse and sinks near +120", finished(5, near=120, sinks_near=120)),
            Rung("a sink 200 above lse", finished(5, near=-100, sinks_near=100)),
            Rung("a sink 200 below lse", finished(5, near=100, sinks_near=-100)),
            Rung("rows that saw nothing", finished(5, empty=slice(2))),
            Rung(
                "large numbers in float16",
                finished(16, heads=(1, 2), size=300, sinks_near=-9, **_HALF),
                "do * o is too large for float16, though dsinks is not.",
            ),
            Rung(
                "blocks whose sums cancel in float16",
                cases.cancelling,
                "One program's sum is too large for float16, though dsinks is not.",
            ),
        ],
        mistakes=mistakes.OF_SINKS,
        tiles={"new_o": ("block_q",)},
        hints=(
            "The keys' terms add up to exp(lse), and the sink's is exp(sink). What share of the "
            "row is left for the keys? Write it with tl.sigmoid, so that nothing overflows.",
            "The lesson's formula for dsinks wants the sink's weight and delta, both with the "
            "sink in place. You have the keys' share, so you have both.",
            "Many programs add to one head's dsinks. Use tl.atomic_add on float32 zeros, or let "
            "each store its own sum and add those up in the launcher.",
        ),
    ),
    _exercise(
        name="ForgettingAttention",
        section=YOURS,
        points=12,
        parameters=("q", "k", "v", "c", "do", "doc", "block_q", "block_k"),
        returns=("o", "dq", "dk", "dv", "dc"),
        reference=cases.forgetting,
        call=_both_passes,
        call_forward=_forward_alone,
        may_call=(*_LISTS, "documents", "triton_delta"),
        ladder=[
            Rung("one tile and no forgetting", gated(16, forgetting=0)),
            Rung("one tile", gated(16)),
            Rung("a whole tile below the diagonal", gated(32, forgetting=0.05)),
            Rung("two documents", gated(21, 27)),
            Rung("a short last block and scores near -120", gated(3, 17, near=-120)),
            Rung(
                "gates that are nearly shut",
                gated(20, forgetting=8),
                "For a hidden key, c[i] - c[j] is large and positive.",
            ),
            Rung("every size different", gated(36, 5, d=64, blocks=(32, 16))),
            Rung("a batch of heads, not contiguous", gated(4, 5, heads=(2, 2), strided=True)),
            Rung("float16", gated(18, **_HALF)),
            large_scores(gated, 18, gradient=0),
        ],
        rules=[
            in_tiles(gated(32), 2, "block"),
            rules.visits_at_most(3, gated(16, 16, 16), gated(16), "three documents of 16 tokens"),
            no_quadratic_buffer(gated(16, 16, 16)),
        ],
        mistakes=mistakes.FORGETTING,
        tiles={"dc": ("block_k",)} | dict.fromkeys(("o", "dq"), ("block_q",)),
        hints=(
            "Get o first: it is exercise 2 with one more term in the scores. The check tries o on "
            "every case before it needs backward.",
            "The bias has a derivative of 1 by s, so dq, dk and dv need only the same term when "
            "p is rebuilt. The kernel that owns keys walks mask.by_key.",
            "c[t] is added to every score of row t, and taken from every score of column t. So "
            "dc[t] is a row's sum of ds less a column's. Work out a row's sum before you code it.",
        ),
    ),
)
