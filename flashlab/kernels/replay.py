"""Repeat a pass's launches on new tensors, without working them out again.

Nearly all of a small call's time goes on choosing a backend and tiles and on describing tensors.
None of that depends on what the tensors hold, and each layer of a model asks for the same.
"""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flashlab.options import TENSORS, Options

KINDS, PLACES = 256, 16  # the most kinds of call that are kept, and sets of addresses for each
ALIGNMENT = 512  # bytes, as torch's allocator gives
_NO_TENSORS = (type(None),) * TENSORS

Results = TypeVar("Results")


class Launch(NamedTuple):
    compiled: Any  # None if the kernel was not simply run on a GPU
    programs: int
    args: Sequence[Any]
    stream: Callable[[], int | None]  # None where a launch cannot skip Triton just now


class _Thread(threading.local):
    tensors: list[Tensor] | None = None  # those given and those that are `fresh`, while recording
    launches: list[Launch] | None = None
    last_call: Callable[[], None]


this_thread = _Thread()
_recordings: dict[Hashable, "_Recording | None"] = {}  # None for a kind that does more than launch


def fresh(x: Tensor) -> Tensor:
    """Say that `x` is newly allocated, and that only `launch` will write it.

    A pass that launches or returns any tensor but these and those given is not replayed.
    """
    if this_thread.tensors is not None:
        this_thread.tensors.append(x)
    return x


def run(work: Callable[..., Results], options: Options, *given: Tensor) -> Results:
    """`work(*given, options)`, by `repeat` unless an option is a tensor that acts on scores."""
    starts_q, starts_k = options.starts_q, options.starts_k
    rest, starts = options, []
    if starts_q is not None and starts_k is not None:  # only kernels read what these hold
        rest = options._replace(starts_q=None, starts_k=None)
        starts = [starts_q] if starts_q is starts_k else [starts_q, starts_k]
    if tuple(map(type, rest[:TENSORS])) != _NO_TENSORS:
        return work(*given, options)
    return repeat((work, rest), (*given, *starts), lambda: work(*given, options))


