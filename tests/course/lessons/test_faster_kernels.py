import dataclasses

import pytest
import torch

import flashlab
from flashlab.course.catalogue import find
from flashlab.course.checking.judge import judge
from flashlab.course.lessons.faster_kernels import budget
from tests.course import cheap_answers
from tests.course.helpers import edited, headings, hunted, marked
from tests.course.kernel_helpers import assert_fails_first_at

pytestmark = pytest.mark.triton


def said(name, fn):
    """Of an answer that is tried on one short case, and then held to the budget."""
    exercise = find(name)
    short = [rung for rung in exercise.ladder if "a batch of" in rung.label]
    return judge(dataclasses.replace(exercise, ladder=short), fn, compiling=False).message


@pytest.mark.slow
@pytest.mark.parametrize("name", cheap_answers.ANSWERS)
def test_a_cheap_answer_gets_the_verdict_that_it_was_timed_under(name):
    edits, refusal = cheap_answers.ANSWERS[name]
    assert (refusal or "passed") in said("FastAttention", edited("FastAttention", *edits))


def also(statement):
    return [("l = alpha * l +", f"{statement}; l = alpha * l +")]


BY_ENTRY = """    if len(q) > 1 and q.shape[2] > 99:
        each = [tuned_forward(q[b, None], k[b, None], v[b, None], causal) for b in range(len(q))]
        return each[0]
    q, k, v = q.c"""
V_BY_POINTER = [
    ("Q, K, V, O, lse,", "Q, K, v, O, lse,"),
    (
        "V.load([head, j, 0]).reshape(block_k, d)",
        "load_tile(V + head * n_k * d, j + tl.arange(0, block_k), n_k, d)",
    ),
]
BASE_E = [("exp2(dots * scale2 - base[:, None])", "exp(dots * scale - base[:, None] / LOG2_E)")]
ONE, TWO, THREE = "base_two_forward", "edge_masked_forward", "tuned_forward"
OVER_BUDGET = [
    pytest.param(ONE, BASE_E, "through tl.exp", marks=pytest.mark.ci),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            (ONE, [("p.to(v_tile.dtype), v_tile", "p, v_tile.to(p.dtype)")], "in float32"),
            (ONE, [("dots * scale2 -", "dots * scale * LOG2_E -")], "more than once"),
            (ONE, [("range(0, stop,", "range(0, n_k,")], "wholly masked"),
            (ONE, also("p = p + 0 * p"), "'other arithmetic'"),
            (ONE, also("p = tl.exp2(tl.log2(p))"), "'exponentials'"),
            (ONE, also("acc /= 1 + 0 * l[:, None]"), "divides a tile"),
            (ONE, [("    grid =", "    block_k = 32\n    grid =")], "never made a 32 by 16"),
            (TWO, [("if edge:", "if True:")], "240 of its 272 tiles"),
            (TWO, also("p = tl.where(p < 2, p, 2.0)"), "'compares and selects'"),
            (THREE, [("tl.num_programs(0) - 1 - ", "")], "1 tile, and the last has 8"),
            (THREE, V_BY_POINTER, "through pointers.\n    at: v_tile ="),
            (THREE, [("    q, k, v = q.c", BY_ENTRY)], "2 launches"),
        ]
    ),
]
DELTA = "tl.sum(load_tile(o_ptr + q_at, rows, n_q, d).to(tl.float32) * do_tile, 1)"


@pytest.mark.parametrize(("name", "edits", "words"), OVER_BUDGET)
def test_right_values_can_be_over_budget(name, edits, words):
    message = said(name, edited(name, *edits))
    assert "misses the point" in message
    assert words in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([("stop = tl.minimum(i + block_q, n_q) + (n_k - n_q)", "pass")], "wholly masked"),
        ([("- delta[", f"- {DELTA}[")], "had been loaded by the same program"),
        (
            [("for j in range(whole if edge else 0, stop if edge else whole, block_k):",
              "j = whole if edge else 0\n        while j < (stop if edge else whole):"),
             ("    store_tile(", "            j += block_k\n    store_tile(")],
            "Only a `for` loop is pipelined",
        ),
        (
            [("torch.empty_like(q)", "q.new_empty(q.shape, dtype=torch.float32)"),
             ("return dq", "return dq.to(q.dtype)")],
            "PyTorch's operations move",
        ),
    ],
)  # fmt: skip
def test_each_of_the_hunts_faults_is_enough_to_fail(edits, words):
    assert words in said("fix_slow_dq", edited("fix_slow_dq", *edits))


@pytest.mark.slow
def test_the_hunted_code_is_right_and_earns_nothing():
    verdict, share = marked("fix_slow_dq", hunted("fix_slow_dq"))
    assert "the values are right" in verdict.message
    assert share == 0


@pytest.mark.slow
def test_only_an_autotuners_first_config_is_held_to_the_budget():
    def tuned(*warps):
        configs = f"[triton.Config({{}}, num_warps=w, num_stages=2) for w in {warps}]"
        return edited(
            "tuned_forward",
            ("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"),
            ("num_warps=warps, num_stages=stages,", ""),
        )

    assert "passed" in said("tuned_forward", tuned(4, 2))
    assert "2 warps" in (message := said("tuned_forward", tuned(2, 4)))
    assert '"Change 6: tiles, warps and stages"' in message


def test_each_limit_points_to_a_heading_of_the_lesson():
    assert set(budget.SECTIONS.values()) <= set(headings("18_faster_kernels"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "label"),
    [
        ("base_two_forward", ("1) * scale2", "1)"), "scores that fall from +100 to -100"),
        ("edge_masked_forward", ("i + 1 +", "i + 2 +"), "a tile with one hidden score"),
        ("tuned_forward", ("i + 1 +", "i + 2 +"), "a tile with one hidden score"),
        ("lean_dk_dv", ("block_k - 1 -", "block_k - 2 -"), "a tile with one hidden score"),
        (
            "tuned_forward",  # flatten copies o, and the kernel fills the copy
            ("q, k, v = q.contiguous(), k.contiguous(), v.contiguous()", "pass"),
            "inputs that are not contiguous",
        ),
        ("FastAttention", ("do = do.contiguous()", "pass"), "inputs that are not contiguous"),
        ("tuned_forward", ("p.to(v_tile.dtype)", "p.to(tl.float16)"), "bfloat16"),
        ("FastAttention", ("ds.to(q_tile.dtype)", "ds.to(tl.float16)"), "bfloat16"),
    ],
)
def test_a_fault_with_no_name_is_caught_on_its_own_rung(name, edit, label):
    assert_fails_first_at(name, edit, label)


def test_the_statements_example():
    attention = edited("FastAttention")

    def both_passes(q, k, v):
        o = attention.apply(q, k, v.requires_grad_(), True)
        return o.detach(), torch.autograd.grad(o.sum(), v)[0]

    tokens = (x.cpu() for x in attention.forward.__globals__["tokens"]())
    o, dv = flashlab.trace(both_passes, *tokens).result
    assert o[0, 0, :, 0].tolist() == pytest.approx([10, 12.69, 28.9, 30.14], abs=0.02)
    assert dv[0, 0, 3].tolist() == pytest.approx([0.112] * 64, abs=1e-3)
