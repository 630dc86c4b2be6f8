"""Whether the names in the patch's lines mean in the result what they meant in the patched file."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from forkq.base import syntax
from forkq.base.text import encode
from forkq.base.tree import Tree
from forkq.check.postcondition.facts import Version
from forkq.patch.diff import compare

_TYPING = {"typing", "typing_extensions", "collections.abc"}
_LOCAL, _UNSURE, _LATER = "a local variable", "set only on some paths", "set further down"
_IMMUTABLE = re.compile(r"""[-\d'"(]|(True|False|None)$|.*[lL]ogger\(""")


class Origin(NamedTuple):
    """Where a name is defined: a file, a module of another distribution, or a function's own variables."""

    place: str
    name: str
    value: str = ""  # of a constant; for a loop's variable, what it runs over


def changed_names(sides: Sequence[Version], old: Tree, new: Tree) -> Iterator[tuple[str, str]]:
    """Each message comes with the name that it is about. *sides* are base, mine, theirs and the result."""
    was, now = _Uses(sides[0], sides[1], old), _Uses(sides[2], sides[3], new)
    for key in sorted(was.origins.keys() & now.origins.keys()):
        for origin in now.origins[key] - was.origins[key]:
            if not any(_is_same(before, origin, old, new) for before in was.origins[key]):
                yield f"`{key[1]}` was {_described(min(was.origins[key]))}, and would be {_described(origin)}", key[1]
    yield from _lost_attributes(was, now, sides, new)
    yield from _unread_constants(sides, was.lines, new)


def defines(tree: Tree, path: str, name: str) -> bool:
    """Whether the module *path* has a function, class or constant *name* of its own."""
    pattern = rb"\n(?:(?:async def|def|class) %s\b|%s(?::[^=\n]+)? = )" % (encode(name), encode(name))
    return path in tree and re.search(pattern, b"\n" + tree[path].data) is not None


class _Uses:
    """What the lines that *after* adds to *before* refer to, by the function that they are in."""

    def __init__(self, before: Version, after: Version, tree: Tree) -> None:
        self.path, self.tree = after.path, tree
        changes = compare(before.file.lines, after.file.lines)
        self.lines = {line + 1 for change in changes for line in range(change.b0, change.b1)}
        self.origins: dict[tuple[str, str], set[Origin]] = defaultdict(set)
        self.attributes: set[tuple[str, str, bool]] = set()  # each with whether it is set there
        self.calls: set[str] = set()  # that are not awaited
        self._bindings: dict[ast.AST, dict[str, list[ast.AST]]] = {}
        self._walk(after.module or ast.Pass(), ())

    def _walk(self, node: ast.AST, around: tuple[ast.AST, ...]) -> None:
        if getattr(node, "lineno", 0) in self.lines:
            function = next((outer.name for outer in reversed(around) if isinstance(outer, syntax.Function)), "")
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and (origins := self._bound(node, around)):
                self.origins[function, node.id] |= origins
            elif isinstance(node, ast.Global):
                for name in node.names:
                    self.origins[function, name] |= self._globals(around[0], name) or {Origin(self.path, name)}
            elif isinstance(node, ast.Attribute):
                self.attributes.add((function, ast.unparse(node), isinstance(node.ctx, ast.Store)))
            elif isinstance(node, ast.Call) and not isinstance(around[-1], ast.Await):
                self.calls.add(ast.unparse(node.func))
        for child in ast.iter_child_nodes(node):
            first = syntax.first_line(child) if isinstance(child, ast.stmt) else 0
            if not first or not self.lines.isdisjoint(range(first, syntax.last_line(child) + 1)):
                self._walk(child, (*around, node))

    def _statements(self, scope: Any, name: str) -> list[ast.AST]:
        if scope not in self._bindings:
            self._bindings[scope] = syntax.bindings(scope)
        return self._bindings[scope].get(name, [])

    def _globals(self, module: ast.AST, name: str) -> set[Origin]:
        if name == "__file__":
            return {Origin(self.path, self.path)}
        return {self._origin(statement, name) for statement in self._statements(module, name)}

    def _bound(self, name: ast.Name, around: tuple[ast.AST, ...]) -> set[Origin]:
        for scope, inner in reversed(list(pairwise([*around, name]))):
            if isinstance(scope, ast.Lambda) or hasattr(scope, "generators"):
                stores = (n for n in ast.walk(scope) if not isinstance(getattr(n, "ctx", None), ast.Load))
                if name.id in (getattr(n, "arg", None) or getattr(n, "id", None) for n in stores):
                    return set()
            elif isinstance(scope, syntax.Function) and inner in scope.body:
                is_global = any(name.id in s.names for s in scope.body if isinstance(s, ast.Global))
                if (statements := self._statements(scope, name.id)) and not is_global:
                    return {self._local(name, statements, around[around.index(scope) :])}
        return self._globals(around[0], name.id)

    def _local(self, name: ast.Name, statements: list[ast.AST], around: tuple[ast.AST, ...]) -> Origin:
        above = [s for s in statements if vars(s)["lineno"] <= name.lineno]
        blocks = (block for outer in around if not isinstance(outer, ast.expr) for block in syntax.blocks(outer))
        passed = [s for block in blocks if any(s in around for s in block) for s in block if s.lineno <= name.lineno]
        certain = [s for s in above if isinstance(s, ast.arg) or s in around]
        certain += (s for s in passed if s not in around and _always_binds(s, name.id))
        if certain and all(isinstance(s, ast.Import | ast.ImportFrom) for s in statements):
            return self._origin(above[-1], name.id)
        if not certain:
            return Origin(_UNSURE if above else _LATER, name.id)
        loop = above[-1] if isinstance(above[-1], ast.For) and above[-1] in around else None
        counts = loop and ast.unparse(loop.target).startswith(f"({name.id},") and "enumerate(" in ast.unparse(loop.iter)
        return Origin(_LOCAL, name.id, "an index" if counts else ast.unparse(loop.iter) if loop else "")

    def _origin(self, statement: ast.AST, name: str) -> Origin:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
            return Origin(self.path, name, ast.unparse(value) if value else "")
        alias = next(alias for alias in statement.names if (alias.asname or alias.name.partition(".")[0]) == name)
        if isinstance(statement, ast.Import):
            module, _, name = (alias.name if alias.asname else name).rpartition(".")
            return Origin(self._file(module, 0), name)
        return Origin(self._file(statement.module or "", statement.level), alias.name)

    def _file(self, module: str, level: int) -> str:
        """The path of *module*; only its name if it belongs to another distribution."""
        folders, parts = self.path.split("/")[:-1], module.split(".") if module else []
        if not level and (not parts or parts[0] not in folders):
            return module
        stem = "/".join([*folders[: len(folders) - level + 1 if level else folders.index(parts[0])], *parts])
        return f"{stem}/__init__.py" if f"{stem}/__init__.py" in self.tree else f"{stem}.py"


def _always_binds(statement: ast.stmt, name: str) -> bool:
    """Whether every path through *statement* that goes on sets *name*."""
    if name in syntax.bound_names(statement) or isinstance(
        statement, ast.Raise | ast.Return | ast.Continue | ast.Break
    ):
        return True
    blocks = syntax.blocks(statement) if isinstance(statement, ast.If | ast.With | ast.Try) else []
    whole = bool(blocks) and not (isinstance(statement, ast.If) and not statement.orelse)
    return whole and all(any(_always_binds(inner, name) for inner in block) for block in blocks)


def _is_same(before: Origin, now: Origin, old: Tree, new: Tree) -> bool:
    """Whether *now* is *before*, perhaps after upstream moved it."""
    if before.place == now.place == _LOCAL:
        words = [set(re.findall(r"[^\W_]+\b(?!\.)", origin.value)) for origin in (before, now)]
        return not all(words) or bool(words[0] & words[1])
    if before[:2] == now[:2] or {before.place, now.place} <= _TYPING or (before.place, now.place) == (_UNSURE, _LOCAL):
        return True
    if before.value == now.value and _IMMUTABLE.match(before.value):
        return True
    if before.name != now.name or not (before.place.endswith(".py") and now.place.endswith(".py")):
        return False
    was_own = defines(old, before.place, before.name)
    namesake = was_own and defines(old, now.place, now.name)
    stayed = was_own and defines(new, before.place, before.name)
    return not (namesake or stayed or (now.value and before.value not in ("", now.value)))


def _described(origin: Origin) -> str:
    if origin.place in (_LOCAL, _UNSURE, _LATER):
        return f"{origin.place} ({origin.value})" if origin.value else origin.place
    return f"{origin.name} of {origin.place or 'the interpreter'}"


def _unread_constants(sides: Sequence[Version], lines: set[int], new: Tree) -> Iterator[tuple[str, str]]:
    """Constants that the patch changes, and whose readers have left the file with a copy of their own."""
    base, mine, theirs, _ = sides
    for node in mine.module.body if mine.module else ():
        if isinstance(node, ast.Assign | ast.AnnAssign) and lines.intersection(
            range(node.lineno, syntax.last_line(node) + 1)
        ):
            for name in syntax.bound_names(node):
                before, after = (len(re.findall(rf"\b{name}\b", side.text)) for side in (base, theirs))
                others = (path for path in new if path.endswith(".py") and path != theirs.path)
                if before > after == 1 and any(encode(name) in new[p].data and defines(new, p, name) for p in others):
                    yield f"the code that read `{name}` has moved, and has its own", name


def _lost_attributes(was: _Uses, now: _Uses, sides: Sequence[Version], new: Tree) -> Iterator[tuple[str, str]]:
    """What a type checker misses on a class that derives from another distribution's, as every torch module does."""
    base, _, theirs, result = (side.text for side in sides)
    for callee in sorted(was.calls & now.calls):
        if f"await {callee}(" in theirs and f"await {callee}(" not in base and f"{callee}(" in base:
            yield f"upstream now awaits `{callee}`", callee
    for function, dotted, is_set in sorted(was.attributes & now.attributes):
        owner, _, name = dotted.rpartition(".")
        kinds = [
            set(re.findall(rf"(property\s+)?def {name}\(", text)) if name in text else set() for text in (base, theirs)
        ]
        if all(kinds) and len({any(kind) for kind in kinds}) > 1:
            yield f"upstream changed whether `{name}` is a property", dotted
        used = re.compile(rf"(?<![\w.]){re.escape(dotted)}\b")
        if name not in base or used.search(theirs):
            continue
        defined = re.compile(rf"(self\.|\n +){name}( *(:[^=\n]+)?=[^=]|,.* = |: )|def {name}\(|[\"']{name}[\"']")
        before, after = (
            "".join(side.code(node) for node in side.definitions.values() if node.name == function)
            for side in (sides[0], sides[2])
        )
        successors = [other for other in re.findall(rf"[\w.()]*[\w)]\.{name}\b", after) if other not in before]
        if used.search(before) and successors:
            yield f"upstream's `{dotted}` became `{successors[0]}`", dotted
        elif owner == "self" and defined.search(base) and not defined.search(theirs if is_set else result):
            elsewhere = (new[path].data for path in new if path.endswith(".py"))
            inherited = re.compile(encode(rf"self\.{name}( *(:[^=\n]+)?=[^=]|,.* = )|def {name}\(|\n +{name}(:| =) "))
            if not any(encode(name) in data and inherited.search(data) for data in elsewhere):
                yield f"upstream no longer has `{dotted}`", dotted
