"""Check and time the FP8 kernel and the softmax ideas on this GPU."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.attention.flash import flash_attention
from flashlab.attention.forward_only import fp8_attention, matrices
from flashlab.attention.verified import Reference
from flashlab.bench.meters import Meter
from flashlab.bench.rounds import BUDGET_MS, require_right, running_order
from flashlab.kernels.launch import Tiles
from flashlab.measure import frontier
from flashlab.measure.frontier import IDEAS, ONE_PRODUCT, Shape, Timing
from flashlab.options import Options
from tools.sweeps import WORKERS, compile_in_parallel, time_in_rounds

ROUNDS = 5
REST_S = 0.06  # before each timing; with none, the GPU's clock depends on who ran before
CHECKED = 128  # the last rows of the last head
FP8_TILES = [
    (Tiles(64, 128, 4, 2), 168), (Tiles(64, 128, 4, 2), None), (Tiles(64, 128, 4, 3), None),
    (Tiles(128, 128, 8, 3), None),
]  # fmt: skip
IDEA_TILES = [Tiles(64, 64, 4, 2), Tiles(64, 128, 4, 2), Tiles(128, 64, 4, 2), Tiles(128, 64, 8, 2)]

Calls = dict[tuple[str, str], Callable[[], Tensor]]  # by contender and tiles
Contenders = Callable[[Tensor, Tensor, Tensor, bool], Calls]


def fp8_calls(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Calls:
    from flashlab.kernels.fp8 import hopper as gluon
    from flashlab.kernels.fp8.forward import Setting, forward
    from flashlab.kernels.fp8.quantize import quantize_all

    portable, portable_fp8, hopper, hopper_fp8, whole = frontier.FP8_CONTENDERS
    d = q.shape[3]
    x = quantize_all(q, k, v, *matrices(d, d, True, q.dtype, q.device), True, _scale(q) / d)
    calls: Calls = {
        (portable, ""): partial(flash_attention, q, k, v, causal=causal, backend="triton"),
        (whole, ""): partial(fp8_attention, q, k, v, causal=causal),
    }
    if q.is_cuda and torch.cuda.get_device_capability() == (9, 0):
        calls[hopper, ""] = partial(flash_attention, q, k, v, causal=causal, backend="hopper")
        calls[hopper_fp8, ""] = partial(_o, gluon.forward, x, q, v, causal)
    for tiles, registers in FP8_TILES:
        name = describe(tiles) + (f", {registers} registers" if registers else "")
        calls[portable_fp8, name] = partial(_o, forward, x, q, v, causal, Setting(tiles, registers))
    return calls


def idea_calls(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Calls:
    return {
        (name, describe(tiles)): partial(_o, with_idea, name, q, k, v, causal, tiles)
        for name in IDEAS
        for tiles in IDEA_TILES
    }


def with_idea(
    name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """`(o, lse)` from the tensorized kernel, with this entry of `IDEAS`."""
    from flashlab.kernels.tensorized.forward import forward

    options = Options(scale=_scale(q), right=0 if causal else None)
    precision = "tf32" if name == ONE_PRODUCT else "tf32x3"
    return forward(q, k, v, options, IDEAS[name], tiles, precision)


def describe(tiles: Tiles) -> str:
    return "{} x {}, {} warps, {} stages".format(*tiles)


def timings(contenders: Contenders, shapes: list[Shape], meter: Meter) -> list[dict[str, Any]]:
    """A `Timing` for each contender on each shape. A wrong result ends it."""
    found = []
    for shape in shapes:
        q, k, v = _inputs(shape.sizes, meter.device)
        calls = contenders(q, k, v, shape.causal)
        last = q[-1, -1, -CHECKED:], k[-1, -1], v[-1, -1]
        reference = Reference(*last, causal=shape.causal)
        for (name, tiles), run in calls.items():
            o = run()
            faults = partial(_faults, name, o[-1, -1, -CHECKED:], reference)
            require_right({f"{name} ({tiles})": o}, faults)
        orders = (running_order(list(calls), i * len(calls) // ROUNDS) for i in range(ROUNDS))
        rounds = time_in_rounds(calls, orders, meter, BUDGET_MS, REST_S)
        found += [Timing(name, shape, tiles, ms) for (name, tiles), ms in rounds.items()]
    return [dataclasses.asdict(timing) for timing in found]


def _faults(name: str, o: Tensor, reference: Reference) -> list[str]:
    if "FP8" in name or name == ONE_PRODUCT:  # these do not claim to be exact
        error = frontier.relative_error(o, reference.exact["o"])
        return [] if error < 0.1 else [f"{name} is off by {error:.0%}"]
    return [f"{name}: {fault}" for fault in reference.faults(o=o)]


def compile_all(device: torch.device) -> None:
    """Fill Triton's cache on every core."""
    for compiled in compile_in_parallel(_compile_some, [(device, i) for i in range(WORKERS)]):
        compiled.result()


def _compile_some(device: torch.device, worker: int) -> None:
    runs: list[Callable[[], Tensor]] = []
    for head_dim in (64, 128):
        q, k, v = _inputs((1, 16, 1024, head_dim), device)
        for calls in (idea_calls(q, k, v, False), *(fp8_calls(q, k, v, c) for c in (False, True))):
            runs += calls.values()
    for run in runs[worker::WORKERS]:
        run()


def _inputs(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(3, *sizes, dtype=torch.bfloat16, device=device, generator=generator)


def _scale(q: Tensor) -> float:
    return q.shape[-1] ** -0.5


def _o(forward: Callable[..., tuple[Tensor, Tensor]], *args: Any) -> Tensor:
    return forward(*args)[0]
