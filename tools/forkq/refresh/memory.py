"""Remembered resolutions: when the same conflict comes again, the same edit resolves it."""

import json
from dataclasses import replace
from pathlib import Path

from forkq.base.errors import Problem
from forkq.base.tree import Changes, Edit, File, Overlay, Tree, is_inside
from forkq.merge.files import Carried
from forkq.merge.lines import has_markers, merge_lines
from forkq.patch import make_hunks
from forkq.queue import Queue, Writes
from forkq.queue.manifest import sha256
from forkq.refresh.carry import CarriedPatch
from forkq.refresh.state import Stop, pack, unpack

_RULE = "a remembered resolution"


def _folders(queue: Queue) -> tuple[Path, Path]:
    """Where resolutions are written, to be committed, and where forkq 0.1.0 kept them."""
    return queue.root / "resolutions", queue.root / ".forkq/resolutions"


def conflict_key(carried: Carried) -> str:
    """Depends on the three sides of each conflict, not on where they are."""
    sides = [(c.base, c.mine, c.theirs) for c in carried.merge.conflicts] if carried.merge else []
    return sha256(json.dumps([carried.path.rpartition("/")[2], sides]).encode())[:32]


def remember(queue: Queue, stop: Stop, shown: Tree, resolved: Changes) -> Writes:
    """For each conflict, the edits of its file and of the files without one: code may have moved there."""
    edited = [path for path, file in resolved.items() if file != shown.get(path) and path not in stop.keys]
    files: Writes = {}
    for path, key in stop.keys.items():
        before, after = (
            {name: side.get(name) for name in (path, *edited)} for side in (shown, Overlay(shown, resolved))
        )
        entry = {"path": path, "before": pack(before), "after": pack(after)}
        files[_folders(queue)[0] / f"{key}.json"] = json.dumps(entry).encode() + b"\n"
    return files


def forget(queue: Queue) -> int:
    """Remove all of them, and say how many there were."""
    paths = [path for folder in _folders(queue) for path in folder.glob("*.json")]
    queue.commit(dict.fromkeys(paths))
    return len(paths)


def reuse(queue: Queue, patch: CarriedPatch, tree: Tree) -> None:
    """Resolve the conflicts of *patch*, which goes on *tree*, that were resolved before."""
    for carried in patch.conflicts:
        for folder in _folders(queue):
            if _reuse(folder / f"{conflict_key(carried)}.json", carried, patch, tree):
                break
        else:
            _reuse_by_lines(_folders(queue)[1], carried, patch, tree)


def _reuse_by_lines(folder: Path, carried: Carried, patch: CarriedPatch, tree: Tree) -> None:
    """forkq 0.1.0 marked the conflicts of a merge by lines. Its resolution holds if it was made in this very file."""
    sides = (carried.edit.before, carried.edit.after, carried.theirs)
    by_lines = replace(carried, merge=merge_lines(*(file.lines if file else [] for file in sides)))
    _reuse(folder / f"{conflict_key(by_lines)}.json", carried, patch, tree, by_lines.marked)


def _reuse(stored: Path, carried: Carried, patch: CarriedPatch, tree: Tree, shown: File | None = None) -> bool:
    try:
        entry = json.loads(stored.read_bytes())
        before, after = unpack(entry["before"]), unpack(entry["after"])
        sides = {carried.path if name == entry["path"] else name: (before[name], after[name]) for name in before}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return False
    if shown and sides.get(carried.path, [None])[0] != shown:
        return False
    current = Overlay(tree, patch.changes | {carried.path: shown or carried.marked})
    changes: Changes = {}
    for path, (old, new) in sides.items():
        merge = merge_lines(*(file.lines if file else [] for file in (old, new, current.get(path))))
        if is_inside(path) and not merge.conflicts and not has_markers(merge.lines()):
            changes[path] = File.of(merge.lines(), (current.get(path) or File(b"")).mode) if new else None
    if carried.path not in changes:
        return False
    patch.changes |= changes
    patch.problems = [problem for problem in patch.problems if problem.path != carried.path]
    patch.proposals.pop(carried.path, None)
    done = replace(carried, status="resolved", changes=changes, rules=[_RULE], proposal=None)
    patch.files = [done if file is carried else file for file in patch.files]
    for path, file in changes.items():
        if path != carried.path and file != current.get(path):
            _report_rewrite(patch, done, Edit(path, current.get(path), file, path))
    for path in sorted(sides.keys() - changes.keys()):  # the resolution may have moved code there
        message = f"{_RULE} of {carried.path} also edited this file, and that edit no longer fits"
        then, now = (file.lines if file else [] for file in sides[path])
        lines = "".join(map(str, make_hunks(then, now)))
        patch.problems.append(
            Problem(message, patch.name, path, hint=f"Make it by hand, if it is still needed:\n{lines}")
        )
    return True


def _report_rewrite(patch: CarriedPatch, resolved: Carried, edit: Edit) -> None:
    """List the file of *edit*, which the resolution of another file's conflict rewrote, among those of *patch*."""
    rule = f"{_RULE} of {resolved.path}"
    for index, file in enumerate(patch.files):
        if file.path == edit.path:
            status = "conflict" if file.status == "conflict" else "resolved"
            patch.files[index] = replace(file, status=status, rules=[*file.rules, rule])
            return
    patch.files.append(replace(resolved, edit=edit, path=edit.path, changes={edit.path: edit.after}, rules=[rule]))
