"""The backward kernel: a loader, and two warp groups that each keep 64 keys.

A program takes one tile of 128 keys after another, and walks through the queries that see it. It
makes all three gradients from one pass, with five products where two kernels take seven. dK and dV
stay in registers. dQ belongs to no one program, so each adds its share to float32 sums in global
memory, in whatever order they come: the last bits of dQ can differ from run to run.

Tiles of `s`, `p` and `ds` are transposed, keys down and queries across, as in lesson 09.

dQ needs the `ds` of both warp groups. If each waits for the other's at every step, they move as
one, and the tensor cores idle while both take exponentials. So at head dimension 128 they are
`lagging`: each step makes the dQ of the step before, and the two drift apart. At 64 a step takes
twice the queries, and there are no registers to spare for that.

A weight's exponent is one fused instruction, `s * unit - lse` in base 2, whose two sides were
rounded differently. With scores in the millions that is off by 1 or more. So if any row's `lse` is
huge, the whole call takes a slower loop, which rounds each score as the forward pass rounded `m`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels.hopper.compat import no_hoist, record
from flashlab.kernels.hopper.layouts import (
    accumulator,
    as_held,
    left_of,
    operand,
    product,
    product_layout,
    row_numbers,
)
from flashlab.kernels.hopper.ring import Ring, buffers, matrix, ring_of, send
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.hopper.softmax import HUGE
from flashlab.kernels.variants.scores import LOG2_E


@record
class Problem:
    schedule: Schedule  # over tiles of keys, and owners: key heads, or copies of them
    group: gl.tensor  # query heads for each owner
    copies: gl.tensor  # owners for each key head
    steps: gl.tensor  # tiles of queries in a head
    n_k: gl.tensor
    diagonal: gl.tensor  # query i sees the keys up to i + diagonal
    scale: gl.tensor
    huge: gl.tensor  # 1 if any row's lse is, and otherwise 0
    block_q: gl.constexpr
    lagging: gl.constexpr

    @gluon.jit
    def tile(self, r):
        """Round `r`'s `(batch, owner, first key, first step)`. A negative key means none."""
        batch, owner, rank = self.schedule.tile(r)
        first = gl.maximum(128 * rank - self.diagonal, 0) // self.block_q
        return batch, owner, 128 * rank, gl.minimum(first, self.steps - 1)

    @gluon.jit
    def first_whole(self, j, first):
        """The first step that needs no mask for the 64 keys from `j`."""
        whole = gl.cdiv(gl.maximum(j + 63 - self.diagonal, 0), self.block_q)
        whole = gl.minimum(gl.maximum(whole, first), self.steps)
        return gl.where(j + 64 > self.n_k, self.steps, whole)

    @gluon.jit
    def block(self, batch, head, t):
        """Where a tile of queries is in STATS and SUMS."""
        return (batch * self.schedule.heads * self.group + head) * self.steps + t

    @gluon.jit
    def apply_mask(self, p, i, j):
        keys = j + row_numbers(p)
        first = gl.where(keys < self.n_k, keys - self.diagonal - i, self.block_q)
        return gl.where(left_of(p, first), 0.0, p)


@record
class Shared:
    k: Ring
    v: Ring  # beside k
    q: Ring
    do: Ring  # beside q, as are the next two
    base: Ring  # lse: in base 2, unless it is huge
    delta: Ring
    ds: Ring  # from both warp groups, to both
    out: gl.shared_memory_descriptor  # a buffer for each warp group


