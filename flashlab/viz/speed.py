"""Speed and memory against length, drawn from a benchmark's results."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator

from flashlab.measure.results import (
    CUDNN,
    DIRECTIONS,
    FA2,
    FA4,
    FLASHLAB,
    FLEX,
    FUSED,
    LESSON,
    NAIVE,
    PORTABLE,
    Direction,
    Results,
    Row,
    Shape,
)
from flashlab.viz import style
from flashlab.viz.style import Picture

# A colour and a marker for each contender, in the order that they are drawn unless one is given.
_LOOKS = {
    FLASHLAB: (style.Q, "o"),
    CUDNN: (style.V, "D"),
    FA4: (style.INK, "X"),
    FLEX: (style.MUTED, "*"),
    FA2: (style.K, "s"),
    PORTABLE: (style.OUTPUT, "P"),
    LESSON: (style.SKY, "^"),
    NAIVE: (style.SCORES, "v"),
    FUSED: (style.K, "s"),
}
_bytes = EngFormatter("B", places=0)


def speed(
    results: Results,
    direction: Direction | Literal["both"] = "forward",
    contenders: Sequence[str] | None = None,
    *,
    head_dim: int | None = None,
    causal: bool | None = None,
    ceiling: bool = False,
) -> Picture:
    """Arithmetic per second against length, with a panel for each head dimension and mask.

    The title compares the first contender with the second, over the shapes shown, or by default
    flashlab with the best peer on each. `head_dim` and `causal` keep only some panels, and
    `ceiling` adds the GPU's speed in a large matmul.
    """
    results, names = _select(results, contenders, head_dim, causal)
    directions = DIRECTIONS if direction == "both" else (direction,)
    unit, factor = ("TFLOP/s", 1) if results.matmul_tflops >= 2 else ("GFLOP/s", 1000)
    title = _speed_title(results, names, directions, unit, factor)
    races = {d: results.against_best(d).values() for d in directions}
    if contenders is None and len({race.peer for each in races.values() for race in each}) > 1:
        means = {d: geometric_mean(x.speedup for x in each) for d, each in races.items() if each}
        title = _comparison(FLASHLAB, "the best peer", means)
    picture, panels = _draw(
        results, names, directions, title, unit, lambda row: (row.tflops or 0) * factor
    )
    if ceiling:
        top = results.matmul_tflops * factor
        for ax in panels:
            ax.axhline(top, color=style.MUTED, linestyle="--", linewidth=1)
        label = f"a large matmul: {top:,.0f}"
        at = panels[0].get_yaxis_transform()
        panels[0].text(0.03, top * 0.98, label, transform=at, va="top", color=style.MUTED, size=9)
    panels[0].set_ylim(bottom=0)
    return picture


def memory(
    results: Results,
    direction: Direction = "forward",
    contenders: Sequence[str] | None = None,
    *,
    head_dim: int | None = None,
    causal: bool | None = None,
) -> Picture:
    """Peak memory beyond the inputs, against length. "backward" covers both passes together.

    The title compares the hungriest contender with the first of the others.
    """
    results, names = _select(results, contenders, head_dim, causal)
    title, label = _memory_title(results, names, direction), "peak memory (log scale)"
    picture, panels = _draw(
        results, names, (direction,), title, label, lambda row: row.peak_bytes or 0
    )
    panels[0].set_yscale("log")
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(low / 3, max(high, 10 * low) * 2)  # wide enough to hold a labelled tick
    panels[0].yaxis.set_major_formatter(EngFormatter("B"))
    panels[0].yaxis.set_minor_locator(NullLocator())
    return picture


def _select(
    results: Results, contenders: Sequence[str] | None, head_dim: int | None, causal: bool | None
) -> tuple[Results, list[str]]:
    if isinstance(contenders, str):
        contenders = [contenders]
    if contenders is None:
        ranks = {name: i for i, name in enumerate(_LOOKS)}
        contenders = sorted(results.contenders, key=lambda name: ranks.get(name, len(ranks)))
    if not contenders:
        raise ValueError(f"contenders must name at least one of {results.contenders}")
    kept = [
        s for s in results.shapes if head_dim in (None, s.head_dim) and causal in (None, s.causal)
    ]
    if not kept:
        raise ValueError(
            f"these results have no shape with head_dim={head_dim} and causal={causal}"
        )
    return results.only(kept), list(contenders)


def _speed_title(
    results: Results, names: list[str], directions: Sequence[Direction], unit: str, factor: int
) -> str:
    first = names[0]
    for other in names[1:]:
        if all(results.speedups(first, other, d) for d in directions):
            means = {d: results.speedup(first, other, d) for d in directions}
            return _comparison(first, other, means)
    best = max(
        (r.tflops or 0 for d in directions for r in results.of(first, d).values()), default=0
    )
    if not best:
        return f"No time was recorded for {first}"
    return (
        f"At best {best * factor:,.0f} {unit} for {first} {' or '.join(directions)}, "
        f"{best / results.matmul_tflops:.0%} of a large matmul's speed"
    )


def _comparison(first: str, other: str, means: dict[Direction, float]) -> str:
    ratios = ", ".join(f"{mean:.2f}× {direction}" for direction, mean in means.items())
    gap = " " if len(means) == 1 else "\n"  # two ratios fill the line
    return f"Speed of {first} against {other}: {ratios}{gap}(geometric mean)"


def _memory_title(results: Results, names: list[str], direction: Direction) -> str:
    passes = "Forward" if direction == "forward" else "Forward and backward"
    rows = [r for name in names for r in results.of(name, direction).values() if r.peak_bytes]
    if not rows:
        return f"{passes}: no memory was recorded"
    most = max(rows, key=lambda row: row.peak_bytes or 0)
    pair = [most, *(r for r in rows if r.shape == most.shape and r is not most)][:2]
    needs = ", ".join(f"{_amount(r.peak_bytes or 0)} for {r.contender}" for r in pair)
    return f"{passes} at {most.shape.length:,} tokens: {needs}"


def _amount(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:.1f} GB" if n_bytes >= 1e9 else _bytes(n_bytes)


def _draw(
    results: Results,
    names: list[str],
    directions: Sequence[Direction],
    title: str,
    label: str,
    value: Callable[[Row], float],
) -> tuple[Picture, list[Axes]]:
    """A row of panels for each direction, and a column for each head dimension and mask."""
    groups: dict[tuple[int, bool], list[Shape]] = {}
    for shape in sorted(results.shapes, key=lambda s: (s.head_dim, s.causal, s.length)):
        groups.setdefault((shape.head_dim, shape.causal), []).append(shape)
    picture = Picture(f"{title}\n{results.card}, {results.dtype}", 1.6 + 2.2 * len(directions))
    panels = picture.panels(len(groups), len(directions), sharey=True)
    for i, direction in enumerate(directions):
        row = panels[i * len(groups) : (i + 1) * len(groups)]
        row[0].set_ylabel(f"{direction}, {label}" if len(directions) > 1 else label)
        for ax, ((head_dim, causal), shapes) in zip(row, groups.items(), strict=True):
            ax.set_title(f"head dim {head_dim}{', causal' * causal}", loc="left", size=10)
            _panel(ax, {name: results.of(name, direction) for name in names}, shapes, value)
            ax.set_xlabel("length (tokens)" if i == len(directions) - 1 else "")
    handles = [Line2D([], [], label=name, **_look(name)) for name in names]
    columns = len(names) if len(names) <= 5 else 3  # six do not fit in a line
    picture.key({}, *handles, ncols=columns, fontsize=10, title=_batch_note(results.shapes))
    return picture, panels


def _panel(
    ax: Axes,
    series: dict[str, dict[Shape, Row]],
    shapes: list[Shape],
    value: Callable[[Row], float],
) -> None:
    gaps = []
    for depth, (name, by_shape) in enumerate(series.items()):
        rows = [by_shape[shape] for shape in shapes if shape in by_shape]
        values = [value(row) if row.status == "ok" else float("nan") for row in rows]
        ax.plot([row.shape.length for row in rows], values, zorder=20 - depth, **_look(name))
        for status in dict.fromkeys(row.status for row in rows if row.status != "ok"):
            where = [_tokens(row.shape.length) for row in rows if row.status == status]
            at = "" if len(where) == len(shapes) else f" at {', '.join(where)}"
            gaps.append(f"{name}: {status}{at}")
    ax.text(0.02, 0.01, "\n".join(gaps), transform=ax.transAxes, va="bottom", size=7.5).set(
        color=style.MUTED, in_layout=False
    )
    lengths = [shape.length for shape in shapes]
    ax.set_xscale("log", base=2)
    ax.set_xlim(lengths[0] / 1.3, lengths[-1] * 1.3)
    ax.set_xticks(lengths, [_tokens(length) for length in lengths])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.grid(axis="y", color=style.FAINT)


def _look(name: str) -> dict[str, Any]:
    colour, marker = _LOOKS.get(name, (style.MUTED, "x"))
    return {"color": colour, "marker": marker, "markersize": 5}


def _tokens(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)


def _batch_note(shapes: list[Shape]) -> str | None:
    """Without this, memory that is flat in the length would be a puzzle."""
    tokens = {shape.batch * shape.length for shape in shapes}
    if len(tokens) == 1 and len({shape.length for shape in shapes}) > 1:
        return f"The batch shrinks as the length grows: every point holds {tokens.pop():,} tokens."
    return None
