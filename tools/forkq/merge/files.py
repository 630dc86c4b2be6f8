"""Carrying one file's edit to the new release."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from forkq.base import syntax
from forkq.base.tree import Changes, Edit, File
from forkq.check.postcondition import Version, Violation, violations
from forkq.merge.lines import Conflict, Merge, merge_lines, side_by_side
from forkq.merge.outline import Source, shape
from forkq.merge.python import Resolution, merge_python
from forkq.merge.release import Release
from forkq.patch import make_hunks, placement
from forkq.patch.diff import similarity

_OWN_FORM = 0.6


@dataclass(frozen=True)
class Carried:
    """*changes* may reach other files than *path*, when code moved. They hold upstream's side of a conflict."""

    edit: Edit
    path: str
    status: str
    changes: Changes = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    theirs: File | None = None
    merge: Merge | None = None  # with the conflicts that are left
    reasons: list[tuple[range, str]] = field(default_factory=list)  # by lines of the patched file
    proposal: Changes | None = None

    @property
    def marked(self) -> File | None:
        """The file with conflict markers."""
        return File.of(self.merge.marked(), (self.theirs or File(b"")).mode) if self.merge else None


def carry_edit(edit: Edit, release: Release) -> Carried:
    before, after, tree = edit.before, edit.after, release.tree
    source: str | None = edit.source
    if before and edit.source not in tree:
        source = release.renamed(edit.source, before) or (release.namesake(edit.source, before) if after else None)
    theirs = tree.get(source) if source else None
    path = edit.path if edit.path != edit.source or not source else source
    carried = Carried(edit, path, "conflict", theirs=theirs)
    vacated: Changes = {source: None} if source and source != path else {}
    if edit.path != edit.source and edit.source not in tree and tree.get(edit.path) == after:
        return replace(carried, status="upstream")
    if vacated and path in tree:
        return _whole_file_conflict(replace(carried, theirs=tree[path]), "upstream now has a file of that name")
    if theirs == before and (source == edit.source or not (after and path.endswith(".py"))):
        return replace(carried, status="clean" if source == edit.source else "merged", changes=vacated | {path: after})
    if after is None or (theirs is None and edit.path != edit.source):
        if after is None and theirs is None and not (before and release.has_parts_of(edit.source, before)):
            return replace(carried, status="upstream")
        return _whole_file_conflict(carried, "upstream changed or moved the file that the patch removes or renames")
    if theirs and theirs.binary:
        return _whole_file_conflict(carried, "upstream's file is binary now")
    if before is None:
        return _added_by_both(carried, after, theirs or after, release)
    resolution = _resolve(carried, source or path, before, after, release)
    carried = replace(carried, rules=resolution.rules, reasons=resolution.reasons)
    changes, proposal = (_placed(carried, source, files) for files in (resolution.files, resolution.proposal))
    if resolution.reasons:
        merge = _conflicts(resolution.settled, after, changes.get(path) or theirs, path)
        proposed = None if resolution.proposal is None else proposal
        return replace(carried, changes=changes, merge=merge, proposal=proposed)
    if all(tree.get(name) == file for name, file in changes.items()):
        return replace(carried, status="upstream", rules=[])
    changes = {name: file for name, file in changes.items() if tree.get(name) != file}
    by_lines = merge_lines(before.lines, after.lines, theirs.lines if theirs else [])
    plain = _placed(carried, source, {source or path: File.of(by_lines.lines())})
    if not theirs or by_lines.conflicts or changes != plain:
        return replace(carried, path=path if path in changes else min(changes), status="resolved", changes=changes)
    fits = all(placement.occurrences(theirs.lines, hunk) for hunk in make_hunks(before.lines, after.lines))
    status = "clean" if fits and source == edit.source and not by_lines.absorbed else "merged"
    return replace(carried, status=status, changes=changes, rules=["already upstream"] * bool(by_lines.absorbed))


def _placed(carried: Carried, source: str | None, files: dict[str, File] | None) -> Changes:
    """*files*, with the patch's own under the name, the mode and the last line end that the two sides give it."""
    changes: Changes = dict(files or {})
    before, after, theirs = carried.edit.before, carried.edit.after, carried.theirs
    if not (before and after and theirs and source):
        return changes | {carried.path: None}
    data = (changes.pop(source, None) or theirs).data
    if b"\r\n" in before.data + theirs.data and theirs.data.count(b"\r\n") in (0, theirs.data.count(b"\n")):
        data = re.sub(rb"\r?\n", b"\r\n" if b"\r\n" in theirs.data else b"\n", data)
    ends = [file.data.endswith(b"\n") or not file.data for file in (before, after, theirs)]
    data = data if (ends[1] if ends[0] != ends[1] else ends[2]) else data.removesuffix(b"\n")
    mode = after.mode if before.mode != after.mode else theirs.mode
    return changes | {source: None} | {carried.path: File(data, mode)}


