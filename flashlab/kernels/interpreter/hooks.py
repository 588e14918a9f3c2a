"""Watch the interpreter at work. What crosses this boundary is numpy's or torch's, not Triton's."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Literal, Protocol
from unittest import mock

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import Autotuner, JITFunction, interpreter
from triton.runtime.interpreter import InterpreterBuilder
from triton.tools.tensor_descriptor import TensorDescriptor

from flashlab.kernels.interpreter import frontend, launch, rewriting
from flashlab.kernels.interpreter.patching import around

Kind = Literal["load", "store", "atomic"]
Shape = tuple[int, ...]
Block = tuple[np.ndarray, str]  # its data, and Triton's name for its dtype


class Observer(Protocol):
    """Is told what one launch does."""

    def argument(self, name: str, x: Tensor) -> None:
        """A tensor that the kernel is given, be it inside a tuple or a descriptor."""

    def tag(self, x: Tensor) -> np.uint64:
        """What to add to the pointer that this argument becomes."""

    def access(self, kind: Kind, pointers: np.ndarray, mask: Any, size: int, stored: Any) -> Any:
        """The real addresses for an access of `size` bytes a lane, which is about to be made.

        `stored` holds the values that take the place of what was there, if any do.
        """

    def atomic_result(self, addresses: np.ndarray, found: np.ndarray) -> np.ndarray:
        """What to hand the kernel for what an atomic found."""

    def dot(self, a: Shape, b: Shape, tf32: bool) -> None: ...

    def reduction(self) -> None: ...

    def barrier(self) -> None: ...


_observer: Observer | None = None


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    global _observer
    _install()
    _observer = observer
    try:
        yield
    finally:
        _observer = None


def program_id() -> Shape:
    """Of the program that is running, on all three axes."""
    return tuple(interpreter.interpreter_builder.grid_idx)


def running_program() -> Shape | None:
    """As `program_id`, with as many axes as the grid was given. None outside a launch."""
    return program_id()[: len(launch.grids[-1])] if launch.grids else None


def launch_options() -> dict[str, Any]:
    """The running launch's `num_warps`, `num_stages` and `maxnreg`."""
    return dict(launch.options)


def numbers(x: Any) -> np.ndarray | None:
    """What `x` holds, if it is a block or a constant of a kernel's. Do not write to it."""
    if isinstance(x, tl.tensor):
        return getattr(x.handle, "data", None)
    return (
        np.asarray(x.value)
        if isinstance(x, tl.constexpr) and isinstance(x.value, int | float)
        else None
    )


def rewrite_like(code: CodeType, definition: ast.FunctionDef) -> None:
    """Give a definition the compiler's meaning, if the code that it is to replace is a kernel's."""
    if rewriting.is_rewritten(code):
        rewriting.rewrite(definition)


def around_launches(wrapper: Callable[[Callable[[], None], Any, Shape], None]) -> None:
    """From now on, a launch calls `wrapper(run, the kernel's Python function, grid)`."""

    @around(launch, "execute")
    def _(original: Any, kernel: Any, grid: Shape, bound: Any) -> None:
        wrapper(functools.partial(original, kernel, grid, bound), kernel.fn, grid)


@contextmanager
def instead_of_launching(run: Callable[..., Any]) -> Iterator[None]:
    """Call `run` in place of every launch inside, compiled, interpreted or autotuned."""
    _set_aside.append(dict.fromkeys((JITFunction, interpreter.InterpretedFunction, Autotuner), run))
    _exchange(_set_aside[-1])
    try:
        yield
    finally:
        _exchange(_set_aside.pop())


@contextmanager
def launching_as_usual() -> Iterator[None]:
    """Lift `instead_of_launching` for a while, to change what it will put back."""
    for runs in reversed(_set_aside):
        _exchange(runs)
    try:
        yield
    finally:
        for runs in _set_aside:
            _exchange(runs)


_set_aside: list[dict[Any, Any]] = []


