"""Where a statement of the old release is in the new one."""

import ast
import keyword
from collections.abc import Iterator

from forkq.base import syntax
from forkq.merge.align import align, identity
from forkq.merge.outline import Item, Source, likeness
from forkq.merge.release import Release

_SAME_DEFINITION = 0.6  # the likeness above which a namesake in another place is the same, moved
_MAX_FILES = 12  # a name that more new files define is too common to follow


class Locator:
    """*theirs* is None when the file itself is gone."""

    def __init__(self, base: Source, theirs: Source | None, release: Release) -> None:
        self.base, self.theirs, self.release = base, theirs, release
        self._found: dict[Item, Item | None] = {base.root: theirs.root if theirs else None}
        self._aligned: dict[Item, dict[Item, Item]] = {}

    def find(self, item: Item) -> Item | None:
        if item not in self._found:
            self._found[item] = self.in_place(item) or self._nested_elsewhere(item) or self._moved_definition(item)
        return self._found[item]

    def in_place(self, item: Item) -> Item | None:
        """Its counterpart in the counterpart of its block."""
        return self._alignment(item.parent).get(item) if item.parent else None

    def _alignment(self, block: Item) -> dict[Item, Item]:
        if block not in self._aligned:
            other = self.find(block)
            old, new = block.statements, other.statements if other else []
            pairs = {old[i]: new[j] for i, j in align(old, new)}
            if not isinstance(block.scope.node, syntax.Function):  # where order means little, names say more
                for item in (item for item in old if item.name and item not in pairs):
                    namesakes = [
                        [x for x in side if x.name == item.name and identity(x) == identity(item)]
                        for side in (old, new)
                    ]
                    if len(namesakes[0]) == len(namesakes[1]) == 1:
                        pairs[item] = namesakes[1][0]
            self._aligned[block] = pairs
        return self._aligned[block]

    def _nested_elsewhere(self, item: Item) -> Item | None:
        """The same statement in the same function, at another depth: upstream wrapped or unwrapped it."""
        if item.is_clause or not item.parent or not (scope := self.find(item.parent.scope)):
            return None
        if all(map(keyword.iskeyword, item.words)):  # one `return None` looks like any other
            return None
        old, new = list(_inside(item.parent.scope)), list(_inside(scope))
        for same in (item.means, lambda other: _is_edited(item, other)):
            ours, found = (
                [other for other in side if type(other.node) is type(item.node) and same(other)] for side in (old, new)
            )
            if len(ours) == len(found) == 1 and not any(
                self.in_place(o) is found[0] for o in old if o.parent is item.parent
            ):
                return found[0]
        return None

    def _moved_definition(self, item: Item) -> Item | None:
        """A function, class or constant that went to another file, or a method that went to another class."""
        scope = item.parent.scope if item.parent else None
        is_constant = item.parent is self.base.root and item.name
        if not (item.name and scope) or isinstance(scope.node, syntax.Function) or item.name.startswith("__"):
            return None
        if not (is_constant or isinstance(item.node, syntax.Definition)):
            return None
        own_path = self.theirs.path if self.theirs else self.base.path
        paths = self.release.newly_defining(item.name, own_path)
        sources = [self.release.source(path) for path in paths] if len(paths) <= _MAX_FILES else []
        if self.theirs and sum(other.name == item.name for other in _definitions(self.base.root)) == 1:
            sources.append(self.theirs)
        namesakes = (
            other for source in filter(None, sources) for other in _definitions(source.root) if other.name == item.name
        )
        alike = [
            other
            for other in namesakes
            if type(other.node) is type(item.node) and likeness(item, other) >= _SAME_DEFINITION
        ]
        return alike[0] if len(alike) == 1 else None

    def guess(self, item: Item) -> Item | None:
        """The one statement just like it that is new in its file, wherever that is. Only good for a proposal."""
        first_line = item.source.lines[item.first].strip()
        if not self.theirs or first_line not in self.theirs.text or sum(map(item.means, self.base.root.walk())) != 1:
            return None
        found = [other for other in self.theirs.root.walk() if not other.is_clause and other.means(item)]
        return found[0] if len(found) == 1 else None


def _is_edited(item: Item, other: Item) -> bool:
    return identity(other) == identity(item) and likeness(item, other) >= _SAME_DEFINITION


def _inside(scope: Item) -> Iterator[Item]:
    """The statements of one scope, at every depth."""
    for child in scope.children:
        if not child.is_clause:
            yield child
        if not isinstance(child.node, syntax.Definition):
            yield from _inside(child)


def _definitions(scope: Item) -> Iterator[Item]:
    for item in _inside(scope):
        if isinstance(item.node, syntax.Definition) or (item.name and scope.parent is None):
            yield item
        if isinstance(item.node, ast.ClassDef) and item.children:
            yield from _definitions(item.children[0])
