"""Whose file is whose, and which counts. No notebook is run here."""

import os
import unicodedata
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashlab.course.catalogue import exercises
from flashlab.grading.intake import files, submissions
from flashlab.grading.intake.handed_in import counting
from flashlab.grading.results import Refused
from tests.course.helpers import notebook
from tests.grading.classroom import (
    FILE,
    FULL,
    LESSON,
    as_bytes,
    blank,
    code,
    graded,
    markdown,
    results_of,
    solved,
    typical,
    with_cells,
    write,
    zipped,
)

FOUR = "04_tiled_forward"
A, B, FOURTH = solved(), typical(), solved(FOUR)
SCRATCH = {"cells": [code("def merge(a, b): ...")], "metadata": {}}


def sorted_out(*paths):
    """For each student, the names of the files that count for lesson 03."""
    with ExitStack() as stack:
        found = submissions.find(paths, exercises().values(), stack).submissions
        return {s.student: [each.file.name for each in counting(s.work, LESSON)] for s in found}


LAYOUTS = {
    "a folder for each": ({f"ana/{FILE}": A, f"bo/{FILE}": B}, {"ana": [FILE], "bo": [FILE]}),
    "a class of one": ({f"ana/{FILE}": A}, {"ana": [FILE]}),
    "nested folders": (
        {f"ana/hw/week 3/{FILE}": A, "bo/x/y.ipynb": B},
        {"ana": [FILE], "bo": ["y.ipynb"]},
    ),
    "one student, nested": ({f"ana/3/{FILE}": A, "ana/4/x.ipynb": FOURTH}, {"ana": [FILE]}),
    "inside a wrapper": (
        {f"week3/ana/{FILE}": A, f"week3/bo/{FILE}": B},
        {"ana": [FILE], "bo": [FILE]},
    ),
    "different lessons each": ({f"ana/{FILE}": A, "bo/x.ipynb": FOURTH}, {"ana": [FILE], "bo": []}),
    "a file for each": (
        {"ana.ipynb": A, "bo.IPYNB": B, "README.txt": b"Due on Friday"},
        {"ana": ["ana.ipynb"], "bo": ["bo.IPYNB"]},
    ),
    "a damaged file for one": (
        {"ana.ipynb": A, "bo.ipynb": b"{"},
        {"ana": ["ana.ipynb"], "bo": []},
    ),
    "signed file names": (
        {f"ana_{FILE}": A, f"ana_{FOUR}.ipynb": FOURTH, f"{LESSON} - bo.ipynb": B},
        {"ana": [f"ana_{FILE}"], "bo": [f"{LESSON} - bo.ipynb"]},
    ),
    "one person's folder": (
        {FILE: A, "my fourth.ipynb": FOURTH, "Untitled.ipynb": SCRATCH, "images/a.png": b""},
        {"week": [FILE]},
    ),
    "renamed": (
        {f"ana/Copy of {LESSON} (1).ipynb": A, f"bo/{FILE.upper()}": A, "cy/résumé.ipynb.txt": A},
        {
            "ana": [f"Copy of {LESSON} (1).ipynb"],
            "bo": [FILE.upper()],
            "cy": ["résumé.ipynb.txt"],
        },
    ),
    "named for the wrong lesson": ({f"ana/{FOUR}.ipynb": A}, {"ana": [f"{FOUR}.ipynb"]}),
    "accents as macOS stores them": (
        {unicodedata.normalize("NFD", f"José/{FILE}"): A, f"李雷/{FILE}": B},
        {"José": [FILE], "李雷": [FILE]},
    ),
    "litter": (
        {
            f"ana/{FILE}": A,
            f"ana/.ipynb_checkpoints/{LESSON}-checkpoint.ipynb": B,
            f"__MACOSX/ana/._{FILE}": b"\0\5\26\7",
            ".DS_Store": b"",
        },
        {"ana": [FILE]},
    ),
    "a whole workspace": (
        {
            f"ana/course/exercises/{FILE}": B,
            f"ana/course/solutions/{LESSON}_.ipynb": A,
            f"ana/course/backups/{LESSON}.1.ipynb": A,
            f"ana/course/notebooks/{FILE}": notebook("notebooks", LESSON),
            f"bo/{FILE}": B,
        },
        {"ana": [FILE], "bo": [FILE]},
    ),
    "a PDF, a blank and a twin beside the work": (
        {
            "ana/a.ipynb": A,
            "ana/b.ipynb": A,
            "ana/blank.ipynb": blank(),
            "ana/scratch.ipynb": SCRATCH,
            f"ana/{LESSON}.pdf": b"%PDF-1.7",
            f"bo/{FILE}": B,
        },
        {"ana": ["a.ipynb"], "bo": [FILE]},
    ),
    "Canvas": (
        {
            f"liana_1001_5001_{FILE}": A,
            f"liana_1001_5002_{FOUR}-1.ipynb": FOURTH,
            "de_la_cruzbo_LATE_1002_5003_hw.ipynb": B,
            "ngcy_1003_5004_work.zip": zipped({f"work/{FILE}": A}),
        },
        {
            "de_la_cruzbo": ["de_la_cruzbo_LATE_1002_5003_hw.ipynb"],
            "liana": [f"liana_1001_5001_{FILE}"],
            "ngcy": [FILE],
        },
    ),
    "Moodle, with namesakes": (
        {
            f"Ana Li_71_assignsubmission_file_/{FILE}": A,
            f"Ana Li_72_assignsubmission_file/{FILE}": B,
            "Bo Ng_73_assignsubmission_file_hw.ipynb": B,
        },
        {
            "Ana Li (71)": [FILE],
            "Ana Li (72)": [FILE],
            "Bo Ng": ["Bo Ng_73_assignsubmission_file_hw.ipynb"],
        },
    ),
    "numbers that are not Canvas's": (
        {"cs_336_2026_ana.ipynb": A, "cs_336_2026_bo.ipynb": B},
        {f"cs_336_2026_{name}": [f"cs_336_2026_{name}.ipynb"] for name in ("ana", "bo")},
    ),
    "plots with numbers": (
        {f"ana/{FILE}": A, f"bo/{FILE}": B, **{f"bo/plots/n_{n}_64_a.pdf": b"%PDF" for n in "12"}},
        {"ana": [FILE], "bo": [FILE]},
    ),
    "one person's plot": ({FILE: A, "plot_128_256_a.pdf": b"%PDF"}, {"week": [FILE]}),
    "a dated wrapper": (
        {f"hw2_2026_1225_x/ana/{FILE}": A, "hw2_2026_1225_x/bo/x.ipynb": FOURTH},
        {"ana": [FILE], "bo": []},
    ),
    "one student from Canvas": ({"ana_1001_5001_x.zip": zipped({FILE: A})}, {"ana": [FILE]}),
    "late work apart": (
        {f"ana/{FILE}": A, f"late/bo/{FILE}": B, "late/cy/x.ipynb": FOURTH},
        {"ana": [FILE], "bo": [FILE], "cy": []},
    ),
    "numbered students": (
        {f"03/{FILE}": A, f"04/{FILE}": B, "student_03.ipynb": A},
        {"03": [FILE], "04": [FILE], "student_03": ["student_03.ipynb"]},
    ),
    "numbered lessons": (
        {"ana_03.ipynb": A, "Ana_04_final.ipynb": FOURTH, "bo-3.ipynb": B},
        {"Ana": ["ana_03.ipynb"], "bo": ["bo-3.ipynb"]},
    ),
    "the handout beside a class": (
        {f"exercises/{FILE}": blank(), f"ana_{FILE}": A, f"bo_{FILE}": B},
        {"ana": [f"ana_{FILE}"], "bo": [f"bo_{FILE}"], "exercises": [FILE]},
    ),
    "a write-up": ({f"ana_{FILE}": A, "writeup.pdf": b"%PDF"}, {"ana": [f"ana_{FILE}"]}),
    "a folder for each lesson": (
        {f"lesson3/{FILE}": A, "lesson 4/hw.ipynb": FOURTH, "images/a.png": b""},
        {"week": [FILE]},
    ),
    "an older try": ({FILE: A, f"old/{FILE}": B}, {"week": [FILE, FILE]}),
    "a blank that was opened": (
        {FILE: with_cells(blank(), "%pip install torch"), "hw2.ipynb": A},
        {"week": ["hw2.ipynb"]},
    ),
    "a word of a name is no label": (
        {f"{name}_{FILE}": A for name in ("li", "v_li", "my_li", "new_li", "li_ex", "old_li")},
        {name: [f"{name}_{FILE}"] for name in ("li", "v_li", "my_li", "new_li", "li_ex", "old_li")},
    ),
    "a label or a capital never joins two notebooks for a lesson": (
        {f"li_{FILE}": A, f"late_li_{FILE}": B, f"LI_hw2_{FILE}": A},
        {name: [f"{name}_{FILE}"] for name in ("li", "late_li", "LI_hw2")},
    ),
    "a copy is its maker's": (
        {f"li_{FILE}": A, f"Copy of li_{FILE}": B, f"bo_{LESSON} (1).ipynb": A},
        {"li": [f"Copy of li_{FILE}", f"li_{FILE}"], "bo": [f"bo_{LESSON} (1).ipynb"]},
    ),
    "folders with short names": (
        {f"{name}/{FILE}": A for name in ("My", "V", "Mine", ". Sukarno")},
        {name: [FILE] for name in ("My", "V", "Mine", ". Sukarno")},
    ),
    "students numbered with one digit": (
        {f"1_{FILE}": A, f"2_{FILE}": B},
        {"1": [f"1_{FILE}"], "2": [f"2_{FILE}"]},
    ),
    "one unnumbered file among numbered lessons": (
        {"ana_03.ipynb": A, "ana_04.ipynb": FOURTH, "bo.ipynb": B},
        {"ana": ["ana_03.ipynb"], "bo": ["bo.ipynb"]},
    ),
    "notebooks with no name in a class": (
        {FILE: A, f"{LESSON} (1).ipynb": B, f"bo_{FILE}": B},
        {FILE: [FILE], f"{LESSON} (1).ipynb": [f"{LESSON} (1).ipynb"], "bo": [f"bo_{FILE}"]},
    ),
    "other endings": (
        {f"ana_{FILE}": A, f"bo_{LESSON}.py": b"", "cy.json": A, "di.py": b"def merge(): ..."},
        {"ana": [f"ana_{FILE}"], "bo": [], "cy": ["cy.json"], "di": []},
    ),
    "nothing but litter": (
        {f"ana/{FILE}": A, f"bo/.ipynb_checkpoints/{FILE}": A},
        {"ana": [FILE], "bo": []},
    ),
    "a zip for each": (
        {"ana.zip": zipped({FILE: A}), "bo.zip": zipped({f"x/{FILE}": B})},
        {"ana": [FILE], "bo": [FILE]},
    ),
}


