"""Cut a file into statements, each with the names that it reads and binds."""

import ast
import builtins
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

RESULT = "return"  # the name under which a function's result is bound


@dataclass(frozen=True, eq=False)
class Statement:
    """A simple statement, or the first line of a compound one."""

    text: str
    reads: tuple[ast.Name, ...]
    binds: frozenset[str]
    # In `a, b = x, y` and `return x, y`: for each name or item, the only names that go into it.
    items: dict[str, frozenset[str]]
    computes: bool  # it does more than hand values on
    compares: tuple[frozenset[str], ...]  # the names in each comparison
    slices: bool  # it takes or sets a part of something, by a variable
    stores: bool  # it sets one
    steers: bool  # it is a loop, an `if` or a launch
    among: tuple[int, int] = (1, 1)  # its place among its function's that read alike; their count


@functools.lru_cache(64)
def statements(source: str) -> dict[int, Statement]:
    """For each line, the statement that it is a part of."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    lines = source.splitlines()
    found: dict[int, Statement] = {}
    for node in ast.walk(tree):  # outermost first, so that a body's statements replace its header
        if isinstance(node, ast.stmt):
            header = (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.stmt))
            parts = [x for child in header for x in ast.walk(child)]
            last = max(
                [node.lineno, *(x.end_lineno or 0 for x in parts if isinstance(x, ast.expr))]
            )
            *above, final = lines[node.lineno - 1 : last]
            text = " ".join([*(line.partition(" #")[0].strip() for line in above), final.strip()])
            found |= dict.fromkeys(range(node.lineno, last + 1), _statement(node, parts, text))
    for function in (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)):
        span = range(function.lineno, (function.end_lineno or 0) + 1)
        found |= _numbered({n: found[n] for n in span if n in found})
    return found


def _numbered(lines: dict[int, Statement]) -> dict[int, Statement]:
    alike: dict[str, list[Statement]] = {}
    for each in dict.fromkeys(lines.values()):
        alike.setdefault(each.text, []).append(each)
    new = {x: replace(x, among=(n, len(xs))) for xs in alike.values() for n, x in enumerate(xs, 1)}
    return {number: new[each] for number, each in lines.items()}


def _statement(node: ast.stmt, parts: list[ast.AST], text: str) -> Statement:
    names = [x for x in parts if isinstance(x, ast.Name)]
    subscripts = [x for x in parts if isinstance(x, ast.Subscript)]
    updates, slices = isinstance(node, ast.AugAssign), any(_names(x.slice) for x in subscripts)
    launches = any(isinstance(x, ast.Call) and x.func in subscripts for x in parts)
    return Statement(
        text,
        reads=tuple(x for x in names if updates or isinstance(x.ctx, ast.Load)),
        binds=frozenset(x.id for x in names if isinstance(x.ctx, ast.Store)),
        items=dict(_items(node)),
        computes=updates or slices or any(map(_computes, parts)),
        compares=tuple(_names(x) for x in parts if isinstance(x, ast.Compare)),
        slices=slices,
        stores=any(isinstance(x.ctx, ast.Store) for x in subscripts),
        steers=launches or isinstance(node, ast.For | ast.While | ast.If),
    )


def _names(node: ast.AST) -> frozenset[str]:
    return frozenset(x.id for x in ast.walk(node) if isinstance(x, ast.Name))


def _items(node: ast.stmt) -> Iterable[tuple[str, frozenset[str]]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return ((x.id, _names(value)) for x, value in pairs if isinstance(x, ast.Name))
        case ast.Return(ast.Tuple(values)) if not any(isinstance(x, ast.Starred) for x in values):
            return ((f"{RESULT}[{i}]", _names(value)) for i, value in enumerate(values))
    return ()


def _computes(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.Call(ast.Name(name)):  # a helper's arguments are chosen here, unlike `zip`'s
            return name in ("min", "max") or not hasattr(builtins, name)
    return isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Call)
