"""The time and memory that a tree of processes uses, in a way that a busy machine cannot bend."""

import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_HELD_UP = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP, psutil.STATUS_STOPPED}
_LONGEST_GAP = 1.0  # seconds; a longer one means that the grader itself was suspended


class Reading(NamedTuple):
    used: float  # seconds since the last reading that were spent computing or waiting by choice
    elapsed: float  # those, and the seconds spent waiting for the machine
    memory: int  # resident bytes
    alive: set[int]  # process ids


class Meter:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._cpu: dict[psutil.Process, float] = {}
        self._last = time.monotonic()

    def read(self) -> Reading:
        now = time.monotonic()
        elapsed, self._last = min(now - self._last, _LONGEST_GAP), now
        computed, memory, held_up, alive = 0.0, 0, False, set()
        for process in self._tree():
            with suppress(psutil.Error), process.oneshot():
                if (status := process.status()) == psutil.STATUS_ZOMBIE:
                    continue
                cpu = sum(process.cpu_times()[:2])
                computed += cpu - self._cpu.get(process, 0)
                self._cpu[process] = cpu
                memory += process.memory_info().rss
                held_up |= status in _HELD_UP
                alive.add(process.pid)
        return Reading(min(computed, elapsed) if held_up else elapsed, elapsed, memory, alive)

    def kill(self, marker: tuple[str, str]) -> None:
        """End the tree, and any process that left it but has this in its environment."""
        name, value = marker
        for _ in range(10):  # one may start another while it is being ended
            doomed = {*self._tree(), *self._cpu}
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    if process.environ().get(name) == value:
                        doomed.add(process)
            if not sum(map(_kill, doomed)):
                return
            time.sleep(0.05)

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._root, *self._root.children(recursive=True)]
        return []


def _kill(process: psutil.Process) -> bool:
    """Whether it was still there to kill."""
    with suppress(psutil.Error):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False
