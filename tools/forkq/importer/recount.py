"""Giving every hunk the counts of the lines that it really has, where that is certain."""

import re
from dataclasses import dataclass

from forkq.base.errors import ForkqError
from forkq.base.text import split_lines
from forkq.patch import HUNK_HEADER
from forkq.patch.reader import starts_file

NOWHERE = 999_999_999  # the line number of a hunk that names none
UNSIGNED = "took lines that start with neither a space, + nor - for context"
_SIGNS = " +-\\\n"


@dataclass(frozen=True)
class Recounted:
    """*shortfall* is how many old and new lines the last hunk lacked where the text ended."""

    text: str
    shortfall: tuple[int, int] = (0, 0)


def recount(name: str, text: str, notes: list[str]) -> Recounted:
    lines = split_lines(text)
    result: list[str] = []
    shortfall = (0, 0)
    index = 0
    in_diff = False
    while index < len(lines):
        line = lines[index]
        in_diff = in_diff or starts_file(lines, index)
        if in_diff and line.startswith("@@"):
            header, body, end, shortfall = _hunk(name, lines, index, notes)
            result += [header, *body]
            index = end
            while index < len(lines) and not _is_boundary(lines, index, signature=False):
                index += 1  # a signature, a prompt or prose
        elif line.startswith("diff --git ") and lines[index + 1 : index + 2] == [line]:
            notes.append(f"left out the repeated line {index + 1}")
            index += 1
        else:
            result.append(line.rstrip(" \n") + "\n" if in_diff else line.replace("@@ -", "@@  -", 1))
            index += 1
    return Recounted("".join(result), shortfall)


def _is_boundary(lines: list[str], index: int, *, signature: bool = True) -> bool:
    line = lines[index]
    if line.rstrip() == "--":  # a mail's signature, unless it removes a line that holds one dash
        following = "".join(lines[index + 1 : index + 2])
        return signature and (
            bool(re.match(r"\d+\.\d+", following)) or (line == "-- \n" and following[:1] not in (" ", "+"))
        )
    return line.startswith(("@@", "Binary files ")) or starts_file(lines, index)


def _sizes(body: list[str]) -> tuple[int, int]:
    return sum(line[0] in " -" for line in body), sum(line[0] in " +" for line in body)


def _as_context(lines: list[str]) -> list[str]:
    return [line if line[0] in " +-\\" else " " + line for line in lines]


def _hunk(name: str, lines: list[str], start: int, notes: list[str]) -> tuple[str, list[str], int, tuple[int, int]]:
    """The right @@ line and the body of the hunk at *start*, where it ends, and its shortfall."""
    limit = next((i for i in range(start + 1, len(lines)) if _is_boundary(lines, i)), len(lines))
    region = lines[start + 1 : limit]
    regular = next((i for i, line in enumerate(region) if line[0] not in _SIGNS), len(region))
    match = HUNK_HEADER.match(lines[start])
    stated = (int(match[2] or 1), int(match[4] or 1)) if match else None
    counted = _counted_end(_as_context(region), stated) if stated else None
    where = f"the hunk at line {start + 1}"
    extra = region[counted:regular] if counted is not None else []
    if counted is not None and not any(line[0] in "+-" for line in extra) and _is_whole(region, counted, regular):
        size = counted
        notes += ["restored the space of blank context lines"] * ("\n" in region[:size])
        notes += [UNSIGNED] * (size > regular)
    elif extra[:1] == ["\n"] and (limit == len(lines) or regular < len(region)):
        raise ForkqError(
            f"{name}: it is ambiguous whether the lines after line {start + 1 + (counted or 0)} belong to {where}",
            "Remove them, or correct the counts in its @@ line.",
        )
    elif not _is_whole(region, regular, regular):
        raise ForkqError(
            f"{name}: line {start + regular + 2}, inside a hunk, starts with neither a space, + nor -",
            "A terminal or a mail program may have wrapped a long line. Join it, or get the raw patch.",
        )
    else:
        size = regular
        while size and region[size - 1] == "\n":
            size -= 1
    body = _as_context(region[:size])
    old, new = _sizes(body)
    shortfall = (0, 0)
    if stated is None:
        notes.append(f"{where} has no line numbers")
    elif stated != (old, new):
        notes.append(f"recounted {where}: {old} old and {new} new lines, not {stated[0]} and {stated[1]}")
        if limit == len(lines) and old <= stated[0] and new <= stated[1]:
            shortfall = (stated[0] - old, stated[1] - new)
    if not any(line[0] in "+-" for line in body) and (shortfall != (0, 0) or not body):
        raise cut_off(name)
    first = (int(match[1]), int(match[3])) if match else (NOWHERE if old else 0, NOWHERE)
    section = lines[start][match.end() :] if match else "\n"
    return f"@@ -{first[0]},{old} +{first[1]},{new} @@{section}", body, start + 1 + size, shortfall


def _counted_end(body: list[str], stated: tuple[int, int]) -> int | None:
    """After how many lines the stated counts are met exactly, if ever."""
    old = new = 0
    for index, line in enumerate([*body, "."]):
        if (old, new) == stated and line[0] != "\\":
            return index
        old, new = old + (line[0] in " -"), new + (line[0] in " +")
    return None


def _is_whole(region: list[str], end: int, regular: int) -> bool:
    """Whether a hunk can end at a line without a sign. Changed lines right after it mean that it was wrapped."""
    rest = region[max(end, regular) :]
    close = rest[: rest.index("\n")] if "\n" in rest else rest
    after_blank = regular >= end and region[regular - 1 : regular] == ["\n"]
    return after_blank or not any(line[0] in "+-" and not line.startswith(("---", "+++", "-- ")) for line in close)


def cut_off(name: str) -> ForkqError:
    return ForkqError(
        f"{name} is cut off (truncated): its last hunk has fewer lines than its @@ line says",
        "Get the whole patch again. If it is whole, correct those counts.",
    )
