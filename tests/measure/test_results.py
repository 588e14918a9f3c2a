"""Results survive their file, a damaged file is named as such, and figures say what is there."""

import dataclasses
import json
from unittest.mock import Mock

import pytest

from flashlab.bench import contenders
from flashlab.kernels import runtime
from flashlab.measure.results import (
    DIRECTIONS,
    FA4,
    FLEX,
    Results,
    Row,
    Shape,
    load,
    recorded,
    save,
)
from flashlab.viz.speed import memory, speed

SHORT, LONG, HUGE = (Shape(1, 2, length, 64, False) for length in (1024, 4096, 16384))
RESULTS = Results(
    "Test GPU", "cuda", {"torch": "2"}, None, None, "2000-01-01", "float16", "Made up", 100.0, 1.0,
    (
        Row("naive", SHORT, "forward", "ok", 2.0, 10**7),
        Row("naive", LONG, "forward", "ok", 32.0, 2 * 10**9),
        Row("naive", HUGE, "forward", "out of memory"),
        Row("flashlab", SHORT, "forward", "ok", 1.0, 10**6),
        Row("flashlab", LONG, "forward", "ok", 4.0, 4 * 10**6),
        Row("flashlab", HUGE, "forward", "ok", 64.0, 16 * 10**6),
    ),
)  # fmt: skip


@pytest.fixture
def path(tmp_path):
    save(RESULTS, tmp_path / "run.json")
    return tmp_path / "run.json"


def test_flops():
    assert SHORT.flops("forward") == 4 * 2 * 1024**2 * 64
    assert SHORT.flops("backward") == 2.5 * SHORT.flops("forward")
    assert dataclasses.replace(SHORT, causal=True).flops("forward") == SHORT.flops("forward") / 2
    assert RESULTS.of("flashlab")[SHORT].tflops == pytest.approx(0.536870912)


def test_speedups_leave_out_what_was_not_timed():
    assert RESULTS.speedups("flashlab", "naive") == {SHORT: 2, LONG: 8}
    assert RESULTS.speedup("flashlab", "naive") == pytest.approx(4)
    with pytest.raises(ValueError, match="never both timed"):
        RESULTS.speedup("flashlab", "naive", "backward")
    with pytest.raises(ValueError, match=r"one of \['naive', 'flashlab'\], got 'FA2'"):
        RESULTS.speedup("flashlab", "FA2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_round_trip_through_another_editor(path, encoding):
    path.write_text(path.read_text(encoding="utf-8"), encoding, newline="\r\n")
    assert load(path) == RESULTS


def test_save_does_not_overwrite(path):
    with pytest.raises(FileExistsError):
        save(dataclasses.replace(RESULTS, card="Another"), path)
    assert load(path) == RESULTS


@pytest.mark.parametrize("keep", [0, 1, 200, -3])
def test_truncated(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"run\.json is not complete JSON"):
        load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format=2), "format 2.*upgrade flashlab"),
        (lambda data: data.pop("format"), "is not from `flashlab bench`"),
        (lambda data: data.pop("card"), "results has no 'card'"),
        (lambda data: data.update(rows=3), "results.rows should be tuple"),
        (lambda data: data["rows"][1].update(ms="fast"), r"rows\[1\].ms should be float"),
        (lambda data: data["rows"][1].update(ms=float("nan")), "should be float, got nan"),
        (lambda data: data["rows"][1].update(ms=None), "needs a positive ms"),
        (lambda data: data["rows"][0].update(status="fine"), "status should be one of"),
        (lambda data: data["rows"][0]["shape"].update(length=True), "length should be int"),
    ],
)
def test_damaged(path, damage, message):
    data = json.loads(path.read_text(encoding="utf-8"))
    damage(data)
    path.write_text(json.dumps(data), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        load(path)


def test_unknown_fields_are_ignored(path):
    path.write_text(
        json.dumps({**json.loads(path.read_text(encoding="utf-8")), "driver": "1"}),
        encoding="utf-8",
    )
    assert load(path) == RESULTS


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_the_recorded_run_covers_the_grid(monkeypatch, gpu):
    run = recorded(gpu)
    monkeypatch.setattr(runtime, "target", lambda: Mock(capability=90))
    assert gpu.upper() in run.card
    assert run.shapes == list(contenders.GPU_GRID)
    absent = (FLEX, FA4) if gpu == "h100" else ()  # no lesson draws them from there
    assert run.contenders == [each.name for each in contenders.on_gpu() if each.name not in absent]
    for direction in DIRECTIONS:
        assert {row.status for row in run.rows if row.direction == direction} == {"ok"}


def test_the_speed_figure_states_its_finding_and_its_gaps():
    picture = speed(RESULTS)
    assert "4.00×" in picture.get_suptitle()
    assert "Test GPU" in picture.get_suptitle()
    (ax,) = picture.axes
    assert list(ax.lines[0].get_ydata()) == [row.tflops for row in RESULTS.rows[3:]]
    assert "naive: out of memory at 16k" in [text.get_text() for text in ax.texts]
    assert "2% of a large matmul" in speed(RESULTS, contenders=["flashlab"]).get_suptitle()


def test_the_benchmarks_plot_races_cudnn_and_has_room_for_its_legend():
    picture = speed(recorded(), "both")
    picture.png()
    assert "flashlab against torch cuDNN" in picture.get_suptitle()
    assert picture.legends[0].get_window_extent().width < picture.bbox.width


def test_the_memory_figure_states_its_finding():
    assert "4,096 tokens: 2.0 GB for naive, 4 MB for flashlab" in memory(RESULTS).get_suptitle()


@pytest.mark.parametrize("figure", [speed, memory])
def test_figures_name_what_is_missing(figure):
    with pytest.raises(ValueError, match="no shape with head_dim=32"):
        figure(RESULTS, head_dim=32)
    with pytest.raises(ValueError, match="contender must be one of"):
        figure(RESULTS, contenders=["FA2"])
    with pytest.raises(ValueError, match="direction must be one of"):
        figure(RESULTS, "sideways")
