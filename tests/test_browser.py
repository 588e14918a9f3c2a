"""A learner at work in JupyterLab, in a real browser."""

import re
import sys
from pathlib import Path

import nbformat
import pytest

from tests import lab_driver
from tests.grading.classroom import NAMES
from tests.lab_driver import SCRIPTS, Lab, expect, pixels, run, until
from tests.workbench.test_stepping import UNSCALED_SUM

pytestmark = lab_driver.MARKS

WIDGETS = (
    """import torch
from flashlab.viz import online_softmax as figures
from flashlab.viz.style import Picture
from flashlab.viz.widget import Explorer, slider
figures.merge_widget(torch.tensor([12.0, 2]), torch.tensor([30.0, 5]))""",
    """def draw(n):
    return Picture(f"<b>{6 // n}</b> each", height=0.5)
Explorer(draw, n=slider("n", range(4), 1), play="n")""",
    "from flashlab.viz import tiled_forward\ntiled_forward.tile_walk_widget()",
)
BROKEN = re.compile("Error displaying widget|Loading widget")


@pytest.fixture(scope="module")
def browser():
    with lab_driver.browsing() as browser:
        yield browser


@pytest.fixture(scope="module")
def course(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("course")
    with lab_driver.serving(folder, [sys.executable, "-m", "flashlab", "lab"]) as link:
        lab = Lab(browser, link, folder)
        lab.opened("00 · Start here")
        yield lab


@pytest.fixture
def lab(course):
    """The one `flashlab lab` that these tests share."""
    yield course
    course.clear()


@pytest.fixture
def plain_lab(browser, tmp_path):
    command = [Path(SCRIPTS, "jupyter"), "lab", "--ip=127.0.0.1", "--allow-root"]
    with lab_driver.serving(tmp_path, command) as link:
        lab = Lab(browser, link, tmp_path)
        yield lab
        lab.page.close()


def picture_in(cell):
    """The one picture that a cell shows, at the course's width or the column's, with no error."""
    picture = cell.locator("img:visible")
    expect(picture).to_have_count(1)
    expect(cell).not_to_contain_text(BROKEN, use_inner_text=True)
    until(lambda: 600 < (picture.bounding_box() or {"width": 0})["width"] <= 768)
    return picture


def nudge(cell, key):
    """Move a widget's first slider, and give the picture that it then shows."""
    picture = cell.locator("img.widget-image")
    address = picture.get_attribute("src")
    cell.locator(".noUi-handle").first.press(key)
    expect(picture).not_to_have_attribute("src", address)
    return pixels(picture_in(cell))


def spare_catches_up(cell):
    live = pixels(cell.locator("img.widget-image"))
    until(lambda: pixels(cell.locator("img.flashlab-spare")) == live)


def settled(notebook):
    """Until the widgets' manager has had its say on what the kernel holds."""
    notebook.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.ready")
    expect(notebook).not_to_contain_text("Loading widget")
    return notebook


def tab_words(lab):
    return lab.page.locator(".lm-DockPanel-tabBar .lm-TabBar-tabLabel").evaluate_all(
        "labels => labels.map(x => [getComputedStyle(x, '::before').content, x.textContent])"
    )


def found_in_a_terminal(lab):
    lab.command("terminal:create-new")
    terminal, found = lab.page.locator(".jp-Terminal"), lab.folder / "found"
    expect(terminal.locator("textarea")).to_be_focused()
    lab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.content.session.connectionStatus === 'connected'"
    )
    lab.page.keyboard.type('echo "at $(command -v flashlab)" > "$JUPYTER_SERVER_ROOT/found"\n')
    return until(lambda: found.exists() and found.read_text(encoding="utf-8")).strip()


def test_an_exercise_is_failed_hinted_at_passed_and_put_on_the_map(lab):
    start = lab.open("notebooks/00_start_here.ipynb", "00 · Start here")
    start.get_by_role("link", name="practice notebook").click()
    practice = lab.opened("00 · Start here: practice")
    _, answer, check, hint = practice.locator(".jp-CodeCell").all()
    lab.run_all(practice)
    expect(check).to_contain_text("row_shares: not started.")

    run(answer, "def row_shares(x):\n    return x / x.sum()")
    failure = run(check)
    expect(failure).to_contain_text("right with one row, wrong with two rows")
    expect(failure).not_to_contain_text("Traceback")
    expect(run(hint, 'flashlab.hint("row_shares")')).to_contain_text("Hint 1 of")

    failure.get_by_role("link", name="Open lesson 00").click()
    section = lab.opened("00 · Start here").get_by_role("heading", name="One exercise, together")
    expect(section).to_be_in_viewport()
    lab.page.get_by_role("tab", name="Exercises").click()

    run(answer, "def row_shares(x):\n    return x / x.sum(-1, keepdim=True)")
    expect(run(check)).to_contain_text("row_shares: passed")

    lab.command("docmanager:save")
    shown = run(hint, "flashlab.progress()")
    expect(shown).to_contain_text(re.compile(r"1 of \d+ exercises solved"))
    shown.locator(".next").get_by_role("link", name="01 · Naive attention").click()
    expect(lab.front("01 · Naive attention")).to_be_visible()


