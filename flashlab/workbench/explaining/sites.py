"""Make each expression of the user's functions a place at which another value can be put in.

The functions are compiled once more, with `a + b` as `hook.at(7, a, b)`. From then on, trying a
change costs one run, and their own code is put back at the end.
"""

import ast
import copy
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from flashlab.tracing.statements import Statement, statements
from flashlab.tracing.steps import TooLong, kernel_hooks

Compute = Callable[..., Any]

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.BitAnd: "and", ast.BitOr: "or", ast.MatMult: "matmul"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
}
_PAIRS = "max min", "amax amin", "maximum minimum", "exp exp2", "exp_ exp2_", "log log2"
_PAIRS_TOO = "triu tril", "ceil floor", "any all", "sum mean", "add_ copy_"
TWINS = {a: b for pair in (*_PAIRS, *_PAIRS_TOO) for a, b in (pair.split(), pair.split()[::-1])}
_LOOPS = ast.For, ast.While
_LONGEST_QUOTED = 100  # characters
_HOOK = "the hook goes here"  # a constant, which is replaced in the compiled code


@dataclass(frozen=True, eq=False)
class Site:
    node: ast.AST
    parent: ast.AST
    statement: Statement
    line: str  # the statement, or if that is long, the line of it that the site is on
    read: frozenset[str]  # the names that its function reads anywhere
    compute: Compute  # its value, from its operands
    operator: str = ""  # if it has two operands
    is_function: bool = False  # it is one that is called, and that has a twin
    carried: str = ""  # for a line that is not there: the variable that a loop might have updated


def operation(name: str, *, in_place: bool = False) -> Compute:
    return getattr(operator, f"__{'i' * in_place}{name}__")


def variables() -> dict[str, Any]:
    """For a function that stands in at a site: those of the code that is running there."""
    frame = sys._getframe()
    while frame.f_code is not Hook.at.__code__:
        assert frame.f_back
        frame = frame.f_back
    found: dict[str, Any] = {}
    while frame.f_back and (not found or frame.f_code.co_name.startswith("<")):
        frame = frame.f_back  # a comprehension sees the variables around it too
        found = {**frame.f_locals, **found}
    return found


class Hook:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.visits = 0  # in the latest run
        self._computes: list[Compute] = []
        self._most_visits = 0

    def at(self, number: int, *operands: Any) -> Any:
        self.visits += 1
        if self.visits > self._most_visits:
            raise TooLong
        return self._computes[number](*operands)

    def run(self, run: Callable[[], Any], changes: Mapping[Site, Compute], most_visits: int) -> Any:
        self._computes = [changes.get(site, site.compute) for site in self.sites]
        self.visits, self._most_visits = 0, most_visits
        return run()

    def retire(self) -> None:
        """A function that was defined during a run may outlive it."""
        self.run(lambda: None, {}, sys.maxsize)


@contextmanager
def hooked(sources: Mapping[CodeType, str]) -> Iterator[Hook]:
    """`sources` has the file of each function. One that is made anew goes with its maker."""
    hook = Hook()
    marker = _Marker(hook.sites)
    functions = [x for x in gc.get_referrers(*sources) if type(x) is FunctionType]
    with ExitStack() as stack:
        stack.callback(hook.retire)
        for code, source in sources.items():
            users = [function for function in functions if function.__code__ is code]
            if users and (definition := _definition(source, code)):
                new = _compiled(marker.marked(definition, source), code, hook)
                for function in users if new.co_freevars == code.co_freevars else ():
                    stack.callback(setattr, function, "__code__", code)
                    function.__code__ = new
        yield hook


@functools.lru_cache(8)
def _definitions(source: str) -> list[ast.FunctionDef]:
    nodes = ast.walk(ast.parse(source)) if statements(source) else ()
    return [x for x in nodes if isinstance(x, ast.FunctionDef)]


def _definition(source: str, code: CodeType) -> ast.FunctionDef | None:
    for x in _definitions(source):
        first = min([x.lineno, *(each.lineno for each in x.decorator_list)])
        if x.name == code.co_name and first <= code.co_firstlineno <= x.lineno:
            return copy.deepcopy(x)
    return None


def _compiled(definition: ast.FunctionDef, like: CodeType, hook: Hook) -> CodeType:
    def inner(code: CodeType, name: str) -> CodeType:
        return next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)

    def with_hook(x: Any) -> Any:
        if isinstance(x, CodeType):
            return x.replace(co_consts=tuple(map(with_hook, x.co_consts)))
        return hook if isinstance(x, str) and x == _HOOK else x

    if hooks := kernel_hooks():
        hooks.rewrite_like(like, definition)
    outer: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    is_global = definition.name not in like.co_freevars
    outer.body[0].body = [*[ast.Global([definition.name])] * is_global, definition]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec")
    return with_hook(inner(inner(code, "outer"), definition.name))


def _first(x: Any, *_: Any) -> Any:
    return x


def _names(node: ast.AST, use: type[ast.expr_context]) -> Iterator[ast.Name]:
    return (x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use))