@gluon.jit
def loader(problem, shared, Q, K, V, DO, STATS):
    """One warp, which only issues TMA copies."""
    block_q: gl.constexpr = problem.block_q
    n, done = 0, 0  # query tiles so far, key tiles so far
    for r in range(problem.schedule.rounds()):
        batch, owner, j, first = problem.tile(r)
        if j >= 0:
            shared.k.fetch(done, K, [batch, owner // problem.copies, j, 0])
            shared.v.fetch(done, V, [batch, owner // problem.copies, j, 0])
            for head in range(owner * problem.group, (owner + 1) * problem.group):
                for t in range(first, problem.steps):
                    stats = problem.block(batch, head, t) * 3 * block_q
                    shared.q.fetch(n, Q, [batch, head, t * block_q, 0])
                    shared.do.fetch(n, DO, [batch, head, t * block_q, 0])
                    shared.base.fetch(n, STATS, [stats + (1 + problem.huge) * block_q])
                    shared.delta.fetch(n, STATS, [stats])
                    n += 1
            done += 1


@gluon.jit
def share_of_dq(ds, k, g: gl.constexpr):
    """Warp group `g`'s 64 by 64 entries of `ds.T @ k`: half of the columns, or half of the rows."""
    if k.shape[1] == 128:
        return product(ds.permute((1, 0)), k.slice(64 * g, 64, dim=1))
    else:
        return product(ds.slice(64 * g, 64, dim=1).permute((1, 0)), k)


@gluon.jit
def add_to_sums(SUMS, block, dq, g: gl.constexpr):
    dq, places = as_held(dq)
    gl.atomic_add(SUMS + (2 * block + g).to(gl.int64) * 64 * 64 + places, dq, sem="relaxed")


@gluon.jit
def share_ds(shared, ds, n, g: gl.constexpr):
    """No claim is needed. Whoever has waited for a tile knows that both have finished the step
    before it, and the ring is long enough for that to clear this slot."""
    shared.ds.tile(n).slice(64 * g, 64).store(ds)
    shared.ds.publish(n)


@gluon.jit
def step(
    problem, shared, SUMS, block, dk, dv, n, i, j,
    g: gl.constexpr, edge: gl.constexpr, exact: gl.constexpr,
):  # fmt: skip
    """The queries from `i` against this warp group's keys. `block` is where this step's dQ goes."""
    # Left alone, the compiler keeps 24 addresses within k and v all through the loop, and spills.
    slot = no_hoist(0)  # their ring has only the one
    k, v = matrix(shared.k.slots.index(slot)), matrix(shared.v.slots.index(slot))
    q, do = shared.q.wait(n), shared.do.tile(n)
    across: gl.constexpr = gl.SliceLayout(0, product_layout(problem.block_q))

    s_soon = product(k.slice(64 * g, 64), q.permute((1, 0)))
    dp_soon = product(v.slice(64 * g, 64), do.permute((1, 0)))
    base = shared.base.tile(n).load(across)[None, :]
    s = mma_wait(1, deps=[s_soon])
    if exact:  # adding 0 keeps the product from being fused with the subtraction
        p = gl.exp2(gl.minimum(gl.fma(s, problem.scale, 0.0) - base, 0.0) * LOG2_E)
    else:
        p = gl.exp2(s * (problem.scale * LOG2_E) - base)
    if edge:
        p = problem.apply_mask(p, i, j)
    if problem.lagging:
        both = shared.ds.wait(n - 1)  # tile -1 is on the lap before the first, so that is no wait
    delta = shared.delta.tile(n).load(across)[None, :]
    dp, p = mma_wait(0, deps=[dp_soon, p])
    ds, p = (p * (dp - delta)).to(q.dtype), operand(p, q.dtype, dv)

    dv_soon, left = mma(p, do, dv, is_async=True), operand(ds, q.dtype, dk)
    if not problem.lagging:
        share_ds(shared, ds, n, g)
        both = shared.ds.wait(n)
    dq_soon = share_of_dq(both, k, g)
    dk_soon = mma(left, q, dk, is_async=True)
    if problem.lagging:
        share_ds(shared, ds, n, g)

    dq, dv, p = mma_wait(1, deps=[dq_soon, dv_soon, p])
    if not problem.lagging or block >= 0:  # a first step has none before it, and its dq is noise
        add_to_sums(SUMS, block, dq, g)
    dk, left = mma_wait(0, deps=[dk_soon, left])
    shared.q.release(n)
    return dk, dv


@gluon.jit
def consumer(problem, shared, SUMS, DK, DV, g: gl.constexpr):
    """Warp group `g`: four warps, which the tensor cores treat as one."""
    if problem.huge:
        all_tiles(problem, shared, SUMS, DK, DV, g, True)
    else:
        all_tiles(problem, shared, SUMS, DK, DV, g, False)


@gluon.jit
def all_tiles(problem, shared, SUMS, DK, DV, g: gl.constexpr, exact: gl.constexpr):
    d: gl.constexpr = DK.block_type.shape[3]
    n, done = 0, 0
    for r in range(problem.schedule.rounds()):
        batch, owner, j, first = problem.tile(r)
        if j >= 0:
            j += 64 * g
            whole = problem.steps if exact else problem.first_whole(j, first)
            dk, dv = accumulator(64, d), accumulator(64, d)
            k, before = shared.k.wait(done), gl.to_tensor(-1)
            for head in range(owner * problem.group, (owner + 1) * problem.group):
                for part in gl.static_range(2 - exact):  # a loop with the mask, and one without
                    for t in range(whole if part else first, problem.steps if part else whole):
                        block = problem.block(batch, head, t)
                        dk, dv = step(
                            problem, shared, SUMS, before if problem.lagging else block, dk, dv,
                            n, t * problem.block_q, j, g, part == 0, exact,
                        )  # fmt: skip
                        n, before = n + 1, block
            if problem.lagging:
                dq = mma_wait(0, deps=[share_of_dq(shared.ds.wait(n - 1), k, g)])
                add_to_sums(SUMS, before, dq, g)
            shared.k.release(done)
            done += 1
            send(dv, shared.out.index(g), DV, [batch, owner, j, 0])
            send(dk * problem.scale, shared.out.index(g), DK, [batch, owner, j, 0])
    tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit
def any_huge(LARGEST, blocks):
    places = gl.arange(0, 4096, gl.BlockedLayout([1], [32], [4], [0]))
    found = gl.zeros_like(places)
    for start in range(0, blocks, 4096):
        found |= gl.load(LARGEST + gl.minimum(start + places, blocks - 1)) >= HUGE
    return gl.max(found)


SIZES = "jobs", "heads", "tiles", "paired", "group", "copies", "steps", "blocks", "n_k", "diagonal"


@gluon.jit(do_not_specialize=SIZES)
def backward_kernel(
    Q, K, V, DO, STATS, LARGEST, SUMS, DK, DV, scale,
    jobs, heads, tiles, paired, group, copies, steps, blocks, n_k, diagonal,
):  # fmt: skip
    block_q: gl.constexpr = Q.block_type.shape[2]
    lagging: gl.constexpr = block_q == 64
    schedule, huge = Schedule(jobs, heads, tiles, paired), any_huge(LARGEST, blocks)
    problem = Problem(schedule, group, copies, steps, n_k, diagonal, scale, huge, block_q, lagging)
    k = ring_of(buffers(K, 1), writers=2, readers=2)
    q = ring_of(buffers(Q, 2), writers=4, readers=2)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    ds = gl.allocate_shared_memory(Q.dtype, [4 if lagging else 2, 128, block_q], swizzled)
    shared = Shared(
        k, k.beside(V), q, q.beside(DO), q.beside(STATS), q.beside(STATS),
        ring_of(ds, writers=2, readers=2), buffers(DK, 2),
    )  # fmt: skip
    # Warp specialization. Each partition after the first names its warps and registers per thread.
    gl.warp_specialize([
        (consumer, (problem, shared, SUMS, DK, DV, gl.constexpr(0))),
        (consumer, (problem, shared, SUMS, DK, DV, gl.constexpr(1))),
        (loader, (problem, shared, Q, K, V, DO, STATS)),
    ], [4, 1], [240, 24])  # fmt: skip
    shared.k.close()
    shared.q.close()
    shared.ds.close()
