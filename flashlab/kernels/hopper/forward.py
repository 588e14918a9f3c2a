"""The forward kernel: a loader, and warp groups that each keep 64 queries.

A program takes one tile of queries after another. All its warp groups read the same tiles of keys
and values, which the loader keeps a few steps ahead of them, even across the end of a tile.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels.hopper import overflow, softmax
from flashlab.kernels.hopper.compat import await_copies_out, no_hoist, record, sync_warps
from flashlab.kernels.hopper.jobs import SIZES, Cards, Tiling, new_cards, other, own, plain_until
from flashlab.kernels.hopper.layouts import (
    accumulator,
    column_numbers,
    dots,
    operand,
    pieces,
    row_numbers,
)
from flashlab.kernels.hopper.ring import Ring, arrive, barriers, buffers, retire, ring_for, send
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.variants import masks, sinks
from flashlab.kernels.variants.band import Band
from flashlab.kernels.variants.packed import corner
from flashlab.kernels.variants.scores import score_mod


@record
class Problem:
    tiling: Tiling
    extras: Any
    scale: gl.tensor
    late: gl.tensor  # what a score has yet to be multiplied by
    unit: gl.tensor  # the same, to make it a power of 2
    early: gl.constexpr  # whether `score_mod` has work to do
    plan: gl.constexpr

    @gluon.jit
    def own_steps(self, job, i):
        """`(begin, end)`: the steps that the 64 queries from `i` need. At least one."""
        begin, end = gl.to_tensor(0), job.steps
        if not self.plan.turns and self.tiling.lists.LISTS is None:  # nobody may miss a turn
            if self.tiling.left is not None:
                begin = (self.tiling.seen_by(job, i)[0] - job.origin) // self.plan.block_k
                begin = gl.minimum(begin, job.steps - 1)
            stop = self.tiling.seen_by(job, gl.minimum(i + 64, job.length) - 1)[1]
            end = gl.where(i < job.length, gl.cdiv(stop - job.origin, self.plan.block_k), 0)
            end = gl.maximum(end, begin + 1)
        return begin, end


@record
class Shared:
    cards: Cards
    q: Ring  # each warp group has slots of its own
    k: Ring
    v: Ring
    o: gl.shared_memory_descriptor  # a buffer for each warp group
    turns: gl.shared_memory_descriptor  # a barrier for each: its turn at the tensor cores
    flags: Ring
    ones: gl.shared_memory_descriptor


@gluon.jit
def ones_for(plan: gl.constexpr, dtype: gl.constexpr):
    """Eight more columns for a tile of values, transposed. Each sums an eighth of every weight."""
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    ones = gl.allocate_shared_memory(dtype, [1, 8, plan.block_k if plan.ones else 64], swizzled)
    if plan.fixed_max and plan.ones:
        spread: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
        ones.index(0).store(gl.full([8, plan.block_k], 1 / 8, dtype, spread))
        fence_async_shared()
        sync_warps()
    return ones


@gluon.jit
def sum_by_product(shared, left, used):
    """Start adding the rounded weights `left` to `used`."""
    return mma(left, shared.ones.index(no_hoist(0)).permute((1, 0)), used, is_async=True)


@gluon.jit
def load(problem, shared, Q, K, V, job, key_head, n, done):
    """Issue one job's TMA copies. `n` tiles of keys and `done` jobs came before it."""
    groups: gl.constexpr = problem.plan.groups
    for t in range(job.steps):
        j = problem.tiling.column(job, t)
        shared.k.fetch(n + t, K, corner(K, other(job), key_head, j, 0))
        if t == 0:  # after the first keys, whose slot is free sooner
            for g in range(groups):
                at = corner(Q, own(job), job.head, job.row + 64 * g, 0)
                shared.q.fetch(done * groups + g, Q, at)
        shared.v.fetch(n + t, V, corner(V, other(job), key_head, j, 0))


