"""Remembered resolutions: when the same conflict comes again, the same edit resolves it."""

import json
from dataclasses import replace
from pathlib import Path

from forkq.base.tree import Changes, Edit, File, Overlay, Tree
from forkq.merge.files import Carried
from forkq.merge.lines import has_markers, merge_lines
from forkq.queue import Queue, Writes
from forkq.queue.manifest import sha256
from forkq.refresh.carry import CarriedPatch
from forkq.refresh.state import Stop, pack, unpack

_RULE = "a remembered resolution"


def _path(queue: Queue, key: str) -> Path:
    return queue.root / ".forkq/resolutions" / f"{key}.json"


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
        files[_path(queue, key)] = json.dumps({"path": path, "before": pack(before), "after": pack(after)}).encode()
    return files


def forget(queue: Queue) -> int:
    """Remove all of them, and say how many there were."""
    paths = list(_path(queue, "").parent.glob("*.json"))
    queue.commit(dict.fromkeys(paths))
    return len(paths)


def reuse(queue: Queue, patch: CarriedPatch, tree: Tree) -> None:
    """Resolve the conflicts of *patch*, which goes on *tree*, that were resolved before."""
    for carried in patch.conflicts:
        try:
            entry = json.loads(_path(queue, conflict_key(carried)).read_bytes())
            before, after = unpack(entry["before"]), unpack(entry["after"])
            places = {name: carried.path if name == entry["path"] else name for name in before}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            continue
        current = Overlay(tree, patch.changes | {carried.path: carried.marked})
        changes: Changes = {}
        for name, path in places.items():
            old, new, now = (file.lines if file else [] for file in (before[name], after[name], current.get(path)))
            merge = merge_lines(old, new, now)
            if merge.conflicts or has_markers(merge.lines()):
                break
            changes[path] = File.of(merge.lines(), (current.get(path) or File(b"")).mode) if after[name] else None
        else:
            patch.changes |= changes
            patch.problems = [problem for problem in patch.problems if problem.path != carried.path]
            patch.proposals.pop(carried.path, None)
            done = replace(carried, status="resolved", changes=changes, rules=[_RULE], proposal=None)
            patch.files = [done if file is carried else file for file in patch.files]
            for path, file in changes.items():
                if path != carried.path and file != current.get(path):
                    _report_rewrite(patch, done, Edit(path, current.get(path), file, path))


def _report_rewrite(patch: CarriedPatch, resolved: Carried, edit: Edit) -> None:
    """List the file of *edit*, which the resolution of another file's conflict rewrote, among those of *patch*."""
    rule = f"{_RULE} of {resolved.path}"
    for index, file in enumerate(patch.files):
        if file.path == edit.path:
            status = "conflict" if file.status == "conflict" else "resolved"
            patch.files[index] = replace(file, status=status, rules=[*file.rules, rule])
            return
    patch.files.append(replace(resolved, edit=edit, path=edit.path, changes={edit.path: edit.after}, rules=[rule]))
