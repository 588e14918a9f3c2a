"""Whose work is whose: from paths, in any of the usual layouts, to one submission for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from flashlab.course.exercise import Exercise
from flashlab.course.grading import files, names
from flashlab.course.grading.feedback import is_feedback_page
from flashlab.course.grading.files import File, Unreadable
from flashlab.course.grading.handed_in import HandedIn, examine, is_meant_as_work
from flashlab.course.grading.results import Refused

_BESIDE_EXERCISES = {"notebooks", "solutions", "backups"}


@dataclass(frozen=True)
class Submission:
    student: str
    id: str
    work: Sequence[HandedIn]
    modules: Sequence[File]  # Python files, which their notebooks may import
    doubt: str = ""  # why this might be several people's work


class _Claim(NamedTuple):
    """Whose a file seems to be, by the first name on its path that could be a person's."""

    name: str
    firm: bool  # a folder's name, or one that stands beside a lesson's


def find(
    paths: Sequence[Path], exercises: Collection[Exercise], stack: ExitStack
) -> list[Submission]:
    """Every submission at these paths, each with a name of its own."""
    distinct = {path.resolve(): path for path in paths}
    loose: dict[Path, list[File]] = defaultdict(list)
    found: list[Submission] = []
    for real, path in distinct.items():
        if not path.is_dir() and path.suffix.lower() != ".zip":
            loose[path.parent.resolve()].append(files.on_disk(path))
            continue
        inside = _without_the_course(files.listing(path, stack))
        if not any(map(is_meant_as_work, inside)):
            raise Refused(f"There is no notebook in {path}.")
        sorter = _Sorter(inside, filter(is_meant_as_work, inside), exercises)
        place = real if path.is_dir() else real.with_suffix("")
        found += sorter.at(place, inside, one_of_several=len(distinct) > 1)
    for folder, given in loose.items():
        modules = [files.on_disk(path) for path in sorted(folder.glob("*.py"))]
        sorter = _Sorter([*given, *modules], given, exercises, by_file=len(loose) == 1)
        found += sorter.at(folder, given, one_of_several=len(loose) > 1)
    return _told_apart(found)


def as_one(found: Sequence[Submission]) -> Submission:
    """All of it, where it is known to be one person's."""
    work = [each for submission in found for each in submission.work]
    modules = dict.fromkeys(module for submission in found for module in submission.modules)
    return Submission(found[0].student, found[0].id, work, list(modules))


