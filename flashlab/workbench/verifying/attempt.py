"""Run an answer on one case, and put whatever goes wrong into words."""

import functools
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from flashlab.errors import InternalError, KernelFault
from flashlab.kernels import blame, worker
from flashlab.torch_private import tree_map_only
from flashlab.tracing.launch import OutOfRange
from flashlab.tracing.torch_trace import tensors_in
from flashlab.workbench import whose_fault
from flashlab.workbench.spec import Answer, Case, Fault, Spec
from flashlab.workbench.translating import kernel_errors, kernel_refusals, torch_errors
from flashlab.workbench.verifying import compare
from flashlab.workbench.verifying.kernel_watch import run_watched

_LONGEST_ERROR, _MOST_ERROR_LINES = 300, 4  # characters, and lines


class NotStarted(Exception):
    """The answer is still a stub."""


class WrongValues(Fault):
    """The results have the right form, and `name` is the first whose values are wrong."""

    def __init__(self, message: str, result: Any, name: str, errors: Tensor | None = None) -> None:
        super().__init__(message, result)
        self.name, self.errors = name, errors


class KernelRaised(Fault):
    """A launch raised. The compiler has the last word on whose fault that is."""

    def __init__(self, message: str, error: str, flashlabs: InternalError | None) -> None:
        super().__init__(message)
        self.error = error  # with the answer's line
        self.flashlabs = flashlabs  # if it was raised in flashlab's own code


def runner(spec: Spec, answer: Answer, *, excused: Collection[str] | None = None) -> Answer:
    """The answer, as a function of a case's arguments that raises `Fault` in place of an error.

    Given the kinds of hazard that are `excused`, it holds a Triton answer to the rest of what
    `kernel_watch.py` asks.
    """
    run = functools.partial(_run, spec, answer)
    watched = excused is not None and spec.triton
    return functools.partial(run_watched, spec, excused or (), run) if watched else run


def in_float64(arguments: Sequence[Any]) -> Any:
    return tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments)


def right_results(spec: Spec, arguments: Sequence[Any]) -> Sequence[Any]:
    return compare.unpack(spec.reference(*in_float64(arguments)), spec.returns)


def try_case(spec: Spec, case: Case, run: Answer) -> None:
    """Raise `Fault` unless `run` gives the right results."""
    arguments, untouched = case.arguments(), case.arguments()
    dtype = compare.precision(arguments)
    result = run(*arguments)
    results = compare.unpack(result, spec.returns)
    for name, after, before in zip(spec.parameters, arguments, untouched, strict=True):
        if not same(after, before):
            raise Fault(f"It changed its argument {name}. Work on a new tensor, not in place.")
    right = right_results(spec, untouched)
    triples = list(zip(spec.returns, results, right, strict=True))
    try:
        for triple in triples:
            compare.check_form(*triple, dtype if spec.fixes_dtypes else None)
    except Fault:
        compare.check_order(spec.returns, results, right, dtype)
        raise
    dtype, allowed = spec.precision or dtype, spec.allowed(untouched, right)
    found = {x[0]: compare.difference(*x, dtype, allowed.get(x[0])) for x in triples}
    if first_wrong := next(filter(found.get, found), None):
        compare.check_order(spec.returns, results, right, dtype)
        parts = (problem or f"{name} is right" for name, problem in found.items())
        place, errors = spec.returns.index(first_wrong), None
        if isinstance(right[place], Tensor):
            errors = compare.errors(results[place], right[place], dtype, allowed.get(first_wrong))
        raise WrongValues(f"{'; '.join(parts)}.", result, first_wrong, errors)


@contextmanager
def fresh_state() -> Iterator[None]:
    """torch as it is at start-up, whatever the notebook has set, and the notebook's after."""
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    # At "medium" precision, a CPU may multiply float32 in bfloat16.
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
        products.fp32_precision = "ieee"
        if device.type != "cpu":
            stack.callback(torch.set_default_device, device)
            torch.set_default_device(None)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        torch.default_generator.manual_seed(0)
        yield


def same(one: Any, other: Any) -> bool:
    """Whether two arguments hold the same tensors, NaN for NaN."""
    return all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(tensors_in(one), tensors_in(other), strict=False)
    )


def _cut_short(text: str) -> str:
    # A tensor that is printed over several lines would push out the words that follow it.
    text = re.sub(r"tensor\(\[[^()]*\n[^()]*\)", "tensor(...)", text.strip())
    kept = "\n".join(text.split("\n")[:_MOST_ERROR_LINES])[:_LONGEST_ERROR]
    return text if kept == text else f"{kept.rstrip()} ..."


def _run(spec: Spec, answer: Answer, *arguments: Any) -> Any:
    try:
        return spec.call(answer, *arguments)
    except Fault:
        raise
    except SystemExit:
        raise Fault("It called exit(). Return the results instead.") from None
    except Exception as error:
        raise _in_words(spec, error) from None


def _in_words(spec: Spec, error: Exception) -> Exception:
    cause, line = blame.layers(error)[-1], blame.failing_line(error)
    where, launched = blame.quote(line), spec.triton and blame.in_a_launch(error)
    raised = f"{type(cause).__name__}: {_cut_short(str(cause))}{where}"
    if whose_fault.is_flashlabs(error):
        kind = type(cause) if isinstance(cause, InternalError) else InternalError
        ours = kind(whose_fault.described(error) + where)
        return KernelRaised(str(ours), raised, ours) if launched else ours
    if isinstance(cause, OutOfRange):
        return Fault(str(cause))
    if isinstance(cause, KernelFault):
        return Fault(f"{cause}{where}")
    if spec.triton and worker.inside() == "compile":
        return Fault(kernel_refusals.explain(error))
    # torch raises NotImplementedError too, for an operation that a dtype lacks.
    if isinstance(cause, NotImplementedError) and (not cause.args or line.startswith("raise")):
        return NotStarted()
    meaning = (kernel_errors if spec.triton else torch_errors).translate(error)
    message = f"It raised {raised}\n{meaning}".strip()
    # A compiled kernel ignores its own `assert`, which is no reason to doubt one that fails.
    asserted = isinstance(cause, AssertionError) and blame.is_own(blame.frames(cause)[-1])
    return KernelRaised(message, raised, None) if launched and not asserted else Fault(message)
