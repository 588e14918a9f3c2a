"""Recognize each value of a recorded run by its numbers, whatever its variable is called."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from flashlab.tracing.statements import RESULT, Statement
from flashlab.tracing.steps import Recording, Step, Value
from flashlab.workbench.explaining import quantities
from flashlab.workbench.explaining.problem import Problem
from flashlab.workbench.explaining.quantities import Quantity, Total
from flashlab.workbench.explaining.table import Reading, Table

_MOST_BLOCKS = 16  # along one axis
_MOST_NUMBERS = 6_000_000  # in all the quantities
_MOST_TILES = 8  # of one variable, that are looked at to find the blocks
_NARROWING = re.compile(r"float16|fp16|bf16|half\(|float8")


class Run:
    """A recording, with what each of its values is."""

    def __init__(
        self,
        recording: Recording,
        problems: Sequence[Problem],
        known: Sequence[Quantity],
        sizes: Iterable[int] = (),
        given: Collection[str] = (),
    ) -> None:
        """`known` are the arguments and the reference's values. `sizes` may be those of blocks."""
        self.recording, self.problems, self.given = recording, problems, given
        largest = max((abs(np.nan_to_num(x.scores)).max() for x in problems), default=4)
        tolerance = 2**-23 * (16 + 4 * float(largest))  # exp magnifies a score's error
        self.edges: dict[str, set[int]] = {}  # of the last problem's blocks
        every, room = list(known), _MOST_NUMBERS
        for problem in problems:
            plain = list(quantities.elementwise(problem))
            found = set(self._cuts(Table(plain, tolerance)))
            for axis, n in zip(("queries", "keys"), problem.masked.shape[1:], strict=True):
                self.edges[axis] = _edges({at for each, at in found if each == axis}, n, sizes)
            every += plain
            for each in quantities.tiled(problem, *map(sorted, self.edges.values())):
                if (room := room - each.numbers.size) < 0:
                    break
                every.append(each)
        self.table, self._whole = Table(every, tolerance), room >= 0
        self._totals = {each.total: each for each in every if each.total}
        self._readings: dict[Value, Reading] = {}

    def _cuts(self, table: Table) -> Iterator[tuple[str, int]]:
        """Where each tile of queries, keys or scores begins and ends, along each axis."""
        tried: Counter[tuple[Statement, str]] = Counter()
        for value in self.recording.values:
            x = _written(value)
            if tried[variable := (value.step.statement, value.variable)] >= _MOST_TILES:
                continue
            unknown, found = table.read(x)
            tried[variable] += 1 if found else _MOST_TILES // 2
            if found and found[0].axes and not unknown.any():
                places = table.places(found[0], x)
                heads, *index = np.unravel_index(places[places >= 0], found[0].numbers.shape)
                if np.unique(places[places >= 0]).size <= len({*zip(heads, index[0], strict=True)}):
                    continue  # one for each row, as its maximum is
                for axis, at in zip(found[0].axes, index, strict=False):
                    if (ends := _longest_run(at))[1] - ends[0] in x.shape:
                        yield from ((axis, end) for end in ends)

    @property
    def work(self) -> float:
        """What it has cost so far, in the unit of `experiments.py`."""
        return 80 * len(self.recording.steps) + 150 * len(self._readings) + len(self.table) / 12

    def covers(self, right: np.ndarray) -> bool:
        """Whether this result is attention's, so that the steps to it would be recognized too."""
        unknown, found = self.table.read(right)
        return self._whole and not unknown.any() and any(each.total for each in found)

    def reading(self, value: Value) -> Reading:
        if value not in self._readings:
            self._readings[value] = self.table.read(_written(value))
        return self._readings[value]

    @cached_property
    def _rounded(self) -> set[Value]:
        """What has been through half precision, and so is too coarse to be told from another."""
        found: set[Value] = set()
        stored: set[float] = set()  # which is how it passes through memory, or to a backward pass
        narrow = any(value.is_narrow for value in self.recording.values)
        for value in sorted(self.recording.values, key=lambda value: value.step.number):
            text = value.step.statement.text
            rounds = value.is_narrow or _NARROWING.search(text) or (narrow and ".to(" in text)
            inherited = not found.isdisjoint(_holding_numbers(value.step.sources))
            x = _written(value)
            few = x[x != x.round()][:16].tolist()
            # Half precision has so few numbers that any of them may seem to be an argument's.
            is_kept = (rounds and value.changed is not None) or (few and stored.issuperset(few))
            made_of = (value, *value.step.sources) if value.is_narrow else (value,)
            is_unmatched = (self.reading(each).unknown.any() for each in made_of)
            if is_kept or ((inherited or rounds) and any(is_unmatched)):
                found.add(value)
                if value.changed is not None or value.variable == RESULT:
                    stored.update(x.ravel().tolist())
        return found

    def is_unknown(self, value: Value) -> bool:
        unknown = self.reading(value).unknown
        if unknown.any() and value in self._rounded:
            return not np.isfinite(_written(value)[unknown]).all()
        return bool(unknown.any())

    def is_known(self, value: Value) -> bool:
        """A value that is neither known nor unknown is an index, a mask, a fill or too coarse."""
        unknown, found = self.reading(value)
        return (
            bool(found) and not unknown.any() and not (value.is_narrow and value in self._rounded)
        )

    def argument(self, value: Value) -> Quantity | None:
        """The one that it is a part of."""
        return next((each for each in self.reading(value).quantities if each.given), None)

    def is_total(self, value: Value) -> bool:
        return any(each.total for each in self.reading(value).quantities)

    @cached_property
    def _headers(self) -> set[Statement]:
        return {x.statement for x in self.recording.steps if x.statement.steers and x.program}

    def steers(self, statement: Statement) -> bool:
        """Whether it is a loop or a branch of a kernel's, or sets a variable that one reads."""
        reads = {name.id for each in self._headers for name in each.reads}
        return statement in self._headers or not reads.isdisjoint(statement.binds)

    def first_step(self, statement: Statement) -> Step:
        return next(x for x in self.recording.steps if x.statement is statement)

    def factors(self, statement: Statement) -> list[Value]:
        """The single numbers, such as a scale, that it reads the first time that it runs."""
        return [x for x in self.first_step(statement).sources if x.kind == "float" and not x.shape]

    def twins(self, value: Value) -> list[Value]:
        """The values here of a variable of another run, as the same statement left it."""
        variable = value.step.statement, value.name
        return [x for x in self.recording.values if (x.step.statement, x.name) == variable][:24]

    def next_total(self, value: Value) -> tuple[Total, np.ndarray] | None:
        """For a running total, that total one block later, with its numbers in the same places."""
        assert value.numbers is not None
        for quantity in self.reading(value).quantities if self.is_known(value) else ():
            if (total := quantity.total) and (later := total.next()) in self._totals:
                places = self.table.places(quantity, value.numbers)
                numbers = self._totals[later].numbers.ravel()[places]
                return later, np.where(places < 0, np.nan, numbers)
        return None


