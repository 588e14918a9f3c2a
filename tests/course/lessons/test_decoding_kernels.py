import pytest
import torch

from flashlab.course.lessons.decoding_kernels import references
from tests.course.helpers import edited, hunted, marked
from tests.course.kernel_helpers import assert_fails_first_at, assert_misses_the_point, verdict
from tests.viz.helpers import defined_in

pytestmark = pytest.mark.triton

LESSON, HUNT = "20_decoding_kernels", "fix_packed_decode"


def test_the_lessons_rope_and_the_exercises_differ_only_in_their_pairs():
    x, positions = torch.randn(3, 1, 16), torch.tensor([0, 5, 90])
    theta = 10000 ** (-torch.arange(0, 16, 2) / 16)
    lessons = defined_in(LESSON).rope(x[:, 0], positions)[:, None]
    torch.testing.assert_close(references.rope(x, positions, theta, halves=True), lessons)
    pairs = torch.view_as_complex(x.view(3, 1, 8, 2))
    turned = pairs * torch.exp(1j * positions[:, None, None] * theta)
    expected = torch.view_as_real(turned).view(x.shape)
    torch.testing.assert_close(references.rope(x, positions, theta), expected)


@pytest.mark.ci
def test_the_hunted_code_has_right_values_and_earns_nothing():
    result, share = marked(HUNT, hunted(HUNT))
    assert "the values are right" in result.message
    assert "gets one output alone, and another before" in result.message
    assert share == 0


SIZES = "split_size, block_k = 128, 32"
ALIGNED = (
    ("range(start, stop", "range(start - start % block_k * (start < stop), stop"),
    ("cols[None, :] < stop", "((cols >= start) & (cols < stop))[None, :]"),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([(SIZES, "split_size, block_k = max(128, triton.cdiv(longest, 4)), 32")], "1,100 tokens"),
        ([(SIZES, "split_size, block_k = 128, 16 if longest <= 256 else 32")], "1,100 tokens"),
        ([(SIZES, "split_size, block_k = 64 if batch < 8 else 128, 32")], "32 texts"),
        (ALIGNED, "after a text of 5"),
        ([(SIZES, "split_size, block_k = 4096, 32")], "Split the keys among 4"),
    ],
)
def test_each_fault_of_the_hunt_is_found_alone(edits, words):
    assert_misses_the_point(HUNT, edited(HUNT, *edits), words)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [4, 16])
def test_a_fixed_number_of_splits_of_a_fixed_size_loses_the_end_of_a_text(splits):
    edit = "triton.cdiv(longest, split_size)", str(splits)
    assert_fails_first_at(HUNT, edit, "a text of 2,100 tokens")


@pytest.mark.slow
def test_a_launch_for_each_text_misses_the_point():
    solution = edited(HUNT)

    def one_by_one(q, k, v, starts):
        return torch.cat([solution(q[b, None], k, v, starts[b : b + 2]) for b in range(len(q))])

    assert_misses_the_point(HUNT, one_by_one, "Put the texts along an axis")


@pytest.mark.slow
def test_the_lessons_cells_do_not_pass_as_they_are_or_behind_a_copy():
    attend_splits = defined_in(LESSON).attend_splits

    def as_they_are(q, k, v, lengths, size):
        return attend_splits(q, k, v, lengths, size)

    def behind_a_copy(q, k, v, lengths, size):
        k, v = (x.transpose(1, 2).clone(memory_format=torch.contiguous_format) for x in (k, v))
        return attend_splits(q, k, v, lengths, size)

    assert verdict("split_partials", as_they_are, rungs=["two key heads"]).status == "failed"
    assert_misses_the_point("split_partials", behind_a_copy, "PyTorch read the cache")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edits", "words"),
    [
        (
            "paged_drafts",
            [
                ("[(kv_heads, batch)]", "[(kv_heads, batch, n_new)]"),
                ("rows, n_rows, d, acc", "tl.where(rows % n_new == tl.program_id(2), rows, n_rows), n_rows, d, acc"),  # noqa: E501
            ],
            "reads each token 3 times",
        ),
        (
            "mla_decode",
            [
                (
                    "        scores =",
                    "        c, _ = two_parts(cache_ptr + text * slots * (d_c + d_r), cols, length, d_c, d_r)\n        scores =",  # noqa: E501
                )
            ],
            "reads each token 2 times",
        ),
        ("mla_decode", [("dots = ", "dots = tl.dot(q_c * 0, c.T, input_precision='ieee') + ")], "FLOPs"),  # noqa: E501
    ],
)  # fmt: skip
def test_right_values_for_too_much_work_miss_the_point(name, edits, words):
    assert_misses_the_point(name, edited(name, *edits), words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "label"),
    [
        ("split_partials", ("cols < stop", "cols < tl.load(lengths_ptr + text)"), "splits that end inside a tile"),  # noqa: E501
        ("split_partials", ("tl.where(l == 0, 1.0, l)", "l"), "unused slots, and an empty split"),
        ("merge_used_splits", ("some, count, d", "some, splits, d"), "splits that were never written"),  # noqa: E501
        ("merge_used_splits", ("m, tl.max(lse, 0)", "tl.max(lse, 0), -1e9"), "an lse that falls by 200"),  # noqa: E501
        ("paged_drafts", ("cols % page_size", "(cols & (page_size - 1))"), "pages of 3, the last not full"),  # noqa: E501
        ("paged_drafts", ("tl.exp(m - m_new)", "tl.exp(m_new - m_new)"), "scores that rise by 200"),
        ("triton_rope", ("row // heads)", "row // heads).to(x_ptr.dtype.element_ty)"), "float16 at position 3,001"),  # noqa: E501
        ("mla_decode", ("(triton.cdiv(heads, 16), batch)", "(1, batch)"), "65 heads"),
    ],
)  # fmt: skip
def test_a_fault_with_no_name_is_caught_on_its_own_rung(name, edit, label):
    assert_fails_first_at(name, edit, label)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("split_partials", ("(text * slots + cols) * kv_heads + kv_head", "(text * kv_heads + kv_head) * slots + cols"), "heads came before its slots"),  # noqa: E501
        ("paged_drafts", ("rows % n_new", "tl.minimum(rows, n_new - 1)"), "place in the stack"),
        ("paged_drafts", ("entries + cols // page_size, mask=inside, other=0)", "entries + j // page_size) + (cols - j) // page_size"), "first key's page"),  # noqa: E501
        ("triton_rope", ("tl.sin(angles)", "-tl.sin(angles)"), "clockwise"),
        ("mla_decode", ("dots * scale", "dots * (d_c + d_r) ** -0.5"), "the row's width"),
    ],
)  # fmt: skip
def test_a_kernel_that_makes_a_known_mistake_is_told_so(name, edit, words):
    assert words in verdict(name, edited(name, edit)).message
