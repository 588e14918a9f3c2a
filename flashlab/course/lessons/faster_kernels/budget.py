"""Speed, graded with no GPU: limits on those of `profile`'s counts that need no compiler.

`tools/recorders/record_faster.py` times answers on both sides of these limits.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flashlab.course.common.cases import Arguments
from flashlab.course.exercise import Rule, Wrong
from flashlab.kernels.blame import quote
from flashlab.measure import faster
from flashlab.tracing.trace import trace
from flashlab.workbench.profiling.counting import with_kernels
from flashlab.workbench.profiling.of_torch import Ledger
from flashlab.workbench.profiling.part import PRODUCTS, Part, plural, size
from flashlab.workbench.spec import Answer

LENGTH = 1024  # of the cases that are counted


@dataclass(frozen=True)
class Spent:
    """The counts of one call on `LENGTH` queries and as many keys."""

    parts: list[Part]
    heads: int  # in the whole batch
    d: int
    causal: bool

    @property
    def kernels(self) -> list[Part]:
        """Those that make scores."""
        return [part for part in self.parts if part.is_kernel and part.scores]

    @property
    def visible(self) -> int:
        return self.heads * (LENGTH * (LENGTH + 1) // 2 if self.causal else LENGTH**2)

    @property
    def tensor_bytes(self) -> int:
        """Of q, in half precision."""
        return 2 * self.heads * LENGTH * self.d

    def launch(self, part: Part) -> faster.Launch:
        each = math.ceil(part.per_score["products"] / (2 * self.d) - 0.1)
        rows, columns = part.tile[-2:]
        return faster.Launch(each, self.d, rows, columns, part.num_warps, part.num_stages)


class Excess(NamedTuple):
    finding: str
    advice: str
    lines: Sequence[str] = ()
    section: str = ""


Limit = Callable[[Spent], Iterator[Excess]]


def half_precision(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        if wide := [dtype for dtype in part.products if dtype != "float16"]:
            yield Excess(
                f"{part.name} has products in {wide[0]}, though the inputs are float16.",
                "Round the float32 factor, and leave the other as it was loaded.",
                part.lines(PRODUCTS + wide[0]),
            )


def products(needed: int) -> Limit:
    """Each visible score needs this many, of 2d FLOPs each."""

    def limit(spent: Spent) -> Iterator[Excess]:
        each = sum(part.flops for part in spent.parts) / spent.visible
        if each > (most := 1.15 * needed * 2 * spent.d):
            hidden = [line for part in spent.kernels for line in part.lines("hidden tiles")]
            yield Excess(
                f"Its products come to {each:,.0f} FLOPs for each visible score, and the budget "
                f"is {most:,.0f}.",
                "Some tiles are computed and then wholly masked. Check the bounds of the loop."
                if hidden
                else f"A score needs {needed} products. Does it make more, or are its tiles so "
                "large that those on the diagonal are a big part of the work?",
                hidden,
            )

    return limit


def base_2(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        if part.total("exp"):
            yield Excess(
                f"{part.name} puts its scores through tl.exp.",
                "Use tl.exp2, with log2(e) folded into the scale.",
                part.lines("exp"),
            )
        elif part.total("scalings") > 1.3 * part.scores:
            yield Excess(
                f"{part.name} multiplies each score by a constant more than once.",
                "Multiply the constants together first, in brackets or before the loop.",
                part.lines("scalings"),
            )


def _per_score(part: Part, what: str, most: float, advice: str) -> Iterator[Excess]:
    if (each := part.per_score[what]) > most:
        finding = f"{part.name} has {each:.2f} for each score under '{what}'"
        yield Excess(f"{finding}, and the budget is {most:.3g}.", advice, part.lines(what))


def arithmetic(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        yield from _per_score(part, "exponentials", 1.1, "A score needs only one.")
        if part.total("divisions") > part.total("steps") / 2:
            advice = "Divide once, after the loop."
            yield Excess(
                f"{part.name} divides a tile in its loop.", advice, part.lines("divisions")
            )
        launch = spent.launch(part)
        on_totals = 1 if launch.products == 3 else 2  # operations at each step
        most = (7.5 if launch.products > 2 else 6.5) + on_totals * spent.d / launch.columns
        # Adding inside tl.dot saves no time, and so must not make room for other work.
        most -= part.total("additions inside products") / part.scores
        advice = "Could any of it be done once for a row, or once for a program?"
        yield from _per_score(part, "other arithmetic", most, advice)


def masks_on_edges(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        if (needless := part.needlessly_masked_tiles) > 0.15 * part.tiles:
            yield Excess(
                f"{part.name} masks {needless:,} of its {part.tiles:,} tiles although every score "
                "in them is visible, and the budget is 15% of them.",
                "Give the whole tiles a loop of their own, with no mask in it.",
                part.lines("needless masks"),
            )
        advice = "A whole tile needs no tl.where, and no comparison."
        yield from _per_score(part, "compares and selects", 1, advice)


def no_transposed_weights(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        if part.total("transposed weights"):
            yield Excess(
                f"{part.name} transposes p or ds, or makes it the right factor of a product.",
                "Make each tile with a row for each row of the result that it adds to.",
                part.lines("transposed weights"),
            )


def descriptors(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        if part.total("tile loads") > part.total("descriptor loads"):  # which are among them
            yield Excess(
                f"The loop of {part.name} loads tiles through pointers.",
                "Load them through tensor descriptors.",
                [x for x in part.lines("tile loads") if x not in part.lines("descriptor loads")],
            )
        advice = "With descriptors, only a tile on an edge needs a block of indices."
        yield from _per_score(part, "integer arithmetic", 1, advice)


def longest_first(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        first, *_, last = 2 * list(part.tiles_by_program.values())
        if first < last:
            yield Excess(
                f"The first program of {part.name} has {plural(first, 'tile')}, and the last has "
                f"{last}.",
                "Hand out each head's blocks of queries from its end.",
            )


def traffic(results: int, reads: int = 0) -> Limit:
    """This many `results` are the size of q. A kernel with no scores may have as many `reads`."""

    def limit(spent: Spent) -> Iterator[Excess]:
        spare = spent.tensor_bytes / 4  # for a few numbers to a row
        for part in spent.kernels:
            if (again := part.total("loaded again")) > 0.05 * part.bytes_moved:
                yield Excess(
                    f"{size(again)} of what {part.name} loads had been loaded by the same program.",
                    "What does not change in a loop belongs before it.",
                    part.lines("loaded again"),
                )
        for is_kernel, who, tensors in (False, "PyTorch's operations", 0), (True, "", reads):
            parts = [x for x in spent.parts if x.is_kernel == is_kernel and not x.scores]
            moved = sum(x.bytes_moved for x in parts)
            if moved > (most := tensors * spent.tensor_bytes + spare):
                yield Excess(
                    f"{who or 'Kernels that make no scores'} move {size(moved)}, and the budget "
                    f"is {size(most)}.",
                    "A copy, a cast or a fill is a pass over memory of its own.",
                    [line for x in parts for line in x.lines("loaded", "stored")],
                )
        stored = sum(part.total("stored") for part in spent.kernels)
        if stored > (most := results * spent.tensor_bytes + spare):
            yield Excess(
                f"Its kernels store {size(stored)}, and the budget is {size(most)}.",
                "Add each result up on the chip, and store it once, in its own dtype.",
                max(spent.kernels, key=lambda part: part.total("stored")).lines("stored"),
            )

    return limit


def launches(most: int) -> Limit:
    def limit(spent: Spent) -> Iterator[Excess]:
        if (made := sum(part.launches for part in spent.parts)) > most:
            advice = "Let one grid cover every head of the batch."
            yield Excess(f"It makes {made} launches, and the budget is {most}.", advice)
        for part in spent.kernels:
            if part.programs < (blocks := spent.heads * LENGTH // part.tile[0]):
                yield Excess(
                    f"{part.name} has {plural(part.programs, 'program')} for {blocks} blocks.",
                    "Give each block of each head a program, or most of a GPU will stand idle.",
                )

    return limit


def settings(spent: Spent) -> Iterator[Excess]:
    for part in spent.kernels:
        launch = spent.launch(part)
        about = (
            f"{part.name} has tiles of {launch.rows} x {launch.columns}, "
            f"{plural(part.num_warps, 'warp')} and {plural(part.num_stages, 'stage')}."
        )
        needs = (
            f" By the lesson's model that takes {launch.registers} registers for each thread, "
            f"and {size(launch.shared_memory)} of shared memory."
        )
        for rule in launch.broken():
            yield Excess(about + needs * (rule == "room"), faster.RULES[rule])
        if part.maxnreg and part.maxnreg < launch.registers - 1:
            yield Excess(about + needs, f"With maxnreg = {part.maxnreg} it would spill.")


# The heading in the lesson that teaches how to keep a limit.
SECTIONS: dict[Limit, str] = {
    half_precision: "Change 1: half-precision factors",
    base_2: "Change 2: base 2",
    masks_on_edges: "Change 3: masks on edges only",
    descriptors: "Change 4: descriptors",
    longest_first: "Change 5: longest first",
    settings: "Change 6: tiles, warps and stages",
    no_transposed_weights: "The backward pass",
}


def excesses(answer: Answer, arguments: Sequence[Any], limits: Sequence[Limit]) -> list[Excess]:
    """`arguments` begin with q, and their one flag is `causal`. For the interpreting worker."""
    batch, heads, _, d = arguments[0].shape
    (causal,) = (x for x in arguments if isinstance(x, bool))
    # With no mask, the first and last programs stand for all. With one, a few more pairs do.
    sample = Ledger(effort_per_launch=2_500 if causal else 0)
    counted = with_kernels(functools.partial(answer, *arguments), ledger=sample)
    spent = Spent(counted.parts, batch * heads, d, causal)
    if not spent.kernels:
        return [Excess("No kernel makes tiles of scores.", "Make them with tl.dot.")]
    return [x._replace(section=SECTIONS.get(limit, "")) for limit in limits for x in limit(spent)]


def budget(pose: Callable[..., tuple[Any, ...]], dims: Sequence[int], *limits: Limit) -> Rule:
    """The answer keeps to the limits on `pose(q, k, v, causal)`, at each head dimension."""

    def rule(answer: Answer) -> None:
        for d in dims:
            for causal in True, False:
                if not (found := excesses(answer, long_case(pose, d, causal)(), limits)):
                    continue
                (finding, advice, lines, section), others = found[0], len(found) - 1
                raise Wrong(
                    f"It is over budget on {LENGTH:,} tokens in float16, with d = {d} and "
                    f"{'a causal' if causal else 'no'} mask. {finding}"
                    f"{''.join(map(quote, lines[:2]))}\n{advice}"
                    + f" It breaks {plural(others, 'other limit')} on this case too."
                    * bool(others),
                    section=section,
                )

    return rule


def head_by_head(pose: Callable[..., tuple[Any, ...]]) -> Rule:
    """Programs that start together share a head, and so find each other's loads in the L2 cache."""

    def rule(answer: Answer) -> None:
        q, *_ = arguments = pose(*torch.randn(3, 2, 2, 129, 64).half(), True)
        for launch in trace(answer, *arguments).launches:
            like_q = {name for name, x in launch.arguments.items() if x.span == q.numel()}
            heads = {  # a GPU starts programs with axis 0 changing fastest
                access.program[::-1]: access.runs[0, 0] // q[0, 0].numel()
                for access in launch.accesses
                if access.argument in like_q
            }
            in_order = [head for _, head in sorted(heads.items())]
            if launch.dots and len(list(itertools.groupby(in_order))) > 4:
                raise Wrong(
                    f"In the order in which a GPU starts them, the programs of {launch.kernel} go "
                    f"to heads {', '.join(map(str, in_order[:6]))} and so on. Those that run "
                    "together then share nothing in the L2 cache. Put the blocks on the grid's "
                    "first axis, so that one head is finished before the next begins.",
                    section=SECTIONS[longest_first],
                )

    return rule


def long_case(pose: Callable[..., tuple[Any, ...]], d: int, causal: bool) -> Arguments:
    """One has two heads and one a batch of two, so that a loop over either shows."""
    heads = (1, 2) if causal else (2, 1)
    return lambda: pose(*torch.randn(3, *heads, LENGTH, d).half(), causal)
