"""How the host shares a call out among a kernel's programs: their `Schedule` and `Tiling`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashlab.kernels.hopper import order, schedule
from flashlab.kernels.hopper.plans import BackwardPlan, ForwardPlan
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import masks, packed
from flashlab.kernels.variants.band import Band, sides
from flashlab.options import Options


class Work(NamedTuple):
    programs: int
    sizes: schedule.Sizes
    drawn: Tensor | None  # its counter is 0 only if `order.rank` has run
    arguments: tuple[Any, ...]  # those that both kernels end with


def share_out(
    q: Tensor, heads: int, n_k: int, options: Options, plan: ForwardPlan | BackwardPlan, sms: int
) -> Work:
    batch, _, n_q, _ = q.shape
    (left, right), count = sides(options, n_q, n_k), packed.count(options)
    right = n_q if right is None else right
    if turned := isinstance(plan, BackwardPlan):
        band, rows, columns = Band(n_k, n_q, right, left), plan.block_k, plan.block_q
        starts = options.starts_k, options.starts_q, count
    else:
        band, rows, columns = Band(n_q, n_k, left, right), plan.block_q, plan.block_k
        starts = options.starts_q, options.starts_k, count
    tiles, lists = packed.slots(band.n_q, count, rows), masks.NONE
    if options.mask is not None:
        lists = masks.lists(options, n_q, n_k, rows, columns, turned, with_bits=True)

    irregular, drawn, ranked = options.mask is not None or count is not None, None, None
    persistent = not isinstance(plan, ForwardPlan) or plan.persistent
    if irregular or turned:
        section = sms if irregular or options.right is not None else sms // 8
        if turned and options.deterministic:  # tiles that take turns must begin far apart
            section = 2 * sms
        sizes = schedule.drawn(batch * heads, tiles, section)
        drawn = fresh(q.new_empty(1 + sizes.tickets, dtype=torch.int32))
        if irregular:
            ranked = order.rank(drawn, starts, lists, tiles, band, rows)
    else:
        triangle = options.right is not None and (left is None or 4 * left > n_k)
        paired = triangle and persistent and batch * heads * tiles > sms
        sizes = schedule.dealt(batch * heads, tiles, paired)
    programs = min(sizes.tickets >> sizes.paired, sms if persistent else sizes.tickets)
    return Work(programs, sizes, drawn, (drawn, *sizes, heads, *band, *starts, ranked, *lists))
