"""Lesson 16's checks, and what its prose says of the model and of the recorded run."""

import math
import re

import pytest
import torch

import flashlab
from flashlab.algorithms import tensorized
from flashlab.course.catalogue import find
from flashlab.measure import frontier
from flashlab.measure.frontier import IDEA_SHAPES, ONE_PRODUCT
from flashlab.softmax_ideas import BY_POLYNOMIAL, GAP, GROUP, SLACK, STRIDE, exp2_coefficients
from tests.course.helpers import (
    answer,
    define,
    marked,
    notebook,
    prose,
    share,
)

LESSON = "16_tensorized_softmax"

OUTGROWN = "(m - base > slack).any()"
CLAMP = "x = x.clamp(min=-127)"


BOTH = "both[..., -1]"
BY_ONE = [
    (f"if {OUTGROWN}:", f"to = torch.where({OUTGROWN}, m, base)\n        if True:"),
    ("(base - m)", "(base - to)"),
    ("acc, m\n", "acc, to\n"),
]
BITS = "((whole + 127) << 23).view(torch.float32)"


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("sums_by_matmul", [(BOTH, "p.sum(-1)")], "It uses sum"),
        ("sums_by_matmul", [(BOTH, "(p @ ones)[..., 0]")], "makes 2 matrix products"),
        (
            "sums_by_matmul",
            [("[v, ones]", "[v]"), (f"both[..., :-1], {BOTH}", "both, sum(p.unbind(-1))")],
            "no room for the sums",
        ),
        ("lazy_totals", BY_ONE, "Multiplying by 1"),
        ("lazy_totals", [("= l + p", "= l * (base - base).exp2() + p")], "It rescales l"),
        ("lazy_totals", [("= l + p", "= l.mul_(1) + p")], "It rescales l"),
        ("lazy_totals", [("m = base =", "scores.amax(-1); m = base =")], "more than one block"),
        ("fix_fast_exp2", [(BITS, "whole.exp2() * (x > -127)")], "It uses exp2"),
        ("fix_fast_exp2", [(BITS, "2.0**whole * (x > -127)")], "It uses pow"),
        ("fold_lse", [("rest.to(q.dtype)", "rest")], "q_wide has dtype torch.float32"),
        ("fold_lse", [("range(3)", "range(17)")], "at most 20"),
        ("fold_lse", [("[k, minus_ones]", "[k]")], "k_wide has 4"),
        ("fold_lse", [("minus_ones], -1)", "minus_ones], -1).mT")], "k_wide should be"),
    ],
)
def test_missing_the_point_earns_nothing(name, edits, message):
    verdict, earned = marked(name, answer(LESSON, name, *edits))
    assert message in verdict.message
    assert earned == 0


@pytest.mark.parametrize(
    ("edit", "rung", "words"),
    [
        ((BITS, f"{BITS} * (x > -100)"), "x from -125 to 0", "Many small weights"),
        ((BITS, f"({BITS} + (x < -126) * 1e-30)"), "x from -300 to -125", "from 0 to 1e-37"),
        ((BITS, f"({BITS} - (x < -126) * 1e-37)"), "x from -300 to -125", "from 0 to 1e-37"),
        (("-127", "-126"), "hidden keys", "must be exactly 0"),
    ],
)
def test_a_wrong_small_weight_is_a_wrong_value(edit, rung, words):
    message = marked("fix_fast_exp2", answer(LESSON, "fix_fast_exp2", edit))[0].message
    assert f"wrong with {rung}." in message
    assert words in message


@pytest.mark.parametrize(
    ("name", "edit", "earned"),
    [
        ("guarded_maximum", ("own.isfinite() & ", ""), 6 / 11),
        ("lazy_totals", (".any()", ".all()"), 5 / 9),
        ("fix_fast_exp2", (CLAMP, "pass"), 2 / 4),
        ("fix_fast_exp2", (BITS, "whole.exp2()"), 0),  # wrong only at -inf, but by the wrong road
        ("fold_lse", ("range(3)", "range(2)"), 4 / 5),
    ],
)
def test_a_partly_right_answer_earns_its_rungs(name, edit, earned):
    assert share(name, edit) == earned


