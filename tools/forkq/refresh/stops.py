"""The git checkout in which a person finishes a patch that conflicts or is broken."""

import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.text import decode
from forkq.base.transaction import STAGED
from forkq.base.tree import Changes, File, read_file
from forkq.merge.lines import has_markers, merge_lines
from forkq.outputs import checkout as checkouts
from forkq.outputs.checkout import Checkout
from forkq.patch import edits_between, write_patch
from forkq.patch.diff import compare
from forkq.queue import Queue
from forkq.queue.apply import Stack
from forkq.refresh.carry import CarriedPatch
from forkq.refresh.memory import conflict_key
from forkq.refresh.saving import changed_lines, save
from forkq.refresh.state import Stop, pack, unpack
from forkq.upstream import Upstream

_CACHE = re.compile(r"(^|/)\.\w+_cache/")
_MERGE_MESSAGE = ".git/MERGE_MSG"  # git removes it on a reset, a stash, a forced checkout or a commit


def folder_of(queue: Queue) -> Path:
    return queue.root / "checkouts/refresh"


def discard(queue: Queue) -> None:
    """Remove the checkout. It is renamed first, so that a kill never leaves half of one."""
    folder = folder_of(queue)
    doomed = folder.with_name(f".{folder.name}{STAGED}")
    shutil.rmtree(doomed, ignore_errors=True)
    if Checkout.exists(folder):
        folder.replace(doomed)
        shutil.rmtree(doomed)


def show(queue: Queue, stack: Stack, patch: CarriedPatch, digest: str) -> Stop:
    """Check out *stack*, with *patch* uncommitted on top and its conflicts marked as git marks them."""
    folder = folder_of(queue)
    if not Checkout.exists(folder):
        checkouts.create(folder, stack.upstream, queue.root / "kernels")
    conflicts = [carried for carried in patch.conflicts if carried.merge]
    shown = patch.changes | {carried.path: carried.marked for carried in conflicts}
    with Checkout.open(folder) as checkout:
        leftovers = dict.fromkeys(_new_files(checkout, stack.upstream))
        checkout.move(stack, "", {path: stack.tree.get(path) for path in leftovers} | shown)
        checkout.git.stage(list(shown))
        checkout.git.mark_unmerged({c.path: (c.edit.before, c.theirs, c.edit.after) for c in conflicts})
    (folder / _MERGE_MESSAGE).write_text("")
    keys = {carried.path: conflict_key(carried) for carried in conflicts}
    proposed = (carried for carried in patch.files if carried.path in patch.proposals)
    proposals = {carried.path: pack(carried.proposal) for carried in proposed if carried.proposal}
    return Stop(patch.name, digest, checkout.state.head, pack(shown), keys, proposals, changed_lines(patch.step.patch))


def _new_files(checkout: Checkout, upstream: Upstream) -> list[str]:
    """Untracked files that a wheel could ship. A person's notes beside the package are not part of a patch."""
    return [path for path in checkout.untracked() if not upstream.obstacle(path, new=True)]


def save_others(queue: Queue, stop: Stop, what: str, taken: Collection[str] = ()) -> list[str]:
    """Save what a person edited or added in the checkout, apart from the paths *taken*. Gives the notes."""
    folder, shown = folder_of(queue), unpack(stop.shown)
    if not Checkout.exists(folder):
        return []
    with Checkout.open(folder) as checkout:
        # Not --exclude-standard: upstream's own .gitignore may hide a person's file.
        untracked = checkout.git.run("ls-files", "--others", "-z", "--exclude-from=.git/info/exclude")
        paths = sorted({*checkout.git.modified(stop.commit), *decode(untracked).split("\0")} - set(taken))
    files = {path: read_file(folder / path) for path in paths if (folder / path).is_file() and not _CACHE.search(path)}
    return save(queue, what, {path: file.data for path, file in files.items() if file != shown.get(path)})


def was_reset(queue: Queue, stop: Stop) -> bool:
    """Whether git shows neither an edit nor a conflict, as after ``git reset --hard`` or ``git stash``."""
    with Checkout.open(folder_of(queue)) as checkout:
        head = checkout.git.resolve("HEAD")
        if head != stop.commit and checkout.is_ancestor("HEAD", stop.commit):
            raise Unresolved(
                f"{checkout.folder} was moved back to a commit that lacks the patches before {stop.patch}",
                f"Run `git reset --keep {stop.commit[:12]}` there, then `forkq refresh --continue`.",
            )
        return not checkout.git.modified(stop.commit)


