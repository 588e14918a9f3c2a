"""Trace a kernel's wrong values to its loads or its stores, where an experiment can show which."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashlab.tracing.launch import Launch
from flashlab.workbench.explaining.trial import Results, Trial


@dataclass(frozen=True)
class Given:
    """A tensor that one launch was given."""

    launch: Launch
    name: str
    tensor: Tensor

    def touched(self, *, loading: bool) -> Tensor:
        """Whether each element was loaded, or else written, in the order of `tensor.flatten()`."""
        loads = self.launch.counts(self.name, "load")
        counts = loads if loading else self.launch.counts(self.name) - loads
        return torch.from_numpy(counts > 0).flatten()


@contextmanager
def collecting(given: list[Given]) -> Iterator[None]:
    """Add the tensors of every launch inside to the list. For the interpreting worker only."""
    from flashlab.tracing.kernel_trace import listening

    with listening(lambda launch, xs: given.extend(Given(launch, *x) for x in xs.items())):
        yield


def lines(tensors: Iterable[Given], *, loading: bool) -> list[str]:
    """The user's lines that load from these, or else that write to them."""
    accesses = (access for each in tensors for access in each.launch.select(each.name))
    return list(dict.fromkeys(x.line for x in accesses if x.line and (x.kind == "load") == loading))


def element(name: str, chosen: Tensor) -> str:
    """The first of the elements that a mask chooses, as in x[2, 0]."""
    return f"{name}[{', '.join(map(str, chosen.nonzero()[0].tolist()))}]"


def _changed(x: Tensor, kept: Tensor) -> Tensor:
    """Other numbers wherever they are not `kept`, of a sort that a right kernel could be given."""
    if x.is_floating_point():
        return x.where(kept, 1 - 2 * x)  # no mere shift, which softmax would ignore
    if x.ndim == 1 and x.dtype != torch.bool and x[0] >= 0 and (x[1:] >= x[:-1]).all():
        return x.where(kept, 0).cummax(0).values  # a kernel may rely on their being in order
    return x.where(kept, (x == 0).to(x.dtype))


class Clue(NamedTuple):
    text: str
    lines: Sequence[str]
    loaded: Sequence[str] = ()  # the arguments that those lines load, if they are not stores
    needed: int = 0  # how many elements they have, if some are never loaded
    in_use: bool = False  # the fault may be in a line that uses what was loaded


