"""Which patch added and removed each line of a stack. That places any subset of its patches without searching."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from forkq.base.text import indentation
from forkq.base.tree import REGULAR, Changes, File
from forkq.patch import FileDiff, Hunk, edits_between
from forkq.patch.diff import slack
from forkq.queue.apply import Stack, Step

_CLAUSE = re.compile(r"\s*(else|elif|except|finally)\b")


@dataclass(slots=True)
class _Line:
    """*replaced* says that the patch which removed it put other lines in its place."""

    text: str
    added_by: str | None = None
    removed_by: str | None = None
    replaced: bool = False


@dataclass
class _Lines:
    """Every line that a file ever had, in order. *named_by* is the patch that created or last renamed it."""

    lines: list[_Line]
    named_by: str | None = None
    patches: set[str] = field(default_factory=set)

    def text_with(self, patches: Collection[str | None]) -> Iterator[str]:
        present = (line for line in self.lines if line.added_by is None or line.added_by in patches)
        return (line.text for line in present if line.removed_by not in patches)


class History:
    """*needs* gives, for each patch of *stack*, the earlier ones without which its lines have no place, and why."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.needs: dict[str, dict[str, str]] = {}
        self._files: dict[str, _Lines] = {}
        self._vacated: dict[str, str] = {}  # by path, the patch that removed or renamed the file there
        self._touched: dict[str, list[_Lines]] = {}
        for step in stack.steps:
            self.needs[step.name] = {}
            self._touched[step.name] = [self._record(step.name, diff) for diff in step.placed]

    def subset(self, names: Collection[str]) -> Stack:
        """The stack of the patches *names*, which must include all that they need."""
        stack, applied = Stack(self.stack.upstream), set()
        for step in (step for step in self.stack.steps if step.name in names):
            applied.add(step.name)
            changes: Changes = {}
            for diff, file in zip(step.placed, self._touched[step.name], strict=True):
                before = diff.old and (changes.get(diff.old) or stack.tree.get(diff.old))
                if diff.old and not diff.copy:
                    changes[diff.old] = None
                if diff.new:
                    changes[diff.new] = File.of(
                        file.text_with(applied), diff.mode or (before.mode if before else REGULAR)
                    )
            stack.steps.append(Step(step.patch, edits_between(stack.tree, changes), []))
            stack.tree.changes.update(changes)
        return stack

    def _need(self, name: str, others: Iterable[str | None], reason: str) -> None:
        for other in others:
            if other and other != name:
                self.needs[name].setdefault(other, reason)

    def _record(self, name: str, diff: FileDiff) -> _Lines:
        file = _Lines([])
        if diff.old:
            if diff.old not in self._files:
                self._files[diff.old] = _Lines([_Line(text) for text in self.stack.upstream.tree[diff.old].lines])
            file = self._files[diff.old]
            self._need(name, [file.named_by], f"it changes {diff.old}, which that patch creates")
            if diff.copy or not diff.new:
                self._need(name, sorted(file.patches), f"it takes the whole of {diff.old}, which that patch changes")
            if diff.copy:
                file = _Lines([_Line(line.text, name) for line in file.lines if not line.removed_by])
            elif diff.new != diff.old:
                self._vacated[diff.old] = name
                del self._files[diff.old]
        if diff.new and diff.new != diff.old:
            paths = (p for p in self._vacated if f"{p}/".startswith(f"{diff.new}/") or diff.new.startswith(f"{p}/"))
            self._need(name, map(self._vacated.get, paths), f"it creates {diff.new}, which that patch makes room for")
            if emptied := self._files.get(diff.new):
                self._need(name, sorted(emptied.patches), f"it fills {diff.new}, which that patch leaves empty")
            file.named_by, self._files[diff.new] = name, file
        file.patches.add(name)
        visible = [index for index, line in enumerate(file.lines) if not line.removed_by]
        for start, end, added in reversed([change for hunk in diff.hunks for change in _changes(hunk)]):
            self._change(name, diff.path, file.lines, visible, start, end, added)
        return file

    def _change(
        self, name: str, path: str, lines: list[_Line], visible: list[int], start: int, end: int, added: list[str]
    ) -> None:
        """Replace the *visible* lines ``start:end``. A file's changes come from the bottom up."""
        where = f"{path}:{start + 1}"
        if start == end:
            start, added = _slid_out([lines[index] for index in visible[: start + len(added) + 1]], start, added)
            end = start
        place = visible[end - 1] + 1 if end else 0
        removed = [lines[index] for index in visible[start:end]]
        self._need(name, (line.added_by for line in removed), f"it changes lines which that patch adds, at {where}")
        if added:
            first = visible[start] if removed else place
            self._need(
                name, _holders(path, lines, first, place, added), f"its lines at {where} lie within that patch's change"
            )
        for line in removed:
            line.removed_by, line.replaced = name, bool(added)
        lines[place:place] = [_Line(text, name) for text in added]
        visible[end:] = [index + len(added) for index in visible[end:]]


