"""Which file diffs of a commit can become part of a patch. Every other one is named."""

from dataclasses import dataclass, field, replace

from forkq.base.errors import ForkqError, Problem, count
from forkq.base.tree import LINK, is_litter
from forkq.importer.parsing import Parsed
from forkq.patch import FileDiff, make_hunks
from forkq.patch.reader import in_applying_order
from forkq.queue.apply import Stack
from forkq.upstream import Obstacle

_KEEP_GOING = "Add --keep-going to import the rest without it."


@dataclass(frozen=True)
class Omissions:
    """What may be left out although it changes the product: *native* sources, and files that no patch can hold.

    *paths* gathers the latter. They now differ from git's, so a later commit's diff of them is left out as well.
    """

    native: bool = False
    unsupported: bool = False
    paths: set[str] = field(default_factory=set)


def select(parsed: Parsed, stack: Stack, notes: list[str], allowed: Omissions) -> list[FileDiff]:
    """The diffs that can apply to this pin, in the order to apply them. Tests and docs are left out."""
    kept: list[FileDiff] = []
    refused, omitted = [], []

    def omit(path: str, cause: str, hint: str, permitted: bool) -> None:
        if permitted:
            notes.append(f"left out {path}: {cause}")
        else:
            refused.append(Problem(cause, parsed.patch.name, path, hint=hint))

    def is_reachable(path: str, *, new: bool) -> bool:
        obstacle = _obstacle(path, stack, new=new)
        if path not in stack.tree and (is_litter(path) or is_litter(f"{path}/")):
            omit(path, "a backup or cache", "", True)
        elif obstacle is None:
            return True
        else:
            advice = f". {obstacle.hint}" if obstacle.kind == "requirements" and allowed.native else ""
            hint = f"{obstacle.hint} Add --drop-native to import the rest without it."
            omit(path, obstacle.cause + advice, hint, allowed.native or obstacle.kind == "unshipped")
        return False

    for path in parsed.contentless:
        if is_reachable(path, new=True):
            hint = f"For a text file, make the diff again with `diff -ruN`. {_KEEP_GOING}"
            omit(path, "the diff only mentions this file, without its content", hint, allowed.unsupported)
    for diff in in_applying_order(parsed.patch.files):
        if not is_reachable(diff.path, new=diff.new not in (None, diff.old)):
            if not (diff.renamed and diff.old in stack.tree):
                continue
            notes.append(f"{diff.old} moves out of the package, so the patch removes it")
            diff = _spelled_out(FileDiff(diff.old, None), stack)
        paths = [path for path in dict.fromkeys([diff.new, None if diff.copy else diff.old]) if path]
        if problem := _unsupported(diff, stack, allowed.paths):
            omit(" and ".join(paths), problem[0], f"{problem[1]} {_KEEP_GOING}", allowed.unsupported)
            omitted += paths
        elif _removes_another_version(diff, parsed, stack):
            omit(diff.path, "the diff removes another version of this file", "Make the diff without -D.", False)
        else:
            kept.append(_spelled_out(diff, stack))
    if refused:
        files = count(len(refused), "file")
        raise ForkqError(f"{parsed.patch.name} changes {files} that cannot be imported", problems=refused)
    allowed.paths.update(omitted)
    return kept


def _obstacle(path: str, stack: Stack, *, new: bool) -> Obstacle | None:
    """Why the pin has no use for *path*. What is plainly an error is left for the apply to report."""
    obstacle = None if path in stack.tree else stack.upstream.obstacle(path, new=new)
    return None if obstacle and obstacle.kind in ("kernels", "name") else obstacle


def _removes_another_version(diff: FileDiff, parsed: Parsed, stack: Stack) -> bool:
    """A removal without lines to compare has only the blob id to say which file it means."""
    file = stack.tree.get(diff.path) if diff.new is None and not diff.hunks else None
    return bool(file and file.data and parsed.base_blobs and not parsed.was_made_from(file))


def _unsupported(diff: FileDiff, stack: Stack, omitted: set[str]) -> tuple[str, str] | None:
    """Why no patch can make this change, and what to do about it."""
    before = stack.tree.get(diff.old or "")
    if earlier := omitted & {diff.old, diff.new}:
        return f"it builds on a change of {min(earlier)} that was left out", ""
    if diff.binary or (before and before.binary):
        return "a binary file, which a patch cannot hold", "Data files can go in kernels/."
    if LINK in (diff.mode, diff.old_mode, before and before.mode):
        return "a symbolic link, which a patch cannot hold", "Patch the file that it points to."
    if diff.hunks and all(line[1:].startswith("Subproject commit ") for line in diff.hunks[0].lines):
        return "a submodule, which a patch cannot hold", "Pin a commit that has it."
    if diff.old and diff.new and diff.old != diff.new and _obstacle(diff.old, stack, new=False):
        cause = f"its content comes from {diff.old}, which the wheel does not ship"
        return cause, "Make the diff again with `git diff --no-renames`."
    return None


def _spelled_out(diff: FileDiff, stack: Stack) -> FileDiff:
    """*diff* as the strict apply wants it: ``git diff -D`` omits removed lines, and quilt takes empty for missing."""
    file = stack.tree.get(diff.path)
    if file and diff.new is None and not diff.hunks:
        return replace(diff, hunks=tuple(make_hunks(file.lines, [])))
    if file and diff.old is None and diff.hunks and not file.data and not diff.mode:
        return replace(diff, old=diff.new)
    return diff
