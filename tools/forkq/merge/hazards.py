"""Reasons to doubt an edit that would fit. Each turns a resolution into a proposal."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from forkq.base import syntax
from forkq.merge.align import identity
from forkq.merge.outline import BLOCK_FIELDS, Item, likeness

_EXITS = (ast.Return, ast.Raise, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)
_COPY = 0.6  # the likeness above which a statement was modelled on another
_PURE_CALLS = re.compile(r"(logger|logging|log)\.\w+|print|.*\.(get|items|keys|values|startswith|endswith)")


def _nodes(items: Iterable[Item]) -> Iterator[ast.AST]:
    for item in items:
        tops: Sequence[ast.AST] = list(item.body) if item.body else [item.node]
        yield from (node for top in tops for node in ast.walk(top))
        if item.is_clause:
            yield from header_nodes(item)


def header_nodes(clause: Item) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(clause.node):
        for part in (value if isinstance(value, list) else [value]) if field not in BLOCK_FIELDS else ():
            yield from ast.walk(part) if isinstance(part, ast.AST) else ()


def _dotted(node: ast.AST) -> str | None:
    """``a.b.c``, also for ``a.b[0].c``."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Subscript):
        return _dotted(node.value)
    head = _dotted(node.value) if isinstance(node, ast.Attribute) else None
    return f"{head}.{getattr(node, 'attr', '')}" if head else None


def references(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, ast.Name | ast.Attribute) and (name := _dotted(node))}


def used_by(items: Iterable[Item]) -> set[str]:
    """The names that *items* take from the code around them."""
    nodes = list(_nodes(items))
    names = sorted(
        (node for node in nodes if isinstance(node, ast.Name)), key=lambda n: (n.lineno, isinstance(n.ctx, ast.Store))
    )
    first_use = {name.id: name for name in reversed(names)}
    own = {name for name, node in first_use.items() if isinstance(node.ctx, ast.Store)}
    return references(nodes) - {name for name in own if sum(node.id == name for node in names) > 1}


def stale_references(used: set[str], old_scope: Item, new_scope: Item) -> Iterator[str]:
    """Names that the patch's code uses as upstream's function did, and that the function no longer uses so."""
    if not isinstance(old_scope.node, syntax.Function) or old_scope.code == new_scope.code:
        return
    old, new = old_scope.bare, new_scope.bare
    for name in sorted(used):
        word = re.compile(rf"(?<![\w.]){re.escape(name)}\b")
        owner, _, attribute = name.rpartition(".")
        if f"await {name}(" in new and f"await {name}(" not in old and word.search(old):
            yield f"upstream now awaits `{name}`"
        elif name not in old or word.search(new) or not word.search(old):
            continue
        elif not owner:
            yield from [f"upstream no longer has `{name}` there"] * (name in syntax.bindings(old_scope.node))
        elif heirs := [heir for heir in re.findall(rf"[\w.]+\.{attribute}\b", new) if heir not in old]:
            yield f"upstream's `{name}` became `{heirs[0]}`"


def lost_attributes(used: set[str], old_scope: Item, old_text: str, new_text: str) -> Iterator[str]:
    """Attributes that upstream's old file used, and of which its new one knows nothing."""
    for name in sorted(name for name in used if "." in name):
        owner, _, attribute = name.rpartition(".")
        if name in old_text and (owner == "self" or name in old_scope.bare) and not _knows(new_text, attribute):
            yield f"upstream no longer has `{name}`"


def foreign_attributes(used: set[str], old_scope: Item, new_scope: Item, patch_words: set[str]) -> Iterator[str]:
    """Attributes of ``self``, in a method that moved to a class which may lack them."""
    old_class, new_class = (_class_around(scope) for scope in (old_scope, new_scope))
    if old_class and (not new_class or old_class.name != new_class.name):
        for attribute in sorted(name[5:] for name in used if re.fullmatch(r"self\.\w+", name)):
            if attribute not in patch_words and not (new_class and _knows(new_class.bare, attribute)):
                yield f"the function moved to a class that may lack `self.{attribute}`"


def _knows(text: str, attribute: str) -> bool:
    return (
        f".{attribute}" in text
        or f"def {attribute}(" in text
        or f" {attribute}: " in text
        or f" {attribute} = " in text
    )


def _class_around(scope: Item) -> Item | None:
    return next((item for item in scope.ancestors() if item.name and isinstance(item.node, ast.ClassDef)), None)


