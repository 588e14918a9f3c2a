"""Whose work is whose: from paths, in any of the usual layouts, to one submission for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from flashlab.course.exercise import Exercise
from flashlab.course.grading import files
from flashlab.course.grading.feedback import is_feedback_page
from flashlab.course.grading.files import File, Unreadable
from flashlab.course.grading.handed_in import HandedIn, examine, is_meant_as_work, lesson_pattern
from flashlab.course.grading.results import Refused

_EXPORTS = (
    re.compile(r"(?P<name>.+)_(?P<id>\d+)_assignsubmission_(file|onlinetext)"),  # Moodle
    re.compile(r"(?P<name>.+?)_((LATE|late)_)?(?P<id>\d{3,})_(\d{3,}|text|link)(_|\.|$)"),  # Canvas
)
_BESIDE_EXERCISES = {"notebooks", "solutions", "backups"}
_NOBODY = re.compile(r"(submissions?|submitted|exercises|class|students)([\W_]*\d*)*", re.I)
_COPY_MARKS = re.compile(r"^copy of |[ _-]+copy ?\d*$| ?\(\d+\)", re.I)
_VERSION = re.compile(r"((final|old|new|backup|done|solved|exercises?|v?\d{1,2})[\W_]*)*", re.I)


@dataclass(frozen=True)
class Submission:
    student: str
    id: str
    work: Sequence[HandedIn]
    modules: Sequence[File]  # Python files, which their notebooks may import


def find(
    paths: Sequence[Path], exercises: Collection[Exercise], stack: ExitStack
) -> list[Submission]:
    """Every submission at these paths, each with a name of its own."""
    loose: dict[Path, list[File]] = defaultdict(list)
    found: list[Submission] = []
    for path in {path.resolve(): Path(path).absolute() for path in paths}.values():
        if path.is_dir() or path.suffix.lower() == ".zip":
            inside = _without_the_course(files.listing(path, stack))
            name = files.clean(path.resolve().name if path.is_dir() else path.stem)
            if not any(map(is_meant_as_work, inside)):
                raise Refused(f"There is no notebook in {path}.")
            found += _Sorter(inside, filter(is_meant_as_work, inside), exercises).sort(inside, name)
        else:
            loose[path.parent].append(files.on_disk(path))
    for folder, given in loose.items():
        modules = [files.on_disk(path) for path in sorted(folder.glob("*.py"))]
        sorter = _Sorter([*given, *modules], given, exercises)
        found += sorter.sort(given, files.clean(folder.resolve().name))
    return _told_apart(found)


def _without_the_course(listed: Sequence[File]) -> list[File]:
    """A whole workspace may be handed in. Its lessons and solutions are not the student's work."""
    workspaces = {f.parts[:-2] for f in listed if f.parts[-2:-1] == ("exercises",)}

    def ours(file: File) -> bool:
        for depth, part in enumerate(file.parts[:-1]):
            if part in _BESIDE_EXERCISES and file.parts[:depth] in workspaces:
                return True
        with suppress(Unreadable):
            return file.name.endswith(".html") and is_feedback_page(file.start(200))
        return False

    return [file for file in listed if not ours(file)]


