"""Launch a kernel on its tensors' GPU, in as little of the host's time as can be."""

import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from flashlab.kernels import replay, runtime

_compiled: dict[Hashable, Any] = {}
_readers: dict[Hashable, Callable[[Sequence[Any]], Hashable]] = {}
_this_thread = threading.local()


class Tiles(NamedTuple):
    block_q: int
    block_k: int
    num_warps: int
    num_stages: int


def launch(
    kernel: Any, programs: int, like: Tensor, tiles: Tiles, *args: Any, **options: Any
) -> None:
    """Run `kernel[(programs,)](*args, **options)` where `like` lives.

    Triton spells out the type of every argument of every launch to find the code that it compiled
    for them, which is a quarter of a small call's time. `cache_key` finds that code sooner.
    """
    device, key, compiled, stream = like.get_device(), None, None, None
    if device >= 0:
        current = torch.cuda.current_device()
        if device != current:
            with torch.cuda.device(device):
                return launch(kernel, programs, like, tiles, *args, **options)
        if not hasattr(_this_thread, "has_context"):
            # A new thread has no CUDA context until this call, and a descriptor needs one.
            torch.cuda.set_device(current)
            _this_thread.has_context = True
        key = device, cache_key(kernel, tiles, args, options)
        if (compiled := _compiled.get(key)) is not None and not _observed():
            stream = driver.active.get_current_stream(device)
            code = compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, stream, *code, None, None, None, *args)
    if stream is None:
        compiled = kernel[(programs,)](
            *args, num_warps=tiles.num_warps, num_stages=tiles.num_stages, **options
        )
        if key is not None:
            _compiled[key] = compiled  # None from the interpreter
    if (launches := replay.this_thread.launches) is not None:
        compiled = None if key is None or _observed() else compiled
        launches.append(replay.Launch(compiled, programs, args, partial(_stream, device)))
    return None


def _stream(device: int) -> int | None:
    """The current one, if compiled code can be run on it directly."""
    if device == torch.cuda.current_device() and hasattr(_this_thread, "has_context"):
        return None if _observed() else driver.active.get_current_stream(device)
    return None


def _observed() -> bool:
    """Whether a profiler or `flashlab.trace` is waiting for a launch to pass through Triton."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook)) or runtime.in_dry_run


def cache_key(kernel: Any, tiles: Tiles, args: Sequence[Any], options: dict[str, Any]) -> Hashable:
    """Different for any two launches that Triton would compile differently."""
    return tiles, _specialization(args, kernel), *options.items()


def _specialization(args: Sequence[Any], kernel: Any = None) -> Hashable:
    """Of a kernel's arguments, or of the items of one that is a tuple."""
    types = kernel and kernel.fn, type(args), *map(type, args)
    reader = _readers.get(types) or _readers.setdefault(types, _reader(args, kernel))
    return reader, reader(args)


def _reader(args: Sequence[Any], kernel: Any) -> Callable[[Sequence[Any]], Hashable]:
    """A function that takes, from arguments of these types, all that Triton specializes on.

    It is written out as one expression, as Triton's own is: a loop would take twice as long.
    """
    parameters = list(inspect.signature(kernel.fn).parameters.values()) if kernel else None
    unspecialized = getattr(kernel, "do_not_specialize", ())  # an interpreted kernel has none
    terms = ""
    for i, value in enumerate(args):
        x, parameter = f"args[{i}]", parameters[i] if parameters else None
        if parameter and "constexpr" in str(parameter.annotation):
            terms += f"{x}, "
        elif hasattr(value, "block_shape"):  # a descriptor
            terms += f"{x}.base.dtype, tuple({x}.block_shape), "
            terms += f"{x}.layout, " if hasattr(value, "layout") else ""  # Gluon's
        elif isinstance(value, Tensor):
            terms += f"{x}.dtype, {x}.data_ptr() % 16 == 0, "
        elif isinstance(value, tuple):
            terms += f"_specialization({x}), "
        elif type(value) is int:
            terms += f"{x} >> 31, "  # which settles its integer type
            if not (parameter and parameter.name in unspecialized):
                terms += f"{x} % 16 == 0, {x} == 1, "
        elif value is not None and type(value) is not float:  # of those, the type says it all
            terms += f"{x}, "
    return eval(f"lambda args: ({terms})", globals())