def repeat(asked: Hashable, given: Sequence[Tensor], work: Callable[[], Results]) -> Results:
    """`work()`, which returns a tensor or a named tuple of them.

    What it does must depend only on `asked`, and on how the `given` tensors are laid out.
    """
    if this_thread.tensors is not None:  # it is part of a longer recording
        return work()
    try:
        kind = (
            asked, torch.are_deterministic_algorithms_enabled(),
            given[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision,
            *[(x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16, x.is_neg())
              for x in given],
        )  # fmt: skip
    except RuntimeError:  # a sparse or nested tensor, which `work` will refuse by name
        kind = None
    if (recording := _recordings.get(kind)) is not None:
        if (results := recording.play(given)) is not None:
            return results
    elif kind is not None and kind not in _recordings:
        return _record(kind, given, work)
    return work()


def _record(kind: Hashable, given: Sequence[Tensor], work: Callable[[], Results]) -> Results:
    tensors, launches = this_thread.tensors, this_thread.launches = [*given], list[Launch]()
    try:
        results = work()
    finally:
        this_thread.tensors = this_thread.launches = None
    known = set(map(id, tensors))
    if len(known) == len(tensors) and all(each.compiled for each in launches):
        used = [x for each in launches for x in _tensors(each.args)]
        used += [x for x in _listed(results) if x is not None]
        whole = launches and known.issuperset(map(id, used))
        recording = _Recording(given, tensors[len(given) :], launches, results) if whole else None
        _keep(_recordings, kind, recording, KINDS)
    return results


def _listed(results: Any) -> Sequence[Tensor | None]:
    return (results,) if isinstance(results, Tensor) else results


def forget() -> None:
    """Drop every recording, and the one that this thread is making."""
    _recordings.clear()
    if this_thread.launches:
        this_thread.launches[0] = this_thread.launches[0]._replace(compiled=None)


def _tensors(args: Sequence[Any]) -> Iterator[Tensor | None]:
    """Those among a launch's arguments, with None for one inside a tuple."""
    for x in args:
        if isinstance(x, tuple):
            yield from (None for _ in _tensors(x))
        elif (tensor := _tensor_in(x)) is not None:
            yield tensor


def _tensor_in(argument: Any) -> Tensor | None:
    """The argument itself, or a descriptor's base."""
    if isinstance(argument, Tensor):
        return argument
    return argument.base if hasattr(argument, "block_shape") else None


def _keep(cache: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    if len(cache) >= most:
        cache.clear()
    cache[key] = value


class _Recording:
    """It holds no tensor. A slot is a place among the given tensors, then the results, and last one
    allocation, which all that the kernels only hand to each other shares."""

    def __init__(
        self, given: Sequence[Tensor], made: list[Tensor], launches: list[Launch], results: Any
    ) -> None:
        returned = set(map(id, _listed(results)))
        kept = [x for x in made if id(x) in returned]
        self.fresh = [_allocator(tuple(x.shape), x.stride(), x.dtype, x.device) for x in kept]
        places = {id(x): (slot, 0) for slot, x in enumerate([*given, *kept])}
        scratch, size = len(places), 0
        for x in made:
            if id(x) not in returned:
                places[id(x)] = scratch, size
                size += -(-x.untyped_storage().nbytes() // ALIGNMENT) * ALIGNMENT
        if len(kept) < len(made):
            self.fresh.append(_allocator((size,), (1,), torch.uint8, given[0].device))
        self.results = [None if x is None else places[id(x)][0] for x in _listed(results)]
        self.make = getattr(type(results), "_make", itemgetter(0))
        self.kernels = [_Kernel(each, places) for each in launches]
        self.stream = launches[0].stream
        self.calls: dict[Hashable, list[Callable[[], None]]] = {}

    def play(self, given: Sequence[Tensor]) -> Any:
        if (stream := self.stream()) is None:
            return None
        tensors = [*given, *[allocate() for allocate in self.fresh]]
        where = *map(Tensor.data_ptr, tensors), stream
        # torch's allocator hands out the same addresses again and again.
        if (calls := self.calls.get(where)) is None:
            calls = [kernel.bound(where, stream) for kernel in self.kernels]
            _keep(self.calls, where, calls, PLACES)
        for call in calls:
            call()
        return self.make([None if at is None else tensors[at] for at in self.results])


def _allocator(shape: Any, strides: Any, dtype: Any, device: Any) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class _Address(int):
    """Stands for a descriptor's tensor."""

    data_ptr = int.__int__


class _Kernel:
    """One launch, with gaps where its tensors go."""

    def __init__(self, launch: Launch, places: dict[int, tuple[int, int]]) -> None:
        self.compiled, self.programs, self.args = launch.compiled, launch.programs, [*launch.args]
        self.gaps = []
        for i, x in enumerate(launch.args):
            if (tensor := _tensor_in(x)) is not None:
                self.gaps.append((i, *places[id(tensor)]))
                self.args[i] = None if x is tensor else _moved(x, 0)
        self.encode = copy.copy(self.compiled.run)
        self.encode.launch = held_back(self.encode.launch)

    def bound(self, where: Sequence[int], stream: int) -> Callable[[], None]:
        """The call into Triton's C that makes this launch, with its descriptors encoded."""
        args, code = self.args.copy(), (self.compiled.function, self.compiled.packed_metadata)
        for i, slot, offset in self.gaps:
            address = where[slot] + offset
            args[i] = address if args[i] is None else _moved(args[i], address)
        self.encode(self.programs, 1, 1, stream, *code, None, None, None, *args)
        return this_thread.last_call


def _moved(descriptor: Any, address: int) -> Any:
    moved = object.__new__(type(descriptor))
    moved.__dict__ = vars(descriptor) | {"base": _Address(address)}
    return moved


def held_back(launch: Any) -> Callable[..., None]:
    """Triton's `launch`, except that its innermost call is left in `last_call` and not made.

    With descriptors, it is a Python function that encodes them and then calls `launcher`.
    """
    if isinstance(launch, FunctionType) and "launcher" in (names := launch.__code__.co_freevars):
        cells = dict(zip(names, launch.__closure__ or (), strict=True))
        cells["launcher"] = CellType(held_back(cells["launcher"].cell_contents))
        return FunctionType(launch.__code__, launch.__globals__, closure=tuple(cells.values()))
    return lambda *args: setattr(this_thread, "last_call", partial(launch, *args))
