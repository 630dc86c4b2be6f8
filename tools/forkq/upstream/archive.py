"""Wheels and source archives as trees, with their paths and sizes checked before anything is read."""

import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from forkq.base import limits
from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.tree import LINK, REGULAR, File, Tree, git_mode, is_inside, parents

_CACHED_BYTES = limits.MIB  # larger members, the compiled ones, are read again each time


@contextmanager
def _readable(label: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
        raise ForkqError(f"{label} is damaged or not an archive: {error}", "Get the file again.") from None


def _refuse(label: str, name: str, cause: str) -> ForkqError:
    return ForkqError(f"{label}: the member {name!r} {cause}", "Do not use this file; get it again from its maker.")


def _check_member(label: str, name: str, size: int, total: int, number: int) -> None:
    if not is_inside(name):
        raise _refuse(label, name, "lies outside the tree")
    if number > limits.MEMBERS:
        raise ForkqError(
            f"{label} has more than the limit of {limits.MEMBERS} files", "Check that it is the right one."
        )
    limits.enforce(f"{name} in {label}", size, limits.MEMBER_BYTES)
    limits.enforce(f"{label}, unpacked,", total, limits.ARCHIVE_BYTES)


class ZipTree(Mapping[str, File]):
    """The members of a zip file, unpacked on demand. *paths* maps each tree path to its member."""

    def __init__(self, file: Path, label: str) -> None:
        self.file = file
        self.label = label
        with _readable(label):
            self.zip = zipfile.ZipFile(file)
        self.members: dict[str, zipfile.ZipInfo] = {}
        total = 0
        for member in self.zip.infolist():
            if member.is_dir():
                continue
            total += member.file_size
            _check_member(label, member.filename, member.file_size, total, len(self.members))
            if member.flag_bits & 1:
                raise _refuse(label, member.filename, "is encrypted")
            first = self.members.setdefault(member.filename, member)
            if first is not member and self.read(first).data != self.read(member).data:
                raise _refuse(label, member.filename, "occurs twice, with different contents")
        self.paths = self.members
        self._files: dict[str, File] = {}

    def read(self, member: zipfile.ZipInfo) -> File:
        with _readable(self.label):
            return File(self.zip.read(member), git_mode(member.external_attr >> 16))

    def __getitem__(self, path: str) -> File:
        if path in self._files:
            return self._files[path]
        file = self.read(self.paths[path])
        if len(file.data) <= _CACHED_BYTES:
            self._files[path] = file
        return file

    def __contains__(self, path: object) -> bool:
        return path in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


class WheelTree(ZipTree):
    """What a wheel installs into site-packages, less its dist-info, under the repository's *prefix*."""

    def __init__(self, file: Path, label: str, prefix: str = "") -> None:
        super().__init__(file, label)
        found = [name.partition("/")[0] for name in self.members if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        if len(found) != 1 or f"{found[0]}/WHEEL" not in self.members:
            raise ForkqError(f"{label} is not a wheel: it needs one dist-info with METADATA and WHEEL", "Rebuild it.")
        self.dist_info = found[0]
        self.data_folder = self.dist_info.removesuffix(".dist-info") + ".data"
        self.paths = {}
        for name, member in self.members.items():
            if git_mode(member.external_attr >> 16) == LINK:
                raise _refuse(label, name, "is a link, which a wheel may not hold")
            top, _, rest = name.partition("/")
            if top == self.data_folder and rest.startswith(("purelib/", "platlib/")):
                self.paths[prefix + rest.partition("/")[2]] = member
            elif top not in (self.dist_info, self.data_folder):
                self.paths[prefix + name] = member

    def info(self, name: str) -> bytes:
        """A file of the dist-info folder; empty if there is none."""
        member = self.members.get(f"{self.dist_info}/{name}")
        return self.read(member).data if member else b""


def identical_paths(a: Tree, b: Tree) -> set[str]:
    """Paths whose files are known to be the same in both trees, without unpacking them."""
    if not (isinstance(a, ZipTree) and isinstance(b, ZipTree)):
        return set()
    ours, theirs = ({(path, m.CRC, m.file_size) for path, m in tree.paths.items()} for tree in (a, b))
    return {path for path, _, _ in ours & theirs}


def source_tree(file: Path, label: str) -> Tree:
    """An sdist or a git snapshot, without the one folder that it wraps its files in."""
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if is_zip:
        zipped = ZipTree(file, label)
        zipped.paths = {path: zipped.members[name] for name, path in _unwrapped(label, zipped.members).items()}
        links = [path for path, member in zipped.paths.items() if git_mode(member.external_attr >> 16) == LINK]
        tree: Tree = zipped
    else:
        files = _read_tar(file, label)
        tree = {path: files[name] for name, path in _unwrapped(label, files).items()}
        links = [path for path in tree if tree[path].mode == LINK]
    _check_links(label, tree, {path: decode(tree[path].data) for path in links})
    return tree


def _unwrapped(label: str, names: Collection[str]) -> dict[str, str]:
    if len({name.partition("/")[0] for name in names}) != 1 or not all("/" in name for name in names):
        raise ForkqError(
            f"{label} is not an sdist: its files do not lie in one folder", "Build it with `python -m build`."
        )
    return {name: name.partition("/")[2] for name in names}


def _read_tar(file: Path, label: str) -> dict[str, File]:
    files: dict[str, File] = {}
    total = 0
    with _readable(label), tarfile.open(file) as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            total += member.size
            _check_member(label, name, member.size, total, len(files))
            if member.issym():
                files[name] = File(encode(member.linkname), LINK)
            elif member.islnk() and member.linkname.removeprefix("./") in files:
                files[name] = files[member.linkname.removeprefix("./")]
            elif member.isfile() and (stream := archive.extractfile(member)):
                files[name] = File(stream.read(), git_mode(REGULAR & ~0o777 | member.mode & 0o777))
            else:
                raise _refuse(label, name, "is a device, or a hard link that leads outside the tree")
    return files


def _check_links(label: str, tree: Tree, links: dict[str, str]) -> None:
    for path in tree if links else ():
        if any(parent in links for parent in parents(path)):
            raise _refuse(label, path, "lies behind a link")
    for path in links:
        if not _stays_inside(path, links):
            raise _refuse(label, path, "is a link that leads outside the tree")


def _stays_inside(path: str, links: dict[str, str]) -> bool:
    """Follow *path* as the kernel would, one component at a time."""
    here: list[str] = []
    ahead = path.split("/")
    followed = 0
    while ahead:
        part = ahead.pop(0)
        if part == "..":
            if not here:
                return False
            here.pop()
        elif (target := links.get("/".join([*here, part]))) is not None:
            followed += 1
            if posixpath.isabs(target) or followed > 40:
                return False
            ahead[:0] = target.split("/")
        elif part not in ("", "."):
            here.append(part)
    return True