@gluon.jit
def loader(problem, shared, schedule, Q, K, V, group):
    """One warp, which takes the program's jobs and loads their tiles."""
    n, done, wanted = 0, 0, overflow.ALL
    for attempt in gl.static_range(2):
        if attempt == 1:
            wanted = overflow.pooled(shared.flags)
        ticket, r = gl.where(wanted == 0, schedule.tickets, schedule.first()), 0
        while ticket < schedule.tickets:
            job = problem.tiling.job(schedule, ticket)
            if job.steps >= 0:
                if (wanted & overflow.bit(r)) != 0:
                    shared.cards.post(done + attempt, job)
                    load(problem, shared, Q, K, V, job, job.head // group, n, done)
                    n, done = n + job.steps, done + 1
                r += 1
            ticket = schedule.after(ticket, attempt)
        shared.cards.post_end(done + attempt)


@gluon.jit
def scores(problem, shared, s, place, t, g: gl.constexpr, plain: gl.constexpr):
    """From step `t`'s products. `place` has the job's card, and which of its steps are whole."""
    card, first_whole, whole = place
    if problem.early:
        job = shared.cards.job(card)
        rows = job.row + 64 * g + row_numbers(s)[:, None]
        cols = problem.tiling.column(job, t) + column_numbers(s)[None, :]
        band, sequence = Band(job.length, job.other_length, None, None), job.batch + job.sequence
        s, _ = score_mod(
            s, problem.scale, problem.extras, sequence, job.head, rows, cols, band, True
        )
    if not plain and (t < first_whole) | (t >= whole):
        job = shared.cards.job(card)
        s = problem.tiling.masked(s, job, job.row + 64 * g, t)
    return s


@gluon.jit
def step(
    problem, shared, place, q, state, n, t, turn,
    g: gl.constexpr, plain: gl.constexpr, form: gl.constexpr, by_product: gl.constexpr,
):  # fmt: skip
    """Lesson 04's step, skewed: tile `t`'s scores, and tile `t - 1`'s values.

    Neither product needs the other, so the second can run during the softmax.
    """
    plan: gl.constexpr = problem.plan
    acc, p, alpha, m, l, used = state
    shared.k.wait(n + t)
    left = operand(p, q[0].dtype, acc)
    if plan.turns:
        mbarrier.wait(shared.turns.index(g), (turn + t) & 1)
    # Start S, and O for the tile before. The last step waited for its values.
    s_soon = dots(q, shared.k.panels(n + t))
    acc_soon = mma(left, shared.v.tile(n + t - 1), softmax.rescale(acc, alpha, form), is_async=True)
    if by_product:
        used_soon = sum_by_product(shared, left, used)
    if plan.turns:
        arrive(shared.turns.index((g + 1) % plan.groups))

    s = mma_wait(1 + by_product if plan.overlap else 0, deps=[s_soon])  # O may still be running
    shared.k.release(n + t)
    s = scores(problem, shared, s, place, t, g, plain)
    p, alpha, m, l = softmax.softmax_step(s, alpha, m, l, problem.unit, form)  # P
    if form == softmax.FIXED_MAX and not by_product:
        p, sums = softmax.rounded(p, left.dtype)
        used += sums

    # For the next step. It stands here because the assembler moves nothing past it.
    # Otherwise the wait below is lifted above the softmax, which undoes the overlap.
    shared.v.wait(n + t)
    acc, left, p = mma_wait(0, deps=[acc_soon, left, p])
    if by_product:
        used = mma_wait(0, deps=[used_soon])
    shared.v.release(n + t - 1)
    return acc, p, alpha, m, l, used


@gluon.jit
def attend(problem, shared, card, n, done, g: gl.constexpr, form: gl.constexpr):
    """`(acc, m, l, used)` for warp group `g`'s queries. The job's step 0 is the rings' tile `n`."""
    plan: gl.constexpr = problem.plan
    job = shared.cards.job(card)
    i, mine = job.row + 64 * g, done * plan.groups + g
    turn = n - done - (g != 0)  # so far: one for each step but a job's first. Group 0 goes first.
    begin, end = problem.own_steps(job, i)
    first_whole, whole = problem.tiling.whole_steps(job, i)
    place = card, first_whole, whole
    for t in range(begin):
        shared.k.skip(n + t)
        shared.v.skip(n + t)

    shared.q.wait(mine)
    shared.k.wait(n + begin)
    q = shared.q.panels(mine)
    s = mma_wait(0, deps=[dots(q, shared.k.panels(n + begin))])
    shared.k.release(n + begin)
    s = scores(problem, shared, s, place, begin, g, False)
    p, alpha, m, l = softmax.start(s, problem.unit, form)
    by_product: gl.constexpr = form == softmax.FIXED_MAX and plan.ones
    if form == softmax.FIXED_MAX and not by_product:
        p, used = softmax.rounded(p, q[0].dtype)
    else:
        used = accumulator(64, 8)
    state = accumulator(64, shared.v.wait(n + begin).shape[1]), p, alpha, m, l, used

    rest = begin + 1
    if form != softmax.EXACT_MAX and not problem.early:
        rest = plain_until(rest, first_whole, gl.minimum(whole, end))
        for t in range(begin + 1, rest):
            state = step(problem, shared, place, q, state, n, t, turn, g, True, form, by_product)
    for t in range(rest, end):
        state = step(problem, shared, place, q, state, n, t, turn, g, False, form, by_product)

    acc, p, alpha, m, l, used = state
    left, last = operand(p, q[0].dtype, acc), n + end - 1
    acc_soon = mma(left, shared.v.tile(last), softmax.rescale(acc, alpha, form), is_async=True)
    shared.q.release(mine)
    if by_product:
        used = mma_wait(0, deps=[sum_by_product(shared, left, used)])
    acc, left = mma_wait(0, deps=[acc_soon, left])
    shared.v.release(last)
    for t in range(end, job.steps):
        shared.k.skip(n + t)
        shared.v.skip(n + t)
    return acc, m, l, used


@gluon.jit
def one_job(problem, shared, O, LSE, card, n, done, g: gl.constexpr, form: gl.constexpr):
    """Write `o` and `lse`, and return whether each row stayed in range."""
    job, like = shared.cards.job(card), accumulator(64, problem.plan.block_k)
    if problem.extras.SINKS is not None:
        rows = job.row + 64 * g + row_numbers(like)
        sink = sinks.load(problem.extras, job.batch, job.head, job.start + rows, rows < job.length)
    acc, m, l, used = attend(problem, shared, card, n, done, g, form)

    job = shared.cards.job(card)
    i = job.row + 64 * g
    rows = i + row_numbers(like)
    if problem.tiling.lists.LISTS is None:
        first, stop = problem.tiling.seen_by(job, rows)
        fully_masked = first >= stop
    else:
        fully_masked = softmax.saw_nothing(m, problem.unit)
    factor, lse, in_range = softmax.finish(acc, m, l, used, fully_masked, problem.late, form)
    if problem.extras.SINKS is not None:
        share, lse, _ = sinks.absorb(sink, lse, 0.0)
        factor *= share
    head_start = (job.batch * problem.tiling.heads + job.head).to(gl.int64) * problem.tiling.n_rows
    gl.store(LSE + head_start + job.start + rows, lse, mask=rows < job.length)
    o = pieces(softmax.times(acc, factor).to(O.dtype), O.block_shape[-1])
    for piece in gl.static_range(len(o)):
        at = corner(O, own(job), job.head, i, piece * O.block_shape[-1])
        send(o[piece], shared.o.index(g), O, at)
    return in_range, job.steps


@gluon.jit
def consumer(problem, shared, O, LSE, g: gl.constexpr):
    """Warp group `g`: four warps, which the tensor cores treat as one."""
    n, done = 0, 0
    overflowed = gl.zeros_like(row_numbers(accumulator(64, problem.plan.block_k)))
    fast: gl.constexpr = softmax.FIXED_MAX if problem.plan.fixed_max else softmax.RUNNING_MAX
    for attempt in gl.static_range(2):
        while shared.cards.wait(done + attempt):
            if attempt == 1:
                await_copies_out()  # or a first attempt could land on top of the second
            in_range, steps = one_job(
                problem, shared, O, LSE, done + attempt, n, done, g,
                softmax.EXACT_MAX if attempt else fast,
            )  # fmt: skip
            shared.cards.release(done + attempt)
            overflowed |= gl.where(in_range, 0, overflow.bit(done))
            n, done = n + steps, done + 1
        if attempt == 0:
            shared.cards.release(done)
            overflow.post(shared.flags, g, overflowed)
    tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit(do_not_specialize=(*SIZES, "group"))
def forward_kernel(
    Q, K, V, O, LSE, extras, scale, group, plan: gl.constexpr, panels: gl.constexpr,
    DRAWN, tickets, tiles, paired, abreast, spare,
    heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count, ORDER,
    LISTS, batch_step, head_step, length, BITS,
):  # fmt: skip
    schedule = Schedule(DRAWN, tickets, tiles, paired, abreast, spare)
    tiling = Tiling(
        heads, n_rows, n_columns, left, right, STARTS, OTHER_STARTS, count,
        masks.Lists(LISTS, batch_step, head_step, length, BITS), ORDER,
        plan.block_q, plan.block_k, False,
    )  # fmt: skip
    early: gl.constexpr = extras.softcap is not None or extras.SLOPES is not None
    late = gl.to_tensor(1.0) if early else scale
    problem = Problem(tiling, extras, scale, late, late * (1 / softmax.LN_2), early, plan)
    shared = Shared(
        new_cards(readers=plan.groups),
        ring_for(Q, plan.q_stages * plan.groups, 1, 1, panels),
        ring_for(K, plan.stages, 1, plan.groups, panels),
        ring_for(V, plan.stages, 1, plan.groups),
        buffers(O, plan.groups),
        barriers(plan.groups, 1),
        overflow.new_flags(plan.groups),
        ones_for(plan, Q.dtype),
    )
    # Warp specialization. Each partition after the first names its warps and registers per thread.
    if plan.groups == 2:
        gl.warp_specialize([
            (consumer, (problem, shared, O, LSE, gl.constexpr(0))),
            (consumer, (problem, shared, O, LSE, gl.constexpr(1))),
            (loader, (problem, shared, schedule, Q, K, V, group)),
        ], [4, 1], [240, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (consumer, (problem, shared, O, LSE, gl.constexpr(0))),
            (consumer, (problem, shared, O, LSE, gl.constexpr(1))),
            (consumer, (problem, shared, O, LSE, gl.constexpr(2))),
            (consumer, (problem, shared, O, LSE, gl.constexpr(3))),
            (loader, (problem, shared, schedule, Q, K, V, group)),
        ], [4, 4, 4, 1], [112, 112, 112, 32])  # fmt: skip
    shared.cards.ring.close()
    shared.q.close()
    shared.k.close()
    shared.v.close()
    shared.flags.close()
    retire(shared.turns)
