"""A tree is a mapping from repository path to file. Everything that forkq patches is one."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from forkq.base.text import decode, encode, split_lines

REGULAR, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000

_LITTER = re.compile(
    r"(^|/)(__pycache__|\.git|\.pc|\.ipynb_checkpoints|\.\w+_cache)/|(^|/)(\.DS_Store|\.#[^/]*)$"
    r"|(\.(orig|bak|backup)([-._][^/]*)?(?<!\.py)|\.(rej|pyc|pyo|swp|old|forkq-new)|~)$"
)
_ESCAPES = re.compile(r"/(|\.|\.\.|\.[gG][iI][tT])/|[\x00-\x1f\\]")


@dataclass(frozen=True)
class File:
    data: bytes
    mode: int = REGULAR

    @classmethod
    def of(cls, lines: Iterable[str], mode: int = REGULAR) -> "File":
        return cls(encode("".join(lines)), mode)

    @cached_property
    def lines(self) -> list[str]:
        """Shared between callers: copy before changing. A stack holds many versions of a file, which share lines."""
        return list(map(sys.intern, split_lines(decode(self.data))))

    @property
    def binary(self) -> bool:
        return b"\0" in self.data[:8000]  # git's rule


Tree = Mapping[str, File]
Changes = dict[str, File | None]  # None removes the path


@dataclass(frozen=True)
class Edit:
    """What one patch does to one file. *source* differs from *path* in a rename."""

    path: str
    before: File | None
    after: File | None
    source: str


def changes_of(edits: Iterable[Edit]) -> Changes:
    edits = list(edits)
    return {edit.source: None for edit in edits} | {edit.path: edit.after for edit in edits}


class Overlay(Mapping[str, File]):
    """A tree with changes on top, in memory."""

    def __init__(self, base: Tree, changes: Mapping[str, File | None] | None = None) -> None:
        self.base = base
        self.changes: Changes = dict(changes or {})

    def __getitem__(self, path: str) -> File:
        file = self.changes[path] if path in self.changes else self.base[path]
        if file is None:
            raise KeyError(path)
        return file

    def __contains__(self, path: object) -> bool:
        return self.changes[str(path)] is not None if path in self.changes else path in self.base

    def __iter__(self) -> Iterator[str]:
        yield from (path for path in self.base if path not in self.changes)
        yield from (path for path, file in self.changes.items() if file is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def net_changes(self) -> Changes:
        """The changes that make a difference, in path order."""
        return {path: file for path, file in sorted(self.changes.items()) if file != self.base.get(path)}


class FolderTree(Mapping[str, File]):
    """The files under the entries *tops* of *root*, read on demand, named with *prefix* in front.

    With *follow*, a link stands for the file that it points to, as in an installation that uv linked.
    """

    def __init__(self, root: Path, tops: Iterable[str], prefix: str = "", *, follow: bool = False) -> None:
        self._follow = follow
        self._root = root
        self._tops = list(tops)
        self._prefix = prefix

    @cached_property
    def _names(self) -> dict[str, str]:
        return {self._prefix + name: name for top in self._tops for name in _walk(self._root, top)}

    def __getitem__(self, path: str) -> File:
        file = self._root / self._names[path]
        return read_file(file.resolve() if self._follow and file.is_file() else file)

    def __contains__(self, path: object) -> bool:
        return path in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _walk(root: Path, top: str) -> Iterator[str]:
    if (root / top).is_file():
        yield top
    for folder, folders, files in os.walk(root / top):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        relative = Path(folder).relative_to(root).as_posix()
        yield from (f"{relative}/{name}" for name in sorted(files))


def read_file(path: Path) -> File:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return File(encode(str(path.readlink())), LINK)
    return File(path.read_bytes(), git_mode(mode))


def git_mode(mode: int) -> int:
    """A Unix mode reduced to the three that git knows."""
    return LINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else REGULAR


def write_file(path: Path, file: File) -> None:
    """Create *path* in a scratch folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.mode == LINK:
        path.symlink_to(decode(file.data))
        return
    path.write_bytes(file.data)
    if file.mode == EXECUTABLE:
        path.chmod(0o755)


def is_litter(path: str) -> bool:
    """Whether *path* is a backup, a reject or a cache: something that nobody means to ship."""
    return _LITTER.search(path) is not None


def is_inside(path: str) -> bool:
    """Whether the relative *path* stays in its tree, and out of a repository's own folder."""
    return path[1:2] != ":" and _ESCAPES.search(f"/{path}/") is None


def parents(path: str) -> Iterator[str]:
    """``a/b/c`` gives ``a/b``, then ``a``."""
    while path := path.rpartition("/")[0]:
        yield path
