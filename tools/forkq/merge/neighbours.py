"""Finding the place of new statements among their neighbours in the new release."""

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise

from forkq.base import syntax
from forkq.merge.effects import Effects
from forkq.merge.locator import Locator
from forkq.merge.matching import identity, in_order
from forkq.merge.outline import Clash, Item, likeness

_REWRITTEN = 0.5


class Gap:
    """What upstream has where *block* has its children ``start:end``: the children ``first:last`` of *holder*.

    Its edges are the nearest statements that upstream kept in order. Those in *leaving* the patch takes away.
    """

    def __init__(self, locator: Locator, block: Item, start: int, end: int, leaving: set[Item]) -> None:
        self.old, self.start, self.end = block.children, start, end
        outside = [*self.old[:start], *self.old[end:]]
        self.found = {item: other for item in outside if item not in leaving and (other := locator.nearby(item))}
        own, near = locator.find(block), {*self.old[:start][-1:], *self.old[end : end + 1]} - leaving
        extracted = {item: locator.find(item) for item in near} if near.isdisjoint(self.found) else {}
        self.found |= {i: other for i, other in extracted.items() if other and other.scope is not (own and own.scope)}
        above, below = (
            next((self.found[item].parent for item in side if item in self.found), None)
            for side in (self.old[:start][::-1], self.old[end:])
        )
        if not (holder := above if above and above is below else own or above or below):
            raise Clash("upstream removed or rewrote the code around the patch's lines")
        self.holder = holder
        self.doubts = [doubt for item in ([block] if holder is own else extracted) for doubt in locator.doubts(item)]
        self.anchors = [
            (-1, -1),
            *in_order(self.old, holder.children, self.found),
            (len(self.old), len(holder.children)),
        ]
        self.index = sum(i < start for i, _ in self.anchors)  # of the anchor below
        self.first, self.last = self.anchors[self.index - 1][1] + 1, self.anchors[self.index][1]
        self._leaving = leaving | {other for item in leaving if item in self.old and (other := locator.nearby(item))}
        self.items = [item for item in holder.children[self.first : self.last] if item not in self._leaving]
        self.adrift = (len(self.anchors) == 2 and bool(outside)) or (not own and above is not below)

    def position(self, new: Sequence[Item]) -> int:
        """After what upstream put here, unless that is the rewritten statement below, or leaves the block."""
        siblings = self.holder.children
        if new[0].is_docstring and not self.start:
            return 0
        above = self.old[self.anchors[self.index - 1][0] + 1 : self.start]
        below = self.old[self.end : self.anchors[self.index][0]]
        position = self.first + any(i.is_docstring for i in self.items[:1]) if below and not above else self.last
        for neighbour, offset in [*((item, 0) for item in below[:1]), *((item, 1) for item in above[-1:])]:
            best = max(self.items, key=lambda item: likeness([neighbour], [item]), default=None)
            if best and likeness([neighbour], [best]) >= _REWRITTEN:
                position = siblings.index(best) + offset
        return position - (position > self.first and ends_block(siblings[position - 1], new[0]))

    def hazards(self, new: Sequence[Item]) -> Iterator[str]:
        """Why the place of *new* is in doubt. Statements that commute with both sides are looked through."""
        if self.adrift:
            yield "upstream rewrote the code around the patch's lines"
        if new[0].is_clause:
            return
        ours = Effects.of(new)
        stretches = list(pairwise(self.anchors))
        for outward, edge in ((stretches[self.index - 1 :: -1], 0), (stretches[self.index - 1 :], 1)):
            passed: list[Effects] = []
            for (i0, j0), (i1, j1) in outward:
                gone = (item for item in self.old[i0 + 1 : i1] if item not in self.old[self.start : self.end])
                for changed, what in ((self.holder.children[j0 + 1 : j1], "added"), (gone, "moved or removed")):
                    for theirs in (Effects.of([item]) for item in changed if item not in self._leaving):
                        if (reason := ours.against(theirs)) and not any(map(theirs.against, passed)):
                            yield f"upstream {what} code beside the patch's, and {reason}"
                anchor = (j0, j1)[edge]
                if not 0 <= anchor < len(self.holder.children):
                    break
                passed.append(Effects.of([self.holder.children[anchor]]))
                if ours.against(passed[-1]):
                    break
        for item, other in self.found.items():
            outer = next((o for o in other.lineage() if o.parent is self.holder), None)
            place = self.holder.children.index(outer) if outer else self.first
            crossed = place >= self.last if self.old.index(item) < self.start else place < self.first
            if crossed and (ours.against(theirs := Effects.of([other])) or (theirs.calls and not ours.calls)):
                yield "upstream moved a statement past the patch's lines"


def ends_block(item: Item, follower: Item) -> bool:
    """Whether *follower* could not stand, or would never run, after *item*."""
    if item.is_clause:
        return isinstance(item.node, ast.Break) or (
            isinstance(item.node, ast.Pass) and not isinstance(follower.node, ast.Break)
        )
    return isinstance(item.node, ast.Return | ast.Raise | ast.Continue | ast.Break)


def place_by_name(locator: Locator, block: Item, index: int, holder: Item, new: Item, after: Item | None) -> int:
    """For a definition: below its old neighbour or *after*, upstream's new fields, and whatever it uses."""
    siblings = holder.children
    if new.is_docstring and new is new.siblings[0]:
        return 0

    def counterpart(item: Item) -> int | None:
        namesakes = (other for other in siblings if item.name and identity(other) == identity(item))
        found = locator.nearby(item) if locator.find(block) is holder else next(namesakes, None)
        return siblings.index(found) if found and found.parent is holder else None

    above = (i + 1 for item in block.children[:index][::-1] if (i := counterpart(item)) is not None)
    position = siblings.index(after) + 1 if after else next(above, 0)
    below = (i for item in block.children[index:] if (i := counterpart(item)) is not None and i >= position)
    limit = next(below, len(siblings))
    while position < limit and (new.is_definition or not siblings[position].is_definition):
        if not (holder.parent or _only_defines(siblings[position])):
            break
        position += 1
    needed = {name.partition(".")[0] for name in Effects.of([new]).reads} - {new.name}
    for name in needed:
        binders = (i + 1 for i, item in enumerate(siblings) if name in item.code and name in _bound(item))
        position = max(position, next(binders, 0) if _bound_above(new, name) else 0)
    return position + (position < len(siblings) and siblings[position].is_docstring)


def _only_defines(item: Item) -> bool:
    return item.is_definition or item.is_imports or "(" not in item.code


def _bound(item: Item) -> set[str]:
    nodes = [item.node] if isinstance(item.node, ast.stmt) else []
    return {name for statement in syntax.statements(nodes) for name in syntax.bound_names(statement)}


def _bound_above(item: Item, name: str) -> bool:
    return any(name in other.code and name in _bound(other) for other in item.siblings[: item.siblings.index(item)])
