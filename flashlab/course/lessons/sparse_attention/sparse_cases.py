"""The arguments of lesson 21's exercises."""

from typing import Any

import torch
from torch import Tensor

from flashlab.course.common.cases import Arguments, qkv


def _laid_out(arguments: tuple[Any, ...], strided: bool) -> tuple[Any, ...]:
    """If `strided`, each tensor's axes lie in memory in reverse order, and a vector has gaps."""

    def spread(x: Tensor) -> Tensor:
        if x.ndim == 1:
            return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
        backwards = tuple(reversed(range(x.ndim)))
        return x.permute(backwards).contiguous().permute(backwards)

    return tuple(spread(x) if strided and isinstance(x, Tensor) else x for x in arguments)


def keys(
    n_k: int, block_k: int = 16, *, heads: tuple[int, int] = (1, 1), d: int = 16,
    near: float = 0, dtype: torch.dtype = torch.float32, strided: bool = False,
) -> Arguments:  # fmt: skip
    def make() -> tuple[Any, ...]:
        return _laid_out(((near + torch.randn(*heads, n_k, d)).to(dtype), block_k), strided)

    return make


def scoring(
    own: list[int], blocks: int, *, group: int = 1, heads: tuple[int, int] = (1, 1), d: int = 16,
    near: int = 0, negated: slice = slice(0), dtype: torch.dtype = torch.float32,
    strided: bool = False,
) -> Arguments:  # fmt: skip
    """`heads` is the batch and the key heads. `near` and `negated` are those of `cases.qkv`."""

    def make() -> tuple[Any, ...]:
        q, means, _ = qkv(group * len(own), blocks, d, batch=heads, near=near, negated=negated)
        q = q.view(heads[0], heads[1] * group, len(own), d)
        return _laid_out((q.to(dtype), means.to(dtype), torch.tensor(own).int()), strided)

    return make


def ranking(
    shape: tuple[int, ...], count: int, *, times: float = 1, levels: int = 0,
    fixed: dict[int, float] | None = None, strided: bool = False,
) -> Arguments:  # fmt: skip
    """Rows of `times` a number from 1 to 2, or of so many `levels`, but for the `fixed` blocks."""

    def make() -> tuple[Any, ...]:
        x = torch.randint(levels, shape).float() if levels else times * (1 + torch.rand(shape))
        for block, value in (fixed or {}).items():
            x[..., block] = value
        return _laid_out((x, count), strided)

    return make


def attending(
    n_q: int, n_k: int, lists: list[list[int]] | int, blocks: tuple[int, int] = (16, 16),
    *, group: int = 1, heads: tuple[int, int] = (1, 1), d: int = 16, near: int = 0,
    negated: slice = slice(0), dtype: torch.dtype = torch.float32, strided: bool = False,
) -> Arguments:  # fmt: skip
    """`lists` are those of every key head. Or it is a count, and each list is drawn at random."""

    def make() -> tuple[Any, ...]:
        q, k, v = qkv(group * n_q, n_k, d, batch=heads, near=near, negated=negated)
        q = q.view(heads[0], heads[1] * group, n_q, d)
        if isinstance(lists, int):
            draws = torch.rand(*heads, -(-n_q // blocks[0]), -(-n_k // blocks[1]))
            chosen = draws.argsort(-1)[..., :lists]
        else:
            chosen = torch.tensor(lists).expand(*heads, -1, -1)
        tensors = *(x.to(dtype) for x in (q, k, v)), chosen.int().contiguous()
        return _laid_out((*tensors, *blocks), strided)

    return make


def indexing(
    n_q: int, n_k: int, block_k: int = 16, *, heads: int = 4, d: int = 16,
    negative: bool = False, rising: bool = False, strided: bool = False,
) -> Arguments:  # fmt: skip
    """With `negative`, so is every head's weight, and no key scores above 0.

    With `rising`, each key outscores those before it, so a later key that gets in always shows.
    """

    def make() -> tuple[Any, ...]:
        w = torch.randn(heads, n_q)
        q, k = torch.randn(heads, n_q, d), torch.randn(n_k, d)
        if rising:
            q, w, k = q.abs(), w.abs(), k.abs().cumsum(0) / n_k
        return _laid_out((q, -w.abs() if negative else w, k, block_k), strided)

    return make
