"""The recorded run of lessons 14 and 16: FP8 and the softmax ideas, on an H100."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from flashlab.measure.recording import Recording
from flashlab.softmax_ideas import Ideas

RECORDED = Path(__file__).with_name("h200_frontier.json")


class Shape(NamedTuple):
    """A shape of the benchmark's grid: 16,384 tokens in the batch, and 2,048 features in all."""

    head_dim: int
    length: int
    causal: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return 16384 // self.length, 2048 // self.head_dim, self.length, self.head_dim

    @property
    def flops(self) -> int:
        return 4 * 16384 * 2048 * self.length // (2 if self.causal else 1)


FP8_SHAPES = [Shape(d, n, c) for d in (64, 128) for c in (False, True) for n in (1024, 4096, 16384)]
FP8_CONTENDERS = (
    "portable bfloat16", "portable FP8", "hopper bfloat16", "hopper FP8", "FP8 with quantising"
)  # fmt: skip

IDEA_SHAPES = [Shape(d, n) for d in (64, 128) for n in (4096, 16384)]
ONE_PRODUCT = "rescale by one TF32 product, unguarded"  # not verified: the idea at its cheapest
IDEAS = {
    "none": Ideas(),
    "row sum by matmul": Ideas(matmul_sum=True),
    "rescale by matmul": Ideas(matmul_rescale=True),
    ONE_PRODUCT: Ideas(matmul_rescale=True, guard=False),
    "lazy rescale": Ideas(lazy_rescale=True),
    "polynomial exp2": Ideas(polynomial_exp=True),
    "all four": Ideas(True, True, True, True),
}


@dataclass(frozen=True)
class Timing:
    contender: str
    shape: Shape
    tiles: str  # "" where the contender chose its own
    rounds: list[float]  # the median milliseconds of each round

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)

    @property
    def tflops(self) -> float:
        return self.shape.flops / self.ms / 1e9


@dataclass(frozen=True)
class Frontier(Recording):
    """What `tools/recorders/record_frontier.py` writes."""

    fp8: list[Timing]  # FP8_CONTENDERS on FP8_SHAPES, the portable FP8 kernel in several tiles
    ideas: list[Timing]  # IDEAS on IDEA_SHAPES, each in several tiles
    # Relative errors of `o`, by their norms.
    errors: dict[str, dict[str, float]]  # by kind of input, then by what is set against what
    idea_errors: dict[str, float]  # by entry of IDEAS, in float16 against float64
    sums: dict[str, dict[str, float]]  # by how many terms, then by where their sum is kept
    # By entry of IDEAS, at head dimension 128: "registers", "spilled bytes", and how many
    # instructions of each kind one thread has in the loop over whole tiles.
    loops: dict[str, dict[str, int]]

    def timing(self, contender: str, shape: Shape) -> Timing:
        """That contender on that shape, in its fastest tiles."""
        rows = (t for t in (*self.fp8, *self.ideas) if (t.contender, t.shape) == (contender, shape))
        if (best := min(rows, key=lambda t: t.ms, default=None)) is None:
            raise ValueError(f"{contender!r} was not timed on {shape}")
        return best

    def speedup(self, contender: str, over: str, shape: Shape) -> float:
        return self.timing(over, shape).ms / self.timing(contender, shape).ms


def with_outliers(*shape: int, seed: int = 0) -> Tensor:
    """FlashAttention-3's test input: standard normal, with N(0, 100) added to 1 entry in 1,000."""
    generator = torch.Generator().manual_seed(seed)
    x, extra = torch.randn(2, *shape, generator=generator)
    return x + 10 * extra * (torch.rand(shape, generator=generator) < 0.001)


def relative_error(found: Tensor, right: Tensor) -> float:
    return float((found.double() - right.double()).norm() / right.double().norm())


def recorded(path: Path = RECORDED) -> Frontier:
    """The H200 run that ships with the package, or another that the recorder wrote."""
    data = Frontier.read_parts(path)
    for part in ("fp8", "ideas"):
        data[part] = [Timing(**row | {"shape": Shape(*row["shape"])}) for row in data[part]]
    return Frontier(**data)
