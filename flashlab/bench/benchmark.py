"""A whole run of the benchmark: the machine's ceilings, the grid, and the tasks beyond it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from flashlab.attention.verified import Reference
from flashlab.bench import contenders as defaults
from flashlab.bench import provenance
from flashlab.bench.contenders import Contender
from flashlab.bench.meters import CudaMeter, Meter
from flashlab.bench.rounds import (
    BACKWARD,
    Comparison,
    Entry,
    Outcome,
    compare,
    last_head,
    out_of_memory,
)
from flashlab.bench.tasks import Tasks
from flashlab.measure.results import DIRECTIONS, FLASHLAB, Results, Row, Shape, Timing

Progress = Callable[[int, int, str], None]  # steps done, steps in all, what comes next


def run(
    device: str,
    *,
    shapes: Sequence[Shape] | None = None,
    contenders: Sequence[Contender] | None = None,
    progress: Progress = lambda done, total, doing: None,
    keep: Callable[[Results], None] = lambda so_far: None,
) -> Results:
    """Compare the contenders on "cuda" or "cpu". Each device has its own defaults.

    With the defaults, a GPU that runs the Triton kernels also gets the tasks beyond the grid.
    `keep` is given the results so far, after each shape and each task.
    """
    tasks = {}
    if device == "cuda":
        meter: Meter = CudaMeter()
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        if shapes is None and contenders is None and not defaults.triton_obstacle():
            tasks = Tasks(meter.device, dtype).all()
        shapes, contenders, rounds = shapes or defaults.GPU_GRID, contenders or defaults.on_gpu(), 4
    elif device == "cpu":
        meter, dtype = Meter(), torch.float32
        shapes, contenders, rounds = shapes or defaults.CPU_GRID, contenders or defaults.on_cpu(), 3
    else:
        raise ValueError(f'device must be "cuda" or "cpu", got {device!r}')

    steps = len(shapes) + len(tasks) + 1
    progress(0, steps, "ceilings")
    matmul_tflops, copy_tb_per_s = meter.ceilings(dtype)
    commit, dirty = provenance.commit()
    found = Results(
        card=provenance.device_name(meter.device),
        device=device,
        versions=provenance.versions(meter.device),
        commit=commit,
        dirty=dirty,
        date=provenance.today(),
        dtype=str(dtype).removeprefix("torch."),
        method=(
            "Outputs and gradients are first checked: all for being finite, and one head against "
            f"float64. Times are medians over {rounds} rounds in rotating order, through the "
            "public call, forward with no gradient, and backward on its own, by autograd on the "
            f"calling thread. {meter.method}"
        ),
        matmul_tflops=matmul_tflops,
        copy_tb_per_s=copy_tb_per_s,
        rows=(),
        timings=(),
    )
    for i, shape in enumerate(shapes):
        progress(i + 1, steps, str(shape))
        meter.release()
        rows = _run_shape(shape, contenders, dtype, meter, range(i * rounds, (i + 1) * rounds))
        keep(found := replace(found, rows=(*found.rows, *rows)))
    for i, (name, task) in enumerate(tasks.items()):
        progress(len(shapes) + i + 1, steps, name)
        meter.release()
        timings = run_task(name, task, meter, 2 * rounds)
        keep(found := replace(found, timings=(*found.timings, *timings)))
    progress(steps, steps, "done")
    return found


def run_task(
    name: str, task: Callable[[], Iterator[Comparison]], meter: Meter, rounds: int
) -> list[Timing]:
    """Every case of a task. If its inputs cannot even be made, one timing says why."""
    found, whole = [], Outcome()
    with whole.catching():
        for case, mode, entries in task():
            outcomes = compare(entries, [mode], meter, range(rounds))
            for entry, its in zip(entries, outcomes.values(), strict=True):
                flops = entry.flops and entry.flops * (2.5 if mode in BACKWARD else 1)
                timing = Timing(name, case, entry.contender, its.status, its.ms, note=its.note)
                found.append(replace(timing, flops=flops, bytes=entry.bytes) if its.ms else timing)
    if whole.status != "ok":
        found.append(Timing(name, "", FLASHLAB, whole.status, note=whole.note))
    return found


def _run_shape(
    shape: Shape, contenders: Sequence[Contender], dtype: torch.dtype, meter: Meter, turns: range
) -> list[Row]:
    keys = [(contender.name, direction) for contender in contenders for direction in DIRECTIONS]
    try:
        entries = _entries(shape, contenders, dtype, meter.device)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return [Row(name, shape, direction, "out of memory") for name, direction in keys]
    outcomes = compare(entries, DIRECTIONS, meter, turns, peaks=True)
    return [
        Row(name, shape, direction, its.status, its.ms, its.peak_bytes, its.note)
        for (name, direction), its in zip(keys, outcomes.values(), strict=True)
    ]


def _entries(
    shape: Shape, contenders: Sequence[Contender], dtype: torch.dtype, device: torch.device
) -> list[Entry]:
    size = shape.batch, shape.heads, shape.length, shape.head_dim
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, do = (
        torch.randn(size, dtype=dtype, device=device, generator=generator) for _ in range(4)
    )
    reference = Reference(*(x[-1, -1] for x in (q, k, v, do)), causal=shape.causal)
    return [
        Entry(
            each.name,
            partial(each.attend, causal=shape.causal),
            (q, k, v),
            last_head(reference.times(each.slack)),
            context=each.context,
            do=do,
        )
        for each in contenders
    ]
