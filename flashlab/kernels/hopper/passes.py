"""What the host does for each pass: allocate, describe the tensors, and launch."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashlab.kernels import runtime
from flashlab.kernels.hopper import plans, sums
from flashlab.kernels.hopper.backward import backward_kernel
from flashlab.kernels.hopper.forward import forward_kernel
from flashlab.kernels.hopper.postprocess import postprocess_kernel
from flashlab.kernels.hopper.preprocess import preprocess_kernel
from flashlab.kernels.hopper.work import share_out
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import packed, scores
from flashlab.options import Gradients, Options, Saved


class _Descriptor(TensorDescriptor):
    """Without the checks that `memory.readable` has made. Past an edge, a load gives zeros."""

    def __init__(self, base: Tensor, shape: Any, strides: Any, block_shape: list[int]) -> None:
        self.base, self.shape, self.strides, self.block_shape = base, shape, strides, block_shape
        self.layout = _layout(base.element_size(), len(shape), block_shape[-1])


@functools.cache
def _layout(size: int, rank: int, columns: int) -> Any:
    """In shared memory, a tile's rows are shuffled 16 bytes at a time, so no two share a bank."""
    return gl.NVMMASharedLayout(0 if size == 4 else min(size * columns, 128), 8 * size, rank)


def describe(x: Tensor, rows: int, columns: int, count: int | None = None) -> _Descriptor:
    """As `memory.describe`."""
    if count is None:
        return _Descriptor(x, tuple(x.shape), x.stride(), [1, 1, rows, columns])
    ragged = memory.describe(x, rows, count, columns)
    return _Descriptor(x, ragged.shape, ragged.strides, ragged.block_shape)


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, plan: plans.ForwardPlan | None = None
) -> Saved:
    """For non-empty `(batch, heads, length, head_dim)` tensors with any strides."""
    (batch, heads, n_q, d_q), (_, key_heads, n_k, d_v) = q.shape, v.shape
    (d, d_o), sms = plans.padded(d_q, d_v), runtime.target(q.get_device()).sms
    plan = plan or plans.choose(d, q.dtype, batch * heads, n_q, options, sms)
    scale, count = options.scale, packed.count(options)
    if scale < 1e-40:  # the largest product has to be the largest score, and -inf * 0 is NaN
        q, scale = (-q, -scale) if scale < -1e-40 else (q * 0, 1.0)
    o = fresh(memory.writable(q, d_v, options))
    lse = fresh(q.new_empty((batch, heads, n_q), dtype=torch.float32))
    work = share_out(q, heads, n_k, options, plan, sms)
    panel = d if d <= 128 else 64
    launch(
        forward_kernel, work.programs, q, Tiles(plan.block_q, plan.block_k, 4, 1),
        describe(memory.readable(q), 64, panel, count),
        describe(memory.readable(k), plan.block_k, panel, count),
        describe(memory.readable(v), plan.block_k, d_o, count),
        describe(o, 64, d_o if d <= 128 else d_o // 2, count),
        lse, _extras(options), float(scale), heads // key_heads, plan, d // panel, *work.arguments,
        maxnreg=registers(plan.groups),
    )  # fmt: skip
    return Saved(memory.unpadded(o, options), lse, None)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Saved,
    do: Tensor,
    dlse: Tensor | None,
    options: Options,
    with_dmask: bool = False,
) -> Gradients:
    """With the signature of every backend's. A mask is boolean, so it never has a gradient."""
    q, k, v, o, do = map(memory.readable, (q, k, v, saved.o, do))
    (batch, heads, n_q, d_q), (_, key_heads, n_k, d_v) = q.shape, v.shape
    plan = plans.backward(plans.padded(d_q, d_v)[0], options.deterministic)
    sms = runtime.target(q.get_device()).sms
    block_q, block_k, count = plan.block_q, plan.block_k, packed.count(options)
    slots, group = packed.slots(n_q, count, block_q), heads // key_heads
    copies = plans.copies(group, batch * key_heads * -(-n_k // block_k), options, sms)
    blocks, owners, shape = batch * heads * slots, key_heads * copies, Tiles(block_q, block_k, 4, 1)
    work = share_out(q, owners, n_k, options, plan, sms)
    first_section = (work.sizes.abreast - work.sizes.spare) * group // copies * slots

    rows, columns = sums.SHARE.value
    each = 3 * block_q, 1, plan.shares * rows * columns
    stats, largest, dq_sums = (fresh(saved.lse.new_empty(blocks * n)) for n in each)
    flags = fresh(q.new_empty(2 * blocks, dtype=torch.int32))
    dsinks = None if options.sinks is None else saved.lse.new_empty(saved.lse.shape)
    extras = _extras(options)
    tiling = options.starts_q, count, heads, slots, n_q, block_q, plan.shares
    launch(
        preprocess_kernel, blocks, q, shape,
        memory.describe(o, block_q, count, plan.d_v), memory.describe(do, block_q, count, plan.d_v),
        saved.lse.contiguous(), dlse if dlse is None else dlse.contiguous(), dsinks,
        stats, largest, dq_sums, flags, work.drawn, extras,
        0 if plan.ordered else first_section, *tiling,
    )  # fmt: skip
    like = k if copies == 1 else k.new_empty(()).expand(batch, owners, n_k, 1)
    dk, dv = (fresh(memory.writable(like, d, options)) for d in (d_q, d_v))
    panel = plan.d // plan.panels
    launch(
        backward_kernel, work.programs, q, shape,
        describe(q, block_q, panel, count), describe(k, block_k, panel, count),
        describe(v, 64, plan.d_v, count), describe(do, block_q, plan.d_v, count),
        _Descriptor(stats, (blocks * 3 * block_q,), (1,), [block_q]), largest, dq_sums,
        _Descriptor(dq_sums, (blocks * plan.shares * rows, columns), (columns, 1), [rows, columns]),
        flags, describe(dk, 64, panel, count), describe(dv, 64, plan.d_v, count),
        _extras(options._replace(sinks=None)), options.scale,
        group // copies, copies, slots, blocks, plan, *work.arguments, maxnreg=registers(2),
    )  # fmt: skip
    dq = fresh(memory.writable(q, d_q, options))
    launch(
        postprocess_kernel, blocks, q, shape,
        dq_sums, flags if plan.ordered else None, memory.describe(dq, 64, count, 64),
        options.scale, *tiling,
    )  # fmt: skip
    if copies > 1:
        dk, dv = (x.unflatten(1, (key_heads, copies)).sum(2, dtype=x.dtype) for x in (dk, dv))
    dq, dk, dv = (memory.unpadded(x, options) for x in (dq, dk, dv))
    return Gradients(dq, dk, dv, None, dsinks)


def _extras(options: Options) -> scores.Extras:
    """Less the mask, which these kernels read as bits."""
    return scores.extras(options if options.mask is None else options._replace(mask=None))


def registers(groups: int) -> int:
    """For each thread at launch, before the loader's warp group gives its share to the others."""
    return 65536 // (128 * (groups + 1)) // 8 * 8
