"""Notebooks as students hand them in, and ways to grade them."""

import copy
import io
import json
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack

from click.testing import CliRunner

from flashlab.cli import main
from flashlab.course.catalogue import exercises
from flashlab.course.handout import without_answers
from flashlab.grading import batch
from flashlab.grading.intake import submissions
from flashlab.grading.results import Mark
from flashlab.grading.run.notebook_run import Settings
from tests.course.helpers import marks, notebook

LESSON = "03_online_softmax"
FILE = f"{LESSON}.ipynb"
NAMES = [e.name for e in exercises().values() if e.lesson == LESSON]
FULL = sum(exercises()[name].points for name in NAMES)
COMMAND = sys.executable, "-m", "flashlab", "grade"


def code(source, **metadata):
    cell = {"cell_type": "code", "source": source, "metadata": metadata}
    return cell | {"outputs": [], "execution_count": None}


def markdown(source):
    return {"cell_type": "markdown", "source": source, "metadata": {}}


def blank(lesson=LESSON):
    return json.loads(json.dumps(without_answers(notebook("solutions", lesson))))


def solved(lesson=LESSON, but=()):
    """The exercise notebook, with every answer typed in but for those named."""
    book = blank(lesson)
    answers = {marks(c).get("grade_id"): c.source for c in notebook("solutions", lesson).cells}
    for cell in book["cells"]:
        if marks(cell).get("solution") and (name := marks(cell)["grade_id"]) not in but:
            cell["source"] = re.sub(r" *### (BEGIN|END) SOLUTION\n?", "", answers[name])
    return book


def cell_of(book, name):
    return next(cell for cell in book["cells"] if marks(cell).get("grade_id") == name)


def edit(book, name, old, new):
    assert old in cell_of(book, name)["source"]
    cell_of(book, name)["source"] = cell_of(book, name)["source"].replace(old, new)
    return book


def typical():
    """Three right, one partly right, one that misses the point, and one not begun."""
    book = edit(solved(but=["unmerge"]), "online_weighted_mean", "alpha[..., None] * acc", "acc")
    cell_of(book, "online_entropy")["source"] = (
        "def online_entropy(scores, block):\n"
        "    return -(scores.softmax(-1) * scores.log_softmax(-1)).nan_to_num().sum(-1)"
    )
    book["cells"][-1]["source"] = "Because <i>é</i> & ∑ cancel."
    return book


def with_cells(book, *cells, at=3):
    book = copy.deepcopy(book)
    book["cells"][at:at] = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    return book


def as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def zipped(contents):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, as_bytes(content))
    return data.getvalue()


def results_of(*paths, jobs=1, **options):
    settings = Settings(**options)
    known = exercises() | {e.name: e for e in settings.assignment.exercises}
    with ExitStack() as stack:
        found = submissions.find(paths, known.values(), stack)
        return batch.grade(found, settings, jobs=jobs, cancel=threading.Event())


def graded(*paths, **options):
    """Each student's `Graded`, by name."""
    return {each.student: each for each in results_of(*paths, **options).students}


def without_kernels(monkeypatch):
    """Every notebook fails without being run. Gives a list of what each run was given."""
    runs = []

    class NotebookRun:
        def __init__(self, book, exercises, settings):
            self.book, self.exercises, self.settings = book, exercises, settings

        def run(self, files, cancel):
            self.files = files
            runs.append(self)

        def marks(self):
            return [Mark.of(exercise, "failed", "It was not run.") for exercise in self.exercises]

        def notes(self):
            return []

    monkeypatch.setattr(batch, "NotebookRun", NotebookRun)
    return runs


def graded_alone(folder, book, **options):
    [student] = graded(write(folder, {FILE: book}), **options).values()
    return student


def by_name(student):
    return {mark.name: mark for mark in student.marks}


def lost(student):
    return [mark.name for mark in student.marks if mark.status != "passed"]


def invoke(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(main, ["grade", *map(str, arguments)], env={"COLUMNS": "200"})


def command(*arguments, **options):
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=800, **options)
