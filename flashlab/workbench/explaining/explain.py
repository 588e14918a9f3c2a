"""Explain a wrong result from evidence about this code: what it amounts to, and which lines."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress

import numpy as np
from torch import Tensor

from flashlab.tracing import steps
from flashlab.tracing.statements import Statement
from flashlab.tracing.torch_trace import tensors_in
from flashlab.workbench.explaining import accesses
from flashlab.workbench.explaining.experiments import Experiments
from flashlab.workbench.explaining.finding import Finding, from_evidence, from_mends
from flashlab.workbench.explaining.inquiry import Evidence, Inquiry
from flashlab.workbench.explaining.mends import Mend
from flashlab.workbench.explaining.operations import Operation, operations
from flashlab.workbench.explaining.problem import problems_in
from flashlab.workbench.explaining.quantities import Quantity
from flashlab.workbench.explaining.recognize import Run
from flashlab.workbench.explaining.sites import hooked
from flashlab.workbench.explaining.trial import Filling, Trial, array

_MOST_SCORES = 140_000
_MOST_NUMBERS = 1_000_000  # of the reference's own values, that are kept


def explain(
    failing: Trial, easier: Sequence[Trial], harder: Sequence[Trial], spent: int
) -> Finding | None:
    """It gets the `easier` cases right. The `harder` ones tell a real mend from a lucky one."""
    given: list[accesses.Given] = []
    # Listening also stops a kernel that has been changed from straying out of its tensors.
    with np.errstate(all="ignore"), accesses.collecting(given) if failing.triton else nullcontext():
        recording = _recorded(failing, filling := Filling())
        wrong = {each.name: each for each in failing.wrong(recording.result)}
        if not wrong:
            return _unset_memory(failing, filling.lines)
        result, run = next(iter(wrong.values())), _read(failing, recording)
        scene = accesses.Scene(failing, result.name, recording.result[result.name], given[:])
        others = (x for name, x in recording.result.items() if name not in wrong)
        passed = _passed(easier)
        inquiry = Inquiry(
            run,
            result,
            right_ones=[array(x) for x in others if isinstance(x, Tensor)],
            passed=functools.cache(lambda: _read(easier[-1], passed) if passed else None),
            new=_new(recording, passed),
            clue=scene.clue() if given else None,
        )
        evidence, mends = inquiry.evidence, []
        with suppress(steps.TooLong), hooked(recording.sources) as hook:
            mends = Experiments(hook, inquiry, failing, easier, harder, spent).mends()
        if mends and _is_the_better(mends[0], evidence):
            return from_mends(run, evidence, mends)
        return from_evidence(run, evidence, mends) if evidence else None


def _is_the_better(mend: Mend, evidence: Evidence | None) -> bool:
    """One that leaves something wrong may be luck, and yields to a step that is seen wrong."""
    if mend.is_whole or not (evidence and evidence.value):
        return True
    is_there = evidence.value.step.statement is mend.site.statement
    return is_there or not (evidence.is_sure or mend.change.joins)


def _unset_memory(trial: Trial, lines: Iterable[str]) -> Finding | None:
    for line in dict.fromkeys(lines):
        with Filling(spoiled=line):
            results = trial.run(*trial.arguments().values())
        if any(trial.wrong(results)):
            text = (
                "It is right only if this memory starts as zeros, but an empty tensor holds "
                "whatever was there before."
            )
            return Finding(text, line)
    return None


def _read(trial: Trial, recording: steps.Recording) -> Run:
    arguments = trial.arguments()
    done = operations(lambda: trial.reference(*arguments.values()))
    problems = problems_in(done)
    known = [
        Quantity(name, array(x), given=True)
        for name, each in arguments.items()
        for x in tensors_in(each)
        if x.is_floating_point() and x.numel() <= steps.MOST_NUMBERS
    ]
    return Run(
        recording,
        problems if sum(each.masked.size for each in problems) <= _MOST_SCORES else [],
        [*known, *_values(done)],
        sizes=[x for x in arguments.values() if type(x) is int],
        given=trial.given,
    )


def _values(done: Sequence[Operation]) -> Iterator[Quantity]:
    """The reference's own, each once."""
    seen, room = set(), _MOST_NUMBERS
    for each in done:
        x = each.result
        if x.is_floating_point() and not each.is_view and 0 < x.numel() <= room:
            numbers = array(x)
            if (
                key := (
                    numbers.size,
                    np.abs(numbers[np.isfinite(numbers)]).sum().round(9),
                    numbers.flat[0],
                )
            ) not in seen:
                seen.add(key)
                room -= numbers.size
                yield Quantity("", numbers)


def _passed(easier: Sequence[Trial]) -> steps.Recording | None:
    with suppress(steps.TooLong):
        return _recorded(easier[-1], Filling()) if easier else None
    return None


def _new(failed: steps.Recording, passed: steps.Recording | None) -> set[Statement]:
    """The statements that only the run that failed came to."""
    old = {step.statement for step in (passed or failed).steps}
    return {step.statement for step in failed.steps} - old


def _recorded(trial: Trial, filling: Filling) -> steps.Recording:
    arguments = trial.arguments().values()
    with filling:
        return steps.record(lambda: trial.run(*arguments))
