"""What the backward kernel's two computing warp groups do.

Tiles of `s`, `p` and `ds` are transposed, keys down and queries across, as in lesson 09.

Up to head dimension 128, each warp group keeps dK and dV for 64 keys of its own. A *wide* head's
would not fit in its registers. So there both take the same 64 keys: one makes `p` and keeps dV, and
the other makes `ds` and keeps dK.

Either way dQ needs a `ds` from the other warp group. If each waits for that at every step, they
move as one, and the tensor cores idle while both take exponentials. So they are `lagging`: each
step makes the dQ of the step before, and the two drift apart. At head dimension 64 a step takes
twice the queries, and there are no registers to spare for that.

A weight's exponent is one fused instruction, `s * unit - lse` in base 2, whose two sides were
rounded differently. With scores in the millions that is off by 1 or more. So if any row's `lse` is
huge, the whole call takes an `exact` loop, which rounds each score as the forward pass rounded `m`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels.hopper.compat import no_hoist
from flashlab.kernels.hopper.layouts import (
    HELD,
    accumulator,
    as_held,
    as_product,
    column_numbers,
    dots,
    operand,
    product,
    row_numbers,
)
from flashlab.kernels.variants.band import Band
from flashlab.kernels.variants.scores import LOG2_E, score_mod


@gluon.jit
def by_query(ring, n, x):
    """A number for each column of `x`."""
    return ring.tile(n).load(gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def weights(problem, job, s, base, j, at, limits, edge: gl.constexpr, exact: gl.constexpr):
    """`(p, gain)` from the products of the keys from `j`. `at` counts the job's steps by head."""
    late, gain = problem.scale, 1.0
    if problem.extras.softcap is not None or problem.extras.SLOPES is not None:
        head = job.head * problem.group + at % problem.group
        rows = problem.tiling.column(job, at // problem.group) + column_numbers(s)[None, :]
        band, sequence = Band(job.other_length, job.length, None, None), job.batch + job.sequence
        cols = j + row_numbers(s)[:, None]
        s, gain = score_mod(s, problem.scale, problem.extras, sequence, head, rows, cols, band, True)
        late = 1.0
    if exact:  # adding 0 keeps the product from being fused with the subtraction
        p = gl.exp2(gl.minimum(gl.fma(s, late, 0.0) - base, 0.0) * LOG2_E)
    else:
        p = gl.exp2(s * (late * LOG2_E) - base)
    if edge:
        p = problem.tiling.shown(p, limits, 0.0)
    return p, p * gain


@gluon.jit
def share_of_dq(ds, k, share: gl.constexpr):
    """Start 64 by 64 entries of `ds.T @ k`: some of its columns, or half of its rows."""
    if len(k) > 1:
        return product(ds.permute((1, 0)), k[share])
    elif k[0].shape[1] == 128:
        return product(ds.permute((1, 0)), k[0].slice(64 * share, 64, dim=1))
    else:
        return product(ds.slice(64 * share, 64, dim=1).permute((1, 0)), k[0])


@gluon.jit
def share_ds(shared, ds, n, g: gl.constexpr):
    """No claim is needed. Whoever has waited for a tile knows that both have finished the step
    before it, and the ring is long enough for that to clear this slot."""
    shared.ds.tile(n).slice(64 * g, 64).store(ds)
    shared.ds.publish(n)


@gluon.jit
def step(
    problem, shared, job, kept, n, at, sent,
    g: gl.constexpr, edge: gl.constexpr, exact: gl.constexpr,
):  # fmt: skip
    """The rings' tile `n` of queries, against this warp group's keys."""
    lagging: gl.constexpr = problem.plan.lagging
    dk, dv = kept
    j, like, limits = job.row + 64 * g, accumulator(64, problem.plan.block_q), ()
    if edge:
        limits = problem.tiling.edge(job, j, at // problem.group, like)
    # Left alone, the compiler keeps 24 addresses within k and v all through the loop, and spills.
    only = no_hoist(0)  # their ring has one slot
    k, v = shared.k.panels_in(only), shared.v.panels_in(only)[0]
    q, do = shared.q.wait(n), shared.do.tile(n)

    s_soon = product(k[0].slice(64 * g, 64), q.permute((1, 0)))
    dp_soon = product(v.slice(64 * g, 64), do.permute((1, 0)))
    base = by_query(shared.base, n, like)
    s = mma_wait(1, deps=[s_soon])
    p, slope = weights(problem, job, s, base, j, at, limits, edge, exact)
    if lagging:
        both = shared.ds.wait(n - 1)  # tile -1 is on the lap before the first, so that is no wait
    delta = by_query(shared.delta, n, like)
    dp, slope = mma_wait(0, deps=[dp_soon, slope])
    ds, p = (slope * (dp - delta)).to(q.dtype), operand(p, q.dtype, dv)

    dv_soon, left = mma(p, do, dv, is_async=True), operand(ds, q.dtype, dk)
    if not lagging:
        share_ds(shared, ds, n, g)
        both = shared.ds.wait(n)
    dq_soon = share_of_dq(both, k, g)
    dk_soon = mma(left, q, dk, is_async=True)
    if lagging:
        share_ds(shared, ds, n, g)

    dq, dv, p = mma_wait(1, deps=[dq_soon, dv_soon, p])
    if not lagging or at > 0:  # a first step has none before it, and its dq is noise
        sent = shared.outbox.put_share(dq, sent, g)
    dk, left = mma_wait(0, deps=[dk_soon, left])
    shared.q.release(n)
    return (dk, dv), sent


@gluon.jit
def wide_step(
    problem, shared, job, kept, n, at, sent,
    g: gl.constexpr, edge: gl.constexpr, exact: gl.constexpr,
):  # fmt: skip
    """The same for a wide head. Neither `p` nor `ds` needs a claim: each waits for the other."""
    like, limits, only = accumulator(64, 64), (), no_hoist(0)
    if edge:
        limits = problem.tiling.edge(job, job.row, at // problem.group, like)
    k, before = shared.k.panels_in(only), shared.ds.wait(n - 1)
    dq_soon = share_of_dq(before, k, g)
    shared.q.wait(n)
    q = shared.q.panels(n)
    if g == 0:
        x_soon = dots(k, q)
    else:
        x_soon = product(shared.v.panels_in(only)[0], shared.do.wait(n).permute((1, 0)))
    dq = mma_wait(len(k) if g == 0 else 1, deps=[dq_soon])
    if at > 0:
        sent = shared.outbox.put_share(dq, sent, g)

    x = mma_wait(0, deps=[x_soon])
    if g == 0:
        base = by_query(shared.base, n, like)
        shared.q.release(n)
        x, slope = weights(problem, job, x, base, job.row, at, limits, edge, exact)
        shared.p.tile(n).store(as_held(slope))
        shared.p.publish(n)
        right = (shared.do.wait(n),)
    else:
        shared.do.release(n)
        x -= by_query(shared.delta, n, like)
        x = (as_product(shared.p.wait(n).load(HELD)) * x).to(before.dtype)
        share_ds(shared, x, n, 0)
        right = q
    left, soon = operand(x, before.dtype, kept[0]), ()
    for part in gl.static_range(len(kept)):
        soon += (mma(left, right[part], kept[part], is_async=True),)
    more: gl.constexpr = g + 2 < len(k)
    if more:
        dq_soon = share_of_dq(before, k, g + 2)
    finished = ()
    for part in gl.static_range(len(kept)):
        done, left = mma_wait(more, deps=[soon[part], left])
        finished += (done,)
    if g == 0:
        shared.do.release(n)
    else:
        shared.q.release(n)
    if more:
        dq = mma_wait(0, deps=[dq_soon])
        if at > 0:
            sent = shared.outbox.put_share(dq, sent, g)
    return finished, sent


@gluon.jit
def walk(
    problem, shared, job, kept, n, sent, first, stop,
    g: gl.constexpr, edge: gl.constexpr, exact: gl.constexpr,
):  # fmt: skip
    """Some of a job's steps, each for every query head. Its first is the rings' tile `n`."""
    for at in range(first * problem.group, stop * problem.group):
        if problem.plan.wide:
            kept, sent = wide_step(problem, shared, job, kept, n + at, at, sent, g, edge, exact)
        else:
            kept, sent = step(problem, shared, job, kept, n + at, at, sent, g, edge, exact)
    return kept, sent


@gluon.jit
def all_jobs(problem, shared, DK, DV, g: gl.constexpr, exact: gl.constexpr):
    plan: gl.constexpr = problem.plan
    shares: gl.constexpr = plan.shares
    n, done, sent = 0, 0, 0
    while shared.cards.wait(done):
        job = shared.cards.job(done)
        if not plan.wide:
            kept = accumulator(64, plan.d), accumulator(64, plan.d_v)
        elif g == 0:
            kept = (accumulator(64, plan.d_v),)
        else:
            kept = [accumulator(64, 64) for _ in shared.k.panels(done)]
        shared.k.wait(done)
        stop = 0
        if plan.wide and g == 1:  # `p` comes masked
            stop = job.steps
            kept, sent = walk(problem, shared, job, kept, n, sent, 0, stop, g, False, exact)
        else:
            if not exact:
                first, stop = problem.tiling.whole_steps(job, job.row + 64 * g)
                if problem.tiling.right is not None and problem.tiling.lists.LISTS is None:
                    kept, sent = walk(problem, shared, job, kept, n, sent, 0, first, g, True, False)
                kept, sent = walk(problem, shared, job, kept, n, sent, first, stop, g, False, False)
            kept, sent = walk(problem, shared, job, kept, n, sent, stop, job.steps, g, True, exact)
        n += job.steps * problem.group
        if plan.lagging and job.steps > 0:
            ds, k = shared.ds.wait(n - 1), shared.k.panels(done)
            for share in gl.static_range(g, shares, 2):
                dq = mma_wait(0, deps=[share_of_dq(ds, k, share)])
                sent = shared.outbox.put_share(dq, sent, g)
        shared.k.release(done)
        shared.cards.release(done)
        done += 1

        if not plan.wide:
            sent = shared.outbox.put((kept[1],), DV, sent, g)
            sent = shared.outbox.put((kept[0] * problem.scale,), DK, sent, g)
        elif g == 0:
            sent = shared.outbox.put(kept, DV, sent, g)
        else:
            sent = shared.outbox.put([part * problem.scale for part in kept], DK, sent, g)
