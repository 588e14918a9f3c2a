"""Record the measurements of lessons 14 and 16 on this GPU, into OUT/h200_frontier.json.

A part that fails is left out, and the rest is kept.
"""

from pathlib import Path

import click
import torch

from flashlab import fp8_attention, naive_attention
from flashlab.bench.meters import CudaMeter, Meter
from flashlab.kernels.compile import compile_for
from flashlab.measure import frontier
from flashlab.measure.frontier import IDEAS, relative_error
from tools.recorders import frontier_runs, recording
from tools.recorders.frontier_runs import CHECKED, IDEA_TILES, ROUNDS, timings, with_idea

ERROR_SHAPE = 1, 8, 4096, 128
TERMS = 128, 1024, 4096, 16384, 65536
TIMED = (
    "Standard normal bfloat16 inputs, 16,384 tokens in the batch and 2,048 features in all. Each "
    f"result is first checked: all for being finite, and {CHECKED} rows against float64. {ROUNDS} "
    f"rounds in rotating order, each timing after {frontier_runs.REST_S} s of rest, by CUDA "
    "events, with the L2 cache flushed before each call."
)
METHOD = {
    "fp8": f"{TIMED} With quantising is fp8_attention with its defaults. The others have none.",
    "ideas": f"{TIMED} No mask.",
    "errors": f"bfloat16 inputs of shape {ERROR_SHAPE}, no mask. Outliers: one entry in 1,000 of "
    "q, k and v has N(0, 100) added.",
    "idea_errors": f"Standard normal float16 inputs of shape {ERROR_SHAPE}, no mask.",
    "sums": "Products of e4m3 numbers drawn evenly from 0 to 1, against their sum in float64.",
    "loops": "Compiled for sm_90, bfloat16, head dimension 128, "
    f"{frontier_runs.describe(IDEA_TILES[0])}. Both sides of a branch are counted.",
}


def errors(device: torch.device) -> dict[str, dict[str, float]]:
    found = {}
    torch.manual_seed(0)
    for kind, draw in (("normal", torch.randn), ("outliers", frontier.with_outliers)):
        q, k, v = draw(3, *ERROR_SHAPE).to(device, torch.bfloat16)
        right = naive_attention(q.double(), k.double(), v.double())
        kernel, twin = (fp8_attention(q, k, v, backend=name) for name in ("auto", "torch"))
        plain = fp8_attention(q, k, v, rotate=False, block_scales=False)
        found[kind] = {
            "kernel against PyTorch": relative_error(kernel, twin),
            "kernel against float64": relative_error(kernel, right),
            "PyTorch against float64": relative_error(twin, right),
            "kernel with one scale and no rotation against float64": relative_error(plain, right),
        }
    return found


def idea_errors(device: torch.device) -> dict[str, float]:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *ERROR_SHAPE).to(device, torch.float16)
    right = naive_attention(q.double(), k.double(), v.double())
    return {name: relative_error(with_idea(name, q, k, v)[0], right) for name in IDEAS}


def sums(device: torch.device) -> dict[str, dict[str, float]]:
    from flashlab.kernels.fp8.long_sum import SIDE, STEP, long_sum

    found = {}
    torch.manual_seed(0)
    for terms in TERMS:
        a, b = torch.rand(2, SIDE, terms).to(torch.float8_e4m3fn).to(device)
        right = a.double() @ b.double().T
        found[str(terms)] = {
            "tensor core": relative_error(long_sum(a, b, True), right),
            f"float32 every {STEP} terms": relative_error(long_sum(a, b, False), right),
        }
    return found


def loops() -> dict[str, dict[str, int]]:
    found = {}
    q = torch.empty(1, 16, 1024, 128, dtype=torch.bfloat16)
    for name in IDEAS:
        (kernel,) = compile_for(90, with_idea, name, q, q, q, False, IDEA_TILES[0])
        loop = kernel.main_loop()
        products, exps = (sum(word in line for line in loop) for word in ("MMA", "MUFU.EX2"))
        found[name] = {
            "registers": kernel.registers,
            "spilled bytes": kernel.spilled_bytes,
            "tensor core": products,
            "exp2": exps,
            "other": len(loop) - products - exps,
        }
    return found


def record(out: Path, meter: Meter) -> None:
    parts = {
        "fp8": lambda: timings(frontier_runs.fp8_calls, frontier.FP8_SHAPES, meter),
        "ideas": lambda: timings(frontier_runs.idea_calls, frontier.IDEA_SHAPES, meter),
        "errors": lambda: errors(meter.device),
        "sums": lambda: sums(meter.device),
        "idea_errors": lambda: idea_errors(meter.device),
        "loops": loops,
    }
    data = recording.heading(meter.device, METHOD)
    recording.record_parts(out / frontier.RECORDED.name, data, parts)


@click.command(help=__doc__)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
def main(out: Path) -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise click.ClickException("this needs a CUDA GPU with FP8: compute capability 8.9 or more")
    meter = CudaMeter()
    frontier_runs.compile_all(meter.device)
    record(out, meter)


if __name__ == "__main__":
    main()
