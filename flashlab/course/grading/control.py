"""Tests of the checks themselves: an answer known to be wrong, and results that only claim to be
right."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flashlab.course.exercise import Answer, Exercise, Rung, Wrong
from flashlab.course.judge import Verdict, judge
from flashlab.kernels import blame

EXERCISE = Exercise(
    name="flashlab_control",
    lesson="",
    section="",
    points=0,
    parameters=("x",),
    returns=("y",),
    reference=lambda x: x + 1,
    ladder=[Rung("a matrix", lambda: (torch.randn(3, 5),))],
    hints=(),
)


def wrong_answer(x: Tensor) -> Tensor:
    return x + 2


def verdict() -> Verdict:
    """For a worker to give on the wrong answer."""
    return judge(EXERCISE, wrong_answer)


def with_plain_results(exercise: Exercise) -> Exercise:
    """The same exercise, refusing a result that would take part in its own comparison."""
    return replace(exercise, call=functools.partial(_plain_results, exercise.call))


def _plain_results(call: Callable[..., Any], answer: Answer, *arguments: Any) -> Any:
    result = call(answer, *arguments)
    for part in _parts(result):
        if _steers_comparison(part):
            raise Wrong(
                f"It returned a {type(part).__name__} that changes how it is compared. "
                "Return plain tensors and numbers."
            )
    return result


def _parts(result: Any) -> Iterator[Any]:
    yield result
    if isinstance(result, tuple | list | dict):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _parts(item)


def _steers_comparison(x: Any) -> bool:
    if isinstance(x, Tensor):
        is_theirs = type(x).__module__.partition(".")[0] not in blame.LIBRARIES
        return is_theirs or any(hasattr(Tensor, name) for name in vars(x))
    return (x == math.nan) is True
