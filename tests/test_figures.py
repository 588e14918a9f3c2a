"""The ratios in the README and in the docs are those of the recorded runs."""

import statistics

import pytest

from flashlab.bench import off_grid, suite
from flashlab.measure import frontier, results
from flashlab.measure.results import (
    CUDNN,
    DIRECTIONS,
    FA2,
    FA4,
    FLASHLAB,
    FLEX,
    LESSON,
    NAIVE,
    PORTABLE,
    SDPA,
)
from tests.notebook_files import ROOT

RUN = results.recorded("h200")
README, PAGE, FRONTIER = (
    " ".join((ROOT / name).read_text(encoding="utf-8").replace("**", "").split())
    for name in ("README.md", "docs/performance.md", "docs/frontier.md")
)


def against_cudnn(task, case):
    timings = RUN.task(task)[case]
    return timings[CUDNN].ms / timings[FLASHLAB].ms


def race(case, direction, task=None):
    peer, speedup = RUN.against_best(direction, task)[case]
    return f"{speedup:.2f} | " + {FA4: "FA-4", CUDNN: "cuDNN", FLEX: "Flex"}[peer]


def test_the_headline():
    every = []
    for task in None, "suite":
        each = [[x.speedup for x in RUN.against_best(d, task).values()] for d in DIRECTIONS]
        means = list(map(statistics.geometric_mean, each))
        assert "| {:.2f} | {:.2f} |".format(*means) in README
        assert "| {:.2f} | | | {:.2f} | |".format(*means) in PAGE
        every += [*each[0], *each[1]]
    assert f"The worst case is {min(every):.2f}" in README
    races = (RUN.against_best(d, "suite").values() for d in DIRECTIONS)
    rest = (statistics.geometric_mean(x.speedup for x in each if x.peer != FLEX) for each in races)
    assert "without them the means are {:.2f} and {:.2f}".format(*rest) in README


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", [FLASHLAB, PORTABLE, LESSON])
def test_the_means(name, direction):
    cells = (f"{RUN.speedup(name, peer, direction):.2f}" for peer in (NAIVE, FA2, FLEX, CUDNN, FA4))
    assert f"{direction} | {' | '.join(cells)} |" in PAGE


def test_every_shape():
    for shape in RUN.shapes:
        row = f"| {shape.head_dim}{', causal' * shape.causal} | {shape.length:,} |"
        for direction in DIRECTIONS:
            row += f" {RUN.of(FLASHLAB, direction)[shape].tflops:.0f} |"
            row += f" {race(str(shape), direction)} |"
        assert row in PAGE
    short = [against_cudnn("threaded", str(shape)) for shape in RUN.shapes if shape.length == 1024]
    assert f"run at {min(short):.2f} to {max(short):.2f} of cuDNN's" in PAGE


@pytest.mark.parametrize("case", suite.CASES)
def test_the_models_attention(case):
    row = f"| {case} |"
    for direction in DIRECTIONS:
        ms = RUN.task("suite")[f"{case}, {direction}"][FLASHLAB].ms
        row += f" {ms:.2f} | {race(case, direction, 'suite')} |"
    assert row in PAGE


def test_the_whole_model_and_the_host():
    for case, timings in RUN.task("llama").items():
        ours, theirs = timings[FLASHLAB].ms, timings[SDPA].ms
        assert f"| {case} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} |" in PAGE
    assert f"`generate` runs at {theirs / ours:.2f}" in README
    ours, theirs = (each.ms * 1e3 for each in RUN.task("host")["inference_mode"].values())
    assert f"takes {ours:.0f} µs, against {theirs:.0f} µs" in PAGE


def test_off_the_grid():
    kinds = {}
    for case in off_grid.CASES:
        kinds.setdefault(case.variant or case.shape.length, []).append(case)
    for cases in kinds.values():
        row = "|"
        for direction in DIRECTIONS:
            ratios = [against_cudnn("dense", f"{case}, {direction}") for case in cases]
            row += f" {min(ratios):.2f}" + f" to {max(ratios):.2f}" * (len(cases) > 1) + " |"
        assert row in PAGE


def test_fp8():
    run, (_, _, hopper, _, whole) = frontier.recorded(), frontier.FP8_CONTENDERS
    for shape in frontier.FP8_SHAPES:
        row = f"| {shape.head_dim}{', causal' * shape.causal} | {shape.length:,} |"
        row += "".join(f" {run.timing(x, shape).tflops:.0f} |" for x in frontier.FP8_CONTENDERS)
        assert f"{row} {run.speedup(whole, hopper, shape):.2f} |" in FRONTIER
    for kind, errors in run.errors.items():
        plain = errors["kernel with one scale and no rotation against float64"]
        cells = plain, errors["kernel against float64"], errors["kernel against PyTorch"]
        assert "| {} | {:.1%} | {:.1%} | {:.1%} |".format(kind, *cells) in FRONTIER


@pytest.mark.parametrize("idea", frontier.IDEAS)
def test_the_softmax_ideas(idea):
    run = frontier.recorded()
    cells = "".join(f" {run.speedup(idea, 'none', shape):.2f} |" for shape in frontier.IDEA_SHAPES)
    assert f"| {idea} |{cells} {run.idea_errors[idea]:.3%} |" in FRONTIER
