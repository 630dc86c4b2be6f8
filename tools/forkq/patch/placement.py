"""Finding where hunks belong when their line numbers are out of date. Only ``import`` and ``refresh`` act on it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from forkq.patch import Hunk, section_above


def fits(lines: Sequence[str], hunk: Hunk, index: int) -> bool:
    end = index + len(hunk.old)
    if index < 0 or end > len(lines) or lines[index:end] != hunk.old:
        return False
    if not hunk.old and index and not lines[index - 1].endswith("\n"):
        return False
    return end == len(lines) or not hunk.new or hunk.new[-1].endswith("\n")


def occurrences(lines: Sequence[str], hunk: Hunk) -> list[int]:
    """Every index at which *hunk* matches byte for byte. One without old lines matches only where it says."""
    if not hunk.old:
        return [hunk.old_index] if fits(lines, hunk, hunk.old_index) else []
    key = max(range(len(hunk.old)), key=lambda i: len(hunk.old[i]))
    return [i - key for i, line in enumerate(lines) if line == hunk.old[key] and fits(lines, hunk, i - key)]


def candidates(lines: Sequence[str], hunks: Sequence[Hunk]) -> list[list[int]]:
    """For each hunk, the places that the evidence leaves: one if it is certain, none if it fits nowhere.

    The evidence is, in this order: the line numbers, when every hunk fits where it says; the order of the
    hunks; the heading after ``@@``; and a neighbouring hunk that is certain and moved by just as many lines.
    """
    if all(fits(lines, hunk, hunk.old_index) for hunk in hunks):
        return [[hunk.old_index] for hunk in hunks]
    places = [occurrences(lines, hunk) for hunk in hunks]
    ordered = all(a.old_index <= b.old_index for a, b in pairwise(hunks))

    def narrow(index: int, kept: list[int]) -> bool:
        narrowed = 0 < len(kept) < len(places[index])
        if narrowed:
            places[index] = kept
        return narrowed

    def by_order(index: int) -> bool:
        above = next((places[i][0] for i in range(index - 1, -1, -1) if places[i]), -1)
        below = next((places[i][-1] for i in range(index + 1, len(hunks)) if places[i]), len(lines) + 1)
        return ordered and narrow(index, [place for place in places[index] if above < place < below])

    def by_heading(index: int) -> bool:
        heading = hunks[index].section
        return bool(heading) and narrow(index, [p for p in places[index] if _is_under(lines, p, heading)])

    def by_neighbour(index: int) -> bool:
        near = [i for i in (index - 1, index + 1) if 0 <= i < len(hunks) and len(places[i]) == 1]
        offsets = {places[i][0] - hunks[i].old_index for i in near}
        return narrow(index, [place for place in places[index] if place - hunks[index].old_index in offsets])

    while any(
        rule(index)
        for rule in (by_order, by_heading, by_neighbour)
        for index in range(len(hunks))
        if len(places[index]) > 1
    ):
        pass
    return places


def _is_under(lines: Sequence[str], index: int, heading: str) -> bool:
    """Whether *heading* is what git would print for *index*, by its default rule or its Python one."""
    definitions = (lines[i].strip() for i in range(index - 1, -1, -1))
    nearest = next((line for line in definitions if line.startswith(("def ", "async def ", "class "))), "")
    return section_above(lines, index).startswith(heading) or nearest.startswith(heading)


def moved(hunks: Sequence[Hunk], places: Sequence[int]) -> tuple[Hunk, ...]:
    """*hunks* at *places*, in file order, with both line numbers right."""
    result = []
    growth = 0
    for place, hunk in sorted(zip(places, hunks, strict=True), key=lambda pair: pair[0]):
        result.append(replace(hunk, old_index=place, new_index=place + growth))
        growth += len(hunk.new) - len(hunk.old)
    return tuple(result)


def overlap(hunks: Sequence[Hunk]) -> bool:
    """Whether, of *hunks* in file order, one changes lines that another also covers."""
    return any(a.old_index + len(a.old) - b.old_index > min(a.context[1], b.context[0]) for a, b in pairwise(hunks))


def splice(lines: Sequence[str], hunks: Sequence[Hunk]) -> list[str]:
    """*lines* with *hunks*, which fit and are in order, applied."""
    result: list[str] = []
    position = 0
    for hunk in hunks:
        leading, trailing = hunk.context
        result += lines[position : hunk.old_index + leading]
        result += hunk.new[leading : len(hunk.new) - trailing]
        position = hunk.old_index + len(hunk.old) - trailing
    return result + list(lines[position:])
