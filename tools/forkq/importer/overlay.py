"""Whole replacement files, as people mount or copy them over an installation."""

import re
from collections.abc import Iterator
from pathlib import Path

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, count
from forkq.base.text import decode
from forkq.base.tree import Changes, File, FolderTree, Tree, is_litter
from forkq.importer.draft import Draft
from forkq.importer.site import on_top
from forkq.patch import edits_between
from forkq.patch.diff import similarity
from forkq.patch.header import Header
from forkq.queue.apply import Stack

_ALIKE = 0.5  # the share of its text that an edited copy keeps, as in git's search for renames
_MARGIN = 0.2  # by how much the likest of several namesakes must lead


def capture_overlay(folder: Path, notes: list[str], stack: Stack, *, keep_going: bool = False) -> Draft:
    """The files in *folder*, each in place of upstream's or as a new file. It never removes one."""
    if not folder.is_dir():
        raise ForkqError(f"there is no folder {folder}", "Give a folder of replacement files.")
    folder, upstream = folder.resolve(), stack.upstream
    files = FolderTree(folder, sorted(path.name for path in folder.iterdir()), follow=True)
    changes: Changes = {}
    refused = []
    for name in (name for name in files if not is_litter(name)):
        limits.enforce(name, (folder / name).lstat().st_size, limits.MEMBER_BYTES)
        file, path = files[name], _destination(folder, name, with_line_feeds(files[name]), stack)
        if path is None and not (name.endswith(".py") or "/" in name):
            notes.append(f"left out {name}: it lies outside the package")
        elif path is None or path in changes:
            hint = f"Put it at its path below {folder / upstream.pin.package}."
            refused.append(Problem("it is not clear which of upstream's files this is", path=name, hint=hint))
        elif file.binary:
            refused.append(Problem("a binary file, which a patch cannot hold", path=name))
        elif path not in stack.tree and (obstacle := upstream.obstacle(path, new=True)):
            notes.append(f"left out {name}: {obstacle.cause}")
        else:
            stock, ours = upstream.tree.get(path), stack.tree.get(path)
            if ours and ours == with_line_feeds(ours) and file != with_line_feeds(file):
                file = with_line_feeds(file)
                notes.append(f"converted the CRLF line endings of {name}")
            found = stack.adopted(path, file) if ours else File(file.data)
            changes[path] = found if ours == stock else on_top(path, stock, ours, found)
            notes.append(f"{name} {'replaces' if ours else 'is added as'} {path}")
    if refused and not keep_going:
        message = f"{count(len(refused), 'file')} of {folder} cannot be imported"
        raise ForkqError(message, "Add --keep-going to import the rest.", refused)
    notes += (f"left out {problem.path}: {problem.message}" for problem in refused)
    header = Header(f"Replacement files from {folder.name}")
    return Draft(folder.name, header, edits_between(stack.tree, changes))


def with_line_feeds(file: File) -> File:
    return File(file.data.replace(b"\r\n", b"\n"), file.mode)


def _destination(folder: Path, name: str, file: File, stack: Stack) -> str | None:
    """Where *name* belongs: by its path if that leads into the package, else by its name and content."""
    pin, upstream = stack.upstream.pin, stack.upstream
    installed = re.sub(r"^(.*/)?(site|dist)-packages/", "", name)
    for path in (name, pin.source_prefix + installed):
        if upstream.in_package(path) or (not upstream.built and "/" in path and path in stack.tree):
            return path
    inside = f"{pin.package_path}/{name}"
    if folder.name == pin.package or ("/" in name and inside in stack.tree):
        return inside
    namesakes = (path for path in stack.tree if path.endswith(f"/{name}") and upstream.in_package(path))
    scores = sorted(((similarity(file, stack.tree[path]), path) for path in namesakes), reverse=True)
    if scores and scores[0][0] >= _ALIKE and all(scores[0][0] - score >= _MARGIN for score, _ in scores[1:]):
        return scores[0][1]
    return inside if not scores and "/" in name and upstream.is_folder(inside.rpartition("/")[0]) else None


def originals_of(label: str, file: File, tree: Tree) -> Iterator[str]:
    """The files of *tree* of which *file* seems to be an edited copy, under any name."""
    defined = _top_level_names(file)
    for path in (path for path in tree if path.endswith(".py")):
        other, namesake = tree[path], path.endswith(f"/{Path(label).name}")
        if namesake or (defined and len(file.data) // 2 <= len(other.data) <= 2 * len(file.data)):
            names = _top_level_names(other)
            same_definitions = 2 * len(names & defined) > len(names) and names != {"main"}
            if (namesake and same_definitions) or (
                (namesake or same_definitions) and similarity(file, other) >= _ALIKE
            ):
                yield path


def _top_level_names(file: File) -> set[str]:
    """The functions and classes that a module defines. Those in a triple-quoted string do not count."""
    code = re.sub(r"(?s)(\"{3}|'{3}).*?\1", "", decode(file.data))
    return set(re.findall(r"^(?:async def|def|class) (\w+)", code, re.MULTILINE))
