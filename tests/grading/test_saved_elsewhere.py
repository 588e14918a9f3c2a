"""A notebook scores the same however it was saved, and whatever else is in it."""

import copy
import json
import sys
import zipfile

import nbformat
import pytest

from flashlab.grading import questions
from flashlab.grading.intake import files, notebook
from tests.course.helpers import marks
from tests.grading.classroom import (
    FILE,
    FULL,
    LESSON,
    NAMES,
    as_bytes,
    by_name,
    cell_of,
    code,
    edit,
    graded,
    graded_alone,
    lost,
    markdown,
    solved,
    typical,
    with_cells,
    write,
)


def by_colab(book):
    book["metadata"] = {"colab": {"provenance": []}, "kernelspec": {"name": "python3"}}
    book["nbformat_minor"] = 0
    for cell in book["cells"]:
        cell["metadata"] = {"id": cell.pop("id")}
        cell["source"] = cell["source"].splitlines(keepends=True)
    return as_bytes(book)


def by_vs_code(book):
    book["metadata"] = {"kernelspec": {"name": "conda-env-ml-py", "display_name": "ml"}}
    return json.dumps(book, ensure_ascii=False).encode()


def stripped(book):
    cells = [{"cell_type": c["cell_type"], "source": c["source"]} for c in book["cells"]]
    return as_bytes({"cells": cells, "nbformat": 4, "nbformat_minor": 5})


def on_windows(book):
    for cell in book["cells"]:
        cell["source"] = cell["source"].replace("\n", "\r\n")
    return b"\xef\xbb\xbf" + as_bytes(book).replace(b"\n", b"\r\n")


SAVERS = {
    "Colab": by_colab,
    "VS Code": by_vs_code,
    "no ids or metadata": stripped,
    "CRLF and a BOM": on_windows,
    "UTF-16": lambda book: json.dumps(book, ensure_ascii=False).encode("utf-16"),
    "nbformat 3": lambda book: nbformat.writes(nbformat.from_dict(book), 3).encode(),
}


def scores(student):
    return [(mark.name, mark.status, mark.points) for mark in student.marks]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return graded_alone(tmp_path_factory.mktemp("original"), typical())


def test_a_typical_notebook_gets_full_part_and_no_marks(original):
    mark = by_name(original)
    assert lost(original) == ["online_weighted_mean", "unmerge", "online_entropy"]
    assert 0 < mark["online_weighted_mean"].points < 3
    assert "Your numbers are what comes out when" in mark["online_weighted_mean"].message
    assert (mark["unmerge"].status, mark["unmerge"].points) == ("not_started", 0)
    assert (mark["online_entropy"].status, mark["online_entropy"].points) == ("failed", 0)
    assert "misses the point" in mark["online_entropy"].message
    assert original.score == pytest.approx(FULL - (3 + 4 + 4) + mark["online_weighted_mean"].points)
    [note] = original.notes
    assert "published solution" in note
    assert f": {', '.join(name for name in NAMES if name not in lost(original))}. " in note


@pytest.mark.parametrize("saver", SAVERS)
def test_the_same_code_and_written_answers_are_read(saver, tmp_path):
    write(tmp_path, {"clean": typical(), "saved": SAVERS[saver](typical())})
    clean, saved = (notebook.read(files.on_disk(tmp_path / name)) for name in ("clean", "saved"))
    assert [cell.source for cell in saved.code] == [cell.source for cell in clean.code]
    assert [each.answer for each in saved.written()] == ["Because <i>é</i> & ∑ cancel."]
    saved, clean = (questions.identified(each.written(), [LESSON]) for each in (saved, clean))
    assert saved == clean


@pytest.mark.slow
def test_every_way_of_saving_scores_the_same(original, tmp_path):
    contents = {f"{name}/Copy of HW (1).ipynb": save(typical()) for name, save in SAVERS.items()}
    students = graded(write(tmp_path, contents))
    assert {name: s.marks for name, s in students.items()} == dict.fromkeys(SAVERS, original.marks)


