"""Check each contender's results, and then time those that are right, in rounds."""

import re
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from flashlab.attention.verified import Reference
from flashlab.bench import contenders
from flashlab.bench.meters import Meter
from flashlab.bench.peers import Unsupported
from flashlab.measure.results import Status

T = TypeVar("T")
Tensors = tuple[Tensor, Tensor, Tensor]
Index = tuple[int | slice, ...]
Faults = Callable[..., list[str]]  # given `do` and the results by name

Mode = Literal["forward", "backward", "threaded", "replay", "host"]  # what is timed, and how
BACKWARD = "backward", "threaded"  # on the calling thread, and on autograd's own
BUDGET_MS = 20.0  # for one contender, in one mode, in one round


class WrongResult(Exception):
    """A contender's numbers are not attention's."""


@dataclass(frozen=True)
class Entry:
    """One contender on one case."""

    contender: str
    attend: Callable[..., Tensor]  # (q, k, v) -> o
    qkv: tuple[Tensor, ...]  # none, for a whole model
    faults: Faults
    flops: float | None = None  # of the forward pass, and only those that the task needs
    bytes: int | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    do: Tensor | None = None  # if None, one is drawn in the layout of this contender's `o`


class Comparison(NamedTuple):
    case: str
    mode: Mode
    entries: Sequence[Entry]


@dataclass
class Outcome:
    """Only an "ok" one has figures."""

    status: Status = "ok"
    note: str = ""
    times: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def ms(self) -> float | None:
        return median(self.times) if self.times else None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keep an error as a status and a note, so that the other contenders can go on."""
        try:
            with warnings.catch_warnings():
                # torch explains at length each of its kernels that it did not use.
                warnings.filterwarnings("ignore", category=UserWarning, module=contenders.__name__)
                yield
        except Exception as error:
            self.status, self.note = _status_and_note(error)
            self.times, self.peak_bytes = [], None


def compare(
    entries: Sequence[Entry], modes: Sequence[Mode], meter: Meter, turns: range, peaks: bool = False
) -> dict[tuple[str, Mode], Outcome]:
    """A round for each of `turns`, in which each contender runs in each mode."""
    trials = {(e.contender, mode): _Trial(e, mode, meter) for e in entries for mode in modes}
    for trial in trials.values():
        trial.attempt(partial(trial.check, peaks))
    for turn in turns:
        for entry in running_order(entries, turn):
            for trial in (trials[entry.contender, mode] for mode in modes):
                trial.attempt(trial.time)
    return {key: trial.outcome for key, trial in trials.items()}


class _Trial:
    def __init__(self, entry: Entry, mode: Mode, meter: Meter) -> None:
        self.entry, self.mode, self.meter, self.outcome = entry, mode, meter, Outcome()
        self.qkv = [x.detach().requires_grad_(mode in BACKWARD) for x in entry.qkv]
        self.forward: Callable[[], Tensor] = partial(entry.attend, *self.qkv)
        self.do = entry.do

    def attempt(self, step: Callable[[], None]) -> None:
        if self.outcome.status != "ok":
            return
        with (
            self.outcome.catching(),
            self.entry.context(),
            torch.inference_mode() if self.mode == "host" else nullcontext(),
            # Autograd's own thread is slow when it has just been woken. A training step wakes it
            # once, and a benchmark would wake it for every call.
            torch.autograd.set_multithreading_enabled(self.mode == "threaded"),
            torch.set_grad_enabled(self.mode in BACKWARD),
        ):
            step()

    def check(self, peak: bool) -> None:
        if self.mode == "replay":
            self.forward = self.meter.replayed(self.forward)
        with self._same_dropout():
            if peak:
                results, self.outcome.peak_bytes = self.meter.peak(self._results)
            else:
                results = self._results()
        with self._same_dropout():
            require_right(results, lambda: self.entry.faults(self.do, **results))

    def time(self) -> None:
        call: Callable[[], Any] = self.forward
        if self.mode in BACKWARD:  # a new graph each round, since naive's can fill the GPU
            call = partial(torch.autograd.grad, call(), self.qkv, self.do, retain_graph=True)
        timer = Meter() if self.mode == "host" else self.meter
        self.outcome.times += timer.times(call, BUDGET_MS)

    def _results(self) -> dict[str, Tensor]:
        o = self.forward()
        if self.mode not in BACKWARD:
            return {"o": o}
        if self.do is None:
            generator = torch.Generator(o.device).manual_seed(1)
            self.do = torch.empty_like(o).normal_(generator=generator)
        dq, dk, dv = torch.autograd.grad(o, self.qkv, self.do)
        return {"o": o.detach(), "dq": dq, "dk": dk, "dv": dv}

    def _same_dropout(self) -> AbstractContextManager[Any]:
        """Put torch's generator back afterwards, so that the next block draws the same seeds."""
        device = self.meter.device
        return torch.random.fork_rng([device] if device.type == "cuda" else [])


def against(
    qkv: Tensors, part: Index, key_part: Index | None = None, slack: float = 1, **options: Any
) -> Faults:
    """What is wrong with this part of some results. With grouped heads, keys have their own."""

    def cut(name: str, x: Tensor) -> Tensor:
        return x[key_part if key_part and name in ("k", "v", "dk", "dv") else part]

    def faults(do: Tensor | None, **results: Tensor) -> list[str]:
        q, k, v = map(cut, "qkv", qkv)
        reference = Reference(q, k, v, None if do is None else do[part], **options).times(slack)
        return reference.faults(**{name: cut(name, x) for name, x in results.items()})

    return faults


def last_head(reference: Reference) -> Faults:
    """What is wrong with the last head of the last batch, where a wrong stride shows most."""
    return lambda do, **results: reference.faults(**{n: x[-1, -1] for n, x in results.items()})


def require_right(results: dict[str, Tensor], faults: Callable[[], list[str]]) -> None:
    """Raise `WrongResult` unless every result is finite, and then `faults` finds none."""
    found = [f"{name} is not finite" for name, x in results.items() if not x.isfinite().all()]
    if found := found or faults():
        raise WrongResult("; ".join(found))


def running_order(each: Sequence[T], turn: int) -> list[T]:
    """A GPU slows as it warms, so each round changes who goes first and who follows whom."""
    first = turn % len(each)
    order = [*each[first:], *each[:first]]
    return order if turn % 2 == 0 else [order[0], *order[:0:-1]]


def median(times: Sequence[float]) -> float:
    return float(f"{statistics.median(times):.5g}")


def out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)


def _status_and_note(error: Exception) -> tuple[Status, str]:
    if isinstance(error, Unsupported):
        return "unsupported", str(error)
    if isinstance(error, WrongResult):
        return "wrong", str(error)
    if out_of_memory(error):
        return "out of memory", ""
    first_line = f"{type(error).__name__}: {error}".splitlines()[0]
    return "failed", re.sub(r"\S*[/\\]\S+[/\\]\S*", "<path>", first_line)[:200]
