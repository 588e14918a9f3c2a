"""One step of the backward kernel: a tile of queries, against the keys of the program's job.

Tiles of `s`, `p` and `ds` are transposed, keys down and queries across, as in lesson 09. A thread
has 240 registers, and what is `kept` in them, dV and then dK's panels, decides the rest:

    step         up to head dimension 128. Each warp group has 64 keys of its own.
    lean_step    the same at 192, where so little is left that it does one thing at a time
    split_step   at 256. Both have the same 64 keys. One makes `p` and dV, the other `ds` and dK.

dQ needs a `ds` from the other warp group. If each waits for that at every step, they move as one,
and the tensor cores idle while both take exponentials. So where there is room they are `lagging`:
each step makes the dQ of the step before, and the two drift apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels.hopper.compat import no_hoist
from flashlab.kernels.hopper.layouts import (
    HELD,
    as_held,
    as_product,
    column_numbers,
    dots,
    joined,
    operand,
    pieces,
    product,
    product_layout,
    row_numbers,
)
from flashlab.kernels.variants.band import Band
from flashlab.kernels.variants.scores import LOG2_E, score_mod


@gluon.jit
def by_query(numbers):
    """From shared memory, one for each column of a product."""
    return numbers.load(gl.SliceLayout(0, product_layout(numbers.shape[0])))[None, :]


@gluon.jit
def weights(problem, shared, s, base, place, j: gl.constexpr, plain: gl.constexpr):
    """`p` from the products of the job's keys from `j` on, and its derivative by those.

    An exponent is one fused instruction, `s * unit - lse` in base 2, whose two sides were rounded
    differently. With scores in the millions that is off by 1 or more. So if any row's `lse` is
    huge, each score is first rounded as the forward pass rounded `m`.
    """
    card, at, first_whole, whole = place
    late, gain = problem.scale, 1.0
    if problem.early:
        job = shared.cards.job(card)
        head, sequence = job.head * problem.group + at % problem.group, job.batch + job.sequence
        rows = problem.tiling.column(job, at // problem.group) + column_numbers(s)[None, :]
        cols = job.row + j + row_numbers(s)[:, None]
        band = Band(job.other_length, job.length, None, None)
        s, gain = score_mod(s, late, problem.extras, sequence, head, rows, cols, band, True)
        late = 1.0
    if (
        not plain and problem.huge
    ):  # adding 0 keeps the product from being fused with the subtraction
        power = gl.minimum(gl.fma(s, late, 0.0) - base, 0.0) * LOG2_E
    else:
        power = s * (late * LOG2_E) - base
    if not plain and (at < first_whole) | (at >= whole):
        job = shared.cards.job(card)
        power = problem.tiling.masked(power, job, job.row + j, at // problem.group)
    p = gl.exp2(power)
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
def store_ds(shared, ds, n, g: gl.constexpr):
    """No claim is needed. Whoever has waited for a tile knows that both have finished the step
    before it, and the ring is long enough for that to clear this slot."""
    shared.ds.tile(n).slice(64 * g, 64).store(ds)


@gluon.jit
def ds_before(shared, n):
    """Tile `n - 1`. Two laps change nothing, and for tile -1 a new barrier does not wait."""
    return shared.ds.wait(n - 1 + 2 * shared.ds.stages)


@gluon.jit
def start_dp(v, do, part: gl.constexpr, width: gl.constexpr):
    """dP for some of the queries. Made in two parts, it takes half of the registers."""
    return product(v, do.slice(part * width, width).permute((1, 0)))


@gluon.jit
def finish_ds(shared, n, slope, dp_soon, part: gl.constexpr, running: gl.constexpr):
    """That part of `ds`, while this many later products are still `running`."""
    width: gl.constexpr = slope.shape[1]
    delta = by_query(shared.delta.tile(n).slice(part * width, width))
    slope = gl.convert_layout(slope, product_layout(width), assert_trivial=True)
    dp, slope = mma_wait(running, deps=[dp_soon, slope])
    return (slope * (dp - delta)).to(shared.ds.slots.dtype)


@gluon.jit
def take(problem, shared, kept, n, place, sent, g: gl.constexpr, plain: gl.constexpr):
    """One step, on the rings' tile `n`. A `plain` one is known to need no mask.

    `place` has the job's card, the number of this step in it, and which of its steps are whole.
    """
    if problem.plan.split:
        return split_step(problem, shared, kept, n, place, sent, g, plain)
    elif problem.plan.lagging:
        return step(problem, shared, kept, n, place, sent, g, plain)
    else:
        return lean_step(problem, shared, kept, n, place, sent, g, plain)


@gluon.jit
def step(problem, shared, kept, n, place, sent, g: gl.constexpr, plain: gl.constexpr):
    dv, dk = kept
    # Left alone, the compiler keeps 24 addresses within k and v all through the loop, and spills.
    only = no_hoist(0)
    k, v = shared.k.panels_in(only), shared.v.panels_in(only + g)[0]
    q, do = shared.q.wait(n), shared.do.tile(n)
    base = by_query(shared.base.tile(n))  # first, since these products keep shared memory busy
    s_soon, dp_soon = product(k[0].slice(64 * g, 64), q.permute((1, 0))), start_dp(v, do, 0, 64)
    wide: gl.constexpr = problem.plan.block_q > 64
    if problem.early or wide:  # unless its registers are needed meanwhile
        base = by_query(shared.base.tile(n))
    p, slope = weights(problem, shared, mma_wait(1, deps=[s_soon]), base, place, 64 * g, plain)
    before = ds_before(shared, n)

    p, slopes = operand(p, q.dtype, dv), pieces(slope, 64)
    dv_soon = mma(p, do, dv, is_async=True)
    ds = (finish_ds(shared, n, slopes[0], dp_soon, 0, 1),)
    if len(slopes) == 2:
        ds += (finish_ds(shared, n, slopes[1], start_dp(v, do, 1, 64), 1, 0),)
    ds = joined(ds)
    store_ds(shared, ds, n, g)
    if wide:
        shared.ds.publish(n)
    dq_soon, left = share_of_dq(before, k, g), operand(ds, q.dtype, dk)
    dk_soon = mma(left, q, dk, is_async=True)
    if not wide:  # each of the two places was measured to be the faster for its tile
        shared.ds.publish(n)

    dq, dv, p = mma_wait(1, deps=[dq_soon, dv_soon, p])
    if place[1] > 0:  # a first step has none before it, and its dq is noise
        sent = shared.outbox.put_share(dq, sent, g)
    dk, left = mma_wait(0, deps=[dk_soon, left])
    shared.q.release(n)
    return (dv, dk), sent


@gluon.jit
def lean_step(problem, shared, kept, n, place, sent, g: gl.constexpr, plain: gl.constexpr):
    only = no_hoist(0)
    k, v = shared.k.panels_in(only), shared.v.panels_in(only + g)[0]
    shared.q.wait(n)
    q, do = shared.q.panels(n), shared.do.tile(n)
    s = mma_wait(0, deps=[dots([panel.slice(64 * g, 64) for panel in k], q)])
    p, slope = weights(problem, shared, s, by_query(shared.base.tile(n)), place, 64 * g, plain)
    ps, slopes, rounded, ds = pieces(p, 32), pieces(slope, 32), (), ()
    for part in gl.static_range(2):
        ds += (finish_ds(shared, n, slopes[part], start_dp(v, do, part, 32), part, 0),)
        rounded += (ps[part].to(do.dtype),)
    ds = joined(ds)
    store_ds(shared, ds, n, g)
    shared.ds.publish(n)

    soon = add_products(joined(rounded), (do,), kept[:1]) + add_products(ds, q, kept[1:])
    kept = [mma_wait(0, deps=[each]) for each in soon]
    shared.q.release(n)
    both = shared.ds.wait(n)
    for share in gl.static_range(g, len(k), 2):
        sent = shared.outbox.put_share(mma_wait(0, deps=[share_of_dq(both, k, share)]), sent, g)
    return kept, sent


@gluon.jit
def add_products(x, panels, sums):
    """Start adding `x @ panel` to the sum for each panel."""
    left, soon = operand(x, panels[0].dtype, sums[0]), ()
    for i in gl.static_range(len(sums)):
        soon += (mma(left, panels[i], sums[i], is_async=True),)
    return soon


@gluon.jit
def split_step(problem, shared, kept, n, place, sent, g: gl.constexpr, plain: gl.constexpr):
    """Neither `p` nor `ds` needs a claim, since each is made only once the other has come."""
    only = no_hoist(0)
    k, before = shared.k.panels_in(only), ds_before(shared, n)
    dq_soon = share_of_dq(before, k, g)
    shared.q.wait(n)
    q = shared.q.panels(n)
    if g == 0:
        x_soon = dots(k, q)
    else:
        x_soon = start_dp(shared.v.panels_in(only)[0], shared.do.wait(n), 0, 64)
    dq = mma_wait(len(k) if g == 0 else 1, deps=[dq_soon])
    if place[1] > 0:
        sent = shared.outbox.put_share(dq, sent, g)

    x = mma_wait(0, deps=[x_soon])
    if g == 0:
        base = by_query(shared.base.tile(n))
        shared.q.release(n)
        p, slope = weights(problem, shared, x, base, place, 0, plain)
        shared.p.tile(n).store(as_held(slope))
        shared.p.publish(n)
        soon = add_products(p, (shared.do.wait(n),), kept)
    else:
        shared.do.release(n)
        x -= by_query(shared.delta.tile(n))
        ds = (as_product(shared.p.wait(n).load(HELD)) * x).to(before.dtype)
        store_ds(shared, ds, n, 0)
        shared.ds.publish(n)
        soon = add_products(ds, q, kept)
    dq_soon = share_of_dq(before, k, g + 2)
    kept = [mma_wait(1, deps=[each]) for each in soon]
    if g == 0:
        shared.do.release(n)
    else:
        shared.q.release(n)
    dq = mma_wait(0, deps=[dq_soon])
    if place[1] > 0:
        sent = shared.outbox.put_share(dq, sent, g)
    return kept, sent
