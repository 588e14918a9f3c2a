"""The tasks beyond the grid, at a size that a CPU can run."""

import dataclasses
import json
from typing import get_args

import pytest
import torch
from rich.console import Console

from flashlab.bench import benchmark, off_grid, rounds
from flashlab.bench.meters import CudaMeter, Meter
from flashlab.bench.report import report
from flashlab.bench.tasks import Tasks
from flashlab.measure import results
from flashlab.measure.results import CUDNN, FA2, FLASHLAB, FLEX, PEERS
from tests.notebook_files import ROOT

SMALL = Tasks(torch.device("cpu"), torch.float32, heads=2, head_dim=8, shrink=128)


@pytest.fixture(autouse=True)
def _one_call_each(monkeypatch):
    monkeypatch.setattr(rounds, "BUDGET_MS", 0)


@pytest.mark.parametrize("name", [name for name in SMALL.all() if name != "ladder"])  # see its own
def test_flashlab_is_right_and_timed_in_every_task(name):
    timings = benchmark.run_task(name, SMALL.all()[name], Meter(), 1)
    assert {(t.status, t.note) for t in timings if t.contender not in PEERS} == {("ok", "")}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.triton
@pytest.mark.parametrize("name", [name for name in SMALL.all() if name != "ladder"])
def test_every_task_runs_on_a_gpu(name):
    tasks = Tasks(CudaMeter.device, torch.bfloat16, shrink=4)
    timings = benchmark.run_task(name, tasks.all()[name], CudaMeter(), 2)
    assert {(t.status, t.note) for t in timings if t.contender not in PEERS} == {("ok", "")}
    assert [t for t in timings if t.status == "failed"] == []


def test_a_window_is_credited_with_the_scores_inside_it():
    forward, backward = (
        t for t in benchmark.run_task("window", SMALL.window, Meter(), 1) if t.contender == FLASHLAB
    )
    scores = sum(min(i + 1, 8) for i in range(128))
    assert forward.flops == 4 * 2 * 8 * scores == backward.flops / 2.5


@pytest.mark.parametrize("mode", get_args(rounds.Mode))
def test_only_one_mode_hands_the_backward_pass_to_autograds_thread(mode):
    entry, seen = next(SMALL.host()).entries[0], set()

    def attend(*qkv):
        seen.add(torch.autograd.is_multithreading_enabled())
        return entry.attend(*qkv)

    rounds.compare([dataclasses.replace(entry, attend=attend)], [mode], Meter(), range(1))
    assert seen == {mode == "threaded"}


@pytest.mark.parametrize("mode", get_args(rounds.Mode))
def test_a_wrong_result_is_not_timed(mode):
    right = next(SMALL.host()).entries[0]
    wrong = dataclasses.replace(right, contender="x", attend=lambda *qkv: right.attend(*qkv) * 1.01)
    timings = rounds.compare([right, wrong], [mode], Meter(), range(1)).values()
    assert [(t.status, t.ms is None) for t in timings] == [("ok", False), ("wrong", True)]


def test_inputs_that_do_not_fit_are_recorded():
    huge = dataclasses.replace(SMALL, head_dim=2**40)
    assert [t.status for t in benchmark.run_task("packed", huge.packed, Meter(), 1)] == [
        "out of memory"
    ]


def test_the_report_shows_every_task():
    console, recorded = Console(width=80), results.recorded("h200")
    with console.capture() as captured:
        console.print(*report(recorded))
    assert recorded.tasks == list(SMALL.all())
    assert all(f"{t.ms * 1e3:,.1f} us" in captured.get() for t in recorded.timings)
    assert "…" not in captured.get()  # nothing is cut short


def test_the_recorded_run_shows_what_the_docs_claim():
    recorded = results.recorded("h200")
    for case in recorded.task("window").values():
        assert case[FLASHLAB].ms <= case[FLEX].ms
    for case in recorded.task("decode").values():
        assert case[FLASHLAB].tb_per_s >= 0.95 * max(case[FA2].tb_per_s, case[CUDNN].tb_per_s)
    for case in recorded.task("packed").values():
        assert case[FLASHLAB].tflops >= 0.85 * case["dense, mean length"].tflops
    assert recorded.task("host")["inference_mode"][FLASHLAB].ms < 0.1


@pytest.mark.parametrize("direction", results.DIRECTIONS)
def test_the_recorded_run_beats_cudnn(direction):
    recorded = results.recorded("h200")
    ratios = recorded.speedups(FLASHLAB, CUDNN, direction)
    assert len(ratios) == 12
    assert min(ratios.values()) >= 0.9
    assert recorded.speedup(FLASHLAB, CUDNN, direction) >= 1


@pytest.mark.parametrize("direction", results.DIRECTIONS)
@pytest.mark.parametrize(
    "case", [str(case) for case in off_grid.CASES if case.variant in ("", "heads inside")]
)
def test_the_recorded_run_is_near_cudnn_off_the_grid(case, direction):
    timings = results.recorded("h200").task("dense")[f"{case}, {direction}"]
    assert timings[CUDNN].ms / timings[FLASHLAB].ms >= 0.9


def test_a_file_with_no_timings_opens_whole(tmp_path):
    data = json.loads((ROOT / "flashlab/measure/h200.json").read_text(encoding="utf-8"))
    del data["timings"]
    (tmp_path / "run.json").write_text(json.dumps(data), encoding="utf-8")
    assert results.load(tmp_path / "run.json") == dataclasses.replace(
        results.recorded("h200"), timings=()
    )