def test_the_bug_hunts_code_has_the_faults_that_the_solution_describes():
    faulty = answer(LESSON, "fix_fast_exp2").__globals__["fast_exp2"]
    verdict, earned = marked("fix_fast_exp2", faulty)
    assert "numbers down to -1" in verdict.message
    assert (verdict.climbed, earned) == (find("fix_fast_exp2").head_start, 0)
    slight, ruinous, hidden = faulty(torch.tensor([-0.9, -130, -math.inf])).tolist()
    assert 0.01 < abs(slight / 2**-0.9 - 1) < 0.025
    assert ruinous == pytest.approx(-(2.0**126), rel=1e-5)
    assert not math.isfinite(hidden)


def test_the_statements_examples():
    def close(got, *right):
        torch.testing.assert_close(list(got), [torch.tensor(x) for x in right])

    m = torch.tensor([2, -math.inf, 5, 0, 9, 8, 1])
    close([answer(LESSON, "guarded_maximum")(m, 3, 7)], [5.0, 5, 5, 0, 9, 8, 1])
    row, values = torch.tensor([[2.0, 1, 5, 3]]), torch.tensor([[10.0], [20], [30], [40]])
    close(answer(LESSON, "lazy_totals")(row, values, 8, 2), [2.0], [11.5], [[340.0]])
    close(answer(LESSON, "lazy_totals")(row, values, 2, 2), [5.0], [1.4375], [[42.5]])


def from_the_lesson(name, **given):
    (cell,) = (c for c in notebook("notebooks", LESSON).cells if f"def {name}(" in c.source)
    return define(cell.source.split("\n\n\n")[0], {"torch": torch, **given})[name]


def test_the_lesson_quotes_the_packages_constants():
    assert (GROUP, GAP, SLACK, BY_POLYNOMIAL / STRIDE) == (16, 7, 8, 1 / 4)


def test_the_lesson_quotes_the_packages_cubic():
    text = prose("notebooks", LESSON)
    assert re.findall(r"0\.\d{4}", text[text.index(r"2^f \approx") :])[:4] == [
        f"{coefficient:.4f}" for coefficient in exp2_coefficients(3)
    ]


def test_what_the_lesson_says_to_try_with_its_model():
    cycles = from_the_lesson("cycles", plain_cycles=from_the_lesson("plain_cycles"))

    def pace(*arguments, **ideas):
        return max(cycles(*arguments, **ideas).values())

    by_share = [pace(64, 2, polynomial=n / 8) for n in range(9)]
    assert min(by_share) == by_share[2] < by_share[0] == 512 < by_share[8] == 864
    relieved = cycles(64, 2, True, True, 2 / 8)
    assert max(relieved.values()) == relieved["exponential units"] < by_share[2]
    for d in (64, 128):
        assert pace(d, matmul_sum=True) == pace(d) + 32
        assert min(pace(d, lazy=True, polynomial=n / 8) for n in range(9)) == pace(d)


def test_the_lessons_lazy_bases_are_the_exercises():
    tops = torch.randn(5, 40, generator=torch.Generator().manual_seed(0)) + torch.arange(40)
    base, _, _ = find("lazy_totals").reference(tops, torch.ones(40, 1), 8, 1)
    assert torch.equal(from_the_lesson("lazy_bases")(tops, 8)[:, -1], base)


