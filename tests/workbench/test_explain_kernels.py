"""The lines that a wrong kernel is shown, where helpers, loops and a launcher stand between."""

import pytest

from flashlab.course.catalogue import exercises, find
from tests.course.helpers import edited
from tests.workbench.test_explain import FORWARD, KERNEL, quoted, said, spoiled, verdict
from tools.mutants import cell_of

BODY = KERNEL.partition("WIDE):\n")[2].partition("\n    tl.store")[0].strip()
ROUNDED_DOWN = "whole // block_k * block_k"


def told(name, *edits):
    return verdict(name, edited(name, *zip(edits[::2], edits[1::2], strict=True))).message


def test_a_loop_that_forgets_an_update_is_told_of_which_variable():
    message = said("            peak = higher\n", "")
    assert "A loop never updates peak" in message
    assert quoted(message)[0].startswith("peak = torch.full(")
    assert "higher" not in message


def test_a_line_that_is_there_twice_is_told_from_its_twin():
    twice = "den = 2 * den\n        den = 2 * den\n        out[..., r"
    assert "has 2 such lines. This is the" in said("out[..., r", twice)


def test_a_variable_that_a_loop_rightly_leaves_alone_is_not_blamed():
    edits = "den, num =", "nought = torch.zeros_like(peak)\n        den, num ="
    assert "never updates" not in said(*edits, "fade * den +", "nought + den +", case=2)


def test_a_loop_may_read_a_variable_that_is_not_always_set():
    edits = "        for t in", "        if r < 0:\n            odd = 1\n        for t in"
    edits += "peak = higher", "peak = odd if r < 0 else higher", "num / den", "num * den"
    assert "is enough" in verdict("tiled_forward", spoiled(FORWARD, *edits)).message


def test_the_statements_that_are_given_are_those_outside_the_answer():
    given = find("lean_dk_dv").given
    assert "dk, dv = torch.empty_like(k), torch.empty_like(v)" in given
    assert any(text.startswith("lean_dk_dv_kernel[") for text in given)
    assert "cols = j + tl.arange(0, block_k)" not in given


@pytest.mark.slow
def test_no_line_of_a_solution_counts_as_given():
    for exercise in exercises().values():
        answers = cell_of(exercise).split("### BEGIN SOLUTION")[1:]
        lines = (x.strip() for text in answers for x in text.partition("### END")[0].splitlines())
        assert not {x for x in lines if " = " in x} & set(exercise.given), exercise.name


@pytest.mark.triton
@pytest.mark.ci
class TestKernel:
    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [
            ("lean_dk_dv", "i + tl.arange(0, block_q)", "i + tl.arange(0, block_k)"),
            ("lean_dk_dv", "(do_ptr + q_at,", "(do_ptr,"),  # in a call of the course's helper
            ("lean_dk_dv", "delta_ptr + head * n_q +", "delta_ptr + 0 +"),  # no reference reads it
            ("base_two_forward", "m = m_new", "m = m"),
            ("base_two_forward", "scale2 = scale * LOG2_E", "scale2 = scale"),
            ("tuned_forward", ROUNDED_DOWN, "tl.cdiv(whole, block_k) * block_k"),
        ],
    )
    def test_the_changed_line_comes_first_and_no_given_one_is_quoted(self, name, old, new):
        lines = quoted(told(name, old, new))
        assert new in lines[0]
        assert not set(lines) & set(find(name).given)

    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [
            ("lean_dk_dv", "head * n_k * d", "head * n_k + 0"),  # it leaves a gap
            ("lean_dk_dv", "j + block_k - 1 - (n_k", "j + 0 - (n_k"),  # over two lines
            ("base_two_forward", "program_id(0) * block_q", "program_id(0) / block_q"),
            ("classify_tiles", "across * block_k", "across * block_k + 1"),  # a result of integers
            ("fix_slow_dq", "i + tl.arange(0, block_q)", "i + tl.arange(0, block_k)"),
        ],
    )
    def test_a_fault_is_followed_back_to_the_index_at_which_it_begins(self, name, old, new):
        assert any(new in line for line in quoted(told(name, old, new)))

    def test_an_address_before_the_start_is_followed_through_what_is_negative(self):
        message = told(
            "edge_masked_forward", "tl.maximum(i + 1 + (n_k - n_q), 0)", "i + 1 + n_k - n_q"
        )
        assert [x.split()[0] for x in quoted(message)[1:]] == ["cols", "for", "whole"]

    def test_an_update_is_missed_in_the_inner_of_two_loops(self):
        assert "A loop never updates m" in told("edge_masked_forward", "m = m_new", "pass")

    def test_a_tile_that_two_loops_take_is_shown_both(self):
        second = "for t in range(0, m, WIDE):"
        twice = f"for t in range(0, WIDE, WIDE):\n        {BODY}\n    {second}"
        lines = quoted(verdict("triton_key_loop", spoiled(KERNEL, second, twice)).message)
        assert {second, "for t in range(0, WIDE, WIDE):"} <= set(lines)

    def test_a_kernels_last_line_is_not_taken_for_its_result(self):
        answer = spoiled(KERNEL, "num = fade[:, None] * num +", "num = 0 *")
        lines = quoted(verdict("triton_key_loop", answer).message)
        assert any(line.startswith("num = 0 *") for line in lines)
        assert not any("LOGS" in line for line in lines)

    def test_a_fault_on_whole_tiles_alone_is_not_put_on_the_bound(self):
        faulty = "if edge:\n                l = alpha * l\n            l = l + tl.sum(p, 1)"
        message = told("edge_masked_forward", "l = alpha * l + tl.sum(p, 1)", faulty)
        assert "steers a loop" not in message
        assert "l = l + tl.sum(p, 1)" in quoted(message)[:2]
        assert not quoted(message)[0].startswith("whole")

    def test_a_loop_that_starts_too_soon_is_told_so_before_the_cost_of_its_masks(self):
        message = told("lean_dk_dv", "start = tl.maximum(j - (n_k - n_q), 0)", "start = 0")
        assert "Check the bounds of the loop" in message