def test_run_all_goes_on_past_unsolved_exercises_and_stops_at_other_errors(lab):
    lab.write(
        "unsolved.ipynb",
        "Unsolved",
        "import flashlab\nflashlab.setup()\ndef merge(*parts):\n    raise NotImplementedError",
        "flashlab.check(merge)",
        "merge()",
        "flashlab.check(lambda x: x, 'row_shares')",
        "flashlab.check(lambda x: x / x.sum(-1, keepdim=True), 'row_shares')",
        "!command -v flashlab",
        "1 / 0",
        "print('too far')",
    )
    notebook = lab.open("unsolved.ipynb", "Unsolved")
    lab.run_all(notebook)
    _, stub, use, wrong, right, shell, error, last = notebook.locator(".jp-OutputArea").all()
    expect(error).to_contain_text("ZeroDivisionError")
    expect(stub).to_contain_text("merge: not started")
    expect(use).to_contain_text("merge is not written yet")
    expect(use).not_to_contain_text("Traceback")
    expect(wrong.get_by_role("link", name="Open lesson 00")).to_be_visible()
    expect(right).to_contain_text("row_shares: passed")
    expect(shell).to_have_text(str(Path(SCRIPTS, "flashlab")))
    expect(last).to_have_text("")


def test_widgets_move_and_then_outlive_their_kernel(lab, browser):
    lab.write("widgets.ipynb", "Widgets", *WIDGETS)
    notebook = lab.open("widgets.ipynb", "Widgets")
    lab.run_all(notebook)
    merge, shares = notebook.locator(".jp-CodeCell").all()[:2]
    expect(merge.locator("img.widget-image")).to_be_visible()
    first, last = pixels(picture_in(merge)), nudge(merge, "ArrowLeft")
    assert last != first
    expect(picture_in(merge)).to_have_accessible_name(re.compile("^Part B holds 88.1%"))
    spare_catches_up(merge)

    shares.locator(".noUi-handle").press("ArrowLeft")
    expect(shares.get_by_role("alert")).to_contain_text("ZeroDivisionError")
    expect(shares.get_by_role("alert")).to_contain_text('at: return Picture(f"<b>{6 // n}</b>')
    expect(shares.locator("img:visible")).to_have_count(0)
    shares.locator(".widget-play button").first.click()
    expect(shares.locator(".widget-readout")).to_have_text("3")
    expect(picture_in(shares)).to_have_accessible_name(re.compile("^<b>2</b> each"))
    expect(shares.get_by_role("alert")).to_have_count(0)

    lab.put_away()
    notebook = settled(lab.open("widgets.ipynb", "Widgets"))
    merge, _, walk = notebook.locator(".jp-CodeCell").all()[:3]
    expect(walk.get_by_role("slider").first).to_be_visible()  # the browser draws this one itself
    assert pixels(picture_in(merge)) == last
    expect(picture_in(merge)).to_have_accessible_name(re.compile("^Part B holds 88.1%"))

    # Jupyter trusts a notebook by a signature of its contents, which any change from outside voids.
    saved = nbformat.read(lab.folder / "widgets.ipynb", 4)
    saved.cells[0].source = "# Untrusted"
    nbformat.write(saved, lab.folder / "untrusted.ipynb")
    merge, _, walk = lab.open("untrusted.ipynb", "Untrusted").locator(".jp-CodeCell").all()[:3]
    picture_in(walk)
    assert pixels(picture_in(merge)) == first
    assert pixels(exported(browser, saved)) == first


def exported(browser, book):
    """The picture of a notebook's first code cell, in nbconvert's HTML with no network."""
    from nbconvert import HTMLExporter

    page = browser.new_page()
    page.set_content(HTMLExporter().from_notebook_node(book)[0])
    return picture_in(page.locator(".jp-CodeCell").first)


