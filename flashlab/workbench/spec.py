"""What a function is held to: a reference, and a ladder of cases."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from flashlab.torch_private import tree_leaves

Answer = Callable[..., Any]

# For each usual result, the arguments that say how its rows, and then its columns, are cut up.
_TILES = {
    **dict.fromkeys(("o", "lse", "dq", "delta"), ("block_q",)),
    **dict.fromkeys(("dk", "dv"), ("block_k",)),
}


class Fault(Exception):
    """What is the matter with a function, in words for its author."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result  # what it returned, if its numbers may explain the fault


class KnownMistake(Protocol):
    @property
    def when(self) -> str: ...
    @property
    def answer(self) -> Answer: ...
    @property
    def section(self) -> str: ...
    @property
    def lesson(self) -> str: ...


def lesson_number(lesson: str) -> str:
    """The two digits that begin a lesson's name. An instructor's own lesson may have none."""
    return lesson[:2] if lesson[:2].isdigit() else ""


@dataclass(frozen=True)
class Pointer:
    """A section of a lesson."""

    lesson: str
    section: str

    @property
    def in_course(self) -> bool:
        return bool(lesson_number(self.lesson))

    def __str__(self) -> str:
        where = f"lesson {lesson_number(self.lesson)}" if self.in_course else self.lesson
        return f'See {where}, "{self.section}".'


def copy_of(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A deep copy that shares any `@triton.jit` function. Beside a GPU, those cannot be copied."""
    shared = {id(x): x for x in tree_leaves(arguments) if hasattr(x, "arg_names")}
    return copy.deepcopy(arguments, shared)


@dataclass(frozen=True)
class Case:
    label: str  # completes "right with ..." and "wrong with ..."
    make: Callable[[], tuple[Any, ...]]  # the arguments; torch's generator is seeded first
    seed: int = field(default=0, kw_only=True)

    @staticmethod
    def of(arguments: Sequence[Any], label: str = "") -> "Case":
        return Case(label, lambda: copy_of(tuple(arguments)))

    def arguments(self) -> tuple[Any, ...]:
        """A fresh copy, with the same numbers every time."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.make()


def _call_directly(answer: Answer, *args: Any) -> Any:
    return answer(*args)


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    parameters: tuple[str, ...]  # names for a case's arguments
    returns: tuple[str, ...]  # names for the results; more than one means a tuple
    reference: Answer  # given a case's arguments in float64, the right results
    ladder: Sequence[Case]  # easiest first
    mistakes: Sequence[KnownMistake] = ()
    # How to get results from a function and a case's arguments, where a plain call will not do.
    call: Callable[..., Any] = _call_directly
    triton: bool = False  # it launches kernels, and so is run in the interpreting worker
    # For the map of a wrong result: the arguments that give its tiles' rows, and then columns.
    tiles: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _TILES)
    precision: torch.dtype | None = None  # whose errors are allowed, if not the arguments'
    explains: bool = True  # False where only the verdict is wanted, which is much quicker
    # Is shown each `kernel_watch.Watched` run before anything is judged, and may raise.
    audit: Callable[[Any], None] = lambda watched: None

    def allowed(self, arguments: Sequence[Any], right: Sequence[Any]) -> Mapping[str, Tensor]:
        """The error that each entry of a result may have, if not `compare`'s usual share."""
        return {}

    @property
    def given(self) -> Collection[str]:
        """The statements that its author was handed, which are right and so are not blamed."""
        return ()

    @property
    def fixes_dtypes(self) -> bool:
        """Whether results must have the inputs' dtype."""
        return True

    @property
    def may_use_atomics(self) -> bool:
        return True
