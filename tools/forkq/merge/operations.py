"""A patch's change to a Python file, as operations on its statements."""

from collections.abc import Iterator
from dataclasses import dataclass

from forkq.diff import gaps
from forkq.merge.align import align
from forkq.merge.outline import Item


@dataclass(frozen=True)
class Operation:
    """*lines* are those of the patched file that it accounts for."""

    lines: range


@dataclass(frozen=True)
class Modify(Operation):
    """A simple statement, or a clause's header, was edited."""

    old: Item
    new: Item


@dataclass(frozen=True)
class Recomment(Operation):
    """The comments or blank lines above a statement were edited."""

    old: Item
    new: Item


@dataclass(frozen=True)
class Replace(Operation):
    old: list[Item]
    new: list[Item]


@dataclass(frozen=True)
class Insert(Operation):
    """*new* was put into *block*, before its statement number *index*."""

    block: Item
    index: int
    new: list[Item]


@dataclass(frozen=True)
class Reimport(Operation):
    """The imports of the block *old* became those of *new*."""

    old: Item
    new: Item


def operations(old: Item, new: Item) -> Iterator[Operation]:
    """How the children of *old* became those of *new*."""
    old_imports, new_imports = ([child for child in item.children if child.is_import] for item in (old, new))
    if [item.code for item in old_imports] != [item.code for item in new_imports]:
        lines = range(new_imports[0].start, new_imports[-1].end) if new_imports else range(new.first, new.end)
        yield Reimport(lines, old, new)
    before, after = old.statements, new.statements
    pairs = align(before, after)
    for a0, a1, b0, b1 in gaps(pairs, len(before), len(after)):
        start = after[b0].start if b0 < len(after) else new.end
        lines = range(start, after[b1 - 1].end if b0 < b1 else start)
        yield Replace(lines, before[a0:a1], after[b0:b1]) if a0 < a1 else Insert(lines, old, a0, after[b0:b1])
    for a, b in ((before[i], after[j]) for i, j in pairs):
        if a.gap != b.gap:
            yield Recomment(range(b.start, b.first), a, b)
        if a.code == b.code:
            continue
        if a.is_clause and a.header_shape != b.header_shape:
            yield Modify(range(b.first, b.children[0].start), a, b)
        if a.children and b.children:
            yield from operations(a, b)
        else:
            yield Modify(range(b.first, b.end), a, b)
