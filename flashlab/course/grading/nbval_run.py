"""Run a list of cells through nbval once, in a scratch folder, and stop at one that misbehaves."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from flashlab.course.grading import cell_log
from flashlab.course.grading.in_kernel import RECORDS, WORK
from flashlab.course.grading.meter import Meter

_POLL = 0.1  # seconds
_PATIENCE = (
    10  # times a cell's seconds: the most that it may take on a busy machine, or all may use
)
_SPARE_MEMORY = 256 * 2**20  # with less than this free, the system may be what killed a kernel
_MARKER = "FLASHLAB_GRADING"
# nbformat imports this optional checker of URLs, which takes two seconds to build its grammar.
_PYTEST = "import sys; sys.modules['rfc3987_syntax'] = None; import pytest; sys.exit(pytest.main())"
_NBVAL_COMMENT = re.compile(r"^(\s*#[#\s]*)(?=NBVAL_|PYTEST_VALIDATE_)", re.M)


class Interrupted(Exception):
    """Whoever is grading asked to stop."""


class GraderFault(Exception):
    """The run says nothing about the student's work."""


class Step(NamedTuple):
    source: str
    seconds: float


@dataclass(frozen=True)
class Stop:
    place: int  # of the step to blame
    reason: Literal["time", "slowest", "memory", "crash"]


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]  # from `in_kernel`
    stop: Stop | None


def run(
    steps: Sequence[Step], files: Mapping[str, bytes], memory: int, cancel: threading.Event
) -> Run:
    """The first step is the grader's own. The rest may add `memory` bytes to what it needed.

    `files` are put in the kernel's working folder.
    """
    with tempfile.TemporaryDirectory(prefix="flashlab-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        _prepare(folder, steps, files)
        with (
            (folder / "nbval.log").open("wb") as log,
            subprocess.Popen(
                _command(folder),
                cwd=folder,
                env=_environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C reaches the grader alone
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # on Windows too
            ) as process,
        ):
            meter = Meter(process.pid)
            try:
                stop = _watch(folder, process.pid, meter, steps, memory, cancel)
            finally:
                meter.kill((_MARKER, str(folder)))
        return Run(_records(folder), stop)


def _watch(
    folder: Path,
    pid: int,
    meter: Meter,
    steps: Sequence[Step],
    memory: int,
    cancel: threading.Event,
) -> Stop | None:
    used: dict[int, float] = defaultdict(float)
    elapsed: dict[int, float] = defaultdict(float)
    grown: dict[int, int] = defaultdict(int)
    held, free, needed = 0, _SPARE_MEMORY, {pid}
    while not cancel.wait(_POLL):
        reading, place = meter.read(), _running(folder)
        if len(needed) == 1 and place != 0:
            needed.add(_kernel(folder))
        if place is None:
            return None
        used[place] += reading.used
        elapsed[place] += reading.elapsed
        grown[place] += reading.memory - held
        held, seconds = reading.memory, steps[place].seconds
        if elapsed[place] > max(_PATIENCE * seconds, 30) or (not place and used[0] > seconds):
            raise GraderFault("The machine is too busy. Grade again, perhaps with --jobs 1.")
        if not place:
            if pid not in reading.alive or {r["pid"] for r in _records(folder)[:1]} - reading.alive:
                raise GraderFault(f"The kernel did not start. {_last_words(folder)}")
            continue
        if not needed <= reading.alive:
            if free < _SPARE_MEMORY:
                raise GraderFault("The machine ran out of memory. Grade again with fewer --jobs.")
            return Stop(place, "crash")
        free = psutil.virtual_memory().available
        theirs = [each for each in used if each]
        if held - grown[0] > memory:  # the step that tips it over may not be the greedy one
            return Stop(max(theirs, key=grown.__getitem__), "memory")
        if used[place] > seconds:
            return Stop(place, "time")
        if sum(used[each] / steps[each].seconds for each in theirs) > _PATIENCE:
            return Stop(max(theirs, key=used.__getitem__), "slowest")
    raise Interrupted


def _running(folder: Path) -> int | None:
    """The place of the step that is running, or None once all have."""
    last = (_lines(folder / cell_log.LOG) or ["0"])[-1]
    return None if last == "end" else int(last)


def _kernel(folder: Path) -> int:
    """Its process id, once the first step has succeeded."""
    found = {key: value for record in _records(folder)[:2] for key, value in record.items()}
    if "ready" not in found:
        raise GraderFault(found.get("fault") or f"The kernel did not start. {_last_words(folder)}")
    return int(found["pid"])


def _records(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _lines(folder / RECORDS)]


def _lines(path: Path) -> list[str]:
    """Whole lines only: another process may be half way through the last."""
    with suppress(FileNotFoundError):
        return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    return []


def _last_words(folder: Path) -> str:
    errors = [line for line in _lines(folder / "nbval.log") if "Error: " in line]
    return f"{''.join(errors[:1]).strip()[:300]} Try `flashlab doctor`.".strip()


def _prepare(folder: Path, steps: Sequence[Step], files: Mapping[str, bytes]) -> None:
    # Made from sources alone, so tags, outputs and the kernel's name in the original do nothing.
    sources = (_NBVAL_COMMENT.sub(r"\1not ", step.source) for step in steps)
    unrun: dict[str, Any] = {"execution_count": None, "metadata": {}, "outputs": []}
    cells = [{"cell_type": "code", "source": source, **unrun} for source in sources]
    book = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    (folder / "copy.ipynb").write_text(json.dumps(book), encoding="ascii")
    shutil.copyfile(cell_log.__file__, folder / "conftest.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    for name in WORK, "temp":
        (folder / name).mkdir()
    for name, content in files.items():
        (folder / WORK / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / WORK / name).write_bytes(content)


def _command(folder: Path) -> list[str]:
    never = str(10**6)  # nbval's own limits count time that a busy machine took away
    return [
        *(sys.executable, "-c", _PYTEST, "-c", str(folder / "pytest.ini"), "-p", "nbval.plugin"),
        *("-p", "no:cacheprovider", "--capture=no", "--assert=plain", "--tb=line", "--quiet"),
        *("--nbval-lax", "--nbval-current-env", "--nbval-cell-timeout", never),
        *("--nbval-kernel-startup-timeout", never, "copy.ipynb"),
    ]


def _environment(folder: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "TRITON_"))}
    scratch = ("TMPDIR", "TEMP", "TMP", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "TRITON_CACHE_DIR")
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parents[3])]
    return {
        **inherited,
        **dict.fromkeys(scratch, str(folder / "temp")),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        **dict.fromkeys(("PIP_NO_INDEX", "PIP_DRY_RUN", "UV_OFFLINE", "CONDA_DRY_RUN"), "1"),
        _MARKER: str(folder),
        cell_log.GRADER: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, paths))),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "MPLBACKEND": "Agg",
        "PYTHONBREAKPOINT": "0",
        "PYTHONHASHSEED": "0",
    }
