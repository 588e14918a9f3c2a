"""Figures for lesson 14: formats, the leak into dQ, long sums, scales, the rotation, and speed."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from matplotlib.typing import ColorType
from torch import Tensor

from flashlab.algorithms import fp8
from flashlab.measure.frontier import FP8_CONTENDERS, FP8_SHAPES, Frontier, Shape, relative_error
from flashlab.viz import style
from flashlab.viz.style import Picture
from flashlab.viz.widget import Explorer, menu, slider, tick

Errors = Mapping[int, float]  # by how many terms were summed, or by the keys' mean

VECTORS = "one outlier", "three outliers", "no outlier", "all equal"

# For each grid: its largest number, its finest step, and how to round to it.
_GRIDS: dict[str, tuple[float, float, Callable[[Tensor], Tensor]]] = {
    "e4m3": (fp8.LARGEST, 2**-9, fp8.round_to_fp8),
    "int8": (127.0, 1.0, torch.round),
}


def _percent(share: float, _position: object = None) -> str:
    return f"{100 * share:g}%"


def formats() -> Picture:
    """e4m3's numbers on a line, and the most that rounding to each format can cost."""
    picture = Picture("Within its range, a format is equally good at every size", 4.3)
    line, ax = picture.panels(1, 2, height_ratios=(1, 4))
    numbers = fp8.round_to_fp8(torch.arange(2, 64, 0.125)).unique()
    line.vlines(numbers, 0, 0.5 + 0.5 * (numbers.log2().frac() == 0), color=style.OUTPUT, lw=1)
    line.set(xlim=(0, 65), ylim=(0, 1.1), yticks=[], xticks=[2, 4, 8, 16, 32, 64])
    line.set_title("the e4m3 numbers from 2 to 64: eight steps to each doubling")
    line.spines.left.set_visible(False)

    sizes = torch.logspace(-9, 6, 3000, dtype=torch.float64)
    for name, dtype, colour in (
        ("e4m3", torch.float8_e4m3fn, style.OUTPUT),
        ("bfloat16", torch.bfloat16, style.Q),
        ("float16", torch.float16, style.V),
    ):
        info = torch.finfo(dtype)
        step = (2 ** sizes.log2().floor()).clamp(min=info.smallest_normal) * info.eps
        worst = (step / 2 / sizes).clamp(max=1).masked_fill(sizes > info.max, 1)
        ax.loglog(sizes, worst, color=colour, lw=1.3)
        ax.text(2, 0.65 * info.eps, name, color=colour, ha="center", weight="bold")
    for x, y, part in (7e-4, 0.2, "wall"), (2, 0.016, "floor"), (1100, 0.2, "wall"):
        ax.text(x, y, part, color=style.OUTPUT, ha="center", size=9, style="italic")
    ax.set(xlabel="size of the number", ylabel="largest error (computed)", xlim=(1e-9, 1e6))
    ax.set_yticks([1e-3, 1e-2, 0.1, 1], ["0.1%", "1%", "10%", "lost"])
    ax.grid(axis="y")
    return picture


def leak(of_o: Mapping[str, Errors], of_dq: Mapping[str, Errors]) -> Picture:
    """The errors of `o` and `dq` by the keys' mean: naive, fused, and fused with centred keys."""
    _, fused, centred = of_dq.values()
    most = max(fused)
    picture = Picture(
        f"With a mean of {most} in the keys, dQ is off by {fused[most]:.0%}. "
        f"Centred, it is off by {centred[most]:.1%}"
    )
    looks = (style.MUTED, "^:"), (style.OUTPUT, "o-"), (style.Q, "s-")
    panels = picture.panels(2, sharey=True)
    for ax, title, ways in zip(panels, ("O", "dQ"), (of_o, of_dq), strict=True):
        for (name, errors), (colour, line) in zip(ways.items(), looks, strict=True):
            label = name if ways is of_dq else None
            ax.semilogy(list(errors.values()), line, color=colour, ms=4.5, label=label)
        ax.set_xticks(range(len(fused)), [str(mean) for mean in fused])
        ax.set(title=f"{title}, in bfloat16", xlabel="mean of the keys' entries")
        ax.yaxis.set_major_formatter(_percent)
        ax.minorticks_off()
        ax.grid(axis="y")
    panels[0].set(ylabel="relative error (measured)", ylim=(1e-3, None))
    picture.key()
    return picture


