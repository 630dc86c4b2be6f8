"""Conflicts that can be settled by their lines alone, in any kind of file."""

import re

from forkq.merge.lines import Conflict
from forkq.patch.diff import compare

_HASH_COMMENTS = (".txt", ".cmake", ".toml", ".yaml", ".yml", ".cfg", ".sh", ".in")
_SLASH_COMMENTS = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl", ".hip", ".rs")


def settle(path: str, conflict: Conflict) -> tuple[list[str], str] | None:
    """The certain result, and the rule that gives it."""
    base, mine, theirs = conflict.base, conflict.mine, conflict.theirs
    if not base:
        for outer, inner in ((theirs, mine), (mine, theirs)):
            if inner in (outer[: len(inner)], outer[-len(inner) :]) and re.search(r"\w", "".join(inner)):
                return outer, "one insertion contains the other"
    mark = "#" if path.endswith(_HASH_COMMENTS) else "//" if path.endswith(_SLASH_COMMENTS) else ""

    def code(lines: list[str]) -> list[str]:
        bare = (
            line if re.search("[\"']", line.partition(mark)[0]) else re.sub(rf"(^|\s){mark}.*", "", line)
            for line in lines
        )
        return [line.rstrip() for line in bare if line.strip()]

    if mark and code(base) == code(theirs):
        return side_by_side(conflict) or mine, "comments and docstrings"
    return None


def side_by_side(conflict: Conflict) -> list[str] | None:
    """Both sides' changes, if they only touch and do not overlap. That is likely right, not certainly."""
    sides = (conflict.theirs, conflict.mine)
    changes = sorted(
        (c.a0, c.a1, rank, side[c.b0 : c.b1]) for rank, side in enumerate(sides) for c in compare(conflict.base, side)
    )
    result: list[str] = []
    position = 0
    for start, end, _, lines in changes:
        if start < position:
            return None
        result += [*conflict.base[position:start], *lines]
        position = end
    return result + conflict.base[position:]
