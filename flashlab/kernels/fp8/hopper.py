"""The FP8 forward pass for an H100, from the parts in `kernels/hopper/`. It rounds as `forward.py`.

That kernel gives a program 64 queries, and at FP8's speed the L2 cache cannot bring it keys fast
enough. Here two warp groups share each tile that a loader brings.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from flashlab.kernels import runtime
from flashlab.kernels.fp8 import weights
from flashlab.kernels.fp8.quantize import BLOCK, Quantized, interleave_keys
from flashlab.kernels.hopper.compat import record
from flashlab.kernels.hopper.jobs import SIZES, Cards, Tiling, new_cards
from flashlab.kernels.hopper.layouts import (
    accumulator,
    column_numbers,
    joined,
    operand,
    thread_sums,
    product,
    row_numbers,
)
from flashlab.kernels.hopper.passes import describe, registers, shared_out
from flashlab.kernels.hopper.plans import X, ForwardPlan
from flashlab.kernels.hopper.ring import Ring, arrive, barriers, retire, buffers, ring_for, send
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.hopper.softmax import times
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.kernels.variants import masks
from flashlab.kernels.variants.scores import LOG2_E
from flashlab.options import Options

PLAN = ForwardPlan(groups=3, block_k=BLOCK, stages=4)


@record
class Shared:
    cards: Cards
    q: Ring  # each warp group has slots of its own
    k: Ring
    v: Ring  # transposed
    o: gl.shared_memory_descriptor


@gluon.jit
def loader(tiling, shared, schedule, Q, K, V, group):
    groups: gl.constexpr = tiling.rows // 64
    n, done, ticket = 0, 0, schedule.first()
    while ticket < schedule.tickets:
        job = tiling.job(schedule, ticket)
        if job.steps >= 0:
            shared.cards.post(done, job)
            for g in range(groups):
                shared.q.fetch(groups * done + g, Q, (job.batch, job.head, job.row + 64 * g, 0))
            for t in range(job.steps):
                shared.k.fetch(n + t, K, (job.batch, job.head // group, t * tiling.columns, 0))
                shared.v.fetch(n + t, V, (job.batch, job.head // group, 0, t * tiling.columns))
            n, done = n + job.steps, done + 1
        ticket = schedule.after(ticket, False)
    shared.cards.post_end(done)


@gluon.jit
def step(tiling, shared, card, q, scales, state, n, t, g: gl.constexpr, by_column: gl.constexpr):
    acc, m, l = state
    q_unit, K_SCALES, V_SCALES = scales
    block: gl.constexpr = tiling.columns
    K_SCALES, V_SCALES = K_SCALES + t * block, V_SCALES + 2 * t * block
    if not by_column:
        unit, offset, inverse = gl.load(K_SCALES), gl.load(V_SCALES), gl.load(V_SCALES + block)
    s = mma_wait(0, deps=[product(q, shared.k.wait(n + t).permute((1, 0)))])
    shared.k.release(n + t)
    if by_column:
        job, cols = shared.cards.job(card), column_numbers(s)
        power = s * gl.load(K_SCALES + cols)[None, :] * q_unit[:, None]
        power += gl.load(V_SCALES + cols)[None, :]
        p, m_tile = weights.by_column(tiling.masked(power, job, job.row + 64 * g, t))
        l_tile = thread_sums(p * gl.load(V_SCALES + block + cols)[None, :])
    else:
        p, m_tile = weights.shared_scale(s, q_unit * unit, offset)
        l_tile = thread_sums(p) * inverse
    alpha, beta, m = weights.merge(m, m_tile, by_column)
    l = times(l, alpha) + times(l_tile, beta)

    left, v, merged = operand(interleave_keys(p), q.dtype, acc[0]), shared.v.wait(n + t), ()
    for half in gl.static_range(len(acc)):
        pv_soon = product(left, v.slice(64 * half, 64).permute((1, 0)))
        pv, old = mma_wait(0, deps=[pv_soon, times(acc[half], alpha)])
        merged += (old + times(pv, beta),)
    shared.v.release(n + t)
    return merged, m, l


@gluon.jit
def consumer(tiling, shared, tensors, scale, group, g: gl.constexpr):
    O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL = tensors
    block: gl.constexpr = tiling.columns
    groups: gl.constexpr = tiling.rows // 64
    n, done = 0, 0
    while shared.cards.wait(done):
        job = shared.cards.job(done)
        i, head = job.row + 64 * g, (job.batch * tiling.heads + job.head).to(gl.int64)
        rows = i + row_numbers(accumulator(64, block, 8))
        at = head * gl.cdiv(job.length, block) * block + rows
        q_unit = gl.load(Q_SCALES + at, mask=rows < job.length, other=1.0) * (scale * LOG2_E)
        first_key = head // group * gl.cdiv(job.other_length, block) * block
        scales = q_unit, K_SCALES + first_key, V_SCALES + 2 * first_key
        whole = tiling.whole_steps(job, i)[1]
        whole = gl.minimum(whole, gl.load(SHARED_UNTIL + head // group) // block)

        q = shared.q.wait(groups * done + g)
        acc = (accumulator(64, 64, 8),)
        if O.block_shape[-1] == 128:
            acc += acc
        m = gl.full_like(q_unit, float("-inf"))
        state = acc, m, thread_sums(accumulator(64, block, 8))
        for t in range(whole):
            state = step(tiling, shared, done, q, scales, state, n, t, g, False)
        for t in range(whole, job.steps):
            state = step(tiling, shared, done, q, scales, state, n, t, g, True)
        shared.q.release(groups * done + g)

        acc, m, l = state
        job = shared.cards.job(done)
        i, head = job.row + 64 * g, (job.batch * tiling.heads + job.head).to(gl.int64)
        rows = i + row_numbers(accumulator(64, block, 8))
        l = gl.convert_layout(gl.sum(l, 1), m.type.layout)
        l = gl.where(l == 0, 1.0, l)  # a row that saw no key ends with o = 0 and lse = -inf
        gl.store(LSE + head * job.length + rows, (m + gl.log2(l)) * (1 / LOG2_E), rows < job.length)
        o = times(joined(acc), 1 / l).to(O.dtype)
        send(o, shared.o.index(g), O, (job.batch, job.head, i, 0))
        shared.cards.release(done)
        n, done = n + job.steps, done + 1
    tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit(do_not_specialize=(*SIZES, "group"))
def fp8_hopper_kernel(
    Q, K, V, O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL, scale, group, plan: gl.constexpr,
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
    shared = Shared(
        new_cards(readers=plan.groups),
        ring_for(Q, 2 * plan.groups, 1, 1),
        ring_for(K, plan.stages, 1, plan.groups),
        ring_for(V, plan.stages, 1, plan.groups),
        buffers(O, plan.groups),
    )
    tensors = O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL
    gl.warp_specialize([
        (consumer, (tiling, shared, tensors, scale, group, gl.constexpr(0))),
        (consumer, (tiling, shared, tensors, scale, group, gl.constexpr(1))),
        (consumer, (tiling, shared, tensors, scale, group, gl.constexpr(2))),
        (loader, (tiling, shared, schedule, Q, K, V, group)),
    ], [4, 4, 1], [160, 160, 32])  # fmt: skip
    shared.cards.ring.close()
    shared.q.close()
    shared.k.close()
    shared.v.close()


def forward(x: Quantized, q: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """As `forward.forward`."""
    (batch, heads, n_q, _), (_, key_heads, n_k, _) = q.shape, v.shape
    d, d_v, sms = x.q8.shape[3], x.v8.shape[2], runtime.target(q.get_device()).sms
    o = memory.writable(q, v.shape[3], Options())
    lse = q.new_empty((batch, heads, n_q), dtype=torch.float32)
    options = Options(right=0 if causal else None)
    programs, _, work = shared_out(q, heads, n_k, options, PLAN, False, sms)
    launch(
        fp8_hopper_kernel, programs, q, Tiles(PLAN.block_q, BLOCK, 4, 1),
        describe(x.q8, 64, d), describe(x.k8, BLOCK, d), describe(x.v8, d_v, BLOCK),
        describe(o, 64, d_v), lse, x.q_scales, x.k_scales, x.v_scales, x.shared_until, x.scale,
        heads // key_heads, PLAN, *work, maxnreg=registers(PLAN.groups),
    )  # fmt: skip
    return o.contiguous(), lse
