"""`triton.language` while a kernel runs: the same functions, under whatever name it has them."""

import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice as portable_libdevice
from triton.language.extra.cuda import libdevice
from triton.runtime import JITFunction, interpreter

from flashlab.errors import KernelFault, StaticAssertFailed
from flashlab.kernels.interpreter import hints
from flashlab.kernels.interpreter.patching import plain, shape_of, tensor

_semantic = interpreter.interpreter_semantic
_patch_language = interpreter._patch_lang
_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"

_running = False


class BlockAsTruth(KernelFault):
    """A kernel branched on a whole block."""


def install() -> None:
    # The interpreter would patch the language again at each call of a helper, and never undo it.
    interpreter._patch_lang = lambda fn: interpreter._LangPatchScope()
    interpreter.ReduceOps.generic_reduce = _reduce_in_halves
    # An aggregate keeps only those methods that `tl.core` takes for @triton.jit functions.
    tl.core.JITCallable = tl.core.JITCallable | interpreter.InterpretedFunction
    interpreter.InterpretedFunction.__get__ = _as_a_method


def _as_a_method(fn: Any, owner: Any, kind: Any = None) -> Any:
    """A @triton.jit function of an aggregate is given its instance."""
    return types.MethodType(fn, owner) if isinstance(owner, tl.core.base_value) else fn


@contextmanager
def interpreted() -> Iterator[None]:
    """Inside, the language computes values. Outside, it is as Triton made it, and so pickles."""
    global _running
    scope, before, _running = interpreter._LangPatchScope(), _running, True
    try:
        for owner, name, _, new in _changes():
            scope.set_attr(owner, name, new)
        yield
    finally:
        _running = before
        scope.restore()


def resolved(fn: Any) -> Any:
    """What to call in place of a function, which may have been named before the kernel ran."""
    if not _running:
        return fn
    if isinstance(fn, JITFunction):  # from before the interpreter was turned on
        return _as_interpreted(fn.fn)
    if not isinstance(fn, types.FunctionType):
        return fn
    if fn.__module__ == portable_libdevice.__name__:  # only names, which a backend fills in
        fn = getattr(libdevice, fn.__name__)
    if not tl.core.is_builtin(fn):
        return fn
    if fn in _replacements():
        return _replacements()[fn]
    return fn if fn is tl.target_info.current_target else functools.partial(fn, _semantic=_semantic)


@functools.cache
def _as_interpreted(fn: Any) -> Any:
    return interpreter.InterpretedFunction(fn)


@functools.cache
def _replacements() -> dict[Any, Any]:
    return {old: new for _, _, old, new in _changes() if isinstance(old, types.FunctionType)}


