"""The small changes that can be made at a site, each with a cost: the higher, the less likely.

A change takes the variables in scope and the site's operands. It works alike on tensors, on a
kernel's blocks, and on the numpy copies with which it is first tried.
"""

import ast
import difflib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from flashlab.workbench.explaining.sites import TWINS, Site, operation

Variables = Mapping[str, Any]
Term = Callable[..., Any]  # of the variables

_OTHER_OPERATORS = {
    **{"add": ["sub"], "sub": ["add"], "mul": ["truediv"], "truediv": ["mul"]},
    **{"floordiv": ["mod"], "mod": ["floordiv"], "and": ["or"], "or": ["and"]},
    **{"lt": ["le", "ge"], "le": ["lt", "ge", "gt"], "gt": ["ge", "le"], "ge": ["gt", "le", "lt"]},
    **{"eq": ["ne"], "ne": ["eq"]},
}
_JOINING = {"int": ("add", "sub", "mul"), "pointer": ("add",), "bool": ("and",)}
_JOINING["float"] = "add", "sub", "mul", "truediv"
_CHAINS = {"add": (ast.Add, ast.Sub), "mul": (ast.Mult, ast.Div), "and": (ast.BitAnd,)}
_CHAINS |= {"sub": _CHAINS["add"], "truediv": _CHAINS["mul"]}
LARGE = 3.0  # the cost of a change that brings in a new term
AROUND = 4.5  # and of one that goes around, to which any other is preferred


class Change(NamedTuple):
    cost: float
    make: Callable[..., Any]
    reshapes: bool = False  # on purpose
    joins: bool = False  # it brings in a new term
    goes_around: bool = False  # it may only keep a run away from the fault
    words: str = ""  # what it shows, as a sentence

    @property
    def is_plain(self) -> bool:
        """Whether it would undo a slip of the pen."""
        return self.cost < 2 and not self.joins


def kind(x: Any) -> str:
    """Of a numpy copy, in which only its size tells a pointer from an integer."""
    if isinstance(x, slice | range):
        return type(x).__name__
    if not isinstance(x, np.ndarray | np.generic | int | float):
        return ""
    x = np.asarray(x)
    found = {"b": "bool", "i": "int", "f": "float"}.get(x.dtype.kind, "") if x.size else ""
    return "pointer" if found == "int" and x.flat[0] > 2**40 else found


def _column(x: Any) -> Any:
    return x[(*[slice(None)] * len(x.shape), None)]


def _row(x: Any) -> Any:
    return x[(*[slice(None)] * (len(x.shape) - 1), None, slice(None))]


def _transposed(x: Any) -> Any:
    return x.swapaxes(-1, -2) if hasattr(x, "swapaxes") else x.T


def _plain(site: Site) -> Callable[..., Any]:
    return operation(site.operator) if site.operator else site.compute


def _after(site: Site, cost: float, then: Callable[..., Any], **more: Any) -> Change:
    return Change(cost, lambda _, *operands: then(_plain(site)(*operands)), **more)


def small(site: Site, x: Any, variables: Variables) -> Iterator[Change]:
    """Those that add no term, for a site whose value was `x`."""
    node, of = site.node, kind(x)
    if site.carried:
        yield from _updates(site, x, variables)
        return
    if site.operator:
        yield from _of_operators(site)
    match node:
        case ast.Attribute(attr=name) if site.is_function:
            yield Change(1, lambda _, owner: getattr(owner, TWINS[name]))
        case ast.Name(name) if site.is_function:
            yield Change(1, lambda *_: max if name == "min" else min)
        case ast.Assign():
            yield Change(1, lambda _, new, old: old() + new)
        case ast.Constant() if of == "int":
            yield _after(site, 1, lambda x: x - 1)
            yield _after(site, 1.5, lambda x: x + 1)
        case ast.Name(name) if of:
            for other, y in variables.items():
                if other != name and kind(y) == of and np.ndim(y) == np.ndim(x):
                    likeness = difflib.SequenceMatcher(None, name, other).ratio()
                    is_alike = likeness > 0.6 or {name, other} == {"i", "j"}
                    cost = 2.25 - is_alike - (other not in site.read) / 2
                    yield Change(cost, lambda v, _, other=other: v[other])
    match site.parent:  # an assignment that was meant to add up
        case ast.Assign([ast.Name(name)]) if of == "float" and kind(variables.get(name)) == of:
            yield Change(1.25, lambda v, *operands: v[name] + _plain(site)(*operands))
    if of == "bool":
        yield _after(site, 1.5, lambda x: not x if isinstance(x, bool) else ~x)
    if of in ("int", "float"):
        signed = isinstance(node, ast.UnaryOp | ast.Constant) or np.isinf(x).all()
        yield _after(site, 1.25 if signed else 2.5, lambda x: -x)
    if of == "int" and not isinstance(node, ast.Constant) and _begins_chain(site, "add"):
        yield from (_after(site, 2.25, lambda x, n=n: x + n) for n in (1, -1))
    if of == "float" and np.size(x) > 1 and np.all(x == x.flat[0]) and isinstance(node, ast.Call):
        for start in (0.0, -math.inf) * bool(np.isfinite(x).all()):
            yield _after(site, 2, lambda x, start=start: x * 0 + start)
    if of and np.ndim(x):
        yield from _of_axes(site, np.shape(x))


