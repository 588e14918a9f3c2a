"""The backward kernel: a loader, two warp groups that compute, and a sender for each of those.

A program takes one tile of keys after another, and walks through the queries that see it. It makes
all three gradients from one pass, with five products where two kernels take seven. dK and dV stay
in registers. dQ belongs to no one program, so each adds its share to sums in global memory.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels.hopper import steps
from flashlab.kernels.hopper.compat import copy_out, record
from flashlab.kernels.hopper.jobs import SIZES, Cards, Tiling, new_cards, other, own, plain_until
from flashlab.kernels.hopper.layouts import accumulator
from flashlab.kernels.hopper.outbox import Outbox, new_outbox
from flashlab.kernels.hopper.ring import Ring, ring_for, ring_of, send
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.hopper.softmax import HUGE
from flashlab.kernels.hopper.sums import Sums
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
    early: gl.constexpr  # whether `score_mod` has work to do
    plan: gl.constexpr

    @gluon.jit
    def block(self, job, member, i):
        """Where the tile of queries at `i` is in STATS, and among the sums."""
        head = (job.batch * self.tiling.heads + job.head) * self.group + member
        row = slot(job.other_start, job.sequence, self.plan.block_q) + i
        return head * self.slots + row // self.plan.block_q


@record
class Shared:
    cards: Cards
    k: Ring
    v: Ring  # a slot for each 64 keys, by which their dV leaves
    q: Ring
    base: Ring  # lse: in base 2, unless it is huge. Beside q, as is the next
    delta: Ring
    do: Ring  # and so is this, unless the work is split
    ds: Ring  # to both warp groups
    p: Ring  # from one to the other, if the work is split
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
                for half in gl.static_range(shared.v.stages):
                    at = corner(V, own(job), key_head, job.row + 64 * half, 0)
                    shared.v.fetch(done * shared.v.stages + half, V, at)
    return n


@gluon.jit
def loader(problem, shared, sums, Q, K, V, DO, STATS):
    """One warp, which takes the program's jobs and loads their tiles."""
    n, done, ticket = 0, 0, sums.schedule.first()
    while ticket < sums.schedule.tickets:
        job = problem.tiling.job(sums.schedule, ticket)
        if job.steps >= 0:
            shared.cards.post(done, job)
            n, done = load(problem, shared, Q, K, V, DO, STATS, job, n, done), done + 1
        elif not problem.plan.ordered:  # no sender will hear of this ticket
            sums.clear(ticket, 0)
            sums.clear(ticket, 1)
        ticket = sums.schedule.after(ticket, False)
    shared.cards.post_end(done)


@gluon.jit
def consumer(problem, shared, DK, DV, g: gl.constexpr):
    """Warp group `g`: four warps, which the tensor cores treat as one."""
    plan: gl.constexpr = problem.plan
    half: gl.constexpr = 0 if plan.split else g
    has_dv: gl.constexpr = not plan.split or g == 0
    n, done, sent = 0, 0, 0
    while shared.cards.wait(done):
        job, kept = shared.cards.job(done), ()
        if has_dv:
            kept += (accumulator(64, plan.d_v),)
        if not plan.split or g == 1:
            kept += [accumulator(64, panel.shape[1]) for panel in shared.k.panels(done)]
        shared.k.wait(done)
        shared.v.wait(done * shared.v.stages + half)
        kept, sent = walk(problem, shared, job, kept, n, done, sent, g)
        n += job.steps * problem.group

        job = shared.cards.job(done)
        if has_dv:
            if plan.split:
                steps.ds_before(shared, n)  # for the other to have done with v
            at = corner(DV, own(job), job.head, job.row + 64 * half, 0)
            send(kept[0].to(DV.dtype), shared.v.slots.index(half), DV, at)
        sent = last_shares(problem, shared, job, n, done, sent, g)
        tma.store_wait(0)  # for dV to leave
        shared.v.release(done * shared.v.stages + half)
        shared.cards.release(done)
        for panel in gl.static_range(has_dv, len(kept)):
            sent = shared.outbox.put_piece(kept[panel] * problem.scale, DK, sent, g)
        done += 1


@gluon.jit
def walk(problem, shared, job, kept, n, card, sent, g: gl.constexpr):
    """A job's steps, each for every query head. The first is the rings' tile `n`."""
    plan: gl.constexpr = problem.plan
    first_whole, whole = problem.tiling.whole_steps(job, job.row + (0 if plan.split else 64 * g))
    first_whole, whole, rest = first_whole * problem.group, whole * problem.group, 0
    if plan.plain_loop:
        rest = plain_until(0, first_whole, gl.where(problem.huge != 0, 0, whole))
        for at in range(rest):
            place = card, at, first_whole, whole
            kept, sent = steps.take(problem, shared, kept, n + at, place, sent, g, True)
    for at in range(rest, job.steps * problem.group):
        place = card, at, first_whole, whole
        kept, sent = steps.take(problem, shared, kept, n + at, place, sent, g, False)
    return kept, sent