@pytest.mark.ci
def test_cells_moved_split_and_repeated(original, tmp_path):
    book = edit(typical(), "merge", "torch.logaddexp", "add_logs")
    edit(book, "online_softmax_stats", "torch.maximum", "mine.larger")
    edit(book, "fix_online_logsumexp", "def fix_online_logsumexp", "def second_go")
    edit(
        book,
        "check_fix_online_logsumexp",
        "(fix_online_logsumexp",
        '(second_go, "fix_online_logsumexp"',
    )
    edit(
        book, "online_weighted_mean", "    m = scores", "    scores = scores.cuda()\n    m = scores"
    )
    first_try = code("def merge(*parts):\n    return 0")
    answers = [cell for cell in book["cells"] if marks(cell).get("solution")]
    book["cells"] = [
        first_try,
        code("raise ValueError"),
        *reversed(book["cells"]),
        *copy.deepcopy(answers[:2]),
        copy.deepcopy(cell_of(book, "check_fix_online_logsumexp")),
        code("import torch, mine"),
        code("def add_logs(a, b):\n    return torch.logaddexp(a, b)"),
    ]
    write(tmp_path, {"mine.py": b"from torch import maximum as larger", "torch.py": b"1 / 0"})
    assert scores(graded_alone(tmp_path, book)) == scores(original)


