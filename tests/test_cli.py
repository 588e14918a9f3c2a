"""The `flashlab` command, as a user meets it."""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

import flashlab
from flashlab import cli
from flashlab.bench import benchmark, contenders, rounds
from flashlab.bench.meters import Meter
from flashlab.cli.lab import START
from flashlab.measure.results import Shape, load


def run(*args):
    return CliRunner().invoke(cli.main, args, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _small_and_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contenders, "CPU_GRID", [Shape(1, 2, 32, 8, False)])
    monkeypatch.setattr(rounds, "BUDGET_MS", 1.0)
    monkeypatch.setattr(Meter, "matmul_size", 256)
    monkeypatch.setattr(Meter, "copy_bytes", 2**22)


def test_version():
    assert run("--version").output == f"flashlab {flashlab.__version__}\n"


def test_a_letter_that_the_terminal_lacks_stops_no_command():
    done = CliRunner("cp1252").invoke(cli.main, ["init", "Zoë Łoś"], catch_exceptions=False)
    assert done.output.startswith("Zoë ?o?: added")


def test_bench_writes_results_and_a_plot(tmp_path):
    done = run("bench", "--cpu", "--commit", "abc1234-dirty")
    assert done.exit_code == 0
    assert re.search(r"naive +\d+\.\d\dx +\d+\.\d\dx", done.output)
    assert done.stderr.startswith("0/2 ceilings\n1/2 ")  # with no terminal for a bar
    results = load("flashlab-bench.json")
    assert (results.commit, results.dirty) == ("abc1234", True)
    assert results.versions["flashlab"] == flashlab.__version__
    assert not re.search(r"/\w+/", Path("flashlab-bench.json").read_text(encoding="utf-8"))
    with Image.open("flashlab-bench.png") as plot:
        assert plot.format == "PNG"


@pytest.mark.parametrize("earlier", ["v1.2.json", "v1.2.png", "v1.2.partial.json"])
def test_bench_keeps_earlier_results(earlier):
    Path(earlier).write_text("earlier", encoding="utf-8")
    done = run("bench", "--cpu", "--out", "v1.2")
    assert done.exit_code == 1
    assert f"{earlier} exists" in done.output
    assert [path.read_text(encoding="utf-8") for path in Path().iterdir()] == ["earlier"]


def test_bench_replaces_them_when_told_to():
    Path("run.json").write_text("earlier", encoding="utf-8")
    assert run("bench", "--cpu", "--out", "run.json", "--force").exit_code == 0
    assert load("run.json").device == "cpu"
    assert sorted(os.listdir()) == ["run.json", "run.png"]


def test_a_bench_that_is_cut_short_keeps_what_it_measured_and_spares_the_last_run(monkeypatch):
    shapes, real = [Shape(1, 2, n, 8, False) for n in (32, 48)], benchmark._run_shape

    def interrupted(shape, *args):
        if shape == shapes[1]:
            raise KeyboardInterrupt
        return real(shape, *args)

    monkeypatch.setattr(contenders, "CPU_GRID", shapes)
    monkeypatch.setattr(benchmark, "_run_shape", interrupted)
    Path("run.json").write_text("earlier", encoding="utf-8")
    assert run("bench", "--cpu", "--out", "run", "--force", "--commit", "abc1234").exit_code == 1
    kept = load("run.partial.json")
    assert ({row.shape for row in kept.rows}, kept.commit) == ({shapes[0]}, "abc1234")
    assert Path("run.json").read_text(encoding="utf-8") == "earlier"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "missing/run"], "Cannot write"),
        (["--out", "folder", "--force"], "Cannot write"),
        (["--out", "folder.json/"], "needs a file name"),
        (["--commit", "main"], "not a commit's hash"),
    ],
)
def test_bench_refuses_before_it_runs(monkeypatch, args, message):
    Path("folder.json").mkdir()
    monkeypatch.setattr(benchmark, "run", lambda *args, **options: pytest.fail("it ran"))
    done = run("bench", *args)
    assert done.exit_code != 0
    assert message in done.output


@pytest.mark.parametrize(("broken", "code"), [("flash_attention", 1), ("sdpa", 0)])
def test_only_flashlabs_wrong_result_fails_the_command(monkeypatch, broken, code):
    monkeypatch.setattr(contenders, broken, lambda q, k, v, *args, **options: q + k + v)
    done = run("bench", "--cpu")
    assert done.exit_code == code
    assert "o is off by" in done.output
    assert [row.status for row in load("flashlab-bench.json").rows].count("wrong") == 2


@pytest.fixture
def course(tmp_path):
    folder = tmp_path / "my course é"
    (folder / "notebooks").mkdir(parents=True)
    (folder / "exercises").mkdir()
    (folder / START).write_text("{}", encoding="utf-8")
    return folder


def test_lab_needs_a_course():
    done = run("lab")
    assert done.exit_code == 1
    assert "There is no course in" in done.output
    assert "flashlab init DIR" in done.output


def test_lab_needs_jupyterlab(monkeypatch, course):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    done = run("lab", str(course))
    assert done.exit_code == 1
    assert "JupyterLab is not installed" in done.output
    assert done.output.endswith(" -m pip install jupyterlab\n")


needs_lab = pytest.mark.skipif(
    importlib.util.find_spec("jupyterlab") is None or os.name == "nt",
    reason="needs JupyterLab and exec",
)


@needs_lab
def test_lab_becomes_jupyterlab(monkeypatch, course):
    calls = []
    monkeypatch.setattr(os, "execve", lambda *args: calls.append(args))
    monkeypatch.chdir(course)
    assert run("lab").exit_code == 0
    ((program, command, _),) = calls
    assert program == sys.executable
    assert {"jupyterlab", "--ip=127.0.0.1", f"--ServerApp.root_dir={course}"} <= set(command)
    assert "--no-browser" not in command


@needs_lab
@pytest.mark.slow
def test_lab_serves_the_course_behind_a_token(course, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rival = tmp_path / "rival/kernels/python3/kernel.json"
    rival.parent.mkdir(parents=True)
    rival.write_text(
        json.dumps({"argv": ["other"], "display_name": "", "language": "python"}), encoding="utf-8"
    )
    env = os.environ | {
        "PYTHONPATH": str(Path(flashlab.__file__).parents[1]),
        "JUPYTER_PATH": str(tmp_path / "rival"),
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
        "JUPYTER_DATA_DIR": str(tmp_path / "data"),
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with opener.open(f"http://127.0.0.1:{port}/api/{path}", timeout=60) as reply:
            return json.load(reply)

    command = [sys.executable, "-m", "flashlab", "lab", course, f"--port={port}", "--no-browser"]
    link = re.compile(rf"http://127.0.0.1:{port}/lab/tree/{START}\?(token=\w+)")
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            token = next(filter(None, map(link.search, server.stderr)))[1]
            for _ in range(600):  # Jupyter prints the link just before it starts to listen
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            names = {entry["name"] for entry in get(f"contents?{token}")["content"]}
            assert names == {"notebooks", "exercises"}
            assert get(f"kernelspecs?{token}")["kernelspecs"]["python3"]["spec"]["argv"] != [
                "other"
            ]
            with pytest.raises(urllib.error.HTTPError, match="403"):
                get("contents")
            (running,) = (tmp_path / "data").rglob("jpserver-*.json")
            assert json.loads(running.read_text(encoding="utf-8"))["pid"] == server.pid
        finally:
            server.kill()
