"""What is known of a launch with no compiler: its warps, its stages, and its transposed tiles."""

import functools

import pytest

from flashlab.kernels import worker
from flashlab.kernels.autotuning import Tuning
from flashlab.workbench.profile import counts, profile
from tests.workbench.profiling.small_kernel import AUTOTUNING, edited, qkv

pytestmark = pytest.mark.triton

LOOP, SECOND = "for start in range(0, n, T):", "tl.dot(p.to(values.dtype), values,"
WHILE = (LOOP, "start = 0\n    while start < n:"), ("top = new\n", "top, start = new, start + T\n")


@pytest.mark.parametrize(
    ("edits", "launch"),
    [
        ([], (4, 3, None)),
        ([("T=tile", "T=tile, num_warps=8, num_stages=2, maxnreg=64")], (8, 2, 64)),
        ([(LOOP, "for start in tl.range(0, n, T, num_stages=5):")], (4, 5, None)),
        (WHILE, (4, 1, None)),
        ([*AUTOTUNING, ('{"T": t}', '{"T": t // 2}, 2, 4')], (2, 4, None)),
    ],
)
def test_warps_and_stages_are_those_that_the_compiler_would_be_given(edits, launch):
    (part,) = counts(edited(*edits), *qkv(32)).parts
    assert (part.grid, part.num_warps, part.num_stages, part.maxnreg) == ((2,), *launch)


@pytest.mark.slow
@pytest.mark.back_end
@pytest.mark.parametrize("edits", [(), WHILE])
def test_the_report_says_when_the_stages_asked_for_are_not_used(edits):
    assert ("in no `for` loop" in str(profile(edited(*edits), *qkv(32)))) == bool(edits)


@pytest.mark.parametrize(
    ("edits", "transposed"),
    [
        ([], 0),
        ([(SECOND, "tl.dot(p.to(values.dtype).T, values,")], 32 * 32),
        ([(SECOND, "tl.dot(p.T.to(values.dtype), values,")], 32 * 32),
        ([(SECOND, "tl.dot(values.T, p.to(values.dtype),")], 32 * 32),
    ],
)
def test_weights_that_are_not_a_left_factor_as_they_lie_are_counted(edits, transposed):
    (part,) = counts(edited(*edits), *qkv(32)).parts
    assert part.total("transposed weights") == transposed


def test_additions_are_counted_wherever_they_are_written():
    inside = (
        ("num * fade[:, None] + tl.dot(", "tl.dot("),
        ("values, input", "values, num * fade[:, None], input"),
    )
    (before,), (after,) = (counts(edited(*edits), *qkv(32)).parts for edits in ((), inside))
    assert before.total("additions inside products") == 0
    moved = before.work["other arithmetic"] - after.work["other arithmetic"]
    assert moved == after.total("additions inside products") == 32 * 32


def tile_inside_a_check(fn, *arguments):
    second_config = functools.partial(Tuning("kernel", winner=1).call, lambda f, *x: f(*x), fn)
    return counts(second_config, *arguments).parts[0].tile


def test_the_first_config_is_counted_whichever_a_check_is_trying():
    assert worker.call("interpret", tile_inside_a_check, edited(*AUTOTUNING), *qkv(32)) == (32, 32)
