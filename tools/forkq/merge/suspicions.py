"""Signs that a merge by lines, however clean, may be wrong."""

import re
from functools import lru_cache

from forkq.diff import compare
from forkq.merge.lines import Conflict, Merge
from forkq.merge.outline import skeleton
from forkq.text import decode
from forkq.tree import File

_TELLING = 80  # characters of code, without layout, that two sides do not write alike by chance


def may_be_absorbed(before: File, after: File, theirs: File) -> bool:
    """Whether upstream has newly what the patch adds, in a place or a layout that the line merge does not see."""
    added = (skeleton("".join(after.lines[c.b0 : c.b1])) for c in compare(before.lines, after.lines))
    return any(len(code) > 8 and _times(code, theirs) > _times(code, before) for code in added)


def may_have_slipped(before: File, after: File, theirs: File) -> bool:
    """Whether only closing brackets part the patch's new lines from code that upstream changed.

    One bracket looks like the next, so the line merge may have put them behind another statement.
    """
    ends = {change.a1 for change in compare(before.lines, theirs.lines) if change.a0 < change.a1}
    for change in compare(before.lines, after.lines):
        start = change.a0
        while start and start not in ends and not re.search(r"\w", before.lines[start - 1]):
            start -= 1
        if change.a0 == change.a1 and start in ends and "".join(before.lines[start : change.a0]).strip():
            return True
    return False


def doubled(before: File, after: File, theirs: File, result: File) -> Merge:
    """*result*, with a conflict for each run of lines that it adds although upstream has it newly too."""
    parts: list[list[str] | Conflict] = []
    position = 0
    for change in compare(theirs.lines, result.lines):
        lines = result.lines[change.b0 : change.b1]
        if change.a0 < change.a1 or len(code := skeleton("".join(lines))) <= _TELLING:
            continue
        new = _times(code, theirs)
        if new and _times(code, before) < new and _times(code, result) > max(_times(code, after), new):
            parts += [result.lines[position : change.b0], Conflict([], lines, [], change.b0)]
            position = change.b1
    return Merge([*parts, result.lines[position:]])


def _times(code: str, file: File) -> int:
    return _skeleton(file.data).count(code)


@lru_cache(maxsize=4)
def _skeleton(data: bytes) -> str:
    return skeleton(decode(data))
