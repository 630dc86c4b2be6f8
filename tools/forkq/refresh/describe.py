"""Describing a conflict: in which function, what upstream did to it, and where the code went."""

import re
from collections.abc import Iterator

from forkq.base import syntax
from forkq.base.errors import Problem, count
from forkq.base.text import encode
from forkq.merge.files import Carried
from forkq.merge.lines import Conflict
from forkq.merge.release import Release
from forkq.patch.diff import compare


def describe_conflicts(carried: Carried, release: Release) -> Iterator[Problem]:
    if not carried.merge:
        yield from (Problem(reason, path=carried.path) for _, reason in carried.reasons)
        return
    line = 1
    for part in carried.merge.parts:
        if isinstance(part, Conflict):
            reasons = [reason for lines, reason in carried.reasons if _touch(lines, part.my_lines)]
            yield Problem(
                _joined([*_account(carried, part, release)], reasons[:1]),
                path=carried.path,
                line=line,
            )
        line += len(part.marked() if isinstance(part, Conflict) else part)


def _joined(account: list[str], reasons: list[str]) -> str:
    return "; ".join(account + [reason for reason in reasons if not any(reason in part for part in account)])


def _account(carried: Carried, conflict: Conflict, release: Release) -> Iterator[str]:
    before, after, theirs = carried.edit.before, carried.edit.after, carried.theirs
    if before is None or after is None:
        yield "upstream added a file of the same name" if before is None else "the patch removes this file"
        return
    changes = compare(conflict.base, conflict.mine)
    line = conflict.my_start + (changes[0].b0 if changes else 0) + 1
    name = syntax.owners(after.data).get(line) if carried.path.endswith(".py") else None
    old, new = (syntax.own_lines(file, name) if file and name else [] for file in (before, theirs))
    where = f"in {name}: " if name else ""
    if theirs is None:
        yield f"{where}upstream removed the file"
    elif old and not new:
        yield f"{where}upstream removed or renamed {name}"
    elif old and new:
        edits = compare(old, new)
        added, removed = sum(c.b1 - c.b0 for c in edits), sum(c.a1 - c.a0 for c in edits)
        signature = ", its signature too" if _signature(old) != _signature(new) else ""
        yield (
            f"{where}upstream changed it (+{added} -{removed} lines{signature})"
            if edits
            else f"{where}upstream moved it"
        )
    elif conflict.base != conflict.theirs:
        what = "changed" if conflict.theirs and conflict.base else "added" if conflict.theirs else "removed"
        yield f"{where}upstream {what} {count(len(conflict.theirs or conflict.base), 'line')} here"
    near = [line for c in changes for line in conflict.base[max(c.a0 - 1, 0) : c.a1 + 1]]
    if place := _whereabouts(carried, name, bool(old and not new), near, conflict, release):
        yield f"the code seems to have gone to {place}"


def _touch(a: range, b: range) -> bool:
    return a.start <= b.stop and b.start <= a.stop


def _newly_holding(release: Release, text: bytes) -> list[str]:
    paths = (path for path in release.changed_python() if text in release.tree[path].data)
    return [path for path in paths if path not in release.old or text not in release.old[path].data]


def _signature(lines: list[str]) -> str:
    return re.sub(r"[\s,]", "", re.split(r":\s*(#.*)?\n", "".join(lines))[0])


def _whereabouts(
    carried: Carried, name: str | None, lost: bool, lines: list[str], conflict: Conflict, release: Release
) -> str | None:
    """A namesake of the lost function, else the one place that newly has the longest line that the patch is about."""
    if lost and name and (homes := release.newly_defining(name.rpartition(".")[2], carried.path)) and len(homes) <= 3:
        return " or ".join(homes)
    kept = {line.strip() for line in conflict.theirs}
    probes = sorted(
        {line.strip() for line in lines if len(line.strip()) > 15} - kept, key=lambda line: (-len(line), line)
    )
    for probe in map(encode, probes[:2]):
        in_file = carried.theirs and carried.edit.before and carried.edit.before.data.count(probe) == 1
        places = [(carried.path, carried.theirs)] if in_file and carried.theirs and probe in carried.theirs.data else []
        if not places and (lost or not conflict.theirs):
            places = [(path, release.tree[path]) for path in _newly_holding(release, probe)]
        if len(places) == 1:
            path, file = places[0]
            number = file.data.count(b"\n", 0, file.data.index(probe)) + 1
            function = syntax.owners(file.data).get(number) if path.endswith(".py") else None
            if (path, function) == (carried.path, name):
                return None
            return f"{path}:{number}" + (f" ({function})" if function else "")
    return None
