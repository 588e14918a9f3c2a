"""Lesson 19's cases, and their right results from the whole matrix of scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashlab.attention.naive import naive_attention
from flashlab.course.common.cases import Arguments, qkv
from flashlab.course.common.kernel_cases import case

_TWINS: dict[str, Callable[[Tensor, Tensor, Any], Tensor]] = {
    "band": lambda i, j, sides: (j >= i - sides[0]) & (j <= i + sides[1]),
    "same_document": lambda i, j, doc: doc[i] == doc[j],
    "kept_keys": lambda i, j, keep: keep[j] != 0,
    "one_score": lambda i, j, place: (i == place[0]) & (j == place[1]),
    "all_but_one_score": lambda i, j, place: (i != place[0]) | (j != place[1]),
}


def mask_function(name: str) -> Any:
    from flashlab.course.lessons.programmable_attention import masks  # which needs Triton

    return getattr(masks, name)


def seen_by(name: str, arg: Any, n_q: int, n_k: int) -> Tensor:
    return _TWINS[name](torch.arange(n_q)[:, None], torch.arange(n_k), arg).expand(n_q, n_k)


def seen_in(doc: Tensor) -> Tensor:
    return (doc[:, None] == doc).tril()


def tiles_of(seen: Tensor, block_q: int, block_k: int, outside: bool = False) -> Tensor:
    """`(blocks of queries, blocks of keys, block_q, block_k)`, with `outside` past the edges."""
    n_q, n_k = seen.shape
    seen = pad(seen, (0, -n_k % block_k, 0, -n_q % block_q), value=outside)
    return seen.unfold(0, block_q, block_q).unfold(1, block_k, block_k)


def kinds(seen: Tensor, block_q: int, block_k: int) -> Tensor:
    tiles = tiles_of(seen, block_q, block_k).flatten(2)
    return tiles.any(-1).int() + tiles.all(-1).int()


def documents(*lengths: int) -> Tensor:
    """Each token's document. Their numbers rise, by steps of any size."""
    numbers = torch.randint(1, 4, (len(lengths),)).cumsum(0)
    return numbers.repeat_interleave(torch.tensor(lengths)).int()


def keeping(n_k: int, *runs: tuple[int, int]) -> Tensor:
    keep = torch.zeros(n_k, dtype=torch.int8)
    for start, stop in runs:
        keep[start:stop] = 1
    return keep


def _drawn(arg: Any) -> Any:
    return arg() if callable(arg) else arg


def to_classify(name: str, arg: Any, n_q: int, n_k: int, *blocks: int) -> Arguments:
    """`arg` may be a function that draws it, here and below."""
    return lambda: (mask_function(name), _drawn(arg), n_q, n_k, *(blocks or (16, 16)))


def under(name: str, arg: Any, n_q: int, n_k: int, **options: Any) -> Arguments:
    return case(lambda q, k, v, _: (q, k, v, mask_function(name), _drawn(arg)), n_q, n_k, **options)


def masked_forward(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    return naive_attention(q, k, v, mask=seen, return_lse=True)


def window_of(q: Tensor, k: Tensor, left: int, right: int) -> Tensor:
    return seen_by("band", (left, right), q.shape[-2], k.shape[-2])


def known(
    q: Tensor, k: Tensor, v: Tensor, left: int, right: int, do: Tensor | None = None
) -> tuple[Any, ...]:
    """`(q, k, v, lse, do, delta, left, right)`, the statistics as exact as float32 allows."""
    o, lse = masked_forward(q.double(), k.double(), v.double(), window_of(q, k, left, right))
    do = torch.randn_like(q) if do is None else do
    return q, k, v, lse.float(), do, (do * o).sum(-1).float(), left, right


def windowed(left: int, right: int, n_q: int, n_k: int, **options: Any) -> Arguments:
    return case(lambda q, k, v, _: known(q, k, v, left, right), n_q, n_k, **options)


def window_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, do, _, left, right, *_ = arguments
    k, v = (x.detach().requires_grad_() for x in (k, v))
    return torch.autograd.grad(masked_forward(q, k, v, window_of(q, k, left, right))[0], (k, v), do)


def finished(
    n_q: int, *, heads: tuple[int, int] = (1, 1), d: int = 16, near: float = 0,
    sinks_near: float = 0, empty: slice = slice(0), dtype: torch.dtype = torch.float32,
    size: float = 1, block_q: int = 16,
) -> Arguments:  # fmt: skip
    """`(o, lse, do, sinks, block_q)`, where the `empty` rows saw no key."""

    def make() -> tuple[Any, ...]:
        o, do = size * torch.randn(2, *heads, n_q, d)
        lse, sinks = near + torch.randn(*heads, n_q), sinks_near + torch.randn(heads[1])
        o[..., empty, :], lse[..., empty] = 0, -torch.inf
        return o.to(dtype), lse, do.to(dtype), sinks.to(dtype), block_q

    return make


def cancelling() -> tuple[Any, ...]:
    """As `finished` gives. Two blocks add +262,144 and -262,144 to dsinks, and the third -2,048."""
    o, lse = torch.full((1, 1, 48, 16), 64.0).half(), torch.zeros(1, 1, 48)
    do = torch.tensor([-64, 64, 0.5]).repeat_interleave(16 * 16).view_as(o).half()
    return o, lse, do, torch.zeros(1).half(), 16


def with_sinks(o: Tensor, lse: Tensor, do: Tensor, sinks: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sinks = sinks.detach().requires_grad_()
    new_o = o * (lse - torch.logaddexp(lse, sinks[:, None])).exp()[..., None]
    return new_o.detach(), *torch.autograd.grad(new_o, sinks, do)


def gated(
    *lengths: int, heads: tuple[int, int] = (1, 1), d: int = 16, near: int = 0,
    forgetting: float = 0.2, blocks: tuple[int, int] = (16, 16),
    dtype: torch.dtype = torch.float32, strided: bool = False, gradient: float = 1,
) -> Arguments:  # fmt: skip
    """`(q, k, v, c, do, doc, block_q, block_k)`. `forgetting` is the mean of `-log f`."""

    def make() -> tuple[Any, ...]:
        n = sum(lengths)
        q, k, v = (x.to(dtype) for x in qkv(n, n, d, batch=heads, near=near))
        c = -(2 * forgetting * torch.rand(*heads, n)).cumsum(-1)
        tensors = [q, k, v, c, gradient * torch.randn_like(q)]
        if strided:
            tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        return *tensors, documents(*lengths), *blocks

    return make


def forgetting(
    q: Tensor, k: Tensor, v: Tensor, c: Tensor, do: Tensor, doc: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    """`(o, dq, dk, dv, dc)`."""
    q, k, v, c = leaves = [x.detach().requires_grad_() for x in (q, k, v, c)]
    scores = q @ k.mT * q.shape[-1] ** -0.5 + (c[..., :, None] - c[..., None, :]).to(q.dtype)
    o = scores.masked_fill(~seen_in(doc), -torch.inf).softmax(-1) @ v
    *gradients, dc = torch.autograd.grad(o, leaves, do)
    return o.detach(), *gradients, dc.to(q.dtype)
