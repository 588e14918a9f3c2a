"""Run the user's code a statement at a time, and keep each value with what it was made from.

PyTorch and interpreted Triton are both Python, so one trace function serves for the two.
"""

import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from flashlab import torch_private
from flashlab.kernels import blame
from flashlab.tracing.statements import RESULT, Statement, statements

LOAD = "tl.load"  # the name of what a kernel loaded
MOST_STEPS = 4_000
MOST_NUMBERS = 100_000  # in a tensor that is kept
_MOST_ITEMS = 32  # of one list or tuple


@dataclass(eq=False)
class Step:
    """One run of a statement."""

    statement: Statement
    call: int  # the same for the steps of one call of one function
    turn: int  # how many times the statement has run in that call, this one included
    program: tuple[int, ...] | None  # inside a kernel
    sources: list["Value"]
    number: int = 0  # its place in the order in which steps end
    stores: bool = False  # it sets a part of a tensor, even if only to what that held

    def item(self, name: str) -> "Step":
        """As it bears on one of the names that it binds, or one of the items that it returns."""
        if name not in self.statement.items:
            return self
        names = self.statement.items[name] | {RESULT, LOAD}
        return replace(self, sources=[x for x in self.sources if x.variable in names])


@dataclass(eq=False)
class Value:
    """What a step left in a variable. Only floating-point tensors have `numbers`."""

    name: str  # such as `parts[2]`, for an item of a list
    step: Step
    numbers: np.ndarray | None = None  # in float64
    changed: np.ndarray | None = None  # which of them, if it was changed in place
    earlier: "Value | None" = None  # and what it was before
    kind: str = "float"  # or "int" or "bool"; empty if it is none of those
    sizes: tuple[int, ...] = ()  # its shape, if it has no `numbers`
    is_negative: bool = False  # it is a kernel's index, and some lane of it is below 0
    is_narrow: bool = False  # its dtype has fewer than 32 bits

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.numbers is None else self.numbers.shape

    @property
    def variable(self) -> str:
        return self.name.partition("[")[0]

    @property
    def is_worked_out(self) -> bool:
        """Whether its line does more than hand it on. In a kernel, even to copy an index does."""
        statement = self.step.statement
        is_index = bool(self.step.program) and self.kind == "int" and self.name in statement.binds
        return statement.computes or is_index


@dataclass
class Recording:
    result: Any = None
    steps: list[Step] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # those with numbers
    returned: list[Value] = field(default_factory=list)  # by the user's outermost functions
    sources: dict[CodeType, str] = field(default_factory=dict)  # the file of each function that ran


class TooLong(BaseException):
    """More than `MOST_STEPS`. It is no `Exception`, so that the code being run cannot catch it."""


def record(run: Callable[[], Any]) -> Recording:
    recorder, before = _Recorder(), sys.gettrace()
    sys.settrace(recorder.enter)
    try:
        recorder.recording.result = run()
    finally:
        sys.settrace(before)
    return recorder.recording


