"""Random calls over all the options that the Hopper kernels take, and the check of one."""

import random
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from flashlab.attention.verified import Reference
from flashlab.options import Options
from tests.attention.harness import DEVICE, LAYOUTS, qkv, randn


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    do: Tensor
    dlse: Tensor | None
    options: Options

    def run(self, forward, backward):
        q, k, v, do, dlse, options = self
        saved = forward(q, k, v, options)
        results = saved._asdict() | backward(q, k, v, saved, do, dlse, options, False)._asdict()
        return {name: x for name, x in results.items() if x is not None}

    def faults(self, results):
        """By the name of the result. Each sequence is checked alone."""
        (q, k, v, do, dlse, options), faults = self, {}
        parts = [(b, b, slice(None), slice(None)) for b in range(len(q))]
        if options.starts_q is not None:
            each = (pairwise(x.tolist()) for x in (options.starts_q, options.starts_k))
            parts = [
                (0, i, slice(*a), slice(*b)) for i, (a, b) in enumerate(zip(*each, strict=True))
            ]
        for batch, sequence, rows, keys in parts:
            if not q[batch, :, rows].numel() and not k[batch, :, keys].numel():
                continue
            found = {
                name: x[batch, :, keys if name in ("dk", "dv") else rows]
                for name, x in results.items()
            }
            own = {"scale": options.scale, "softcap": options.softcap}
            if options.mask is not None:
                own["mask"] = options.mask[batch % len(options.mask)]
            if options.slopes is not None:
                own["alibi_slopes"] = options.slopes[sequence]
            if options.sinks is not None:
                own["sinks"] = options.sinks[batch, :, rows, None]
                found["dsinks"] = found["dsinks"][..., None]
            reference = Reference(
                q[batch, :, rows], k[batch, :, keys], v[batch, :, keys], do[batch, :, rows],
                dlse if dlse is None else dlse[batch, :, rows],
                window=(options.left, options.right), **own,
            )  # fmt: skip
            faults |= {fault.split()[0]: fault for fault in reference.faults(**found)}
        return faults


def patchwork(shape, seed):
    """A mask with large patches that are all True, all False or mixed."""
    generator = torch.Generator().manual_seed(seed)
    *lead, n_q, n_k = shape
    tall, wide = (70, 90) if seed % 2 else (256, 256)
    share = torch.randint(3, (*lead, -(-n_q // tall), -(-n_k // wide)), generator=generator) / 2
    share = share.repeat_interleave(tall, -2).repeat_interleave(wide, -1)[..., :n_q, :n_k]
    return (torch.rand(shape, generator=generator) < share).to(DEVICE)


def random_call(kind, seed, longest, most_heads):
    """`kind` holds all that decides which kernels are compiled, as in "192/128 window sinks"."""
    draw, (dims, *words) = random.Random(f"{kind} {seed}"), kind.split()

    def length():
        near_an_edge = 64 * draw.randint(1, longest // 64) + draw.randint(-1, 1)
        return draw.choice([near_an_edge, draw.randint(1, 200), draw.randint(1, longest)])

    batch, group = draw.randint(1, 2), draw.choice([1, 1, 2, 3])
    key_heads, square = draw.randint(1, max(most_heads // group, 1)), draw.random() < 0.6
    n_q = length()
    n_k, heads, sequences = n_q if square else length(), key_heads * group, batch
    options = {"right": draw.choice([None, 0, 0, length()]), "scale": draw.choice([0.1, 0.1, -0.2])}
    if "packed" in words:
        batch, sequences = 1, draw.randint(2, 5)
        rows, keys = ([length(), *(length() * (draw.random() < 0.8) for _ in range(sequences - 1))]
                      for _ in "qk")  # fmt: skip
        starts = [[0, *accumulate(x)] for x in (rows, rows if square else keys)]
        n_q, n_k = starts[0][-1], starts[1][-1]
        options["starts_q"], options["starts_k"] = torch.tensor(starts, device=DEVICE).int()
    if "window" in words:
        options["left"] = draw.choice([0, 127, length(), length()])
    if "mask" in words:
        shape = [draw.choice([1, n]) for n in (batch, heads)] + [draw.choice([1, n_q, n_q]), n_k]
        options["mask"] = patchwork(shape, seed)
    if "softcap" in words:
        options["softcap"] = draw.choice([2.0, 50.0])
    if "alibi" in words:
        options["slopes"] = randn(1, 1, dtype=torch.float32).abs().expand(sequences, heads) / 8
    if "sinks" in words:
        options["sinks"] = 3 * randn(1, 1, n_q, dtype=torch.float32).expand(batch, heads, n_q)

    dtype = torch.float16 if "float16" in words else torch.bfloat16
    leads = {"lead": (batch, heads), "lead_k": (batch, key_heads)}
    q, k, v = qkv(n_q, n_k, *map(int, dims.split("/")), **leads, dtype=dtype, seed=seed)
    if draw.random() < 0.25:  # for the second attempts, and the exact loop
        k[-1, :, draw.randrange(n_k)] *= draw.choice([100, 1000])
    if inside := draw.random() < 0.5:
        q, k, v = map(LAYOUTS["heads_transposed"], (q, k, v))
    do = randn(*q.shape[:3], v.shape[3], dtype=dtype, seed=1000)
    dlse = randn(*q.shape[:3], dtype=torch.float32) if "dlse" in words else None
    options |= {"heads_inside": inside, "deterministic": "deterministic" in words}
    return Call(q, k, v, do, dlse, Options(**options, backend="hopper"))


# Each option with each size of head, and with each other option that it shares code with.
KINDS = (
    "64",
    "128",
    "192/128",
    "256",
    "40 float16 dlse",
    "128 float16 deterministic",
    "64 window sinks deterministic",
    "96/64 window softcap",
    "160/72 window deterministic float16",
    "256 window alibi deterministic",
    "64 packed window alibi",
    "128 packed sinks dlse",
    "192/128 packed softcap",
    "64 mask softcap float16",
    "128 mask",
    "128 mask window alibi sinks",
    "200/256 mask",
)
