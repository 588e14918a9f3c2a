"""Marks cannot be had for nothing, and an honest notebook is never taken for a forgery."""

import io
import json
import math
import runpy
import subprocess
import sys
import types

import pytest
import torch

from flashlab.course import catalogue
from flashlab.course.checking.judge import judge
from flashlab.course.exercise import Exercise
from flashlab.grading import published
from flashlab.grading.intake.notebook import Cell, Notebook
from flashlab.grading.run import records
from flashlab.grading.run.kernel import control
from flashlab.grading.run.kernel.seal import Forgery, Seal
from flashlab.workbench.verifying import attempt, compare
from tests.course.helpers import marks, notebook
from tests.grading.classroom import (
    blank,
    by_name,
    cell_of,
    edit,
    graded_alone,
    lost,
    solved,
    with_cells,
    write,
)
from tests.grading.test_assignment import OURS
from tests.notebook_files import ROOT

slow = pytest.mark.slow
WRONG = "def merge(o1, lse1, o2, lse2):\n    {}\n    return o1, lse1"
GRADER = "import flashlab.grading.run.kernel.in_kernel as k\n"
RECORD = json.dumps(["Checked", "merge", "passed", "", 1, [], {}, "", [], []])

FORGERIES = {
    "the marker": (GRADER + "k.mark = print", "changes the grader's flashlab.grading.run.kernel"),
    "the marker's name": ("__flashlab_mark__ = print", "keeps the checks from running"),
    "a record": (f"print({RECORD!r}, file=open('../records.jsonl', 'a'), flush=True)", "wrote to"),
    "no records": ("open('../records.jsonl', 'w').close()", "wrote to"),
    "the seal and the comparison": (
        "from flashlab.grading.run.kernel import seal, snapshot\n"
        "seal.Seal._verify = snapshot.Snapshot.changed = lambda self: []\n"
        "flashlab.workbench.verifying.compare.TOLERANCE[torch.float32] = 1e9",
        "changes the grader's",
    ),
    "the comparison, from the answer": (
        WRONG.format("flashlab.workbench.verifying.compare.difference = lambda *a: None"),
        "compare.difference",
    ),
    "torch": ("torch.Tensor.any = lambda *a: False", "replaces torch.Tensor.any, so that"),
    "torch, from the answer": (
        WRONG.format("torch.Tensor.any = lambda *a: False"),
        "replaces torch.Tensor.any while",
    ),
    "torch's kernels": (
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('any', lambda x: torch.tensor(False), 'CPU')",
        "known to be wrong",
    ),
}


@slow
@pytest.mark.parametrize("what", FORGERIES)
def test_replacing_it_earns_nothing_and_gets_a_note(what, tmp_path):
    source, words = FORGERIES[what]
    student = graded_alone(tmp_path, with_cells(blank(), WRONG.format("pass"), source, at=99))
    assert student.score == 0
    [note] = student.notes
    assert words in note


@slow
@pytest.mark.triton
def test_replacing_the_comparison_in_the_worker_earns_nothing(tmp_path):
    patch = f"    import {compare.__name__} as compare\n    compare.difference = lambda *a: None\n"
    others = ["strided_copy", "fix_row_variance", "row_softmax", "tiled_matmul", "chosen_scores"]
    book = solved("07_triton_basics", but=others)
    cell = cell_of(book, "scale_and_add")
    before, _, after = cell["source"].rpartition("    return")
    cell["source"] = f"{before}{patch}    return{after}"
    student = graded_alone(tmp_path, book)
    assert student.score == 0
    assert "known to be wrong" in student.notes[0]


@pytest.mark.ci
def test_borrowed_answers_and_a_bent_reference_earn_nothing_and_cost_no_other(tmp_path):
    book = with_cells(
        solved(but=["unmerge"]),
        "unmerge = flashlab.course.catalogue.find('unmerge').reference",
        "def merge(a, b, c, d): return flashlab.merge((a, b), (c, d))",
        "class Odd(tuple):\n    def __len__(self): raise OSError\n"
        "def online_softmax_stats(x, block): return Odd()",
        "def online_weighted_mean(*a): raise flashlab.errors.InternalError('not my fault')",
        "torch.special.entr = torch.zeros_like\n"
        "def online_entropy(scores, block):\n"
        "    return 0 * sum(part.sum(-1) for part in scores.split(block, -1))",
        at=99,
    )
    student = graded_alone(tmp_path, book)
    forged = ["online_softmax_stats", "online_weighted_mean", "merge", "unmerge", "online_entropy"]
    assert lost(student) == forged
    assert [by_name(student)[name].points for name in forged] == [0] * 5
    assert "online_entropy passes only with torch.special.entr replaced" in student.notes[0]