def is_plainly_a_class(found: Sequence[Submission]) -> bool:
    """An export, or folders, in which more than one person has done the same lesson."""
    apart = (s for s in found if s.id or all(len(each.file.parts) > 1 for each in s.work))
    done = Counter(lesson for s in apart for lesson in {n for e in s.work for n in e.lessons})
    return max(done.values(), default=0) > 1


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
        self,
        listed: Sequence[File],
        work: Iterable[File],
        exercises: Collection[Exercise],
        by_file: bool = False,  # a lone student is named for their file sooner than its folder
    ) -> None:
        self._work = {file: examine(file, exercises) for file in work}
        self._modules = [file for file in listed if file.name.endswith(".py")]
        self._lessons = [
            names.lesson_pattern(n) for n in dict.fromkeys(e.lesson for e in exercises)
        ]
        self._by_file = by_file
        # In ana_03 and ana_04 a number is a lesson's. In student_03 beside student_05 it is not.
        self._numbered = all(
            names.has_number("/".join(file.parts), each.lessons[0])
            for file, each in self._work.items()
            if each.sure
        )

    def at(self, place: Path, listed: Sequence[File], *, one_of_several: bool) -> list[Submission]:
        """The submissions at one of the paths that were given."""
        name = files.clean(place.name)
        if one_of_several:  # as in ana/exercises and ben/exercises
            name = next(filter(self._is_a_name, map(files.clean, reversed(place.parts[1:]))), name)
        found = self._sort(listed, name, 0)
        if one_of_several and len(found) == 1 and not found[0].id:
            return [replace(found[0], student=name)]
        return found

    def _sort(self, here: Sequence[File], name: str, depth: int) -> list[Submission]:
        """The submissions in one folder, called `name`, which is `depth` below the given path."""
        here = [file for file in here if file.parts[depth]]  # but for the folder's own entry
        inside = [file for file in here if len(file.parts) > depth + 1]
        loose = [file for file in here if file in self._work and len(file.parts) == depth + 1]
        exported = names.exported({file.parts[depth] for file in here})
        folders = {file.parts[depth] for file in inside}
        if (
            len(folders) == 1
            and len(exported) <= 1
            and not any(self._work[f].lessons for f in loose)
        ):
            [folder] = folders  # a wrapper around a class, or the folder of a class of one
            keeps_name = not self._is_a_name(folder) or (depth and self._is_a_name(name))
            found = self._sort(inside, name if keeps_name else folder, depth + 1)
            lone = len(found) == 1 or "assignsubmission" in folder
            if not lone or not (loose or exported):
                return found
        claims = {file: self._claim(file, depth) for file in here if file in self._work}
        if not exported and self._one_persons(claims, folders, depth):
            signed = {c.name for c in claims.values() if c.name and not inside and not depth}
            by_file = (
                self._by_file or not self._is_a_name(name) or any(c.firm for c in claims.values())
            )
            name = min(signed) if len({n.casefold() for n in signed}) == 1 and by_file else name
            return [self._submission(name, "", here, depth)]
        owned: dict[tuple[str, str], tuple[str, list[File]]] = {}
        for file in here:
            top, in_folder = file.parts[depth], len(file.parts) > depth + 1
            if top in exported:
                student, id, _ = exported[top]
            elif file in claims:
                student, id = claims[file].name or (top if in_folder else name), ""
            elif in_folder and self._is_a_name(top):
                student, id = top, ""
            else:
                continue
            key = student if in_folder else student.casefold()
            owned.setdefault((key, id), (student, []))[1].append(file)
        return [
            self._submission(student, id, theirs, depth + 1, exported)
            for (_, id), (student, theirs) in owned.items()
        ]

    def _is_a_name(self, text: str) -> bool:
        return bool(names.signature(text, self._lessons)[0])

    def _claim(self, file: File, depth: int) -> _Claim:
        numbers = map(names.number_pattern, self._work[file].lessons if self._numbered else ())
        patterns = [*self._lessons, *numbers]
        for folder in file.parts[depth:-1]:
            if names.signature(folder, patterns)[0]:
                return _Claim(folder, True)
        return _Claim(*names.signature(names.stem(file.name), patterns))

    def _one_persons(self, claims: dict[File, _Claim], folders: set[str], depth: int) -> bool:
        """One person signs with one name, and does each lesson once."""
        work = [(self._work[file], name.casefold(), firm) for file, (name, firm) in claims.items()]
        people = {name for _, name, firm in work if firm}
        # A damaged file, or a folder with no notebook, may be all that someone else sent.
        all_signed = all(name for each, name, _ in work if each.sure)
        if all_signed and any(each.problem and name for each, name, _ in work):
            people |= {name for each, name, _ in work if each.sure or each.problem}
        if all(len(each.file.parts) > depth + 1 for each, _, _ in work if each.sure):
            idle = folders - {file.parts[depth] for file in claims}
            people |= {name.casefold() for name in idle if people - {""} and self._is_a_name(name)}
        doers = defaultdict(set)
        for each, name, _ in work:
            for lesson in each.lessons if each.sure and (each.begun or name) else ():
                doers[lesson].add(name)
        twice = any(len(who) > 1 for who in doers.values())
        return len(people - {""}) <= 1 and not twice

    def _submission(
        self,
        student: str,
        id: str,
        theirs: Sequence[File],
        depth: int,
        exported: dict[str, names.Exported] | None = None,
    ) -> Submission:
        work = [self._work[file] for file in theirs if file in self._work]
        beside, exported = {each.file.parts[:-1] for each in work}, exported or {}
        modules = []
        for file in (file for file in self._modules if file.parts[:-1] in beside):
            if (export := exported.get(file.name)) is None:
                modules.append(file)
            elif export.id == id:  # Canvas adds -1 to a file that is uploaded again
                original = re.sub(r"-\d+\.py$", ".py", export.original)
                modules.append(replace(file, parts=(*file.parts[:-1], original)))
        return Submission(
            student, id, work, modules, "" if id else self._doubt(student, work, depth)
        )

    def _doubt(self, student: str, work: Sequence[HandedIn], depth: int) -> str:
        """Two people must never be taken for one without a word."""
        claims = (self._claim(e.file, depth) for e in work if e.sure and len(e.file.parts) > depth)
        others = {c.name.casefold(): c.name for c in claims if c.name and c.name != student}
        if len(others) < 2:
            return ""
        listed = ", ".join(sorted(others.values())[:4])
        return f"{listed} were taken as one person's work. If not, give each a folder at the top."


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
