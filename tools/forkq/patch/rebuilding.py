"""Rebuilding the file that hunks were made from, out of another version of it and the hunks' own lines.

The result is right only around the hunks, which is all that a three-way merge needs. A hunk whose place is in any
doubt stays unplaced.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from forkq.patch import Hunk, placement
from forkq.patch.diff import matches

_GROWTH = 20  # how many lines the other version may have gained within a hunk


@dataclass(frozen=True)
class Unplaced:
    """*near* is only where to show the hunk: an index into the other version."""

    hunk: Hunk
    reason: str
    near: int


@dataclass(frozen=True)
class Rebuilt:
    """*hunks* fit *base* exactly where they say."""

    base: list[str]
    hunks: tuple[Hunk, ...]
    unplaced: list[Unplaced]


@dataclass(frozen=True)
class _Region:
    """The lines ``start:end`` of the other version stand for the old lines of *hunk*."""

    start: int
    end: int
    hunk: Hunk


def rebuild(lines: list[str], hunks: Sequence[Hunk]) -> Rebuilt:
    places = placement.candidates(lines, hunks)
    found = [_locate(lines, hunk, exact) for hunk, exact in zip(hunks, places, strict=True)]
    unplaced = [each for each in found if isinstance(each, Unplaced)]
    base: list[str] = []
    placed, indexes, position = [], [], 0
    for region in sorted((each for each in found if isinstance(each, _Region)), key=lambda each: each.start):
        if region.start < position:
            unplaced.append(Unplaced(region.hunk, "another hunk matches the same lines", region.start))
            continue
        base += lines[position : region.start]
        placed.append(replace(region.hunk, section=""))
        indexes.append(len(base))
        base += region.hunk.old
        position = region.end
    return Rebuilt(base + lines[position:], placement.moved(placed, indexes), unplaced)


def _locate(lines: list[str], hunk: Hunk, exact: list[int]) -> _Region | Unplaced:
    if lines and not any(map(_has_words, hunk.old)):
        return Unplaced(hunk, "it has too little context to be found", min(hunk.old_index, len(lines)))
    if len(exact) > 1:
        return Unplaced(hunk, f"it matches at lines {', '.join(str(place + 1) for place in exact[:8])}", exact[0])
    region = _Region(exact[0], exact[0] + len(hunk.old), hunk) if exact else _between_anchors(lines, hunk)
    if isinstance(region, Unplaced):
        return region
    base = [*lines[: region.start], *region.hunk.old, *lines[region.end :]]
    reason = placement.doubt(base, replace(region.hunk, old_index=region.start), hunk.old_index, shifted=True)
    return Unplaced(hunk, reason, region.start) if reason else region


def _between_anchors(lines: list[str], hunk: Hunk) -> _Region | Unplaced:
    """The place of a hunk that does not match. Unchanged lines must enclose all of its changes."""
    old, anchors = hunk.old, _anchors(lines, hunk.old)
    if not anchors:
        return Unplaced(hunk, "none of its lines singles out a place", min(hunk.old_index, len(lines)))
    (first, start), (last, end) = anchors[0], anchors[-1]
    if any(a[1] >= b[1] for a, b in pairwise(anchors)) or end - start > last - first + _GROWTH + len(hunk.new):
        return Unplaced(hunk, "its lines are in several places here", start)
    while first and start and old[first - 1] == lines[start - 1]:
        first, start = first - 1, start - 1
    while last < len(old) and end < len(lines) and old[last] == lines[end]:
        last, end = last + 1, end + 1
    leading, trailing = hunk.context
    above = first < leading or (leading, first, start) == (0, 0, 0)
    below = len(old) - last < trailing or (trailing, last, end) == (0, len(old), len(lines))
    if not (above and below):
        return Unplaced(hunk, f"the code {'below' if above else 'above'} its change differs here", start)
    shared = sum(_has_words(old[first + index]) for index, _ in matches(old[first:last], lines[start:end]))
    if shared < 3 or 2 * shared < sum(map(_has_words, old)):
        return Unplaced(hunk, "too few of its lines are here", start)
    return _Region(start, end, replace(hunk, lines=hunk.lines[first : len(hunk.lines) - (len(old) - last)]))


def _anchors(lines: list[str], old: list[str]) -> list[tuple[int, int]]:
    """Index pairs of the lines of *old* that occur once on each side, alone or together with the next line."""
    anchors: dict[int, int] = {}
    for size in (2, 1):
        for index in range(len(old) - size + 1):
            run = old[index : index + size]
            if all(map(_has_words, run)) and len(places := _places(lines, run)) == 1 == len(_places(old, run)):
                anchors[index] = places[0]
    return sorted(anchors.items())


def _places(lines: list[str], run: list[str]) -> list[int]:
    return [index for index, line in enumerate(lines) if line == run[0] and lines[index : index + len(run)] == run]


def _has_words(line: str) -> bool:
    return re.search(r"\w", line) is not None