def long_sums(inside: Errors, moved: Errors, models: Mapping[int, Errors]) -> Picture:
    """Recorded errors of sums kept in the tensor core or moved out, and models by their bits."""
    most = max(inside)
    title = f"Left in the tensor core, a sum of {most:,} terms is off by {inside[most]:.0%}"
    picture = Picture(title, 3.7)
    (ax,) = picture.panels()
    for (bits, errors), dashes in zip(models.items(), (":", "-", "--"), strict=True):
        label = f"model, {bits} bits"
        ax.loglog(list(errors), list(errors.values()), dashes, color=style.MUTED, label=label)
    for errors, mark, size, colour, label in (
        (inside, "o", 9, style.OUTPUT, "H200, in the tensor core"),
        (moved, "s", 5, style.Q, "H200, moved to float32"),
    ):
        ax.plot(list(errors), list(errors.values()), mark, ms=size, color=colour, label=label)
    ax.set(xlabel="terms in the sum", ylabel="relative error")
    ax.set_xticks(list(inside), [f"{terms:,}" for terms in inside])
    ax.yaxis.set_major_formatter(_percent)
    ax.minorticks_off()
    ax.grid(axis="y")
    picture.legend(loc="outside right center", frameon=False, fontsize=9)
    return picture


def scales(gap: float, grid: str, block_scales: bool) -> Picture:
    """Where two blocks fall in a grid's range, when one is `gap` times as large as the other."""
    largest, finest, rounded = _GRIDS[grid]
    x = torch.randn(2, 128 * 64, generator=torch.Generator().manual_seed(0))
    x[0] *= gap
    scaled = x * largest / (x.abs().amax(-1, keepdim=True) if block_scales else x.abs().max())
    loud, quiet = (relative_error(rounded(block), block) for block in scaled)
    picture = Picture(f"The loud block is off by {loud:.1%}, and the quiet one by {quiet:.1%}", 3.0)
    (ax,) = picture.panels()
    bins = torch.logspace(-6, 3, 91).tolist()
    ax.axvspan(bins[0], finest / 2, color=style.FAINT, label="rounds to 0")
    for block, name, colour in zip(scaled, ("loud", "quiet"), (style.K, style.Q), strict=True):
        counts = np.histogram(block.abs().numpy(), bins)[0]
        ax.stairs(counts, bins, fill=True, color=colour, alpha=0.65, label=f"{name} block")
    ax.axvline(largest, color=style.INK, lw=1, ls="--", label=f"the largest, {largest:.0f}")
    ax.set(xscale="log", xlim=(bins[0], bins[-1]), ylabel="entries")
    ax.minorticks_off()
    ax.set_xlabel("size of an entry, after dividing by its scale")
    picture.key()
    return picture


def scales_widget() -> Explorer:
    return Explorer(
        scales,
        gap=slider("gap in size", {f"{10**n:,}": 10**n for n in range(7)}, 100_000),
        grid=menu("format", list(_GRIDS), "e4m3"),
        block_scales=tick("a scale for each block", False),
    )