@pytest.mark.parametrize("as_zip", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_right_file_to_the_right_student(layout, as_zip, tmp_path):
    contents, expected = LAYOUTS[layout]
    if as_zip:
        path = write(tmp_path, {"week.zip": zipped(contents)}) / "week.zip"
    else:
        path = write(tmp_path / "week", contents)
    assert sorted_out(path) == expected


def test_files_given_one_by_one_belong_to_their_folder_or_their_name(tmp_path):
    write(tmp_path, {f"ana/{FILE}": A, "ana/4.ipynb": FOURTH, f"bo/{FILE}": B, "x/cy.ipynb": B})
    paths = [*tmp_path.glob("*/*.ipynb"), tmp_path / "bo" / ".." / "bo" / FILE]
    assert sorted_out(*paths) == {"ana": [FILE], "bo": [FILE], "x": ["cy.ipynb"]}
    assert sorted_out(tmp_path / "x" / "cy.ipynb") == {"cy": ["cy.ipynb"]}


@pytest.mark.parametrize("pattern", ["*.zip", "*/exercises", "*/"])
def test_each_of_several_paths_names_its_student(pattern, tmp_path):
    for name in "ana", "bo":
        workspace = {f"attn/exercises/{FILE}": A}
        write(tmp_path, {f"{name}.zip": zipped(workspace), f"{name}/exercises/hw2.ipynb": A})
    assert list(sorted_out(*tmp_path.glob(pattern))) == ["ana", "bo"]


def test_what_may_be_two_people_is_never_merged_without_a_word(tmp_path):
    contents = {f"secA/ana/{FILE}": blank(), "secA/bo/x.ipynb": blank(FOUR), f"cy/{FILE}": blank()}
    notes = {name: each.notes for name, each in graded(write(tmp_path, contents)).items()}
    assert notes["cy"] == []
    assert notes["secA"][0].startswith("ana, bo were taken as one person's work.")


def test_written_answers_are_shown_whole_even_from_notebooks_in_dispute(tmp_path):
    longer = with_cells(B, "flashlab.check(unmerge)", markdown("And so on."), at=1000)
    [student] = graded(write(tmp_path, {FILE: longer, f"old/{FILE}": A})).values()
    [written] = student.written
    assert "cancel.\n\n````python\nflashlab.check(unmerge)\n````\n\nAnd so on." in written.answer
    assert written.answer.endswith("in the inputs themselves.")


def test_a_write_up_is_not_blamed_for_a_missing_lesson(tmp_path):
    contents = {f"ana/{FILE}": blank(), "ana/report.pdf": b"%PDF", "bo/x.ipynb": blank(FOUR)}
    ana = graded(write(tmp_path, contents))["ana"]
    assert {mark.status for mark in ana.marks} == {"not_started"}
    assert "report.pdf is a PDF" in ana.notes[0]


def test_names_in_a_zip_from_macos_or_windows(tmp_path):
    data = zipped({f"Jos__/{FILE}": A, f"bo\\{FILE}": B}).replace(b"Jos__", "José".encode())
    assert list(sorted_out(write(tmp_path, {"c.zip": data}) / "c.zip")) == ["bo", "José"]


def test_a_zip_entry_cannot_climb_out(tmp_path):
    data = zipped({f"../../ana/{FILE}": blank(), f"/bo/{FILE}": blank()})
    path = write(tmp_path, {"a/b/c.zip": data}) / "a/b/c.zip"
    assert list(graded(path)) == ["ana", "bo"]
    assert [p for p in tmp_path.rglob("*") if p.is_file()] == [path]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({FILE: as_bytes(A)[:4000]}, f"{FILE} is cut short or damaged"),
        ({FILE: as_bytes(A)[:4000], "blank.ipynb": blank()}, "is cut short"),
        ({"hw.html": b"<!DOCTYPE html><html>"}, "hw.html is an HTML page"),
        ({FILE: b"\n<!DOCTYPE html><html>"}, "is an HTML page"),
        ({"hw.pdf": b"%PDF-1.7"}, "hw.pdf is a PDF"),
        ({FILE: b""}, "is empty"),
        ({FILE: notebook("notebooks", LESSON)}, "is lesson 03 itself"),
        ({FILE: b"def merge(): ..."}, "is plain text"),
        ({FILE: b'{"cells": "\xe9"}'}, "is not Unicode text"),
        ({FILE: b"[1, 2]"}, "does not hold a notebook's cells"),
        ({FILE: b'{"cells": [{"cell_type": "Code"}]}'}, "cell 1 is of type 'Code'"),
        ({FILE: b'{"cells": [3]}'}, "does not hold a notebook's cells"),
        ({FILE: b'{"a":' * 100_000}, "is cut short or damaged"),
        ({"hw.zip": zipped({FILE: A})[:500]}, "hw.zip cannot be read"),
        ({"hw.py": b"def merge(): ..."}, "Nothing that was handed in is a notebook"),
        ({"a.ipynb": A, "b.ipynb": B}, "2 different notebooks for 03_online_softmax: bo/a.ipynb"),
        ({FILE: with_cells(A, *["1"] * 1000)}, "cells, and the limit is 1,000"),
        ({"hw.zip": zipped({FILE: b" " * 30 * files.MB})}, "is 30.0 MB, and the limit is 25 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_graded_gets_a_row_with_the_cause(contents, cause, tmp_path):
    theirs = {f"bo/{name}": content for name, content in contents.items()}
    students = graded(write(tmp_path, {f"ana/{FILE}": blank(), **theirs}))
    assert {mark.status for mark in students["ana"].marks} == {"not_started"}
    assert (students["bo"].score, students["bo"].max_score) == (0, FULL)
    assert all(mark.status == "error" and cause in mark.message for mark in students["bo"].marks)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / FILE).open("wb") as file:
        file.truncate(2**40)
    [student] = graded(tmp_path / FILE).values()
    assert student.notes == [f"{FILE} is 1,048,576.0 MB, and the limit is 25 MB."]


@pytest.mark.parametrize("as_zip", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MOST_FILES", 3, "holds more than 3 files"),
        ("LARGEST_UNPACKED", files.MB, "holds more than 1 MB"),
        ("LARGEST_INNER_ZIP", 1000, "and the limit is"),
    ],
)
def test_a_zip_past_a_limit_costs_only_its_student(
    limit, value, cause, as_zip, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, limit, value)
    big = zipped({FILE: A, **{f"data/{n}": bytes(files.MB) for n in range(3)}})
    contents = {"ana_1001_5001_all.zip": big} | {
        f"s{n}_200{n}_600{n}_{FILE}": blank() for n in range(4)
    }
    write(tmp_path, {"c.zip": zipped(contents)} if as_zip else contents)
    students = graded(tmp_path / "c.zip" if as_zip else tmp_path)
    assert {(m.status, cause in m.message) for m in students.pop("ana").marks} == {("error", True)}
    assert [(each.max_score, each.notes) for each in students.values()] == [(FULL, [])] * 4


