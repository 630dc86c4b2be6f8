"""The modules of a tree, and what a name in one of them refers to."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from forkq.base import syntax
from forkq.base.text import decode, encode
from forkq.base.tree import Tree, parents
from forkq.check.soundness import dynamic

_TOP_LEVEL = re.compile(rb"\n(?:(?:async def|def|class) (\w+)|(\w+) *(?::[^=\n]*)?=)")
_MAX_HOPS = 8


@dataclass(frozen=True)
class Symbol:
    """A function or class, and the file that defines it."""

    path: str
    node: syntax.Definition


class Modules:
    def __init__(self, tree: Tree, prefix: str, *, built: bool = True) -> None:
        self.tree = tree
        self.prefix = prefix
        self.built = built
        self._parsed: dict[str, ast.Module | None] = {}
        self._bindings: dict[str, dict[str, list[ast.AST]]] = {}

    @cached_property
    def _files(self) -> dict[str, str | None]:
        """Each module's source file by its path without suffix; None for a namespace or a compiled module."""
        files: dict[str, str | None] = {}
        for folder in {path.rpartition("/")[0] for path in self.tree}:
            files |= dict.fromkeys((folder, *parents(folder)))
        compiled = (".so", ".pyd", ".pyi") if self.built else (".pyi", ".pyx", ".c", ".cpp", ".cu", ".rs")
        for path in self.tree:
            if path.endswith(".py"):
                stem = path.removesuffix(".py").removesuffix("/__init__")
                files[stem] = path if path.endswith("/__init__.py") else files.get(stem) or path
            elif path.endswith(compiled):
                folder, _, name = path.rpartition("/")
                files.setdefault(f"{folder}/{name.partition('.')[0]}", None)
        return files

    def _stem(self, module: str) -> str:
        return self.prefix + module.replace(".", "/")

    def owns(self, module: str) -> bool:
        return self.source(module.partition(".")[0]) is not None

    def exists(self, module: str) -> bool:
        unbuilt_extension = not self.built and module.rpartition(".")[2].startswith("_")
        return self._stem(module) in self._files or unbuilt_extension

    @cached_property
    def module_names(self) -> set[str]:
        """The last part of every module's name."""
        return {stem.rpartition("/")[2] for stem in self._files}

    def source(self, module: str) -> str | None:
        return self._files.get(self._stem(module))

    def name_of(self, path: str) -> str:
        return path.removeprefix(self.prefix).removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    def absolute(self, path: str, statement: ast.ImportFrom) -> str:
        """The module that *statement*, in the file *path*, imports from."""
        package = path.removeprefix(self.prefix).split("/")[: -statement.level] if statement.level else []
        return ".".join([*package, *filter(None, [statement.module])])

    def parsed(self, path: str) -> ast.Module | None:
        """Always the same tree for one path, so that its nodes can be compared with those of ``bindings``."""
        if path not in self._parsed:
            self._parsed[path] = syntax.parse(self.tree[path].data)
        return self._parsed[path]

    def bindings(self, path: str) -> dict[str, list[ast.AST]]:
        if path not in self._bindings:
            module = self.parsed(path)
            self._bindings[path] = syntax.bindings(module) if module else {}
        return self._bindings[path]

    def provides(self, module: str, name: str, *, typing: bool = False, hops: int = 0) -> bool:
        """False only if ``from module import name`` certainly fails. With *typing*, only a type checker runs it."""
        if self.exists(f"{module}.{name}") or name.startswith("__") or hops > _MAX_HOPS:
            return True
        if not (path := self.source(module)):  # compiled modules may hold anything, namespaces only modules
            return not any(other.startswith(f"{self._stem(module)}/") for other in self._files)
        data = self.tree[path].data
        if _defines(data, name) or name in _rebound(data):
            return True
        if not (parsed := self.parsed(path)):
            return True
        bound = self.bindings(path)
        if name in bound and (typing or not set(bound[name]) <= set(_declarations(parsed))):
            return True
        users = partial(self._users, module)
        if any(
            not isinstance(node, ast.FunctionDef) or dynamic.Lookup(parsed, bound, node, name, users).may_return()
            for node in bound.get("__getattr__", ())
        ):
            return True
        if dynamic.may_write_namespace(data) and dynamic.writes_namespace(parsed, module):
            return True
        if any(not self.owns(other) or self.provides(other, name, hops=hops + 1) for other in self._starred(path)):
            return True
        return not hops and self._is_set_from_outside(module, name)

    def _is_set_from_outside(self, module: str, name: str) -> bool:
        """Patterns choose the few files that are worth parsing."""
        stem, attribute = encode(module.rpartition(".")[2]), encode(f".{name}")
        assigned, renamed = re.escape(attribute) + rb" *(?::[^=\n]*)?=[^=]", re.escape(stem) + rb" as (\w+)"
        for path, data in self.sources.items():
            objects = self._written_objects[path]
            if (objects and stem in data and objects & {stem, *re.findall(renamed, data)}) or (
                attribute in data and stem in data and re.search(assigned, data)
            ):
                parsed = self.parsed(path)
                if parsed and dynamic.sets_from_outside(parsed, set(self._aliases(path, parsed, module)), name):
                    return True
        return False

    @cached_property
    def _written_objects(self) -> dict[str, set[bytes]]:
        return {path: dynamic.written_objects(data) for path, data in self.sources.items()}

    def _aliases(self, path: str, parsed: ast.Module, module: str) -> Iterator[str]:
        """What the file *path* may call *module*."""
        yield module
        for node in ast.walk(parsed):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{self.absolute(path, node)}." if isinstance(node, ast.ImportFrom) else ""
                yield from (alias.asname or alias.name for alias in node.names if package + alias.name == module)

    def _users(self, module: str, name: str) -> Iterator[ast.Module]:
        """The files that may refer to ``module.name``."""
        return filter(None, map(self.parsed, self.containing(module.rpartition(".")[2], name)))

    def member(self, module: str, name: str, hops: int = 0) -> "Symbol | str | None":
        """What ``module.name`` certainly is: a definition, or a module's name."""
        path = self.source(module)
        if path and name in self.bindings(path):
            rebound = name in _rebound(self.tree[path].data)
            return None if rebound else self.bound(path, name, self.bindings(path)[name], hops)
        if self.exists(f"{module}.{name}"):
            return f"{module}.{name}"
        starred = self._starred(path) if path and hops <= _MAX_HOPS else []
        return self.member(starred[0], name, hops + 1) if len(starred) == 1 else None

    def _starred(self, path: str) -> list[str]:
        nodes = self.bindings(path).get("*", ())
        return [self.absolute(path, node) for node in nodes if isinstance(node, ast.ImportFrom)]

    def bound(self, path: str, name: str, statements: list[ast.AST], hops: int = 0) -> "Symbol | str | None":
        """What *statements* of the file *path* certainly bind *name* to."""
        if len({ast.dump(s) if isinstance(s, ast.Import | ast.ImportFrom) else id(s) for s in statements}) != 1:
            return None
        node = statements[0]
        if isinstance(node, syntax.Definition):
            return Symbol(path, node)
        if not isinstance(node, ast.Import | ast.ImportFrom) or hops > _MAX_HOPS:
            return None
        alias = next(alias for alias in node.names if (alias.asname or alias.name.partition(".")[0]) == name)
        if isinstance(node, ast.Import):
            module = alias.name if alias.asname else name
            return module if self.owns(module) and self.exists(module) else None
        module = self.absolute(path, node)
        if module == self.name_of(path):  # `from . import submodule` in a package
            return f"{module}.{alias.name}" if self.exists(f"{module}.{alias.name}") else None
        return self.member(module, alias.name, hops + 1) if self.owns(module) else None

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """Every Python file. Unpacking them all is slow, so it is done only when something looks wrong."""
        return {
            path: self.tree[path].data for path in self.tree if path.endswith(".py") and path.startswith(self.prefix)
        }

    def containing(self, *words: str) -> list[str]:
        """The Python files whose text has all of *words*."""
        encoded = list(map(encode, words))
        return [path for path, data in self.sources.items() if all(word in data for word in encoded)]

    def homes(self, name: str, near: str = "") -> list[str]:
        """The modules that define *name*, or that are called so; those nearest to the path *near* first."""
        defining = [path for path in self.containing(name) if _defines(self.sources[path], name)]
        named = [path for path in self.sources if path.endswith((f"/{name}.py", f"/{name}/__init__.py"))]
        folders = set(parents(near))
        paths = sorted(defining or named, key=lambda path: -len(folders.intersection(parents(path))))
        return list(dict.fromkeys(map(self.name_of, paths)))


def _defines(data: bytes, name: str) -> bool:
    """Look for a top-level definition with a pattern, which avoids parsing most modules."""
    return encode(name) in _top_level_names(data)


@lru_cache(maxsize=1024)
def _top_level_names(data: bytes) -> set[bytes]:
    return {function or variable for function, variable in _TOP_LEVEL.findall(b"\n" + data)}


@lru_cache(maxsize=1024)
def _rebound(data: bytes) -> frozenset[str]:
    """Names that a ``global`` statement or a ``:=`` may bind, out of sight of the module's own statements."""
    lines = re.findall(rb"global [\w, ]+", data) + (re.findall(rb"(?<!\w)\w+(?= :=)", data) if b" :=" in data else [])
    return frozenset(re.findall(r"\w+", decode(b" ".join(lines))))


def _declarations(module: ast.Module) -> Iterator[ast.stmt]:
    """The statements that bind their names only for a type checker."""
    for statement in syntax.statements(module.body):
        if isinstance(statement, ast.If) and syntax.is_type_checking(statement):
            yield from syntax.statements(statement.body)
        elif isinstance(statement, ast.AnnAssign) and statement.value is None:
            yield statement