@pytest.mark.ci
def test_magics_commands_and_errors_cost_nothing_and_install_nothing(original, tmp_path):
    package, target, touched = tmp_path / "package", tmp_path / "site", tmp_path / "touched"
    wheel = package / "thing-1-py3-none-any.whl"
    package.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(
            "thing-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: thing\nVersion: 1"
        )
        archive.writestr("thing-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("thing-1.dist-info/RECORD", "")
    install = f"install --no-index --target {target} {wheel}"
    book = edit(typical(), "merge", "def merge", "%%time\ndef merge")
    edit(
        book, "online_softmax_stats", "def online", "import no_such_module\n!nvidia-smi\ndef online"
    )
    edit(book, "fix_online_logsumexp", "def fix", "%%capture\n# NBVAL_SKIP\ndef fix")
    book = with_cells(
        book,
        f"%pip {install}",
        f"pip {install}",
        f"import os\nos.system({f'{sys.executable} -m pip {install}'!r})",
        f"!touch {touched}\nlisting = !ls",
        f"%%bash\ntouch {touched}",
        "import google.colab\nfrom google.colab import drive\ndrive.mount('/content/drive')",
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()",
        "def broken(:",
        "name = input()\nbreakpoint()\n%debug\n%timeit 1",
        "torch.set_default_dtype(torch.float64)\ntorch.set_grad_enabled(False)",
        "torch.set_float32_matmul_precision('medium')\ntorch.set_default_device('cuda')",
        "%cd /",
    )
    book["cells"].append(code("%reset -f"))
    student = graded_alone(tmp_path / "work", book, isolate=False)  # which would hide a failure
    assert (scores(student), student.notes) == (scores(original), original.notes)
    assert not touched.exists()
    assert list(target.glob("*")) == []


@pytest.mark.ci
def test_check_cells_count_for_nothing(original, tmp_path):
    book = typical()
    book["cells"].remove(cell_of(book, "check_online_weighted_mean"))
    cell_of(book, "check_unmerge")["source"] = "# NBVAL_RAISES_EXCEPTION\nflashlab.check(merge)"
    passed = {
        "output_type": "stream",
        "name": "stdout",
        "text": "online_entropy: passed. 4 points.",
    }
    cell_of(book, "check_online_entropy").update(outputs=[passed])
    cell_of(book, "check_online_entropy")["metadata"]["tags"] = ["nbval-skip"]
    marks(cell_of(book, "check_merge"))["points"] = 100
    book = with_cells(book, "flashlab.check = lambda *a: print('passed')")
    book["cells"].append(code("flashlab = None"))
    assert graded_alone(tmp_path, book).marks == original.marks


@pytest.mark.slow
def test_an_answer_above_its_stub_is_told_so(tmp_path):
    book = with_cells(solved(but=["merge"]), cell_of(solved(), "merge")["source"])
    mark = by_name(graded_alone(tmp_path, book))["merge"]
    assert mark.status == "not_started"
    assert "replaces your answer in cell 4" in mark.message


@pytest.mark.ci
def test_an_answer_that_never_ran_is_told_why(tmp_path):
    book = solved()
    cell_of(book, "merge").update(markdown(cell_of(book, "merge")["source"]))
    edit(book, "unmerge", "w1 = 1 - w2", "w1 = (1 - w2")
    edit(book, "online_entropy", "def online_entropy", "def my_entropy")
    edit(book, "online_softmax_stats", "torch.maximum", "helpers.larger")
    book = with_cells(book, "import helpers", "exit()\nafter = 1")
    book["cells"].remove(cell_of(book, "check_online_weighted_mean"))
    book["cells"].append(code("online_weighted_mean = 3"))
    student = graded_alone(tmp_path, book)
    said = {name: f"{mark.status}: {mark.message}" for name, mark in by_name(student).items()}
    spoilt = ["online_softmax_stats", "online_weighted_mean", "merge", "unmerge", "online_entropy"]
    assert lost(student) == spoilt
    assert said["merge"].startswith("error")
    assert "which is Markdown and never ran" in said["merge"]
    assert "which raised SyntaxError" in said["unmerge"]
    assert said["online_entropy"].startswith("not_started")
    assert "No cell defines it" in said["online_entropy"]
    assert "a value of type int. See cell" in said["online_weighted_mean"]
    assert "cell 4 (`import helpers`) raised ModuleNotFoundError" in said["online_softmax_stats"]
    assert student.notes[0] == f"{FILE}: cell 5 (`exit()`) calls exit(), so that line was dropped."
    assert len(student.notes) == 2  # the other says that its one right answer is the published one


@pytest.mark.ci
def test_a_failed_import_is_named_wherever_it_costs_marks(tmp_path):
    book = solved(but=["merge", "unmerge"])
    for name in "unmerge", "check_unmerge":
        book["cells"].remove(cell_of(book, name))
    edit(book, "online_softmax_stats", "torch.maximum", "larger")
    edit(book, "online_entropy", "-torch.inf", "-math.inf")
    book = with_cells(
        book,
        "import absent, math\nlarger = torch.minimum\nfrom ops import larger",
        "from mine import merge",
        "from everything import *",
        at=99,
    )
    student = graded_alone(tmp_path, book)
    said = {name: mark.message for name, mark in by_name(student).items()}
    assert lost(student) == ["online_softmax_stats", "merge", "unmerge"]
    assert "No module named 'ops'" in said["online_softmax_stats"]
    assert "named 'absent'" not in said["online_softmax_stats"]
    assert "No module named 'mine'" in said["merge"]
    assert "No module named 'everything'" in said["unmerge"]


@pytest.mark.ci
def test_an_answer_is_marked_as_it_stood_at_its_check(tmp_path):
    book = edit(solved(), "online_softmax_stats", "-torch.inf", "lowest()")
    edit(book, "online_entropy", "-torch.inf", "SETTINGS['lowest']")
    edit(book, "merge", "torch.logaddexp", "add_logs")
    book["cells"].remove(cell_of(book, "check_merge"))
    book = with_cells(
        book,
        "LOWEST = -torch.inf\ndef lowest(): return LOWEST",
        "SETTINGS = {'lowest': -torch.inf}\nadd_logs = torch.logaddexp",
    )
    later = [
        "LOWEST = 0",
        "SETTINGS['lowest'] = 0",
        "del add_logs",
        "online_weighted_mean = online_weighted_mean(torch.ones(2), torch.ones(2, 1), 1)",
        "def unmerge(*parts): return 0",
    ]
    student = graded_alone(tmp_path, with_cells(book, *later, at=99))
    said = {name: mark.message for name, mark in by_name(student).items()}
    assert lost(student) == ["unmerge"]
    assert "(`LOWEST = 0`) changes LOWEST" in said["online_softmax_stats"]
    assert "(`SETTINGS['lowest'] = 0`) changes SETTINGS" in said["online_entropy"]
    assert "(`del add_logs`) changes add_logs" in said["merge"]
    assert "return 0`) binds unmerge again" in said["unmerge"]
