"""The three-way merge by lines. As in git, changes that touch are a conflict."""

from collections.abc import Sequence
from dataclasses import dataclass

from forkq.patch.diff import Change, compare

MARKERS = ("<<<<<<< upstream\n", "||||||| before the patch\n", "=======\n", ">>>>>>> patch\n")


@dataclass(frozen=True)
class Conflict:
    """Three versions of one stretch. *my_start* counts the lines above it in mine."""

    base: list[str]
    mine: list[str]
    theirs: list[str]
    my_start: int

    @property
    def my_lines(self) -> range:
        return range(self.my_start, self.my_start + len(self.mine))

    def marked(self) -> list[str]:
        sides = (
            [line if line.endswith("\n") else line + "\n" for line in side]
            for side in (self.theirs, self.base, self.mine)
        )
        return [line for marker, side in zip(MARKERS, (*sides, []), strict=True) for line in (marker, *side)]


@dataclass(frozen=True)
class Merge:
    parts: list[list[str] | Conflict]
    absorbed: int = 0  # changes that both sides made

    @property
    def conflicts(self) -> list[Conflict]:
        return [part for part in self.parts if isinstance(part, Conflict)]

    def lines(self) -> list[str]:
        """The result, with upstream's side of each conflict."""
        return [line for part in self.parts for line in (part.theirs if isinstance(part, Conflict) else part)]

    def marked(self) -> list[str]:
        return [line for part in self.parts for line in (part.marked() if isinstance(part, Conflict) else part)]


def merge_lines(
    base: Sequence[str], mine: Sequence[str], theirs: Sequence[str], *, labels: Sequence[Sequence[str]] = ()
) -> Merge:
    """With *labels*, which stand for the lines of the three sides in comparisons, each change of mine is a conflict."""
    old_keys, *keys = labels or (base, mine, theirs)
    changes = sorted((change, side) for side in (0, 1) for change in compare(old_keys, keys[side]))
    groups: list[list[tuple[Change, int]]] = []
    end = -1
    for change, side in changes:
        if change.a0 > end:
            groups.append([])
        groups[-1].append((change, side))
        end = max(end, change.a1)
    parts: list[list[str] | Conflict] = []
    growth = [0, 0]
    position = absorbed = 0
    for group in groups:
        start, end = group[0][0].a0, max(change.a1 for change, _ in group)
        starts = [start + grown for grown in growth]
        for change, side in group:
            growth[side] += (change.b1 - change.b0) - (change.a1 - change.a0)
        old, my, their = (
            list(base[start:end]),
            list(mine[starts[0] : end + growth[0]]),
            list(theirs[starts[1] : end + growth[1]]),
        )
        parts.append(list(base[position:start]))
        if my == old or (my == their and not labels):
            parts.append(their)
        else:
            parts.append(my if their == old and not labels else Conflict(old, my, their, starts[0]))
        absorbed += my == their
        position = end
    return Merge([*parts, list(base[position:])], absorbed)


def side_by_side(merge: Merge) -> list[str] | None:
    """The result with both sides' changes, if they only touch and do not overlap. That is a guess."""
    result: list[str] = []
    for part in merge.parts:
        if not isinstance(part, Conflict):
            result += part
            continue
        sides, position = (part.theirs, part.mine), 0
        changes = (
            (c.a0, c.a1, rank, side[c.b0 : c.b1]) for rank, side in enumerate(sides) for c in compare(part.base, side)
        )
        for start, end, _, lines in sorted(changes):
            if start < position:
                return None
            result += [*part.base[position:start], *lines]
            position = end
        result += part.base[position:]
    return result


def has_markers(lines: Sequence[str]) -> bool:
    return any(line.startswith(("<<<<<<< ", "||||||| ", ">>>>>>> ")) for line in lines)
