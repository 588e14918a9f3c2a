"""Find the lines at which one small change makes a wrong result right.

There are thousands of such changes, and time to run a few hundred. So they are taken in the order
of the evidence: how near the line is to what went wrong, and what the change would have done to
the values of a run that failed and of runs that passed.
"""

import ast
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from flashlab.tracing import steps
from flashlab.tracing.statements import Statement
from flashlab.workbench.explaining import changes, sites
from flashlab.workbench.explaining.changes import AROUND, LARGE, Change, kind
from flashlab.workbench.explaining.inquiry import Inquiry
from flashlab.workbench.explaining.mends import Mend, cut_alike, parting, varies
from flashlab.workbench.explaining.rehearsal import Rehearsal, fingerprint
from flashlab.workbench.explaining.sites import Hook, Site
from flashlab.workbench.explaining.trial import Filling, Results, Trial

# Work is counted, not timed, so that a message is the same on any machine. Its unit is about a
# microsecond. These are for PyTorch, and then for Triton.
_WORK = 600_000, 3_200_000
_WORK_AFTER_A_MEND = 125_000, 430_000
_A_RUN = 200, 2_500
_A_VISIT = 2.5, 20
_A_NOTED_VISIT, _A_REHEARSED_VISIT, _A_LOOK_UP = 40, 10, 60
_MOST_VISITS = 40_000  # in one run
_FAR = 6.0  # the distance of a line that no evidence points at


