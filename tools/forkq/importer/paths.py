"""From the paths that a diff was made with to those of upstream's repository."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from forkq.base.errors import ForkqError
from forkq.base.tree import Tree, is_inside, is_litter
from forkq.patch import FileDiff, placement
from forkq.upstream import Upstream

_BACKUP = re.compile(r"(?<=\w)(\.(orig|bak|old|new|patched|modified)([-.][^/]*)?(?<!\.py)|~)$")
_ELSEWHERE = {"test", "tests", "doc", "docs", "example", "examples", "benchmark", "benchmarks"}


def resolve_paths(
    name: str, files: Sequence[FileDiff], upstream: Upstream, tree: Tree, notes: list[str]
) -> list[FileDiff]:
    """*files* with the repository's paths. One way of reading them is chosen for the whole patch."""
    copies = _copies_beside(files)
    notes += [f"read {folder} as another copy of the tree" for folder in sorted(copies) if folder.startswith("../")]
    files = [_mapped(diff, lambda path: _tidy(name, _without(copies, path))) for diff in files]
    if any(map(_has_side_prefix, files)):
        files = [
            _mapped(diff, lambda path: path if path.startswith("/") else path.partition("/")[2] or path)
            for diff in files
        ]
    pin = upstream.pin

    def anchored(path: str) -> str:
        """From the package's own folder on, wherever that was installed or cloned."""
        parts, package = path.split("/"), pin.package.partition(".")[0]
        starts = [
            i for i, part in enumerate(parts) if part == package and _ELSEWHERE.isdisjoint(parts[max(i - 1, 0) : i])
        ]
        found = [pin.source_prefix + "/".join(parts[i:]) for i in starts]
        return path if path in tree else max(found, key=lambda option: _weight(option, upstream, tree), default=path)

    def score(reading: Callable[[str], str]) -> int:
        telling = (
            diff for diff in files if "/" in diff.path or reading(diff.path) in tree
        )  # a bare name fits any folder
        return sum(max(_weight(reading(path), upstream, tree) for path in _paths(diff)) for diff in telling)

    reading = max((anchored, lambda path: f"{pin.package_path}/{path}"), key=score)
    resolved = [_one_file(_mapped(diff, reading), tree) for diff in files]
    if not any(diff.old in tree for diff in resolved):
        resolved = [_by_content(diff, upstream, tree) or other for diff, other in zip(files, resolved, strict=True)]
    if changed := [(a.path, b.path) for a, b in zip(files, resolved, strict=True) if a.path != b.path]:
        notes.append(
            f"read the path {changed[0][0]} as {changed[0][1]}" + (", and others alike" if changed[1:] else "")
        )
    for path in (path for diff in resolved for path in _paths(diff)):
        if not is_inside(path):
            raise _outside(name, path)
    return resolved


def _paths(diff: FileDiff) -> list[str]:
    return [path for path in (diff.old, diff.new) if path]


def _mapped(diff: FileDiff, function: Callable[[str], str]) -> FileDiff:
    return replace(diff, old=diff.old and function(diff.old), new=diff.new and function(diff.new))


def _outside(name: str, path: str) -> ForkqError:
    return ForkqError(f"{name}: the path {path} lies outside the tree", "A patch may only touch upstream's own files.")


def _copies_beside(files: Sequence[FileDiff]) -> set[str]:
    """The two folders of ``diff -r . ../fork``: what precedes the part that both paths of a file end in."""
    folders = set()
    for diff in files:
        old, new = ((path or "").split("/") for path in (diff.old, diff.new))
        shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1], strict=False))]
        if ".." in (old[0], new[0]) and shared and ".." not in shared and not (diff.renamed or diff.copy):
            folders |= {"/".join([*side[: -len(shared)], ""]) for side in (old, new)}
    return folders


def _without(folders: set[str], path: str) -> str:
    return min((path.removeprefix(folder) for folder in folders), key=len, default=path)


def _tidy(name: str, path: str) -> str:
    path = re.sub(r"^[A-Za-z]:/", "/", re.sub(r"[/\\]+(\./)*", "/", path)).removeprefix("./")
    if ".." in path.split("/"):
        raise _outside(name, path)
    return path


def _has_side_prefix(diff: FileDiff) -> bool:
    """Whether its paths start with ``a/`` and ``b/``, or with two other folders that stand for the sides."""
    split = [path.partition("/") for path in _paths(diff)]
    if all(len(first) == 1 and rest for first, _, rest in split):
        return True
    return len(split) == 2 and split[0][0] != split[1][0] and split[0][2] == split[1][2] != "" and not diff.renamed


def _weight(path: str, upstream: Upstream, tree: Tree) -> int:
    """An existing file is strong evidence for a reading, an existing folder weak."""
    if path in tree or _BACKUP.sub("", path) in tree:
        return 100
    return upstream.in_package(path) and upstream.is_folder(path.rpartition("/")[0])


def _one_file(diff: FileDiff, tree: Tree) -> FileDiff:
    """A diff of a backup against its file, or of a new file against nothing, names one file."""
    if diff.renamed or diff.copy or not (diff.old and diff.new):
        return diff
    options = [option for path in (diff.new, diff.old) for option in (path, _BACKUP.sub("", path))]
    path = next((option for option in options if option in tree), diff.new)
    is_new = path not in tree and len(diff.hunks) == 1 and not diff.hunks[0].old and diff.hunks[0].old_index == 0
    return replace(diff, old=None if is_new else path, new=path)


def _by_content(diff: FileDiff, upstream: Upstream, tree: Tree) -> FileDiff | None:
    """For a diff made inside some folder of the package: the one file of that name that its hunks fit."""
    if not (diff.old and diff.new and diff.hunks) or diff.renamed or not _ELSEWHERE.isdisjoint(diff.new.split("/")):
        return None
    tail = "/" + _BACKUP.sub("", diff.new).lstrip("/")
    named = [path for path in tree if path.endswith(tail) and upstream.in_package(path) and not is_litter(path)]
    fitting = [path for path in named if all(placement.occurrences(tree[path].lines, hunk) for hunk in diff.hunks)]
    if len(fitting) > 1:
        raise ForkqError(f"the path {diff.new} is ambiguous: {', '.join(fitting[:4])} all fit", "Write the whole path.")
    return replace(diff, old=fitting[0], new=fitting[0]) if fitting else None
