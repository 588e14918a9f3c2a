"""Mark one notebook: run it, drop each cell that misbehaves, and run it again."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flashlab.course.exercise import Exercise
from flashlab.course.grading import nbval_run
from flashlab.course.grading.assignment import Assignment
from flashlab.course.grading.nbval_run import GraderFault, Step, Stop
from flashlab.course.grading.notebook import Cell, Notebook
from flashlab.course.grading.results import Mark, printable, tidy

MOST_DROPPED = 8  # of the student's own cells
GB = 2**30
_START_SECONDS = 300  # for the grader's first cell, which may import torch from a cold disk
# A Triton check starts two more processes that import torch, and compiles.
_TRITON_SECONDS, _TRITON_MEMORY = 30, 2 * GB
_IN_KERNEL = "__import__('importlib').import_module('flashlab.course.grading.in_kernel')"


@dataclass(frozen=True)
class Settings:
    assignment: Assignment = field(default_factory=Assignment)
    seed: int = 0
    seconds: float = 60  # for each cell
    gigabytes: float = 2  # for each notebook
    isolate: bool = True
    private: tuple[Path, ...] = ()  # unreadable to a submission, even inside a readable tree


class Sitting:
    def __init__(self, book: Notebook, exercises: Sequence[Exercise], settings: Settings) -> None:
        self._book, self._exercises, self._settings = book, exercises, settings
        self._dropped: dict[Cell, str] = {}  # with what each did
        self._raised: dict[Cell, dict[str, Any]] = {}  # with the first error of each
        self._exited: list[Cell] = []
        self._records: dict[str, dict[str, Any]] = {}

    def run(self, files: Mapping[str, bytes], cancel: threading.Event) -> None:
        """`files` are the notebook's own, by POSIX paths relative to it.

        Raises `GraderFault` or `Interrupted` if it cannot finish.
        """
        triton = any(exercise.triton for exercise in self._exercises)
        memory = int(self._settings.gigabytes * GB) + triton * _TRITON_MEMORY
        crashed: set[Cell | str] = set()
        while waiting := [e for e in self._exercises if e.name not in self._records]:
            cells = [cell for cell in self._book.code if cell not in self._dropped]
            run = nbval_run.run(self._steps(cells, waiting), files, memory, cancel)
            self._take(run.records, cells)
            if run.stop is None:
                if any(e.name not in self._records for e in waiting):
                    raise GraderFault("A check ran and recorded nothing.")
                return
            culprits: list[Cell | str] = [*cells, *(e.name for e in waiting)]
            culprit = culprits[run.stop.place - 1]
            if run.stop.reason == "crash" and culprit not in crashed:
                crashed.add(culprit)  # once could be the machine's doing
            else:
                self._blame(culprit, run.stop)

    def marks(self) -> list[Mark]:
        return [self._mark(e, **self._records[e.name]) for e in self._exercises]

    def notes(self) -> list[str]:
        return [
            *(f"{cell} {what}, so it was dropped." for cell, what in self._dropped.items()),
            *(f"{cell} calls exit(), so that line was dropped." for cell in self._exited),
        ]

    def _steps(self, cells: Sequence[Cell], exercises: Sequence[Exercise]) -> list[Step]:
        settings, assignment = self._settings, self._settings.assignment
        own_file = assignment.own_file and str(assignment.own_file)
        cuda = any("cuda" in cell.source for cell in cells)
        given = {e.name: e.points for e in exercises}, settings.seed, own_file, cuda
        return [
            Step(f"{_IN_KERNEL}.begin(get_ipython(), *{given!a})", _START_SECONDS),
            *(Step(cell.source, settings.seconds) for cell in cells),
            *(
                Step(
                    f"{_IN_KERNEL}.mark({e.name!a}, {assignment.part_marks})",
                    settings.seconds + e.triton * _TRITON_SECONDS,
                )
                for e in exercises
            ),
        ]

    def _take(self, records: Sequence[dict[str, Any]], cells: Sequence[Cell]) -> None:
        for record in records:
            if "exercise" in record:
                self._records[record.pop("exercise")] = record
            elif 0 < record.get("cell", 0) <= len(cells):
                cell = cells[record["cell"] - 1]
                if not record["exited"]:
                    self._raised.setdefault(cell, record)
                elif cell not in self._exited:
                    self._exited.append(cell)

    def _blame(self, culprit: Cell | str, stop: Stop) -> None:
        what = {
            "time": f"was still running after {self._settings.seconds:g} seconds",
            "slowest": "was the slowest part of a notebook that took too long",
            "memory": f"needed more than {self._settings.gigabytes:g} GB of memory",
            "crash": "crashed the kernel",
        }[stop.reason]
        if isinstance(culprit, str):
            record = {"status": "error", "message": f"{culprit}: when it was checked, it {what}."}
            self._records.setdefault(culprit, record)
            return
        self._dropped[culprit] = what
        self._records.clear()
        if len(self._dropped) > MOST_DROPPED:
            why = f"more than {MOST_DROPPED} cells had to be dropped, which is the limit."
            for e in self._exercises:
                self._records[e.name] = {"status": "error", "message": f"{e.name}: {why}"}

    def _mark(self, exercise: Exercise, status: Any, message: str, share: float = 0) -> Mark:
        name, message = exercise.name, printable(message)
        if status == "fault":
            return Mark.withheld(exercise, message)
        if status in ("missing", "not_started"):
            if causes := list(self._why_undefined(name, missing=status == "missing")):
                return Mark.of(exercise, "error", f"{name}: {' '.join(causes)}")
            if status == "missing" and message:
                said = f"{name}: it should be a function, and is a value of type {message}."
                return Mark.of(exercise, "error", said)
            said = message or f"{name}: not started.\nNo cell defines it. Keep the name as given."
            defining = [cell for cell in self._book.code if cell.defines(name)]
            if len(defining) > 1 and defining[-1].is_stub and not defining[0].is_stub:
                said += f"\nThe stub in {defining[-1]} replaces your answer in {defining[0]}."
            return Mark.of(exercise, "not_started", said)
        if "NameError" in message:  # what it needs may be in a cell that did not run
            lost = [*self.notes(), *(f"{c} raised {r['error']}" for c, r in self._raised.items())]
            message = "\n".join([message, *(printable(f"Earlier, {line}") for line in lost[:5])])
        points = exercise.points if share == 1 else math.floor(exercise.points * share * 100) / 100
        return Mark.of(exercise, status, message, tidy(points))

    def _why_undefined(self, name: str, missing: bool) -> Iterator[str]:
        for cell in self._book.cells:
            if not cell.defines(name) or (not missing and cell.is_stub):
                continue
            if cell in self._dropped:
                yield f"Its answer is in {cell}, which {self._dropped[cell]} and was dropped."
            elif cell in self._raised:
                yield printable(
                    f"Its answer is in {cell}, which raised {self._raised[cell]['error']}."
                )
            elif cell.kind != "code" and "```" not in cell.source:
                kind = "Markdown" if cell.kind == "markdown" else "raw text"
                yield f"Its answer is in {cell}, which is {kind} and never ran. Change it to code."
