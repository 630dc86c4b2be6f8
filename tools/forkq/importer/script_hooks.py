"""Loaded as ``sitecustomize`` into a patch script and its child Pythons, to point them at a scratch copy.

It uses only the standard library. It keeps a well-meaning script from touching a real installation; it is no sandbox.
"""

import ast
import builtins
import functools
import glob
import importlib
import io
import json
import os
import pathlib
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

SETTINGS = "FORKQ_SCRIPT"  # the environment variable that holds the arguments of Hooks
_ONE_PATH = "access chdir chmod chown getxattr listdir listxattr lstat mkdir open readlink remove rmdir scandir"
_ONE_PATH += " setxattr stat truncate unlink utime"
_TWO_PATHS = "link rename replace symlink"
_WRITING = {"os.chmod": 1, "os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "os.rename": 2, "os.link": 2}


class Hooks:
    def __init__(self, site: str, tops: list[str], prefix: str, version: str, log: str) -> None:
        self.site, self.tops, self.version = site, tops, version
        self.log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        names = "|".join(map(re.escape, tops))
        roots = r"(?:site|dist|\*)-packages" + (
            f"|{re.escape(prefix.rstrip('/'))}(?=/(?:{names})\\b)" if prefix else ""
        )
        after = rf"(?=/+(?:{names})(?![\w.])|/+\.[^/]*$|/*(?:$|[\s'\";]))"
        self.whole = re.compile(rf"^(?:.*/)?(?:{roots}){after}")
        self.embedded = re.compile(rf"/(?:[^\s'\"=;]*/)?(?:{roots}){after}")
        self.real = [os.path.realpath(f"{entry}/{top}") for entry in sys.path if entry != site for top in tops]

    def record(self, kind: str, text: str) -> None:
        os.write(self.log, json.dumps([kind, text]).encode() + b"\n")

    def redirect(self, path: Any) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        text = os.fsdecode(path)
        moved = text if text.startswith(self.site) else self.whole.sub(lambda _: self.site, text)
        return path if moved == text else os.fsencode(moved) if isinstance(path, bytes) else moved

    def seek(self, path: Any) -> Any:
        """``redirect``, for a call that may only ask whether a file exists."""
        moved = self.redirect(path)
        if isinstance(moved, str | os.PathLike) and (name := os.fsdecode(moved)).endswith(".py"):
            self.record("sought", os.path.abspath(name))  # noqa: PTH100
        return moved

    def redirect_words(self, words: Any) -> Any:
        if isinstance(words, list | tuple):
            return [self.redirect_words(word) for word in words]
        return self.embedded.sub(lambda _: self.site, os.fsdecode(words))

    def install(self) -> None:
        for name in (*_ONE_PATH.split(), *_TWO_PATHS.split()):
            if original := getattr(os, name, None):
                change = self.seek if name in ("access", "stat") else self.redirect
                wrapped = _wrap(original, change, range(2 if name in _TWO_PATHS.split() else 1))
                setattr(os, name, wrapped)
                for supported in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
                    supported.update([wrapped] if original in supported else [])
        replacements: list[tuple[Any, str, Callable[[Any], Any], Sequence[int]]] = [
            (builtins, "open", self.redirect, [0]),
            (io, "open", self.redirect, [0]),
            (io, "open_code", self.redirect, [0]),
            (glob, "iglob", self.redirect, [0]),
            (os, "system", self.redirect_words, [0]),
            (subprocess.Popen, "__init__", self.redirect_words, [1]),
        ]
        for owner, name, function, positions in replacements:
            setattr(owner, name, _wrap(getattr(owner, name), function, positions, self.redirect))
        setattr(pathlib.Path, "glob", self._path_glob(pathlib.Path.glob))  # noqa: B010
        # A shell script may print these and write to them itself.
        vars(site).update(getsitepackages=lambda prefixes=None: [self.site])
        get_paths = sysconfig.get_paths
        libraries = {"purelib": self.site, "platlib": self.site}
        vars(sysconfig).update(get_paths=lambda *arguments, **options: get_paths(*arguments, **options) | libraries)
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def _path_glob(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def path_glob(folder: pathlib.Path, pattern: str, **options: Any) -> Any:
            moved = self.redirect(f"{folder}/{pattern}")
            if moved.startswith(self.site) and not str(folder).startswith(self.site):
                return map(pathlib.Path, glob.glob(moved, recursive=True))  # noqa: PTH207
            return original(folder, pattern, **options)

        return path_glob

    def is_installed(self, path: str) -> bool:
        """Whether the absolute *path* belongs to a real installation."""
        inside = re.search(r"/(site|dist)-packages/", f"{path}/") or any(
            f"{path}/".startswith(f"{r}/") for r in self.real
        )
        return bool(inside) and not path.startswith(self.site)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for path in arguments[: 1 if writes else _WRITING.get(event, 0)]:
            if isinstance(path, str | bytes | os.PathLike):
                real = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
                if self.is_installed(real):
                    self.record("outside", real)
                    raise PermissionError(13, "forkq lets a patch script change only the scratch copy", real)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Modules of the engine are found in the scratch copy, but never run."""
        if name.partition(".")[0] not in self.tops:
            return None
        spec = PathFinder.find_spec(name, path or [self.site])
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _StubLoader(name, spec.origin, self.version)
        return spec

    def run(self, script: str, source: bytes | None = None) -> None:
        """Run *script* as ``__main__``, noting for each text that it replaces whether it was found."""
        tree = ast.parse(pathlib.Path(script).read_bytes() if source is None else source, script)
        tree = _WatchAnchors(tree).visit(tree)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__file__=script, _forkq_watch=_Watch(self.record))
        exec(compile(ast.fix_missing_locations(tree), script, "exec", dont_inherit=True), vars(main))


class _Watch:
    """Records which anchors a script finds. An anchor is a text or a pattern that it replaces in a file's text."""

    def __init__(self, record: Callable[[str, str], None]) -> None:
        self.record = record
        self.missed: dict[int, list[str]] = {}  # by the line of an `if`: what its branches have missed so far

    def note(self, anchor: Any, text: Any, found: bool) -> None:
        if isinstance(text, str) and text.count("\n") > 1 and isinstance(anchor, str) and len(anchor.strip()) > 3:
            self.record("hit" if found else "miss", anchor)

    def method(self, subject: Any, name: str) -> Callable[..., Any]:
        """``subject.name``, for a method that looks for its first argument or, as ``re.sub``, for a pattern."""

        def watched(*arguments: Any, **options: Any) -> Any:
            result = getattr(subject, name)(*arguments, **options)
            if isinstance(subject, str):
                old, new = arguments[0], arguments[1] if name == "replace" else ""
                is_there_already = old.strip() in new and new in subject
                self.note(old, subject, old in subject or is_there_already)
            elif name in ("sub", "subn") and (subject is re or isinstance(subject, re.Pattern)):
                pattern, *rest = arguments if subject is re else (subject, *arguments)
                pattern = getattr(pattern, "pattern", pattern)
                if len(rest) > 1 and isinstance(pattern, str) and re.search(r"\w{4}", pattern):
                    self.note(pattern, rest[1], (result if name == "sub" else result[0]) != rest[1])
            return result

        return watched

    def contains(self, needle: Any, text: Any, is_anchor: bool, line: int, is_first: bool) -> bool:
        """``needle in text``. A hit in an ``elif`` excuses the misses above it: those were for another release."""
        found = needle in text
        missed = self.missed[line] = [] if is_first else self.missed.get(line, [])
        for anchor in missed if found else ():
            self.record("hit", anchor)
        if is_anchor and isinstance(needle, str):
            self.note(needle, text, found)
            missed.append(needle)
        return found


class _WatchAnchors(ast.NodeTransformer):
    """Routes replacements, and the searches for their anchors that guard them, through ``_Watch``."""

    def __init__(self, tree: ast.AST) -> None:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _method(node) == "replace"]
        self.anchors = {ast.dump(call.args[0]) for call in calls if len(call.args) >= 2}
        self.heads: dict[ast.AST, ast.If] = {}  # for each node in the test of an `if` or `elif`, the `if`

    def visit_If(self, node: ast.If) -> ast.AST:
        head = self.heads.get(node, node)
        self.heads |= dict.fromkeys(ast.walk(node.test), head)
        if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
            self.heads[node.orelse[0]] = head
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_anchor, head = ast.dump(node.left) in self.anchors, self.heads.get(node)
        self.generic_visit(node)
        if len(node.ops) > 1 or not isinstance(node.ops[0], ast.In | ast.NotIn) or not (is_anchor or head):
            return node
        line = (head or node).lineno
        facts = map(ast.Constant, (is_anchor, line, node.lineno == line))
        call = _watch("contains", node.left, node.comparators[0], *facts)
        return call if isinstance(node.ops[0], ast.In) else ast.UnaryOp(ast.Not(), call)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        name = _method(node)
        replaces = name in ("replace", "sub", "subn") and len(node.args) >= 2
        guards = name in ("count", "find") and node.args and ast.dump(node.args[0]) in self.anchors
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and (replaces or guards):
            node.func = _watch("method", node.func.value, ast.Constant(name))
        return node


def _method(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else None


def _watch(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_forkq_watch", ast.Load()), name, ast.Load()), list(arguments), [])


class _StubLoader(SourceFileLoader):
    """Gives a module its ``__file__`` and ``__path__``, and stand-ins for its names, without torch."""

    def __init__(self, name: str, path: str, version: str) -> None:
        super().__init__(name, path)
        self.version = version

    def exec_module(self, module: ModuleType) -> None:
        def stand_in(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            if hasattr(module, "__path__") and PathFinder.find_spec(name, module.__path__):
                return importlib.import_module(f"{module.__name__}.{name}")
            if not re.search(rb"\b%s\b" % name.encode(), self.get_data(self.path)):
                raise AttributeError(name)
            return type(name, (), {"__module__": module.__name__})

        vars(module).update(__getattr__=stand_in, __version__=self.version)


def _wrap(
    function: Callable[..., Any],
    change: Callable[[Any], Any],
    positions: Sequence[int],
    change_keyword: Callable[[Any], Any] | None = None,
) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        for key in options.keys() & {"file", "path", "src", "dst", "cwd"}:
            options[key] = (change_keyword or change)(options[key])
        return function(*(change(value) if i in positions else value for i, value in enumerate(arguments)), **options)

    return wrapper


if __name__ == "sitecustomize":
    hooks = Hooks(**json.loads(os.environ[SETTINGS]))
    hooks.install()
