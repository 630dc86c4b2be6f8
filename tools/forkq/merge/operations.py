"""A patch's change to a Python file, cut into operations on its statements."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from forkq.base import syntax
from forkq.merge.layout import gap_of
from forkq.merge.matching import align
from forkq.merge.outline import Item
from forkq.patch.diff import gaps


@dataclass(frozen=True, eq=False)
class Operation:
    """The lines *before* of base became the lines *after* of mine."""

    before: range
    after: range


@dataclass(frozen=True, eq=False)
class Rewrite(Operation):
    """A statement was edited, or the header of a clause."""

    old: Item
    new: Item


@dataclass(frozen=True, eq=False)
class Recomment(Operation):
    """The comments or blank lines above a statement were edited; for a module, those at its end."""

    old: Item
    new: Item


@dataclass(frozen=True, eq=False)
class Replace(Operation):
    """The children *old* of *block*, from number *index*, gave way to *new*. Either may be empty."""

    block: Item
    index: int
    old: list[Item]
    new: list[Item]


def operations(old: Item, new: Item, whole: Callable[[Item, Item], bool]) -> Iterator[Operation]:
    """How the children of *old* became those of *new*, in order. *whole* names the statements not to cut up."""
    ours, theirs = old.children, new.children
    pairs = align(ours, theirs)
    changes = {(change.a1, change.b1): change for change in gaps(pairs, len(ours), len(theirs))}
    for i, j in [*pairs, (len(ours), len(theirs))]:
        if change := changes.get((i, j)):
            a0, a1, b0, b1 = change
            if a0 < a1 and b0 < b1 and goes_by_name(old, [*ours[a0:a1], *theirs[b0:b1]]):
                yield Replace(_lines(old, a0, a1), _lines(new, b0, b0), old, a0, ours[a0:a1], [])
                a0 = a1
            yield Replace(_lines(old, a0, a1), _lines(new, b0, b1), old, a0, ours[a0:a1], theirs[b0:b1])
        if i < len(ours):
            if ours[i].gap != theirs[j].gap:
                a, b = ours[i], theirs[j]
                yield Recomment(range(a.start, a.first), range(b.start, b.first), a, b)
            yield from edits(ours[i], theirs[j], whole)
    if not old.parent and (before := gap_of(old)) != (after := gap_of(new)):
        yield Recomment(range(old.end - len(before), old.end), range(new.end - len(after), new.end), old, new)


def edits(old: Item, new: Item, whole: Callable[[Item, Item], bool]) -> Iterator[Operation]:
    """How *old* became *new*."""
    if old.code == new.code:
        return
    if not old.is_clause and (not (old.children and new.children) or whole(old, new) or _loses_its_if(old, new)):
        yield Rewrite(range(old.first, old.end), range(new.first, new.end), old, new)
        return
    if old.is_clause and old.head_code != new.head_code:
        yield Rewrite(range(old.first, old.head_end), range(new.first, new.head_end), old, new)
    yield from operations(old, new, whole)


def goes_by_name(block: Item, items: list[Item]) -> bool:
    """Whether *items* are definitions of a module or class, which commute with the others."""
    named = all(item.name or item.is_docstring for item in items)
    return named and not isinstance(block.scope.node, syntax.Function)


def _lines(block: Item, start: int, end: int) -> range:
    children = block.children
    edges = [child.start for child in children] + [children[-1].end if children else 0]
    return range(edges[start], edges[end])


def _loses_its_if(old: Item, new: Item) -> bool:
    """Whether the first clause is gone, so that the next must change its keyword."""
    return isinstance(old.node, ast.If) and all(i for i, _ in align(old.children, new.children))
