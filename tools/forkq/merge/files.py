"""Carrying one file's edit to the new release."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

from forkq.base import syntax
from forkq.base.tree import Changes, Edit, File
from forkq.merge import suspicions, text
from forkq.merge.lines import Conflict, Merge, merge_lines
from forkq.merge.outline import Source, shape
from forkq.merge.plan import Plan
from forkq.merge.python import Resolution, resolve
from forkq.merge.release import Release
from forkq.patch import make_hunks, placement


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
    source = edit.source if before is None or edit.source in tree else release.renamed(edit.source, before)
    theirs = tree.get(source) if source else None
    path = edit.path if edit.path != edit.source or not source else source
    carried = Carried(edit, path, "conflict", theirs=theirs)
    vacated: Changes = {source: None} if source and source != path else {}
    if theirs is None and edit.path != edit.source and tree.get(path) == after:
        return replace(carried, status="upstream")
    if vacated and path in tree:
        return _whole_file_conflict(replace(carried, theirs=tree[path]), "upstream now has a file of that name")
    if theirs == before:
        return replace(carried, status="clean" if source == edit.source else "merged", changes=vacated | {path: after})
    if after is None:
        gone = replace(carried, status="upstream")
        return _whole_file_conflict(carried, "upstream changed the file that the patch removes") if theirs else gone
    if theirs is None:
        return _without_file(carried, release)
    if theirs.binary:
        return _whole_file_conflict(carried, "upstream's file is binary now")
    carried = _merge(carried, before or File(b""), after, theirs, release)
    if carried.status != "conflict" and before:
        carried = _second_look(carried, before, after, theirs, release)
    mode = after.mode if before and before.mode != after.mode else theirs.mode
    changes = vacated | carried.changes | {path: File((carried.changes.get(path) or theirs).data, mode)}
    if carried.status != "conflict" and all(tree.get(name) == file for name, file in changes.items()):
        return replace(carried, status="upstream", changes={})
    if carried.status == "resolved" and tree.get(path) == changes[path]:  # all of it went elsewhere
        del changes[path]
        carried = replace(carried, path=min(changes))
    moved = carried.status == "clean" and source != edit.source
    return replace(carried, changes=changes, status="merged" if moved else carried.status)


def _second_look(carried: Carried, before: File, after: File, theirs: File, release: Release) -> Carried:
    """*carried* has no conflict, but holds lines that were merged without being understood."""
    path, result = carried.path, carried.changes.get(carried.path) or theirs
    python = path.endswith(".py")
    if python and suspicions.may_have_slipped(before, after, theirs):
        whole = _resolve(carried, before.lines, after, theirs, release)
        files = whole.files or {}
        if whole.certain and shape(syntax.parse(files.get(path, theirs).data)) != shape(syntax.parse(result.data)):
            return replace(carried, status="resolved", changes={**files}, rules=whole.rules)
    if (merge := suspicions.doubled(before, after, theirs, result, python=python)).conflicts:
        return _doubted(carried, merge, "upstream added the same lines elsewhere")
    backport = python and suspicions.may_share_a_change(before, after, theirs)  # which spares most files a parse
    if backport and (merge := suspicions.edited_again(before, after, theirs, result)).conflicts:
        return _doubted(carried, merge, "upstream's function is the patched one already")
    return carried


def _doubted(carried: Carried, merge: Merge, reason: str) -> Carried:
    """A conflict after all, which proposes upstream's side."""
    changes = carried.changes | {carried.path: File.of(merge.lines())}
    reasons = [(conflict.my_lines, reason) for conflict in merge.conflicts]
    return replace(carried, status="conflict", changes=changes, merge=merge, reasons=reasons, proposal=changes)


def _whole_file_conflict(carried: Carried, reason: str) -> Carried:
    before, after, theirs = (
        file.lines if file else [] for file in (carried.edit.before, carried.edit.after, carried.theirs)
    )
    return replace(carried, merge=Merge([Conflict(before, after, theirs, 0)]), reasons=[(range(len(after)), reason)])


def _without_file(carried: Carried, release: Release) -> Carried:
    """The file is gone, but its functions may live on elsewhere."""
    before, after = carried.edit.before, carried.edit.after
    assert before and after
    resolution = _resolve(carried, before.lines, after, None, release)
    if resolution.files and not resolution.trouble:
        return replace(
            carried, path=min(resolution.files), status="resolved", changes={**resolution.files}, rules=resolution.rules
        )
    if resolution.files is None and (heir := release.heir(carried.path, before)):
        there = _merge(
            replace(carried, path=heir, theirs=release.tree[heir]), before, after, release.tree[heir], release
        )
        if there.status == "conflict":
            return there
        resolution.files = {path: file for path, file in there.changes.items() if file}
    parts: list[list[str] | Conflict] = [
        Conflict(hunk.old, hunk.new, [], hunk.new_index) for hunk in make_hunks(before.lines, after.lines)
    ]
    proposal: Changes | None = {**resolution.files, carried.path: None} if resolution.files else None
    return replace(
        carried, merge=Merge(parts or [Conflict([], [], [], 0)]), reasons=resolution.trouble, proposal=proposal
    )


