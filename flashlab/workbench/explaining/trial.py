"""A function and its reference, on one case."""

import copy
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashlab import torch_private
from flashlab.kernels import blame
from flashlab.tracing.torch_trace import tensors_in

Results = Mapping[str, Any]


class Result(NamedTuple):
    name: str
    got: np.ndarray
    right: np.ndarray
    wrong: np.ndarray  # for each entry


@dataclass(frozen=True)
class Trial:
    arguments: Callable[[], dict[str, Any]]  # a fresh copy, by name
    run: Callable[..., Results]
    reference: Callable[..., Results]
    # Given the right results: a function of a result's name and two tensors, 0 where they agree.
    errors: Callable[[Results], Callable[[str, Tensor, Tensor], Tensor]]
    triton: bool = False
    given: Collection[str] = ()  # as in a `Spec`

    @cached_property
    def right(self) -> Results:
        return self.reference(*self.arguments().values())

    @cached_property
    def _errors(self) -> Callable[[str, Tensor, Tensor], Tensor]:
        return self.errors(self.right)

    def differ(self, name: str, got: Any, other: Tensor) -> Tensor:
        """For each entry of a result."""
        if not isinstance(got, Tensor) or got.shape != other.shape:
            return torch.ones(other.shape, dtype=torch.bool)
        return self._errors(name, got, other) != 0

    def wrong(self, results: Results) -> Iterator[Result]:
        for name, right in self.right.items():
            if (
                isinstance(right, Tensor)
                and (wrong := self.differ(name, results[name], right)).any()
            ):
                yield Result(name, array(results[name]), array(right), wrong.numpy())

    @cached_property
    def _kept(self) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        arguments = list(self.arguments().values())
        pairs = zip(tensors_in(arguments), tensors_in(copy.deepcopy(arguments)), strict=True)
        return arguments, list(pairs)

    @property
    def size(self) -> int:
        return sum(x.numel() for x, _ in self._kept[1])

    def again(self) -> Results:
        """The function's results. It is quicker to put the arguments back than to make them."""
        arguments, pairs = self._kept
        for x, original in pairs:
            x.untyped_storage().copy_(original.untyped_storage())
            x.grad = None
        return self.run(*arguments)


def array(x: Tensor) -> np.ndarray:
    return x.detach().double().numpy()


class Filling(torch_private.dispatch_mode_class()):  # type: ignore[misc]
    """New memory holds zeros, or NaN if it is asked for on the line `spoiled`."""

    def __init__(self, spoiled: str | None = None) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._spoiled = spoiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = func(*args, **kwargs or {})
        if "empty" in func.__name__ and x.is_floating_point() and x.numel():
            self.lines.append(blame.own_line(traceback.walk_stack(sys._getframe())))
            x.fill_(torch.nan if self.lines[-1] == self._spoiled else 0)
        return x
