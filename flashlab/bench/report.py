"""A benchmark's results as tables for the terminal."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from flashlab.measure.results import DIRECTIONS, FLASHLAB, Direction, Results, Row, Timing

_TITLES = {
    "window": "A causal window of 1,024 keys at length 16,384",
    "packed": "16 causal sequences of mixed lengths",
    "options": "What each of flashlab's options costs",
    "decode": "Decoding by CUDA-graph replay, batch x keys",
    "splits": "Decoding with each number of splits",
    "suite": "The attention of today's models: causal, 16,384 tokens",
    "llama": "A small Llama through transformers",
    "dense": "Dense attention off the grid",
    "threaded": "The grid's backward passes, on autograd's own thread",
    "ladder": "From lesson 08 to the Hopper kernel, forward",
    "host": "Host time of a tiny call",
}


class _Table:
    """Columns that the terminal has no room for go on in another table, below."""

    def __init__(self, title: str, *header: str) -> None:
        self.title, self.rows = title, [header]

    def add_row(self, *cells: str) -> None:
        self.rows.append(cells)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        first, *columns = zip(*self.rows, strict=True)
        groups, title = [[first]], self.title
        for column in columns:
            width = sum(max(map(len, each)) + 3 for each in (*groups[-1], column)) + 1
            if width > options.max_width and len(groups[-1]) > 1:
                groups.append([first])
            groups[-1].append(column)
        for group in groups:
            header, *rows = zip(*group, strict=True)
            table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
            table.min_width, title = len(title), ""
            table.add_column(header[0], no_wrap=True)
            for name in header[1:]:
                table.add_column(name, justify="right")
            for row in rows:
                table.add_row(*row)
            yield table


def report(results: Results) -> Iterator[RenderableType]:
    yield Text(
        f"{results.card}, {results.dtype}. Ceilings: {results.matmul_tflops:.3g} TFLOP/s in a "
        f"matmul, {results.copy_tb_per_s:.3g} TB/s in a copy.\n"
        "Shapes are batch x heads x length x head dimension.\n"
    )
    unit, speed = ("TFLOP/s", _tflops) if results.device == "cuda" else ("ms", _ms)
    for direction in DIRECTIONS:
        yield _table(results, direction, f"{direction.capitalize()}, {unit}", speed)
    title = "Peak memory beyond the inputs, forward and backward together, MB"
    yield _table(results, "backward", title, lambda row: f"{(row.peak_bytes or 0) / 1e6:,.0f}")
    if FLASHLAB in results.contenders:
        yield _ratios(results)
    for task in results.tasks:
        yield _task(task, results.task(task))
    yield from _against_best(results, "grid", None)
    if "suite" in results.tasks:
        yield from _against_best(results, "models", "suite")
    for each in results.timings:
        if each.status in ("wrong", "failed"):
            yield Text(f"{each.contender}, {each.task}, {each.case}: {each.note}", style="red")
    for row in results.rows:
        if row.status in ("wrong", "failed"):
            yield Text(f"{row.contender}, {row.shape}, {row.direction}: {row.note}", style="red")


def _tflops(row: Row) -> str:
    return f"{row.tflops:,.1f}"


def _ms(row: Row) -> str:
    return f"{row.ms:,.1f}"


def _table(
    results: Results, direction: Direction, title: str, cell: Callable[[Row], str]
) -> _Table:
    table = _Table(title, "shape", *results.contenders)
    columns = [results.of(name, direction) for name in results.contenders]
    for shape in results.shapes:
        rows = (column[shape] for column in columns)
        table.add_row(str(shape), *(cell(r) if r.status == "ok" else r.status for r in rows))
    return table


def _task(name: str, cases: dict[str, dict[str, Timing]]) -> _Table:
    cells = {(who, case): _timing(t) for case in cases for who, t in cases[case].items()}
    down, across = list(dict.fromkeys(who for who, _ in cells)), list(cases)
    if len(across) > 4:  # too many to stand side by side
        down, across, cells = across, down, {key[::-1]: cell for key, cell in cells.items()}
    table = _Table(_TITLES.get(name, name), "", *across)
    for row in down:
        table.add_row(row, *(cells.get((row, column), "") for column in across))
    return table


def _timing(timing: Timing) -> str:
    if timing.ms is None:
        return timing.status
    time = f"{timing.ms * 1e3:,.1f} us"
    if timing.tflops:
        return f"{time}, {timing.tflops:.0f} TFLOP/s"
    return f"{time}, {timing.tb_per_s:.2f} TB/s" if timing.tb_per_s else time


def _ratios(results: Results) -> _Table:
    table = _Table(f"Speed of {FLASHLAB}, geometric mean", "against", *DIRECTIONS)
    for other in results.contenders:
        if other != FLASHLAB:
            table.add_row(other, *(_ratio(results, other, direction) for direction in DIRECTIONS))
    return table


def _against_best(results: Results, name: str, task: str | None) -> Iterator[_Table]:
    races = [results.against_best(direction, task) for direction in DIRECTIONS]
    if not all(races):
        return
    table = _Table(f"Speed of {FLASHLAB} against the best peer: the {name}", "", *DIRECTIONS)
    for case in dict.fromkeys(case for each in races for case in each):
        cells = (f"{x.speedup:.2f}x {x.peer}" if (x := each.get(case)) else "" for each in races)
        table.add_row(case, *cells)
    means = (geometric_mean(race.speedup for race in each.values()) for each in races)
    table.add_row("geometric mean", *(f"{mean:.2f}x" for mean in means))
    yield table


def _ratio(results: Results, other: str, direction: Direction) -> str:
    shared = len(results.speedups(FLASHLAB, other, direction))
    if not shared:
        return "not timed"
    partly = f" ({shared} of {len(results.shapes)} shapes)" if shared < len(results.shapes) else ""
    return f"{results.speedup(FLASHLAB, other, direction):.2f}x{partly}"
