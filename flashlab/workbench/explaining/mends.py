"""A change that makes a result better, and what it does to the values on the way."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flashlab.tracing.steps import Recording, Value
from flashlab.workbench.explaining.changes import Change
from flashlab.workbench.explaining.sites import Site


@dataclass(frozen=True)
class Mend:
    site: Site
    change: Change
    was: Mapping[str, int]  # the results that were wrong, and in how many entries
    left: Mapping[str, int]  # and those that still are
    misses: int  # how many of the other cases are still wrong
    parting: tuple[Value, np.ndarray] | None  # the first value that it changes, and to what
    doubt: tuple[float, ...]  # that this is where the fault is

    @property
    def is_whole(self) -> bool:
        return not self.left and not self.misses

    @property
    def rank(self) -> tuple[float, ...]:
        misses = math.inf if self.change.goes_around else self.misses
        return sum(self.left.values()), misses, *self.doubt


def parting(wrong: Recording, mended: Recording) -> tuple[Value, np.ndarray] | None:
    """The first value that differs between the two runs, with the mended one's numbers."""

    def place(x: Value) -> tuple[int, str]:
        return x.step.number, x.name

    ours, theirs = (sorted(x.values, key=place) for x in (wrong, mended))
    for value, twin in zip(ours, theirs, strict=False):
        assert twin.numbers is not None
        if len({(place(x), x.step.statement, x.shape) for x in (value, twin)}) > 1:
            break  # from here on, they take different steps
        if differences(value, twin.numbers).any():
            return value, twin.numbers
    return None


def differences(value: Value, right: np.ndarray) -> np.ndarray:
    assert value.numbers is not None
    return ~np.isclose(value.numbers, right, 1e-4, 1e-6) & ~np.isnan(right)


def cut_alike(one: Recording, other: Recording) -> bool:
    """Whether the first tile of each variable in a loop has the same shape in the two runs."""
    runs = Counter(step.statement for step in one.steps)
    a, b = (
        {(x.step.statement, x.name): x.shape for x in each.values[::-1]} for each in (one, other)
    )
    return all(a[key] == b[key] for key in a.keys() & b.keys() if runs[key[0]] > 1)


def varies(value: Value, run: Recording) -> bool:
    """Whether its line gives that variable different numbers from one turn to the next."""
    place = value.step.statement, value.name
    turns = (x.numbers for x in run.values if (x.step.statement, x.name) == place)
    return len({x.tobytes() for x in turns if x is not None}) > 1
