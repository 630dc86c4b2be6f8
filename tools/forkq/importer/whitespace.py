"""Hunks whose whitespace was damaged on the way: trimmed, padded, or with tabs turned into spaces."""

import html
from dataclasses import replace

from forkq.base.text import indentation
from forkq.patch import Hunk, placement


def restore_whitespace(lines: list[str], hunk: Hunk, notes: list[str]) -> Hunk:
    """*hunk* with the whitespace of the file's *lines*, if that makes it fit; else unchanged."""
    if not hunk.old or placement.occurrences(lines, hunk):
        return hunk
    bare = [line.strip() for line in lines]
    for attempt, note in ((hunk, "restored whitespace"), (_unescaped(hunk), "decoded HTML entities")):
        wanted = [line.strip() for line in attempt.old]
        places = [
            i
            for i in range(len(lines) - len(wanted) + 1)
            if bare[i] == wanted[0] and bare[i : i + len(wanted)] == wanted
        ]
        if len(restored := {_restored(attempt, lines[i : i + len(wanted)]) for i in places} - {None}) == 1:
            notes.append(f"{note} in the hunk at line {hunk.source_line + 1}")
            return restored.pop() or hunk
    return hunk


def _unescaped(hunk: Hunk) -> Hunk:
    return replace(hunk, lines=tuple(map(html.unescape, hunk.lines)))


def _restored(hunk: Hunk, actual: list[str]) -> Hunk | None:
    """*hunk* with the whitespace of *actual*. None if copying cannot explain the difference in indentation."""
    old = [line for line in hunk.lines if line[0] != "+"]
    tabs: dict[str, str] = {}
    for line, real in zip(old, actual, strict=True):
        have, want = indentation(line[1:]), indentation(real)
        lost_its_sign = line[0] == " " and " " + have == want
        if (
            real.strip()
            and have != want
            and not lost_its_sign
            and ("\t" not in want or tabs.setdefault(have, want) != want)
        ):
            return None
    padded = any(
        line.endswith(" \n") and line.strip() and not real.endswith(" \n")
        for line, real in zip(old, actual, strict=True)
    )
    ending = "\r\n" if actual[0].endswith("\r\n") else "\n"
    remaining = iter(actual)
    result = []
    for line in hunk.lines:
        if line[0] != "+":
            result.append(line[0] + next(remaining))
            continue
        text, have = line[1:], indentation(line[1:])
        if tabs and have and text.strip():
            if have not in tabs:
                return None
            text = tabs[have] + text[len(have) :]
        if text.endswith("\n"):
            text = text.rstrip(" \r\n" if padded else "\r\n") + ending
        result.append("+" + text)
    if not actual[-1].endswith("\n") and result[-1][0] == "+" and " " + actual[-1] in result:
        return None  # the file lacks its last line feed, and the hunk appends without knowing
    return replace(hunk, lines=tuple(result))