def test_one_bad_path_among_several_is_a_row(tmp_path):
    write(tmp_path, {f"ana/{FILE}": blank(), "bo.zip": b"PK", "cy/hw.py": b"", "notes.txt": b"x"})
    results = results_of(*tmp_path.iterdir())
    ana, bo, cy = (each.notes for each in results.students)
    assert (ana, bo) == ([], ["bo.zip cannot be read (File is not a zip file)."])
    assert cy == ["Nothing that was handed in is a notebook (.ipynb).", "Not used: hw.py."]
    assert results.notes == ["Not graded, since no student is named by them: notes.txt."]


def test_an_empty_folder_a_pipe_and_a_loop_of_links(tmp_path):
    write(tmp_path, {f"ana/{FILE}": blank(), "cy/notes.txt": b""})
    (tmp_path / "bo").mkdir()
    os.mkfifo(tmp_path / "cy" / FILE)
    (tmp_path / "ana" / "up").symlink_to(tmp_path)
    notes = {name: each.notes for name, each in graded(tmp_path).items()}
    assert notes == {
        "ana": ["A link, so not followed: up."],
        "bo": ["Nothing that was handed in is a notebook (.ipynb)."],
        "cy": [f"{FILE} is not a plain file.", "Not used: notes.txt."],
    }