def _written(value: Value) -> np.ndarray:
    """What its step wrote, which is not all of a tensor that was changed in place."""
    numbers = np.zeros(0) if value.numbers is None else value.numbers
    return numbers if value.changed is None else np.where(value.changed, numbers, 0)


def _holding_numbers(values: Iterable[Value]) -> Iterator[Value]:
    """With a parameter in place of what was passed for it."""
    for value in values:
        yield value
        if value.numbers is not None and not value.step.statement.computes:
            yield from value.step.sources


def _longest_run(at: np.ndarray) -> tuple[int, int]:
    """Of neighbouring places. A number that occurs twice may have been given the other's."""
    places = np.unique(at)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    longest = max(runs, key=lambda run: np.isin(at, run).sum())
    return (int(longest[0]), int(longest[-1]) + 1) if longest.size else (0, 0)


def _edges(cuts: set[int], n: int, sizes: Iterable[int]) -> set[int]:
    """Evenly spaced cuts are continued to the end. With none at all, each of `sizes` is tried."""
    inner = cuts - {0, n}
    steps = [int(np.gcd.reduce([*inner]))] if inner else [] if cuts else [x for x in sizes if x > 1]
    regular = {at for step in steps for at in range(0, n, step) if step > 1 or 1 in inner}
    fitting = (x for x in (inner | regular, inner, set()) if len(x - {0}) < _MOST_BLOCKS)
    return next(fitting) | {0, n}
