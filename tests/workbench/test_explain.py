"""A wrong answer is shown its first wrong step, and told only what its own numbers show."""

import re
from dataclasses import replace

import pytest
import torch

from flashlab.course.catalogue import find
from flashlab.course.checking.judge import judge
from flashlab.workbench.explaining import experiments, explain
from flashlab.workbench.spec import Case
from flashlab.workbench.verifying.account import locate
from flashlab.workbench.verifying.given import forward_spec
from tests.course.helpers import define, edited

# No name here is one of the course's.
FORWARD = """
import torch

def answer(a, b, c, tall, wide):
    out, logs = a.new_zeros(*a.shape[:-1], c.shape[-1]), a.new_zeros(a.shape[:-1])
    for r in range(0, a.shape[-2], tall):
        mine = a[..., r : r + tall, :] / a.shape[-1] ** 0.5
        peak = torch.full((*mine.shape[:-1], 1), -torch.inf)
        den, num = torch.zeros_like(peak), 0
        for t in range(0, b.shape[-2], wide):
            logits = mine @ b[..., t : t + wide, :].mT
            higher = torch.maximum(peak, logits.amax(-1, keepdim=True))
            fade = (peak - higher).exp()
            e = (logits - higher).exp()
            den = fade * den + e.sum(-1, keepdim=True)
            num = fade * num + e @ c[..., t : t + wide, :]
            peak = higher
        out[..., r : r + tall, :] = num / den
        logs[..., r : r + tall] = (peak + den.log())[..., 0]
    return out, logs
"""

KERNEL = """
import flashlab, torch
flashlab.setup(require_triton=True)
import triton, triton.language as tl

@triton.jit
def kernel(A, B, C, OUT, LOGS, n, m, D: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr):
    r, f = tl.program_id(0) * TALL + tl.arange(0, TALL), tl.arange(0, D)[None, :]
    mine = tl.load(A + r[:, None] * D + f)
    peak, den = tl.full([TALL], -float("inf"), tl.float32), tl.zeros([TALL], tl.float32)
    num = tl.zeros([TALL, D], tl.float32)
    for t in range(0, m, WIDE):
        at = (t + tl.arange(0, WIDE))[:, None] * D + f
        logits = tl.dot(mine, tl.load(B + at).T, input_precision="ieee") * D**-0.5
        higher = tl.maximum(peak, tl.max(logits, 1))
        fade, e = tl.exp(peak - higher), tl.exp(logits - higher[:, None])
        den = fade * den + tl.sum(e, 1)
        num = fade[:, None] * num + tl.dot(e.to(mine.dtype), tl.load(C + at),
                                           input_precision="ieee")
        peak = higher
    tl.store(OUT + r[:, None] * D + f, num / den[:, None])
    tl.store(LOGS + r, peak + tl.log(den))

def answer(a, b, c, tall, wide):
    out, logs = torch.zeros_like(a), torch.zeros(len(a), device=a.device)
    kernel[(len(a) // tall,)](a, b, c, out, logs, len(a), len(b), a.shape[1], tall, wide)
    return out, logs
"""


