"""Judge one answer: its form, its values rung by rung, then the point of the exercise."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from flashlab.course.checking.own_kernel import MissedPoint, own_kernel
from flashlab.course.checking.own_work import own_work
from flashlab.course.exercise import Exercise, Rule, Rung, Wrong
from flashlab.errors import InternalError
from flashlab.kernels import runtime, worker
from flashlab.workbench import whose_fault
from flashlab.workbench.profiling.remark import needlessly_slow
from flashlab.workbench.spec import Answer, Fault, Pointer, Spec
from flashlab.workbench.verifying.account import Account, account, to_try
from flashlab.workbench.verifying.attempt import NotStarted, fresh_state, runner
from flashlab.workbench.verifying.climb import Climb, climb
from flashlab.workbench.verifying.compiling import begin_compiling, compiles_for_a_gpu, not_compiled
from flashlab.workbench.verifying.kernel_devices import left_on_the_cpu
from flashlab.workbench.verifying.kernel_trials import Failure, first_failure
from flashlab.workbench.verifying.printing import hushed

_KERNEL_SECONDS = 120.0  # for a whole Triton check, which takes a few on an idle core


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "not_started"]
    message: str
    failed_rung: int | None = None  # its place in the ladder
    climbed: int = 0  # how many rungs, from the first, are wholly right
    case: tuple[Any, ...] | None = None  # the arguments on which it failed
    mistakes: tuple[str, ...] = ()  # the `when` of each known mistake that was named
    pointer: Pointer | None = None
    account: Account | None = None  # of a fall from the ladder
    finished: bool = True  # False if it crashed its worker, or ran out of time there


def judge(
    exercise: Exercise, answer: Answer, compiling: bool = True, seconds: float = _KERNEL_SECONDS
) -> Verdict:
    """What to tell the learner about this answer.

    A Triton answer has `seconds`, for each of its autotuned configs. It is also compiled for a GPU,
    unless `compiling` is false. Raises `InternalError` if flashlab is unable to judge it.
    """
    try:
        return _judge(exercise, answer, compiling, seconds)
    except worker.WorkerError as error:
        if worker.inside() and not isinstance(error, InternalError):
            raise  # the compiler's process ended; the caller's `_judge` says so
        raise whose_fault.apology(exercise.name, error) from error
    except Exception as error:
        raise whose_fault.apology(exercise.name, error) from error


def _judge(exercise: Exercise, answer: Answer, compiling: bool, seconds: float) -> Verdict:
    if exercise.triton and worker.inside() != "interpret":
        try:
            return worker.call("interpret", judge, exercise, answer, compiling, timeout=seconds)
        except InternalError:
            raise
        except worker.WorkerError as error:
            message = f"{exercise.name}: the check could not finish.\n{error}"
            return Verdict("failed", message, finished=False)
    ascend = _climb_both_passes if exercise.call_forward else _climb
    compiling = compiling and exercise.triton
    try:
        with fresh_state(), runtime.override_target(90), hushed() as printed:
            if fell := ascend(exercise, answer, compiling):
                return fell
            if compiling:
                begin_compiling(exercise.ladder, runner(exercise, answer))
            verdict = _check_point(exercise, answer, compiling)
            if compiling and not verdict:
                verdict = _compile(exercise, answer)
            return verdict or _passed(exercise, answer, printed.remark())
    except MissedPoint as missed:
        message = f"{exercise.name}: it misses the point.\n{missed}\n{exercise.pointer()}"
        return Verdict("failed", message, pointer=exercise.pointer())
    except NotStarted:
        return not_started(exercise)


def not_started(exercise: Exercise) -> Verdict:
    advice = "Replace `raise NotImplementedError` with your code, run that cell, then check again."
    return Verdict("not_started", f"{exercise.name}: not started.\n{advice}")


def rules_of(exercise: Exercise, rungs: Sequence[Rung]) -> Iterator[Rule]:
    """All that makes up the point of the exercise, for an answer that is right on these rungs."""

    def is_own_work(answer: Answer) -> None:
        # The last rung takes the most paths through an answer, and the first is the cheapest.
        # A Triton answer was watched on every rung, and this slows the interpreter severalfold.
        for rung in (rungs[0], rungs[-1])[: 1 if exercise.triton else 2]:
            arguments = rung.arguments()
            with own_work(exercise):
                answer(*arguments)

    yield is_own_work
    yield from exercise.rules


class Noting:
    """Stands in for a function, and keeps the arguments of each call."""

    def __init__(self, run: Answer) -> None:
        self._run = run
        self.calls: list[tuple[Any, ...]] = []  # without those for the forward pass alone
        # The one to show if a rule fails. So a rule that compares calls makes its baseline first.
        self.case: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> Any:
        whole = all(x is not None for x in arguments)  # None asks for the forward pass alone
        if whole:
            self.calls.append(arguments)
        if whole or not self.calls:
            self.case = arguments
        try:
            return self._run(*arguments)
        except Fault:
            self.case = arguments
            raise


def broken(
    exercise: Exercise, answer: Answer, rule: Rule, compiling: bool
) -> tuple[Failure, Noting] | None:
    """How the answer breaks a rule, if it does, and the calls that showed it."""
    runs: list[Noting] = []

    def attempt(tuned: Spec) -> None:
        runs.append(Noting(runner(tuned, answer)))
        rule(runs[-1])

    failure = first_failure(exercise, answer, attempt, compiling=compiling, searching=False)
    return (failure, runs[-1]) if failure else None


def _climb_both_passes(exercise: Exercise, answer: Answer, compiling: bool) -> Verdict | None:
    """The forward pass is judged first. Only a wrong answer needs a climb of its own for that."""
    try:
        if not (found := climb(_audited(exercise), answer, compiling=compiling)):
            return None
    except NotStarted:
        found = Climb()
    assert exercise.call_forward
    forward = replace(
        exercise,
        call=exercise.call_forward,
        returns=exercise.returns[:1],
        reference=lambda *arguments: exercise.reference(*arguments)[0],
        mistakes=[
            replace(m, answer=functools.partial(_first, m.answer)) for m in exercise.mistakes
        ],
    )
    if fault := _climb(forward, answer, compiling):
        fault = replace(fault, climbed=found.climbed if found else 0)
        return _with_note("This is the forward pass. The gradients wait until it is right.", fault)
    unwritten = Verdict("failed", f"{exercise.name}: the backward pass is not written yet.")
    verdict = _fell(exercise, answer, found) if found else unwritten
    return _with_note(f"The forward pass is right on all {len(exercise.ladder)} cases.", verdict)


def _first(both: Answer, *arguments: Any) -> Any:
    return both(*arguments)[0]


def _with_note(note: str, verdict: Verdict) -> Verdict:
    headline, *rest = verdict.message.split("\n")
    return replace(verdict, message="\n".join([headline, note, *rest]))


def _climb(exercise: Exercise, answer: Answer, compiling: bool) -> Verdict | None:
    found = climb(_audited(exercise), answer, compiling=compiling)
    return _fell(exercise, answer, found) if found else None


def _audited(exercise: Exercise) -> Exercise:
    return replace(exercise, audit=functools.partial(own_kernel, exercise))


def _fell(exercise: Exercise, answer: Answer, found: Climb) -> Verdict:
    told = account(_audited(exercise), answer, found)
    rung = exercise.ladder[told.number]
    pointer = _pointer(exercise, rung, told)
    lines = (
        told.headline,
        *told.lines,
        f"A note on this case: {rung.advice}" if rung.advice and told.wrong_values else "",
        str(pointer),
        *to_try(exercise.parameters, told.case),
    )
    return Verdict(
        "failed",
        "\n".join(filter(None, lines)),
        failed_rung=told.number,
        climbed=found.climbed,
        case=told.case,
        mistakes=tuple(mistake.when for mistake in told.mistakes),
        pointer=pointer,
        account=told,
    )


def _pointer(exercise: Exercise, rung: Rung, told: Account) -> Pointer:
    """A named mistake's section, unless the learner has yet to reach it; or else the rung's."""
    for where in (mistake.pointer for mistake in told.mistakes):
        if where.section and not (where.in_course and where.lesson[:2] > exercise.lesson[:2]):
            return exercise.pointer(where.section, where.lesson)
    return exercise.pointer(rung.section)


def _check_point(exercise: Exercise, answer: Answer, compiling: bool) -> Verdict | None:
    for rule in rules_of(exercise, exercise.ladder):
        if found := broken(exercise, answer, rule, compiling):
            wrong, case = found[0].fault, found[1].case
            pointer = exercise.pointer(wrong.section if isinstance(wrong, Wrong) else "")
            lines = (
                f"{exercise.name}: the values are right, but it misses the point.",
                str(wrong),
                str(pointer),
                *(to_try(exercise.parameters, case) if case else ()),
            )
            message = "\n".join(filter(None, lines))
            return Verdict("failed", message, case=case, pointer=pointer)
    return None


def _compile(exercise: Exercise, answer: Answer) -> Verdict | None:
    try:
        compiles_for_a_gpu(exercise.ladder)(runner(exercise, answer))
    except Fault as wrong:
        message = f"{exercise.name}: the values are right.\n{wrong}\n{exercise.pointer()}"
        return Verdict("failed", message, climbed=len(exercise.ladder), pointer=exercise.pointer())
    return None


def _passed(exercise: Exercise, answer: Answer, remark: str) -> Verdict:
    points, cases = f"{exercise.points} point{'s' * (exercise.points != 1)}", len(exercise.ladder)
    lines = [f"{exercise.name}: passed, {cases} cases. {points}.", remark]
    if exercise.triton:
        lines[0] = f"{lines[0]} {not_compiled()}".strip()
        lines.append(left_on_the_cpu(runner(exercise, answer), exercise.ladder[0].arguments()))
        lines.append(needlessly_slow(runner(exercise, answer), exercise.ladder))
    return Verdict("passed", "\n".join(filter(None, lines)), climbed=cases)
