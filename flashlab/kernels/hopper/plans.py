"""The choices that the host makes for the kernels. Nothing here needs Triton."""

import functools
from dataclasses import dataclass, replace

import torch

from flashlab.options import Options


def padded(d: int, d_v: int) -> tuple[int, int]:
    """The least head dimensions that there are kernels for."""
    if d <= 128 and d_v <= 128:
        return (64, 64) if d <= 64 and d_v <= 64 else (128, 128)
    return (192, 128) if d <= 192 and d_v <= 128 else (256, 256)


@dataclass(frozen=True)
class ForwardPlan:
    groups: int = 2  # computing warp groups, 2 or 4
    block_k: int = 128
    stages: int = 2  # slots in the rings of keys and of values
    q_stages: int = 2  # and for each warp group's queries
    persistent: bool = True  # one program for each SM, and not for each tile
    fixed_max: bool = True  # see softmax.py
    ones: bool = False  # with a fixed max, the tensor cores sum the rounded weights
    overlap: bool = True  # a warp group does its softmax while its last product runs
    turns: bool = True  # ping-pong: the warp groups take the tensor cores in a fixed order

    @property
    def block_q(self) -> int:
        return 64 * self.groups


TWO_GROUPS = {
    # The tensor cores are not what is scarce here. Turns were measured to cost time, and a product
    # with ones to save it.
    64: ForwardPlan(stages=4, ones=True, turns=False),
    128: ForwardPlan(),
    192: ForwardPlan(q_stages=1),
    256: ForwardPlan(block_k=64, q_stages=1),
}
# At head dimension 64 the exponentials take as long as the products, and two warp groups cannot
# keep both units busy. Four can, with smaller tiles to fit their registers, and need no arranging.
FOUR_GROUPS = ForwardPlan(groups=4, block_k=64, stages=8, ones=True, overlap=False, turns=False)


def choose(
    head_dim: int, dtype: torch.dtype, heads: int, n_q: int, options: Options, sms: int
) -> ForwardPlan:
    """The fastest plan that was measured. `heads` counts those of the whole batch."""
    # Tiles of 256 queries must be many enough to share out evenly, and long enough to pay.
    many = heads * n_q >= 3 * sms * FOUR_GROUPS.block_q
    long = n_q > (128 if options.right is None else 1024)
    # Under a narrow window most steps are on an edge, where small tiles waste less. With a softcap,
    # the loop over a large tile does not fit in the instruction cache.
    narrow = head_dim == 64 and options.left is not None and options.left < 512
    small = narrow or options.softcap is not None
    four = head_dim == 64 and many and long and not small and options.mask is None
    # A fixed max needs each row to see a key of its first tile, and no later one to lead by much.
    fixed = dtype == torch.bfloat16 and options.mask is None and options.slopes is None
    return _adapted(head_dim, four, small, fixed, options.left is not None)


@functools.cache
def _adapted(head_dim: int, four: bool, small: bool, fixed: bool, window: bool) -> ForwardPlan:
    plan = FOUR_GROUPS if four else TWO_GROUPS[head_dim]
    if small:
        plan = replace(plan, block_k=64, stages=plan.stages * plan.block_k // 64, turns=False)
    if window and plan.block_q > plan.block_k:  # each warp group begins at a step of its own
        plan, fixed = replace(plan, turns=False), False
    return replace(plan, fixed_max=fixed)


def rungs(head_dim: int, causal: bool) -> dict[str, ForwardPlan]:
    """The upper half of lesson 15's ladder. Each rung turns on one more switch."""
    plan = replace(
        TWO_GROUPS[head_dim], persistent=False, fixed_max=False, overlap=False, turns=False
    )
    ladder = {"a loader warp": plan}
    ladder["persistent"] = plan = replace(plan, persistent=True)
    ladder["no rescaling"] = plan = replace(plan, fixed_max=True)
    ladder["overlap"] = plan = replace(plan, overlap=True)
    ladder["taking turns"] = replace(plan, turns=True)
    return ladder | ({"four warp groups": FOUR_GROUPS} if head_dim == 64 and not causal else {})


@dataclass(frozen=True)
class BackwardPlan:
    d: int
    d_v: int
    block_q: int = 64
    block_k: int = 128
    panels: int = 1  # of q and k
    shares: int = 2  # of dQ, 64 by 64 each, in a tile of queries
    ds_stages: int = 2
    lagging: bool = True  # these two are in steps.py
    split: bool = False
    plain_loop: bool = True  # see `jobs.plain_until`
    ordered: bool = False  # see sums.py


BACKWARD = {
    64: BackwardPlan(64, 64, block_q=128, ds_stages=3, plain_loop=False),
    128: BackwardPlan(128, 128, ds_stages=4),
    192: BackwardPlan(192, 128, panels=3, shares=3, lagging=False),
    256: BackwardPlan(256, 256, block_k=64, panels=4, shares=4, split=True, plain_loop=False),
}


@functools.cache
def backward(head_dim: int, ordered: bool) -> BackwardPlan:
    return replace(BACKWARD[head_dim], ordered=ordered)


def copies(group: int, tiles: int, options: Options, sms: int) -> int:
    """Among how many programs the backward pass shares the query heads that use one key head.

    One is best, since it sums dK and dV in registers, unless that leaves SMs idle.
    """
    if options.mask is not None and options.mask.shape[1] > 1 and options.mask.stride(1):
        return group  # each has a list of tiles of its own
    enough = 0.9 * sms * (1 if options.right is None else 2)  # causal tiles are half as long
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)
