"""Name the known mistake that gives a wrong answer's numbers, if there is one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flashlab.course import compare
from flashlab.course.attempt import NotStarted, right_results
from flashlab.course.exercise import Answer, Exercise, Mistake, Rung, Wrong
from flashlab.course.kernel_watch import MissedPoint

Results = Sequence[Any] | None  # None if there were none to be had

_MOST_NAMED = 3  # more causes than this that all fit are no diagnosis


@dataclass(frozen=True)
class Diagnosis:
    mistakes: Sequence[Mistake]  # more than one only if no case tells them apart
    sure: bool

    def __str__(self) -> str:
        causes = ", or when ".join(mistake.when for mistake in self.mistakes)
        if self.sure:
            return f"Your numbers are what comes out when {causes}."
        return f"Several faults can give that. A common one is when {causes}."


def diagnose(exercise: Exercise, run: Answer, number: int, result: Any) -> Diagnosis | None:
    """What explains `result`, which `run` gave on the first rung that it got wrong.

    A suspect must give the first wrong result, and be right on the rungs below, as the answer was.
    The rungs above then choose among suspects, and test a match that could be chance.
    """
    rung, above = exercise.ladder[number], exercise.ladder[number + 1 :]
    got, right = _unpacked(exercise, result), _right(exercise, rung)
    if got is None or all(matches := _matches(rung, got, right)):
        return None
    place = matches.index(False)
    suspects = [
        mistake
        for mistake in exercise.mistakes
        if (its := _results(exercise, mistake.answer, rung))
        and _matches(rung, got, its)[place]
        and not _matches(rung, its, right)[place]
    ]
    for below in exercise.ladder[:number] if suspects else ():
        due = _right(exercise, below)
        suspects = [m for m in suspects if all(_agreement(exercise, m, below, due))]
    if not suspects:
        return None
    sure = _telling(rung, got[place], right[place])
    if len(suspects) > 1 or not sure:
        seen = [(rung, got), *((each, _results(exercise, run, each)) for each in above)]
        votes = [
            [match for each, yours in seen for match in _agreement(exercise, m, each, yours)]
            for m in suspects
        ]
        best = max(votes, key=sum)
        if not sure and not all(best):
            return None
        suspects = [m for m, vote in zip(suspects, votes, strict=True) if sum(vote) == sum(best)]
        # Failing in step with a mistake that is right on other rungs is evidence too.
        sure = sure or number > 0 or any(_has_numbers(yours) for _, yours in seen[1:])
    distinct = list({mistake.when: mistake for mistake in suspects}.values())
    return Diagnosis(distinct, sure) if len(distinct) <= _MOST_NAMED else None


def _results(exercise: Exercise, run: Answer, rung: Rung) -> Results:
    try:
        result = run(*rung.arguments())
    except Wrong as wrong:
        result = wrong.result
    except (MissedPoint, NotStarted, ArithmeticError, LookupError, RuntimeError, ValueError):
        return None  # a mistake can make a case impossible, for its model as for the answer
    return _unpacked(exercise, result)


def _unpacked(exercise: Exercise, result: Any) -> Results:
    try:
        return compare.unpack(result, exercise.returns)
    except Wrong:
        return None


def _right(exercise: Exercise, rung: Rung) -> Sequence[Any]:
    return right_results(exercise, rung.arguments())


def _matches(rung: Rung, these: Sequence[Any], those: Sequence[Any]) -> list[bool]:
    dtype = compare.precision(rung.arguments())
    return [compare.alike(a, b, dtype) for a, b in zip(these, those, strict=True)]


def _agreement(exercise: Exercise, mistake: Mistake, rung: Rung, results: Results) -> list[bool]:
    """For each result, whether the mistake gives it. Giving none says nothing either way."""
    if results is None:
        return []
    its = _results(exercise, mistake.answer, rung)
    return [False] * len(results) if its is None else _matches(rung, results, its)


def _telling(rung: Rung, got: Any, right: Any) -> bool:
    """Whether a wrong result is a fingerprint. Many faults give NaN, zeros or one round number."""
    if not isinstance(got, Tensor) or not isinstance(right, Tensor) or got.shape != right.shape:
        return False
    wrong = got.cpu()[compare.errors(got, right, compare.precision(rung.arguments())) != 0]
    wrong = wrong[wrong.isfinite() & (wrong != 0)].double()
    return len(wrong) > 2 or bool(((16 * wrong).frac() != 0).any())


def _has_numbers(results: Results) -> bool:
    """Whether any of these results holds a finite number other than 0."""
    return any(
        not isinstance(x, Tensor) or bool((x.isfinite() & (x != 0)).any()) for x in results or ()
    )
