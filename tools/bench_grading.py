"""Time the checks, and `flashlab grade` on classes of made-up notebooks.

Run from the repository's root, on an idle machine: python -m tools.bench_grading
"""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import click
import nbformat
import psutil
from nbclient import NotebookClient

from flashlab.course.catalogue import exercises
from tests.course.grading.classroom import COMMAND, cell_of, solved, write
from tools.mutants import mutants

_LESSON = "04_tiled_forward"
_TIMER = """
import time, flashlab
seconds, check = {}, flashlab.check
def timed(fn):
    start = time.perf_counter()
    check(fn)
    seconds[fn.__name__] = time.perf_counter() - start
flashlab.check = timed
"""


def check_seconds(lesson: str) -> dict[str, float]:
    """Each check of a solved notebook in a fresh kernel, with the imports that it sets off."""
    book = nbformat.from_dict(solved(lesson))
    book.cells.insert(0, nbformat.v4.new_code_cell(_TIMER))
    book.cells.append(nbformat.v4.new_code_cell("import json; print(json.dumps(seconds))"))
    book = NotebookClient(nbformat.validator.normalize(book)[1], timeout=600).execute()
    return json.loads(book.cells[-1].outputs[0].text)


def made_up_class(folder: Path, size: int) -> Path:
    """Each answer is right (70%), spoiled in one place (20%) or left as a stub (10%)."""
    chance = random.Random(0)
    spoiled = {e.name: mutants(e) for e in exercises().values() if e.lesson == _LESSON}
    for number in range(size):
        draws = {name: chance.random() for name in spoiled}
        book = solved(_LESSON, but=[name for name, draw in draws.items() if draw > 0.9])
        for name in (name for name, draw in draws.items() if draw < 0.2):
            cell_of(book, name)["source"] = chance.choice(spoiled[name]).source
        write(folder, {f"student{number:03}/{_LESSON}.ipynb": book})
    return folder


def grading_cost(folder: Path) -> tuple[float, int, int]:
    """Seconds, and the most resident bytes in all the processes together and in the first."""
    start, together, first = time.perf_counter(), 0, 0
    command = [*COMMAND, str(folder), "--csv", str(folder / "marks.csv")]
    grader = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while grader.poll() is None:
        try:
            sizes = [each.memory_info().rss for each in (grader, *grader.children(recursive=True))]
            together, first = max(together, sum(sizes)), max(first, sizes[0])
        except psutil.Error:
            continue
        time.sleep(0.2)
    if grader.returncode:
        raise click.ClickException(f"flashlab grade exited with {grader.returncode}")
    return time.perf_counter() - start, together, first


@click.command(help=__doc__)
@click.option("--students", "sizes", multiple=True, default=(30, 300), help="A class's size.")
@click.option("--checks/--no-checks", default=True, help="Time each lesson's checks first.")
def main(sizes: tuple[int, ...], checks: bool) -> None:
    for lesson in dict.fromkeys(e.lesson for e in exercises().values()) if checks else ():
        seconds = check_seconds(lesson)
        each = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
        click.echo(f"{lesson}: {sum(seconds.values()):.1f} s ({each})")
    for size in filter(None, sizes):
        with tempfile.TemporaryDirectory() as folder:
            seconds, together, first = grading_cost(made_up_class(Path(folder), size))
        click.echo(
            f"{size} students: {seconds:.0f} s; at most {together / 2**20:,.0f} MB in all, "
            f"and {first / 2**20:,.0f} MB in the command itself"
        )


if __name__ == "__main__":
    main()
