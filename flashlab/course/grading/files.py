"""List what a folder or a zip holds. Nothing is unpacked to disk, and nothing is written."""

import functools
import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flashlab.course.grading.results import Refused, printable

MB = 2**20
LARGEST_FILE = 25 * MB
LARGEST_INNER_ZIP = 200 * MB
MOST_FILES = 100_000
_MOST_ZIPS_DEEP = 2  # a student's zip, in the class's
_JUNK = {"__MACOSX", "__pycache__", "node_modules", "site-packages"}
# What zipfile raises on a damaged, encrypted or oddly compressed archive.
_BAD_FILE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


class Unreadable(Exception):
    """Why one file is of no use. It completes a sentence that begins with the file's name."""


@dataclass(frozen=True, eq=False)
class File:
    """One file, or an empty folder. A zip's files appear as if it were a folder."""

    parts: tuple[str, ...]  # its path, from the folder or zip that was given
    size: int = 0
    opener: Callable[[], IO[bytes]] = io.BytesIO
    problem: str = ""  # known without opening it

    @property
    def name(self) -> str:
        return self.parts[-1]

    def read(self, limit: int = LARGEST_FILE) -> bytes:
        if self.size > limit:
            raise Unreadable(f"is {self.size / MB:,.1f} MB, and the limit is {limit // MB} MB")
        return self.start(self.size)

    def start(self, count: int) -> bytes:
        if self.problem:
            raise Unreadable(self.problem)
        try:
            with self.opener() as file:
                return file.read(count)
        except _BAD_FILE as error:
            raise Unreadable(f"cannot be read ({_reason(error)})") from None


def on_disk(path: Path, parts: Iterable[str] = ()) -> File:
    parts = tuple(map(clean, parts or [path.name]))
    if not path.is_file():  # a pipe would never end
        return File(parts, problem="is not a plain file")
    return File(parts, path.stat().st_size, lambda: path.open("rb"))


def listing(path: Path, stack: ExitStack) -> list[File]:
    """Everything under a folder or in a zip, which stays open until `stack` closes."""
    try:
        if path.is_dir():
            found = _unzipped(_walk(path), _MOST_ZIPS_DEEP)
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            found = _unzipped(_members(archive, (), archive.open), _MOST_ZIPS_DEEP - 1)
        files = [file for _, file in zip(range(MOST_FILES + 1), found, strict=False)]
    except _BAD_FILE as error:
        raise Refused(f"{path} cannot be read: {_reason(error)}") from None
    if len(files) > MOST_FILES:
        raise Refused(f"{path} holds more than {MOST_FILES:,} files, which is the limit.")
    return sorted(files, key=lambda file: file.parts)


def clean(name: str) -> str:
    """A name as it was typed: macOS stores a letter and its accent apart."""
    return printable(re.sub(r"\s", " ", unicodedata.normalize("NFC", name)))


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _walk(root: Path) -> Iterator[File]:
    closed: list[OSError] = []
    seen: set[str] = set()
    for folder, folders, names in os.walk(root, onerror=closed.append, followlinks=True):
        parts, real = Path(folder).relative_to(root).parts, os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        # A link may stand for a student's folder. One inside that could lead to another's work.
        folders[:] = sorted(
            name
            for name in folders
            if not _is_junk(name) and not (parts and Path(folder, name).is_symlink())
        )
        names = [name for name in names if not _is_junk(name)]
        if parts and not names and not folders:
            yield File((*map(clean, parts), ""))
        for name in names:
            yield on_disk(Path(folder, name), (*parts, name))
    for error in closed:
        parts = Path(error.filename).relative_to(root).parts
        if not parts:
            raise error
        yield File((*map(clean, parts), "the folder"), problem=f"cannot be read ({error.strerror})")


def _members(
    archive: zipfile.ZipFile, under: tuple[str, ...], opener: Callable[[zipfile.ZipInfo], IO[bytes]]
) -> Iterator[File]:
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS writes UTF-8 and does not say so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        parts = [clean(part) for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
        if parts and not any(map(_is_junk, parts)):
            parts += [""] * name.endswith(("/", "\\"))
            yield File((*under, *parts), member.file_size, functools.partial(opener, member))


def _unzipped(files: Iterable[File], depth: int) -> Iterator[File]:
    for file in files:
        if not file.name.lower().endswith(".zip"):
            yield file
            continue
        try:
            if not depth:
                raise Unreadable("is a zip inside too many other zips")
            with _open_zip(file) as archive:
                under = (*file.parts[:-1], file.name[:-4])
                inner = list(_members(archive, under, functools.partial(_open_member, file)))
            yield from _unzipped(inner or [File((*under, ""))], depth - 1)
        except Unreadable as why:
            yield File(file.parts, problem=str(why))


def _open_zip(file: File) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(io.BytesIO(file.read(LARGEST_INNER_ZIP)))
    except _BAD_FILE as error:
        raise Unreadable(f"cannot be read ({_reason(error)})") from None


def _open_member(file: File, member: zipfile.ZipInfo) -> IO[bytes]:
    with _open_zip(file) as archive:  # afresh each time, so that a class's zips are not all held
        return archive.open(member)


def _reason(error: BaseException) -> str:
    if "encrypted" in str(error):
        return "it needs a password"
    return getattr(error, "strerror", None) or str(error) or "it is cut short"
