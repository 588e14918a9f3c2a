import _thread
import re
import time
from html import unescape
from pathlib import Path
from urllib.parse import unquote

import pytest
from jupyter_client.manager import start_new_kernel

import flashlab
from flashlab import extras
from flashlab.course.catalogue import exercises
from flashlab.course.material import WorkspaceError, lessons
from flashlab.grading import batch
from flashlab.grading.results import Mark
from flashlab.grading.run import isolation, scratch
from flashlab.grading.run.nbval_run import Interrupted
from flashlab.workspace.progress.course_map import course_map, outline
from flashlab.workspace.progress.showing import Progress
from tests.course.helpers import notebook
from tests.grading.classroom import (
    FILE,
    NAMES,
    blank,
    code,
    markdown,
    solved,
    typical,
    with_cells,
    without_kernels,
    write,
)

COUNT = 1 + len(NAMES)  # with lesson 00's
CALL = "flashlab.progress()"
FIRST, THREE = "exercises/00_start_here.ipynb", f"exercises/{FILE}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A workspace of two lessons, seen from where a lesson runs."""
    names = "00_start_here", "03_online_softmax"
    files = {f"exercises/{name}.ipynb": blank(name) for name in names}
    write(home := tmp_path / "my cöurse", files | {f"notebooks/{n}.ipynb": {} for n in names})
    monkeypatch.chdir(home / "notebooks")
    monkeypatch.setenv("FLASHLAB_CACHE_DIR", str(tmp_path / "cache"))
    return home


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(isolation, "unavailable", lambda: "it has no Landlock")
    monkeypatch.setattr(batch, "default_jobs", lambda _: 1)
    return without_kernels(monkeypatch)


def lessons_of(runs):
    return [run.exercises[0].lesson[:2] for run in runs]


def links(shown):
    return [unquote(unescape(each)) for each in re.findall(r'href="(.*?)"', shown._repr_html_())]


def mapped(statuses, rest="not_started", said="No."):
    marks = [
        Mark.of(e, statuses.get(name, rest), f"{name}: {said}\nAnd more.")
        for name, e in exercises().items()
    ]
    return Progress(course_map(marks, {}, []))


def test_the_outline_has_every_lesson_under_its_own_title():
    assert [name for _, name, _ in outline()] == lessons("notebooks")
    for _, name, title in outline():
        assert notebook("notebooks", name).cells[0].source.startswith(f"# {title}")
    assert [part for part, name, _ in outline() if name.startswith("07")] == [
        "Part II: the kernel, in Triton"
    ]


def test_lesson_00_stores_the_map_of_a_new_learner():
    [cell] = (c for c in notebook("notebooks", "00_start_here").cells if c.source == CALL)
    [output] = cell.outputs
    count = len(exercises())
    assert output.data["text/plain"].startswith(f"0 of {count} exercises solved: 0 failing")


def test_untouched_notebooks_are_never_run(home, runs, capsys):
    text = str(flashlab.progress())
    assert text.startswith(f"0 of {COUNT} exercises solved: 0 failing, {COUNT} not started")
    assert text.endswith(f"Next: read 00_start_here.ipynb, then do row_shares in ../{FIRST}")
    assert (runs, capsys.readouterr().out) == ([], "")


def test_only_a_notebook_whose_code_changed_is_run_again(home, runs, capsys):
    write(home, {FIRST: solved("00_start_here"), THREE: typical()})
    before = str(flashlab.progress())
    assert lessons_of(runs) == ["00", "03"]
    assert capsys.readouterr().out.endswith("2 of 2 done.\n")
    assert not any(run.settings.isolate for run in runs)
    write(home, {THREE: with_cells(typical(), markdown("A note."), at=len(typical()["cells"]))})
    assert str(flashlab.progress()) == before
    assert len(runs) == 2
    write(home, {THREE: solved()})
    flashlab.progress()
    assert lessons_of(runs) == ["00", "03", "03"]


def test_an_interrupt_keeps_what_has_finished(home, runs, monkeypatch):
    write(home, {FIRST: solved("00_start_here"), THREE: typical()})
    usual = batch.NotebookRun.run

    def run(self, files, cancel):
        if not runs:
            return usual(self, files, cancel)
        _thread.interrupt_main()
        assert cancel.wait(60)
        raise Interrupted

    with monkeypatch.context() as patch:
        patch.setattr(batch.NotebookRun, "run", run)
        with pytest.raises(KeyboardInterrupt, match="marks so far are kept"):
            flashlab.progress()
    flashlab.progress()
    assert lessons_of(runs) == ["00", "03"]