def _resolve(carried: Carried, path: str, before: File, after: File, release: Release) -> Resolution:
    theirs, moved = carried.theirs, path != carried.edit.source
    base, mine = (Source.read(carried.edit.source, file) for file in (before, after))
    upstream = Source.read(path, theirs) if theirs else None
    doubt = f"{carried.edit.source} is gone, and only its likeness points to {path}"
    with suppress(RecursionError):  # generated code can nest deeper than the merge follows
        if base and mine and (upstream or not theirs):
            certain = not (moved and upstream) or release.took_over(base, upstream)
            return merge_python(base, mine, upstream, release, "" if certain else doubt)
    everything = range(len(after.lines))
    if not theirs:
        return Resolution(reasons=[(everything, "upstream removed the file")], settled=before.lines)
    merge = merge_lines(before.lines, after.lines, theirs.lines)
    result = File.of(lines) if (lines := side_by_side(merge)) is not None else None
    faults = _violations(path, release, before, after, theirs, result) if result else []
    if result and all(_only_comments(path, conflict) for conflict in merge.conflicts):
        merge = Merge([result.lines])
    reasons = [(conflict.my_lines, "both sides changed these lines") for conflict in merge.conflicts]
    reasons += ((everything, fault.message) for fault in faults)
    reasons += [(everything, doubt)] * (moved and path.rpartition("/")[2] != carried.edit.source.rpartition("/")[2])
    if not reasons:
        return Resolution({path: File.of(merge.lines())}, ["beside upstream's comments"], settled=after.lines)
    proposal = {path: result} if result and not any(fault.fatal for fault in faults) else None
    if len(reasons) > len(merge.conflicts):
        return Resolution(reasons=reasons, settled=before.lines, proposal=proposal)
    settled = list(after.lines)
    for conflict in reversed(merge.conflicts):
        settled[conflict.my_lines.start : conflict.my_lines.stop] = conflict.base
    return Resolution({path: File.of(merge.lines())}, [], reasons, settled, proposal)


def _only_comments(path: str, conflict: Conflict) -> bool:
    """Whether upstream changed nothing but comments, in a build file or a requirements file."""
    sides = (
        [re.sub(r"(^|\s)#[^\"']*$", "", line).rstrip() for line in side] for side in (conflict.base, conflict.theirs)
    )
    return path.endswith((".txt", ".cmake", ".toml", ".in")) and len({tuple(filter(None, side)) for side in sides}) == 1


def _violations(path: str, release: Release, *files: File) -> list[Violation]:
    base, mine, theirs, result = (Version(path, file) for file in files)
    return violations(base, mine, [(theirs, result)], release.old, release.tree)


def _conflicts(settled: list[str], mine: File, theirs: File | None, path: str) -> Merge:
    """*theirs*, with a conflict wherever *mine* differs from *settled*. Lines match only within one definition."""
    if theirs is None:
        hunks = make_hunks(settled, mine.lines)
        return Merge([Conflict(hunk.old, hunk.new, [], hunk.new_index) for hunk in hunks] or [Conflict([], [], [], 0)])
    files = (File.of(settled), mine, theirs)
    owners = [syntax.owners(file.data) if path.endswith(".py") else {} for file in files]
    shared = set.intersection(*(set(table.values()) for table in owners))
    names = [{n: name for n, name in table.items() if name in shared} for table in owners]
    numbered = ((table, enumerate(file.lines, 1)) for table, file in zip(names, files, strict=True))
    labels = [[line + (line.strip() and table.get(n, "")) for n, line in lines] for table, lines in numbered]
    merge = merge_lines(*(file.lines for file in files), labels=labels)
    return merge if merge.conflicts else Merge([Conflict(settled, mine.lines, theirs.lines, 0)])


def _added_by_both(carried: Carried, mine: File, theirs: File, release: Release) -> Carried:
    trees = [syntax.parse(file.data) if carried.path.endswith(".py") else None for file in (mine, theirs)]
    alike = mine.data == theirs.data or (trees[0] and shape(trees[0]) == shape(trees[1]))
    if alike and not _violations(carried.path, release, File(b""), mine, theirs, theirs):
        return replace(carried, status="upstream")
    proposal: Changes | None = {carried.path: theirs} if similarity(mine, theirs) >= _OWN_FORM else None
    return replace(_whole_file_conflict(carried, "the two files differ"), proposal=proposal)


def _whole_file_conflict(carried: Carried, reason: str) -> Carried:
    before, after, theirs = (
        file.lines if file else [] for file in (carried.edit.before, carried.edit.after, carried.theirs)
    )
    return replace(carried, merge=Merge([Conflict(before, after, theirs, 0)]), reasons=[(range(len(after)), reason)])