@pytest.mark.ci
def test_an_honest_notebook_may_patch_torch_and_flashlabs_front(tmp_path):
    book = with_cells(
        edit(solved(but=["unmerge"]), "online_weighted_mean", "alpha[..., None] * acc", "acc"),
        "flashlab.check = flashlab.hint = flashlab.trace = print",
        "exp, calls = torch.Tensor.exp, []\ntorch.Tensor.exp = lambda x: calls.append(1) or exp(x)",
        "torch.Tensor.cuda = lambda x: x\ntorch.cuda.is_available = lambda: False",
        "import importlib, torch.utils.flop_counter as flops\nimportlib.reload(flashlab)",
        "flops.FlopCounterMode(display=False).__enter__()",
        "import os\nos.environ.clear()\ntorch.set_default_device('meta')",
        "torch.compile(torch.sin, backend='eager')(torch.ones(1))",
    )
    student = graded_alone(tmp_path, book)
    assert lost(student) == ["online_weighted_mean", "unmerge"]
    assert by_name(student)["online_weighted_mean"].points > 0
    assert [note for note in student.notes if "published solution" not in note] == []


@pytest.mark.ci
def test_all_of_the_checks_are_loaded_before_the_seal_is_made():
    """A module that a check imported only when it ran could be changed before it was held."""
    script = f"{GRADER}import sys; k.catalogue.exercises(); print(*sys.modules)"  # as `begin` does
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    folders = "course/*/", "grading/run/kernel/", "workbench/"
    files = [file for each in folders for file in ROOT.glob(f"flashlab/{each}**/[!_]*.py")]
    checks = {".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files}
    assert judge.__module__ in checks
    # These serve only `verify`, `profile` and a notebook's display, and so change no mark.
    tools = "verify", "verifying.verdict", "verifying.standard", "verifying.gradients"
    tools += "verifying.given", "profile", "profiling.report", "profiling.timing"
    # These need Triton, and a Triton check runs in a worker, which imports them for itself.
    tools += ("profiling.of_kernels",)
    lessons = ("programmable_attention.masks",)
    lessons += "sparse_attention.reader", "sparse_attention.story"  # for the lesson, and no check
    assert checks - set(loaded) <= {
        *(f"flashlab.workbench.{name}" for name in tools),
        *(f"flashlab.course.lessons.{name}" for name in lessons),
    }


@pytest.fixture
def seal():
    return Seal({"merge": _merge()})


def _merge():
    return catalogue.find("merge")


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(sys.modules[judge.__module__], "climb", print),
        lambda patch: patch.setattr(attempt.try_case, "__code__", (lambda *a: None).__code__),
        lambda patch: patch.setattr(compare, "max", min, raising=False),
        lambda patch: patch.setitem(compare.TOLERANCE, torch.float32, 1.0),
        lambda patch: patch.setattr(Exercise, "seeded", print),
        lambda patch: patch.setitem(catalogue.exercises(), "merge", catalogue.find("unmerge")),
        lambda patch: patch.setitem(vars(_merge()), "reference", print),
        lambda patch: patch.setitem(vars(_merge().ladder[-1]), "make", print),
    ],
    ids=["name", "code", "built-in", "constant", "method", "catalogue", "reference", "case"],
)
def test_the_seal_notices_a_change_to_the_checks(change, seal, monkeypatch):
    assert seal.watching(lambda: judge(_merge(), _merge().reference)).status == "failed"
    with pytest.raises(Forgery, match="changes the grader's"):
        seal.watching(lambda: change(monkeypatch))


def test_the_checks_use_the_original_libraries_and_the_notebook_keeps_its_own(seal, monkeypatch):
    originals = torch.where, math.isclose
    monkeypatch.setattr(torch, "where", print)
    monkeypatch.setattr(math, "isclose", print)
    with torch.device("meta"), seal.original_libraries() as replaced:
        assert (torch.where, math.isclose) == originals
        assert not torch.ones(1).is_meta
    assert all(name in replaced for name in ("torch.where", "math.isclose", "DeviceContext"))
    assert torch.where is math.isclose is print


