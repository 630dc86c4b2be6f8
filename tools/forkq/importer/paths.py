"""From the paths that a diff was made with to those of upstream's repository."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from forkq.base.errors import ForkqError
from forkq.base.tree import File, Tree, is_inside, is_litter
from forkq.patch import FileDiff, Hunk, placement
from forkq.upstream import Upstream

_BACKUP = re.compile(r"(?<=\w)(\.(orig|bak|old|new|patched|modified)([-.][^/]*)?(?<!\.py)|~)$")
_USUAL_PLACE = re.compile(r"^(|python|src)$|(^|/)(site|dist)-packages$")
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

    written = [path for diff in files for path in _paths(diff)]
    copies_of_package = _copies_of_package(written, upstream, tree)

    def anchored(path: str) -> str:
        """From the package's own folder on, wherever that was installed or cloned."""
        found = [pin.source_prefix + rest for above, rest in _splits(path, upstream) if above in copies_of_package]
        return path if path in tree else max(found, key=lambda option: _weight(option, upstream, tree), default=path)

    def is_evidence(diff: FileDiff, reading: Callable[[str], str]) -> bool:
        file = tree.get(reading(diff.old or ""))
        if diff.path.partition("/")[0] in _ELSEWHERE:  # the repository and the package may both have a benchmarks/
            return bool(file and diff.hunks) and all(_fits_somewhere(file, hunk) for hunk in diff.hunks)
        return "/" in diff.path or reading(diff.path) in tree  # a bare name fits any folder

    def score(reading: Callable[[str], str]) -> int:
        evidence = (diff for diff in files if is_evidence(diff, reading))
        return sum(max(_weight(reading(path), upstream, tree) for path in _paths(diff)) for diff in evidence)

    def in_package(path: str) -> str:
        return f"{pin.package_path}/{path}"

    names_package = any(upstream.in_package(path) and in_package(path) not in tree for path in written)
    reading = anchored if names_package else max((anchored, in_package), key=score)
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


def _splits(path: str, upstream: Upstream) -> Iterator[tuple[str, str]]:
    """*path*, cut in front of each folder that has the package's name."""
    parts, package = path.split("/"), upstream.pin.package.partition(".")[0]
    return (("/".join(parts[:i]), "/".join(parts[i:])) for i, part in enumerate(parts) if part == package)


def _copies_of_package(paths: Sequence[str], upstream: Upstream, tree: Tree) -> set[str]:
    """The folders in *paths* that hold the package itself, and not tests or docs that are named after it."""
    from_root = any(path in tree for path in paths)
    folders = set()
    for above, rest in (split for path in paths for split in _splits(path, upstream)):
        if _USUAL_PLACE.search(above):
            folders.add(above)
        elif not from_root and _ELSEWHERE.isdisjoint(above.split("/")):
            weight = _weight(upstream.pin.source_prefix + rest, upstream, tree)
            if weight > 1 or (weight and (above.startswith("/") or upstream.pin.name.upstream in above)):
                folders.add(above)
    return folders


def _fits_somewhere(file: File | None, hunk: Hunk) -> bool:
    return bool(file and hunk.old and placement.occurrences(file.lines, hunk))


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
