"""A benchmark's results: their form, their file, and the run that ships with the package."""

import dataclasses
import json
import math
import os
import statistics
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FORMAT = 1

FLASHLAB = "flashlab"
PORTABLE = "portable kernels"  # on a GPU where flashlab has faster ones
LESSON = "lesson kernels"
NAIVE = "naive"
FA2 = "torch FA-2"
CUDNN = "torch cuDNN"
FUSED = "torch fused"  # torch's CPU kernel
SDPA = "torch SDPA"  # whichever kernel torch picks
FLEX = "FlexAttention"
FA4 = "FlashAttention-4"
PEERS = FA2, CUDNN, FUSED, SDPA, FLEX, FA4

Direction = Literal["forward", "backward"]
Status = Literal["ok", "wrong", "failed", "out of memory", "unsupported"]
DIRECTIONS: tuple[Direction, ...] = typing.get_args(Direction)


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    head_dim: int
    causal: bool

    def flops(self, direction: Direction) -> float:
        """The usual count: two products forward and five backward, halved when causal."""
        product = 2 * self.batch * self.heads * self.length**2 * self.head_dim
        return product * (2 if direction == "forward" else 5) / (2 if self.causal else 1)

    def shrunk(self, factor: int) -> "Shape":
        """With batch, heads and length divided, for a quick trial."""
        batch, heads, length = (max(x // factor, 1) for x in (self.batch, self.heads, self.length))
        return Shape(batch, heads, length, self.head_dim, self.causal)

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.heads}x{self.length}x{self.head_dim}"
        return f"{sizes} causal" if self.causal else sizes


@dataclass(frozen=True)
class Row:
    """One contender on one shape in one direction. Only an "ok" row has figures."""

    contender: str
    shape: Shape
    direction: Direction
    status: Status
    ms: float | None = None
    peak_bytes: int | None = None  # beyond the inputs; "backward" covers both passes
    note: str = ""

    def __post_init__(self) -> None:
        if self.status == "ok" and not (self.ms and self.ms > 0 and self.peak_bytes is not None):
            raise ValueError('a row that is "ok" needs a positive ms and a peak_bytes')

    @property
    def tflops(self) -> float | None:
        return self.shape.flops(self.direction) / self.ms / 1e9 if self.ms else None


@dataclass(frozen=True)
class Timing:
    """One contender on one case of a task beyond the grid. Only an "ok" one has figures."""

    task: str
    case: str
    contender: str
    status: Status
    ms: float | None = None
    flops: float | None = None  # those that the task needs
    bytes: int | None = None  # of the keys and values that it must read
    note: str = ""

    def __post_init__(self) -> None:
        if self.status == "ok" and not (self.ms and self.ms > 0):
            raise ValueError('a timing that is "ok" needs a positive ms')

    @property
    def tflops(self) -> float | None:
        return self.flops / self.ms / 1e9 if self.flops and self.ms else None

    @property
    def tb_per_s(self) -> float | None:
        return self.bytes / self.ms / 1e9 if self.bytes and self.ms else None


@dataclass(frozen=True)
class Results:
    card: str
    device: str  # "cuda" or "cpu"
    versions: dict[str, str]
    commit: str | None
    dirty: bool | None  # whether the code differed from that commit
    date: str
    dtype: str
    method: str
    matmul_tflops: float  # the GPU's ceilings, measured in the same run
    copy_tb_per_s: float
    rows: tuple[Row, ...] = dataclasses.field(repr=False)
    timings: tuple[Timing, ...] = dataclasses.field(default=(), repr=False)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(row.contender for row in self.rows))

    @property
    def shapes(self) -> list[Shape]:
        return list(dict.fromkeys(row.shape for row in self.rows))

    def of(self, contender: str, direction: Direction = "forward") -> dict[Shape, Row]:
        """One contender's rows, by shape."""
        if contender not in self.contenders:
            raise ValueError(f"contender must be one of {self.contenders}, got {contender!r}")
        if direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {DIRECTIONS}, got {direction!r}")
        return {
            r.shape: r for r in self.rows if (r.contender, r.direction) == (contender, direction)
        }

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(timing.task for timing in self.timings))

    def task(self, name: str) -> dict[str, dict[str, Timing]]:
        """One task's timings, by case and then by contender."""
        if name not in self.tasks:
            raise ValueError(f"task must be one of {self.tasks}, got {name!r}")
        cases: dict[str, dict[str, Timing]] = {}
        for timing in self.timings:
            if timing.task == name:
                cases.setdefault(timing.case, {})[timing.contender] = timing
        return cases

    def only(self, shapes: Iterable[Shape]) -> "Results":
        """The same run, cut down to these shapes."""
        kept = set(shapes)
        return dataclasses.replace(self, rows=tuple(r for r in self.rows if r.shape in kept))

    def speedups(
        self, contender: str, over: str, direction: Direction = "forward"
    ) -> dict[Shape, float]:
        """How many times as fast `contender` is, on each shape where both were timed."""
        theirs = {shape: row.ms for shape, row in self.of(over, direction).items()}
        return {
            shape: ms / row.ms
            for shape, row in self.of(contender, direction).items()
            if row.ms and (ms := theirs.get(shape))
        }

    def speedup(self, contender: str, over: str, direction: Direction = "forward") -> float:
        """The geometric mean of `speedups`."""
        if not (ratios := self.speedups(contender, over, direction)):
            raise ValueError(f"{contender} and {over} were never both timed {direction} on a shape")
        return statistics.geometric_mean(ratios.values())

    def against_best(self, direction: Direction, task: str | None = None) -> dict[str, "Race"]:
        """flashlab beside the fastest peer, on each shape of the grid or each case of a task."""
        cases: dict[str, dict[str, float]] = {}
        if task is None:
            for row in self.rows:
                if row.ms and row.direction == direction:
                    cases.setdefault(str(row.shape), {})[row.contender] = row.ms
        else:
            for case, timings in self.task(task).items():
                if (name := case.removesuffix(f", {direction}")) != case:
                    cases[name] = {who: each.ms for who, each in timings.items() if each.ms}
        races = {}
        for case, times in cases.items():
            if FLASHLAB in times and (others := [(times[x], x) for x in PEERS if x in times]):
                ms, peer = min(others)
                races[case] = Race(peer, ms / times[FLASHLAB])
        return races


