"""What an exercise is: a named function, a ladder of cases, and the point that it must make."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flashlab.course.handout import given_statements
from flashlab.workbench.spec import Answer, Case, Fault, Pointer, Spec

# The point of an exercise, beyond its values. It calls the answer as it likes, and raises `Wrong`.
Rule = Callable[[Answer], None]


class Wrong(Fault):
    """What a rule raises: how an answer misses the point, in words for the learner."""

    def __init__(self, message: str, result: Any = None, *, section: str = "") -> None:
        super().__init__(message, result)
        self.section = section  # the lesson heading that covers it, if not the exercise's own


@dataclass(frozen=True)
class Mistake:
    """A known way to get an exercise wrong, which a check knows by the numbers that it gives."""

    when: str  # completes "Your numbers are what comes out when ..."
    answer: Answer  # takes a rung's arguments as they are, and makes the mistake
    section: str = ""  # the lesson heading that covers it, if not the rung's or the exercise's
    lesson: str = ""  # the lesson with that heading, if not the exercise's own


@dataclass(frozen=True)
class Rung(Case):
    """One case, which adds one difficulty to the cases before it."""

    advice: str = ""  # a note on the case, which is shown if its values are the first to be wrong
    section: str = ""  # the lesson heading that covers it, if not the exercise's own


@dataclass(frozen=True, kw_only=True)
class Exercise(Spec):
    """Everything that `check` and `hint` know about one exercise."""

    lesson: str  # the notebook's name, without ".ipynb"
    section: str  # a heading in that lesson
    points: float
    ladder: Sequence[Rung]
    hints: tuple[str, ...]
    rules: Sequence[Rule] = ()
    mistakes: Sequence[Mistake] = ()
    head_start: int = 0  # rungs that a bug hunt's faulty code already climbs; they earn nothing
    may_call: tuple[str, ...] = ()  # flashlab functions that an answer may use, by name
    # Like `call`, but it runs the forward pass alone and gives the first result. A fault there,
    # on any rung, is reported before any fault in the other results.
    call_forward: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        faults = {
            "name must be that of a Python function": not self.name.isidentifier(),
            "points must be a number from 0 up": not 0 <= self.points < math.inf,
            "ladder needs a Rung beyond any head_start": len(self.ladder) <= self.head_start,
            'parameters and returns must be tuples, as in ("x",)': (
                isinstance(self.parameters, str) or isinstance(self.returns, str)
            ),
            "hints must be a tuple of texts": isinstance(self.hints, str),
        }
        if fault := next(filter(faults.get, faults), None):
            raise ValueError(f"exercise {self.name!r}: {fault}")

    @property
    def may_use_atomics(self) -> bool:
        return self.lesson >= "09"  # where they are taught

    @property
    def given(self) -> Collection[str]:
        return given_statements(self.lesson, self.name)

    def seeded(self, seed: int) -> "Exercise":
        """The same exercise, with its random inputs drawn from another seed."""
        return replace(self, ladder=[replace(rung, seed=seed) for rung in self.ladder])

    def pointer(self, section: str = "", lesson: str = "") -> Pointer:
        return Pointer(lesson or self.lesson, section or self.section)
