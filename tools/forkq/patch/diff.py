"""Line diffs. They are computed here, not by git, so that a patch's bytes depend on nothing but its content."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from forkq.base.text import indentation
from forkq.base.tree import File

_SEARCH_BUDGET = 4_000_000  # difflib is quadratic: a larger stretch without one unique line counts as replaced


class Change(NamedTuple):
    """Items ``a0:a1`` of the old sequence became ``b0:b1`` of the new one."""

    a0: int
    a1: int
    b0: int
    b1: int


def matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Ascending index pairs of the items that *a* and *b* share, by patience diff."""
    pairs: list[tuple[int, int]] = []
    stretches = [(0, len(a), 0, len(b))]
    while stretches:
        a0, a1, b0, b1 = stretches.pop()
        while a0 < a1 and b0 < b1 and a[a0] == b[b0]:
            pairs.append((a0, b0))
            a0, b0 = a0 + 1, b0 + 1
        while a0 < a1 and b0 < b1 and a[a1 - 1] == b[b1 - 1]:
            a1, b1 = a1 - 1, b1 - 1
            pairs.append((a1, b1))
        if a0 == a1 or b0 == b1:
            continue
        if anchors := _anchors(a[a0:a1], b[b0:b1]):
            previous = (a0, b0)
            for i, j in anchors:
                pairs.append((a0 + i, b0 + j))
                if previous[0] < a0 + i and previous[1] < b0 + j:
                    stretches.append((previous[0], a0 + i, previous[1], b0 + j))
                previous = (a0 + i + 1, b0 + j + 1)
            stretches.append((previous[0], a1, previous[1], b1))
        elif (a1 - a0) * (b1 - b0) <= _SEARCH_BUDGET:
            for i, j, size in SequenceMatcher(None, a[a0:a1], b[b0:b1], autojunk=False).get_matching_blocks():
                pairs.extend((a0 + i + k, b0 + j + k) for k in range(size))
    return sorted(pairs)


def _anchors(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The longest run of items that occur once on each side, in the same order."""
    in_a, in_b = Counter(a), Counter(b)
    position = {item: j for j, item in enumerate(b) if in_b[item] == 1 and in_a[item] == 1}
    unique = [(i, position[item]) for i, item in enumerate(a) if item in position]
    tops: list[int] = []
    top_index: list[int] = []
    before: list[int] = []
    for index, (_, j) in enumerate(unique):
        pile = bisect_left(tops, j)
        before.append(top_index[pile - 1] if pile else -1)
        tops[pile : pile + 1], top_index[pile : pile + 1] = [j], [index]
    run = []
    index = top_index[-1] if top_index else -1
    while index >= 0:
        run.append(unique[index])
        index = before[index]
    return run[::-1]


def gaps(pairs: Sequence[tuple[int, int]], a_size: int, b_size: int) -> list[Change]:
    """What lies between matched *pairs*."""
    result = []
    a0 = b0 = 0
    for i, j in [*pairs, (a_size, b_size)]:
        if a0 < i or b0 < j:
            result.append(Change(a0, i, b0, j))
        a0, b0 = i + 1, j + 1
    return result


def compare(a: Sequence[str], b: Sequence[str]) -> Sequence[Change]:
    """The changes from lines *a* to lines *b*, each slid to where a reader would put it."""
    return _compare(tuple(a), tuple(b))


@lru_cache(maxsize=256)  # merging, writing and checking a file each ask for the same diff
def _compare(a: Sequence[str], b: Sequence[str]) -> Sequence[Change]:
    found = gaps(matches(a, b), len(a), len(b))
    result: list[Change] = []
    for index, change in enumerate(found):
        if change.a0 == change.a1 or change.b0 == change.b1:
            free_above = change.a0 - (result[-1].a1 if result else 0)
            free_below = (found[index + 1].a0 if index + 1 < len(found) else len(a)) - change.a1
            lines, start, end = (b, change.b0, change.b1) if change.a0 == change.a1 else (a, change.a0, change.a1)
            up, down = slack(lines, start, end, free_above, free_below)
            if result and up == free_above:
                shift = -up
            elif index + 1 < len(found) and down == free_below:
                shift = down
            else:
                shift = min(
                    range(down, -up - 1, -1),
                    key=lambda s: _boundary_cost(lines, start + s) + _boundary_cost(lines, end + s),
                )
            change = Change(*(edge + shift for edge in change))
        if result and result[-1].a1 == change.a0:
            change = Change(result[-1].a0, change.a1, result.pop().b0, change.b1)
        result.append(change)
    return result


def slack(lines: Sequence[str], start: int, end: int, free_above: int, free_below: int) -> tuple[int, int]:
    """How far up and down the block ``start:end`` can slide and still mean the same."""
    up = down = 0
    while up < free_above and lines[start - up - 1] == lines[end - up - 1]:
        up += 1
    while down < free_below and lines[start + down] == lines[end + down]:
        down += 1
    return up, down


def _boundary_cost(lines: Sequence[str], index: int) -> int:
    """How bad a place *index* is for a block to start or end: best after a blank line, before shallow code."""
    following = next((line for line in lines[index : index + 3] if line.strip()), "")
    after_blank = index == 0 or not lines[index - 1].strip()
    before_blank = index < len(lines) and not lines[index].strip()
    closes = following.lstrip().startswith((")", "]", "}", "else:", "elif ", "except", "finally:"))
    return len(indentation(following)) + 8 * closes + (1 if before_blank else 0 if after_blank else 2)


def similarity(a: File, b: File) -> float:
    """The share of the larger file's text that the two have in common."""
    if a.data == b.data:
        return 1.0
    shared = sum(len(line) * times for line, times in (Counter(a.lines) & Counter(b.lines)).items())
    return shared / max(len(a.data), len(b.data))


def find_renames(removed: Mapping[str, File], added: Mapping[str, File]) -> dict[str, str]:
    """New path to old path, for files that kept at least half of their text."""
    scores = [
        (-score, new, old)
        for old, before in removed.items()
        for new, after in added.items()
        if before.data and (score := similarity(before, after)) >= 0.5
    ]
    renames: dict[str, str] = {}
    for _, new, old in sorted(scores):
        if new not in renames and old not in renames.values():
            renames[new] = old
    return renames
