"""Exercise notebooks: how they are made, that work in them is safe, and how nbval grades them."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import nbformat
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from flashlab.course.catalogue import exercises
from flashlab.course.handout import without_answers
from flashlab.course.material import lessons
from tests.course.helpers import QUICK, marks, notebook
from tests.notebook_files import ROOT, needs_triton, stored
from tools import make_exercises

LESSONS = [
    pytest.param(
        lesson,
        marks=[pytest.mark.slow] * (lesson != QUICK)
        + [pytest.mark.triton] * needs_triton(stored("solutions", lesson)),
    )
    for lesson in sorted({e.lesson for e in exercises().values()})
]


@pytest.fixture
def solution(tmp_path):
    (tmp_path / "solutions").mkdir()
    return shutil.copy(ROOT / "solutions" / f"{QUICK}.ipynb", tmp_path / "solutions")


def make(*args):
    return CliRunner().invoke(make_exercises.main, args)


def edit(path, old, new):
    book = nbformat.read(path, 4)
    cell = next(cell for cell in book.cells if old in cell.source)
    cell.source = cell.source.replace(old, new)
    nbformat.write(book, path)


def rendered(book):
    cells = (cell.source for cell in book.cells if cell.cell_type == "markdown")
    return re.sub(r"(?s)<!--.*?-->", "", "".join(map(MarkdownIt().render, cells)))


def test_no_answer_is_left_in():
    text = nbformat.writes(nbformat.from_dict(without_answers(notebook("solutions", QUICK))))
    assert not re.search("SOLUTION|Model answer|Usual ways|m_new - m|alpha", text)
    assert text.count("YOUR CODE HERE") == sum(e.lesson == QUICK for e in exercises().values())
    assert text.count("YOUR ANSWER HERE") == 1


@pytest.mark.parametrize("lesson", lessons())
def test_solutions_and_exercises_each_say_which_they_are(lesson):
    solution = notebook("solutions", lesson)
    shown, handed_out = map(rendered, (solution, without_answers(solution)))
    [title] = re.findall("<h1>(.*)</h1>", shown)
    assert re.fullmatch(rf"{lesson[:2]} · .*: solutions?", title)
    opening = shown.partition("</p>")[0]
    assert "holds the answer" in opening
    assert f'href="../exercises/{lesson}.ipynb"' in opening
    assert "with your code" not in shown

    [title] = re.findall("<h1>(.*)</h1>", handed_out)
    assert re.fullmatch(rf"{lesson[:2]} · .*: (exercises|practice)", title)
    assert "with your code" in handed_out.partition("</p>")[0]
    assert not re.search("holds the answer|exercise-only|--&gt;", handed_out)


def test_an_untouched_notebook_follows_its_solution(solution, tmp_path):
    assert make(solution).exit_code == 0
    edit(solution, "from memory", "by heart")
    assert "out of step" in make(solution, "--check").output
    assert make(solution).exit_code == 0
    assert "by heart" in (tmp_path / "exercises" / f"{QUICK}.ipynb").read_text(encoding="utf-8")


@pytest.mark.parametrize("harm", ["answered", "truncated"])
def test_a_learners_notebook_is_never_overwritten(solution, tmp_path, harm):
    make(solution)
    path = tmp_path / "exercises" / f"{QUICK}.ipynb"
    if harm == "answered":
        edit(path, "    raise NotImplementedError", "    return 42")
    else:
        path.write_bytes(path.read_bytes()[:2000])
    before = path.read_bytes()
    result = make(solution)
    assert (result.exit_code, path.read_bytes()) == (1, before)
    assert "it was kept" in result.output


def test_a_missing_marker_is_an_error(solution):
    edit(solution, "    ### END SOLUTION", "")
    with pytest.raises(ValueError, match="in pairs"):
        without_answers(nbformat.read(solution, 4))


@pytest.mark.ci
@pytest.mark.parametrize("lesson", LESSONS)
def test_filling_in_one_exercise_turns_exactly_that_check_green(lesson, tmp_path):
    names = [e.name for e in exercises().values() if e.lesson == lesson]
    solved = names.pop(len(names) // 2)
    source = notebook("solutions", lesson)
    book = nbformat.from_dict(without_answers(source))
    filled, worked = (
        next(cell for cell in b.cells if marks(cell).get("grade_id") == solved)
        for b in (book, source)
    )
    filled.source = worked.source
    nbformat.write(book, tmp_path / "handed_in.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--junitxml=report.xml"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=600, check=False)
    failures = [f.text for f in ElementTree.parse(tmp_path / "report.xml").iter("failure")]
    assert [re.findall(r"(\w+): not started", text)[:1] for text in failures] == [
        [n] for n in names
    ]
