"""Calls that still fit after a merge, but no longer mean what their author meant.

An argument passed by position reaches another parameter, or the function has become a coroutine.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from forkq.base import limits, syntax
from forkq.base.text import encode
from forkq.base.tree import Edit, File
from forkq.check.postcondition.members import returned
from forkq.check.soundness import IGNORE, Finding
from forkq.check.soundness.modules import Modules, Symbol
from forkq.check.soundness.references import check_references
from forkq.check.soundness.signatures import method_of
from forkq.patch.diff import compare


class Signature(NamedTuple):
    path: str
    positional: list[str]
    is_async: bool
    returns: set[int]  # the sizes of the tuples


class Call(NamedTuple):
    node: ast.Call
    owner: ast.ClassDef | None
    awaited: bool
    unpacked: int  # into how many names

    @property
    def text(self) -> str:
        return ast.unparse(ast.Call(self.node.func, self.node.args, []))


def changed_calls(
    edits: list[Edit], result: Modules, old: Modules, upstream: Modules, sources: Mapping[str, str]
) -> Iterator[Finding]:
    """*edits* make *result* of *upstream*. *old* is the old patched tree, where *sources* says what a path was."""
    for edit in edits:
        if calls := _calls(result, edit.path, added_lines(edit)):
            yield from _compared(calls, result, edit.path, old, sources.get(edit.path, edit.path))
    for name in sorted({name for edit in edits if edit.path.endswith(".py") for name in _reordered(edit)}):
        for path in result.containing(f"{name}("):
            known = {call.text for call in _calls_of(old, sources.get(path, path), {name})}
            calls = [call for call in _calls_of(result, path, {name}) if call.text not in known]
            yield from _compared(calls, result, path, upstream, path)
            lines = {call.node.lineno for call in calls if IGNORE not in result.tree[path].lines[call.node.lineno - 1]}
            stock = {f.subject for f in check_references(upstream, path, lines)} if path in upstream.tree else set()
            misfits = (f for f in check_references(result, path, lines) if f.kind == "call" and f.subject not in stock)
            yield from misfits if path not in {edit.path for edit in edits} else ()


def _reordered(edit: Edit) -> Iterator[str]:
    """The functions and classes whose old calls may not do any more."""
    if not (edit.before and edit.after):
        return
    before, after = syntax.interface(edit.before.data), syntax.interface(edit.after.data)
    for name in before.keys() & after.keys():
        old, new = _positional(before[name]), _positional(after[name])
        if (
            new[: len(old)] != old
            or _required(before[name]) != _required(after[name])
            or type(before[name]) is not type(after[name])
        ):
            yield name.removesuffix(".__init__").rpartition(".")[2]


def _compared(calls: list[Call], result: Modules, path: str, author: Modules, source: str) -> Iterator[Finding]:
    """Hold *calls* against the same calls in the tree that they were written for."""
    wanted = {ast.unparse(call.node.func).rpartition(".")[2] for call in calls}
    written = {call.text: call for call in _calls_of(author, source, wanted)}
    for call in calls:
        text = result.tree[path].lines[call.node.lineno - 1]
        if call.text not in written or IGNORE in text or not (now := _signature(result, path, call)):
            continue
        if (then := _signature(author, source, written[call.text])) and (
            change := _change(call, written[call.text].awaited, then, now)
        ):
            name = ast.unparse(call.node.func)
            message, module = f"the call of {name} changed its meaning: {change}", result.name_of(now.path)
            yield Finding("call", f"{name.rpartition('.')[2]}: {change}", path, call.node.lineno, message, text, module)


def _change(call: Call, awaited: bool, then: Signature, now: Signature) -> str | None:
    if awaited == then.is_async and call.awaited != now.is_async:
        return "it is a coroutine now, and is not awaited" if now.is_async else "it is awaited, but is no coroutine"
    if call.unpacked in then.returns - {0} and now.returns and call.unpacked not in now.returns:
        return f"it no longer returns {call.unpacked} values"
    for number, (argument, old, new) in enumerate(
        zip(call.node.args, then.positional, now.positional, strict=False), 1
    ):
        if isinstance(argument, ast.Starred):
            break
        if old != new and (old in now.positional or new in then.positional):  # else it was only renamed
            return f"argument {number} was `{old}`, and is `{new}` now"
    return None


def added_lines(edit: Edit) -> set[int]:
    before, after = ((file or File(b"")).lines for file in (edit.before, edit.after))
    return {line + 1 for change in compare(before, after) for line in range(change.b0, change.b1)}


def nodes_on(modules: Modules, path: str, lines: set[int]) -> Iterator[tuple[ast.AST, ast.AST, ast.ClassDef | None]]:
    """The nodes that touch *lines*, each with its parent and the class that it lies in."""

    def walk(node: ast.AST, owner: ast.ClassDef | None) -> Iterator[tuple[ast.AST, ast.AST, ast.ClassDef | None]]:
        for child in ast.iter_child_nodes(node):
            first = syntax.first_line(child) if isinstance(child, ast.stmt) else getattr(child, "lineno", 0)
            if not first or not lines.isdisjoint(range(first, syntax.last_line(child) + 1)):
                yield child, node, owner
                yield from walk(child, child if isinstance(child, ast.ClassDef) else owner)

    module = modules.parsed(path) if lines and path in modules.tree and path.endswith(".py") else None
    return walk(module, None) if module else iter(())


def _calls(modules: Modules, path: str, lines: set[int]) -> list[Call]:
    nodes = nodes_on(modules, path, lines)
    calls = ((node, parent, owner) for node, parent, owner in nodes if isinstance(node, ast.Call))
    return [Call(node, owner, isinstance(parent, ast.Await), _unpacked(parent)) for node, parent, owner in calls]


def _unpacked(parent: ast.AST) -> int:
    return len(getattr(parent.targets[0], "elts", ())) if isinstance(parent, ast.Assign) else 0


def _calls_of(modules: Modules, path: str, names: set[str]) -> list[Call]:
    lines = enumerate(modules.tree[path].lines if path in modules.tree else (), 1)
    return _calls(modules, path, {number for number, line in lines if names.intersection(re.findall(r"(\w+)\(", line))})


def _signature(modules: Modules, path: str, call: Call) -> Signature | None:
    """Of what the call certainly reaches; for a method of an unknown object, of the only one with that name."""
    function = call.node.func
    symbol: Symbol | str | None = modules.name_of(path)
    for name in ast.unparse(function).split("."):
        symbol = modules.member(symbol, name) if isinstance(symbol, str) and name.isidentifier() else None
    if isinstance(symbol, Symbol):
        init = method_of(modules, symbol, "__init__") if isinstance(symbol.node, ast.ClassDef) else None
        names = [p.arg for p in (*init.parameters.posonlyargs, *init.parameters.args)][1:] if init else []
        signature = _of(symbol.path, symbol.node)
        return signature._replace(positional=names or signature.positional)
    if not isinstance(function, ast.Attribute):
        return None
    receiver = ast.unparse(function.value)
    if call.owner and receiver in ("self", "super()"):
        method = method_of(modules, Symbol(path, call.owner), function.attr, inherited=receiver != "self")
        places = [(method.path, method.line)] if method else []
    else:
        places = _methods(modules, function.attr)
    if len(places) != 1 or not (module := modules.parsed(places[0][0])):
        return None
    node = next((node for _, node in syntax.definitions(module) if node.lineno == places[0][1]), None)
    return _of(places[0][0], node) if node else None


def _methods(modules: Modules, name: str) -> list[tuple[str, int]]:
    """Path and line of the methods called *name*."""
    paths = _method_index(modules).get(encode(name), [])
    lines = ((path, line) for path in paths[:2] for line in enumerate(modules.tree[path].lines, 1))
    return [(path, number) for path, (number, line) in lines if f" def {name}(" in line]


@lru_cache(maxsize=3)
def _method_index(modules: Modules) -> dict[bytes, list[str]]:
    index = defaultdict(list)
    for path, data in modules.sources.items():
        for name in _method_names(data):
            index[name].append(path)
    return index


@lru_cache(maxsize=limits.CACHED_SOURCES)
def _method_names(data: bytes) -> list[bytes]:
    return re.findall(rb" def (\w+)\(", data)


def _required(node: syntax.Definition) -> int:
    if isinstance(node, ast.ClassDef):
        return 0
    return len(node.args.args) - len(node.args.defaults) + node.args.kw_defaults.count(None)


def _of(path: str, node: syntax.Definition) -> Signature:
    return Signature(path, _positional(node), isinstance(node, ast.AsyncFunctionDef), returned(node))


def _positional(node: syntax.Definition) -> list[str]:
    """A function's parameters after `self`; a class's fields."""
    if isinstance(node, ast.ClassDef):
        fields = (s for s in node.body if isinstance(s, ast.AnnAssign) and "ClassVar" not in ast.unparse(s.annotation))
        return [ast.unparse(field.target) for field in fields]
    return [p.arg for p in (*node.args.posonlyargs, *node.args.args) if p.arg not in ("self", "cls")]
