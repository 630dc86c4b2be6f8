"""Where a statement of the old release is in the new one."""

import ast
import keyword
import re
from collections.abc import Hashable, Iterable, Iterator

from forkq.base import syntax
from forkq.merge.imports import imports_of
from forkq.merge.matching import Key, align, grouped, identity, meaning, pair
from forkq.merge.outline import Item, Source, likeness, skeleton
from forkq.merge.release import Release

_RELATED = 0.5  # a namesake in another file that is less alike is another thing
_RENAMED = 0.8
_MAX_FILES = 12  # a name that more new files define is too common to follow


class Locator:
    """*theirs* is None when the file itself is gone."""

    def __init__(self, base: Source, theirs: Source | None, release: Release) -> None:
        self.base, self.theirs, self.release = base, theirs, release
        self._found: dict[Item, Item | None] = {base.root: theirs.root if theirs else None}
        self._guesses: dict[Item, str] = {}
        self._pairs: dict[Item, dict[Item, Item]] = {}
        self._indexes: dict[tuple[Item, Key], dict[Hashable, list[Item]]] = {}

    def find(self, item: Item) -> Item | None:
        """Its counterpart, wherever that is."""
        if item not in self._found:
            self._found[item] = self.nearby(item) or self._moved(item) or self._guess(item)
        return self._found[item]

    def doubts(self, item: Item) -> list[str]:
        """Why what `find` gave for it is only a guess."""
        relied_on = (outer for outer in item.lineage() if outer is item or outer.is_definition)
        return [self._guesses[outer] for outer in relied_on if outer in self._guesses]

    def nearby(self, item: Item) -> Item | None:
        """Its counterpart in the same block, or at another depth of the same function, class or module."""
        assert item.parent
        if item.parent not in self._pairs:
            block = self.nearby(item.parent) if _is_inner(item.parent) else self.find(item.parent)
            self._pairs[item.parent] = self._pair(item.parent, block) if block else {}
        found = self._pairs[item.parent].get(item)
        if found and (item.is_clause or item.is_definition or found.skeleton == item.skeleton):
            return found
        return self._in_scope(item, meaning) or found or self._in_scope(item, identity)

    def _pair(self, old: Item, new: Item) -> dict[Item, Item]:
        pairs = pair(old.children, new.children)
        runs = [[item for item in side.children if item.is_imports] for side in (old, new)]
        pairs = {a: b for a in runs[0] for b in runs[1][::-1] if imports_of([a]).keys() & imports_of([b])} | pairs
        for a, b in ((old.children[i], new.children[i]) for i in (0, -1) if old.children and new.children):
            alike = type(a.node) is type(b.node) and (a.is_clause or (a.is_imports and b.is_imports))
            if alike and a not in pairs and b not in pairs.values():
                pairs[a] = b
        return pairs

    def _in_scope(self, item: Item, key: Key) -> Item | None:
        assert item.parent
        if not (scope := self.find(item.parent.scope)) or not _is_distinct(item):
            return None
        if key is identity and (item.is_docstring or isinstance(item.node, ast.Return | ast.Raise)):
            return None
        ours, theirs = (self._index(side, key).get(key(item), []) for side in (item.parent.scope, scope))
        alike = len(ours) == len(theirs) == 1 and likeness([item], theirs) >= _RELATED
        return theirs[0] if alike else None

    def _index(self, scope: Item, key: Key) -> dict[Hashable, list[Item]]:
        if (scope, key) not in self._indexes:
            self._indexes[scope, key] = grouped(scope.walk(into_definitions=False), key)
        return self._indexes[scope, key]

    def _moved(self, item: Item) -> Item | None:
        """A function, class or constant of the module that exactly one other file newly has."""
        if not (item.name and item.parent and item.parent.scope is self.base.root) or item.name.startswith("__"):
            return None
        if self.theirs and item.name in (other.name for other in self.theirs.root.walk(into_definitions=False)):
            return None
        namesakes = [other for other in self._newly_defined(item.name) if other.parent is other.source.root]
        alike = [o for o in namesakes if type(o.node) is type(item.node) and likeness([item], [o]) >= _RELATED]
        if len(alike) == 1 and not self.release.took_over(self.base, alike[0].source, item.name):
            self._guesses[item] = f"{item.name} is gone, and {alike[0].source.path} has a new one that looks like it"
        return alike[0] if len(alike) == 1 else None

    def _newly_defined(self, name: str) -> Iterator[Item]:
        paths = self.release.newly_defining(name, self.theirs.path if self.theirs else self.base.path)
        sources = [self.release.source(path) for path in paths] if len(paths) <= _MAX_FILES else []
        return (item for source in sources if source for item in _definitions(source.root) if item.name == name)

    def _guess(self, item: Item) -> Item | None:
        assert item.parent
        if item.is_definition and not isinstance(item.parent.scope.node, syntax.Function):
            found = _only(self._inherited(item)) or _only(self._renamed(item))
        else:
            found = _only(self._extracted(item)) if _is_distinct(item) and not item.is_clause else None
            if not found and (found := self._rewritten(item)):
                self._guesses[item] = "upstream rewrote the statement that the patch changes"
                return found
        if found:
            where = ".".join(outer.name or "" for outer in [*found.lineage()][::-1] if outer.is_definition)
            self._guesses[item] = f"the code seems to have moved to {where} in {found.source.path}"
        return found

    def _rewritten(self, item: Item) -> Item | None:
        """A new statement in its place that is like it."""
        assert item.parent
        old, new = item.siblings, block.children if (block := self.find(item.parent)) else []
        found = next((new[j] for i, j in align(old, new) if old[i] is item), None)
        return None if found in map(self.nearby, old) or item.name != (found and found.name) else found

    def _inherited(self, method: Item) -> list[Item]:
        """Namesakes in other classes. Those of a base class come first."""
        assert method.parent and method.name
        if not isinstance(method.parent.scope.node, ast.ClassDef) or method.name.startswith("__"):
            return []
        known = {_qualified(item) for item in _definitions(self.base.root)}
        here = [item for item in _definitions(self.theirs.root) if _qualified(item) not in known] if self.theirs else []
        namesakes = [o for o in (*here, *self._newly_defined(method.name)) if o.is_definition and o.name == method.name]
        owner = self.find(method.parent.scope)
        bases = {ast.unparse(base).rpartition(".")[2] for base in getattr(owner and owner.node, "bases", ())}
        inherited = [other for other in namesakes if _qualified(other)[1:2] and _qualified(other)[1] in bases]
        related = (o for o in namesakes if not owner or not owner.words.keys().isdisjoint(_qualified(o)[-1:]))
        return inherited or [other for other in related if likeness([method], [other]) >= _RENAMED]

    def _renamed(self, item: Item) -> list[Item]:
        assert item.parent
        block, known = self.find(item.parent), {sibling.name for sibling in item.siblings}
        if not block or block.source.path not in self.release.old:
            return []
        fresh = (other for other in block.children if other.is_definition and other.name not in known)
        return [
            other for other in fresh if type(other.node) is type(item.node) and likeness([item], [other]) >= _RENAMED
        ]

    def _extracted(self, item: Item) -> list[Item]:
        """The same statement in a helper that its function newly calls, where `self` may have another name."""
        assert item.parent
        if not (scope := self.find(item.parent.scope)) or not isinstance(scope.node, syntax.Function):
            return []
        if len(self._index(item.parent.scope, meaning)[meaning(item)]) != 1:
            return []
        found: list[Item] = []
        for name in sorted(set(re.findall(r"(\w+)\(", scope.code)) - item.parent.scope.words.keys()):
            here = [other for other in _definitions(scope.source.root) if other.name == name]
            for helper in here or self._newly_defined(name):
                parameters = [arg.arg for arg in ast.walk(helper.node) if isinstance(arg, ast.arg)]
                texts = {item.skeleton, *(skeleton(re.sub(r"\bself\b", p, item.code)) for p in parameters[:1])}
                inner = (other for other in helper.walk() if not other.is_clause)
                found += (
                    o for o in inner if o.skeleton in texts or (identity(o) == identity(item) and _close(o, item))
                )
        return found


def _close(a: Item, b: Item) -> bool:
    return likeness([a], [b]) >= _RENAMED


def _only(items: Iterable[Item]) -> Item | None:
    items = list(items)
    return items[0] if len(items) == 1 else None


def _is_inner(block: Item) -> bool:
    """Whether *block* is a part of its scope, rather than a definition or the module."""
    return block.parent is not None and not isinstance(block.node, syntax.Definition)


def _is_distinct(item: Item) -> bool:
    """One `return None` looks like any other."""
    return not all(map(keyword.iskeyword, item.words))


def _qualified(item: Item) -> tuple[str | None, ...]:
    """Its name, then those of the classes around it."""
    return tuple(outer.name for outer in item.lineage() if outer.is_definition or outer is item)


def _definitions(scope: Item) -> Iterator[Item]:
    for item in scope.walk(into_definitions=False):
        if item.is_definition or (item.name and scope.parent is None):
            yield item
        if item.is_definition and isinstance(item.node, ast.ClassDef) and item.children:
            yield from _definitions(item.children[0])
