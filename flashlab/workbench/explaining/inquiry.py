"""Gather what one wrong result shows, with no list of mistakes, and the lines that it points at.

From the result, follow each value back to those it was made from, and stop at any that is
recognized. The earliest that is not is the first wrong step. Where every number is of a right
answer's, the fault is in which were taken, and the result itself says how.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flashlab.tracing.statements import RESULT, Statement
from flashlab.tracing.steps import LOAD, Step, Value
from flashlab.workbench.explaining import leads, probes
from flashlab.workbench.explaining.accesses import Clue
from flashlab.workbench.explaining.leads import Leads, behind
from flashlab.workbench.explaining.recognize import Run
from flashlab.workbench.explaining.trial import Result

_NEAR = 2.25  # how far from a step that is surely wrong a line may be, and still be quoted


@dataclass(frozen=True)
class Evidence:
    leads: Leads
    fact: str = ""
    gist: str = ""  # as in a `Finding`
    value: Value | None = None  # a wrong one
    of_places: bool = True  # the arithmetic is right, and the fault is in which numbers it is given
    is_first: bool = True  # no earlier value is in doubt
    is_sure: bool = True  # it is wrong, and not just unusual, though an earlier one may be too
    reach: float = math.inf  # how far from the leads a line may be, and still be quoted
    steps: Sequence[Step] = ()  # one for each line that the leads come to, the nearest first


class Inquiry:
    def __init__(
        self,
        run: Run,
        result: Result,
        right_ones: Sequence[np.ndarray],
        passed: Callable[[], Run | None],
        new: set[Statement],
        clue: Clue | None,
    ) -> None:
        """`passed` is a run with right results, which shows the steps that are only its style."""
        self.run, self._result, self._passed, self.clue = run, result, passed, clue
        self._compared: Run | None = None
        self._new = new
        self.is_covered = run.covers(result.right)
        values, returned = run.recording.values, run.recording.returned
        holding = [v for v in returned if _holds(v, result.got)]
        self._roots = [*(holding or returned), *leads.unseen_stores(run)]
        # Not from a `return`, which reads the wrong result too.
        right = (v for x in right_ones for v in values if _holds(v, x) and x.any())
        self._harmless = set(behind(v for v in right if v.variable != RESULT))
        probed = probes.probe(run.problems, result)
        self._pairs = probed if isinstance(probed, probes.Pairs) else None
        self._fact = probed if isinstance(probed, str) else ""

    @cached_property
    def _all(self) -> list[Evidence]:
        """The most telling first."""
        pairs = self._pairs and self._other_pairs(self._pairs)
        found = (
            self.clue and self._accesses(self.clue),
            self._padding(),
            pairs if self._pairs and self._pairs.text_is_telling else None,
            first := self._first_wrong(),
            pairs or (None if first else self._misplaced()),
        )
        return [each for each in found if each]

    @cached_property
    def evidence(self) -> Evidence | None:
        if not self._all:
            return Evidence({}, gist=self._fact) if self._fact else None
        best = self._all[0]
        if self.clue and self._pairs and self._pairs.text_is_telling and self.clue.needed:
            best = self._other_pairs(self._pairs)  # which says the same of queries and keys
        near = self._nearest(best.leads, of_places=best.of_places, every=False)
        return replace(
            best, steps=[step for step, distance in near.items() if distance <= best.reach]
        )

    @property
    def work(self) -> float:
        return self.run.work + (self._compared.work if self._compared else 0)

    def distances(self) -> dict[Statement, float]:
        """How far each statement is from any of the evidence."""
        found: dict[Statement, float] = {}
        whatever = Evidence(dict.fromkeys(self._roots, 2.0) | leads.loops(self.run, 2.5))
        for n, each in enumerate([*self._all, whatever]):
            near = self._nearest(each.leads, of_places=False, every=True)
            if each.of_places:
                near |= self._nearest(each.leads, of_places=True, every=False)
            for step, distance in near.items():
                distance += min(n, 1) / 2
                found[step.statement] = min(found.get(step.statement, distance), distance)
        return found

    def _nearest(self, found: Leads, **which: bool) -> dict[Step, float]:
        return leads.nearest(self.run, found, cleared=self._cleared, new=self._new, **which)

    @cached_property
    def _cleared(self) -> set[Statement]:
        """Those that work out places for something that is right."""
        loads: dict[str, list[Value]] = {}
        for value in self.run.recording.values:
            if value.name == LOAD and (argument := self.run.argument(value)):
                loads.setdefault(argument.name, []).append(value)
        doubted = {v for each in self._all for v in each.leads}
        fine = (v for each in loads.values() if doubted.isdisjoint(each) for v in each)
        return {v.step.statement for v in (*behind(fine), *self._harmless) if v.numbers is None}

    def _accesses(self, clue: Clue) -> Evidence:
        run = self.run

        def on_its_lines(step: Step) -> bool:
            return any(
                line.partition(" #")[0].strip() in step.statement.text for line in clue.lines
            )

        loads = [v for v in run.recording.values if v.name == LOAD and on_its_lines(v.step)]
        own = [v for v in loads if (x := run.argument(v)) and x.name in clue.loaded]
        steps = (leads.address(step) for step in run.recording.steps if on_its_lines(step))
        found = dict.fromkeys((own or loads) * bool(clue.loaded) or steps, 0.0)
        if not clue.loaded:  # of the loops, only a grid decides what is stored
            grids = (v for v in leads.loops(run, 0) if v.step.program is None)
            return Evidence(found | dict.fromkeys(grids, 0.5), clue.text)
        if clue.in_use:  # the loads may be right, and what takes their tiles wrong
            names = {name for v in found for name in v.step.statement.binds}
            users = (v for v in run.recording.values if names & {x.name for x in v.step.sources})
            return Evidence(dict.fromkeys(users, 0.0) | found, clue.text, of_places=False)
        # If it loads enough numbers, their addresses are at fault, and otherwise perhaps a loop.
        too_few = sum(map(_nonzero, own or loads)) < clue.needed
        return Evidence(found | leads.loops(run, 0.25 if too_few else 3), clue.text)

    def _padding(self) -> Evidence | None:
        """The last tiles of scores, in which some lanes are past the end."""
        if not isinstance(self._fact, probes.Padding):
            return None
        run = self.run
        tiles = [
            v
            for v in run.recording.values
            if len(v.shape) > 1
            and v.shape[-1] > 1
            and any(len(each.axes) == 2 for each in run.reading(v).quantities)
        ]
        masks = dict.fromkeys(leads.masks(run), 0.5)
        padded = {v: 0.0 for v in tiles if _nonzero(v) < math.prod(v.shape)}
        found = masks | (padded or dict.fromkeys(tiles, 0.0))
        found |= leads.loops(run, 0.75)  # one with no mask may have taken the last tile
        return Evidence(found, gist=self._fact, of_places=False, reach=0.5)

    def _other_pairs(self, pairs: probes.Pairs) -> Evidence:
        run = self.run
        masks = leads.masks(run)
        made = (v for v in run.recording.values if v.changed is None and run.reading(v).quantities)
        tiles = [v for v in made if not run.is_total(v)]
        if not pairs.text_is_telling and tiles and not self._result.got.any():
            # Scores were worked out, and nothing came of any of them.
            zeros = (
                v for v in behind(self._roots) if not _nonzero(v) and (v.shape or v.step.stores)
            )
            found = {v: 0.0 if _is_wiped_out(v) else 1.5 for v in zeros} | leads.loops(run, 3)
            return Evidence(found, pairs.text, of_places=False)
        if not pairs.text_is_telling:
            found = dict.fromkeys([*tiles, *self._roots], 0.5) | dict.fromkeys(masks, 0.25)
            found |= leads.stores(run, self._roots, 0)
            return Evidence(found | leads.loops(run, 0), pairs.text)
        # A loop can only leave out whole blocks, whose scores are then never worked out.
        at_edges = pairs.ends <= run.edges[pairs.axis]
        whole = at_edges and pairs.missed.size
        by_mask = masks and (not whole or any(map(pairs.is_among, run.recording.values)))
        found = dict.fromkeys(self._roots, 1.5)
        if whole and by_mask:  # their scores were worked out, and a total may have lost them
            found |= {v: 0.25 for v in behind(self._roots) if v.step.turn > 1 and run.is_total(v)}
        found |= dict.fromkeys(tiles, 1.0 if whole else 1.5 if by_mask else 0.5)
        found |= dict.fromkeys(masks, 0.0 if by_mask else 1.0)
        # A whole block too many may be one that a loop with no mask has taken.
        spare = at_edges and not whole
        looped = leads.loops(run, 0 if not by_mask else 0.5 if spare else 1.5)
        return Evidence(found | looped, pairs.text, pairs.gist)

    def _when_right(self, value: Value) -> bool | None:
        """Whether that variable was recognized in the run that passed. None if it was not there."""
        passed = self._compared = self._passed()
        twins = passed.twins(value) if passed else []
        return not any(map(passed.is_unknown, twins)) if passed and twins else None

    def _first_wrong(self) -> Evidence | None:
        run = self.run
        suspects = behind(self._roots, lambda v: v in self._roots or not run.is_known(v))
        unknown = sorted(filter(run.is_unknown, suspects), key=lambda v: v.step.number)
        if not self.is_covered:  # then the totals on the way through a loop are never known
            runs = Counter((step.call, step.statement) for step in run.recording.steps)
            looped = any(runs[v.step.call, v.step.statement] > 1 for v in unknown[:1])
            unknown = [v for v in unknown if not looped or _is_broken(v)]
        doubted = []
        for value in (v for v in unknown if self._when_right(v) is not False):
            # One that also went into a right result may be unusual, or wrong in a way that cancels.
            if value not in self._harmless:
                break
            doubted.append(value)
        else:
            return None
        value = next((v for v in doubted if _holds(v, value.numbers)), value)  # handed on from
        doubted = [v for v in doubted if v.step.number < value.step.number]
        masks = (v for v in behind([value])[:40] if leads.is_mask(run, v))
        found = dict.fromkeys(masks, 1.5) | dict.fromkeys(doubted, 0.5) | {value: 0.0}
        if value.step.turn > 1:  # right terms make a wrong sum if the loop takes one twice
            found |= leads.loops(run, 1.5)
        is_first = not doubted and (self.is_covered or (value is unknown[0] and not looped))
        is_sure = _is_broken(value) or (self.is_covered and bool(self._when_right(value)))
        reach = _NEAR if is_sure and not _is_broken(value) else math.inf
        return Evidence(found, "", self._fact, value, False, is_first, is_sure, reach)

    def _misplaced(self) -> Evidence | None:
        """No number is unknown, so the result has taken the wrong ones."""
        run, (name, got, right, wrong) = self.run, self._result
        strays = got[astray := wrong & np.isfinite(got) & (got != 0)]
        stores = leads.stores(run, self._roots, 0)
        if not strays.size:
            text = f"The wrong entries of {name} are all {got[wrong][0]:g}.".replace("nan", "NaN")
            is_one = np.unique(got[wrong]).size == 1
            found = dict.fromkeys(self._roots, 0.5) | stores | leads.loops(run, 1.5)
            return Evidence(found, text, of_places=False) if is_one else None
        # Among a few whole numbers, such as counts, any wrong one is right somewhere else.
        is_telling = (right != right.round()).any() or 2 * np.unique(right).size > right.size
        elsewhere = np.flatnonzero(astray)[:8, None] != np.arange(right.size)
        found_at = np.isclose(strays[:8, None], right.ravel(), 1e-5, 1e-6) & elsewhere
        if is_telling and found_at.any(-1).all():
            text = f"{name} has right numbers in the wrong places."
            return Evidence(stores | leads.loops(run, 1), text)
        fact = self._fact
        for each in run.table.read(strays).quantities if strays.size > 2 and not fact else ():
            if each.total and run.table.holds_all(each, strays):
                fact = f"Where wrong, {name} holds {each.name} {each.total.covered()}."
                break
        # A step is missing, somewhere on that number's way to the result.
        holders: list[Value] = []
        for v in sorted(behind(self._roots), key=lambda v: v.step.number):
            if holders and holders[0].step.program and not v.step.program:
                break  # the kernel has ended
            if v.numbers is not None and strays[0] in v.numbers:
                holders.insert(0, v)
                if (
                    len(holders) > 1 and v.changed is not None
                ) or v.numbers.size == got.size > math.prod(holders[-1].shape):
                    break  # it is in its place, and is only handed on from here
        found = {v: min(n / 4, 1) for n, v in enumerate(holders)} | leads.loops(run, 1.5)
        if not (holders and (fact or self.is_covered)):
            return None
        return Evidence(found, gist=fact, of_places=False)


def _nonzero(value: Value) -> int:
    return 0 if value.numbers is None else int(np.count_nonzero(value.numbers))


def _is_wiped_out(value: Value) -> bool:
    """Whether it is a tile that was made from tiles that all still held something."""
    tiles = [x for x in value.step.sources if len(x.shape) > 1]
    return len(value.shape) > 1 and bool(tiles) and all(map(_nonzero, tiles))


def _is_broken(value: Value) -> bool:
    assert value.numbers is not None
    return bool((np.isnan(value.numbers) | np.isposinf(value.numbers)).any())


def _holds(value: Value, x: np.ndarray | None) -> bool:
    if value.numbers is None or x is None:
        return False
    return np.array_equal(value.numbers.ravel(), x.ravel(), equal_nan=True)