@functools.cache
def _changes() -> list[tuple[Any, str, Any, Any]]:
    """Each attribute that differs while a kernel runs: its owner, its name, and both values."""
    scope = _patch_language(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    ours = {
        "reduce": _reduce,
        "associative_scan": _scan,
        "map_elementwise": _map_elementwise,
        "static_assert": _static_assert,
        **{
            name: getattr(hints, name)
            for name in ("assume", "multiple_of", "max_contiguous", "max_constancy")
        },
    }
    for name, fn in ours.items():
        for owner in tl, tl.core, tl.tensor:
            if hasattr(owner, name):
                scope.set_attr(owner, name, fn)
    scope.set_attr(tl.tensor, "__index__", _index)
    for name in *_OPERATORS, *_COMPARISONS:
        function = getattr(operator, f"__{name}__")
        scope.set_attr(tl.constexpr, f"__{name}__", _on_constants(function))
        if name in _OPERATORS:
            scope.set_attr(tl.constexpr, f"__r{name}__", _on_constants(function, reflected=True))
    # `frontend` tells these two apart, and the interpreter would make them one function.
    places = dict.fromkeys(
        (owner, name) for owner, name, _ in scope._changes if name not in ("range", "static_range")
    )
    new = [getattr(*place) for place in places]
    scope.restore()
    return [(*at, getattr(*at, None), x) for at, x in zip(places, new, strict=True)]


def _on_constants(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, tl.tensor):  # whose own method gives a tensor, and no constant
            return NotImplemented
        operands = self.value, tl.core._unwrap_if_constexpr(other)
        return tl.constexpr(function(*operands[:: -1 if reflected else 1]))

    return method


def _index(x: Any) -> int:
    if x.dtype.is_floating():  # math.exp would be given it rounded to an int
        raise TypeError("a kernel's float cannot be used as a Python number")
    return int(x.handle.data.item())


def _static_assert(cond: Any, msg: Any = "") -> None:
    if not cond:
        raise StaticAssertFailed(f"A tl.static_assert is false. {plain(msg)}".strip())


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    operands, axis = _along(input, axis)
    return interpreter.ReduceOps(axis, _combiner(combine_fn), bool(keep_dims)).apply(operands)


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    operands, axis = _along(input, axis)
    fn = _combiner(combine_fn)
    if fn not in (tl.standard._sum_combine, tl.standard._prod_combine):
        fn = types.SimpleNamespace(fn=fn)  # the interpreter calls `.fn`, which is not rewritten
    return interpreter.ScanOps(axis, fn, bool(reverse)).apply(operands)


def _combiner(fn: Any) -> Any:
    return resolved(plain(fn))


def _along(operands: Any, axis: Any) -> tuple[Any, int | None]:
    several = isinstance(operands, tuple | list | tl.tuple)
    first, axis = operands[0] if several else operands, plain(axis)
    if isinstance(axis, int) and axis < 0 and isinstance(first, tl.tensor):
        axis = tl.core._wrap_axis(axis, len(first.shape))
    return tuple(operands) if several else operands, axis


def _reduce_in_halves(op: Any, operands: Sequence[Any]) -> list[Any]:
    """A GPU combines in a tree, and not from left to right as the interpreter would."""
    shape, dtypes = shape_of(operands[0]), [x.dtype for x in operands]
    axes = range(len(shape)) if op.axis is None else [int(op.axis)]
    data = [x.handle.data for x in operands]
    for axis in axes:
        while data[0].shape[axis] > 1:
            halves = [np.split(x, 2, axis)[side] for side in (0, 1) for x in data]
            blocks = [
                tensor(x, dtype, x.shape) for x, dtype in zip(halves, dtypes * 2, strict=True)
            ]
            data = [x.handle.data for x in _lane_by_lane(op.combine_fn, blocks)]
    left = [1 if i in axes else n for i, n in enumerate(shape) if op.keep_dims or i not in axes]
    return [tensor(x, dtype, left) for x, dtype in zip(data, dtypes, strict=True)]


def _map_elementwise(scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    pack, blocks = plain(pack), [_semantic.to_tensor(x) for x in args]
    shape = np.broadcast_shapes(*map(shape_of, blocks))
    packs = [
        tensor(column, x.dtype, column.shape)
        for x in blocks
        for column in np.broadcast_to(x.handle.data, shape or 1).reshape(-1, pack).T
    ]
    parts = _lane_by_lane(_combiner(scalar_fn), packs)
    results = tuple(
        tensor(np.stack([x.handle.data for x in parts[i : i + pack]], 1), parts[i].dtype, shape)
        for i in range(0, len(parts), pack)
    )
    return results if len(results) > 1 else results[0]


def _lane_by_lane(fn: Any, blocks: Sequence[Any]) -> list[Any]:
    """The results of a function of scalars, on blocks of one shape. All at once, if it can be."""

    def results(*args: Any) -> list[Any]:
        found = fn(*args)
        several = isinstance(found, tuple | list | tl.tuple)
        return [_semantic.to_tensor(x) for x in (found if several else [found])]

    shape = shape_of(blocks[0])
    try:
        whole = results(*blocks)
        return [tensor(np.broadcast_to(x.handle.data, shape), x.dtype, shape) for x in whole]
    except interpreter.InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, BlockAsTruth):
            raise
    lanes = [
        results(*(tensor(x.handle.data[at], x.dtype) for x in blocks)) for at in np.ndindex(shape)
    ]
    return [
        tensor([x.handle.data.item() for x in each], each[0].dtype, shape)
        for each in zip(*lanes, strict=True)
    ]
