"""Checking the imports, module attributes and calls on given lines of one file."""

import ast
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise

from forkq.base import syntax
from forkq.base.text import decode
from forkq.check.soundness import signatures
from forkq.check.soundness.finding import Finding
from forkq.check.soundness.modules import Modules, Symbol
from forkq.upstream import KERNELS

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXPRESSION_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LEAVES = (ast.Name, ast.Constant, ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)


def check_references(modules: Modules, path: str, lines: Iterable[int]) -> list[Finding]:
    module = modules.parsed(path)
    return list(_Walker(modules, path, sorted(lines)).walk(module, ())) if module else []


class _Walker:
    def __init__(self, modules: Modules, path: str, lines: list[int]) -> None:
        self.modules = modules
        self.path = path
        self.lines = lines
        self.source = modules.tree[path].data
        self.aliases = set(re.findall(r" as (\w+)", decode(self.source)))
        self.scopes: dict[ast.AST, dict[str, list[ast.AST]]] = {}

    def wanted(self, node: ast.AST) -> bool:
        if not hasattr(node, "lineno"):
            return True
        index = bisect_left(self.lines, syntax.first_line(node) if isinstance(node, ast.stmt) else node.lineno)
        return index < len(self.lines) and self.lines[index] <= syntax.last_line(node)

    def walk(self, node: ast.AST, around: tuple[ast.AST, ...]) -> Iterator[Finding]:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from self.imports(node, around)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield from self.attribute(node, around)
        elif isinstance(node, ast.Call):
            yield from self.call(node, around)
        inside = (*around, node)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, _LEAVES) and self.wanted(child):
                yield from self.walk(child, inside)

    def imports(self, node: ast.Import | ast.ImportFrom, around: tuple[ast.AST, ...]) -> Iterator[Finding]:
        typing = _is_for_typing((*around, node))
        optional = any(tolerates(outer, node.lineno, "ImportError|ModuleNotFoundError") for outer in around)
        for alias in node.names:
            module = self.modules.absolute(self.path, node) if isinstance(node, ast.ImportFrom) else alias.name
            name = alias.name if isinstance(node, ast.ImportFrom) and alias.name != "*" else None
            line = alias.lineno if self.wanted(alias) else node.lineno
            if module.partition(".")[0] == KERNELS:
                message = f"{module} cannot be imported: a wheel has the kernels inside the engine's package"
                yield Finding("import", module, self.path, line, message)
            elif not self.modules.owns(module) and not getattr(node, "level", 0):
                continue
            elif not self.modules.exists(module):
                message = f"the import of {module}{f'.{name}' if name else ''} fails: there is no module {module}"
                yield Finding("import", name or module, self.path, line, message, depends_on=module, warning=optional)
            elif name and not self.modules.provides(module, name, typing=typing):
                message = f"the import of {name} fails: {module} has no such name"
                yield Finding("import", name, self.path, line, message, depends_on=module, warning=optional)

    def attribute(self, node: ast.Attribute, around: tuple[ast.AST, ...]) -> Iterator[Finding]:
        module = self.module(node.value, around)
        if module and not self.modules.provides(module, node.attr, typing=_is_for_typing((*around, node))):
            owner, word = re.escape(ast.unparse(node.value)), f"[\"']{re.escape(node.attr)}[\"']"
            guard = rf"attr\(\s*{owner},\s*{word}|{word} (not )?in (\w+\()?{owner}\b"
            if not re.search(guard, decode(self.source)):
                message = f"{module} has no attribute {node.attr}"
                line = node.lineno
                optional = any(tolerates(outer, line, "AttributeError", broadly=False) for outer in around)
                yield Finding("attribute", node.attr, self.path, line, message, depends_on=module, warning=optional)

    def call(self, node: ast.Call, around: tuple[ast.AST, ...]) -> Iterator[Finding]:
        callee = self.method(node.func, around)
        if callee is None and isinstance(symbol := self.resolve(node.func, around), Symbol):
            callee = signatures.callable_of(self.modules, symbol)
        if callee and (misfit := signatures.misfit(node, callee)):
            name, module = ast.unparse(node.func), self.modules.name_of(callee.path)
            message = f"the call of {name} does not fit its definition at {callee.path}:{callee.line}: {misfit}"
            subject = f"{name.rpartition('.')[2]}: {misfit}"
            yield Finding("call", subject, self.path, node.lineno, message, depends_on=module, certain=callee.certain)

    def method(self, function: ast.expr, around: tuple[ast.AST, ...]) -> signatures.Callable | None:
        """What ``self.name`` or ``super().name`` calls, directly inside a method."""
        scopes = [node for node in around if isinstance(node, _SCOPES)]
        if not (isinstance(function, ast.Attribute) and len(scopes) == 2 and isinstance(scopes[0], ast.ClassDef)):
            return None
        owner = Symbol(self.path, scopes[0])
        if isinstance(function.value, ast.Call) and ast.unparse(function.value) == "super()":
            return signatures.method_of(self.modules, owner, function.attr, inherited=True)
        if isinstance(function.value, ast.Name) and function.value.id == "self":
            return signatures.method_of(self.modules, owner, function.attr)
        return None

    def module(self, node: ast.expr, around: tuple[ast.AST, ...]) -> str | None:
        """The module that *node* refers to, if any. Most names are no module's name, and need not be resolved."""
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        found = self.resolve(node, around) if name in self.modules.module_names or name in self.aliases else None
        return found if isinstance(found, str) else None

    def resolve(self, node: ast.expr, around: tuple[ast.AST, ...]) -> Symbol | str | None:
        if isinstance(node, ast.Attribute):
            module = self.module(node.value, around)
            return self.modules.member(module, node.attr) if module else None
        if not isinstance(node, ast.Name):
            return None
        for scope in reversed(around):
            if isinstance(scope, _EXPRESSION_SCOPES):
                if any(_rebinds(inner, node.id) for inner in ast.walk(scope)):
                    return None
            elif isinstance(scope, _SCOPES):
                if scope not in self.scopes:
                    self.scopes[scope] = syntax.bindings(scope)
                if bound := self.scopes[scope].get(node.id):
                    local_import = isinstance(scope, syntax.Function) and isinstance(
                        bound[0], ast.Import | ast.ImportFrom
                    )
                    return self.modules.bound(self.path, node.id, bound) if local_import else None
        if node.id not in self.modules.bindings(self.path) or f"{node.id} :=".encode() in self.source:
            return None
        return self.modules.member(self.modules.name_of(self.path), node.id)