class _Marker(ast.NodeTransformer):
    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        self._numbers: dict[object, int] = {}
        self._statements: dict[int, Statement] = {}
        self._lines: list[str] = []
        self._read: frozenset[str] = frozenset()
        self._parents: dict[ast.AST, ast.AST] = {}

    def marked(self, definition: ast.FunctionDef, source: str) -> ast.FunctionDef:
        self._statements, self._lines = statements(source), source.splitlines()
        self._read = frozenset(x.id for x in _names(definition, ast.Load))
        self._parents = {y: x for x in ast.walk(definition) for y in ast.iter_child_nodes(x)}
        definition.body = list(map(self.visit, definition.body))
        return definition

    def _at(self, node: Any, compute: Compute, *operands: ast.expr, **more: Any) -> ast.expr:
        statement = self._statements[node.lineno]
        key = (
            statement,
            type(node),
            node.lineno,
            node.col_offset,
            node.end_lineno,
            node.end_col_offset,
        )
        if key not in self._numbers:
            self._numbers[key] = len(self._sites)
            is_long = len(statement.text) > _LONGEST_QUOTED
            line = self._lines[node.lineno - 1].strip() if is_long else statement.text
            self._sites.append(
                Site(node, self._parents[node], statement, line, self._read, compute, **more)
            )
        at = ast.Attribute(ast.Constant(_HOOK), "at", ast.Load())
        return ast.copy_location(
            ast.Call(at, [ast.Constant(self._numbers[key]), *operands], []), node
        )

    def _loaded(self, target: Any) -> ast.expr:
        twin = copy.copy(target)
        twin.ctx = ast.Load()
        return copy.deepcopy(twin)

    def _left_alone(self, loop: ast.AST) -> Iterator[ast.Name]:
        """Where variables are set, just before this loop or one around it that only reads them."""
        outer = self._parents[loop]
        block = getattr(outer, "body", [])
        before = block[: block.index(loop)] if loop in block else []
        targets = (x.targets[0] for x in before if isinstance(x, ast.Assign))
        updated = {x.id for x in _names(loop, ast.Store)}
        yield from (x for each in targets for x in _names(each, ast.Store) if x.id not in updated)
        if isinstance(outer, _LOOPS):
            yield from self._left_alone(outer)

    def _updates(self, loop: ast.AST) -> Iterator[ast.stmt]:
        """`x = x`, for the end of an innermost loop, where an update may have been forgotten."""
        read = {x.id for x in _names(loop, ast.Load)}
        for name, target in {x.id: x for x in self._left_alone(loop) if x.id in read}.items():
            value = self._at(target, _first, self._loaded(target), carried=name)
            update = ast.Assign([ast.Name(name, ast.Store())], value)
            for each in ast.walk(update):  # on no line, so that it is no step of a recording
                vars(each).update(lineno=0, end_lineno=0, col_offset=0, end_col_offset=0)
            yield update

    def visit(self, node: ast.AST) -> Any:
        parent = self._parents.get(node)
        if isinstance(node, _LOOPS) and sum(isinstance(x, _LOOPS) for x in ast.walk(node)) == 1:
            updates = list(self._updates(node))
            self.generic_visit(node)
            node.body += updates
            return node
        if isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr | ast.pattern | ast.arg):
            return node
        if isinstance(parent, ast.AnnAssign) and node is parent.annotation:
            return node
        node = self.generic_visit(node)
        if isinstance(parent, ast.Call) and node is parent.func:
            match node:
                case ast.Attribute(owner, name) if name in TWINS:
                    return self._at(node, lambda x: getattr(x, name), owner, is_function=True)
                case ast.Name("min" | "max"):
                    return self._at(node, _first, node, is_function=True)
            return node
        match node:
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in OPERATORS:
                name = OPERATORS[type(op)]
                return self._at(node, operation(name), a, b, operator=name)
            case ast.AugAssign(target, op, value) if type(op) in OPERATORS:
                name, old = OPERATORS[type(op)], self._loaded(target)
                new = self._at(node, operation(name, in_place=True), old, value, operator=name)
                return ast.copy_location(ast.Assign([target], new), node)
            case ast.Assign([ast.Subscript() as target], value):  # which may have meant `+=`
                old = ast.Lambda(
                    ast.arguments([], [], None, [], [], None, []), self._loaded(target)
                )
                node.value = self._at(node, _first, value, old)
            case (
                ast.Name(ctx=ast.Load())
                | ast.Subscript(ctx=ast.Load())
                | ast.Attribute(ctx=ast.Load())
                | ast.Call()
                | ast.UnaryOp()
                | ast.BinOp()
                | ast.BoolOp()
                | ast.Constant(int() | float())
            ) if not _is_only_a_path(node, parent):
                return self._at(node, _first, node)
        return node


def _is_only_a_path(node: ast.AST, parent: ast.AST | None) -> bool:
    """A loop's `range(...)`, a statement's own call, or a library's name."""
    match parent:
        case ast.For(iter=x) | ast.Expr(x):
            return x is node
    return isinstance(node, ast.Name) and node.id in ("torch", "tl", "math", "triton", "self")