def _merge(carried: Carried, before: File, after: File, theirs: File, release: Release) -> Carried:
    path = carried.path
    merge = merge_lines(before.lines, after.lines, theirs.lines)
    merged = File.of(merge.lines())
    if (merge.conflicts or merged.data != theirs.data) and suspicions.may_be_absorbed(before, after, theirs):
        whole = _resolve(carried, before.lines, after, theirs, release)
        if whole.certain and "already upstream" in whole.rules:
            return replace(carried, status="resolved", changes={**(whole.files or {})}, rules=whole.rules)
    if not merge.conflicts:
        untouched = all(placement.occurrences(theirs.lines, hunk) for hunk in make_hunks(before.lines, after.lines))
        rules = ["already upstream"] * bool(merge.absorbed)
        return replace(
            carried, status="clean" if untouched and not rules else "merged", changes={path: merged}, rules=rules
        )
    if not path.endswith((".py", ".pyi")):
        return _merge_text(carried, merge)
    resolution = _resolve(carried, _reverted(after, merge.conflicts), after, merged, release)
    unparsed = resolution.files is None and not resolution.trouble  # part of the patch alone is not valid Python
    if unparsed or (resolution.files or {}).keys() - {path}:  # or code moved, and its imports and helpers should follow
        whole = _resolve(carried, before.lines, after, theirs, release)
        if whole.certain:
            return replace(carried, status="resolved", changes={**(whole.files or {})}, rules=whole.rules)
        resolution = whole if unparsed else resolution
    proposal: Changes | None = None if resolution.files is None else {path: merged, **resolution.files}
    if proposal and resolution.certain:
        return replace(carried, status="resolved", changes=proposal, rules=resolution.rules)
    carried = replace(carried, changes={path: merged}, merge=merge, reasons=resolution.trouble, proposal=proposal)
    return _settle_the_rest(carried, merge, after, release) if resolution.trouble else carried


def _settle_the_rest(carried: Carried, merge: Merge, after: File, release: Release) -> Carried:
    """Resolve the conflicts that gave no trouble, so that a person sees only the others."""
    stuck = [c for c in merge.conflicts if any(touches(c.my_lines, lines) for lines, _ in carried.reasons)]
    easy = [conflict for conflict in merge.conflicts if conflict not in stuck]
    if not easy or not stuck:
        return carried
    resolution = _resolve(carried, _reverted(after, easy), after, File.of(merge.lines()), release)
    if resolution.trouble or not resolution.files or resolution.files.keys() != {carried.path}:
        return carried
    rest = merge_lines(_reverted(after, stuck), after.lines, resolution.files[carried.path].lines)
    if len(rest.conflicts) < len(stuck) or rest.lines() != resolution.files[carried.path].lines:
        return carried
    return replace(carried, changes={**resolution.files}, merge=rest, rules=resolution.rules)


def _merge_text(carried: Carried, merge: Merge) -> Carried:
    parts, rules = list(merge.parts), []
    for index, part in enumerate(parts):
        if isinstance(part, Conflict) and (settled := text.settle(carried.path, part)):
            parts[index] = settled[0]
            rules.append(settled[1])
    rest = Merge(parts)
    carried = replace(carried, changes={carried.path: File.of(rest.lines())}, rules=list(dict.fromkeys(rules)))
    if not rest.conflicts:
        return replace(carried, status="resolved")
    likely = Merge([text.side_by_side(part) or part if isinstance(part, Conflict) else part for part in parts])
    return replace(carried, merge=rest, proposal=None if likely.conflicts else {carried.path: File.of(likely.lines())})


def _resolve(carried: Carried, base: list[str], mine: File, theirs: File | None, release: Release) -> Resolution:
    """*base* and *theirs* may hold the parts of the patch that merged by their lines already."""
    path = carried.path
    old, new = Source.read(path, File.of(base)), Source.read(path, mine)
    upstream = Source.read(path, theirs) if theirs else None
    usable = (
        old
        and new
        and (upstream or not theirs)
        and all(s.root.children or not s.root.body for s in (old, new, upstream) if s)
    )
    with suppress(RecursionError):  # generated code can nest deeper than these rules follow
        if usable and old and new:
            return resolve(Plan(old, new, upstream, release, carried.edit.before or File(b"")))
    return Resolution()


def _reverted(mine: File, conflicts: Collection[Conflict]) -> list[str]:
    """The patched file without the changes in *conflicts*."""
    lines = list(mine.lines)
    for conflict in reversed(list(conflicts)):
        lines[conflict.my_lines.start : conflict.my_lines.stop] = conflict.base
    return lines


def touches(a: range, b: range) -> bool:
    return a.start <= b.stop and b.start <= a.stop
