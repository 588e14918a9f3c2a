"""From the values that some evidence points at, to the lines of the user's that are behind them."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from flashlab.tracing.statements import Statement
from flashlab.tracing.steps import LOAD, Step, Value
from flashlab.workbench.explaining.recognize import Run

# Each value's distance from the evidence, in steps. What a value was made from is one further off.
Leads = dict[Value, float]

_LEAVING = 1.0  # the further distance from a kernel to its launcher


def behind(values: Iterable[Value], through: Callable[[Value], bool] = bool) -> list[Value]:
    """These values and what they were made from, for as far back as `through` allows."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:
        for source in (*(value.step.sources if through(value) else ()), value.earlier):
            if source and source not in seen:
                seen.add(source)
                found.append(source)
    return found


def loops(run: Run, distance: float) -> Leads:
    """Loops and branches, the innermost first, and launches, whose grid is the outermost loop."""
    steps = [s for s in run.recording.steps if s.statement.steers]
    runs = [statement for statement, _ in Counter(s.statement for s in steps).most_common()]
    return {Value("", step): distance + min(runs.index(step.statement), 2) / 2 for step in steps}


def stores(run: Run, roots: Iterable[Value], distance: float) -> Leads:
    """The steps that wrote into these results, or that were to and changed nothing."""
    chain = behind(roots, lambda v: v.changed is None)
    wrote = [v for v in chain if v.changed is not None and v.changed.any()]
    return dict.fromkeys([*unseen_stores(run), *wrote], distance)


def address(step: Step) -> Value:
    """A kernel's load or store, as if it were made from its place alone."""
    return Value("", replace(step, sources=[x for x in step.sources if x.kind != "float"]))


def unseen_stores(run: Run) -> list[Value]:
    """Those that no value comes from, since they set whole numbers, or changed nothing."""
    seen = {
        v.step.statement for v in run.recording.values if v.changed is not None and v.changed.any()
    }
    return [Value("", x) for x in run.recording.steps if x.stores and x.statement not in seen]


def masks(run: Run) -> list[Value]:
    every = [*run.recording.values, *(v for step in run.recording.steps for v in step.sources)]
    return [v for v in dict.fromkeys(every) if is_mask(run, v)]


def is_mask(run: Run, value: Value) -> bool:
    """Booleans, or scores or weights to which a step applies a mask that has no name."""

    def hides(v: Value) -> bool:
        is_tile = len(v.shape) > 1 and v.shape[-1] > 1
        return is_tile and v.numbers is not None and bool(np.isneginf(v.numbers).any())

    if value.numbers is None or value.numbers.ndim < 2:
        return value.kind == "bool" and bool(value.sizes)
    if value.name == LOAD or run.argument(value) or run.is_total(value):
        return False
    step = value.step
    tiles = {v.variable for v in step.sources if v.numbers is not None}
    newly = bool(tiles) and hides(value) and not any(map(hides, step.sources))
    zeroed = any(_has_holes(value.numbers, v.numbers) for v in step.sources)
    # To compare numbers alone, as in `l == 0`, hides no place.
    by_place = any(not names <= {*tiles, "float"} for names in step.statement.compares)
    return newly or ((zeroed or by_place) and value.changed is None)


def _has_holes(x: np.ndarray, source: np.ndarray | None) -> bool:
    """Whether it is a copy of the source with some numbers set to 0."""
    if source is None or source.shape != x.shape:
        return False
    differing = x[x != source]
    return 0 < differing.size < x.size and not differing.any()


def nearest(
    run: Run,
    leads: Leads,
    *,
    of_places: bool,
    cleared: set[Statement],
    new: set[Statement],
    every: bool,
) -> dict[Step, float]:
    """A step for each line, the nearest first. One that only hands a value on needs `every`.

    `of_places` says that the arithmetic is right, and the fault is in which numbers it is given.
    The `cleared` statements have served something that is right, and so count as further off.
    The `new` ones did not run in the last case that passed, and so count as nearer.
    """

    def has_a_say(value: Value) -> bool:
        if not of_places:
            is_named = value.name in value.step.statement.binds
            return value.is_worked_out or (value in leads and is_named)
        placed = (
            value.numbers is None
            or is_mask(run, value)
            or value.name == LOAD
            or value.changed is not None
        )
        return value.is_worked_out and (placed or value.step.statement.slices)

    order, seen = itertools.count(), set()
    found: dict[str, tuple[Step, float]] = {}
    queue = sorted((distance, next(order), value) for value, distance in leads.items())
    while queue:
        distance, _, value = heapq.heappop(queue)
        if value in seen:
            continue
        seen.add(value)
        statement = value.step.statement
        counts = has_a_say(value) and statement.text not in run.given
        if counts or (every and not statement.computes):
            own = distance + (statement in cleared and value not in leads) + (not counts)
            own /= 1 + 2 * (statement in new)
            if statement.text not in found or own < found[statement.text][1]:
                found[statement.text] = value.step, own
        # Behind numbers that are known, only a choice of the wrong ones can be at fault.
        further = (1 if counts else 0.3) + (
            run.is_known(value) and value not in leads and not of_places
        )
        for source in value.step.sources:
            same = source.step.statement.text == statement.text
            # What a launcher hands its kernel serves every line of it, and so is seldom at fault.
            leaves = value.step.program is not None and source.step.program is None
            onward = distance + (0 if same else further) + _LEAVING * leaves
            heapq.heappush(queue, (onward, next(order), source))
    return dict(sorted(found.values(), key=lambda pair: pair[1]))
