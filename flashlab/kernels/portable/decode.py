"""Few queries and many keys: split the keys among programs, and merge their partial results.

The query heads that share a key head are stacked as the rows of one tile, so each key is read
once. Loads go through pointers, which can follow a page table and stop at a sequence's own end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashlab.kernels import runtime
from flashlab.kernels.launch import Tiles, launch
from flashlab.kernels.portable import memory, table
from flashlab.kernels.portable.softmax import softmax_step
from flashlab.kernels.replay import fresh
from flashlab.kernels.variants import scores, sinks
from flashlab.kernels.variants.band import Band, sides
from flashlab.kernels.variants.scores import LOG2_E, mask_mod, score_mod
from flashlab.options import MAX_SPLITS, Cache, Options

MERGE = Tiles(MAX_SPLITS, 32, 4, 1)  # a program of the merge has every split of 32 columns


@triton.jit
def _load(X, strides, batch, head, rows, real, d: tl.constexpr, block: tl.constexpr):
    """A `(rows, block)` tile, with zeros in the rows that are not `real` and past `d`."""
    at = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    at += rows.to(tl.int64) * strides[2]
    dims = tl.arange(0, block)[None, :]
    inside = real[:, None] & (dims < d)
    return tl.load(X + at[:, None] + dims.to(tl.int64) * strides[3], mask=inside, other=0.0)


@triton.jit(
    do_not_specialize=(
        "key_heads", "group", "n_q", "capacity", "cache_rows", "pages_each", "left", "right",
        "splits",
    )
)  # fmt: skip
def split_kernel(
    Q, K, V, O, LSE, ENDS, STARTS, ROWS, PAGES, q_strides, k_strides, v_strides, extras, scale,
    key_heads, group, n_q, capacity, cache_rows, pages_each, left, right, splits,
    page_size: tl.constexpr, d: tl.constexpr, d_v: tl.constexpr,
    block_d: tl.constexpr, block_v: tl.constexpr, block_q: tl.constexpr, block_k: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`(o, lse)` for one tile of stacked queries, over one share of their sequence's keys."""
    program, n_tiles = tl.program_id(0), tl.cdiv(n_q * group, block_q)
    key_head, split = program % key_heads, program // key_heads % splits
    index, batch = (
        program // key_heads // splits % n_tiles,
        program // key_heads // splits // n_tiles,
    )
    stacked = index * block_q + tl.arange(0, block_q)
    rows, heads = stacked // group, key_head * group + stacked % group
    q = _load(Q, q_strides, batch, heads, rows, rows < n_q, d, block_d)

    # Every number read from memory is kept inside the cache, since a CUDA graph may be replayed
    # with lengths and pages that nobody saw.
    start, end, row = 0, capacity, batch
    if ENDS is not None:
        end = tl.minimum(tl.maximum(tl.load(ENDS + batch), 0), capacity)
    if STARTS is not None:
        start = tl.maximum(tl.load(STARTS + batch), 0)
    if ROWS is not None:
        row = tl.minimum(tl.maximum(tl.load(ROWS + batch), 0), cache_rows - 1)
    band = Band(n_q, end, left, right)
    if left is not None:
        start = tl.maximum(start, index * block_q // group + end - n_q - left)
    if right is not None:
        end = tl.minimum(end, (index * block_q + block_q - 1) // group + end - n_q + right + 1)
    share = tl.cdiv(tl.maximum(end - start, 0), splits * block_k) * block_k
    start += split * share
    end = tl.minimum(end, start + share)

    m = tl.full([block_q], float("-inf"), tl.float32)
    l = tl.zeros([block_q], tl.float32)
    acc = tl.zeros([block_q, block_v], tl.float32)
    late = 1.0 if EARLY else scale
    for j in range(start, end, block_k):
        cols = j + tl.arange(0, block_k)
        home, place = row, cols
        if PAGES is not None:
            entry = batch.to(tl.int64) * pages_each + cols // page_size
            page = tl.load(PAGES + entry, mask=cols < end, other=0)
            home, place = tl.minimum(tl.maximum(page, 0), cache_rows - 1), cols % page_size
        k = _load(K, k_strides, home, key_head, place, cols < end, d, block_d)
        dots = tl.dot(q, k.T, input_precision=PRECISION)
        s, _ = score_mod(
            dots, scale, extras, batch, heads[:, None], rows[:, None], cols[None, :], band, EARLY
        )
        s = mask_mod(
            s, extras, batch, heads[:, None], rows[:, None], cols[None, :], band, True, None
        )
        p, alpha, m, l = softmax_step(s, m, l, late * LOG2_E, True)
        v = _load(V, v_strides, home, key_head, place, cols < end, d_v, block_v)
        acc = tl.dot(p.to(v.dtype), v, alpha[:, None] * acc, input_precision=PRECISION)

    l = tl.where(l == 0, 1.0, l)  # a row that saw no key ends with o = 0 and lse = -inf
    lse, factor = m * late + tl.log(l), 1 / l
    if extras.SINKS is not None:  # it counts among the first split's keys
        sink = sinks.load(extras, batch, heads, rows, rows < n_q)
        kept, lse, _residual = sinks.absorb(tl.where(split == 0, sink, float("-inf")), lse, 0.0)
        factor *= kept
    at = ((batch.to(tl.int64) * key_heads * group + heads) * n_q + rows) * splits + split
    dims = tl.arange(0, block_v)[None, :]
    inside = (rows < n_q)[:, None] & (dims < d_v)
    tl.store(O + at[:, None] * d_v + dims, acc * factor[:, None], mask=inside)
    tl.store(LSE + at, lse, mask=rows < n_q)


@triton.jit(do_not_specialize=("splits",))
def merge_kernel(
    PART_O, PART_LSE, O, LSE, splits,
    d: tl.constexpr, block_s: tl.constexpr, block_d: tl.constexpr,
):  # fmt: skip
    """`flashlab.merge` over all the splits of one query at once, for some of its columns."""
    across: tl.constexpr = (d + block_d - 1) // block_d
    row, index = tl.program_id(0).to(tl.int64) // across, tl.program_id(0) % across
    dims, split = index * block_d + tl.arange(0, block_d), tl.arange(0, block_s)
    at, inside = row * splits + split, (split < splits)[:, None] & (dims < d)[None, :]
    lse = tl.load(PART_LSE + at, mask=split < splits, other=float("-inf"))
    o = tl.load(PART_O + at[:, None] * d + dims[None, :], mask=inside, other=0.0)
    m = tl.max(lse)
    weights = tl.exp(lse - tl.where(m == float("-inf"), 0.0, m))
    l = tl.sum(weights)
    l = tl.where(l == 0, 1.0, l)
    tl.store(O + row * d + dims, tl.sum(weights[:, None] * o, 0) / l, mask=dims < d)
    tl.store(LSE + row, m + tl.log(l), mask=index == 0)


def pays(n_q: int, n_k: int, options: Options) -> bool:
    """Whether a plain forward pass has so few queries and so many keys that it belongs here.

    An additive mask does not, since merging by `lse` would lose what `lse_residual` keeps.
    """
    if n_k < 1024 or n_q > 16:
        return False
    return options.seeds is None and options.starts_q is None and not options.additive


def decode(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, options: Options, splits: int
) -> tuple[Tensor, Tensor]:
    """`(o, lse)` for non-empty tensors with any strides. With `splits` 0, it chooses how many."""
    (batch, heads, n_q, d), (cache_rows, key_heads, page_size, d_v) = q.shape, v.shape
    q, k, v = (x.resolve_neg() for x in (q, k, v))  # a view may only be marked as negated
    group, capacity = heads // key_heads, cache.capacity(k)
    tiles, paged = table.for_decoding(q, v, n_q * group), cache.pages is not None
    left, right = sides(options, n_q, capacity)
    programs = batch * key_heads * triton.cdiv(n_q * group, tiles.block_q)
    if not splits:
        seen = capacity if left is None else min(capacity, left + n_q)
        splits = how_many_splits(programs, seen, runtime.target(q.device).sms, paged)
    o = part_o = fresh(q.new_empty((batch, heads, n_q, d_v)))
    lse = part_lse = fresh(q.new_empty((batch, heads, n_q), dtype=torch.float32))
    if splits > 1:
        part_o = fresh(lse.new_empty((batch, heads, n_q, splits, d_v)))
        part_lse = fresh(lse.new_empty((batch, heads, n_q, splits)))
    launch(
        split_kernel, programs * splits, q, tiles,
        q, k, v, part_o, part_lse, *cache, q.stride(), k.stride(), v.stride(),
        scores.extras(options), options.scale,
        key_heads, group, n_q, capacity, cache_rows, capacity // page_size, left, right, splits,
        page_size if paged else None, d, d_v,
        memory.padded_dim(d), memory.padded_dim(d_v), tiles.block_q, tiles.block_k,
        scores.scaled_early(options), table.precision(q, v),
    )  # fmt: skip
    if splits > 1:
        launch(
            merge_kernel, lse.numel() * triton.cdiv(d_v, MERGE.block_k), q, MERGE,
            part_o, part_lse, o, lse, splits, d_v, MERGE.block_q, MERGE.block_k,
        )  # fmt: skip
    return memory.unpadded(o, options), lse


def how_many_splits(programs: int, keys: int, sms: int, paged: bool) -> int:
    """The fewest that keep the GPU's memory busy, with 256 keys or more in each.

    One program on each SM is enough. One that follows a page table waits twice for each tile, so
    it takes three.
    """
    slots, most = sms * (3 if paged else 1), max(min(keys // 256, MAX_SPLITS), 1)
    for splits in range(max(slots // programs, 1), most):
        waves = -(-programs * splits // slots)
        if programs * splits >= 0.8 * waves * slots:  # the last wave is not left mostly empty
            return splits
    return most
