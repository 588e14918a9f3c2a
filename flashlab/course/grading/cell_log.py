"""The pytest plugin that tells the grader which cell nbval is running.

It is copied beside the notebook as conftest.py, since importing flashlab would also load torch.
"""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import pytest

LOG = "cells.log"  # a line for each cell as it starts, then "end"
GRADER = "FLASHLAB_GRADER"  # the environment variable with its process id


def _log(line: str) -> None:
    with Path(__file__).with_name(LOG).open("a") as file:
        file.write(f"{line}\n")


def _die_with_the_grader() -> None:
    with contextlib.suppress(psutil.Error):
        grader = psutil.Process(int(os.environ[GRADER]))
        while grader.is_running() and grader.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    os._exit(1)


def pytest_sessionstart() -> None:
    threading.Thread(target=_die_with_the_grader, daemon=True).start()


def pytest_runtest_call(item: "pytest.Item") -> None:
    _log(item.name.removeprefix("Cell "))


def pytest_runtest_teardown(nextitem: "pytest.Item | None") -> None:
    if nextitem is None:
        _log("end")
