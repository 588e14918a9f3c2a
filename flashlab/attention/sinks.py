"""Attention sinks in PyTorch. A sink is one more score in each row, whose value is 0.

So it only adds `exp(sink)` to the row's sum: `o` shrinks, and `lse` grows. Given those two, the
backward pass rebuilds the right weights with no knowledge of the sink.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from flashlab.options import Saved


def absorb(saved: Saved, sinks: Tensor) -> Saved:
    """The results, with each row's sink in its sum. `o` changes in place."""
    o, lse, residual = saved
    no_keys = lse.isneginf()
    m = torch.maximum(lse, sinks).nan_to_num_(torch.nan, neginf=0)
    keys = lse - m if residual is None else (lse - m + residual).masked_fill_(no_keys, -torch.inf)
    log_l = torch.logaddexp(keys, sinks - m)
    o.mul_((keys - log_l).exp_().masked_fill_(no_keys, 0)[..., None])
    lse.copy_(m + log_l)
    if residual is not None:
        residual.copy_((log_l - (lse - m)).masked_fill_(lse.isneginf(), 0))
    return saved


def for_the_keys(saved: Saved) -> Saved:
    """A row with no key has its sink for `lse`. One at `finfo.min` would overflow in base 2."""
    if saved.lse_residual is not None:  # then `lse` is subtracted before the change of base
        return saved
    lowest = torch.finfo(saved.lse.dtype).min / 2
    return saved._replace(lse=saved.lse.masked_fill(saved.lse < lowest, -torch.inf))


class RowGradients(NamedTuple):
    """`ds = p * (dp - delta + dlse)`, as `(batch, heads, n_q)`. A sink's `dp` is 0."""

    sink: Tensor
    keys: Tensor  # summed over the row's keys


def gradients(saved: Saved, do: Tensor, dlse: Tensor | None, sinks: Tensor) -> RowGradients:
    o, lse, residual = saved
    log_p = sinks - lse
    if residual is not None:
        log_p -= residual
    log_p.masked_fill_(lse.isneginf(), -torch.inf)
    p, delta = log_p.exp(), do.to(lse.dtype, copy=True).mul_(o).sum(-1)
    if dlse is None:
        return RowGradients(-p * delta, p * delta)
    return RowGradients(p * (dlse - delta), p * delta - log_p.expm1() * dlse)
