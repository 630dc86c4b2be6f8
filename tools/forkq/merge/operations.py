"""A patch's change to a Python file, as operations on its statements."""

import ast
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from forkq.merge.align import align
from forkq.merge.import_lines import Imported, head_of, imports_of
from forkq.merge.outline import Item
from forkq.patch.diff import gaps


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
    """The imports of the block *old* became *new*. With *reordered*, one of them moved past a statement."""

    old: Item
    new: list[Item]
    reordered: bool


def operations(old: Item, new: Item) -> Iterator[Operation]:
    """How the children of *old* became those of *new*."""
    after = _in_order(old, new)
    old_imports = [child for child in old.children if child.is_import]
    new_imports = [child for child in new.children if child.is_import and child not in after]
    before = old.statements
    pairs = align(before, after)
    changes = gaps(pairs, len(before), len(after))
    marks = sorted([*pairs, *((a0, b0) for a0, a1, b0, b1 in changes if a0 < a1 and b0 < b1)])
    was, now = _places(old_imports, [before[i] for i, _ in marks]), _places(new_imports, [after[j] for _, j in marks])
    reordered = any(was[name] != now[name] for name in was.keys() & now.keys())
    if reordered or [item.code for item in old_imports] != [item.code for item in new_imports]:
        lines = range(new_imports[0].start, new_imports[-1].end) if new_imports else range(new.first, new.end)
        yield Reimport(lines, old, new_imports, reordered)
    for a0, a1, b0, b1 in changes:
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
        if a.children and b.children and not _changes_first_branch(a, b):
            yield from operations(a, b)
        else:
            yield Modify(range(b.first, b.end), a, b)


def _places(imports: list[Item], statements: list[Item]) -> dict[Imported, int]:
    """How many of *statements* run before each import."""
    ends = [item.end for item in statements if not item.is_docstring]
    return {name: bisect_right(ends, item.first) for name, item in imports_of(imports).items()}


def _changes_first_branch(old: Item, new: Item) -> bool:
    """Whether an ``if`` becomes an ``elif``, or the reverse. Their clauses are equal in all but that word."""
    return isinstance(old.node, ast.If) and not old.is_clause and (0, 0) not in align(old.children, new.children)


def _in_order(old: Item, new: Item) -> list[Item]:
    """The statements of *new*, and the imports that it adds below other code: those may depend on their place."""
    known = {name.binds for name in imports_of(old.children)}
    late = new.children[len(head_of(new)) :]
    added = {child for child in late if child.is_import and known.isdisjoint(n.binds for n in imports_of([child]))}
    return [child for child in new.children if not child.is_import or child in added]
