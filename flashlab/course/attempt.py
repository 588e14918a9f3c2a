"""Run an answer on one case, and put whatever goes wrong into words."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flashlab.course import compare, kernel_errors
from flashlab.course.exercise import Answer, Exercise, Rung, Wrong
from flashlab.course.kernel_watch import run_watched
from flashlab.kernels import blame
from flashlab.measure.launch import BlockAsTruth, OutOfRange
from flashlab.measure.torch_trace import tensors_in


class NotStarted(Exception):
    """The answer is still a stub."""


class WrongValues(Wrong):
    """The results have the right form, and `name` is the first whose values are wrong."""

    def __init__(self, message: str, result: Any, name: str) -> None:
        super().__init__(message, result)
        self.name = name


def runner(exercise: Exercise, answer: Answer, *, watched: bool = False) -> Answer:
    """The answer, as a function of a rung's arguments that raises `Wrong` in place of an error.

    `watched` holds a Triton answer to what `kernel_watch.py` asks.
    """
    run = functools.partial(_run, exercise, answer)
    return functools.partial(run_watched, exercise, run) if watched and exercise.triton else run


def right_results(exercise: Exercise, arguments: Sequence[Any]) -> Sequence[Any]:
    wide = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments)
    return compare.unpack(exercise.reference(*wide), exercise.returns)


def try_rung(exercise: Exercise, rung: Rung, run: Answer) -> None:
    """Raise `Wrong` unless `run` gives the right results on this rung."""
    arguments, untouched = rung.arguments(), rung.arguments()
    dtype = compare.precision(arguments)
    result = run(*arguments)
    results = compare.unpack(result, exercise.returns)
    for name, after, before in zip(exercise.parameters, arguments, untouched, strict=True):
        if not all(map(_same, tensors_in(after), tensors_in(before))):
            raise Wrong(f"It changed its argument {name}. Work on a new tensor, not in place.")
    right = right_results(exercise, untouched)
    triples = list(zip(exercise.returns, results, right, strict=True))
    for triple in triples:
        compare.check_form(*triple, dtype)
    found = {triple[0]: compare.difference(*triple, dtype) for triple in triples}
    if first_wrong := next(filter(found.get, found), None):
        parts = (problem or f"{name} is right" for name, problem in found.items())
        got = results[exercise.returns.index(first_wrong)]
        layout = kernel_errors.odd_layout(first_wrong, got) if exercise.triton else ""
        raise WrongValues(f"{'; '.join(parts)}.\n{layout}".strip(), result, first_wrong)


@contextmanager
def fresh_state() -> Iterator[None]:
    """torch as it is at start-up, whatever the notebook has set, and the notebook's after."""
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    torch.set_default_dtype(torch.float32)
    if device.type != "cpu":
        torch.set_default_device(None)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(dtype)
        if device.type != "cpu":
            torch.set_default_device(device)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _run(exercise: Exercise, answer: Answer, *arguments: Any) -> Any:
    try:
        return exercise.call(answer, *arguments)
    except Wrong:
        raise
    except SystemExit:
        raise Wrong("It called exit(). Return the results instead.") from None
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton's interpreter wraps what a kernel raises
            cause = cause.__cause__
        if isinstance(cause, OutOfRange):
            raise Wrong(f"{cause}\nCheck that access's mask, offsets and strides.") from None
        line = blame.failing_line(cause)
        # torch raises NotImplementedError too, for an operation that a dtype lacks.
        if isinstance(cause, NotImplementedError) and (not cause.args or line.startswith("raise")):
            raise NotStarted from None
        where = f"\n    at: {line}" if line else ""
        if isinstance(cause, BlockAsTruth):
            raise Wrong(f"{cause}{where}") from None
        meaning = kernel_errors.translate(error) if exercise.triton else ""
        raised = f"It raised {type(cause).__name__}: {cause}{where}"
        raise Wrong(f"{raised}\n{meaning}".strip()) from None
