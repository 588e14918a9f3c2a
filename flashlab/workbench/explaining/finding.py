"""Put the evidence and the experiments into a few sentences, with at most four lines of code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flashlab.kernels.blame import quote
from flashlab.tracing.statements import RESULT, Statement
from flashlab.tracing.steps import LOAD, Step, Value
from flashlab.workbench.explaining.inquiry import Evidence
from flashlab.workbench.explaining.leads import behind
from flashlab.workbench.explaining.mends import Mend, differences
from flashlab.workbench.explaining.recognize import Run

MOST_LINES = 4
UNSURE = "No cause was found for certain."
_DEPENDS = "That depends on:"
_LONGEST_LINE = 200
_ORDINALS = "first", "second", "third", "fourth", "fifth", "sixth"


@dataclass(frozen=True)
class Finding:
    """Facts, with the user's line `at` which they arise, and others that have a part in them."""

    text: str
    at: str = ""
    related: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by their heading
    # For the stepper: where to open, and what that step's variables should have held (or NaN).
    run: Run | None = None
    step: Step | None = None
    right: Mapping[str, np.ndarray] = field(default_factory=dict)
    gist: str = ""  # what the result amounts to, which a mistake's name would say again
    fact: str = ""  # what was seen of the pairs, the loads or the stores
    is_mend: bool = False  # a change to that line was seen to help

    def __str__(self) -> str:
        related = (
            "\n    ".join((text, *map(_cut_short, lines)))
            for text, lines in self.related.items()
            if lines
        )
        return "\n".join(filter(None, (self.gist, self.fact, self.text + quote(self.at), *related)))

    def beyond(self, said: str) -> "Finding | None":
        """What it adds to a message that has told of the fault, and quoted its line."""
        if self.is_mend:
            return None if self.at in said else replace(self, gist="", fact="", related={})
        lines = [x for x in self.related.get(_DEPENDS, ()) if x not in said][: MOST_LINES - 1]
        return replace(self, gist="", fact="", related={_DEPENDS: lines}) if lines else None


def _cut_short(line: str) -> str:
    """A launch may have thirty arguments."""
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE // 2]} ..."


def from_evidence(run: Run, evidence: Evidence, mends: Sequence[Mend]) -> Finding:
    places = [*(mend.site.statement for mend in mends[:1]), *(x.statement for x in evidence.steps)]
    lines, value = list(dict.fromkeys(x.text for x in places)), evidence.value
    if not value:
        is_bare = not (evidence.gist or evidence.fact)
        related = {"The result depends on:" if is_bare else _DEPENDS: lines[:MOST_LINES]}
        step, gist = next(iter(evidence.steps), None), UNSURE if is_bare else evidence.gist
        return Finding("", "", related, run, step, {}, gist, evidence.fact)
    at, right = value.step.statement.text, _next_total(run, value)
    text = _wrong_step(run, value, right, evidence.is_first)
    related = {"That step depends on:": [line for line in lines if line != at][: MOST_LINES - 1]}
    rights = {} if right is None else {value.name: right}
    text += _going_in(run, value.step) if right is None else ""
    text += _which(value.step.statement)
    return Finding(text, at, related, run, value.step, rights, evidence.gist, evidence.fact)


def _which(statement: Statement) -> str:
    """A loop's body is often pasted, once with a mask and once without."""
    place, copies = statement.among
    return f"\nThe function has {copies} such lines. This is the {_ordinal(place)}." * (copies > 1)


def _going_in(run: Run, step: Step) -> str:
    """What the step's operands are, since one may be a right quantity in the wrong place."""
    holding = {}
    for v in step.sources:
        if v.name.isidentifier() and v.name != RESULT and run.is_known(v) and not run.argument(v):
            names = (each.name for each in run.reading(v).quantities if each.name)
            holding[v.name] = next(names, v.name)
    parts = [f"{name} holds {what}" for name, what in holding.items() if name != what]
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
    return f"\nGoing in, {listed}." if parts else ""


def from_mends(run: Run, evidence: Evidence | None, mends: Sequence[Mend]) -> Finding:
    best = mends[0]
    step = run.first_step(best.site.statement)
    evidence, sentences, rights = evidence or Evidence({}), [], {}
    first = evidence.value
    if best.parting:
        value, right = best.parting
        # Only one of several faults may have been mended.
        is_right = best.is_whole or not run.table.read(right).unknown.any()
        if is_right and right.size > 1:
            sentences.append(_wrong_step(run, value, right, True))
            step, rights = value.step, {value.name: right}
    sentences.append(f"{_what_it_mends(best)} {best.change.words}".strip())
    as_good = (x for x in mends[1:] if x.rank[:2] == best.rank[:2] and not x.change.goes_around)
    alike = {x.site.statement.text: x.site.line for x in (best, *as_good)}
    lines = list(alike.values())[:MOST_LINES]
    # A larger change, or one that does not always help, may only make up for a fault elsewhere.
    room = MOST_LINES if not best.is_whole else 0 if best.change.is_plain else 2
    leads = [first.step] if first and room else []
    leads += [*_would_do_too(run, best), *evidence.steps[:room]]
    others = dict.fromkeys(x.statement.text for x in leads if x.statement.text not in alike)
    related = {
        "A small change to one of these would do instead:": lines[1:],
        "The wrong numbers also depend on:": list(others)[: MOST_LINES - len(lines)],
    }
    text = "\n".join(sentences) + _which(best.site.statement)
    return Finding(text, lines[0], related, run, step, rights, evidence.gist, evidence.fact, True)


