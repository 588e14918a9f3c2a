"""Spoil right answers in other styles than the solutions', and count how often the line is quoted.

Only a mutant that gives wrong values counts. One that raises is told its line in any case.
"""

import ast
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

from flashlab.course.catalogue import find
from flashlab.course.checking.judge import Verdict, judge
from flashlab.course.exercise import Exercise
from flashlab.errors import InternalError
from flashlab.tracing import steps
from flashlab.tracing.statements import statements
from tests.course.helpers import ROOT, define, other_answers
from tools.mutants import cut_short, replacements, with_replaced

EXERCISES = (
    *("tiled_forward", "keys_outer_forward", "tiled_backward", "causal_forward"),
    *("causal_backward", "MyFlashAttention", "window_forward", "cache_step", "split_decode"),
    *("paged_decode", "fix_stacked_decode", "shared_prefix_decode", "triton_key_loop"),
    *("triton_ragged_heads", "triton_forward", "strided_forward", "triton_dk_dv", "triton_dq"),
    *("edge_masked_forward", "lean_dk_dv", "walk_tiles", "split_partials", "paged_drafts"),
    "attend_to_chosen",
)
_BLAMING = "first step that goes wrong", "Right until", "A small change to", "never updates"


class Mutant(NamedTuple):
    which: int  # of the exercise's other answers
    source: str
    before: str
    after: str  # the line that was changed


def _answer(exercise: Exercise, source: str, which: int) -> Any:
    return define(source, {"__name__": "__main__"})["ANSWERS"][exercise.name][which]


def mutants(exercise: Exercise, seed: int) -> Iterator[Mutant]:
    """Every small change to a line that runs, in a random order."""
    file = Path(ROOT, "tests/course/other_answers", f"{exercise.lesson[3:]}.py")
    source = ast.unparse(ast.parse(file.read_text(encoding="utf-8")))  # a statement on each line
    tree, lines = ast.parse(source), statements(source)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    changes = []
    for which in range(len(other_answers(exercise))):
        right, ran = _answer(exercise, source, which), set()
        for rung in exercise.ladder[0], exercise.ladder[-1]:
            recording = steps.record(lambda: exercise.call(right, *rung.arguments()))  # noqa: B023
            ran |= {step.statement for step in recording.steps}
        for place, node in enumerate(ast.walk(tree)):
            if lines.get(number := getattr(node, "lineno", 0)) in ran:
                changes += [(which, place, new, number) for new in replacements(node, names)]
    random.Random(seed).shuffle(changes)
    for which, place, new, number in changes:
        mutated = with_replaced(tree, place, new)
        before, after = (text.splitlines()[number - 1].strip() for text in (source, mutated))
        yield Mutant(which, mutated, before, after)


def failures(exercise: Exercise, tried: Iterable[Mutant]) -> Iterator[tuple[Mutant, Verdict]]:
    """Those whose verdict is about wrong values."""
    for mutant in tried:
        verdict = None
        with cut_short(), suppress(InternalError):  # only the compiler could say whose that is
            answer = _answer(exercise, mutant.source, mutant.which)
            verdict = judge(exercise, answer, compiling=False, seconds=10)
        if verdict and verdict.account and verdict.account.wrong_values:
            yield mutant, verdict


def _counts(line: str, verdict: Verdict) -> dict[str, int]:
    quoted = [x.strip().removeprefix("at: ") for x in verdict.message.split("\n") if x[:1] == " "]
    blamed = any(words in verdict.message for words in _BLAMING)
    return {
        "mutants": 1,
        "line quoted": line in quoted,
        "quoted first": line in quoted[:1],
        "quoted, or a mistake named": line in quoted or bool(verdict.mistakes),
        "lines quoted in all": len(quoted),
        "a line blamed": blamed,
        "another line blamed, and this one not quoted": blamed and line not in quoted,
    }


@click.command(help=__doc__)
@click.argument("only", nargs=-1, metavar="[EXERCISE]...")
@click.option("--each", default=12, help="Mutants for each exercise.")
@click.option("--seed", default=0)
@click.option("--show", is_flag=True, help="Print each message that does not quote the line first.")
@click.option("--cache", type=Path, help="A folder in which to keep the wrong-valued mutants.")
def main(only: tuple[str, ...], each: int, seed: int, show: bool, cache: Path | None) -> None:
    totals: dict[str, Counter[str]] = {"PyTorch": Counter(), "Triton": Counter()}
    for exercise in map(find, only or EXERCISES):
        file = cache / f"{exercise.name}-{seed}-{each}.json" if cache else None
        tried: Iterable[Mutant] = mutants(exercise, seed)
        if file and file.exists():
            tried = [Mutant(*x) for x in json.loads(file.read_text(encoding="utf-8"))]
        found = list(itertools.islice(failures(exercise, tried), each))
        if file and not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([mutant for mutant, _ in found]), encoding="utf-8")
        for mutant, verdict in found:
            counts = _counts(mutant.after, verdict)
            totals["Triton" if exercise.triton else "PyTorch"].update(counts)
            if show and not counts["quoted first"]:
                click.echo(f"- {mutant.before}\n+ {mutant.after}\n{verdict.message}\n")
    for kind, counts in totals.items():
        click.echo(f"{kind}: " + "; ".join(f"{name} {n}" for name, n in counts.items()))


if __name__ == "__main__":
    main()
