"""The backward kernel: a loader, two warp groups that compute, and a sender for each of those.

A program takes one tile of keys after another, and walks through the queries that see it. It makes
all three gradients from one pass, with five products where two kernels take seven. dK and dV stay
in registers. dQ belongs to no one program, so each sends its share to float32 sums in global
memory: see `sender.py`. What the two warp groups do at each step is in `gradients.py`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper import gradients
from flashlab.kernels.hopper.compat import record
from flashlab.kernels.hopper.jobs import SIZES, Cards, Tiling, new_cards, other, own
from flashlab.kernels.hopper.ring import Ring, ring_for, ring_of
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.hopper.sender import Outbox, new_outbox, sender
from flashlab.kernels.hopper.softmax import HUGE
from flashlab.kernels.variants import masks
from flashlab.kernels.variants.packed import corner, slot


@record
class Problem:
    tiling: Tiling  # over tiles of keys, and owners: key heads, or copies of them
    extras: Any
    group: gl.tensor  # query heads for each owner. A step of the walk is taken once for each.
    copies: gl.tensor  # owners for each key head
    slots: gl.tensor  # tiles of queries in a head
    scale: gl.tensor
    huge: gl.tensor  # 1 if any row's lse is, and otherwise 0
    plan: gl.constexpr

    @gluon.jit
    def block(self, job, member, i):
        """Where the tile of queries at `i` is in STATS and SUMS."""
        head = (job.batch * self.tiling.heads + job.head) * self.group + member
        row = slot(job.other_start, job.sequence, self.plan.block_q) + i
        return head * self.slots + row // self.plan.block_q


@record
class Shared:
    cards: Cards
    k: Ring
    v: Ring  # beside k
    q: Ring
    base: Ring  # lse: in base 2, unless it is huge. Beside q, as is the next
    delta: Ring
    do: Ring  # and so is this, unless the heads are wide
    ds: Ring  # to both warp groups
    p: Ring  # from one to the other, if the heads are wide
    outbox: Outbox


@gluon.jit
def load(problem, shared, Q, K, V, DO, STATS, job, n, done):
    """Issue one job's TMA copies. `n` tiles of queries and `done` jobs came before it."""
    block_q: gl.constexpr = problem.plan.block_q
    for t in range(gl.maximum(job.steps, 1)):
        i = problem.tiling.column(job, t)
        for member in range(problem.group):
            if t < job.steps:
                head = job.head * problem.group + member
                stats = problem.block(job, member, i) * 3 * block_q
                shared.q.fetch(n, Q, corner(Q, other(job), head, i, 0))
                shared.base.fetch(n, STATS, (stats + (1 + problem.huge) * block_q,))
                shared.delta.fetch(n, STATS, (stats,))
                shared.do.fetch(n, DO, corner(DO, other(job), head, i, 0))
                n += 1
            if t + member == 0:  # after the first queries, whose slot is free sooner
                key_head = job.head // problem.copies
                shared.k.fetch(done, K, corner(K, own(job), key_head, job.row, 0))
                shared.v.fetch(done, V, corner(V, own(job), key_head, job.row, 0))
    return n


@gluon.jit
def loader(problem, shared, schedule, Q, K, V, DO, STATS):
    """One warp, which takes the program's jobs and loads their tiles."""
    n, done, ticket = 0, 0, schedule.first()
    while ticket < schedule.tickets:
        job = problem.tiling.job(schedule, ticket)
        if job.steps >= 0:
            shared.cards.post(done, job)
            n, done = load(problem, shared, Q, K, V, DO, STATS, job, n, done), done + 1
        ticket = schedule.after(ticket, False)
    shared.cards.post_end(done)


@gluon.jit
def consumer(problem, shared, DK, DV, g: gl.constexpr):
    """Warp group `g`: four warps, which the tensor cores treat as one."""
    if problem.huge:
        gradients.all_jobs(problem, shared, DK, DV, g, True)
    else:
        gradients.all_jobs(problem, shared, DK, DV, g, False)


@gluon.jit
def any_huge(LARGEST, blocks):
    places = gl.arange(0, 4096, gl.BlockedLayout([1], [32], [4], [0]))
    found = gl.zeros_like(places)
    for start in range(0, blocks, 4096):
        found |= gl.load(LARGEST + gl.minimum(start + places, blocks - 1)) >= HUGE
    return gl.max(found)


@gluon.jit(do_not_specialize=(*SIZES, "group", "copies", "slots", "blocks"))
def backward_kernel(
    Q, K, V, DO, STATS, LARGEST, SUMS, TURNS, DK, DV, extras, scale, group, copies, slots, blocks,
    plan: gl.constexpr, DRAWN, tickets, tiles, paired, abreast, spare,
    heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count, ORDER,
    LISTS, batch_step, head_step, length, BITS,
):  # fmt: skip
    schedule = Schedule(DRAWN, tickets, tiles, paired, abreast, spare)
    tiling = Tiling(
        heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count,
        masks.Lists(LISTS, batch_step, head_step, length, BITS), ORDER,
        plan.block_k, plan.block_q, True,
    )  # fmt: skip
    problem = Problem(tiling, extras, group, copies, slots, scale, any_huge(LARGEST, blocks), plan)
    k = ring_for(K, 1, 2, 2, plan.panels)
    q = ring_for(Q, 2, 3 if plan.wide else 4, 2, plan.panels)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    tiles_of_ds = gl.allocate_shared_memory(
        Q.dtype, [plan.ds_stages, plan.block_k, plan.block_q], swizzled
    )
    ds = ring_of(tiles_of_ds, 1 if plan.wide else 2, 2)
    if plan.wide:
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        p = ring_of(gl.allocate_shared_memory(gl.float32, [1, 64 * 64], plain), 1, 1)
        do = ring_for(DO, plan.do_stages, 1, 2)
    else:
        p, do = ds, q.beside(DO)
    shared = Shared(
        new_cards(readers=4), k, k.beside(V), q, q.beside(STATS), q.beside(STATS), do, ds, p,
        new_outbox(Q.dtype),
    )  # fmt: skip
    # Warp specialization. Each partition after the first names its warps and registers per thread.
    gl.warp_specialize([
        (consumer, (problem, shared, DK, DV, gl.constexpr(0))),
        (consumer, (problem, shared, DK, DV, gl.constexpr(1))),
        (loader, (problem, shared, schedule, Q, K, V, DO, STATS)),
        (sender, (problem, shared, SUMS, TURNS, DK, DV, gl.constexpr(0))),
        (sender, (problem, shared, SUMS, TURNS, DK, DV, gl.constexpr(1))),
    ], [4, 1, 1, 1], [240, 24, 24, 24])  # fmt: skip
    shared.cards.ring.close()
    shared.k.close()
    shared.q.close()
    shared.ds.close()
    shared.outbox.ring.close()
    if plan.wide:
        shared.p.close()
        shared.do.close()
