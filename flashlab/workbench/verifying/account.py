"""All that can be said of a climb that found something."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor

from flashlab.tracing.steps import TooLong
from flashlab.tracing.torch_trace import tensors_in
from flashlab.workbench.explaining.explain import explain
from flashlab.workbench.explaining.finding import UNSURE, Finding
from flashlab.workbench.explaining.origins import origins
from flashlab.workbench.explaining.trial import Trial
from flashlab.workbench.spec import Answer, Case, Fault, Spec
from flashlab.workbench.stepping import Replay, for_later
from flashlab.workbench.verifying import compare
from flashlab.workbench.verifying.attempt import WrongValues, right_results, runner, try_case
from flashlab.workbench.verifying.climb import Climb, Fall
from flashlab.workbench.verifying.diagnosis import Effort, Named, diagnose
from flashlab.workbench.verifying.kernel_watch import HAZARDS
from flashlab.workbench.verifying.printing import printed_by
from flashlab.workbench.verifying.shrink import Arguments, Outcome, Shrinking
from flashlab.workbench.verifying.state import preserved

T = TypeVar("T")

_MOST_CONDITIONS = 2


@dataclass(frozen=True)
class ErrorMap:
    """Where one result is wrong."""

    name: str
    errors: Tensor  # in the result's shape, and 0 where it is right
    blocks: tuple[int, ...]  # a tile's rows, then its columns if they are cut too


@dataclass(frozen=True)
class Account:
    number: int  # of the case that it is about
    headline: str
    lines: Sequence[str]
    case: tuple[Any, ...]  # that case's arguments, or simpler ones with the same fault
    wrong_values: bool = False  # it gave results of the right form, with wrong numbers
    mistakes: Sequence[Named] = ()
    error_map: ErrorMap | None = None
    replay: Replay | None = field(default=None, compare=False)  # for the stepper


def account(spec: Spec, answer: Answer, found: Climb, *, simplify: bool = False) -> Account:
    """With `simplify`, it is about the simplest case with the same fault that can be found."""
    first, *others = (*found.wrong[:1], *found.hazards)
    number, case = first.number, spec.ladder[first.number]
    before = f"right with {spec.ladder[number - 1].label}, " if number else ""
    headline = f"{spec.name}: {before}wrong with {case.label}."
    told = Account(number, headline, [str(first.failure.fault)], case.arguments())
    if spec.explains and not first.hazard and not first.failure.explained:
        told = _looked_into(told, answer, first, simplify)
    also = (_also(fall, spec.ladder[fall.number].label, case.label) for fall in others)
    run = runner(first.failure.spec, answer, excused=HAZARDS)
    printed = printed_by(lambda: run(*Case.of(told.case).arguments()))
    return replace(told, lines=list(filter(None, (*told.lines, *also, printed))))


def _also(fall: Fall, label: str, first_label: str) -> str:
    where = "" if label == first_label else f", with {label}"
    return f"There is also a fault that a GPU would show{where}. {fall.failure.fault}"


def _looked_into(told: Account, answer: Answer, fall: Fall, simplify: bool) -> Account:
    spec, fault, number = fall.failure.spec, fall.failure.fault, fall.number
    run, whenever = runner(spec, answer, excused=HAZARDS), ""
    effort = Effort()
    named = _if_possible(lambda: diagnose(spec, run, number, fault.result, effort))
    spec = replace(spec, precision=compare.precision(told.case))  # though it is tried in float32
    if shrunk := _if_possible(lambda: _shrunk(spec, run, told.case, fault, simplify)):
        if conditions := shrunk.whenever[:_MOST_CONDITIONS]:
            whenever = (
                f"With nothing else changed, it is right whenever {', or '.join(conditions)}."
            )
        simplest = tuple(shrunk.simplest.values())
        if any(x is not y for x, y in zip(simplest, told.case, strict=True)):
            note = "What follows is about a simpler case, which fails in the same way."
            told = replace(told, case=simplest, headline=f"{told.headline}\n{note}")
            spec = replace(spec, ladder=[*spec.ladder[:number], Case.of(told.case)])
            fault = _fault_on(spec, run, told.case) or fault
            if simplify and not named:  # a second fault may have gone with what was taken away
                named = _if_possible(
                    lambda: diagnose(spec, run, number, fault.result, effort, strict=True)
                )
    finding = error_map = behind = None
    if isinstance(fault, WrongValues) or (spec.triton and fault.result is not None):
        ladder = [*spec.ladder[: number + 1], *fall.failure.spec.ladder[number + 1 :]]
        finding = _if_possible(
            lambda: locate(replace(spec, ladder=ladder), answer, number, effort.spent)
        )
    elif fault.result is None:
        arguments = Case.of(told.case).arguments()
        behind = _if_possible(lambda: origins(lambda: spec.call(answer, *arguments), spec))
    if named and finding and finding.at and len(named.mistakes) > 1:
        named = None  # most of those are not the cause, and the line is known
    if isinstance(fault, WrongValues):
        error_map = _error_map(spec, told.case, fault)
        if finding and named:
            finding = None if UNSURE in finding.text else replace(finding, gist="")
    elif finding:  # it left a gap in a result, which has been said
        finding = finding.beyond(str(fault))
    case, raises = Case.of(told.case), not isinstance(fault, WrongValues) and not finding
    replay = for_later(lambda: runner(spec, answer)(*case.arguments()), finding, raises)
    return replace(
        told,
        lines=[
            str(fault),
            whenever,
            behind or "",
            str(named or ""),
            str(finding or "") or ("" if named else _no_cause(fault)),
        ],
        wrong_values=isinstance(fault, WrongValues),
        mistakes=named.mistakes if named else (),
        error_map=error_map,
        replay=replay,
    )


def _no_cause(fault: Fault) -> str:
    if not isinstance(fault, WrongValues):
        return ""
    if fault.errors is None:
        return "No cause was found for that. Work this case out by hand, beside your code."
    return (
        "No cause was found for that. Step through this case with `flashlab.trace` to look for it."
    )


def _if_possible(look: Callable[[], T]) -> T | None:
    """The verdict stands, whatever becomes of its explanation."""
    with suppress(Exception, SystemExit, TooLong):
        return look()
    return None


def _fault_on(spec: Spec, run: Answer, arguments: Sequence[Any]) -> Fault | None:
    try:
        try_case(spec, Case.of(arguments), run)
    except Fault as fault:
        return fault
    return None


def _shrunk(
    spec: Spec, run: Answer, arguments: Sequence[Any], fault: Fault, simplify: bool
) -> Shrinking:
    def outcome(changed: Arguments) -> Outcome:
        try:
            right_results(spec, list(changed.values()))
        except Exception:
            return "other"
        other = _fault_on(spec, run, list(changed.values()))
        return "right" if not other else "same" if _kind(other) == _kind(fault) else "other"

    return Shrinking(dict(zip(spec.parameters, arguments, strict=True)), outcome, simplify)


def _kind(fault: Fault) -> tuple[object, ...]:
    if isinstance(fault, WrongValues):
        return (fault.name,)
    # Such as "It raised IndexError:", and its line.
    return str(fault).split()[:3], re.findall(r"^ +at: .*", str(fault), re.MULTILINE)[:1]


def locate(spec: Spec, answer: Answer, number: int, spent: int = 0) -> Finding | None:
    """For a function that is right on the cases below this one, and gives results on it."""

    def named(results: Any) -> dict[str, Any]:
        return dict(zip(spec.returns, results, strict=True))

    def run(*arguments: Any) -> dict[str, Any]:
        restore()  # the run before may have been of a changed copy
        try:
            return named(compare.unpack(spec.call(answer, *arguments), spec.returns))
        except SystemExit as error:  # a change has tripped one of the function's own guards
            raise RuntimeError("it exits") from error

    def trial(case: Case) -> Trial:
        def errors(right: Mapping[str, Any]) -> Callable[[str, Tensor, Tensor], Tensor]:
            dtype = compare.precision(arguments := case.arguments())
            allowed = spec.allowed(arguments, list(right.values()))
            return lambda name, a, b: compare.errors(a, b, dtype, allowed.get(name))

        return Trial(
            arguments=lambda: dict(zip(spec.parameters, case.arguments(), strict=True)),
            run=run,
            reference=lambda *arguments: named(right_results(spec, arguments)),
            errors=errors,
            triton=spec.triton,
            given=given,
        )

    given = spec.given
    trials = list(map(trial, spec.ladder))
    with preserved(answer) as restore:
        return explain(trials[number], trials[:number], trials[number + 1 :], spent)


def _error_map(spec: Spec, arguments: Sequence[Any], fault: WrongValues) -> ErrorMap | None:
    """A picture helps when the result is cut into tiles, and only a part of it is wrong."""
    given = dict(zip(spec.parameters, arguments, strict=True))
    blocks = tuple(given[name] for name in spec.tiles.get(fault.name, ()) if name in given)
    errors = fault.errors
    if not blocks or errors is None or not errors.ndim or (errors != 0).double().mean() > 0.95:
        return None
    one_for_each_row = fault.name in compare.STATISTICS or errors.ndim == 1
    return ErrorMap(fault.name, errors[..., None] if one_for_each_row else errors, blocks)


def to_try(names: Sequence[str], arguments: Sequence[Any]) -> Iterator[str]:
    """The two lines that end a message."""
    yield "The case: " + ", ".join(_brief(*each) for each in zip(names, arguments, strict=False))
    unpacking = f"[{names[0]}]" if len(names) == 1 else ", ".join(names)
    yield f"Try it:   {unpacking} = flashlab.last_case()"


def _brief(name: str, x: Any) -> str:
    if not isinstance(x, Tensor):
        return (
            f"{name} is {compare.describe(x)}" if tensors_in(x) else f"{name} = {compare.brief(x)}"
        )
    if x.ndim == 1 and len(x) <= 6:
        return f"{name} = [{', '.join(f'{value:.4g}' for value in x.tolist())}]"
    return f"{name} of shape {tuple(x.shape)}"
