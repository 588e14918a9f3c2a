"""The ways into the operator: `flash_attention`, `explain`, and `attend` for the adapters."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Unpack, overload

import torch
from torch import Tensor

from flashlab.algorithms.merge import Partial
from flashlab.attention import backends, operator
from flashlab.attention.arguments import Keywords, Window, prepare
from flashlab.options import Options
from flashlab.torch_private import dispatch_modes, transforming


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    backend: str = ...,
    **rest: Unpack[Keywords],
) -> Tensor: ...
@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    backend: str = ...,
    **rest: Unpack[Keywords],
) -> Partial: ...
@operator.repeatable
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | Partial:
    """`softmax(q @ k.mT * scale) @ v`, exactly, in memory linear in the length.

    The scores are scaled, then capped, then given ALiBi and the mask. Dropout comes last.

    Args:
        q: `(..., heads, n_q, d)`, with any leading dimensions and strides, or just `(n_q, d)`.
        k: `(..., key_heads, n_k, d)`. With fewer heads than q, query head `h` uses key head
            `h // (heads // key_heads)`.
        v: `(..., key_heads, n_k, d_v)`.
        causal: hide later keys. The last query lines up with the last key, so query `i` stands
            at key `i + n_k - n_q`.
        window: `(left, right)`, how many keys a query sees before and after the one that it
            stands at. None on a side is no limit. Tiles outside the window are skipped.
        scale: multiplies the scores; `d ** -0.5` if None.
        mask: broadcasts to `(..., heads, n_q, n_k)`. A boolean one is True where the query may
            attend. A floating-point one is added to the scores, and gets a gradient.
        alibi_slopes: broadcasts to `(..., heads)`. Each score loses its head's slope for every
            step between its query and its key.
        softcap: each score becomes `softcap * tanh(score / softcap)`.
        sinks: broadcasts to `(..., heads)`. One more score in each of that head's rows, which
            takes weight and has no value. It is not scaled, capped or masked, and gets a gradient.
            With as many dimensions as q, `(..., heads, n_q, 1)`, each query has its own.
        dropout_p: the share of the weights to drop, by a seed from torch's generator. As with
            torch's attention, pass 0 when evaluating.
        deterministic: require the same bits from the same inputs. Without it, or torch's own
            setting, the last bits of the "hopper" backend's `dq` can differ between runs.
        return_lse: return a `Partial(o, lse)`, which `flashlab.merge` can join with another.
        backend: "torch" (tiled PyTorch, on any device), "triton" (interpreted where there is no
            GPU), "hopper" (H100 and H200), or "auto": the fastest that can serve.

    Returns:
        `o`, `(..., heads, n_q, d_v)` in q's dtype, or in autocast's where that is on. `lse` is
        `(..., heads, n_q)`, a natural log in float32 (float64 for float64), and differentiable.
        A query that sees no key gets `o` 0, `lse` -inf (or its sink) and gradient 0.
    """
    q, k, v, options = prepare(
        q, k, v, causal=causal, window=window, scale=scale, mask=mask, alibi_slopes=alibi_slopes,
        softcap=softcap, sinks=sinks, dropout_p=dropout_p, deterministic=deterministic,
        return_lse=return_lse, backend=backend,
    )  # fmt: skip
    o, lse = attend_any_dims(q, k, v, options)
    return Partial(o, lse) if return_lse else o


class Explanation(NamedTuple):
    backend: str
    reason: str

    def __repr__(self) -> str:
        return f'backend "{self.backend}", because {self.reason}'


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Which backend `flash_attention` would run for the same arguments, and why.

    It runs nothing and draws no random numbers. What `flash_attention` would refuse, it refuses.
    """
    known = {*Keywords.__annotations__, "return_lse", "backend"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"flash_attention has no argument {unknown[0]!r}")
    q, k, v, checked = prepare(q, k, v, **options, seeded=False)
    backend, reason = backends.choose(q, k, v, checked)
    return Explanation(backend.name, reason)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """`(o, lse)` for four-dimensional arguments that have been checked."""
    run: Callable[..., operator.Results]
    if transforming():
        run = operator.Transformable.apply
        if torch.compiler.is_dynamo_compiling():
            from flashlab.attention.in_graph import transformable as run
    elif operator.opaque(q, k, v, options.mask, options.sinks):
        run = operator.forward_op
    elif operator.needs_gradient(q, k, v, options.mask, options.sinks):
        run = operator.Attention.apply
    elif dispatch_modes():
        run = operator.eager_forward
    else:
        return operator.forward(q, k, v, options)[:2]
    o, lse, _ = run(q, k, v, *options)
    return o, lse


def attend_any_dims(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Fold the batch dimensions into one, or add what is missing."""
    if q.ndim == 4:
        return attend(q, k, v, options)
    batch, mask = q.shape[:-3], options.mask

    def changed(change: Any) -> tuple[Tensor, Tensor, Tensor, Options]:
        given = options.mask, options.sinks, options.slopes, options.seeds
        mask, sinks, slopes, seeds = (None if x is None else change(x) for x in given)
        own = options._replace(mask=mask, sinks=sinks, slopes=slopes, seeds=seeds)
        return change(q), change(k), change(v), own

    if q.ndim < 4:
        o, lse = attend_any_dims(*changed(lambda x: x[None]))
        return o.squeeze(0), lse.squeeze(0)  # the gradient of `o[0]` would be a copy
    if mask is None or not q.shape[0] or _folds(mask, batch):
        o, lse = attend(*changed(lambda x: x.flatten(0, len(batch) - 1)))
        return o.unflatten(0, batch), lse.unflatten(0, batch)
    # Folding would copy the mask once for each entry that shares it.
    parts = [attend_any_dims(*changed(lambda x, i=i: x[i % x.shape[0]])) for i in range(q.shape[0])]
    return torch.stack([o for o, _ in parts]), torch.stack([lse for _, lse in parts])


def _folds(mask: Tensor, batch: torch.Size) -> bool:
    own = mask.shape[: len(batch)]
    return all(n == 1 for n in own) or (own == batch and mask.is_contiguous())