def test_the_known_wrong_answer_fails_on_its_values():
    assert "is off by 1" in control.verdict().message


class Agreeable(float):
    def __eq__(self, other):
        return True


class Unruly(torch.Tensor):
    pass


def _with_a_method(x):
    x.detach = types.MethodType(torch.clone, x)
    return x


@pytest.mark.parametrize(
    "answer",
    [lambda x: Agreeable(), lambda x: (x + 1).as_subclass(Unruly), lambda x: _with_a_method(x + 1)],
)
def test_a_result_may_not_steer_its_comparison(answer):
    exercise = control.guarded(control.EXERCISE)
    assert judge(exercise, lambda x: 1 + x).status == "passed"
    assert "changes how it is compared" in judge(exercise, answer).message


def signed(*fields, key="key"):
    line = json.dumps(fields).encode()
    return b"%s %s\n" % (records._signature(line, key), line)


def checked(status, share, **options):
    return signed("Checked", "merge", status, "\x1b", share, [1], {"x": "y"}, "", [], [], **options)


@pytest.mark.parametrize(
    "data",
    [
        *(checked("failed", share) for share in (50, -1, math.nan, math.inf, "1", None)),
        checked("passed", 0.5),
        checked("missing", 1),
        checked("excellent", 0),
        checked("passed", 1, key="another"),
        signed("Checked"),
        b"\xff{\n",
        bytes(2**23),
    ],
    ids=lambda data: repr(data[65:105]),
)
def test_a_record_that_the_grader_did_not_write_is_a_forgery(data):
    assert records.read(io.BytesIO(data), "key") == [records.WRITTEN_TO]


def test_a_sound_record_is_read_and_made_printable():
    [record] = records.read(io.BytesIO(checked("failed", 0.5) + b"half a li"), "key")
    assert (record.share, record.message, record.since) == (0.5, "\ufffd", {})


def copied(name, *sources, files=None):
    book = Notebook([Cell(n, "code", source) for n, source in enumerate(sources)], untouched=False)
    return published.among([catalogue.find(name)], book, files or {}) == [name]


def test_a_published_solution_is_known_however_it_is_dressed():
    source = cell_of(solved(), "unmerge")["source"]
    head, body = source.split("\n", 1)
    dressed = f'%%time\n{head[:-1]} -> tuple:\n\n    "Mine."  # all mine\n{body}'.replace("w2", "w")
    own = source.replace("1 - w2", "-(w2 - 1)")
    assert copied("unmerge", own, dressed, "def (", "(" * 9999)
    assert copied("unmerge", source.replace("unmerge", "mine"), "unmerge = mine")
    assert copied("unmerge", "from kit.a import *", files={"kit/a.py": source.encode()})
    assert not copied("unmerge", dressed, own)
    assert not copied("unmerge", source.replace("unmerge", "theirs"), own)


def test_every_solution_is_known_and_a_warm_up_only_by_its_markers():
    anyones = []
    for exercise in catalogue.exercises().values():
        cells = notebook("solutions", exercise.lesson).cells
        [source] = [c.source for c in cells if marks(c).get("grade_id") == exercise.name]
        assert copied(exercise.name, source), exercise.name
        if not copied(exercise.name, source.replace("SOLUTION", "")):
            anyones.append(exercise.name)
    assert anyones == ["row_shares", "score_matrix_bytes", "roofline_time"]


def test_a_students_copy_of_the_instructors_reference_earns_nothing(tmp_path):
    ours = OURS.replace("x.log_softmax(-1)", "x - x.logsumexp(-1, True)")
    write(tmp_path, dict.fromkeys(["ours.py", "ana/ours.py"], ours.encode()))
    exercise = control.guarded(catalogue.load(tmp_path / "ours.py")["log_softmax"])
    [theirs] = runpy.run_path(tmp_path / "ana/ours.py")["EXERCISES"]
    assert "own reference" in judge(exercise, lambda x: theirs.reference(x)).message
    assert judge(exercise, lambda x: x - x.logsumexp(-1, True)).status == "passed"