def _updates(site: Site, x: Any, variables: Variables) -> Iterator[Change]:
    """The likeliest to need one still holds the one number with which it was filled."""
    for other, y in variables.items():
        if kind(x) == kind(y) == "float" and np.shape(x) in (np.shape(y), ()):
            likeness = difflib.SequenceMatcher(None, site.carried, other).ratio()
            cost = 1.5 - likeness + (np.unique(x).size > 1)
            yield Change(cost, lambda v, _, other=other: v[other], reshapes=True)


def of_a_bound(site: Site, x: Any, _: Variables) -> Iterator[Change]:
    """0, so that a loop, or the one that masks, takes in every tile."""
    if kind(x) == "int" and not np.ndim(x) and isinstance(site.parent, ast.Assign):
        yield _after(site, AROUND, lambda x: x * 0, goes_around=True)


def _of_operators(site: Site) -> Iterator[Change]:
    for n, other in enumerate(_OTHER_OPERATORS.get(site.operator, ())):
        compute = operation(other)
        yield Change(1 + n / 2, lambda _, a, b, compute=compute: compute(a, b))
    if site.operator == "floordiv":
        yield Change(1, lambda _, a, b: (a + b - 1) // b, words="Its division rounds down.")
    if site.operator == "sub":
        yield Change(1.5, lambda _, a, b: b - a)
    if site.operator != "matmul" and not isinstance(site.node, ast.Compare):
        yield Change(2, lambda _, a, b: a)
        yield Change(2, lambda _, a, b: b)


def _of_axes(site: Site, shape: tuple[int, ...]) -> Iterator[Change]:
    spread = {"reshapes": True, "words": "It spreads a vector along the wrong axis."}
    if len(shape) > 1 and shape[-1] == shape[-2] > 1:
        yield _after(site, 1.75, _transposed)
    if isinstance(site.parent, ast.BinOp | ast.Compare | ast.AugAssign):
        if len(shape) > 1 and 1 in shape[-2:]:
            yield _after(site, 1.5, _transposed, **spread)
        elif len(shape) == 1 or shape[-1] != shape[-2]:
            yield _after(site, 1.5, _column, **spread)


def _begins_chain(site: Site, operator: str) -> bool:
    """A term that is added to a sum need be tried in only one place in it."""
    parent = site.parent
    return not (isinstance(parent, ast.BinOp) and isinstance(parent.op, _CHAINS[operator]))


def large(site: Site, x: Any, variables: Variables) -> Iterator[Change]:
    """Those that join another term to its value, or to what it updates."""
    of, compute = kind(x), _plain(site)
    if isinstance(site.node, ast.Assign) or isinstance(site.parent, ast.UnaryOp) or site.carried:
        return
    for operator in _JOINING.get(of, ()):
        join = operation(operator)
        for name, more, term in _terms(x, operator, variables, site.read):
            # A variable that nothing reads was probably meant for somewhere.
            cost = LARGE + more - (name in variables and name not in site.read)
            if _begins_chain(site, operator):
                yield Change(cost, lambda v, *xs, f=join, t=term: f(compute(*xs), t(v)), joins=True)
            if isinstance(site.node, ast.AugAssign) and of == "float" and operator == "mul":
                yield Change(cost, lambda v, a, b, t=term: compute(a * t(v), b), joins=True)


def _terms(
    x: Any, operator: str, variables: Variables, read: Collection[str]
) -> Iterator[tuple[str, float, Term]]:
    """Each with the variable that it is made of, and what it adds to the cost."""
    of, scales = kind(x).replace("pointer", "int"), operator in ("mul", "truediv")
    integers = [name for name, y in variables.items() if kind(y) == "int"]
    sizes = [name for name in integers if not np.ndim(variables[name])]
    for name, y in variables.items():
        if kind(y) == of and (of != "int" or not scales or name in sizes):
            more = 0.5 * (of == "int" and operator == "sub")
            # In a case with one row, a number for each row looks like a number for all.
            by_row = of == "float" and isinstance(y, np.ndarray) and (y.ndim, np.ndim(x)) == (0, 1)
            yield name, more, lambda v, name=name, c=by_row: _column(v[name]) if c else v[name]
            for spread in (_column, _row) * (0 < np.ndim(y) < max(np.ndim(x), 1 + (of == "int"))):
                yield name, more, lambda v, name=name, spread=spread: spread(v[name])
        if of == "float" and scales and name in sizes:
            yield "", 0.5, lambda v, name=name: v[name] ** 0.5
        if kind(y) == "float" and np.ndim(y) > 1 and of == "int" and not scales:
            yield "", 0.25, lambda v, name=name: v[name].shape[-2]
        if kind(y) == "float" and np.ndim(y) > 1 and of == "float" and scales:
            for unit in 1, math.log(2):
                yield "", 0, lambda v, name=name, unit=unit: v[name].shape[-1] ** 0.5 * unit
    if of == "float" and scales:
        yield "", 0, lambda _: math.log(2)
    lengths = {
        y.shape[-2]: name for name, y in variables.items() if kind(y) == "float" and np.ndim(y) > 1
    }
    for a, b in (
        itertools.permutations(lengths.values(), 2) if of == "int" and operator == "add" else ()
    ):
        yield "", 0.5, lambda v, a=a, b=b: v[a].shape[-2] - v[b].shape[-2]
    for a in sizes if of == "int" and operator == "add" else ():
        for b in difflib.get_close_matches(a, sizes, 3)[1:]:  # as in n_k - n_q
            yield "", 0.5, lambda v, a=a, b=b: v[a] - v[b]
        for b in integers if a not in read else ():  # as in head * stride
            yield a, 0.25, lambda v, a=a, b=b: v[a] * v[b]