class Race(typing.NamedTuple):
    peer: str
    speedup: float  # flashlab's speed, as a multiple of that peer's


def save(results: Results, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    text = json.dumps({"format": FORMAT, **dataclasses.asdict(results)}, indent=1, allow_nan=False)
    with open(path, "w" if overwrite else "x", encoding="utf-8", newline="\n") as file:
        file.write(text + "\n")


def load(path: str | os.PathLike[str]) -> Results:
    """Read what `flashlab bench` wrote. Fields that this version does not know are ignored."""
    try:
        data = json.loads(Path(path).read_bytes())  # from bytes, json sees past a byte-order mark
    except ValueError as error:
        raise ValueError(f"{path} is not complete JSON; was it cut short? ({error})") from None
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f'{path} is not from `flashlab bench`: it has no "format" number')
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this flashlab reads up to {FORMAT}: upgrade flashlab"
        )
    try:
        return _parse(Results, data, "results")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def recorded(gpu: Literal["h100", "h200"] = "h100") -> Results:
    """A run that ships with the package, for machines with no GPU to draw.

    The Hopper kernels' figures are in the H200's. The H100's has an older version of them.
    """
    return load(Path(__file__).with_name(f"{gpu}.json"))


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value` from JSON as the annotation `kind`, or an error that says where it does not fit."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _parse(args[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        found = {}
        for field in dataclasses.fields(kind):
            if field.name in value:
                found[field.name] = _parse(field.type, value[field.name], f"{where}.{field.name}")
            elif field.default is dataclasses.MISSING:
                raise ValueError(f"{where} has no {field.name!r}")
        return kind(**found)
    if origin is tuple and isinstance(value, list):
        return tuple(_parse(args[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _parse(args[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is kind or (origin is Literal and value in args):
        return value
    expected = f"one of {args}" if origin is Literal else (origin or kind).__name__
    raise ValueError(f"{where} should be {expected}, got {value!r:.40}")