def _exchange(runs: dict[Any, Any]) -> None:
    for kind, run in runs.items():
        runs[kind], kind.run = vars(kind)["run"], run


# These make a view, or hand their work on to `create_masked_load` and its like.
_NO_WORK = "expand_dims", "broadcast", "trans", "load", "tensor_pointer_load"


@contextmanager
def on_operations(tell: Callable[[str, list[Block], Block], None]) -> Iterator[None]:
    """Call `tell(name, operands, result)` after each operation inside that makes a block.

    The names are Triton's, such as "fmul". A product's has its precision after a space, and a
    reduction is "sum" or "reduce". Nothing stays in place afterwards, to slow other launches.
    """
    builder, busy = interpreter.interpreter_builder, False

    def told(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal busy
        if busy:  # one operation that the interpreter builds from others
            return original(*args, **kwargs)
        busy = name != "descriptor_load"  # whose mask is known only further in
        try:
            result = original(*args, **kwargs)
        finally:
            busy = False
        if name == "dot":
            name = f"dot {args[3].name.lower()}"
        elif name == "extern_elementwise":
            name = args[2].removeprefix("__nv_")
        elif name == "reduce" and args[0].combine_fn is tl.standard._sum_combine:
            name = "sum"
        for block in _blocks([result])[:1]:
            tell(name, _blocks(args), block)
        return result

    names = {x.removeprefix("create_") for x in dir(builder) if x.startswith("create_")}
    watched = {
        f"create_{name}": functools.partial(told, name, getattr(builder, f"create_{name}"))
        for name in names.difference(_NO_WORK)
    }
    reductions = interpreter.ReduceScanOpInterface
    reduce = functools.partial(told, "reduce", reductions.apply)
    with (
        mock.patch.dict(vars(builder), watched),
        mock.patch.object(reductions, "apply", lambda *args: reduce(*args)),
    ):
        yield


def _blocks(things: Iterable[Any]) -> list[Block]:
    found = []
    for x in things:
        x = x.handle if isinstance(x, tl.tensor) else x
        if isinstance(x, interpreter.TensorHandle):
            found.append((np.asarray(x.data), x.dtype.scalar.name))
        elif isinstance(x, list | tuple):
            found += _blocks(x)
    return found


@contextmanager
def only_programs(programs: Iterable[Shape]) -> Iterator[None]:
    """The launch inside runs these programs and no others. Each is asked for as the last ends."""
    builder, launch_all = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def launch_some(executor: Any, /, *args: Any, **kwargs: Any) -> None:
        kernel, waiting = executor.fn, iter(programs)

        def run_them(**arguments: Any) -> None:  # all in the first program's turn
            for program in waiting:
                builder.set_grid_idx(*(*program, 0, 0)[:3])
                kernel(**arguments)

        def begin(*sizes: int) -> None:  # by now the arguments are bound to the real signature
            builder.grid_dim, executor.fn = sizes, run_them

        with mock.patch.dict(vars(builder), set_grid_dim=begin):
            launch_all(executor, *args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", launch_some):
        yield


def around_loops(wrapper: Callable[[Iterator[Any], int, int], Iterator[Any]]) -> Any:
    """Inside, a `for` that is not unrolled goes through `wrapper(indices, steps, num_stages)`."""
    indices = frontend._Loop.__iter__

    def wrapped(loop: Any) -> Iterator[Any]:
        stages = launch.options["num_stages"] if loop.num_stages is None else loop.num_stages
        return wrapper(indices(loop), len(loop.values), stages)

    return mock.patch.object(frontend._Loop, "__iter__", wrapped)


def on_unset_lanes(spoil: Callable[[], bool]) -> None:
    """Ask `spoil` at each load that masks lanes and has no `other`: True puts rubbish in them."""

    @around(InterpreterBuilder, "create_masked_load")
    def _(
        original: Any, builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **more: Any
    ) -> Any:
        if other is None and not mask.data.all() and spoil():
            other = _rubbish(pointers)
        return original(builder, pointers, mask, other, *rest, **more)


def _rubbish(pointers: Any) -> Any:
    kind = pointers.get_element_ty()
    data = np.empty(pointers.data.shape, interpreter._get_np_dtype(kind))
    if kind.is_floating():
        data.view(np.uint8).fill(0xFF)  # NaN in every format, those that numpy lacks too
    else:
        data.fill(min(2**20, np.iinfo(data.dtype).max))
    return interpreter.TensorHandle(data, kind)


def on_chained_comparison(note: Callable[[], None]) -> None:
    """Call `note` at each comparison such as `a < b & c < d`."""

    @around(frontend, "unbracketed")
    def _(original: Any, chain: Any) -> Any:
        note()
        return original(chain)


def _tensors(name: str, x: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(x, TensorDescriptor):
        yield from _tensors(name, x.base)
    elif isinstance(x, tuple):
        for key, item in zip(getattr(x, "_fields", range(len(x))), x, strict=True):
            yield from _tensors(f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", item)
    elif hasattr(x, "data_ptr"):
        yield name, interpreter._unwrap_tensor(x)


def _real(kind: Kind, pointers: Any, mask: Any, dtype: np.dtype, stored: Any = None) -> Any:
    if not _observer:
        return pointers
    return _observer.access(kind, np.asarray(pointers), mask, dtype.itemsize, stored)


@functools.cache
def _install() -> None:
    @around(interpreter.GridExecutor, "_init_args_hst")
    def _(original: Any, executor: Any, *rest: Any) -> Any:
        args, kwargs = original(executor, *rest)  # a new tensor object for each argument
        if _observer:
            given = inspect.getcallargs(executor.fn, *args, **kwargs)
            for parameter in executor.arg_names:
                for name, x in _tensors(parameter, given[parameter]):
                    _observer.argument(name, x)
        return args, kwargs

    @around(interpreter, "_implicit_cvt")
    def _(original: Any, x: Any) -> Any:
        converted = original(x)
        if _observer and hasattr(x, "data_ptr"):
            converted.handle.data += _observer.tag(interpreter._unwrap_tensor(x))
        return converted

    @around(InterpreterBuilder, "create_dot")
    def _(original: Any, builder: Any, a: Any, b: Any, acc: Any, precision: Any, *rest: Any) -> Any:
        if _observer:
            tf32 = a.data.dtype == np.float32 and precision.name == "TF32"
            _observer.dot(a.data.shape, b.data.shape, tf32)
        return original(builder, a, b, acc, precision, *rest)

    @around(interpreter.ReduceScanOpInterface, "apply")
    def _(original: Any, *args: Any) -> Any:
        if _observer:
            _observer.reduction()
        return original(*args)

    @around(InterpreterBuilder, "create_barrier")
    def _(original: Any, builder: Any) -> None:
        if _observer:
            _observer.barrier()

    memory = interpreter._interpreter  # every access ends in one of these four C functions

    @around(memory, "load")
    def _(original: Any, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        return original(_real("load", pointers, mask, dtype), mask, other, dtype)

    @around(memory, "store")
    def _(original: Any, pointers: Any, values: Any, mask: Any) -> Any:
        return original(_real("store", pointers, mask, values.dtype, values), values, mask)

    @around(memory, "atomic_rmw")
    def _(original: Any, op: Any, pointers: Any, values: Any, mask: Any, order: Any) -> Any:
        stored = values if op == memory.RMW_OP.XCHG else None
        addresses = _real("atomic", pointers, mask, values.dtype, stored)
        found = original(op, addresses, values, mask, order)
        return _observer.atomic_result(addresses, found) if _observer else found

    @around(memory, "atomic_cas")
    def _(original: Any, pointers: Any, expected: Any, *rest: Any) -> Any:
        addresses = _real("atomic", pointers, True, expected.dtype)
        found = original(addresses, expected, *rest)
        return _observer.atomic_result(addresses, found) if _observer else found