class _Sorter:
    def __init__(
        self, listed: Sequence[File], work: Iterable[File], exercises: Collection[Exercise]
    ) -> None:
        self._work = {file: examine(file, exercises) for file in work}
        self._modules = [file for file in listed if file.name.endswith(".py")]
        self._lessons = list(map(lesson_pattern, dict.fromkeys(e.lesson for e in exercises)))

    def sort(self, here: Sequence[File], name: str, depth: int = 0) -> list[Submission]:
        """The submissions in one folder, called `name`, which is `depth` below the given path."""
        here = [file for file in here if file.parts[depth]]  # but for the folder's own entry
        work = [file for file in here if file in self._work]
        loose = [file for file in work if len(file.parts) == depth + 1]
        folders = {file.parts[depth] for file in here if len(file.parts) > depth + 1}
        exported = any(_exported(file.parts[depth]) for file in here)
        if not exported:
            with_notebooks = {
                file.parts[depth] for file in work if file not in loose and self._work[file].lessons
            }
            if with_notebooks == {"exercises"}:
                return [self._submission(name, "", here)]
            if (loose or (depth and not _NOBODY.fullmatch(name))) and self._one_persons(work):
                return [self._submission(self._name_in(loose, name), "", here)]
            if len(folders) == 1 and not any(self._work[file].lessons for file in loose):
                [folder] = folders
                inside = [file for file in here if len(file.parts) > depth + 1]
                found = self.sort(
                    inside, name if depth and _NOBODY.fullmatch(folder) else folder, depth + 1
                )
                if len(found) > 1 or not loose:
                    return found
        owned: dict[tuple[str, str], list[File]] = defaultdict(list)
        for file in here:
            if owner := self._owner(file, depth, name):
                owned[owner].append(file)
        return [self._submission(*owner, theirs) for owner, theirs in owned.items()]

    def _owner(self, file: File, depth: int, folder: str) -> tuple[str, str] | None:
        if match := _exported(file.parts[depth]):
            return match["name"], match["id"]
        if len(file.parts) > depth + 1:
            return file.parts[depth], ""
        return (self._signed(file)[0] or folder, "") if file in self._work else None

    def _signed(self, file: File) -> tuple[str, bool]:
        """What a file's name says besides its lesson, and whether it names a lesson at all."""
        stem = _COPY_MARKS.sub("", re.sub(r"(\.ipynb)?\.\w+$", "", file.name, flags=re.I))
        for lesson in self._lessons:
            if lesson.search(stem):
                rest = lesson.sub("", stem).strip(" _-.")
                return "" if _VERSION.fullmatch(rest) else rest, True
        return stem, False

    def _one_persons(self, work: Sequence[File]) -> bool:
        """One person hands in each lesson once, and signs with one name."""
        examined = [self._work[file] for file in work]
        lessons = Counter(lesson for e in examined if e.sure for lesson in e.lessons)
        signatures = {name for name, has_lesson in map(self._signed, work) if has_lesson and name}
        stems = {self._signed(e.file)[0] for e in examined if not e.problem}
        # A damaged file with a name of its own may be all that another student handed in.
        strays = [e for e in examined if e.problem and not e.lessons]
        anonymous = "" in stems or all(self._signed(e.file)[0] in stems for e in strays)
        unsigned = all(not self._signed(e.file)[0] for e in examined if e.sure)
        twice = max(lessons.values(), default=0) > 1
        one_folder = len({file.parts[:-1] for file in work}) == 1
        return len(signatures) <= 1 and anonymous and (not twice or (unsigned and one_folder))

    def _name_in(self, loose: Sequence[File], folder: str) -> str:
        """A lone student is known by their folder, unless their files say more."""
        if len(self._work) == len(loose) and loose and len(loose[0].parts) == 1:
            names = {self._signed(file) for file in loose}
            if len(names) == 1:
                return names.pop()[0] or folder
        return folder

    def _submission(self, student: str, id: str, theirs: Sequence[File]) -> Submission:
        work = [self._work[file] for file in theirs if file in self._work]
        beside = {each.file.parts[:-1] for each in work}
        modules = [file for file in self._modules if file.parts[:-1] in beside]
        return Submission(student, id, work, modules)


def _exported(name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(name) for pattern in _EXPORTS)), None)


def _told_apart(found: Sequence[Submission]) -> list[Submission]:
    counts = Counter(each.student for each in found)

    def renamed() -> Iterator[Submission]:
        taken = {student for student, count in counts.items() if count == 1}
        for each in found:
            if counts[each.student] > 1:
                tags = filter(None, (each.id, *map(str, range(1, len(found) + 2))))
                name = next(n for tag in tags if (n := f"{each.student} ({tag})") not in taken)
                taken.add(name)
                each = replace(each, student=name)
            yield each

    return sorted(renamed(), key=lambda each: each.student.casefold())