class Experiments:
    def __init__(
        self,
        hook: Hook,
        inquiry: Inquiry,
        failing: Trial,
        passing: Sequence[Trial],
        harder: Sequence[Trial],
        spent: int,  # already, on this failure
    ) -> None:
        run, evidence = inquiry.run, inquiry.evidence
        # No arithmetic would mend such a fault.
        self._is_about_memory = bool(inquiry.clue and not inquiry.clue.in_use)
        self._has_wrong_step = bool(evidence and evidence.value)
        self._hook, self._failing, self._passing, self._harder = hook, failing, passing[-2:], harder
        self._knows, self._triton = run.table.knows if inquiry.is_covered else None, failing.triton
        self._run, self._distances, self._work = (
            run,
            inquiry.distances(),
            float(_WORK[self._triton]),
        )
        self._work -= inquiry.work + min(spent, self._work * 2 / 3)
        with Filling():
            self._failed = Rehearsal(hook, failing.again, int(self._work / _A_NOTED_VISIT))
        self._wrong = {x.name: x.wrong for x in failing.wrong(self._failed.result)}
        # Large tensors cost time too.
        numbers = sum(x.numbers.size for x in run.recording.values if x.numbers is not None)
        self._a_visit = _A_VISIT[self._triton] + numbers / max(self._failed.length, 1) / 150
        self._work -= self._failed.length * (self._a_visit + _A_NOTED_VISIT)
        self._passed = [x for x in map(self._rehearsed, self._passing) if x]
        self._most_visits = 500 + 4 * max(x.length for x in (self._failed, *self._passed))
        sizes = (n for x in run.recording.values for n in x.shape)
        self._largest = 4 * max(sizes, default=1)
        self._seen: set[Hashable] = set()

    def _rehearsed(self, trial: Trial) -> Rehearsal | None:
        with suppress(steps.TooLong):
            try:
                return Rehearsal(
                    self._hook,
                    trial.again,
                    max(0, int(self._work / (self._a_visit + _A_NOTED_VISIT) / 4)),
                )
            finally:
                self._work -= self._hook.visits * (self._a_visit + _A_NOTED_VISIT)
        return None

    @cached_property
    def _trying(self) -> list[Trial]:
        """A few of the harder cases, spread out, that are not much larger than this one."""
        small = [x for x in self._harder[:12] if x.size <= max(4 * self._failing.size, 3000)]
        return small[::-1][:: len(small) // 3 + 1]

    def mends(self) -> list[Mend]:
        """The best for each line, the best of all first."""
        found: dict[Statement, Mend] = {}
        for site, change in self._likeliest(found):
            if not (mend := self._tried(site, change)):
                continue
            if site.statement not in found or mend.rank < found[site.statement].rank:
                found[site.statement] = mend
            # Only other lines that would do as well are then still to be found.
            if mend.is_whole and not change.goes_around:
                self._work = min(self._work, _WORK_AFTER_A_MEND[self._triton])
        return sorted(found.values(), key=lambda mend: mend.rank)

    def _likeliest(self, found: Mapping[Statement, Mend]) -> Iterator[tuple[Site, Change]]:
        """An entry in the queue is a family of changes, then a change, and then a rehearsed one."""
        order, followed = itertools.count(), set()
        queue: list[tuple[float, int, float, Site, Any, bool]] = []

        def push(start: float, cost: float, site: Site, item: Any, rehearsed: bool = False) -> None:
            heapq.heappush(queue, (start + cost, next(order), cost, site, item, rehearsed))

        for site in self._sites:
            push(self._distance(site) / 2, 1, site, changes.small)
            push(self._distance(site) * 0.9, LARGE - 1, site, changes.large)
            if self._steers(site):  # these are few, and so are tried at any distance
                push(2 - AROUND, AROUND, site, changes.of_a_bound)
        while queue and self._work > 0:
            priority, _, cost, site, item, rehearsed = heapq.heappop(queue)
            whole = {statement: x.change.cost for statement, x in found.items() if x.is_whole}
            if cost > min(whole.values(), default=cost) + 0.5 or cost >= whole.get(
                site.statement, 9
            ):
                continue
            if rehearsed:
                if self._has_wrong_step and self._steers(site):
                    item = item._replace(cost=AROUND, goes_around=True)
                yield site, item
                if item.joins and site.statement in found and site.statement not in followed:
                    followed.add(site.statement)  # the term may belong in a factor of that line's
                    for other in self._sites_of_factors(site):
                        push(-LARGE, LARGE - 1, other, changes.large)
                continue
            with suppress(Exception):  # the change makes no sense here, or numpy is not torch
                if not isinstance(item, Change):
                    visit = self._failed.visits(site)[-1]
                    # Few terms leave an index as it was in a run that passed.
                    hope = 0.75 * bool(self._passed and kind(visit.value) in ("int", "pointer"))
                    for change in item(site, visit.value, visit.variables):
                        push(priority - cost - hope * change.joins, change.cost, site, change)
                        self._work -= 4
                elif (doubt := self._doubt(site, item)) is not None:
                    push(priority - cost + doubt, cost, site, item, rehearsed=True)

    @cached_property
    def _sites(self) -> list[Site]:
        own = (x for x in self._hook.sites if x.statement.text not in self._run.given)
        return list(filter(self._failed.visits, own))

    def _sites_of_factors(self, site: Site) -> list[Site]:
        factors = {x.step.statement for x in self._run.factors(site.statement)}
        return [x for x in self._sites if x.statement in factors]

    def _steers(self, site: Site) -> bool:
        statement = site.statement
        return self._run.steers(statement) and not (site.carried or statement.steers)

    def _distance(self, site: Site) -> float:
        return min(self._distances.get(site.statement, _FAR), _FAR)

    def _doubt(self, site: Site, change: Change) -> float | None:
        """How much less likely a rehearsal makes it. None if it is not worth a run."""
        if site.is_function or isinstance(site.node, ast.Assign):  # a copy will not serve
            return 0.5
        self._work -= _A_REHEARSED_VISIT * (1 + len(self._failed.visits(site)))
        pairs = list(self._failed.values(site, change))
        prints = [fingerprint(new) for _, new in pairs]
        differing = [pair for pair in pairs if not _same(*pair)]
        if not differing:
            return None
        old, new = differing[0]
        of = kind(old)
        doubt = 3.0 * (of == "float" and np.size(old) > 1 and self._is_about_memory)
        if np.shape(old) != np.shape(new) and not change.reshapes:
            doubt += 1 if of != "float" else 2
        if type(old) is int and np.max(np.abs(new)) > self._largest + 2 * abs(old):
            if not self._triton:
                return None  # it may be the size of a tensor
            doubt += 1
        if of == "float" and np.size(new) > 1 and self._knows:
            self._work -= _A_LOOK_UP
            doubt += -0.5 if self._knows(new) else 1.5 if not change.joins else 4
        elif of == "float" and change.joins:
            doubt += 1
        upset = not change.goes_around and self._upsets(site, change)
        if (key := (site, upset, *prints)) in self._seen:
            return None
        self._seen.add(key)
        # A kernel that passed would seldom still do so with other addresses.
        moves = self._triton and of in ("pointer", "int")
        return doubt + upset * (3.25 if change.joins or moves else 1.5)

    def _upsets(self, site: Site, change: Change) -> bool:
        """Whether it would change a value in a run that passed."""
        for passed in self._passed:
            self._work -= _A_REHEARSED_VISIT * len(passed.visits(site))
            try:
                if not all(_same(*pair) for pair in passed.values(site, change)):
                    return True
            except Exception:
                return True
        return False

    def _results(self, trial: Trial, site: Site, change: Change) -> Results | None:
        def compute(*operands: Any) -> Any:
            return change.make(sites.variables(), *operands)

        most = self._most_visits if trial is self._failing else _MOST_VISITS
        try:
            return self._hook.run(trial.again, {site: compute}, most)
        except (Exception, steps.TooLong):
            return None
        finally:
            self._work -= _A_RUN[self._triton] + self._hook.visits * self._a_visit

    def _left(self, results: Results | None) -> dict[str, int] | None:
        """None unless it is better: half the wrong entries of a result mended, and none spoiled."""
        if results is None:
            return None
        left = {}
        for name, right in self._failing.right.items():
            if hasattr(right, "shape"):
                wrong = self._failing.differ(name, results[name], right).numpy()
                if (wrong & ~self._wrong.get(name, np.False_)).any():
                    return None
                left[name] = int(wrong.sum())
        better = any(2 * left[name] <= was.sum() for name, was in self._wrong.items())
        return {name: n for name, n in left.items() if n} if better else None

    def _tried(self, site: Site, change: Change) -> Mend | None:
        def results(trial: Trial = self._failing) -> Results | None:
            return self._results(trial, site, change)

        def fails(trial: Trial) -> bool:
            return (got := results(trial)) is None or any(trial.wrong(got))

        if self._left(results()) is None:
            return None
        self._work -= 2 * self._hook.visits * self._a_visit
        with Filling(), suppress(steps.TooLong):  # new memory may hold an earlier run's numbers
            mended = steps.record(results)
            left, first = self._left(mended.result), parting(self._run.recording, mended)
            if left is None or self._only_hides(mended, first) or any(map(fails, self._passing)):
                return None
            misses = 0 if left else sum(map(fails, self._trying))
            is_near = change.cost + self._distance(site) <= _FAR and not change.goes_around
            if not (left or misses) or is_near:  # or it is luck
                was = {name: int(x.sum()) for name, x in self._wrong.items()}
                doubt = self._doubt_of_line(site, change, not (left or misses))
                parts = None if change.goes_around else first  # its turns are of other tiles
                return Mend(site, change, was, left, misses, parts, doubt)
        return None

    def _doubt_of_line(self, site: Site, change: Change, is_whole: bool) -> tuple[float, ...]:
        if change.joins and is_whole:  # a term does as well in many places, so take the earliest
            recording = self._run.recording
            made = [x for x in recording.values if x.step.statement is site.statement]
            own = [x.step for x in made if not self._run.argument(x)]
            if not made and kind(self._failed.visits(site)[-1].value) == "float":  # a factor
                own = [x for x in recording.steps if x.statement is site.statement]
            first = own[0].number if own else math.inf
            return math.floor(change.cost) + 1, first
        return (change.cost + self._distance(site) * (0.2 if is_whole else 1),)

    def _only_hides(
        self, mended: steps.Recording, first: tuple[steps.Value, np.ndarray] | None
    ) -> bool:
        """As one block for all the keys hides a wrong merge, and so does a fixed maximum."""
        run, table = self._run, self._run.table
        if not cut_alike(run.recording, mended):
            return self._has_wrong_step or self._hook.visits != self._failed.length
        if first and not run.problems:  # no running total is known by its values
            return varies(first[0], run.recording) and not varies(first[0], mended)
        if not (first and self._has_wrong_step) or run.argument(first[0]):
            return False
        if not (run.is_known(first[0]) and run.is_total(first[0])):
            return False
        unknown, found = table.read(first[1])
        return bool(unknown.any() or not any(each.total for each in found))


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) and old.dtype.kind == "f" and np.shape(new) == old.shape:
        return bool(((old == new) | (old != old)).all())
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        with suppress(ValueError):
            return bool((old == new).all())
    return fingerprint(old) == fingerprint(new)
