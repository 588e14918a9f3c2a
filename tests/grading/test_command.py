"""`flashlab grade` as it is typed."""

import csv
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from flashlab.course.catalogue import exercises
from flashlab.grading.run import isolation
from tests.grading.classroom import (
    COMMAND,
    FILE,
    FULL,
    blank,
    by_name,
    cell_of,
    command,
    graded,
    invoke,
    solved,
    typical,
    with_cells,
    without_kernels,
    write,
)
from tests.notebook_files import ROOT


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_class_with_every_report(tmp_path):
    contents = {f"=SUM(A1)/{FILE}": typical(), f"bo/{FILE}": blank(), f"<b>cy/{FILE}": b"{"}
    write(tmp_path, contents)
    run = invoke(".", "--json", "g.json", "--csv", "g.csv", "--feedback", "out/pages")
    assert run.exit_code == 0, run.output
    assert f"<b>cy: {FILE} is cut short" in run.output
    cy, ana, bo = json.loads((tmp_path / "g.json").read_bytes())["submissions"]
    assert (cy["score"], 8 < ana["score"] < 11, bo["score"]) == (0, True, 0)
    with (tmp_path / "g.csv").open(newline="", encoding="utf-8") as file:
        scores = {row["student"]: float(row["score"]) for row in csv.DictReader(file)}
    assert scores == {"<b>cy": 0, "'=SUM(A1)": ana["score"], "bo": 0}
    page = (tmp_path / "out/pages/SUM_A1.html").read_text(encoding="utf-8")
    assert "Because &lt;i&gt;é&lt;/i&gt; &amp; ∑ cancel." in page
    assert "Your numbers are what comes out when" in page


def test_its_own_pages_are_not_taken_for_a_student(tmp_path):
    write(tmp_path, {f"ana/{FILE}": blank(), f"bo/{FILE}": blank()})
    for _ in range(2):
        assert invoke(".", "--feedback", "pages", "--json", "g.json").exit_code == 0
    assert len(json.loads((tmp_path / "g.json").read_bytes())["submissions"]) == 2


def test_with_no_path_it_finds_the_course_from_inside(tmp_path, monkeypatch):
    assert "flashlab init DIR" in invoke().output
    write(tmp_path, {f"exercises/{FILE}": blank(), f"solutions/{FILE}": solved()})
    write(tmp_path, {"exercises/a.ipynb": blank(), "exercises/b.ipynb": blank()})
    monkeypatch.chdir(tmp_path / "solutions")
    run = invoke()
    assert run.exit_code == 0
    assert f"Next: read ../notebooks/{FILE}, then do online_softmax_stats" in run.output
    assert invoke("--require-all").exit_code == 1


@pytest.mark.ci
def test_one_student_on_gradescope(tmp_path):
    write(tmp_path, {"submission/attn.ipynb": solved(), "submission/proof.pdf": b"%PDF"})
    run = invoke("submission", "--gradescope", "results/results.json", "--require-all")
    assert run.exit_code == 0, run.output
    assert json.loads((tmp_path / "results/results.json").read_bytes())["score"] == FULL


@pytest.mark.usefixtures("no_triton_to_be_had")
def test_a_fault_of_its_own_has_its_own_exit_status(tmp_path):
    run = invoke(write(tmp_path, {"7.ipynb": solved("07_triton_basics")}), "--require-all")
    assert run.exit_code == 3
    assert "Triton could not be fetched. pip said" in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "does not exist"),
        (". --timeout 0", "above 0"),
        (". --timeout nan", "above 0"),
        (". --memory -1", "above 0"),
        (". --seed -1", "not in the range"),
        (". --jobs 0", "not in the range"),
        (f". --json ana/{FILE}", "could replace someone's work"),
        (". --json out --csv ./out", "the same path"),
        (f". --csv ana/{FILE}/out.csv", "Cannot write"),
        (". --json out --csv OUT", "the same path"),
        (f". --assignment ana/{FILE}", "not valid TOML"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message, tmp_path):
    write(tmp_path, {f"ana/{FILE}": solved(), f"bo/{FILE}": solved()})
    run = invoke(*arguments.split())
    assert (run.exit_code, message in run.output) == (2, True), run.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ana", "bo"]


@pytest.mark.slow
def test_a_notebook_imports_its_own_package_and_reads_its_own_data(tmp_path):
    answer = cell_of(book := blank(), "merge")
    helper = f"import torch\n{cell_of(solved(), 'merge')['source']}"
    answer["source"] = "if open('data/go.txt').read() == 'go':\n    from kit.ops import merge"
    write(tmp_path, {f"ana/{FILE}": book, "ana/kit/ops.py": helper.encode()})
    write(tmp_path, {"ana/data/go.txt": b"go"})
    assert by_name(graded(tmp_path)["ana"])["merge"].status == "passed"


