"""One differentiable operator over every backend, on `(batch, heads, length, head_dim)`.

No one mechanism of torch's serves all callers, so `flash.attend` picks the cheapest that is right:

    compilers, tracers, tensor subclasses    opaque custom ops, with registered autograd
    torch.func transforms                    an autograd.Function with setup_context and vmap
    ordinary autograd                        an autograd.Function without them, which is faster
    no gradient                              the backend itself

The last three also go through the custom ops while one of torch's own dispatch modes looks on.

All of them take flat arguments: the forward pass `(q, k, v, *options)`, and the backward pass
`(q, k, v, *saved, do, dlse, with_dmask, *options)`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from flashlab.attention import backends, cropped, documents, sinks
from flashlab.errors import SECOND_DERIVATIVE
from flashlab.inputs import statistics_dtype
from flashlab.kernels import replay
from flashlab.options import SCHEMA, TENSORS, Gradients, Options, Saved
from flashlab.torch_private import dispatch_modes, is_batched_gradient, is_zero_tensor, transforming

Results = tuple[Any, ...]  # tensors, with None for one that is not needed
Call = TypeVar("Call", bound=Callable[..., Any])

FORWARD_MODE = (
    "flashlab's attention has no forward-mode derivative. "
    "Use flashlab.naive_attention where you need one."
)

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_SCALARS = frozenset({bool, int, float, str, type(None)})


def opaque(*tensors: Tensor | None) -> bool:
    """Whether a kernel would find no data in these tensors, or a tracer would miss its launch."""
    if torch.compiler.is_compiling():
        return True
    for x in tensors:
        if type(x) not in _PLAIN or (x is not None and x.is_meta):
            return True
    if torch.jit.is_tracing():
        return True
    if not dispatch_modes():
        return False
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # it is slow to import
    return make_fx is not None and make_fx.get_proxy_mode() is not None


def needs_gradient(*tensors: Tensor | None) -> bool:
    for x in tensors:  # `any` and a generator would show in a small call's time
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return False


def watched() -> bool:
    """Whether a mode of torch's, such as its FLOP counter, must see attention as one operator.

    Other dispatch modes, such as `flashlab.trace`'s, are there to see what a backend does.
    """
    if not (modes := dispatch_modes()):
        return False
    # Each class ends in TorchDispatchMode and object.
    return any(cls.__module__.startswith("torch.") for m in modes for cls in type(m).__mro__[:-2])


def repeatable(call: Call) -> Call:
    """`call(q, k, v, **keywords)`, replayed whole where torch would only hand it to a kernel.

    That skips the checks of its arguments, which the same ones have passed before.
    """

    def replayed(*args: Any, **keywords: Any) -> Any:
        if len(args) != 3 or not _direct(*args):
            return call(*args, **keywords)
        types = tuple(map(type, keywords.values()))  # 1 is equal to True, and is refused as a flag
        if not _SCALARS.issuperset(types):
            return call(*args, **keywords)
        asked = call, types, *keywords.items()
        return replay.repeat(asked, args, lambda: call(*args, **keywords))

    # A traceback, and a check that names what an answer called, both read the code's own name.
    replayed.__code__ = replayed.__code__.replace(co_name=call.__name__, co_qualname=call.__name__)
    return cast(Call, functools.update_wrapper(replayed, call))


def _direct(q: Any, k: Any, v: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(q) is type(k) is type(v) is Tensor
        and q.is_cuda
        and not (needs_gradient(q, k, v) or torch.is_autocast_enabled("cuda"))
        and not (transforming() or dispatch_modes() or torch.jit.is_tracing())
    )


def passes(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """A backend, or a module with the same `forward` and `backward` that leads to one."""
    if options.documents is not None:
        return documents
    if options.right and options.right < 0:
        return cropped
    return backends.choose(q, k, v, options)[0]


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    """The forward pass itself, for a caller that needs no graph."""
    return replay.run(_forward, options, q, k, v) if q.is_cuda else _forward(q, k, v, options)


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    return passes(q, k, v, options).forward(q, k, v, options)


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Results:
    return tuple(forward(q, k, v, Options(*flat)))


def eager_forward(*args: Any) -> Results:
    """The backend's results, by way of the custom op if a mode of torch's looks on."""
    if not watched():
        return _run_forward(*args)
    o, lse, lse_residual = forward_op(*args)
    return o, lse, lse_residual if Options(*args[3:]).additive else None


def _plain_backward(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, do: Tensor, options: Options
) -> Gradients:
    saved = Saved(o, lse, None)
    return passes(q, k, v, options).backward(q, k, v, saved, do, None, options, False)


def _backward(*args: Any) -> Results:
    q, k, v, o, lse, lse_residual, do, dlse, with_dmask, *flat = args
    options = Options(*flat)
    if q.is_cuda and dlse is None and options.mask is None:
        return tuple(replay.run(_plain_backward, options, q, k, v, o, lse, do))
    # Without an additive mask, `lse_residual` may be a custom op's stand-in for None.
    saved = Saved(o, lse, lse_residual if options.additive else None)
    if dlse is not None:  # whatever was computed from an lse of -inf may send back NaN
        dlse = dlse.masked_fill(saved.lse.isneginf(), 0)
    backend = passes(q, k, v, options)
    mask = options.mask if with_dmask else None
    by_key = mask is not None and mask.shape[-1] != 1
    dq, dk, dv, dmask, dsinks = backend.backward(q, k, v, saved, do, dlse, options, by_key)
    if mask is not None:
        if dmask is None:  # one number is added to all of a row's keys
            of_keys = dlse  # with no sink, a row's ds adds up to its dlse
            if options.sinks is not None:
                of_keys = sinks.gradients(saved, do, dlse, options.sinks).keys
            dmask = (torch.zeros_like(saved.lse) if of_keys is None else of_keys)[..., None]
        dmask = dmask.sum_to_size(mask.shape).to(mask.dtype).contiguous()
    return dq, dk, dv, dmask, dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.save_for_backward(*output, *inputs[: 3 + TENSORS])
    ctx.numbers = inputs[3 + TENSORS :]
    ctx.set_materialize_grads(False)
    if output[2] is not None:
        ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, do: Tensor | None, dlse: Tensor | None, _: None) -> Results:
    o, lse, lse_residual, q, k, v, *tensors = ctx.saved_tensors
    if do is None or is_zero_tensor(do):
        do = torch.zeros_like(o)
    run: Callable[..., Results] = _backward
    if transforming():
        run = _Gradients.apply
    elif (
        opaque(q, do) or is_batched_gradient(do) or (dlse is not None and is_batched_gradient(dlse))
    ):
        run = _backward_op
    elif torch.is_grad_enabled():  # create_graph=True
        run = _Gradients.apply
    elif watched():
        run = _backward_op
    with_dmask, with_dsinks = ctx.needs_input_grad[3:5]
    dq, dk, dv, dmask, dsinks = run(
        q, k, v, o, lse, lse_residual, do, dlse, with_dmask, *tensors, *ctx.numbers
    )
    of_options = dmask if with_dmask else None, dsinks if with_dsinks else None
    return dq, dk, dv, *of_options, *(None,) * (len(Options._fields) - 2)


def _no_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError(SECOND_DERIVATIVE)


def _vmap(run: Callable[..., Results], size: int, dims: Any, args: Any) -> tuple[Any, Any]:
    """Fold the mapped dimension into the batch, run once, and unfold the results."""
    mapped = [
        x
        if not isinstance(x, Tensor)
        else x.expand(size, *x.shape)
        if d is None
        else x.movedim(d, 0)
        for x, d in zip(args, dims, strict=True)
    ]
    options = Options(*args[-len(Options._fields) :])
    if not size or (options.mask is None and options.starts_q is None):
        folded = run(*(x.flatten(0, 1) if isinstance(x, Tensor) else x for x in mapped))
        results = [x if x is None else x.unflatten(0, mapped[0].shape[:2]) for x in folded]
    else:  # folding would expand a broadcast mask, and packed sequences have no batch
        each = (run(*(x[i] if isinstance(x, Tensor) else x for x in mapped)) for i in range(size))
        results = [xs[0] if xs[0] is None else torch.stack(xs) for xs in zip(*each, strict=True)]
    return tuple(results), tuple(None if x is None else 0 for x in results)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Results:
        output = eager_forward(*args)
        _save(ctx, args, output)
        return output

    backward = staticmethod(_differentiate)


class Transformable(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> Results:
        return (forward_op if opaque(*args[:5]) else eager_forward)(*args)

    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> tuple[Any, Any]:
        return _vmap(Transformable.apply, info.batch_size, dims, args)


class _Gradients(torch.autograd.Function):
    """The backward pass as a node of the graph, so that differentiating it is an error, not 0."""

    @staticmethod
    def forward(*args: Any) -> Results:
        return (_backward_op if opaque(*args[:7]) or watched() else _backward)(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept."""

    backward = jvp = staticmethod(_no_second_derivative)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> tuple[Any, Any]:
        return _vmap(_Gradients.apply, info.batch_size, dims, args)


