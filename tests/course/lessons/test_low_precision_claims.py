"""What lesson 14's prose says of the recorded run, and of errors that its cells do not print."""

import statistics

import pytest
import torch

import flashlab
from flashlab.algorithms.fp8 import round_to_fp8
from flashlab.measure import frontier
from flashlab.measure.frontier import FP8_SHAPES, relative_error, with_outliers
from tests.course.helpers import define, notebook

RUN = frontier.recorded()
PORTABLE, PORTABLE_FP8, HOPPER, HOPPER_FP8, WHOLE = frontier.FP8_CONTENDERS


@pytest.fixture(scope="module")
def lesson():
    """The lesson's own functions for rounding, summing and attending."""
    names = {"torch": torch}
    starts = "def step_at", "def tensor_core_sum", "def attention"
    for cell in notebook("notebooks", "14_low_precision").cells:
        if cell.source.startswith(starts):
            define(cell.source, names)
    return names


def clearly_ahead(fast, slow, shape):
    return max(RUN.timing(fast, shape).rounds) < min(RUN.timing(slow, shape).rounds)


@pytest.mark.parametrize("shape", FP8_SHAPES, ids=str)
def test_fp8_pays_at_head_dim_128_and_less_in_the_better_kernel(shape):
    pairs = (PORTABLE_FP8, PORTABLE), (HOPPER_FP8, HOPPER)
    portable, hopper = (RUN.speedup(*pair, shape) for pair in pairs)
    if shape.head_dim == 128:
        assert all(clearly_ahead(*pair, shape) for pair in pairs)
        assert hopper < 1.25 < 1.4 < portable < 1.7
    else:
        assert hopper < 1 < portable < 1.15


def test_only_long_inputs_repay_quantising_even_against_the_portable_kernel():
    for shape in FP8_SHAPES:
        if shape.length == 1024:
            assert clearly_ahead(PORTABLE, WHOLE, shape)
        elif shape.length == 16384 and shape.head_dim == 128:
            assert clearly_ahead(WHOLE, PORTABLE, shape)


def test_only_the_longest_input_at_head_dim_128_repays_quantising():
    for shape in FP8_SHAPES:
        extra = RUN.timing(WHOLE, shape).ms - RUN.timing(HOPPER_FP8, shape).ms
        assert round(extra, 2) in (0.13, 0.14)
        if shape[:2] == (128, 16384):
            assert round(RUN.speedup(WHOLE, HOPPER, shape), 2) == (1.08 if shape.causal else 1.16)
        else:
            assert clearly_ahead(HOPPER, WHOLE, shape)
    assert RUN.speedup(WHOLE, HOPPER, frontier.Shape(128, 4096)) == pytest.approx(1, abs=0.02)


def test_there_are_five_rounds_which_are_close_unless_the_host_sets_the_pace():
    assert {len(timing.rounds) for timing in RUN.fp8} == {5}
    spreads = {(t.contender, t.shape, t.tiles): max(t.rounds) / min(t.rounds) for t in RUN.fp8}
    assert [key for key, x in spreads.items() if x > 1.05] == [(WHOLE, (128, 1024, True), "")]
    assert statistics.median(spreads.values()) < 1.01


def test_the_gpu_gives_the_simulated_errors():
    assert "(1, 8, 4096, 128)" in RUN.method["errors"]
    for errors in RUN.errors.values():
        truth = errors["kernel against float64"]
        assert truth == pytest.approx(errors["PyTorch against float64"], rel=0.02)
        assert errors["kernel against PyTorch"] < truth / 5
    normal, outliers = (
        (
            each["kernel against float64"],
            each["kernel with one scale and no rotation against float64"],
        )
        for each in (RUN.errors["normal"], RUN.errors["outliers"])
    )
    assert normal == pytest.approx((0.05, 0.05), abs=0.005)
    assert outliers[0] < outliers[1] / 2


def test_the_gpu_lies_on_the_14_bit_line_and_float32_cures_it(lesson):
    draws = torch.rand(2, 16, 65536, generator=torch.Generator().manual_seed(0))
    terms = round_to_fp8(draws).prod(0)
    for n, errors in RUN.sums.items():
        some = terms.view(-1, int(n))
        model = relative_error(lesson["tensor_core_sum"](some, 14), some.sum(-1))
        assert errors["tensor core"] == pytest.approx(model, rel=0.1)
        assert errors["float32 every 128 terms"] < 1e-3
    assert 0.4 < RUN.sums["65536"]["tensor core"] < 0.6


def scaled(rows, rounded=round_to_fp8, largest=448, unit=lambda c: c):
    def rounding(x):
        blocks = x.unflatten(-2, (-1, rows))
        c = unit(blocks.abs().amax((-2, -1), keepdim=True) / largest)
        return (c * rounded(blocks / c)).flatten(-3, -2)

    return rounding


def test_block_scales_gain_nothing_once_no_outlier_lands_on_448(lesson):
    q, k, v = with_outliers(3, 1, 512, 128)
    right = lesson["attention"](q, k, v, lambda x: x)
    one, four = (
        relative_error(
            lesson["attention"](q, k, v, scaled(rows, unit=lambda c: 2 ** c.log2().ceil())), right
        )
        for rows in (512, 128)
    )
    assert one == pytest.approx(four, rel=0.01)


@pytest.mark.slow
def test_with_seed_4_block_scales_alone_are_a_loss(lesson):
    inputs = with_outliers(3, 4, 1024, 128, seed=4)
    right, one, eight = (
        lesson["attention"](*inputs, rounded)
        for rounded in (torch.clone, scaled(1024), scaled(128))
    )
    assert relative_error(eight, right) > 1.2 * relative_error(one, right)


@pytest.mark.slow
def test_with_outliers_rows_that_one_key_rules_are_most_of_o_and_err_less():
    q, k, v = with_outliers(3, 2, 4096, 128)
    p = (q @ k.mT * 128**-0.5).softmax(-1)
    right, o, ruled = p @ v, flashlab.fp8_attention(q, k, v), p.amax(-1) > 0.5
    assert right[ruled].square().sum() > right[~ruled].square().sum()
    assert relative_error(o[ruled], right[ruled]) < 0.045 < relative_error(o[~ruled], right[~ruled])


def test_a_scale_for_each_row_helps_the_ordinary_rows_only_in_int8():
    k = with_outliers(1024, 128)
    plain = k.abs().amax(-1) < 5

    def gain(*grid):
        one, each = (relative_error(scaled(rows, *grid)(k)[plain], k[plain]) for rows in (1024, 1))
        return one / each

    assert gain() < 1.1
    assert gain(torch.round, 127) > 5
