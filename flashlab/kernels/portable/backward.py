"""The backward pass. dQ, dK with dV, and a mask's gradient each have a kernel of their own.

Every tile of a gradient has one owner, so there are no atomics, and the bits never vary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels.launch import launch
from flashlab.kernels.portable import memory, table, tile
from flashlab.kernels.portable.loops import loop, position
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import masks, packed, scores, sinks
from flashlab.kernels.variants.band import Band, key_tiles, query_tiles, sides
from flashlab.kernels.variants.scores import LOG2_E, keep, mask_mod, score_mod
from flashlab.options import Gradients, Options, Saved


@triton.jit
def weights(s, scale, base, residual, RESIDUAL, EARLY: tl.constexpr):
    """p from scores. When they are huge, rounding can push the exponent far above 0."""
    if RESIDUAL is None:
        power = s * (LOG2_E if EARLY else scale * LOG2_E) - base
    else:  # a score or its lse, scaled on its own, could overflow
        power = (s - base - residual) * LOG2_E
    return tl.exp2(tl.minimum(power, 0.0))


@triton.jit
def gradient(p, dp, delta, extras, sequence, head, rows, cols):
    """The weights after dropout, and ds."""
    dropped = p
    if extras.SEEDS is not None:
        factor = keep(extras, sequence, head, rows, cols)
        dropped, dp = p * factor, dp * factor
    return dropped, p * (dp - delta)


@triton.jit
def statistics(BASE, RESIDUAL, DELTA, at):
    """What `dq_kernel` left for these rows."""
    delta = tl.load(DELTA + at)
    return tl.load(BASE + at), delta if RESIDUAL is None else tl.load(RESIDUAL + at), delta


@triton.jit(do_not_specialize=(*tile.SIZES, *tile.GIVEN, "group", "LSE", "DLSE"))
def dq_kernel(
    Q, K, V, O, DO, DQ, LSE, LSE_RESIDUAL, DLSE, DSINKS, lists,
    BASE, RESIDUAL, DELTA, STARTS_Q, STARTS_K,
    extras, scale, heads, group, n_q, n_k, left, right, count, n_tiles, step: tl.constexpr,
    block_q: tl.constexpr, block_k: tl.constexpr, EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dQ for one tile of queries.

    It also leaves the tile's BASE, RESIDUAL and DELTA for the other kernels, with each sequence
    padded to a multiple of `step`, so that they load them with no mask.
    """
    batch, head, index = tile.locate(heads, n_tiles)
    slot = (n_tiles - 1 - index) * block_q  # last first: under a causal mask it has the most to do
    queries, keys, i = packed.find(batch, slot, STARTS_Q, STARTS_K, count, n_q, n_k, step)
    if STARTS_Q is not None:  # noqa: SIM102  (the first is settled as it compiles)
        if (i < 0) | (i // step * step >= queries.length):
            return
    band = Band(queries.length, keys.length, left, right)
    sequence, key_head = batch + queries.packed, head // group
    rows, flat_head = i + tl.arange(0, block_q), (batch * heads + head).to(tl.int64)
    at, real = flat_head * n_q + queries.start + rows, rows < queries.length
    q, do = tile.load(Q, queries, head, i), tile.load(DO, queries, head, i)

    delta = tl.sum(do.to(tl.float32) * tile.load(O, queries, head, i).to(tl.float32), 1)
    if DLSE is not None:  # the gradient of lse with respect to the scores is p
        delta -= tl.load(DLSE + at, mask=real, other=0.0)
    lse = tl.load(LSE + at, mask=real, other=float("-inf"))
    residual = tl.zeros_like(lse)
    if RESIDUAL is not None:
        residual = tl.load(LSE_RESIDUAL + at, mask=real, other=0.0)
    if DSINKS is not None:
        sink = sinks.load(extras, batch, head, queries.start + rows, real)
        tl.store(DSINKS + at, sinks.gradient(sink, lse, residual, delta), mask=real)
        if RESIDUAL is None:
            lse = tl.where(lse < sinks.LOWEST, float("-inf"), lse)
    # +inf gives p = 0 to a row that saw no key, and to the padding, with no mask in any loop.
    base = tl.where(lse == float("-inf"), float("inf"), lse * LOG2_E if RESIDUAL is None else lse)
    delta = tl.where(lse == float("-inf"), 0.0, delta)
    padded = flat_head * n_tiles * block_q + slot + tl.arange(0, block_q)
    tl.store(BASE + padded, base)
    tl.store(DELTA + padded, delta)
    if RESIDUAL is not None:
        tl.store(RESIDUAL + padded, residual)

    dq = tl.zeros(q.shape, tl.float32)
    tiles = key_tiles(i, band, block_q, block_k)
    LIST = None
    if lists.LISTS is not None:  # a tile that is all padding has no list, and any other will do
        LIST = masks.find(lists, batch, head, tl.minimum(i, n_q - 1) // block_q)
    for edge in tl.static_range(2):  # unrolled: one loop with no band to check in it, and one with
        first, last = loop(tiles, LIST, block_k, edge, left is not None, True)
        for t in range(first, last, block_k):
            j = position(t, tiles, LIST, block_k, edge and left is not None)
            cols = (tl.multiple_of(j, block_k) + tl.arange(0, block_k))[None, :]
            k, v = tile.load(K, keys, key_head, j), tile.load(V, keys, key_head, j)
            dots = tl.dot(q, k.T, input_precision=PRECISION)
            s, gain = score_mod(
                dots, scale, extras, sequence, head, rows[:, None], cols, band, EARLY
            )
            s = mask_mod(s, extras, sequence, head, rows[:, None], cols, band, edge, LIST)
            p = weights(s, scale, base[:, None], residual[:, None], RESIDUAL, EARLY)
            dp = tl.dot(do, v.T, input_precision=PRECISION)
            _, ds = gradient(p, dp, delta[:, None], extras, sequence, head, rows[:, None], cols)
            dq = tl.dot((ds * gain).to(k.dtype), k, dq, input_precision=PRECISION)
    tile.store(DQ, queries, head, i, dq * scale)


@triton.jit(do_not_specialize=(*tile.SIZES, *tile.GIVEN))
def dkdv_kernel(
    Q, K, V, DO, DK, DV, lists, BASE, RESIDUAL, DELTA, STARTS_Q, STARTS_K, extras, scale,
    heads, group, n_q, n_k, left, right, count, n_tiles, n_padded, step: tl.constexpr,
    block_q: tl.constexpr, block_k: tl.constexpr, EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dK and dV for one tile of keys, summed over the query heads that share it.

    Its tiles of p and ds are transposed, keys down and queries across, so that they feed the
    next product from registers. Keys past the end need no hiding: their rows are never stored.
    """
    batch, key_head, index = tile.locate(heads // group, n_tiles)
    keys, queries, j = packed.find(
        batch, index * block_k, STARTS_K, STARTS_Q, count, n_k, n_q, block_k
    )
    if STARTS_K is not None:  # noqa: SIM102  (the first is settled as it compiles)
        if (j < 0) | (j >= keys.length):
            return
    band, sequence = Band(queries.length, keys.length, left, right), batch + keys.packed
    cols = tl.minimum(j + tl.arange(0, block_k), keys.length - 1)[:, None]
    k, v = tile.load(K, keys, key_head, j), tile.load(V, keys, key_head, j)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    tiles = query_tiles(j, band, block_q, block_k)

    for member in range(group):
        head = key_head * group + member
        first_row = (batch * heads + head).to(tl.int64) * n_padded
        first_row += packed.slot(queries.start, queries.packed, step)
        LIST = None if lists.LISTS is None else masks.find(lists, batch, head, index)
        for edge in tl.static_range(1 if left is None and right is None and LIST is None else 2):
            first, last = loop(tiles, LIST, block_q, edge, right is not None, left is not None)
            for t in range(first, last, block_q):
                i = position(
                    t, tiles, LIST, block_q, edge and left is not None and right is not None
                )
                rows = tl.multiple_of(i, block_q) + tl.arange(0, block_q)
                q, do = tile.load(Q, queries, head, i), tile.load(DO, queries, head, i)
                base, residual, delta = statistics(BASE, RESIDUAL, DELTA, first_row + rows)
                dots = tl.dot(k, q.T, input_precision=PRECISION)
                s, gain = score_mod(
                    dots, scale, extras, sequence, head, rows[None, :], cols, band, EARLY
                )
                s = mask_mod(s, extras, sequence, head, rows[None, :], cols, band, edge, LIST)
                p = weights(s, scale, base[None, :], residual[None, :], RESIDUAL, EARLY)
                dp = tl.dot(v, do.T, input_precision=PRECISION)
                p, ds = gradient(p, dp, delta[None, :], extras, sequence, head, rows[None, :], cols)
                dv = tl.dot(p.to(do.dtype), do, dv, input_precision=PRECISION)
                dk = tl.dot((ds * gain).to(q.dtype), q, dk, input_precision=PRECISION)
    tile.store(DK, keys, key_head, j, dk * scale)
    tile.store(DV, keys, key_head, j, dv)


@triton.jit(
    do_not_specialize=("heads", "group", "n_q", "n_k", "left", "right", "batches", "members")
)
def dmask_kernel(
    Q, K, V, DO, DMASK, BASE, RESIDUAL, DELTA, extras, scale,
    heads, group, n_q, n_k, left, right, n_padded, batches, members, BY_ROW: tl.constexpr,
    block_q: tl.constexpr, block_k: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of a mask's gradient: ds, summed over all the scores that the tile is added to.

    Those are in this many `batches` and heads (`members`), and in every row unless `BY_ROW`.
    """
    across = tl.cdiv(n_k, block_k)
    down = tl.cdiv(n_q, block_q) if BY_ROW else 1
    own_batch, own_head, index = tile.locate(heads // members, down * across)
    own_row, j = index // across * block_q, index % across * block_k
    band, cols = Band(n_q, n_k, left, right), (j + tl.arange(0, block_k))[None, :]
    first, _, _, last = query_tiles(j, band, block_q, block_k)
    if BY_ROW:
        first, last = tl.maximum(first, own_row), tl.minimum(last, own_row + block_q)

    total = tl.zeros([block_q, block_k], tl.float32)
    for sharer in range(batches * members):
        batch, head = own_batch + sharer // members, own_head + sharer % members
        span = packed.Span(batch, 0, 0, 0)
        k, v = tile.load(K, span, head // group, j), tile.load(V, span, head // group, j)
        for i in range(first, last, block_q):
            rows = (i + tl.arange(0, block_q))[:, None]
            q, do = tile.load(Q, span, head, i), tile.load(DO, span, head, i)
            at = (batch * heads + head).to(tl.int64) * n_padded + rows
            base, residual, delta = statistics(BASE, RESIDUAL, DELTA, at)
            dots = tl.dot(q, k.T, input_precision=PRECISION)
            s, _gain = score_mod(dots, scale, extras, batch, head, rows, cols, band, True)
            s = mask_mod(s, extras, batch, head, rows, cols, band, True, None)
            p = weights(s, scale, base, residual, RESIDUAL, True)
            dp = tl.dot(do, v.T, input_precision=PRECISION)
            _p, ds = gradient(p, dp, delta, extras, batch, head, rows, cols)
            total += ds

    plane = (own_batch * (heads // members) + own_head).to(tl.int64)
    if BY_ROW:
        own_rows = (own_row + tl.arange(0, block_q))[:, None]
        inside = (own_rows < n_q) & (cols < n_k)
        tl.store(DMASK + (plane * n_q + own_rows) * n_k + cols, total, mask=inside)
    else:
        tl.store(DMASK + plane * n_k + cols, tl.sum(total, 0)[None, :], mask=cols < n_k)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Saved,
    do: Tensor,
    dlse: Tensor | None,
    options: Options,
    with_dmask: bool,
) -> Gradients:
    """For non-empty `(batch, heads, length, head_dim)` tensors with any strides."""
    q, k, v, o, do = map(memory.readable, (q, k, v, saved.o, do))
    (batch, heads, n_q, d), (_, key_heads, n_k, d_v) = q.shape, v.shape
    extras, count = scores.extras(options), packed.count(options)
    _, for_dq, for_dkdv = table.choose(q, v, scores.in_the_loop(options))
    step = max(for_dq.block_q, for_dkdv.block_q)
    n_padded = packed.slots(n_q, count, step) * step
    base, delta = (fresh(saved.lse.new_empty((batch, heads, n_padded))) for _ in range(2))
    residual = torch.empty_like(base) if options.additive else None
    given = saved.lse, saved.lse_residual, dlse
    shared = base, residual, delta, options.starts_q, options.starts_k, extras, options.scale
    sizes = heads, heads // key_heads, n_q, n_k, *sides(options, n_q, n_k)
    early, precision = scores.scaled_early(options), table.precision(q, v)

    def described(rows: int, *tensors: Tensor) -> list[object]:
        return [memory.describe(x, rows, count) for x in tensors]

    dsinks = None if options.sinks is None else base.new_empty(saved.lse.shape)
    dq, (rows, cols, _, _) = fresh(memory.writable(q, d, options)), for_dq
    launch(
        dq_kernel, batch * heads * n_padded // rows, q, for_dq,
        *described(rows, q), *described(cols, k, v), *described(rows, o, do, dq),
        *(x if x is None else x.contiguous() for x in given), dsinks,
        masks.where_it_pays(options, n_q, n_k, rows, cols), *shared, *sizes,
        count, n_padded // rows, step, rows, cols, early, precision,
    )  # fmt: skip
    dk, dv = fresh(memory.writable(k, d, options)), fresh(memory.writable(v, d_v, options))
    rows, cols, _, _ = for_dkdv
    n_tiles = packed.slots(n_k, count, cols)
    inputs = *described(rows, q), *described(cols, k, v), *described(rows, do)
    launch(
        dkdv_kernel, batch * key_heads * n_tiles, q, for_dkdv,
        *inputs, *described(cols, dk, dv),
        masks.where_it_pays(options, n_q, n_k, cols, rows, turned=True), *shared, *sizes,
        count, n_tiles, n_padded, step, rows, cols, early, precision,
    )  # fmt: skip
    dmask = None
    if with_dmask and (mask := options.mask) is not None:
        # One row for each head is small, and gives more programs than one row for all.
        by_row = mask.shape[2] != 1
        dmask = base.new_empty(mask.shape if by_row else (batch, heads, 1, n_k))
        planes, down = dmask.shape[0] * dmask.shape[1], triton.cdiv(dmask.shape[2], rows)
        launch(
            dmask_kernel, planes * down * n_tiles, q, for_dkdv._replace(num_stages=1),
            *inputs, dmask, base, residual, delta, extras, options.scale, *sizes, n_padded,
            batch // dmask.shape[0], heads // dmask.shape[1], by_row, rows, cols, precision,
        )  # fmt: skip
    dq, dk, dv = (memory.unpadded(x, options) for x in (dq, dk, dv))
    return Gradients(dq, dk, dv, dmask, dsinks)