@gluon.jit
def last_shares(problem, shared, job, n, done, sent, g: gl.constexpr):
    """Catch up with dQ, and let go of the keys as soon as can be."""
    shares: gl.constexpr = problem.plan.shares
    if problem.plan.lagging and job.steps > 0:
        ds, k = steps.ds_before(shared, n), shared.k.panels(done)
        for share in gl.static_range(g, shares, 2):
            dq = mma_wait(0, deps=[steps.share_of_dq(ds, k, share)])
            if share + 2 >= shares:
                shared.k.release(done)
            sent = shared.outbox.put_share(dq, sent, g)
    else:
        shared.k.release(done)
    return sent


@gluon.jit
def sender(problem, shared, sums, SHARES, DK, g: gl.constexpr):
    """One warp, which sends on all that warp group `g` puts in the outbox."""
    plan: gl.constexpr = problem.plan
    done, sent = 0, 0
    while shared.cards.wait(done):
        job = shared.cards.job(done)
        if not plan.ordered:
            sums.clear(job.ticket, g)
            sums.await_clearing(job.ticket)
        for t in range(job.steps):
            i = problem.tiling.column(job, t)
            for member in range(problem.group):
                sent = sums.add(problem, shared.outbox, SHARES, job, member, i, sent, g)
        if not plan.split or g == 1:
            job = shared.cards.job(done)
            row = job.row if plan.split else job.row + 64 * g
            for panel in gl.static_range(shared.k.across):
                shared.outbox.wait(sent, g)
                at = corner(DK, own(job), job.head, row, 64 * panel)
                copy_out(DK, at, shared.outbox.piece(DK, g))
                sent = shared.outbox.release(sent, g)
        shared.cards.release(done)
        done += 1


@gluon.jit
def any_huge(LARGEST, blocks):
    places = gl.arange(0, 4096, gl.BlockedLayout([1], [32], [4], [0]))
    found = gl.zeros_like(places)
    for start in range(0, blocks, 4096):
        found |= gl.load(LARGEST + gl.minimum(start + places, blocks - 1)) >= HUGE
    return gl.max(found)


@gluon.jit(do_not_specialize=(*SIZES, "group", "copies", "slots", "blocks"))
def backward_kernel(
    Q, K, V, DO, STATS, LARGEST, SUMS, SHARES, FLAGS, DK, DV, extras, scale,
    group, copies, slots, blocks, plan: gl.constexpr,
    DRAWN, tickets, tiles, paired, abreast, spare,
    heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count, ORDER,
    LISTS, batch_step, head_step, length, BITS,
):  # fmt: skip
    schedule = Schedule(DRAWN, tickets, tiles, paired, abreast, spare)
    tiling = Tiling(
        heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count,
        masks.Lists(LISTS, batch_step, head_step, length, BITS), ORDER,
        plan.block_k, plan.block_q, True,
    )  # fmt: skip
    early: gl.constexpr = extras.softcap is not None or extras.SLOPES is not None
    huge = any_huge(LARGEST, blocks)
    problem = Problem(tiling, extras, group, copies, slots, scale, huge, early, plan)
    sums = Sums(SUMS, FLAGS, schedule, group * slots * plan.shares)
    k = ring_for(K, 1, 1, 2, plan.panels)
    v = ring_for(V, plan.block_k // 64, 1, 2 if plan.split else 1)
    q = ring_for(Q, 2, 3 if plan.split else 4, 2, plan.panels)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    ds = gl.allocate_shared_memory(Q.dtype, [plan.ds_stages, plan.block_k, plan.block_q], swizzled)
    ds = ring_of(ds, 1 if plan.split else 2, 2)
    if plan.split:
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        p = ring_of(gl.allocate_shared_memory(gl.float32, [1, 64 * 64], plain), 1, 1)
        do = ring_for(DO, 1, 1, 2)
    else:
        p, do = ds, q.beside(DO)
    shared = Shared(
        new_cards(4), k, v, q, q.beside(STATS), q.beside(STATS), do, ds, p, new_outbox(Q.dtype)
    )
    # Warp specialization. Each partition after the first names its warps and registers per thread.
    gl.warp_specialize([
        (consumer, (problem, shared, DK, DV, gl.constexpr(0))),
        (consumer, (problem, shared, DK, DV, gl.constexpr(1))),
        (loader, (problem, shared, sums, Q, K, V, DO, STATS)),
        (sender, (problem, shared, sums, SHARES, DK, gl.constexpr(0))),
        (sender, (problem, shared, sums, SHARES, DK, gl.constexpr(1))),
    ], [4, 1, 1, 1], [240, 24, 24, 24])  # fmt: skip
    shared.cards.ring.close()
    shared.k.close()
    shared.v.close()
    shared.q.close()
    shared.ds.close()
    shared.outbox.ring.close()
    if plan.split:
        shared.p.close()
        shared.do.close()
