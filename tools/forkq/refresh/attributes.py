"""Members that a release has lost or gained under the patch's lines, where a type checker does not look."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from forkq.base import syntax
from forkq.base.text import encode
from forkq.base.tree import Edit
from forkq.check.soundness import IGNORE, Finding
from forkq.check.soundness.modules import Modules, Symbol
from forkq.refresh.calls import added_lines, nodes_on


def lost_attributes(
    edits: Sequence[Edit], result: Modules, changed: Modules, old: Modules, new: Modules
) -> Iterator[Finding]:
    """Those that *edits* read or set, that the *old* release defined, and of which the *new* one knows nothing.

    *changed* has only the files of *result* that the patches and the kernels supply.
    """
    series = "".join(line for edit in edits if edit.after and not edit.before for line in edit.after.lines)
    own_names = {"".join(groups) for groups in re.findall(r"(?:def|class) (\w+)|self\.(\w+) = |\n +(\w+): ", series)}
    for edit in edits:
        text = "".join(edit.before.lines) if edit.before else ""
        for node, _, _ in nodes_on(result, edit.path, added_lines(edit)):
            if not isinstance(node, ast.Attribute) or node.attr in own_names or re.search(rf"\.{node.attr}\b", text):
                continue
            if _is_foreign(result, edit.path, node):
                continue
            name, number, is_set = encode(node.attr), node.end_lineno or 1, isinstance(node.ctx, ast.Store)
            definition = rb"(def|class) %s\b|(\n *|self\.)%s *(: |=[^=]|,.* = )" % (name, name)
            line = result.tree[edit.path].lines[number - 1]
            setting, use = rb"\.%s *=[^=]|%s" % (name, definition), rb"[.\"']%s\b|%s" % (name, definition)
            own = ast.unparse(node.value) == "self" if is_set else _has(changed, name, setting)
            if not (own or IGNORE in line or _has(new, name, use)) and _has(old, name, definition):
                message = f"nothing in this release has an attribute {node.attr} any more"
                yield Finding("member", node.attr, edit.path, number, message, line, certain=False)


def _is_foreign(modules: Modules, path: str, node: ast.expr) -> bool:
    """Whether it is a member of a module that was imported from another distribution, as `torch.empty` is."""
    while isinstance(node, ast.Attribute):
        node = node.value
    statements = modules.bindings(path).get(getattr(node, "id", ""), ())
    return any(isinstance(s, ast.Import) and not modules.owns(s.names[0].name) for s in statements)


@lru_cache(maxsize=1024)
def _has(modules: Modules, name: bytes, pattern: bytes) -> bool:
    """Whether a line with *name* matches *pattern*, which is too slow for whole files."""
    word, search = re.compile(name + rb"\b.*\n?"), re.compile(pattern).search
    return any(
        search(data, data.rfind(b"\n", 0, rest.start()), rest.end())
        for data in modules.sources.values()
        if name in data
        for rest in word.finditer(data)
    )


def changed_overrides(
    edits: Sequence[Edit], result: Modules, old: Modules, sources: Mapping[str, str]
) -> Iterator[Finding]:
    """Methods that *edits* add, and that override one of a base class in only one of *result* and the *old* tree."""
    for edit in edits:
        lines, source = added_lines(edit), sources.get(edit.path, edit.path)
        for node, parent, _ in nodes_on(result, edit.path, lines):
            if not (isinstance(node, syntax.Function) and isinstance(parent, ast.ClassDef) and node.lineno in lines):
                continue
            line, before = result.tree[edit.path].lines[node.lineno - 1], old.member(old.name_of(source), parent.name)
            if node.name.startswith("__") or IGNORE in line or not isinstance(before, Symbol):
                continue
            was, now = _inherits(old, before, node.name), _inherits(result, Symbol(edit.path, parent), node.name)
            if was is not None and now is not None and was != now:
                change = "now overrides a new method" if now else "no longer overrides a method"
                message = f"{parent.name}.{node.name} {change} of a base class"
                yield Finding("override", node.name, edit.path, node.lineno, message, line, certain=False)


def _inherits(modules: Modules, owner: Symbol, name: str, depth: int = 0) -> bool | None:
    """Whether a base class in this package has *name*; None if a base of this package cannot be found."""
    answers: list[bool | None] = []
    for base in getattr(owner.node, "bases", ()):
        word = re.split(r"\W", ast.unparse(base))[0]
        symbol = modules.member(modules.name_of(owner.path), word)
        if isinstance(symbol, Symbol) and depth < 20:
            answers.append(name in syntax.bindings(symbol.node) or _inherits(modules, symbol, name, depth + 1))
        elif isinstance(symbol, str):
            answers.append(None)
    return True if any(answers) else None if None in answers else False