A_CLASS = {f"ana/{FILE}": typical(), f"bo/{FILE}": solved()}


@pytest.mark.parametrize(
    ("extra", "arguments", "runs_anywhere"),
    [
        ({}, "", True),
        ({}, ".", True),
        ({}, f"exercises/{FILE}", True),
        ({"exercises/spare.ipynb": typical()}, "", True),
        ({"exercises/spare.ipynb": typical()}, "exercises", True),
        ({"drafts/x.ipynb": solved()}, "drafts", True),
        ({f"../ana/{FILE}": solved()}, "../ana --gradescope r.json", True),
        ({f"../ana/{FILE}": solved()}, "../ana", False),
        ({f"../ana/{FILE}": solved()}, "exercises ../ana", False),
        ({f"class/{name}": book for name, book in A_CLASS.items()}, "class", False),
        ({f"class/{name}": book for name, book in A_CLASS.items()}, "class/ana class/bo", False),
        ({f"exercises/{name}": book for name, book in A_CLASS.items()}, "", False),
        ({"exercises/ana.ipynb": solved(), "exercises/bo.ipynb": typical()}, "exercises", False),
        ({f"late/ana_1001_5001_{FILE}": solved()}, "late", False),
    ],
)
def test_only_ones_own_work_runs_where_there_is_no_isolation(
    extra, arguments, runs_anywhere, tmp_path, monkeypatch
):
    runs, words = without_kernels(monkeypatch), [*arguments.split(), "--csv", "out/m.csv"]
    monkeypatch.chdir(write(tmp_path / "mine", {f"exercises/{FILE}": typical(), **extra}))
    monkeypatch.setattr(isolation, "unavailable", lambda: "it has no Landlock")
    run = invoke(*words)
    if not runs_anywhere:
        assert (run.exit_code, runs, os.path.exists("out")) == (2, [], False)
        assert "it has no Landlock" in run.output
        assert "--no-isolation" in run.output
        run = invoke(*words, "--no-isolation")
    assert run.exit_code == 0, run.output
    assert not any(each.settings.isolate for each in runs)


@pytest.mark.parametrize("flags", [[], ["--no-isolation"]])
def test_even_ones_own_work_is_isolated_where_it_can_be(flags, tmp_path, monkeypatch):
    runs = without_kernels(monkeypatch)
    monkeypatch.setattr(isolation, "unavailable", lambda: None)
    write(tmp_path, {f"exercises/{FILE}": typical()})
    assert invoke("--csv", "m.csv", *flags).exit_code == 0
    [run] = runs
    assert run.settings.isolate == (not flags)
    hidden = {"exercises", "m.csv", "flashlab-backups"}
    assert set(run.settings.private) == {tmp_path.resolve() / name for name in hidden}


def running(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(alive, processes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_keeps_results_and_leaves_no_process(kind, tmp_path):
    flag, scratch = tmp_path / "reached", tmp_path / "scratch"
    stuck = with_cells(solved(), f"open({str(flag)!r}, 'w')\nwhile True: pass")
    write(
        tmp_path / "class", {f"ana/{FILE}": solved(), f"bo/{FILE}": stuck, f"cy/{FILE}": solved()}
    )
    scratch.mkdir()
    unconfined = ["--no-isolation"]  # so that the notebook can raise the flag
    with subprocess.Popen(
        [*COMMAND, "class", "--jobs", "1", "--json", "g.json", "--timeout", "600", *unconfined],
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    ) as grader:
        while not flag.exists() and grader.poll() is None:
            time.sleep(0.1)
        children = psutil.Process(grader.pid).children(recursive=True)
        os.killpg(grader.pid, kind)
        status = grader.wait(60)
    assert len(children) == 2
    if kind == signal.SIGKILL:
        psutil.wait_procs(children, timeout=10)
    else:
        report = json.loads((tmp_path / "g.json").read_bytes())
        assert [(each["student"], each["score"]) for each in report["submissions"]] == [
            ("ana", FULL)
        ]
        assert (report["not_reached"], status) == (["bo", "cy"], 130)
        assert list(scratch.glob("flashlab-*")) == []
    assert running(children) == []


@pytest.mark.slow
@pytest.mark.triton
def test_the_solutions_get_every_point_on_a_fresh_seed(tmp_path):
    options = "--require-all", "--seed", 2026, "--json", tmp_path / "g.json"
    run = command("solutions", *options, cwd=ROOT)
    assert run.returncode == 0, run.stdout + run.stderr
    [student] = json.loads((tmp_path / "g.json").read_bytes())["submissions"]
    assert student["score"] == sum(e.points for e in exercises().values())
    assert all("published solution" in note for note in student["notes"])
