"""Rules that hold an answer to the work that a block mask saves."""

import torch

from flashlab.course.common.cases import Arguments
from flashlab.course.exercise import Rule, Wrong
from flashlab.course.lessons.programmable_attention import mask_cases as cases
from flashlab.tracing.trace import trace
from flashlab.workbench.profile import counts
from flashlab.workbench.profiling.part import WORK, plural
from flashlab.workbench.spec import Answer


def visits_at_most(needed: int, make: Arguments, one_tile: Arguments, what: str) -> Rule:
    """On `make`, which `what` describes, it multiplies as much as for `needed` tiles."""

    def rule(answer: Answer) -> None:
        each, run = trace(answer, *one_tile()).flops, trace(answer, *make())
        if run.flops > needed * each:
            raise Wrong(
                f"With {what}, the visible scores lie in only {plural(needed, 'tile')} of 16 by "
                f"16, but it did the work of about {run.flops / max(each, 1):.1f}. No loop should "
                "visit an empty tile."
            )

    return rule


def asks_only_about_partial_tiles(answer: Answer) -> None:
    """This mask function loads once each time that it is asked, from the only int8 tensor."""
    make = cases.under("kept_keys", lambda: cases.keeping(64, (0, 56)), 16, 64)
    asked = sum(
        launch.arguments[access.argument].dtype == torch.int8
        for launch in trace(answer, *make()).launches
        if launch.dots
        for access in launch.accesses
    )
    if asked > 1:
        raise Wrong(
            f"With three whole tiles and one partial one, it called mask_mod {asked} times. The "
            "block mask has already said that every score of a whole tile is visible."
        )


def needs_no_lists(make: Arguments) -> Rule:
    def rule(answer: Answer) -> None:
        for launch in trace(answer, *make()).launches:
            for name, given in launch.arguments.items():
                if not given.dtype.is_floating_point:
                    raise Wrong(
                        f"It gives {launch.kernel} a table, {name}. This exercise has no block "
                        "mask: work out the loop's two ends inside the kernel."
                    )

    return rule


def looks_at_few_scores(answer: Answer) -> None:
    doc = cases.documents(300, 450, 274)
    parts = counts(answer, doc, 128, 128).parts
    done, limit = sum(part.total(*WORK) for part in parts), len(doc) ** 2 // 8
    if done > limit:
        raise Wrong(
            f"For {len(doc):,} tokens in blocks of 128, it did {done:,} operations where the "
            f"budget is {limit:,}, one for every 8 scores. The documents are in order, so a few "
            "tokens settle a whole tile. Which?"
        )
