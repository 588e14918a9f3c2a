"""`Profile`: the counts of one call, which show themselves as a report."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from flashlab.workbench.profiling.advice import Suggestion
from flashlab.workbench.profiling.part import WORK, Part, plural, size
from flashlab.workbench.profiling.timing import Timing

MOST_SHOWN = 5  # suggestions
_WIDTH = 100

Row = tuple[str, str]


@dataclass(frozen=True, repr=False)
class Profile:
    name: str
    parts: list[Part]  # one for each kernel, and then one for PyTorch's operations, if any
    least_bytes: int  # each input that is used read once, and each result written once
    suggestions: list[Suggestion]  # the most valuable first
    gpu: str  # the one that it was compiled for, and timed on if there is a `timing`
    timing: Timing | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def scores(self) -> int:
        """All that were computed. A backward pass computes each again, once or twice."""
        return sum(part.scores for part in self.parts)

    @property
    def flops(self) -> int:
        """In matrix products, two for each multiply-add, hidden scores and padding included."""
        return sum(part.flops for part in self.parts)

    @property
    def bytes_moved(self) -> int:
        return sum(part.bytes_moved for part in self.parts)

    @property
    def per_score(self) -> dict[str, float]:
        """Each kind of work in the whole call, over `scores`. Empty if there are none."""
        kinds = ("products", *WORK) if self.scores else ()
        return {x: sum(part.work[x] for part in self.parts) / self.scores for x in kinds}

    def __repr__(self) -> str:
        lines = [f"Profile of {self.name}"]
        for heading, rows in self._sections():
            lines += ["", heading, *(_wrapped(f"  {label:<26}", text) for label, text in rows)]
        lines += ["", self._next()] * bool(self.parts)
        for n, (text, quoted) in enumerate(self._advice(), 1):
            lines += [_wrapped(f"  {n}. ", text), *(f"       at: {line}" for line in quoted)]
        lines += [""] * bool(self.notes) + [_wrapped("", note) for note in self.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def tag(name: str, text: str, more: str = "") -> str:
            return f'<{name} style="text-align:left"{more}>{html.escape(text)}</{name}>'

        table = "".join(
            f"<tr>{tag('th', heading, ' colspan=2')}</tr>"
            + "".join(f"<tr>{tag('td', label)}{tag('td', text)}</tr>" for label, text in rows)
            for heading, rows in self._sections()
        )
        items = "".join(
            f"<li>{html.escape(text)}{''.join(tag('pre', line) for line in quoted)}</li>"
            for text, quoted in self._advice()
        )
        advice = f"{tag('b', self._next())}<ol>{items}</ol>" * bool(self.parts)
        notes = "".join(tag("p", note) for note in self.notes)
        return (
            f"<div>{tag('b', f'Profile of {self.name}')}<table>{table}</table>{advice}{notes}</div>"
        )

    def _next(self) -> str:
        if not self.suggestions:
            return "These counts suggest nothing to change."
        more = len(self.suggestions) - MOST_SHOWN
        return "What to try next" + f" (.suggestions has {more} more)" * (more > 0)

    def _advice(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for x in self.suggestions[:MOST_SHOWN]:
            first, *others = x.parts
            where = f"{first}: " * (len(self.parts) > 1 and not x.finding.startswith(first))
            also = f" The same goes for {' and '.join(others)}." * bool(others)
            yield f"{where}{x.finding} {x.remedy}{also}", tuple(dict.fromkeys(x.lines))

    def _sections(self) -> Iterator[tuple[str, list[Row]]]:
        for part in self.parts:
            yield _heading(part), [*_work(part), *_tiles(part), *_bytes(part), *self._code(part)]
        if self.parts:
            least = self.least_bytes
            ratio = f", {self.bytes_moved / (least or 1):.1f} times the least" * bool(least)
            rows = [
                ("bytes moved", f"{size(self.bytes_moved)} with no cache{ratio}"),
                (
                    "least possible",
                    f"{size(least)}: each input read once, each result written once",
                ),
            ]
            yield "The whole call", rows
        if self.timing:
            yield f"Time on the {self.gpu}", list(self._times(self.timing))

    def _code(self, part: Part) -> Iterator[Row]:
        if not (x := part.compiled):
            return
        spills = f"{x.spilled_bytes:,} bytes spilled" if x.spilled_bytes else "no spills"
        yield "compiled for", f"{self.gpu}, with {x.num_warps} warps and {x.num_stages} stages"
        if part.scores and part.num_stages == 1 < x.num_stages:
            yield "pipelining", "none: its products are in no `for` loop of several stages"
        yield "registers", f"{x.registers} for each thread, {spills}"
        yield "shared memory", size(x.shared_memory)
        if part.inner_loop:
            text = (
                f"{len(part.inner_loop):,} instructions: {part.instructions('MMA')} MMA, "
                f"{part.instructions('MUFU')} MUFU (exp2 and the like)"
            )
            yield "inner loop", text + f", {part.spills_in_loop} for spills" * bool(x.spilled_bytes)

    def _times(self, timing: Timing) -> Iterator[Row]:
        def speed(ms: float) -> str:
            flops = timing.flops or self.flops
            return f"{ms:.3f} ms" + f", {flops / ms / 1e9:.1f} TFLOP/s" * bool(flops)

        counted = " of the products counted above" * bool(self.flops and not timing.flops)
        yield "this call", speed(timing.ms) + counted
        for name, ms in timing.peers.items():
            yield name, f"{speed(ms)}; this call runs at {ms / timing.ms:.2f} times its speed"
        if timing.peers:
            kind = "causal" if timing.causal else "unmasked"
            yield "compared as", f"{kind} attention, forward only, which gives the same result"
        elif self.scores:
            yield "compared with", "nothing: it is not the forward pass of torch's own attention"


def _heading(part: Part) -> str:
    if not part.is_kernel:
        return "PyTorch's operations"
    text = f"{part.name}: {plural(part.programs, 'program')}"
    text += f" in {plural(part.launches, 'launch')}" * (part.launches > 1)
    if part.counted_programs < part.programs:
        text += f", estimated from a sample of {part.counted_programs:,}"
    return text


def _work(part: Part) -> Iterator[Row]:
    def amount(n: int) -> str:
        return f"{n / part.scores:,.2f}" if part.scores else f"{n:,}"

    each = " for each score" * bool(part.scores)
    if part.config:
        yield "autotuned config", part.config
    if part.scores:
        hidden, padding = part.total("hidden scores"), part.padding
        shares = f"{hidden / part.scores:.0%} hidden, {padding / part.scores:.0%} padding"
        yield "scores", f"{part.scores:,}" + f" ({shares})" * bool(hidden or padding)
    for dtype, n in part.products.items():
        # A launcher may ask the compiler for another precision than it asks of the interpreter.
        unsure = dtype == "float64" or (dtype == "float32" and part.inner_loop)
        cores = "not on" if dtype == "float32" else "on"
        where = f", {cores} tensor cores" * (part.is_kernel and not unsure)
        yield f"products in {dtype}", f"{amount(n).removesuffix('.00')} FLOPs{each}{where}"
    for what in WORK:
        if (n := part.total(what)) or (part.scores and what != "integer arithmetic"):
            yield what, amount(n) + each


def _tiles(part: Part) -> Iterator[Row]:
    if part.tiles:
        tiles = list(part.tiles_by_program.values()) or [0]
        uneven = f"; {tiles[0]:,} in the first program, {tiles[-1]:,} in the last"
        shape = " x ".join(map(str, part.tile))
        yield "tiles", f"{part.tiles:,} of {shape}" + uneven * (tiles[0] != tiles[-1])
        hidden, needless = part.hidden_tiles, part.needlessly_masked_tiles
        wasted = f"{hidden:,} wholly masked, {needless:,} masked although wholly visible"
        yield "tiles wasted", wasted if hidden or needless else "none"
    if part.is_kernel and (steps := part.total("steps")):
        for what in "rescalings", "divisions":
            if n := part.total(what):
                yield f"{what} of a tile", f"{n / steps:.2f} for each step of the loop"


def _bytes(part: Part) -> Iterator[Row]:
    for way in "loaded", "stored":
        again = part.total(f"{way} again")
        repeats = f", of which {size(again)} again by the same program" * bool(again)
        yield way, size(part.total(way)) + repeats


def _wrapped(start: str, text: str) -> str:
    indent = " " * len(start)
    return textwrap.fill(
        text, _WIDTH, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
    )