def _would_do_too(run: Run, mend: Mend) -> list[Step]:
    """The lines for whose fault a mend is most likely to be making up."""
    statement = mend.site.statement
    own = run.first_step(statement)
    # An index may be worked out over several lines, and a factor anywhere before its use.
    values = [x for x in own.sources if x.kind == "int" and x.name in statement.binds]
    values += run.factors(statement) if mend.change.joins else []
    if run.steers(statement):  # what two loops both take can be taken from either
        loops = [x for x in run.recording.steps if x.program and x.statement.text[:4] == "for "]
        bounds = [x for loop in loops for x in loop.sources if x.step.statement.computes]
        headers = [Value("", loop) for loop in loops]
        values += headers + bounds if statement.steers else bounds + headers
    steps = (x.step for x in values if x.step.program or not own.program)  # not a launcher's
    return [x for x in steps if x.statement.text not in run.given and x.statement.binds]


def _what_it_mends(mend: Mend) -> str:
    if mend.change.goes_around:
        return (
            "This case comes right with another value on this line, which steers a loop or a "
            "branch. So the fault is here, or in code that then runs on other tiles."
        )
    change = "A small change to this line"
    if name := mend.site.carried:
        change = f"A loop never updates {name}, which starts here. A line that does"
    if not mend.left:
        return f"{change} is enough to put this case right."
    whole = [name for name in mend.was if name not in mend.left]
    if whole:
        return f"{change} puts {' and '.join(whole)} right, but not the rest."
    was, left = sum(mend.was.values()), sum(mend.left.values())
    return f"{change} puts {was - left:,} of the {was:,} wrong entries right."


def _turn_before(value: Value) -> Value | None:
    step = value.step
    before = step.call, step.statement, step.turn - 1, value.name
    same = (
        v for v in behind([value]) if (v.step.call, v.step.statement, v.step.turn, v.name) == before
    )
    return next(same, None)


def _next_total(run: Run, value: Value) -> np.ndarray | None:
    """What a running total should be, if it was right the turn before."""
    later = run.next_total(before) if (before := _turn_before(value)) else None
    fits = later and later[1].shape == value.shape
    return later[1] if later and fits else None


def _wrong_step(run: Run, value: Value, right: np.ndarray | None, is_first: bool) -> str:
    assert value.numbers is not None
    step, numbers, wrong = value.step, value.numbers, run.reading(value).unknown
    if right is not None and (differing := differences(value, right)).any():
        plain = differing & ~np.isclose(numbers, right, 0.02, 0)  # in three digits
        wrong = next(x for x in (plain & wrong, plain, differing) if x.any())
    else:
        right = None
    index = tuple(np.argwhere(wrong)[0].tolist())
    names = {RESULT: "the result", LOAD: "the loaded tile"}
    entry = f"{value.name}{list(index)}" if numbers.size > 1 else value.name
    if value.variable in names:
        entry = f"entry {list(index)} of " * (numbers.size > 1) + names[value.variable]
    digits = 3 if right is None or f"{numbers[index]:.3g}" != f"{right[index]:.3g}" else 6
    got = f"{numbers[index]:.{digits}g}".replace("nan", "NaN")
    # A single number may be the whole answer.
    due = f"{right[index]:.{digits}g}" if right is not None and numbers.size > 1 else ""
    program = step.program and (step.program if len(step.program) > 1 else step.program[0])
    where = f" in program {program}" if step.program else ""
    if not due and not np.isfinite(numbers[index]):
        where = f" {_turn(run, value)}" * (step.turn > 1) + where
        return f"The {got} begins here{f',{where}' if where else ''}, with {entry}."
    if is_first and due and step.turn > 1:
        return (
            f"Right until {_turn(run, value)}{where}. There {entry} should be {due}, and is {got}."
        )
    where = f"{f' {_turn(run, value)}' * (step.turn > 1)}{where}"
    where = f",{where}," if where else ""
    if not due and not run.problems:  # outside attention, few right values are known
        return (
            f"{UNSURE} The reference computes nothing like {entry}"
            f"{where or ','} at {got}, but that may only be your way of working."
        )
    if not due:  # an earlier value may be wrong, and yet look like a right one
        which = "The first number" if is_first else "A number"
        return f"{which} that could not be matched with a right one{where} is {entry}, at {got}."
    which = "The first step that goes wrong" if is_first else "A step that goes wrong"
    return f"{which}{where} makes {entry} {got}, where it should be {due}."


def _ordinal(n: int) -> str:
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(n % 10 if n % 100 // 10 != 1 else 0, "th")
    return _ORDINALS[n - 1] if n <= len(_ORDINALS) else f"{n}{suffix}"


def _turn(run: Run, value: Value) -> str:
    later = run.next_total(before) if (before := _turn_before(value)) else None
    if (
        later
        and (total := later[0]).span[0] == 0
        and total.edges.index(total.span[1]) == value.step.turn
    ):
        return f"the {_ordinal(value.step.turn)} block of {total.axis}"
    return f"the {_ordinal(value.step.turn)} time round"
