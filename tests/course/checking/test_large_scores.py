"""A maximum that is not scaled as the scores are still cancels, until p is rounded to float16."""

import re

import pytest

from flashlab.course.catalogue import find
from tests.course.helpers import edited
from tests.course.kernel_helpers import verdict
from tools.mutants import cell_of

pytestmark = pytest.mark.triton

LABEL = "scores near +50 in float16"
ROUNDING_P = [
    *("triton_key_loop", "triton_ragged_heads", "triton_forward", "fix_square_forward"),
    *("shared_keys_forward", "strided_forward", "MyTritonAttention", "base_two_forward"),
    *("edge_masked_forward", "walk_tiles", "ForgettingAttention", "split_partials"),
    *("paged_drafts", "fix_packed_decode", "mla_decode", "attend_to_chosen"),
]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 0)) for n, x in enumerate(ROUNDING_P)]
)
@pytest.mark.ci
def test_a_maximum_in_the_other_base_fails(name):
    cell = cell_of(find(name))
    spoiled = re.sub(r"tl\.max\(([^()]*)\)", r"(tl.max(\1) * 0.6931)", cell)
    assert verdict(name, edited(name, (cell, spoiled)), rungs=[LABEL]).failed_rung == 0


@pytest.mark.slow
def test_a_kernel_that_rounds_its_scaled_queries_is_still_right():
    folded = "scale2 = 1.0\n    q_tile = (q_tile * (scale * LOG2_E)).to(q_tile.dtype)"
    answer = edited("base_two_forward", ("scale2 = scale * LOG2_E", folded))
    assert verdict("base_two_forward", answer, rungs=[LABEL]).status == "passed"