def _changes(hunk: Hunk) -> Iterator[tuple[int, int, list[str]]]:
    """The start and end of each run of removed lines, and the lines that replace it."""
    position = hunk.old_index
    for unchanged, group in groupby(hunk.lines, lambda line: line[0] == " "):
        run = list(group)
        start, position = position, position + sum(line[0] != "+" for line in run)
        if not unchanged:
            yield start, position, [line[1:] for line in run if line[0] == "+"]


def _slid_out(old: Sequence[_Line], start: int, added: list[str]) -> tuple[int, list[str]]:
    """The same insertion at the edge of another patch's lines, if blank lines let the diff put it between them."""

    def is_inside(place: int) -> bool:
        return (
            0 < place < len(old) and old[place].added_by is not None and old[place].added_by == old[place - 1].added_by
        )

    if not is_inside(start):
        return start, added
    new = [*(line.text for line in old[:start]), *added, *(line.text for line in old[start:])]
    free = next((count for count, line in enumerate(old[start:-1]) if line.removed_by or line.text.strip()), None)
    _, down = slack(new, start, start + len(added), 0, len(old) - start - 1 if free is None else free)
    place = next((place for place in range(start, start + down + 1) if not is_inside(place)), start)
    return place, new[place : place + len(added)]


def _holders(path: str, lines: Sequence[_Line], first: int, place: int, added: Sequence[str]) -> Iterator[str | None]:
    """The patches without which *added*, in place of ``lines[first:place]``, has no certain place or meaning."""
    below = next((index for index in range(place, len(lines)) if not lines[index].removed_by), len(lines))
    yield from (line.removed_by for line in lines[first:place])
    yield from (line.removed_by for line in lines[:first] if not line.text.endswith("\n"))
    if not added[-1].endswith("\n"):
        yield from (line.removed_by for line in lines[place:])
    if first == place:
        yield from (line.removed_by for line in lines[place:below] if not line.replaced)
        if first and below < len(lines) and lines[first - 1].added_by == lines[below].added_by:
            yield lines[below].added_by
    if path.endswith(".py"):
        yield _block_opener(lines[:first], next((text for text in added if _is_code(text)), ""))
        if first and (owner := lines[first - 1].added_by) and lines[first - 1].text.rstrip().endswith(","):
            # It added the comma. Without that, two strings would be joined in silence.
            bare = lines[first - 1].text.rstrip()[:-1]
            yield from (owner for line in lines[:first] if line.removed_by == owner and line.text.rstrip() == bare)
        if added[-1].lstrip().startswith("@") and below == place < len(lines):
            decorated = next((line for line in lines[below:] if not line.text.lstrip().startswith("@")), lines[below])
            yield None if decorated.removed_by else decorated.added_by


def _block_opener(above: Sequence[_Line], text: str) -> str | None:
    """The patch that adds the block or bracket in which *text* lies. Rewording its header does not count."""
    depth = len(indentation(text)) + bool(_CLAUSE.match(text))
    headers = (line for line in reversed(above) if _is_code(line.text) and len(indentation(line.text)) < depth)
    header = next((line for line in headers if not line.removed_by), None) if depth else None
    if not (header and header.added_by):
        return None
    former = next((line for line in headers if line.added_by != header.added_by), None)
    reworded = former and former.removed_by == header.added_by and indentation(former.text) == indentation(header.text)
    return None if reworded else header.added_by


def _is_code(text: str) -> bool:
    return text.strip()[:1] not in ("", "#")