def test_inputs_like_the_lessons_set_off_the_guard_and_the_vote():
    q, k = torch.randn(2, 200, 32, generator=torch.Generator().manual_seed(0))
    for width, expected in (1, False), (12, True):
        scores = width * q[-64:] @ k[:128].T * 32**-0.5 / math.log(2)
        first, m = scores[:, :64].amax(-1), scores.amax(-1)
        assert bool((m - first > SLACK).any()) == expected
        assert (len(tensorized.shared_maximum(m, GAP).unique()) > 64 // GROUP) == expected


def test_an_unguarded_row_that_vanishes_comes_out_as_zeros():
    q, k = torch.tensor([[0.0], [-26 * math.log(2)]]).half(), torch.ones(4, 1).half()
    assert flashlab.tensorized_attention(q, k, k, guard=False).tolist() == [[1], [0]]


RUN = frontier.recorded()
NOISE = [max(t.rounds) / min(t.rounds) - 1 for t in (RUN.timing("none", s) for s in IDEA_SHAPES)]


def gains(idea, width=None, over="none"):
    return [RUN.speedup(idea, over, s) - 1 for s in IDEA_SHAPES if width in (None, s.head_dim)]


def clear_of_the_band(idea):
    """The shapes on which all the idea's rounds are ahead of the plain kernel's, and behind."""
    rounds = {
        s[:2]: (RUN.timing(idea, s).rounds, RUN.timing("none", s).rounds) for s in IDEA_SHAPES
    }
    return (
        [shape for shape, (its, plain) in rounds.items() if max(its) < min(plain)],
        [shape for shape, (its, plain) in rounds.items() if min(its) > max(plain)],
    )


def test_which_rounds_the_lesson_says_are_clear_of_the_band():
    every = [shape[:2] for shape in IDEA_SHAPES]
    for idea in ("rescale by matmul", ONE_PRODUCT, "all four"):
        assert clear_of_the_band(idea) == ([], every)
    assert clear_of_the_band("lazy rescale") == ([], every)
    assert clear_of_the_band("row sum by matmul") == (every[2:], every[:2])
    assert clear_of_the_band("polynomial exp2") == ([], every[:2])


def test_what_the_lesson_says_of_the_recorded_speeds():
    def percents(idea):
        return [round(100 * gain) for gain in gains(idea)]

    assert "H200" in RUN.card
    assert round(max(NOISE), 2) == 0.01
    assert percents("row sum by matmul") == [-2, -2, 1, 1]
    assert percents("polynomial exp2") == [-4, -4, 0, 1]
    assert percents("lazy rescale")[:2] == [-4, -4]
    assert all(-0.62 < gain < -0.38 for gain in gains("rescale by matmul"))
    assert percents("lazy rescale")[2:] == [-25, -20]
    assert max(gains(ONE_PRODUCT) + gains("all four")) < -0.2
    assert min(gains("all four", over="rescale by matmul")) > 0.2
    assert {len({t.tiles for t in RUN.ideas if t.contender == idea}) for idea in RUN.loops} == {4}


def test_what_the_lesson_says_of_the_recorded_loops_and_errors():
    def more(idea, kind):
        return RUN.loops[idea][kind] - RUN.loops["none"][kind]

    assert "head dimension 128, 64 x 64, 4 warps" in RUN.method["loops"]
    assert 0 < more("row sum by matmul", "tensor core") <= 8
    assert round(more("row sum by matmul", "other") / 32) == -1
    assert 300 < more("rescale by matmul", "other") < 900
    assert more("rescale by matmul", "registers") > 64
    assert more(ONE_PRODUCT, "other") > 0
    assert RUN.loops["none"]["exp2"] == 32 + 2
    assert more("polynomial exp2", "exp2") == -32 / 4
    assert round(more("polynomial exp2", "other") / 8) == 9
    assert 40 < RUN.idea_errors[ONE_PRODUCT] / RUN.idea_errors["none"] < 60
    assert RUN.idea_errors[ONE_PRODUCT] == pytest.approx(0.013, rel=0.2)  # the imitation's


@pytest.mark.triton
def test_what_the_lesson_says_of_the_compiled_lazy_loop():
    import triton

    from flashlab.kernels.compile import compile_for
    from tools.recorders.frontier_runs import IDEA_TILES, describe, with_idea

    if not triton.__version__.startswith("3.6."):
        pytest.skip("the lesson speaks of Triton 3.6")
    assert RUN.versions["triton"].startswith("3.6.")
    (tiles,) = (t for t in IDEA_TILES if describe(t) == RUN.timing("none", IDEA_SHAPES[-1]).tiles)
    q = torch.empty(1, 16, 1024, 128, dtype=torch.bfloat16)
    plain, lazy = (
        "\n".join(compile_for(90, with_idea, idea, q, q, q, False, tiles)[0].main_loop())
        for idea in ("none", "lazy rescale")
    )
    assert plain.count("STS") == 0 < lazy.count("STS")  # stores to shared memory
    assert plain.count("DEPBAR") <= 2 < lazy.count("DEPBAR") == lazy.count("HGMMA")  # waits
