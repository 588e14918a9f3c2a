"""The FP8 forward pass for an H100, from the parts in `kernels/hopper/`. It rounds as `forward.py`.

At FP8's speed the exponentials take as long as the products. So two warp groups take turns: one has
the tensor cores and finds its maxima, while the other works through its exponentials.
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
from flashlab.kernels.hopper.compat import from_words, no_hoist, record, to_words
from flashlab.kernels.hopper.jobs import SIZES, Cards, Tiling, new_cards
from flashlab.kernels.hopper.layouts import (
    accumulator,
    column_numbers,
    product,
    row_numbers,
    thread_sums,
)
from flashlab.kernels.hopper.passes import describe, registers
from flashlab.kernels.hopper.plans import ForwardPlan
from flashlab.kernels.hopper.ring import Ring, arrive, barriers, buffers, retire, ring_for, send
from flashlab.kernels.hopper.schedule import Schedule
from flashlab.kernels.hopper.softmax import times
from flashlab.kernels.hopper.work import share_out
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import masks
from flashlab.kernels.variants.scores import LOG2_E
from flashlab.options import Options

PLAN = ForwardPlan(block_k=BLOCK, stages=4)  # a step holds two tiles, and waits for a third
KEYS = gl.constexpr(BLOCK)


@record
class Shared:
    cards: Cards
    q: Ring  # each warp group has slots of its own
    k: Ring
    v: Ring  # transposed. A tile of values comes and goes with its keys.
    o: gl.shared_memory_descriptor
    turns: gl.shared_memory_descriptor


@gluon.jit
def loader(tiling, shared, schedule, Q, K, V, group):
    n, done, ticket = 0, 0, schedule.first()
    while ticket < schedule.tickets:
        job = tiling.job(schedule, ticket)
        if job.steps >= 0:
            shared.cards.post(done, job)
            for g in range(2):
                shared.q.fetch(2 * done + g, Q, (job.batch, job.head, job.row + 64 * g, 0))
            for t in range(job.steps):
                shared.k.fetch(n + t, K, (job.batch, job.head // group, t * KEYS, 0))
                shared.v.fetch(n + t, V, (job.batch, job.head // group, 0, t * KEYS))
            n, done = n + job.steps, done + 1
        ticket = schedule.after(ticket, False)
    shared.cards.post_end(done)


@gluon.jit
def scales_of(scales, t, cols):
    """For these columns of tile `t`: the keys' scales, and the values' as log2 and inverted."""
    _, K_SCALES, V_SCALES = scales
    V_SCALES += 2 * t * KEYS + cols
    return gl.load(K_SCALES + t * KEYS + cols), gl.load(V_SCALES), gl.load(V_SCALES + KEYS)


@gluon.jit
def rounded(p, acc):
    """The weights in e4m3, as the left side of a product that is laid out as `acc`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, k_width=4)
    return to_words(gl.convert_layout(interleave_keys(p), layout))


@gluon.jit
def times_values(shared, n, words):
    return product(from_words(words), shared.v.tile(n).permute((1, 0)))


@gluon.jit
def whole_steps(shared, q, scales, state, n, whole, turn, g: gl.constexpr):
    """The first `whole` tiles, whose keys share a scale and need no mask. The loop is skewed."""
    acc, m, peak, l = state
    k_scale, offset, inverse = scales_of(scales, 0, 0)
    s_soon = product(q, shared.k.wait(n).permute((1, 0)))
    shared.k.wait(n + gl.minimum(1, whole - 1))
    s = mma_wait(0, deps=[s_soon])
    unit = scales[0] * k_scale
    slope, shift, ratio, m, peak = weights.shared_scale(gl.max(s, 1), unit, offset, m, peak)
    p = gl.exp2(s * slope[:, None] - shift[:, None])
    words, l = rounded(p, acc), thread_sums(p) * inverse

    for t in range(1, whole):
        k_scale, offset, inverse = scales_of(scales, t, 0)
        mbarrier.wait(shared.turns.index(g), (turn + t) & 1)
        s_soon = product(q, shared.k.tile(n + t).permute((1, 0)))
        pv_soon, ratio_before = times_values(shared, n + t - 1, words), ratio
        s = mma_wait(1, deps=[s_soon])
        unit = scales[0] * k_scale
        slope, shift, ratio, m, peak = weights.shared_scale(gl.max(s, 1), unit, offset, m, peak)
        # For the next step. As in bfloat16, it keeps the assembler from lifting the wait below.
        shared.k.wait(n + gl.minimum(t + 1, whole - 1))
        pv, shift = mma_wait(0, deps=[pv_soon, shift])
        arrive(shared.turns.index(1 - g))
        acc = times(acc, ratio_before) + pv
        p = gl.exp2(s * slope[:, None] - shift[:, None])
        words, l = rounded(p, acc), times(l, ratio) + thread_sums(p) * inverse
        shared.k.release(n + t - 1)

    pv = mma_wait(0, deps=[times_values(shared, n + whole - 1, words)])
    shared.k.release(n + whole - 1)
    return times(acc, ratio) + pv, m, peak, l