class Scene:
    """One wrong result, and the launches that led to it."""

    def __init__(self, trial: Trial, name: str, got: Tensor, given: Sequence[Given]) -> None:
        self._trial, self._given, self._arguments = trial, given, trial.arguments()
        self._name, self._got, self._right = name, got.detach(), trial.right[name]
        self._tensors = {n: x for n, x in self._arguments.items() if isinstance(x, Tensor)}

    def clue(self) -> Clue | None:
        finders = self._odd_layout, self._unwritten, self._strides, self._unread, self._transposed
        return next(filter(None, (find() for find in finders)), None)

    def _odd_layout(self) -> Clue | None:
        got = self._got
        with suppress(RuntimeError):  # its memory may be too short to be read in that way
            as_stored = got.as_strided(got.shape, got.contiguous().stride())
            if not got.is_contiguous() and self._alike(as_stored, self._right):
                text = (
                    f"{self._name} has strides {got.stride()}, but was stored as if contiguous. "
                    "empty_like and zeros_like keep the layout of their argument."
                )
                return Clue(text, self._lines(got, loading=False))
        return None

    def _unwritten(self) -> Clue | None:
        """In a result that began as zeros, where a gap is no fault in itself."""
        wrong = self._trial.differ(self._name, self._got, self._right)
        written = self._touched(self._got, loading=False)
        if written is None or not (missed := wrong & ~written).any():
            return None
        others = ", or to any other wrong entry" * torch.equal(missed, wrong)
        text = f"No program stored to {element(self._name, missed)}{others}."
        return Clue(text, self._lines(self._got, loading=False))

    def _strides(self) -> Clue | None:
        odd = {name: x for name, x in self._tensors.items() if not x.is_contiguous()}

        def right_but_for(*kept: str) -> bool | None:
            plain = {name: x.contiguous() for name, x in odd.items() if name not in kept}
            return self._gives(self._trial.run, plain, self._right)

        for name, x in odd.items() if odd and right_but_for() else ():
            if len(odd) == 1 or not right_but_for(name):
                text = f"{name} has strides {x.stride()}, and the loads do not follow them."
                return Clue(text, self._lines(x, loading=True), [name])
        return None

    def _unread(self) -> Clue | None:
        unread = {}
        for name, x in self._tensors.items():
            read = self._touched(x, loading=True)
            if read is not None and read.any() and not read.all() and self._needs(name, ~read):
                unread[name] = ~read
        if not unread:
            return None
        (name, missed), *others = unread.items()
        text = (
            f"No program loaded {element(name, missed)} ({int(missed.sum()):,} of "
            f"{missed.numel():,} entries were never read), and {self._name} depends on some of "
            "those."
        ) + f" The same goes for {' and '.join(dict(others))}." * bool(others)
        found = [line for each in unread for line in self._lines(self._tensors[each], loading=True)]
        return Clue(text, found, list(unread), sum(map(Tensor.numel, unread.values())))

    def _needs(self, name: str, skipped: Tensor) -> bool:
        """A right kernel skips elements too, but only those that make no difference."""

        def matter(name: str, chosen: Tensor) -> bool:
            changed = {name: _changed(self._tensors[name], ~chosen)}
            return self._gives(self._trial.reference, changed, self._right) is False

        if matter(name, skipped):
            return True
        # The reference works out again what was saved for each query, such as lse. A row of that
        # is needed if the kernel loaded the query, and if the query makes a difference.
        first, rows = next(iter(self._tensors.items()))
        read = self._touched(rows, loading=True)
        if read is None or rows.shape[:-1] != skipped.shape or matter(name, ~skipped):
            return False
        return matter(first, read & skipped[..., None])

    def _transposed(self) -> Clue | None:
        def square(x: Tensor) -> bool:
            return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and x.is_floating_point()

        text = "It is as if the rows and columns of {} had changed places."
        for name, x in self._tensors.items():
            if square(x) and self._gives(self._trial.reference, {name: x.mT}, self._got):
                return Clue(text.format(name), self._lines(x, loading=True), [name], in_use=True)
        if square(self._got) and self._alike(self._got, self._right.mT):
            return Clue(text.format(self._name), self._lines(self._got, loading=False))
        return None

    def _alike(self, a: Tensor, b: Tensor) -> bool:
        differ = self._trial.differ(self._name, a, b)
        return a.shape == b.shape and not (differ & ~(a.isnan() & b.isnan())).any()

    def _gives(
        self, function: Callable[..., Results], changes: dict[str, Any], x: Tensor
    ) -> bool | None:
        """Whether it gives `x` once some arguments are changed; None if it gives nothing."""
        with suppress(Exception):
            return self._alike(function(*(self._arguments | changes).values())[self._name], x)
        return None

    def _holding(self, x: Tensor) -> list[Given]:
        """By value, since a launcher may copy or cast it, or fold the leading dimensions."""
        return [
            each
            for each in self._given
            if (each.tensor.is_floating_point(), each.tensor.numel())
            == (x.is_floating_point(), x.numel())
            and torch.allclose(each.tensor.flatten().to(x.dtype), x.flatten(), 0, 0, equal_nan=True)
        ]

    def _touched(self, x: Tensor, *, loading: bool) -> Tensor | None:
        masks = [each.touched(loading=loading) for each in self._holding(x)]
        return torch.stack(masks).any(0).view(x.shape) if masks else None

    def _lines(self, x: Tensor, *, loading: bool) -> list[str]:
        return lines(self._holding(x), loading=loading)