def test_a_failed_verify_opens_at_the_wrong_step(lab):
    lab.write(
        "stepper.ipynb",
        "Stepper",
        f"import flashlab, torch{UNSCALED_SUM}x = [*torch.randn(3, 16, 8)]\n"
        "flashlab.trace(tiled, *x)",
        "flashlab.verify(lambda *x: tiled(*x)[0], flashlab.naive_attention, inputs=[x])",
    )
    notebook = lab.open("stepper.ipynb", "Stepper")
    lab.run_all(notebook)
    traced, failed = notebook.locator(".jp-OutputArea").all()[:2]
    traced.locator(".path").click()
    lab.page.keyboard.press("ArrowDown")  # which JupyterLab would take, to go to the next cell
    lab.page.keyboard.press("ArrowRight")
    expect(traced.locator(".turn")).to_have_text("this line: 2 of 4")
    expect(traced.locator(".current")).to_contain_text("new = torch.maximum")

    expect(failed).to_contain_text("at: den = den + e.sum(-1)")
    expect(failed.locator(".current")).to_contain_text("den = den + e.sum(-1)")
    expect(failed.locator(".made")).to_contain_text("den should be")


def test_a_tab_says_which_of_a_lessons_three_notebooks_it_holds(lab):
    for path in "notebooks/99_x", "exercises/99_x", "solutions/99_x", "notebooks/mine":
        lab.write(f"{path}.ipynb", "A title")
        no_kernel = {"shouldStart": False, "canStart": False}
        lab.command("docmanager:open", path=f"{path}.ipynb", kernelPreference=no_kernel)
    expected = [[f'"{word}"', "99_x.ipynb"] for word in ("Lesson", "Exercises", "Solutions")]
    until(lambda: tab_words(lab)[-4:] == [*expected, ["none", "mine.ipynb"]])
    lab.page.evaluate(
        """async () => {
            const {context} = jupyterapp.shell.currentWidget;
            await context.ready;
            await context.rename("98_mine.ipynb");
        }"""
    )
    until(lambda: tab_words(lab)[-1] == ['"Lesson"', "98_mine.ipynb"])


def test_flashlab_is_on_the_terminals_path(lab):
    assert found_in_a_terminal(lab) == f"at {Path(SCRIPTS, 'flashlab')}"


@pytest.mark.slow
def test_widgets_reopen_from_saved_state_and_from_a_living_kernel(plain_lab, browser):
    lab = plain_lab
    lab.menu("Settings", "@jupyter-widgets/jupyterlab-manager:saveWidgetState")
    lab.write("widgets.ipynb", "Widgets", *WIDGETS)
    notebook = lab.open("widgets.ipynb", "Widgets")
    lab.run_all(notebook)
    merge = notebook.locator(".jp-CodeCell").first
    moved = nudge(merge, "ArrowLeft")

    lab.command("docmanager:save")
    lab.page.reload()
    lab.opened("Widgets")
    last = nudge(merge, "ArrowLeft")
    assert last != moved

    lab.put_away()
    saved = nbformat.read(lab.folder / "widgets.ipynb", 4)
    assert "widgets" in saved.metadata
    lab.open("widgets.ipynb", "Widgets")
    expect(merge.locator("img.widget-image")).to_be_visible()
    assert pixels(picture_in(merge)) == last
    assert pixels(exported(browser, saved)) == moved  # a page that is reloaded updates no spare


@pytest.mark.slow
def test_a_whole_lesson_and_its_exercises_under_plain_jupyter_lab(plain_lab):
    lab, path, title = plain_lab, "notebooks/03_online_softmax.ipynb", "03 · Online softmax"
    start = lab.open("notebooks/00_start_here.ipynb", "00 · Start here")
    start.get_by_role("table").get_by_role("link", name=title).first.click()
    lesson = lab.opened(title)
    lab.run_all(lesson)
    expect(lesson.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    merge = lesson.locator(".jp-CodeCell", has_text="merge_widget(")
    last = nudge(merge, "ArrowLeft")
    spare_catches_up(merge)
    lab.put_away()
    settled(lab.open(path, title))
    assert pixels(picture_in(merge)) == last
    expect(lesson).not_to_contain_text(BROKEN, use_inner_text=True)

    start = lab.open("notebooks/00_start_here.ipynb", "00 · Start here")
    start.get_by_title("online_entropy: not started").click()  # on the map that is stored
    exercises = lab.opened(f"{title}: exercises")
    expect(exercises.get_by_role("heading", name="How spread out")).to_be_in_viewport()
    lab.run_all(exercises)
    expect(exercises.locator(".jp-OutputArea", has_text="not started")).to_have_count(len(NAMES))
    twins = sorted(word for word, name in tab_words(lab) if name == "03_online_softmax.ipynb")
    assert twins == ['"Exercises"', '"Lesson"']
    assert found_in_a_terminal(lab) == f"at {Path(SCRIPTS, 'flashlab')}"
