"""A roster is read alike however a spreadsheet saved it, or is refused with its cause."""

import csv
import itertools
from html import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashlab.grading.results import Refused
from flashlab.grading.roster import reading
from tests.grading.classroom import zipped
from tests.grading.systems import CANVAS, MOODLE, as_csv, participant

NAMES = ["José Núñez", "Wei Li", "Wei Li", "Zoë O'Brien", "Ana Müller"]
IDS = ["101", "102", "103", "1104", "105"]
LIST = [["Surname", "First name", "Student ID"]]
LIST += [[*name.split()[::-1], id] for name, id in zip(NAMES, IDS, strict=True)]
ROSTERS = {
    "Canvas": (CANVAS, [", ".join(name.split()[::-1]) for name in NAMES]),
    "Moodle": (MOODLE, NAMES),
    "": (LIST, NAMES),
}


def workbook(**sheets):
    """An OpenDocument spreadsheet, in which a cell of digits is a number."""

    def cell(text):
        kind = f'"float" office:value="{text}"' if text.isdecimal() else '"string"'
        inside = f"<text:p>{escape(text)}</text:p>"
        return f"<table:table-cell office:value-type={kind}>{inside}</table:table-cell>"

    def sheet(name, rows):
        lines = (f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{"".join(lines)}</table:table>'

    content = f"<office:body>{''.join(itertools.starmap(sheet, sheets.items()))}</office:body>"
    kind = b"application/vnd.oasis.opendocument.spreadsheet"
    return zipped({"mimetype": kind, "META-INF/manifest.xml": b"", "content.xml": content.encode()})


SAVED = {
    "clean": lambda rows: as_csv(rows).encode(),
    "CSV UTF-8": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "Unicode text": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "semicolons": lambda rows: f"sep=;\r\n{as_csv(rows, delimiter=';')}".encode("utf-8-sig"),
    "all quoted, CR": lambda rows: as_csv(
        rows, quoting=csv.QUOTE_ALL, lineterminator="\r"
    ).encode(),
    "titled": lambda rows: as_csv([["Autumn, 2026"], [], *rows, [""] * 9]).encode(),
    "padded": lambda rows: as_csv([["", *(f" {c}\xa0" for c in r), ""] for r in rows]).encode(),
    "reordered": lambda rows: as_csv([row[::-1] for row in rows]).encode(),
    "joined": lambda rows: as_csv(rows + rows[:1] + rows[-2:]).encode(),
    "workbook": lambda rows: workbook(Notes=[["See the other sheet"]], Class=rows),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "roster.csv").write_bytes(data)
        return reading.read(path)

    return read


@pytest.mark.parametrize("system", ROSTERS)
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_people(read, system, way):
    rows, names = ROSTERS[system]
    roster = read(SAVED[way](rows))
    assert (roster.system, roster.notes) == (system, [])
    assert [(each.name, each.id) for each in roster.people] == list(zip(names, IDS, strict=True))


@pytest.mark.parametrize(
    "text",
    ["Li, Wei\nZoë\n", 'Name\n"Li, Wei"\nZoë', "Student\nLi, Wei\n\nZoë", '"Li, Wei",,\nZoë,,'],
)
def test_a_list_may_be_only_names(read, text):
    assert [each.name for each in read(text.encode()).people] == ["Li, Wei", "Zoë"]


@pytest.mark.parametrize("id", ["1104.0", "1,104", "1 104", "'1104", "001104"])
def test_an_id_may_have_been_formatted(read, id):
    data = as_csv([[id if cell == "1104" else cell for cell in row] for row in CANVAS]).encode()
    assert [each.id for each in read(data).people] == IDS


def test_unicode_is_never_taken_for_anything_else(read):
    names = ["邦汾供沉邦汾供沉邦汾", "Zoë"]
    rows = [MOODLE[0], *(participant(n, name) for n, name in enumerate(names))]
    assert [each.name for each in read(as_csv(rows).encode()).people] == names


def test_a_name_that_holds_its_other_half_and_a_long_cell_are_read_whole(read):
    data = f"Last name,Name,Text\nLi,Lin,{'x' * 200_000}\nLi,Wei Li,a \x96 b".encode()
    assert [each.name for each in read(data).people] == ["Lin Li", "Wei Li"]


def test_a_row_that_is_no_students_is_named(read):
    roster = read(as_csv([*CANVAS, ["Mean", "", "", "", "", "13.5"]]).encode())
    assert (len(roster.people), roster.notes) == (
        5,
        ["Line 9 of roster.csv is no student's: Mean 13.5"],
    )


@pytest.mark.parametrize(
    ("status", "days"),
    [
        ("Submitted for grading - Graded", 0),
        ("Submitted for grading - 1 day 12 hours late - Graded", 1.5),
        ("Draft (not submitted) - 36 mins late", 0.025),
        ("Submitted for grading - Extension granted until: Monday, 2 November 2026", 0),
    ],
)
def test_moodle_says_how_late(read, status, days):
    [person] = read(as_csv([MOODLE[0], participant(7, "Late", status)]).encode()).people
    assert person.late.days == pytest.approx(days)


ELSEWHERE = {"shift_jis": "佐藤花子", "gbk": "王小明", "cp949": "김민준", "cp1251": "Иван Петров"}
ELSEWHERE |= {"cp1250": "Łukasz Wójcik", "cp1253": "Ελένη", "cp1254": "Ayşe Yılmaz"}
# Each of these is also a likely name in another code page: Dvoøák, Eglë, Muńoz.
ELSEWHERE |= {"iso8859_2": "Dvořák", "cp1257": "Eglė", "mac_roman": "Muñoz", "cp1252": "Muñoz"}
GERMAN = ["ID", "Vollständiger Name", "E-Mail-Adresse", "Status", "Bewertung", "Bestwertung", "…"]
GERMAN += ["Zuletzt geändert (Abgabe)", "Zuletzt geändert (Bewertung)", "Feedback"]


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "lists nobody"),
        (as_csv(CANVAS[:3]), "lists nobody"),
        (as_csv(CANVAS).replace("1104", "1.104"), "'1.104' as the id in line 7"),
        (as_csv(LIST).replace("1104", "1.23457E+11"), "as the id in line 5"),
        (as_csv(CANVAS).replace("1104", ""), "no ID in line 7"),
        (as_csv(CANVAS).replace("1104", "105"), "id 105 in lines 7 and 8"),
        (as_csv(CANVAS).replace('"Li, Wei"', "Li, Wei"), "more cells in line 5"),
        (as_csv(CANVAS).replace('"Li, Wei"', '"Li, Wei'), "quotation mark at line 5"),
        (as_csv([GERMAN, *MOODLE[1:]]).replace("Participant ", "Teilnehmer/in"), "not in English"),
        (as_csv([row[:8] for row in MOODLE]), r'no column "Last modified \(grade\)"'),
        ("Nachname;Vorname\nLi;Wei", "no heading that says which is the name"),
        ("<!DOCTYPE html><p>Log in", "not a table"),
        (as_csv(LIST).encode("utf-16-le"), "not a table"),
        *((as_csv(LIST).encode(page), "not Unicode.*CSV UTF-8") for page in ("mac_roman", "cp850")),
        *((name.encode(page), "not Unicode") for page, name in ELSEWHERE.items()),
        (zipped({"a.txt": b""}), "cannot be opened as a workbook"),
        (workbook(Mon=LIST, Tue=LIST), "'Mon' and in 'Tue'"),
        (b"x" * 11 * 2**20, "the limit is 10 MB"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_is_in_doubt_is_refused_with_its_cause(read, data, why):
    with pytest.raises(Refused, match=why):
        read(data if isinstance(data, bytes) else data.encode())


def test_a_plain_csv_with_no_accents_is_read_whatever_saved_it(read):
    rows = [["name", "id"], ["Ann Lee", "7"]]
    assert read(as_csv(rows).encode("cp1250")).people == read(as_csv(rows).encode("utf-16")).people


WORD = st.text(st.characters(categories=["Lu", "Ll", "Lo"]), min_size=2, max_size=9)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(WORD, WORD).map(", ".join), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_name_in_unicode_is_read_as_it_is(tmp_path_factory, names, delimiter, encoding):
    rows = [["Name", "ID"], *([name, n] for n, name in enumerate(names, 1))]
    path = tmp_path_factory.mktemp("roster") / "list.csv"
    path.write_bytes(as_csv(rows, delimiter=delimiter).encode(encoding))
    assert [each.name for each in reading.read(path).people] == list(
        map(reading.tables.clean, names)
    )