@gluon.jit
def any_step(tiling, shared, done, scales, state, n, t, g: gl.constexpr):
    """One tile, with a scale for each column and a mask. It overlaps nothing."""
    acc, m, peak, l = state
    # Found anew. Triton 3.6's assembler would take its address from `whole_steps`, even if that
    # has not run.
    q = shared.q.tile(no_hoist(2 * done + g))
    s_soon = product(q, shared.k.wait(n + t).permute((1, 0)))
    k_scales, offsets, inverses = scales_of(scales, t, column_numbers(accumulator(64, KEYS, 8)))
    s, job = mma_wait(0, deps=[s_soon]), shared.cards.job(done)
    power = s * k_scales[None, :] * scales[0][:, None] + offsets[None, :]
    p, ratio, m, peak = weights.by_column(tiling.masked(power, job, job.row + 64 * g, t), m, peak)
    l = times(l, ratio) + thread_sums(p * inverses[None, :])
    pv = mma_wait(0, deps=[times_values(shared, n + t, rounded(p, acc))])
    shared.k.release(n + t)
    return times(acc, ratio) + pv, m, peak, l


@gluon.jit
def consumer(tiling, shared, tensors, scale, group, g: gl.constexpr):
    O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL = tensors
    like = accumulator(64, KEYS, 8)
    n, done, turn = 0, 0, g - 2  # group 0 goes first
    while shared.cards.wait(done):
        job = shared.cards.job(done)
        head = (job.batch * tiling.heads + job.head).to(gl.int64)
        first_row = head * gl.cdiv(job.length, KEYS) * KEYS + job.row + 64 * g
        q_unit = gl.load(Q_SCALES + first_row + row_numbers(like)) * (scale * LOG2_E)
        first_key = head // group * gl.cdiv(job.other_length, KEYS) * KEYS
        scales = q_unit, K_SCALES + first_key, V_SCALES + 2 * first_key
        whole = tiling.whole_steps(job, job.row)[1]  # the same for both, or one would miss a turn
        whole = gl.minimum(whole, gl.load(SHARED_UNTIL + head // group) // KEYS)

        q = shared.q.wait(2 * done + g)
        m = gl.full_like(q_unit, float("-inf"))
        state = accumulator(64, O.block_shape[-1], 8), m, m, thread_sums(like)
        if whole > 0:
            state = whole_steps(shared, q, scales, state, n, whole, turn, g)
            turn += whole - 1
        for t in range(whole, job.steps):
            state = any_step(tiling, shared, done, scales, state, n, t, g)
        shared.q.release(2 * done + g)

        acc, m, _, l = state
        job = shared.cards.job(done)  # read again, which saves its registers
        i, head = job.row + 64 * g, (job.batch * tiling.heads + job.head).to(gl.int64)
        rows = i + row_numbers(like)
        l = gl.convert_layout(gl.sum(l, 1), m.type.layout)
        l = gl.where(l == 0, 1.0, l)  # a row that saw no key ends with o = 0 and lse = -inf
        gl.store(LSE + head * job.length + rows, (m + gl.log2(l)) * (1 / LOG2_E), rows < job.length)
        send(times(acc, 1 / l).to(O.dtype), shared.o.index(g), O, (job.batch, job.head, i, 0))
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
    k = ring_for(K, plan.stages, 2, 2)
    shared = Shared(
        new_cards(2), ring_for(Q, 4, 1, 1), k, k.beside(V), buffers(O, 2), barriers(2, 1)
    )
    tensors = O, LSE, Q_SCALES, K_SCALES, V_SCALES, SHARED_UNTIL
    gl.warp_specialize([
        (consumer, (tiling, shared, tensors, scale, group, gl.constexpr(0))),
        (consumer, (tiling, shared, tensors, scale, group, gl.constexpr(1))),
        (loader, (tiling, shared, schedule, Q, K, V, group)),
    ], [4, 1], [240, 24])  # fmt: skip
    shared.cards.ring.close()
    shared.q.close()
    shared.k.close()
    retire(shared.turns)


def forward(x: Quantized, q: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """As `forward.forward`."""
    (batch, heads, n_q, _), (_, key_heads, n_k, _) = q.shape, v.shape
    d, d_v, sms = x.q8.shape[3], x.v8.shape[2], runtime.target(q.get_device()).sms
    o = fresh(memory.writable(q, v.shape[3], Options()))
    lse = fresh(q.new_empty((batch, heads, n_q), dtype=torch.float32))
    work = share_out(q, heads, n_k, Options(right=0 if causal else None), PLAN, sms)
    launch(
        fp8_hopper_kernel, work.programs, q, Tiles(PLAN.block_q, BLOCK, 4, 1),
        describe(x.q8, 64, d), describe(x.k8, BLOCK, d), describe(x.v8, d_v, BLOCK),
        describe(o, 64, d_v), lse, x.q_scales, x.k_scales, x.v_scales, x.shared_until, x.scale,
        heads // key_heads, PLAN, *work.arguments, maxnreg=registers(PLAN.groups),
    )  # fmt: skip
    return o.contiguous(), lse