def variant(mine: Sequence[Item], theirs: Sequence[Item], base_text: str) -> Iterator[str]:
    """Both sides bring the same telling new name: upstream has probably taken the feature in its own way."""
    words = (
        {word for item in side for word in item.words if len(word) > 11 and "_" in word} for side in (mine, theirs)
    )
    for word in sorted(set.intersection(*words)):
        if word not in base_text:
            yield f"both sides added code about `{word}`"


def copied_stale(new: Sequence[Item], before: Item, now: Item) -> Iterator[str]:
    """The patch wraps *before* in code that repeats some of it, which upstream then changed in the original alone."""
    around = sum((item.words for item in new), Counter[str]()) - before.words
    for word in sorted((before.words - now.words).keys() & around.keys()):
        yield f"upstream changed `{word}` in the statement that the patch builds on"
    others = (other for item in new for other in (item, *item.walk()) if not other.children and not other.means(before))
    if any(type(other.node) is type(before.node) and likeness(other, before) >= _COPY for other in others):
        yield "upstream changed a statement of which the patch has an edited copy"


def fewer_twins(removed: Item, target: Item) -> Iterator[str]:
    """The patch removes one of several equal statements, and so did upstream: *target* may be the one that stays."""
    twins = [sum(map(removed.means, item.parent.children)) if item.parent else 0 for item in (removed, target)]
    if twins[0] > max(twins[1], 1):
        yield "upstream too removed one of several equal statements"


def restyled_neighbour(new: Sequence[Item], old_neighbour: Item, new_neighbour: Item) -> Iterator[str]:
    """A definition written like its neighbour, which upstream now writes otherwise."""
    if isinstance(old_neighbour.node, ast.ClassDef) and old_neighbour.header_shape != new_neighbour.header_shape:
        style = references(header_nodes(old_neighbour))
        if any(isinstance(item.node, ast.ClassDef) and style & references(header_nodes(item)) for item in new):
            yield f"upstream changed how it declares the neighbouring class {old_neighbour.name}"


def repeated_member(new: Sequence[Item], block: Item) -> Iterator[str]:
    """An enumeration's new member whose value upstream gave to another, or whose number depends on its place."""
    if isinstance(block.node, ast.ClassDef) and re.search("Enum|Flag", " ".join(map(ast.unparse, block.node.bases))):
        taken = {ast.unparse(item.node.value) for item in block.statements if isinstance(item.node, ast.Assign)}
        for item in new:
            if (
                isinstance(item.node, ast.Assign)
                and (value := ast.unparse(item.node.value)) in taken
                and "auto(" not in value
            ):
                yield f"upstream gave the value of {item.name} to another member"


def interference(mine: Sequence[Item], theirs: Sequence[Item]) -> Iterator[str]:
    """Why the order of two runs of statements, put in the same place, may matter."""
    if _are_registrations([*mine, *theirs]):
        return
    sides = [list(_nodes(side)) for side in (mine, theirs)]
    if any(isinstance(node, _EXITS) for side in sides for node in side):
        yield "both sides added code in the same place, and one may skip the other"
    if all(map(_has_effects, sides)):
        yield "both sides added calls in the same place"
    for writer, reader in (sides, sides[::-1]):
        for written in sorted(_written(writer)):
            if any(
                f"{name}.".startswith(f"{written}.") or written.startswith(f"{name}.")
                for name in _whole_references(reader)
            ):
                yield f"both sides added code about `{written}` in the same place"


def _are_registrations(items: Sequence[Item]) -> bool:
    """Calls of one function that each name something else, as ``parser.add_argument("--flag")`` does."""
    keys = [identity(item) for item in items]
    named = all(isinstance(key, tuple) and key[0] == "call" and key[2] for key in keys)
    return named and len(set(keys)) == len(keys) and len({key[1] for key in keys if isinstance(key, tuple)}) == 1


def _effects(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """The calls that are made for their effect alone."""
    for node in nodes:
        call = node.value if isinstance(node, ast.Expr) else None
        call = call.value if isinstance(call, ast.Await) else call
        if isinstance(call, ast.Call) and not _PURE_CALLS.fullmatch(_dotted(call.func) or ""):
            yield call


def _has_effects(nodes: Sequence[ast.AST]) -> bool:
    return any(_effects(nodes))


def _written(nodes: Sequence[ast.AST]) -> set[str]:
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del))
    receivers = (part for call in _effects(nodes) for part in (getattr(call.func, "value", None), *call.args))
    return {name for node in (*stored, *receivers) if node and (name := _dotted(node))}


def _whole_references(nodes: Sequence[ast.AST]) -> set[str]:
    """``a.b.c`` without ``a.b`` and ``a``; but a method may read all of its object."""
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    receivers = (
        node.func.value for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    )
    return references([*(node for node in nodes if id(node) not in inner), *receivers])
