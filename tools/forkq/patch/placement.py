"""Finding where hunks belong when their line numbers are out of date. Only ``import`` and ``refresh`` act on it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from forkq.base.text import indentation
from forkq.patch import Hunk, section_above

_DEFINITION = re.compile(r"\s*(?:async def|def|class) +(\w+)")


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

    The evidence is, in this order: the line numbers, when every hunk fits where it says and no heading (the text after
    ``@@``) points to another match; the order of the hunks; the heading; and a neighbouring hunk that is certain and
    moved by just as many lines. Before acting on a place, ask ``doubt``.
    """
    if all(fits(lines, hunk, hunk.old_index) and not _heading_points_elsewhere(lines, hunk) for hunk in hunks):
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


def _heading_points_elsewhere(lines: Sequence[str], hunk: Hunk) -> bool:
    if not _DEFINITION.match(hunk.section) or _is_under(lines, hunk.old_index, hunk.section):
        return False
    return any(_is_under(lines, place, hunk.section) for place in occurrences(lines, hunk))


def _is_under(lines: Sequence[str], index: int, heading: str) -> bool:
    """Whether *heading* is what git would print for *index*, or names a function or class around it."""
    named = _DEFINITION.match(heading)
    if not named:
        return section_above(lines, index).startswith(heading)
    cut_short = named.end() == len(heading)  # diff and git limit a heading's length
    return any(name.startswith(named[1]) if cut_short else name == named[1] for name in _definitions(lines, index))


def _definitions(lines: Sequence[str], index: int) -> list[str]:
    """The name of the nearest function or class above *index*, then those of the ones that hold it."""
    names: list[str] = []
    depth = None
    for line in reversed(lines[:index]):
        if (match := _DEFINITION.match(line)) and (depth is None or len(indentation(line)) < depth):
            names.append(match[1])
            if not (depth := len(indentation(line))):
                break
    return names


def doubt(lines: Sequence[str], hunk: Hunk, stated: int | None, *, shifted: bool = False) -> str | None:
    """Why *hunk*, which fits at its ``old_index``, may have been placed in code that only looks like its own.

    *stated* is the index that it named. With *shifted*, lines may have come or gone above it since, so that a match at
    that very index proves nothing.
    """
    index, heading = hunk.old_index, hunk.section
    names_itself = any(_DEFINITION.match(line) and not indentation(line) for line in hunk.old[: hunk.context[0] + 1])
    if _DEFINITION.match(heading) and not names_itself and not _is_under(lines, index, heading):
        found = ".".join(reversed(_definitions(lines, index))) or "no function or class"
        return f"it matches in {found}, but its @@ line says `{heading}`"

    def is_rival(place: int) -> bool:
        return place != index and (not _DEFINITION.match(heading) or _is_under(lines, place, heading))

    if stated == index and shifted and (twin := next(filter(is_rival, occurrences(lines, hunk)), None)) is not None:
        return f"it also matches at line {twin + 1}, and its line number may be out of date"
    if stated is not None and (near := next(filter(is_rival, _near_matches(lines, hunk, stated)), None)) is not None:
        return f"it names line {stated + 1}, and the code at line {near + 1} is closer and nearly matches too"
    return None


def look_alike(base: Sequence[str], meant: Hunk, lines: Sequence[str], placed: Hunk) -> str | None:
    """Why *placed*, in *lines*, is in another definition of *base* than the one for which *meant* was made there."""
    wanted = _definitions(base, meant.old_index + meant.context[0])
    found = _definitions(lines, placed.old_index + placed.context[0])
    in_base = (_definitions(base, index + 1) for index, line in enumerate(base) if _DEFINITION.match(line))
    if wanted and found != wanted and found in in_base:
        return f"it matches in {'.'.join(reversed(found))}, but was made for {'.'.join(reversed(wanted))}"
    return None


def _near_matches(lines: Sequence[str], hunk: Hunk, stated: int) -> Iterator[int]:
    """The places, closer to *stated* than *hunk* is, that lack only a line or two of it: its code, edited."""
    wanted = {line for line in hunk.old if re.search(r"\w", line)}
    size, distance = len(hunk.old) + 2, abs(hunk.old_index - stated)
    for place in range(max(stated - distance + 1, 0), min(stated + distance, len(lines))):
        if len(wanted) >= 3 and lines[place] in wanted and not -size < place - hunk.old_index < len(hunk.old):
            found = len(wanted.intersection(lines[place : place + size]))
            is_near = found >= len(wanted) - 2 and 3 * found >= 2 * len(wanted)
            if is_near and not any(fits(lines, hunk, other) for other in range(place - size, place + size)):
                yield place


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
