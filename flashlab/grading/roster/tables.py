"""A file as rows of text: each sheet of a workbook, or each way to cut text into columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import python_calamine
from bs4 import UnicodeDammit

from flashlab.grading.intake.files import MB, clean, on_disk

_LARGEST = 10 * MB
_NO_TABLE = "<!doctype", "<html", "<?xml", "%pdf", "{"
_SAVE_AGAIN = 'Save it as "CSV UTF-8" or as .xlsx'


class Row(NamedTuple):
    line: int
    cells: Sequence[str]


class Table(NamedTuple):
    rows: Sequence[Row]  # of one width, and none is empty
    sheet: str = ""
    fault: str = ""  # why the rows end early


def of(path: Path) -> list[Table]:
    """Of text, the first has its lines whole, but for tabs. Raises `ValueError` with the cause."""
    data = on_disk(path).read(_LARGEST)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return list(_sheets(data))
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "latin-1"])
    text = decoded.unicode_markup or ""
    if text.lstrip().lower().startswith(_NO_TABLE) or text.count("\0") > len(text) / 10:
        raise ValueError(f"is not a table of text. {_SAVE_AGAIN}")
    # Excel's plain CSV does not name its code page, and one byte is ø in one and ř in another.
    if not str(decoded.original_encoding).startswith("utf"):
        near = re.findall(".{0,9}\ufffd.{0,9}", data.decode("utf-8", "replace"))[0]
        raise ValueError(f"is not Unicode, so it is unclear what {near!r} should be. {_SAVE_AGAIN}")
    return [_cut(text, delimiter) for delimiter in "\t;|,"]


def _cut(text: str, delimiter: str) -> Table:
    csv.field_size_limit(_LARGEST)  # a worksheet has all the text that a student typed in
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return Table(_tidied(rows), fault=f"has a stray quotation mark at line {line} ({error})")
    return Table(_tidied(rows))


def _sheets(data: bytes) -> Iterator[Table]:
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in book.sheet_names:
            cells = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            rows = (Row(line, list(map(_as_typed, row))) for line, row in enumerate(cells, 1))
            yield Table(_tidied(rows), name)
    except python_calamine.CalamineError as error:
        raise ValueError(f"cannot be opened as a workbook ({error}). {_SAVE_AGAIN}") from None


def _as_typed(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _tidied(rows: Iterable[Row]) -> list[Row]:
    """Without the rows and the columns that are empty, or the spaces round a cell."""
    filled = []
    for line, cells in rows:
        texts = (" ".join(clean(cell.replace("\u200b", "")).split()) for cell in cells)
        if used := {place: text for place, text in enumerate(texts) if text}:
            filled.append((line, used))
    columns = sorted({place for _, used in filled for place in used})
    return [Row(line, [used.get(place, "") for place in columns]) for line, used in filled]