def _vector(kind: str, head_dim: int) -> Tensor:
    if kind == "all equal":
        return torch.full((head_dim,), 2.0)
    x = torch.randn(head_dim, generator=torch.Generator().manual_seed(0))
    for place, size in [(5, 20), (10, -14), (3, 9)][: (1, 3, 0)[VECTORS.index(kind)]]:
        x[place * head_dim // 16] = size
    return x


def rotated(vector: str, head_dim: int, signs: bool) -> Picture:
    """A key's features before and after the Hadamard rotation, with or without random signs."""
    r = fp8.rotation(head_dim)
    x = _vector(vector, head_dim)
    y = x @ (r if signs else r * r[:, :1].sign())  # a plain Hadamard matrix's rows begin with +
    before, after = float(x.abs().max()), float(y.abs().max())
    picture = Picture(f"The largest entry goes from {before:.1f} to {after:.1f}", 2.9)
    panels = picture.panels(2, sharey=True)
    for ax, entries, name in zip(panels, (x, y), ("as it came", "rotated"), strict=True):
        style.bars(ax, range(head_dim), entries.tolist(), 0.8, color=style.K)
        ax.axhline(0, color=style.MUTED, lw=0.6)
        ax.set(title=f"{name}: length {entries.norm():.1f}", xlabel="feature")
    panels[0].set_ylabel("entry of the key")
    return picture


def rotation_widget() -> Explorer:
    return Explorer(
        rotated,
        vector=menu("key", VECTORS, VECTORS[0]),
        head_dim=slider("head dimension", (16, 32, 64, 128), 64),
        signs=tick("random signs", True),
    )


def remedies(errors: Mapping[str, Mapping[str, float]]) -> Picture:
    """Attention's error by kind of input, and then by remedy. The first remedy is the baseline."""
    kind = max(errors, key=lambda kind: next(iter(errors[kind].values())))
    baseline, *_, last = errors[kind].values()
    title = f"With {kind}, the error falls from {baseline:.0%} to {last:.0%}"
    worst = max(error for each in errors.values() for error in each.values())
    picture = Picture(title, 2.7)
    panels = picture.panels(len(errors), sharex=True, sharey=True)
    for ax, (name, each) in zip(panels, errors.items(), strict=True):
        colours = [style.Q if "rotat" in remedy else style.SKY for remedy in each]
        bars = ax.barh(list(each), list(each.values()), 0.7, color=colours)
        ax.bar_label(bars, fmt="{:.1%}", padding=3, size=9)
        ax.set(title=name, xlabel="relative error of o (measured)", xlim=(0, 1.2 * worst))
        ax.xaxis.set_major_formatter(_percent)
    panels[0].invert_yaxis()
    return picture


def speeds(run: Frontier, causal: bool) -> Picture:
    """Each contender's median speed as a bar, and each of its rounds as a dot."""
    portable, portable_fp8, hopper, hopper_fp8, whole = FP8_CONTENDERS
    colours: dict[str, ColorType] = {
        portable: style.tint(style.Q, 0.5),
        portable_fp8: style.tint(style.OUTPUT, 0.5),
        hopper: style.Q,
        hopper_fp8: style.OUTPUT,
        whole: style.V,
    }
    head_dims = sorted({shape.head_dim for shape in FP8_SHAPES})
    lengths = sorted({shape.length for shape in FP8_SHAPES})
    gains = {d: run.speedup(whole, hopper, Shape(d, lengths[-1], causal)) for d in head_dims}
    said = " and ".join(
        f"{'gains' if gain > 1 else 'loses'} {abs(gain - 1):.0%} at d = {d}"
        for d, gain in gains.items()
    )
    picture = Picture(f"At length {lengths[-1]:,}, fp8_attention {said}", 4)
    panels = picture.panels(len(head_dims), sharey=True)
    for ax, head_dim in zip(panels, head_dims, strict=True):
        for group, length in enumerate(lengths):
            shape = Shape(head_dim, length, causal)
            for place, (name, colour) in enumerate(colours.items()):
                timing, x = run.timing(name, shape), group + 0.17 * (place - 2)
                ax.bar(x, timing.tflops, 0.16, color=colour)
                rounds = [shape.flops / ms / 1e9 for ms in timing.rounds]
                ax.plot([x] * len(rounds), rounds, ".", color=style.INK, ms=3.5)
        ax.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        ax.set(title=f"head dimension {head_dim}", xlabel="length")
        ax.grid(axis="y")
    panels[0].set_ylabel(f"TFLOP/s on {run.card}", size=9)
    dot = panels[0].plot([], ".", color=style.INK, label="one round")
    picture.key(colours, *dot, fontsize=8.5, ncols=3)
    return picture


def speeds_widget(run: Frontier) -> Explorer:
    return Explorer(lambda causal: speeds(run, causal), causal=tick("causal", False))
