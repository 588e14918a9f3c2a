"""What every attention function asks of its arguments, and the errors that say so."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `m`, `l`, `lse` and the accumulators, for inputs of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_tensor(name: str, x: object, shape: tuple[int, ...] | None = None) -> None:
    """`x` must be a dense floating-point tensor, of this shape if one is given."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.is_nested or x.layout != torch.strided:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")


def check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but q is on {q.device}; move one of them")


def check_like(name: str, x: Tensor, q: Tensor) -> None:
    if x.dtype != q.dtype:
        raise TypeError(f"{name} is {x.dtype} but q is {q.dtype}; they must be the same")
    check_device(name, x, q)


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    """q, k and v must fit together as `(..., heads, length, head_dim)`."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        if x.ndim < 2:
            raise ValueError(
                f"{name} must have shape (..., length, head_dim), got {tuple(x.shape)}"
            )
    check_like("k", k, q)
    check_like("v", v, q)
    if problem := shape_problem(tuple(q.shape), tuple(k.shape), tuple(v.shape)):
        raise ValueError(
            f"{problem}: q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}, "
            "read as (..., heads, length, head_dim)"
        )


def shape_problem(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str | None:
    if not len(q) == len(k) == len(v):
        return "q, k and v must have the same number of dimensions"
    if q[-1] != k[-1]:
        return "q and k must have the same head_dim"
    if q[-1] == 0:
        return "the head_dim of q and k must be at least 1"
    if k[:-1] != v[:-1]:
        return "k and v must agree in every dimension but the last"
    if q[:-3] != k[:-3]:
        return "q and k must have the same batch dimensions"
    if len(q) > 2 and q[-3] != k[-3]:
        heads_q, heads_k = q[-3], k[-3]
        if not 0 < heads_k < heads_q or heads_q % heads_k:
            return "the number of heads in q must be a multiple of the number in k"
    return None


def broadcasts_to(x: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.ndim <= len(shape) and not any(has != 1 and has != needs for has, needs in pairs)


def group_size(q: Tensor, k: Tensor) -> int:
    """How many query heads share each key head."""
    return q.shape[-3] // k.shape[-3] if q.ndim > 2 and k.shape[-3] else 1


def repeat_key_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v with a head for each of q's."""
    if (group := group_size(q, k)) == 1:
        return k, v
    return k.repeat_interleave(group, -3), v.repeat_interleave(group, -3)


def sum_key_heads(q: Tensor, k: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of k and v, from those of what `repeat_key_heads` made of them."""
    if (group := group_size(q, k)) == 1:
        return dk, dv
    heads = (k.shape[-3], group)
    return dk.unflatten(-3, heads).sum(-3), dv.unflatten(-3, heads).sum(-3)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        kind = "a numpy bool" if isinstance(value, np.bool_) else type(value).__name__
        raise TypeError(f"{name} must be True or False, got {kind}")


def check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_block(name: str, value: object) -> None:
    check_integer(name, value, 1)


def number(name: str, value: float, wanted: str = "a number") -> float:
    """`value` as a finite float."""
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, torch.SymFloat):  # what a compiler makes of a size's power
        return float(value)
    if isinstance(value, np.ndarray) and not value.ndim:  # and of a numpy number
        if torch.compiler.is_compiling():
            return float(value)
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"{name} must be {wanted}, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def plain(value: Any) -> Any:
    """The number in a tensor of no dimensions, as torch's operators take it; else `value`."""
    one = isinstance(value, Tensor) and not value.ndim and not value.requires_grad
    return value.item() if one else value


def resolve_scale(scale: float | None, q: Tensor) -> float:
    """The number that multiplies the scores: `head_dim ** -0.5` unless one is given."""
    return q.shape[-1] ** -0.5 if scale is None else number("scale", scale, "a number or None")
