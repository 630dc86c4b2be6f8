"""What the rules for one Python file share: where things are now, and what has become of each operation."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from forkq.merge.layout import reindent, with_comments
from forkq.merge.locator import Locator
from forkq.merge.operations import Operation, Replace, operations
from forkq.merge.outline import Clash, Item, Source, Splice
from forkq.merge.release import Release

OWN_FORM = 0.6  # the likeness at which upstream's new code may be its version of the patch's


class Superseded(Clash):
    """Upstream has its own form of the patch's change. The proposal is to keep that."""


@dataclass(eq=False)
class Outcome:
    """An operation is placed; or placed with *doubts*, which make a proposal; or it ends in a *clash*."""

    operation: Operation
    splices: list[Splice] = field(default_factory=list)
    rules: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    elsewhere: list[Source] = field(default_factory=list)  # the other files that its code went to
    clash: Clash | None = None


class Plan:
    now: Outcome  # the one that is being worked out

    def __init__(self, base: Source, mine: Source, theirs: Source | None, release: Release) -> None:
        self.base, self.mine, self.theirs, self.release = base, mine, theirs, release
        self.locator = Locator(base, theirs, release)
        self.outcomes = [Outcome(operation) for operation in operations(base.root, mine.root, self.needs_no_merge)]
        self.leaving = {item for o in self.outcomes if isinstance(o.operation, Replace) for item in o.operation.old}
        self.moved: dict[Item, tuple[Item, str]] = {}  # where the patch moves a statement: the original, the new code

    def needs_no_merge(self, old: Item, new: Item) -> bool:
        """Upstream left the statement alone, or made just the patch's change."""
        found = self.locator.find(old)
        return found is not None and (is_untouched(old, found) or (found.means(new) and not old.means(new)))

    def target(self, item: Item) -> Item:
        if not (found := self.locator.find(item)):
            raise Clash("upstream removed or rewrote the code that the patch changes")
        self.now.doubts += self.locator.doubts(item)
        return self.reach(found)

    def reach(self, found: Item) -> Item:
        self.now.elsewhere += [found.source] * (found.source is not self.theirs)
        return found

    def splice(self, source: Source, start: int, end: int, text: str, rule: str) -> None:
        same = text == "".join(source.lines[start:end])
        self.now.splices += [] if same else [source.replace_lines(start, end, text)]
        self.now.rules.append("already upstream" if same else rule)

    def absorb(self, theirs: Sequence[Item], new: Sequence[Item]) -> None:
        """*theirs* say what *new* say, so they only get the patch's comments."""
        for found, item in zip(theirs, new, strict=True):
            text = with_comments(self.reach(found).code, "", reindent(item.code, item.indent, found.indent))
            self.splice(found.source, found.first, found.end, text, "comments and docstrings")

    def text(self, items: Iterable[Item], indent: str, *, gap: bool = True) -> str:
        """The patch's *items*, with upstream's edits in the statements that it moved there."""
        pieces: list[str] = []
        for item in items:
            inside = ((copy, code) for copy, (_, code) in self.moved.items() if item in copy.lineage())
            splices = (self.mine.replace_lines(copy.first, copy.end, code) for copy, code in inside)
            text = self.mine.spliced(splices, item.start if gap or pieces else item.first, item.end)
            pieces.append(reindent(text, item.indent, indent))
        return "".join(pieces)

    def users(self, names: Iterable[str]) -> set[Source]:
        """The files that use one of *names*, of upstream's own and those that the patch's code has gone to."""
        word = re.compile(rf"\b({'|'.join(re.escape(name.partition('.')[0]) for name in names)})\b")
        texts = [(s.source, s.text) for outcome in self.outcomes for s in outcome.splices]
        return {source for source, text in texts + [(s, s.text) for s in [self.theirs] if s] if word.search(text)}

    def needs_import(self, name: str) -> bool:
        """False if all of the patch's code that uses *name* went to other files."""
        used = any(name.partition(".")[0] in item.words for item in self.mine.root.children if not item.is_imports)
        return not (used and any(outcome.elsewhere for outcome in self.outcomes)) or self.theirs in self.users([name])


def is_untouched(old: Item, found: Item) -> bool:
    return reindent(found.code, found.indent, old.indent) == old.code


def find_run(outer: Sequence[Item], inner: Sequence[Item]) -> Sequence[Item]:
    """The run of *outer* that means the same as *inner*; empty if there is none."""
    runs = (outer[start : start + len(inner)] for start in range(len(outer) - len(inner) + 1))
    return next((run for run in runs if all(map(Item.means, run, inner))), [])
