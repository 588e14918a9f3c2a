"""What the host does for each pass: allocate, describe the tensors, and launch."""

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashlab.kernels import runtime
from flashlab.kernels.hopper import plans
from flashlab.kernels.hopper.backward import backward_kernel
from flashlab.kernels.hopper.forward import forward_kernel
from flashlab.kernels.hopper.postprocess import postprocess_kernel
from flashlab.kernels.hopper.preprocess import SUMS_PER_TILE, preprocess_kernel
from flashlab.kernels.hopper.schedule import count_jobs
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory
from flashlab.options import Gradients, Options, Saved

# In shared memory, a tile's rows are shuffled in pieces of 16 bytes so that no two share a bank.
_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_PLAIN = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)


class _Descriptor(TensorDescriptor):
    """Without the checks that `memory.readable` has made. Past an edge, a load gives zeros."""

    def __init__(self, base: Tensor, *block_shape: int) -> None:
        self.base, self.shape, self.strides = base, tuple(base.shape), base.stride()
        self.block_shape = list(block_shape)
        self.layout = _SWIZZLED if base.ndim == 4 else _PLAIN


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, plan: plans.ForwardPlan | None = None
) -> Saved:
    """For non-empty `(batch, heads, length, head_dim)` tensors with any strides."""
    (batch, heads, n_q, _), (_, key_heads, n_k, d_v) = q.shape, v.shape
    d, sms = _padded_dim(q, v), runtime.target(q.get_device()).sms
    causal = options.right is not None
    plan = plan or plans.choose(d, q.dtype, batch * heads, n_q, causal, sms)
    scale = options.scale
    if scale < 1e-40:  # the largest product has to be the largest score, and -inf * 0 is NaN
        q, scale = (-q, -scale) if scale < -1e-40 else (q * 0, 1.0)
    o = memory.writable(q, d_v, options)
    lse = q.new_empty((batch, heads, n_q), dtype=torch.float32)
    tiles = -(-n_q // plan.block_q)
    paired = int(causal and plan.persistent and batch * heads * tiles > sms)
    jobs = count_jobs(batch * heads, tiles, paired)
    queries, keys = (1, 1, 64, d), (1, 1, plan.block_k, d)
    launch(
        forward_kernel, min(jobs, sms) if plan.persistent else jobs, q,
        Tiles(plan.block_q, plan.block_k, 4, 1),
        _Descriptor(memory.readable(q), *queries), _Descriptor(memory.readable(k), *keys),
        _Descriptor(memory.readable(v), *keys), _Descriptor(o, *queries), lse, float(scale),
        jobs, heads, tiles, paired, heads // key_heads, n_q, n_k, _diagonal(options, n_q, n_k),
        plan, maxnreg=_registers(plan.groups),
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
    """With the signature of every backend's. There is never a mask, so never its gradient."""
    q, k, v, o, do = map(memory.readable, (q, k, v, saved.o, do))
    (batch, heads, n_q, d_q), (_, key_heads, n_k, d_v) = q.shape, v.shape
    d, sms = _padded_dim(q, v), runtime.target(q.get_device()).sms
    block_q = SUMS_PER_TILE.value // d
    steps, tiles = -(-n_q // block_q), -(-n_k // 128)
    blocks, shape = batch * heads * steps, Tiles(block_q, 128, 4, 1)
    queries, keys, own_keys = ((1, 1, rows, d) for rows in (block_q, 128, 64))

    stats, largest = saved.lse.new_empty(blocks * 3 * block_q), saved.lse.new_empty(blocks)
    sums = saved.lse.new_empty(blocks * SUMS_PER_TILE.value)
    launch(
        preprocess_kernel, blocks, q, shape,
        memory.describe(o, block_q, None, d), memory.describe(do, block_q, None, d),
        saved.lse.contiguous(), dlse if dlse is None else dlse.contiguous(), stats, largest, sums,
        heads, steps, n_q, block_q,
    )  # fmt: skip
    causal = options.right is not None
    copies = plans.copies(heads // key_heads, batch * key_heads * tiles, causal, sms)
    owners = key_heads * copies
    like = k if copies == 1 else k.new_empty(()).expand(batch, owners, n_k, 1)
    dk, dv = memory.writable(like, d_q, options), memory.writable(like, d_v, options)
    paired = int(causal and batch * owners * tiles > sms)
    jobs = count_jobs(batch * owners, tiles, paired)
    launch(
        backward_kernel, min(jobs, sms), q, shape,
        _Descriptor(q, *queries), _Descriptor(k, *keys), _Descriptor(v, *keys),
        _Descriptor(do, *queries), _Descriptor(stats, block_q), largest, sums,
        _Descriptor(dk, *own_keys), _Descriptor(dv, *own_keys), options.scale,
        jobs, owners, tiles, paired, heads // owners, copies, steps, blocks, n_k,
        _diagonal(options, n_q, n_k), maxnreg=_registers(2),
    )  # fmt: skip
    dq = memory.writable(q, d_q, options)
    launch(
        postprocess_kernel, blocks, q, shape,
        sums, memory.describe(dq, block_q, None, d), options.scale, heads, steps, block_q,
    )  # fmt: skip
    if copies > 1:
        dk, dv = (x.unflatten(1, (key_heads, copies)).sum(2, dtype=x.dtype) for x in (dk, dv))
    dq, dk, dv = (memory.unpadded(x, options) for x in (dq, dk, dv))
    return Gradients(dq, dk, dv, None)


def _padded_dim(q: Tensor, v: Tensor) -> int:
    return 64 if max(q.shape[3], v.shape[3]) <= 64 else 128


def _diagonal(options: Options, n_q: int, n_k: int) -> int:
    """Query `i` sees the keys up to `i + diagonal`. Without a causal mask, that is all of them."""
    return n_k if options.right is None else n_k - n_q + min(options.right, n_q)


def _registers(groups: int) -> int:
    """For each thread at launch, before the loader's warp group gives its share to the others."""
    return 65536 // (128 * (groups + 1)) // 8 * 8
