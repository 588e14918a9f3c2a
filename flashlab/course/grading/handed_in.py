"""What each file is an answer to, and which one counts when there are several."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flashlab.course.exercise import Exercise
from flashlab.course.grading import notebook
from flashlab.course.grading.files import File, Unreadable

# Files that a student may have meant as their work. Of these, only notebooks can be graded.
_MEANT = re.compile(r"\.(ipynb(\.\w+)?|html?|pdf|docx?|zip|rar|7z|tgz|tar(\.gz)?)$", re.I)


@dataclass(frozen=True, eq=False)
class HandedIn:
    """A summary that is small enough to keep for a whole class."""

    file: File
    lessons: tuple[str, ...]
    sure: bool = False  # it has at least half of the exercises of those lessons
    untouched: bool = False
    digest: bytes = b""  # of its cells
    problem: str = ""  # a sentence on why it cannot be graded


def looks_like_work(name: str) -> bool:
    return bool(_MEANT.search(name))


def is_meant_as_work(file: File) -> bool:
    return bool(file.problem) or looks_like_work(file.name)


def lesson_pattern(lesson: str) -> re.Pattern[str]:
    """Matches the lesson's name in a file's, whatever the case and separators."""
    number, topic = (lesson[:2], lesson[3:]) if lesson[:2].isdigit() else ("", lesson)
    words = r"[\W_]*".join(map(re.escape, topic.split("_")))
    return re.compile(rf"({number}[\W_]*)?{words}", re.I)


def examine(file: File, exercises: Collection[Exercise]) -> HandedIn:
    lessons = dict.fromkeys(e.lesson for e in exercises)
    named = tuple(lesson for lesson in lessons if lesson_pattern(lesson).search(file.name))
    try:
        book = notebook.read(file)
    except Unreadable as why:
        return HandedIn(file, named[:1], problem=f"{file.name} {why}.")
    shares = book.share_of_each_lesson(exercises)
    sure = tuple(lesson for lesson, share in shares.items() if share >= 0.5)
    likeliest = sorted(shares, key=lambda lesson: (lesson in named, shares[lesson]))[-1:]
    digest = hashlib.sha256(repr([(c.kind, c.source) for c in book.cells]).encode()).digest()
    return HandedIn(file, sure or tuple(likeliest) or named[:1], bool(sure), book.untouched, digest)


def counting(files: Sequence[HandedIn], lesson: str) -> list[HandedIn]:
    """The files with the best claim to be the student's work on a lesson. Twins count once."""

    def claim(each: HandedIn) -> tuple[bool, ...]:
        # A blank copy beside a damaged file is not the work, so it must not hide the damage.
        return each.sure and not each.untouched, not each.untouched, not each.problem

    mine = [each for each in files if lesson in each.lessons]
    if any(each.sure for each in mine):  # then a scratch notebook with one such name is not it
        mine = [each for each in mine if each.sure or each.problem]
    best = [each for each in mine if claim(each) == max(map(claim, mine))]
    return list({each.digest or each.problem: each for each in reversed(best)}.values())[::-1]
