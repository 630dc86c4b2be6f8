"""Reading Python without running it: parsing, scopes, and the function that a line lies in."""

import ast
import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeVar
from weakref import WeakValueDictionary

from forkq.base.tree import File

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_Node = TypeVar("_Node", bound=ast.AST)

_CACHED_LINES = 30_000  # a syntax tree takes one to three kilobytes for each line
_trees: dict[bytes, tuple[ast.Module | None, int]] = {}  # with its number of lines; the last one used comes last
_in_use: WeakValueDictionary[bytes, ast.Module] = WeakValueDictionary()  # also those that only a caller still holds


def parse(source: bytes) -> ast.Module | None:
    """The syntax tree, which callers share and must not change; None if *source* is not Python."""
    if not (entry := _trees.pop(source, None)):
        entry = _in_use.get(source) or _parse(source), source.count(b"\n") + 1
        spare = _CACHED_LINES - entry[1] - sum(lines for _, lines in _trees.values())
        while spare < 0 and _trees:
            spare += _trees.pop(next(iter(_trees)))[1]
    _trees[source] = entry
    return entry[0]


def _parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _in_use.setdefault(source, ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@lru_cache(maxsize=1024)
def compile_error(source: bytes) -> tuple[int, str] | None:
    """Line and message of what keeps *source* from compiling. Parsing alone misses a repeated keyword."""
    if b"\0" in source:
        return 1, "it has NUL bytes, as UTF-16 does; save it as UTF-8"
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return getattr(error, "lineno", None) or 1, getattr(error, "msg", str(error))
    return None


def first_line(node: ast.stmt) -> int:
    """From 1, decorators included."""
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def last_line(node: ast.AST) -> int:
    return getattr(node, "end_lineno", 0) or 0


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The statement lists directly inside *node*, in source order."""
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    found = [
        getattr(node, "body", []),
        *(c.body for c in clauses),
        *(getattr(node, f, []) for f in ("orelse", "finalbody")),
    ]
    return [block for block in found if block]


def statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of one scope, through ``if`` and ``try`` but not into definitions."""
    for statement in body:
        yield statement
        if not isinstance(statement, Definition):
            for block in blocks(statement):
                yield from statements(block)


def bindings(scope: ast.Module | Definition) -> dict[str, list[ast.AST]]:
    """Each name that a statement or parameter of *scope* binds, with the statements that do."""
    bound: dict[str, list[ast.AST]] = defaultdict(list)
    if isinstance(scope, Function):
        for parameter in ast.walk(scope.args):
            if isinstance(parameter, ast.arg):
                bound[parameter.arg].append(parameter)
    for statement in statements(scope.body):
        for name in bound_names(statement):
            bound[name].append(statement)
    return dict(bound)


def bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, Definition):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    targets = [*getattr(statement, "targets", ()), *(item.optional_vars for item in getattr(statement, "items", ()))]
    targets += (getattr(statement, field, None) for field in ("target", "name"))
    nodes = (node for target in targets if target for node in ast.walk(target))
    names = [node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
    return names + [handler.name for handler in getattr(statement, "handlers", ()) if handler.name]


def is_type_checking(node: ast.AST) -> bool:
    """Whether *node* is an ``if`` whose body only a type checker runs."""
    test = node.test if isinstance(node, ast.If) else None
    return (getattr(test, "id", None) or getattr(test, "attr", None)) == "TYPE_CHECKING"


def definitions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, Definition]]:
    """Classes, functions and methods with their dotted names."""
    for statement in statements(scope.body):
        if isinstance(statement, Definition):
            yield prefix + statement.name, statement
            if isinstance(statement, ast.ClassDef):
                yield from definitions(statement, f"{prefix}{statement.name}.")


@lru_cache(maxsize=1024)
def interface(source: bytes) -> dict[str, Definition]:
    """The ``definitions`` of *source* without the functions' bodies, which makes them small enough to keep."""
    module = parse(source)
    return dict(definitions(_without_bodies(module))) if module else {}


def _without_bodies(node: _Node) -> _Node:
    if not isinstance(node, ast.Module | Definition):
        return node
    stripped = copy.copy(node)
    stripped.body = [] if isinstance(node, Function) else list(map(_without_bodies, node.body))
    return stripped


@lru_cache(maxsize=16)
def owners(source: bytes) -> dict[int, str]:
    """For each line in a function or class, the dotted name of the innermost one."""
    module = parse(source)
    found = definitions(module) if module else ()
    return {line: name for name, node in found for line in range(first_line(node), last_line(node) + 1)}


def own_lines(file: File, name: str) -> list[str]:
    """The lines of the function *name*, or those of a class without its methods."""
    return [
        file.lines[line - 1]
        for line, owner in sorted(owners(file.data).items())
        if owner == name and line <= len(file.lines)
    ]
