"""The choices that the host makes for the kernels. Nothing here needs Triton."""

import functools
from dataclasses import dataclass, replace

import torch

from flashlab.options import Options

X: dict = {}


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


# At head dimension 64 the tensor cores are not what is scarce. Turns were measured to cost time
# there, and a product with ones to save it.
TWO_GROUPS = {
    64: ForwardPlan(stages=4, ones=True, turns=False),
    128: ForwardPlan(),
    192: ForwardPlan(q_stages=1),
    256: ForwardPlan(block_k=64, q_stages=1),
}
# At head dimension 64 the exponentials take as long as the products, and two warp groups cannot
# keep both units busy. Four can, with smaller tiles to fit their registers, and need no arranging.
FOUR_GROUPS = ForwardPlan(groups=4, block_k=64, stages=8, ones=True, overlap=False, turns=False)


@dataclass(frozen=True)
class BackwardPlan:
    """See gradients.py."""

    d: int
    d_v: int
    wide: bool
    block_q: int
    block_k: int
    panels: int  # of q and k
    shares: int  # of dQ, 64 by 64 each, in a tile of queries
    lagging: bool
    ds_stages: int
    do_stages: int


def padded(d: int, d_v: int) -> tuple[int, int]:
    """The least head dimensions that there are kernels for."""
    if d <= 128 and d_v <= 128:
        return (64, 64) if d <= 64 and d_v <= 64 else (128, 128)
    return (192, 128) if d <= 192 and d_v <= 128 else (256, 256)


@functools.cache
def backward(d: int, d_v: int) -> BackwardPlan:
    if d > 128:
        return BackwardPlan(d, d_v, True, 64, 64, d // 64, d // 64, True, 2, 256 // d_v)
    return BackwardPlan(d, d_v, False, 8192 // d, 128, 1, 2, d == 128, d // 32, 2)


def choose(
    head_dim: int, dtype: torch.dtype, heads: int, n_q: int, options: Options, sms: int
) -> ForwardPlan:
    """The fastest plan that was measured. `heads` counts those of the whole batch."""
    # Tiles of 256 queries must be many enough to share out evenly, and long enough to pay.
    many = heads * n_q >= 3 * sms * FOUR_GROUPS.block_q
    four = head_dim == 64 and many and n_q > (128 if options.right is None else 1024)
    plan = FOUR_GROUPS if four and options.mask is None else TWO_GROUPS[head_dim]
    # A fixed max needs each row to see a key of its first tile, and no later one to lead by much.
    late_start = options.left is not None and plan.block_q > plan.block_k
    if late_start:
        plan = replace(plan, turns=False)
    fixed = options.mask is None and options.slopes is None and not late_start
    plan = plan if fixed and dtype == torch.bfloat16 else replace(plan, fixed_max=False)
    return replace(plan, **X.get("forward", {}))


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


def copies(group: int, tiles: int, options: Options, sms: int) -> int:
    """Among how many programs the backward pass shares the query heads that use one key head.

    One is best, since it sums dK and dV in registers, unless that leaves SMs idle.
    """
    if options.mask is not None and options.mask.shape[1] > 1 and options.mask.stride(1):
        return group  # each has a list of tiles of its own
    enough = 0.9 * sms * (1 if options.right is None else 2)  # causal tiles go in pairs
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)
