"""What the rules for one Python file share."""

import ast
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile

from forkq.base.text import decode
from forkq.base.tree import File
from forkq.merge import hazards
from forkq.merge.expressions import Clash
from forkq.merge.locator import Locator
from forkq.merge.outline import Item, Source, Splice, reindent
from forkq.merge.release import Release


class Plan:
    """The splices so far, the rules that gave them, and the doubts about the operation at hand."""

    def __init__(self, base: Source, mine: Source, theirs: Source | None, release: Release, unpatched: File) -> None:
        self.release, self.unpatched = release, unpatched
        self.base, self.mine, self.theirs = base, mine, theirs
        self.locator = Locator(base, theirs, release)
        self.rules: list[str] = []
        self.splices: list[Splice] = []
        self.doubts: list[str] = []
        self.taken: set[Item] = set()  # upstream's own versions of the statements that the patch adds

    @cached_property
    def patch_words(self) -> set[str]:
        """The words that the patch brings, less the attributes that upstream had."""
        added = "".join(set(self.mine.lines) - set(self.unpatched.lines))
        return set(re.findall(r"\w+", added)) - set(re.findall(r"(?<=self\.)\w+", decode(self.unpatched.data)))

    def rule(self, name: str) -> None:
        self.rules.append(name)

    def target(self, item: Item) -> Item:
        found = self.locator.find(item)
        if found is None and (found := self.locator.guess(item)):
            self.doubts.append("the statement seems to have moved elsewhere in the file")
        if found is None:
            raise Clash("upstream removed or rewrote the code that the patch changes")
        self.note_move(item, found)
        return found

    def note_move(self, item: Item, found: Item) -> None:
        """*found* lies where *item* did, or under blocks that upstream put around it."""
        new_blocks = self.new_blocks(item, found)
        if found.source is not self.theirs:
            self.rule("moved to another file")
        elif new_blocks:
            self.rule("re-indented")
        if any(
            block.parent and isinstance(block.parent.node, ast.If) and block.parent.children[1:] for block in new_blocks
        ):
            self.doubts.append("the code now lies in one of several new branches")

    def new_blocks(self, item: Item, found: Item) -> list[Item]:
        """The clauses that upstream put around *item*, which is now *found*."""
        known = {self.locator.find(outer) for outer in item.ancestors()}
        return [outer for outer in _clauses_around(found) if outer not in known]

    def left_blocks(self, item: Item, found: Item) -> list[Item]:
        """The clauses that upstream took it out of."""
        now = _clauses_around(found)
        return [outer for outer in _clauses_around(item) if self.locator.find(outer) not in now]

    def vet(self, used: set[str], old: Item, new: Item) -> None:
        self.doubts += hazards.stale_references(used, old.scope, new.scope)
        self.doubts += hazards.foreign_attributes(used, old.scope, new.scope, self.patch_words)
        stock = self.release.tree.get(new.source.path, new.source.file)
        self.doubts += hazards.lost_attributes(used, old.scope, decode(self.unpatched.data), decode(stock.data))

    def between(self, block: Item, start: int, end: int) -> tuple[Item, list[Item], int] | None:
        """Upstream's block, what it has where *block* has statements ``start:end``, and the index after that."""
        neighbours = [block.statements[i] if 0 <= i < len(block.statements) else None for i in (start - 1, end)]
        above, below = (self.locator.find(item) if item else None for item in neighbours)
        holders = {
            found and found.parent if item else self.locator.find(block)
            for item, found in zip(neighbours, (above, below), strict=True)
        }
        if len(holders) != 1 or not (holder := holders.pop()):
            return None
        first = holder.statements.index(above) + 1 if above else 0
        last = holder.statements.index(below) if below else len(holder.statements)
        return (holder, holder.statements[first:last], last) if first <= last else None


def _clauses_around(item: Item) -> list[Item]:
    """Within its function or class."""
    return [outer for outer in takewhile(lambda outer: outer is not item.scope, item.ancestors()) if outer.is_clause]


def text_of(items: Iterable[Item], indent: str, splices: Sequence[Splice] = ()) -> str:
    pieces: list[str] = []
    for item in items:
        start, end = item.source.offsets[item.start], item.source.offsets[item.end]
        if inside := [splice for splice in splices if start <= splice.start < end]:
            text = item.source.spliced(inside, start, end) or ""
            if indent != item.indent and re.search(r"'''|\"\"\"", text):
                raise Clash("both sides re-indented code that holds a long string")
            pieces += (reindent(line, item.indent, indent) for line in text.splitlines(keepends=True))
        else:
            pieces.append(item.text(indent, gap=True))
    return "".join(pieces)


def find_run(outer: Sequence[Item], inner: Sequence[Item]) -> Sequence[Item] | None:
    """The run of *outer* that means the same as *inner*, imports aside."""
    outer, inner = ([item for item in side if not item.is_import] for side in (outer, inner))
    runs = (outer[start : start + len(inner)] for start in range(len(outer) - len(inner) + 1))
    return next((run for run in runs if all(map(Item.means, run, inner))), None)