def spoiled(source, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return define(source, {"__name__": "__main__"})["answer"]


def said(*edits, case=0, name="tiled_forward"):
    return str(locate(find(name), spoiled(FORWARD, *edits), case))


def verdict(name, answer):
    return judge(find(name), answer, compiling=False)


def quoted(message):
    return re.findall(r"\n    (?:at: )?(.*)", message)


@pytest.fixture
def no_experiments(monkeypatch):
    """What the values show by themselves, as they must when no small change is enough."""
    monkeypatch.setattr(experiments.Experiments, "mends", lambda _: [])


def test_the_answer_that_is_spoiled_here_is_right():
    assert verdict("tiled_forward", spoiled(FORWARD)).status == "passed"


@pytest.mark.parametrize(
    ("old", "new", "case"),
    [
        ("den = fade * den +", "den = den +", 2),
        ("num = fade * num +", "num = num +", 2),
        ("(peak - higher).exp()", "(higher - peak).exp()", 0),
        ("(logits - higher).exp()", "(logits - higher).exp2()", 0),
        ("/ a.shape[-1] ** 0.5", "/ a.shape[-1]", 0),
        ("e.sum(-1, keepdim=True)", "e.sum(-2, keepdim=True).mT", 0),
        ("= num / den", "= num * den", 0),
        ("(peak + den.log())", "(peak + den.log2())", 0),
    ],
)
def test_the_values_alone_show_the_line_that_was_changed(old, new, case, no_experiments):
    assert new in quoted(said(old, new, case=case))[0]


@pytest.mark.parametrize(
    ("old", "new", "case"),
    [
        ("0, b.shape[-2], wide", "1, b.shape[-2], wide", 0),
        ("logits - higher", "logits + higher", 0),  # which cancels in o
        pytest.param("0, b.shape[-2], wide", "0, b.shape[-2], tall", 6, marks=pytest.mark.ci),
    ],
)
def test_an_experiment_finds_the_one_line_and_does_not_give_its_mend_away(old, new, case):
    message = said(old, new, case=case)
    assert "A small change to this line is enough" in message
    assert new in quoted(message)[0]
    assert old not in message


@pytest.mark.parametrize("seed", [0, 3, 4])  # with which some row's maximum grows
def test_a_running_total_is_told_what_it_should_be(seed, no_experiments):
    exercise = find("tiled_forward").seeded(seed)
    found = locate(exercise, spoiled(FORWARD, "den = fade * den +", "den = den +"), 2)
    pattern = r"until the second block of keys. There den\[(\d), 0\] should be (.*), and is (.*)\."
    row, due, got = re.search(pattern, found.text).groups()
    q, k, *_ = exercise.ladder[2].arguments()
    scores = q @ k.T / 8**0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    first = (scores[int(row), :4] - scores[int(row), :4].max()).exp().sum()
    assert float(due) == pytest.approx(float(weights[int(row)].sum()), rel=5e-3)
    assert float(got) == pytest.approx(float(first + weights[int(row), 4:].sum()), rel=5e-3)
    assert found.step.turn == 2
    assert found.right["den"][:, 0] == pytest.approx(weights.sum(-1).numpy(), rel=1e-4)


def test_a_mend_gives_the_right_numbers_of_the_first_wrong_step():
    exercise = find("tiled_forward")
    found = locate(exercise, spoiled(FORWARD, "/ a.shape[-1] ** 0.5", "* a.shape[-1] ** 0.5"), 0)
    assert found.step.statement.text.startswith("mine =")
    assert found.right["mine"] == pytest.approx(exercise.ladder[0].arguments()[0].numpy() / 8**0.5)


@pytest.mark.ci
def test_a_block_that_takes_in_every_key_is_no_mend():
    edits = "    for r in", "    n = b.shape[-2]\n    wide = wide * 1\n    for r in", "fade * ", ""
    one_case = replace(find("tiled_forward"), ladder=find("tiled_forward").ladder[2:3])
    message = str(locate(one_case, spoiled(FORWARD, *edits), 0))
    assert "is enough" not in message
    assert quoted(message)[0].startswith(("den =", "num ="))


def test_the_function_is_left_as_it_was():
    answer = spoiled(FORWARD, "= num / den", "= num * den")
    code = answer.__code__
    assert "is enough" in str(locate(find("tiled_forward"), answer, 0))
    assert answer.__code__ is code


def test_a_fault_that_cancels_in_one_result_is_not_put_on_a_later_line(no_experiments):
    message = said("logits - higher", "logits + higher")
    assert "first step" not in message
    assert "e = (logits + higher).exp()" in quoted(message)


def test_a_step_that_is_only_unusual_is_not_blamed(no_experiments):
    odd = "            half = logits * 0.37\n            e = (half / 0.37 - higher).exp()"
    edits = "            e = (logits - higher).exp()", odd, "num = fade * num +", "num = num +"
    assert quoted(said(*edits, case=2))[0].startswith("num =")


def test_a_step_in_half_precision_is_not_blamed_for_its_rounding(no_experiments):
    edits = "+ e @ c", "+ e.half().float() @ c", "= num / den", "= num * den"
    assert not any("half" in line for line in quoted(said(*edits))[:1])


PADDED = "torch.nn.functional.pad({}, (0, 0, 0, 3))[..., t : t + wide, :]"


@pytest.mark.parametrize(
    ("edits", "case", "words"),
    [
        (("/ a.shape[-1] ** 0.5", "* 0.2"), 0, "scaled by 0.2, and not by 0.354"),
        (("= num / den", "= 3 * num / den"), 0, "it is 3 times what it should be"),
        (("= num / den", "= num"), 0, "in the right proportions, but those of query 0 add up"),
        (("0, b.shape[-2], wide", "0, 4, wide"), 2, "keys 0 to 3 would give, but it should come"),
        (("0, a.shape[-2], tall", "0, 4, tall"), 1, "For query 4, o is 0"),
        (("= num / den", "= (num / den).flip(-2)"), 0, "right numbers in the wrong places"),
        (
            [y for x in "bc" for y in (f"{x}[..., t : t + wide, :]", PADDED.format(x))],
            4,
            "2 more keys, with a score of 0",
        ),
    ],
)
def test_a_wrong_result_is_told_what_it_amounts_to(edits, case, words, no_experiments):
    message = said(*edits, case=case)
    assert words in message
    assert edits[1] in message


def test_a_cause_is_said_to_be_unknown_only_if_no_mistake_is_named(no_experiments):
    edits = "num = fade * num +", "num ="
    assert "No cause was found" in said(*edits, case=2)
    message = verdict("tiled_forward", spoiled(FORWARD, *edits)).message
    assert "what comes out when" in message
    assert "No cause was found" not in message
    assert quoted(message)


def test_a_mask_that_is_not_asked_for_is_named_with_its_line(no_experiments):
    mask = "logits = logits.masked_fill(torch.ones_like(logits).triu(1) > 0, -torch.inf)"
    message = said("higher = torch", f"{mask}\n            higher = torch")
    assert "It hides the future, but this case is not causal." in message
    assert quoted(message)[0] == mask


def test_memory_that_is_never_set_is_found_whatever_it_held():
    edits = "out, logs = a.new_zeros(", "out, logs = a.new_empty(", "= num / den", "+= num / den"
    found = locate(find("tiled_forward"), spoiled(FORWARD, *edits), 0)
    assert "starts as zeros" in found.text
    assert "new_empty" in found.at


@pytest.mark.ci
def test_a_gradient_is_followed_through_autograd():
    answer = edited("MyFlashAttention", ("dp - delta", "dp + delta"))
    assert "dp + delta" in quoted(verdict("MyFlashAttention", answer).message)[0]


@pytest.mark.parametrize("name", ["tiled_forward", "causal_backward", "paged_decode"])
def test_nothing_is_found_in_a_right_answer(name):
    assert locate(find(name), edited(name), 2) is None


def test_a_long_case_in_another_layout_is_explained(no_experiments):
    tiled = spoiled(FORWARD, "den = fade * den +", "den = den +")

    def fn(x, y, z):
        return tiled(*(each.transpose(1, 2) for each in (x, y, z)), 16, 16)[0].transpose(1, 2)

    def reference(x, y, z):
        weights = (torch.einsum("bihd,bjhd->bhij", x, y) / 4).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, z)

    inputs = torch.randn(3, 1, 150, 1, 16, generator=torch.Generator().manual_seed(0)).unbind()
    message = str(locate(forward_spec("fn", fn, reference, [Case.of(inputs)]), fn, 0))
    assert "Right until the second block of keys. There den[" in message