def _is_for_typing(nodes: tuple[ast.AST, ...]) -> bool:
    """Whether the last of the nested *nodes* is in an annotation, or under ``TYPE_CHECKING``."""
    return any(
        inner in (getattr(outer, "annotation", None), getattr(outer, "returns", None))
        or (syntax.is_type_checking(outer) and inner in getattr(outer, "body", ()))
        for outer, inner in pairwise(nodes)
    )


def _rebinds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.arg):
        return node.arg == name
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)


def tolerates(outer: ast.AST, line: int, exceptions: str, *, broadly: bool = True) -> bool:
    """Whether the block *outer* swallows an exception raised on *line*. *exceptions* is a pattern for its name.

    With *broadly*, a handler for every exception counts too.
    """
    catches = re.compile(rf"\b({exceptions}{'|Exception|BaseException' * broadly})\b")
    if isinstance(outer, ast.Try) and line <= syntax.last_line(outer.body[-1]):
        catching = (h for h in outer.handlers if catches.search(ast.unparse(h.type) if h.type else "BaseException"))
        return any(not isinstance(handler.body[-1], ast.Raise) for handler in catching)
    managers = (ast.unparse(item.context_expr) for item in getattr(outer, "items", ()))
    return any("suppress(" in manager and catches.search(manager) for manager in managers)