def forward_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Results:
    options = Options(*flat)
    lse = q.new_empty(q.shape[:-1], dtype=statistics_dtype(q.dtype))
    return options.empty(q, v.shape[3]), lse, torch.empty_like(lse) if options.additive else None


def _backward_shapes(*args: Any) -> Results:
    q, k, v, _o, _lse, _residual, _do, _dlse, with_dmask, *flat = args
    options = Options(*flat)
    mask = options.mask if with_dmask else None
    dmask = None if mask is None else mask.new_empty(mask.shape)
    dsinks = None if options.sinks is None else options.sinks.new_empty(options.sinks.shape)
    return *(options.empty(x, x.shape[3]) for x in (q, k, v)), dmask, dsinks


def _operator(
    name: str, run: Callable[..., Results], shapes: Callable[..., Results], schema: str
) -> Any:
    """A custom op. It cannot return None, so an empty tensor stands for that."""

    def filled(fn: Callable[..., Results]) -> Callable[..., Results]:
        return lambda q, *args: tuple(
            q.new_empty(q.shape[0], 0) if x is None else x for x in fn(q, *args)
        )

    op = torch.library.custom_op(f"flashlab::{name}", filled(run), mutates_args=(), schema=schema)
    op.register_fake(filled(shapes))
    op.register_vmap(lambda info, dims, *args: _vmap(op, info.batch_size, dims, args))
    return op


forward_op = _operator(
    "attention",
    _run_forward,
    forward_shapes,
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
_backward_op = _operator(
    "attention_backward",
    _backward,
    _backward_shapes,
    "(Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, Tensor? rest, Tensor d_o, Tensor? dlse, "
    f"bool with_dmask, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op.register_autograd(_no_second_derivative)
