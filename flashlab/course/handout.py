"""Make an exercise notebook from its solution notebook, by nbgrader's markers."""

import copy
import hashlib
import json
import re
from typing import Any

from flashlab.course.material import WorkspaceError, material
from flashlab.tracing.statements import statements

Notebook = dict[str, Any]

SOLUTION_ONLY = "solution-only"  # the tag of the solutions' title, and of what explains an answer
WRITTEN_STUB = "YOUR ANSWER HERE"

_ANSWER = re.compile(r"^( *)### BEGIN SOLUTION\n.*?^ *### END SOLUTION$", re.MULTILINE | re.DOTALL)
# Words for the exercise notebook alone. As a comment, they do not show in the solutions.
_EXERCISE_ONLY = re.compile(r"<!-- exercise-only: (.*?) -->", re.DOTALL)
_STUB = r"\1# YOUR CODE HERE\n\1raise NotImplementedError"


def without_answers(solution: Notebook) -> Notebook:
    """The notebook with no answers, explanations or outputs, and a mark of how it was made."""
    notebook, _ = for_students(copy.deepcopy(solution))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
        if cell["metadata"].get("nbgrader", {}).get("solution"):
            cell["source"] = _stub(cell)
    notebook["metadata"]["flashlab"] = {"as_handed_out": _fingerprint(notebook)}
    return notebook


def for_students(notebook: Notebook, resources: Any = None) -> tuple[Notebook, Any]:
    """Give a solution notebook the exercises' title and words, in place. The answers stay in.

    This is an nbconvert preprocessor, so that nbgrader can run it before it clears the answers.
    """
    cells = (c for c in notebook["cells"] if SOLUTION_ONLY not in c["metadata"].get("tags", ()))
    notebook["cells"] = list(cells)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            source, count = _EXERCISE_ONLY.subn(r"\1", "".join(cell["source"]))
            if count:
                cell["source"] = source
    return notebook, resources


def is_untouched(exercise: Notebook) -> bool:
    """Whether the cells still say what they said when `without_answers` made them."""
    handed_out = exercise["metadata"].get("flashlab", {}).get("as_handed_out")
    return bool(handed_out == _fingerprint(exercise))


def given_statements(lesson: str, name: str) -> set[str]:
    """Those that a learner finds in an exercise's cell."""
    try:
        notebook = json.loads((material() / "solutions" / f"{lesson}.ipynb").read_bytes())
    except (OSError, WorkspaceError):  # it is an instructor's own, or a grader's sandbox hides it
        return set()
    cells = (c for c in notebook["cells"] if c["metadata"].get("nbgrader", {}).get("solution"))
    stubs = (_stub(c) for c in cells if c["metadata"]["nbgrader"]["grade_id"] == name)
    return {each.text for stub in stubs for each in statements(stub).values()}


def _stub(cell: dict[str, Any]) -> str:
    if cell["cell_type"] != "code":
        return WRITTEN_STUB
    source, count = _ANSWER.subn(_STUB, "".join(cell["source"]))
    if not count or re.search("(BEGIN|END) SOLUTION", source):
        name = cell["metadata"]["nbgrader"]["grade_id"]
        raise ValueError(f"cell {name} needs ### BEGIN SOLUTION and ### END SOLUTION, in pairs")
    return source


def _fingerprint(notebook: Notebook) -> str:
    sources = ["".join(cell["source"]) for cell in notebook["cells"]]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