@dataclass
class _Call:
    frame: FrameType
    statements: dict[int, Statement]
    number: int
    step: Step | None = None  # the one that is running
    turns: Counter[Statement] = field(default_factory=Counter)
    made_by: dict[str, list[Value]] = field(default_factory=dict)  # for each variable
    stamps: dict[str, tuple[Any, object]] = field(default_factory=dict)  # to tell what is unchanged
    # For each tensor in a variable: the object, its numbers when last seen, and their `Value`.
    seen: dict[str, tuple[Any, np.ndarray, Value | None]] = field(default_factory=dict)

    def sources(self, names: Iterable[str]) -> list[Value]:
        return [value for name in dict.fromkeys(names) for value in self.made_by.get(name, ())]

    def going_in(self, names: Collection[str]) -> list[Value]:
        """As the running statement found them: a program owes nothing to the one before it."""
        assert self.step
        return [value for value in self.step.sources if value.variable in names]

    def calling(self, number: int) -> tuple[Step, list[str]]:
        """The call that the running statement is making, as a step, and the variables in it."""
        assert self.step
        positions = self.frame.f_code.co_positions()
        first, last, start, end = next(itertools.islice(positions, self.frame.f_lasti // 2, None))
        begins, ends = (first or 0, start or 0), (last or 0, end or 0)
        reads = self.step.statement.reads
        names = [x.id for x in reads if begins <= (x.lineno, x.col_offset) < ends]
        helper = [x for x in self.step.sources if x.name == RESULT][-1:]  # as in `load(at(i))`
        return replace(self.step, sources=self.going_in(names) + helper, number=number), names


class _Recorder:
    def __init__(self) -> None:
        self.recording = Recording()
        self._stack: list[_Call] = []
        self._calls: dict[FrameType, _Call] = {}  # a generator's is entered many times
        self._loading = False
        self._stores = 0

    def enter(self, frame: FrameType, event: str, arg: Any) -> Any:
        name = frame.f_code.co_name
        if not blame.is_own(frame):
            if name.startswith(("store", "atomic_", "scatter")):
                self._stores += 1
                if self._stack and (step := self._stack[-1].step) and step.program:
                    step.stores = True
            if name != "load" or self._loading or not (self._stack and _program()):
                return None
            self._loading, frame.f_trace_lines = True, False
            return self._in_a_load
        if name.startswith("<"):  # a comprehension or a lambda is a part of what runs it
            return None
        if frame not in self._calls:
            self._calls[frame] = self._new_call(frame)
        self._stack.append(self._calls[frame])
        return self._in_own_code

    def _new_call(self, frame: FrameType) -> _Call:
        sources, code = self.recording.sources, frame.f_code
        if code not in sources:
            sources[code] = "".join(linecache.getlines(code.co_filename, frame.f_globals))
        call = _Call(frame, statements(sources[code]), len(self._calls))
        call.seen = {name: (x, now, None) for name, x, now in _tensors(frame.f_locals)}
        if self._stack and self._stack[-1].step:
            call.made_by = _passed(self._stack[-1], frame.f_locals, len(self.recording.steps))
        for name in frame.f_code.co_freevars:
            outer = [x for x in self._calls.values() if name in x.frame.f_code.co_cellvars]
            call.made_by[name] = outer[-1].made_by.get(name, []) if outer else []
        return call

    def _in_a_load(self, frame: FrameType, event: str, arg: Any) -> Any:
        """A load is a step of its own, since many kernels use one without giving it a name."""
        call = self._stack[-1]
        if event == "return":
            self._loading = False
            for *_, now in _tensors({LOAD: arg}):
                if call.step:
                    value = Value(LOAD, call.calling(len(self.recording.steps))[0], now)
                    call.step.sources.append(value)
                    self.recording.values.append(value)
        return self._in_a_load

    def _in_own_code(self, frame: FrameType, event: str, arg: Any) -> Any:
        call = self._stack[-1]
        statement = call.statements.get(frame.f_lineno)
        if event == "line" and statement and not (call.step and call.step.statement is statement):
            self._finish(call)
            call.turns[statement] += 1
            sources = call.sources(name.id for name in statement.reads)
            call.step = Step(statement, call.number, call.turns[statement], _program(), sources)
            call.step.stores = statement.stores
        elif event == "return":
            step = self._finish(call)
            self._stack.pop()
            if step and arg is not None:
                self._return(step, arg)
        return self._in_own_code

    def _return(self, step: Step, result: Any) -> None:
        values = [Value(RESULT, step.item(n), now) for n, _, now in _tensors({RESULT: result})]
        self.recording.values += values
        caller = self._stack[-1].step if self._stack else None
        (caller.sources if caller else self.recording.returned).extend(
            values or [_without_numbers(RESULT, step, result)]
        )

    def _finish(self, call: _Call) -> Step | None:
        step, call.step = call.step, None
        if step is None:
            return None
        step.number = len(self.recording.steps)
        self.recording.steps.append(step)
        if step.number > MOST_STEPS:
            raise TooLong
        bound = step.statement.binds
        call.made_by |= {name: [] for name in bound}
        for each in self._stack:  # a kernel's store changes a tensor of its launcher's
            self._note_changes(each, step, bound if each is call else frozenset())
        for name in bound:
            if not call.made_by[name]:
                x = call.frame.f_locals.get(name)
                call.made_by[name] = [_without_numbers(name, step.item(name), x)]
        return step

    def _note_changes(self, call: _Call, step: Step, bound: frozenset[str]) -> None:
        for name, x in _leaves(call.frame.f_locals):
            (last, stamp), new = call.stamps.get(name, (None, None)), self._stamp(x)
            if last is x and stamp == new and name.partition("[")[0] not in bound:
                continue
            call.stamps[name] = x, new
            if (now := _numbers(x)) is None:
                continue
            old, before, earlier = call.seen.get(name, (None, now, None))
            value = Value(name, step, now, is_narrow=_is_narrow(x))
            if value.variable in bound:
                value.step = step.item(value.variable)
            if old is x and before.shape == now.shape:
                value.changed = (now != before) & ~(np.isnan(now) & np.isnan(before))
                value.earlier = earlier
                if not value.changed.any() and value.variable not in bound:
                    continue
            call.seen[name] = x, now, value
            others = [each for each in call.made_by.get(value.variable, ()) if each.name != name]
            call.made_by[value.variable] = [*others, value]
            self.recording.values.append(value)

    def _stamp(self, x: Any) -> object:
        """It stays the same for as long as `x` cannot have been changed in place."""
        if not isinstance(x, Tensor):
            return None
        return object() if x.is_inference() else (torch_private.version(x), self._stores)


def _passed(caller: _Call, parameters: Mapping[str, Any], number: int) -> dict[str, list[Value]]:
    """What each parameter was made from: the caller's variables that hold it, or else the call."""
    variables, (call, names) = caller.frame.f_locals, caller.calling(number)
    given = {
        name: [_identity(each) for each in (x, *(x if isinstance(x, tuple | list) else ()))]
        for name in names
        if (x := variables.get(name)) is not None
    }
    handing_on = replace(call.statement, computes=False)
    made_by = {}
    for parameter, x in parameters.items():
        identity = _identity(x)
        same = caller.going_in([name for name, held in given.items() if identity in held])
        step = replace(call, statement=handing_on, sources=same) if same else call
        made_by[parameter] = [replace(_without_numbers(parameter, step, x), numbers=_numbers(x))]
    return made_by


def _identity(x: Any) -> Any:
    """The same for an argument and for what a kernel gets in its place: a pointer, or a number."""
    if isinstance(x, Tensor):
        return x.data_ptr()
    block = _block(x)
    if block is not None and block.size == 1:
        return block.item()
    return x if isinstance(x, int | float) else id(x)


def _without_numbers(name: str, step: Step, x: Any) -> Value:
    block = x if isinstance(x, Tensor) else _block(x)
    dtype = type(x).__name__ if block is None else str(block.dtype)
    kind = next((each for each in ("float", "int", "bool") if each in dtype), "")
    sizes = () if block is None else tuple(block.shape)
    is_negative = kind == "int" and isinstance(block, np.ndarray) and bool((block < 0).any())
    return Value(name, step, kind=kind, sizes=sizes, is_negative=is_negative)


def _is_narrow(x: Any) -> bool:
    block = x if isinstance(x, Tensor) else _block(x)
    return block is not None and block.dtype.itemsize < 4


def _numbers(x: Any) -> np.ndarray | None:
    """A copy of those of a floating-point tensor. A kernel's scalar, like its scale, has none."""
    if isinstance(x, Tensor):
        if not (x.is_floating_point() and x.is_cpu and x.numel() <= MOST_NUMBERS):
            return None
        with torch_private.unseen_by_dispatch_modes():
            return np.array(x.detach().double().numpy(force=True), ndmin=1)
    block = _block(x)
    is_tile = block is not None and block.dtype.kind == "f" and block.size > 1
    return np.array(block, np.float64) if is_tile else None


def _leaves(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """With the items of a list or a tuple in its place."""
    for name, x in list(variables.items()):
        if isinstance(x, list | tuple):
            yield from _leaves({f"{name}[{i}]": item for i, item in enumerate(x[:_MOST_ITEMS])})
        elif type(x) not in (int, float, bool) and not name.startswith("__"):  # the interpreter's
            yield name, x


def _tensors(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each one's name, itself and its numbers."""
    return ((name, x, now) for name, x in _leaves(variables) if (now := _numbers(x)) is not None)


def kernel_hooks() -> Any:
    """Not imported here, since that would load Triton. It is there if a kernel is interpreted."""
    return sys.modules.get("flashlab.kernels.interpreter.hooks")


def _block(x: Any) -> np.ndarray | None:
    return hooks.numbers(x) if (hooks := kernel_hooks()) else None


def _program() -> tuple[int, ...] | None:
    return hooks.running_program() if (hooks := kernel_hooks()) else None