@pytest.mark.parametrize("contents", [{"a.txt": b""}, {"class.zip": b"not a zip"}])
def test_a_path_with_nothing_to_grade_is_refused(contents, tmp_path):
    write(tmp_path, contents)
    with pytest.raises(Refused, match=r"There is no notebook in|class.zip cannot be read"):
        graded(next(tmp_path.glob("*.zip"), tmp_path))


def test_a_scratch_notebook_adds_no_lesson(tmp_path):
    contents = {f"ana/{FILE}": blank(), "ana/try.ipynb": {"cells": [code("def attention(): ...")]}}
    students = graded(write(tmp_path, {**contents, "bo/x.ipynb": blank(FOUR)}))
    both = FULL + sum(e.points for e in exercises().values() if e.lesson == FOUR)
    assert [each.max_score for each in students.values()] == [both, both]
    assert f"No notebook for {FOUR} was handed in" in students["ana"].marks[-1].message
    assert students["ana"].notes == [
        "try.ipynb is for 01_naive_attention, which is not being graded."
    ]


NAME = st.text(
    st.characters(categories=["L", "N"], include_characters=" -'"), min_size=1, max_size=12
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sets(NAME.map(files.clean), min_size=2, max_size=4), st.sampled_from(["", "a/", "a/b/"]))
def test_any_names_keep_their_own_work(tmp_path_factory, names, inside):
    contents = {f"{name}/{inside}{n}.ipynb": A for n, name in enumerate(sorted(names))}
    path = write(tmp_path_factory.mktemp("zip"), {"class.zip": zipped(contents)}) / "class.zip"
    assert sorted_out(path) == {name: [f"{n}.ipynb"] for n, name in enumerate(sorted(names))}
