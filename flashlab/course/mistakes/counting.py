"""Counts of bytes, FLOPs and seconds, and the ways in which they go wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from flashlab.course.exercise import Mistake

Shape = tuple[int, ...]
Area = Callable[[int, int], int]  # of the scores, from n_q and n_k

_NOT_BYTES = "it counts numbers, not bytes"
_SQUARES: dict[str, Area] = {
    "the scores are taken to be n_q by n_q": lambda n_q, n_k: n_q * n_q,
    "the scores are taken to be n_k by n_k": lambda n_q, n_k: n_k * n_k,
}


@dataclass(frozen=True, kw_only=True)
class ScoreBytes:
    matrices: Callable[[int, int], int] = lambda batch, heads: batch * heads
    area: Area = lambda n_q, n_k: n_q * n_k
    size: Callable[[torch.dtype], int] = lambda dtype: dtype.itemsize

    def __call__(self, batch: int, heads: int, n_q: int, n_k: int, dtype: torch.dtype) -> int:
        return self.matrices(batch, heads) * self.area(n_q, n_k) * self.size(dtype)


SCORE_BYTES = [
    Mistake(_NOT_BYTES, ScoreBytes(size=lambda dtype: 1)),
    Mistake("it counts bits, not bytes", ScoreBytes(size=lambda dtype: 8 * dtype.itemsize)),
    Mistake("every dtype is taken to be 4 bytes wide", ScoreBytes(size=lambda dtype: 4)),
    Mistake(
        "it counts two matrices for each head, where only S is asked for",
        ScoreBytes(matrices=lambda batch, heads: 2 * batch * heads),
    ),
    Mistake(
        "it counts only one text of the batch",
        ScoreBytes(matrices=lambda batch, heads: heads),
        "Heads and batches",
    ),
    Mistake(
        "it counts only one head of each text",
        ScoreBytes(matrices=lambda batch, heads: batch),
        "Heads and batches",
    ),
    *(Mistake(when, ScoreBytes(area=area), "Many queries") for when, area in _SQUARES.items()),
]


@dataclass(frozen=True, kw_only=True)
class Flops:
    heads: Callable[[Shape], int] = lambda leading: math.prod(leading)
    area: Area = lambda n_q, n_k: n_q * n_k
    per_score: Callable[[int, int], int] = lambda d, d_v: 2 * d + 2 * d_v

    def __call__(self, q: Shape, k: Shape, v: Shape) -> int:
        return self.heads(q[:-2]) * self.area(q[-2], k[-2]) * self.per_score(q[-1], v[-1])


_ONE_PRODUCT = "only one of the two matrix products is counted"
_ONE_WIDTH = "both products are given the same width, though d and d_v differ"

FLOPS = [
    Mistake(
        "a multiply with its add counts as one FLOP, not two",
        Flops(per_score=lambda d, d_v: d + d_v),
    ),
    Mistake(_ONE_PRODUCT, Flops(per_score=lambda d, d_v: 2 * d)),
    Mistake(_ONE_PRODUCT, Flops(per_score=lambda d, d_v: 2 * d_v)),
    Mistake(_ONE_WIDTH, Flops(per_score=lambda d, d_v: 4 * d)),
    Mistake(_ONE_WIDTH, Flops(per_score=lambda d, d_v: 4 * d_v)),
    Mistake("it counts only one head", Flops(heads=lambda leading: 1)),
    Mistake(
        "only the first two leading dimensions are counted",
        Flops(heads=lambda leading: math.prod(leading[:2])),
    ),
    *(Mistake(when, Flops(area=area)) for when, area in _SQUARES.items()),
]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    area: Area = lambda n_q, n_k: n_q * n_k
    trips: int = 4  # of S and P together
    v_width: Callable[[int, int], int] = lambda d, d_v: d_v
    o: Callable[[int, int, int, int], int] = lambda n_q, n_k, d, d_v: n_q * d_v
    size: Callable[[int], int] = lambda size: size

    def __call__(self, n_q: int, n_k: int, d: int, d_v: int, size: int) -> int:
        d_v = self.v_width(d, d_v)
        thin = (n_q + n_k) * d + n_k * d_v + self.o(n_q, n_k, d, d_v)
        return (thin + self.trips * self.area(n_q, n_k)) * self.size(size)


TRAFFIC = [
    Mistake(
        "S and P make two trips between them, though each is both written and read",
        Traffic(trips=2),
    ),
    Mistake("one of the trips that S and P make is left out", Traffic(trips=3)),
    Mistake(
        "it counts what the kernels read, and not what they write",
        Traffic(trips=2, o=lambda n_q, n_k, d, d_v: 0),
    ),
    Mistake("O is never written", Traffic(o=lambda n_q, n_k, d, d_v: 0)),
    Mistake("O is given the shape of V", Traffic(o=lambda n_q, n_k, d, d_v: n_k * d_v)),
    Mistake("O is given the shape of Q", Traffic(o=lambda n_q, n_k, d, d_v: n_q * d)),
    Mistake("V and O are taken to be as wide as Q and K", Traffic(v_width=lambda d, d_v: d)),
    Mistake(_NOT_BYTES, Traffic(size=lambda size: 1)),
    *(Mistake(when, Traffic(area=area)) for when, area in _SQUARES.items()),
]

Kernels = Sequence[tuple[int, int]]  # the FLOPs and the traffic of each


@dataclass(frozen=True, kw_only=True)
class Roofline:
    grouped: Callable[[Kernels], Kernels] = lambda kernels: kernels
    within: Callable[[float, float], float] = lambda arithmetic, traffic: max(arithmetic, traffic)
    across: Callable[[list[float]], float] = lambda times: sum(times)

    def __call__(self, kernels: Kernels, flops_rate: float, byte_rate: float) -> float:
        times = [self.within(f / flops_rate, b / byte_rate) for f, b in self.grouped(kernels)]
        return self.across(times)


_ONE_KERNEL = "only one kernel of the program is counted"

ROOFLINE = [
    Mistake(
        "a kernel's two times are added, though its arithmetic and its traffic overlap",
        Roofline(within=lambda arithmetic, traffic: arithmetic + traffic),
    ),
    Mistake("a kernel is given the shorter of its two times", Roofline(within=min)),
    Mistake("only the arithmetic takes time", Roofline(within=lambda arithmetic, _: arithmetic)),
    Mistake("only the traffic takes time", Roofline(within=lambda _, traffic: traffic)),
    Mistake(
        "the program takes only as long as its slowest kernel, as if all ran at once",
        Roofline(across=max),
    ),
    Mistake(_ONE_KERNEL, Roofline(grouped=lambda kernels: kernels[:1])),
    Mistake(_ONE_KERNEL, Roofline(grouped=lambda kernels: kernels[-1:])),
    Mistake(
        "the FLOPs and the bytes are totalled first, as if the kernels were fused into one",
        Roofline(
            grouped=lambda kernels: [(sum(f for f, _ in kernels), sum(b for _, b in kernels))]
        ),
    ),
]
