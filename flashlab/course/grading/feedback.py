"""A page for each student: their marks, each check's message, and their written answers."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from flashlab.course.grading.results import Graded

_SIGNATURE = b'<meta name="generator" content="flashlab grade">'
_RESERVED = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.I)  # names that Windows will not have


def is_feedback_page(start: bytes) -> bool:
    return _SIGNATURE in start


def pages(
    students: Sequence[Graded], folder: Path, title: str, seed: int
) -> Iterator[tuple[Path, str]]:
    """Each page and its place, which holds no other student's, and no file but an older page."""
    taken: set[str] = set()
    for student in students:
        stem = (
            re.sub(r"\W+", "_", student.student).strip("_").encode()[:120].decode(errors="ignore")
        )
        stem = f"student_{stem}".strip("_") if not stem or _RESERVED.fullmatch(stem) else stem
        names = (f"{stem}{f'-{n}' * (n > 1)}.html" for n in itertools.count(1))
        name = next(n for n in names if n.casefold() not in taken and _is_free(folder / n))
        taken.add(name.casefold())
        yield folder / name, _template().render(student=student, title=title, seed=seed)


def _is_free(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return is_feedback_page(file.read(200))


@functools.cache
def _template() -> jinja2.Template:
    source = resources.files(__package__).joinpath("feedback.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        source
    )