def read(queue: Queue, stop: Stop, upstream: Upstream, *, accept: bool) -> tuple[Changes, Changes]:
    """The files that differ from the stop's commit, as they are there and as the person left them."""
    folder = folder_of(queue)
    with Checkout.open(folder) as checkout:
        modified = checkout.git.modified(stop.commit)
        shippable = (path for path in modified if path in upstream.tree or not upstream.obstacle(path, new=True))
        paths = sorted({*shippable, *_new_files(checkout, upstream), *stop.shown})
        proposed = [path for changes in stop.proposals.values() for path in changes] if accept else []
        before = checkout.git.files(stop.commit, [*paths, *proposed])
    after: Changes = {path: read_file(folder / path) if (folder / path).is_file() else None for path in before}
    if accept:
        _accept(stop, before, after)
    after |= {path: None for path in stop.keys if (file := after[path]) and not file.data.strip()}
    _require_resolved(folder, stop, before, after)
    _require_no_reset_loss(folder, stop, before, after)
    return before, after


def _accept(stop: Stop, before: Changes, after: Changes) -> None:
    """Take the proposal for each file that is still as it was shown."""
    shown = unpack(stop.shown)
    for conflicted, proposal in stop.proposals.items():
        if after[conflicted] != shown[conflicted]:
            continue
        for path, proposed in unpack(proposal).items():
            start, now = shown.get(path, before[path]), after[path]
            if now == start or not (proposed and start and now):
                after[path] = proposed and File(proposed.data, (now or proposed).mode)
            elif (merge := merge_lines(start.lines, proposed.lines, now.lines)).conflicts:
                raise ForkqError(
                    f"the proposal for {conflicted} clashes with your edits of {path}", "Resolve it by hand."
                )
            else:
                after[path] = File.of(merge.lines(), now.mode)


def _require_resolved(folder: Path, stop: Stop, before: Changes, after: Changes) -> None:
    edits = edits_between({path: file for path, file in before.items() if file}, after)
    write_patch("", edits)  # refuses what no patch can hold, while the person can still mend it
    marked = (edit for edit in edits if edit.after and has_markers(edit.after.lines))
    if paths := [edit.path for edit in marked if not (edit.before and has_markers(edit.before.lines))]:
        accept = " --accept takes the proposals." if stop.proposals.keys() & set(paths) else ""
        raise Unresolved(
            f"{stop.patch} still has conflict markers in {', '.join(paths)}",
            f"Resolve them in {folder}, and run `forkq refresh --continue`.{accept}",
        )


def _require_no_reset_loss(folder: Path, stop: Stop, before: Changes, after: Changes) -> None:
    """Stop once if git may have discarded hunks wholesale. Those that a person removes one by one are meant to go."""
    if (folder / _MERGE_MESSAGE).exists() or not (lost := list(_lost_hunks(unpack(stop.shown), before, after))):
        return
    (folder / _MERGE_MESSAGE).write_text("")
    raise Unresolved(
        f"the checkout has lost hunks of {stop.patch}, as after `git reset --hard`: {', '.join(lost)}",
        f"To have the patch shown again, run `git reset {stop.commit[:12]} && git stash` in {folder}, then "
        "`forkq refresh --continue`. To go on without these hunks, just run `forkq refresh --continue` again.",
    )


def _lost_hunks(shown: Changes, before: Changes, after: Changes) -> Iterator[str]:
    """The places that were *shown* changed, and that are as *before* the patch now."""
    for path, file in shown.items():
        old, new = before[path], after[path]
        if file != old == new:
            yield path
        elif file and old and new:
            edits = compare(old.lines, new.lines)
            for hunk in compare(old.lines, file.lines):
                if not any(edit.a0 <= hunk.a1 and hunk.a0 <= edit.a1 for edit in edits):
                    yield f"{path}:{hunk.a0 + 1}"


class Unresolved(ForkqError):
    status = 3
