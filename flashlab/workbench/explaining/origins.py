"""For a run that raised or strayed: the lines that made what its last step was given."""

import ast
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from flashlab.kernels import blame
from flashlab.tracing import steps
from flashlab.tracing.launch import OutOfRange
from flashlab.workbench.explaining import accesses
from flashlab.workbench.explaining.finding import MOST_LINES, Finding
from flashlab.workbench.explaining.leads import behind
from flashlab.workbench.spec import Spec
from flashlab.workbench.translating.failed_step import failed_step

_OF_A_FORM = re.compile("shape|size|dimension|rank|of type|power of 2", re.IGNORECASE)


def origins(run: Callable[[], Any], spec: Spec) -> str:
    """Nothing, unless it is an address, a shape or a dtype that is at fault."""

    def caught() -> Exception | None:
        try:
            run()
        except Exception as error:
            return error
        return None

    with accesses.collecting([]) if spec.triton else nullcontext():
        recording = steps.record(caught)
    if not (error := recording.result) or not (failed := failed_step(error)):
        return ""
    cause, line = blame.layers(error)[-1], blame.failing_line(error)
    strayed, said = isinstance(cause, OutOfRange), str(cause)
    if not strayed and not _OF_A_FORM.search(said):
        return ""
    last = next(step for step in recording.steps[::-1] if line in step.statement.text)
    operands = failed.operands()[:2] if strayed else failed.operands()  # `tl`, and the address
    names = {x.id for each in operands for x in ast.walk(each) if isinstance(x, ast.Name)}
    given = (x for x in last.sources if x.variable in names)
    # Back to this program's launch and no further, and that last.
    values = behind(given, lambda x: x.step.program == last.program or not x.is_worked_out)
    values = [x for x in values if x.step.program in (last.program, None)]
    refused = set(re.findall(r"\b\d+\b|float", said))

    def is_odd(x: steps.Value) -> bool:
        return x.is_negative if strayed else not refused.isdisjoint(_brought_in(x))

    values.sort(key=lambda x: (x.step.program is None, not is_odd(x)))
    # An address is made of whole numbers, and has nothing to do with what was loaded before.
    made = (x.step.statement for x in values if x.is_worked_out and not (strayed and x.shape))
    known = {last.statement.text, *spec.given}
    lines = dict.fromkeys(x.text for x in made if x.text not in known)
    heading = "That address comes from:" if strayed else "Those come from:"
    return str(Finding("", related={heading: list(lines)[: MOST_LINES - 1]}))


def _brought_in(value: steps.Value) -> set[str]:
    """Its sizes and its kind of number, if it did not take them from what it was made from."""

    def form(x: steps.Value) -> set[str]:
        return {x.kind, *map(str, x.shape or x.sizes)}

    return form(value).difference(*map(form, value.step.sources))