def test_a_function_that_is_not_attention_is_shown_its_line(no_experiments):
    source = """
def answer(x):
    mean = x.mean(-1, keepdim=True)
    spread = ((x - mean) ** 2).sum(-1, keepdim=True) / 7
    return (x - mean) / spread.sqrt()
"""
    fn, reference = spoiled(source), spoiled(source, "/ 7", "/ 8")
    inputs = [torch.randn(5, 8, generator=torch.Generator().manual_seed(0))]
    message = str(locate(forward_spec("fn", fn, reference, [Case.of(inputs)]), fn, 0))
    assert quoted(message)[0].startswith("spread =")
    assert "goes wrong" not in message  # since a step may differ from the reference's and be right


def test_the_verdict_stands_if_its_explanation_breaks(monkeypatch):
    answer = spoiled(FORWARD, "num = fade * num +", "num = num +")
    monkeypatch.setattr(explain, "_read", lambda *_: 1 / 0)
    bare = verdict("tiled_forward", answer)
    assert (bare.status, bare.climbed) == ("failed", 2)
    assert "at:" not in bare.message


def test_explaining_prints_nothing(capsys):
    answer = spoiled(
        FORWARD, "out[..., r : r + tall, :] = num / den", "print(1); out[:] = num * den"
    )
    assert "is enough" in verdict("tiled_forward", answer).message
    assert capsys.readouterr().out == ""


def test_a_librarys_line_is_never_quoted():
    edits = (
        "import torch",
        "import numpy, torch",
        "peak = higher",
        "numpy.linalg.inv(numpy.ones(3))",
    )
    message = verdict("tiled_forward", spoiled(FORWARD, *edits)).message
    assert quoted(message)[0] == edits[-1]


@pytest.mark.triton
@pytest.mark.ci
class TestKernel:
    def test_a_wrong_address_is_traced_from_a_load_that_has_no_name(self):
        answer = spoiled(KERNEL, "(t + tl.arange(0, WIDE))", "tl.arange(0, WIDE)")
        message = verdict("triton_key_loop", answer).message
        assert "is enough" in message
        assert quoted(message)[0] == "at = tl.arange(0, WIDE)[:, None] * D + f"

    def test_the_step_comes_with_its_program_and_before_tf32(self):
        edits = ', input_precision="ieee"', "", "fade * den +", "den +"
        message = verdict("triton_key_loop", spoiled(KERNEL, *edits)).message
        assert "Right until the second block of keys in program 0. There den[" in message
        assert quoted(message)[0] == "den = den + tl.sum(e, 1)"
        assert "TF32" in message