def test_links_lead_to_the_copy_that_counts_and_to_no_lesson_that_is_missing(home, runs):
    write(home, {"exercises/03 my copy#2.ipynb": typical()})
    (home / "notebooks" / FILE).unlink()
    shown = flashlab.progress()
    assert "../exercises/03%20my%20copy%232.ipynb#3.-Merge-two-partial" in shown._repr_html_()
    assert {link for link in links(shown) if "#" not in link} == {"00_start_here.ipynb"}


def test_every_exercise_of_the_course_is_linked_at_a_heading_of_its_own(home, runs):
    write(home, {f"exercises/{name}.ipynb": blank(name) for name in lessons()})
    shown = flashlab.progress()
    assert len({x for x in links(shown) if re.search(r"#\d+\.-", x)}) == len(exercises())
    assert (runs, str(home.parent) in shown._repr_html_() + str(shown)) == ([], False)


@pytest.mark.parametrize(
    ("statuses", "rest", "last"),
    [
        ({"row_shares": "passed"}, "not_started", "Next: read 01 · Naive attention, then do stab"),
        ({"merge": "passed"}, "not_started", "Next: do online_softmax_stats"),
        ({"attention": "error", "merge": "passed"}, "not_started", "Next: mend attention"),
        ({}, "passed", "Every exercise passes."),
    ],
)
def test_what_comes_next(statuses, rest, last):
    shown = mapped(statuses, rest)
    assert str(shown).splitlines()[-1].startswith(last)
    assert last in " ".join(re.sub("<.*?>", "", shown._repr_html_()).split())


def test_a_failure_is_one_line_and_stays_text():
    shown = mapped({"merge": "failed"}, said="it raised <script>\x1b[2J")
    assert "x merge: it raised <script>\ufffd[2J\n" in str(shown)
    assert "it raised &lt;script&gt;" in shown._repr_html_()
    assert "And more" not in str(shown) + shown._repr_html_()


def test_a_damaged_notebook_is_named(home, runs):
    write(home, {THREE: b"{ half a noteb"})
    assert f"x merge: {FILE} " in str(flashlab.progress())


@pytest.mark.parametrize("path", ["cache", "cache/progress.sqlite"])
def test_a_cache_that_cannot_be_used_costs_only_time(home, runs, path):
    write(home.parent, {path: b"not a database" * 99})
    write(home, {THREE: typical()})
    assert "Marks cannot be kept in" in str(flashlab.progress())
    assert (len(runs), (home.parent / path).read_bytes()) == (1, b"not a database" * 99)


def test_other_peoples_work_is_not_run_without_isolation(home, runs):
    write(home, {f"exercises/ana/{FILE}": solved(), f"exercises/ben/{FILE}": typical()})
    with pytest.raises(WorkspaceError, match="other people's work"):
        flashlab.progress()
    assert runs == []


def test_missing_packages_are_named_only_where_there_is_work_to_mark(home, monkeypatch):
    monkeypatch.setattr(extras, "missing", lambda: ["jupyterlab", "nbval"])
    with pytest.raises(WorkspaceError, match=r"install nbval$"):
        flashlab.progress()
    monkeypatch.chdir(home.parent)
    shown = flashlab.progress()
    assert "There is no exercises folder here or above" in shown._repr_html_()
    assert links(shown) == []


def test_a_notebook_that_is_being_graded_grades_nothing(home, runs, monkeypatch):
    write(home, {THREE: typical()})
    monkeypatch.setenv(scratch.VARIABLE, str(home))
    assert "nothing is marked" in str(flashlab.progress())
    assert runs == []


@pytest.mark.slow
def test_in_a_kernel_with_no_sandbox_through_an_interrupt(home):
    began = home.parent / "began"
    stuck = code(f"import time; open({str(began)!r}, 'w').close(); time.sleep(999)")
    write(home, {FIRST: solved("00_start_here"), THREE: with_cells(typical(), stuck)})
    manager, client = start_new_kernel(cwd=str(Path.cwd()))
    try:
        client.execute(
            "import flashlab.grading.batch\nflashlab.grading.batch.default_jobs = lambda _: 1\n"
            "flashlab.grading.run.isolation.unavailable = lambda: 'it is a Mac'\n"
            "flashlab.progress()"
        )
        deadline = time.monotonic() + 300
        while not began.exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        manager.interrupt_kernel()
        assert "marks so far are kept" in client.get_shell_msg(timeout=60)["content"]["evalue"]

        write(home, {THREE: typical()})
        seen = []
        client.execute_interactive("flashlab.progress()", output_hook=seen.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    contents = [message["content"] for message in seen]
    assert "".join(each.get("text", "") for each in contents).endswith("1 of 1 done.\n")
    [text] = (each["data"]["text/plain"] for each in contents if "data" in each)
    assert text.startswith(f"{COUNT - 3} of {COUNT} exercises solved: 2 failing, 1 not started")
    assert "+ x + + . x" in text
    assert text.endswith(f"Next: mend online_weighted_mean in ../{THREE}")
