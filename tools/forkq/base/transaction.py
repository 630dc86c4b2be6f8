"""All-or-nothing writes that survive a kill, a full disk and a second forkq.

A transaction lists its files in a journal, writes each beside its target, and renames the journal: that is
the commit. Then it renames the files into place, which needs no space. Whoever takes the lock next finishes
a committed journal and rolls any other back. No file is written in place, so hard links into uv's cache are safe.
"""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from forkq.base.errors import ForkqError

PREPARED, COMMITTED, STAGED = ".forkq-prepared", ".forkq-committed", ".forkq-new"


@dataclass(frozen=True)
class Content:
    """A file to write. Without *permissions*, those of the file that it replaces stay."""

    data: bytes
    permissions: int | None = None
    mtime_ns: int | None = None


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold *folder* against other forkq processes, after completing whatever a killed one left in it.

    The lock is on the folder itself: it leaves no file behind, and works where nothing may be written.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _acquire(descriptor, folder, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        if (folder / PREPARED).exists() or (folder / COMMITTED).exists():
            _acquire(descriptor, folder, fcntl.LOCK_EX)
            _recover(folder, own=False)
        yield
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path, kind: int) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"Waiting for another forkq in {folder}", file=sys.stderr)
        fcntl.flock(descriptor, kind)


def commit(root: Path, files: Mapping[Path, Content | bytes | None], *, prune: bool = False) -> None:
    """Write all *files* (None removes one) or none. The caller holds ``locked(root)``.

    With *prune*, folders that a removal leaves empty go too.
    """
    wanted = {path: Content(item) if isinstance(item, bytes) else item for path, item in files.items()}
    wanted = {path: content for path, content in wanted.items() if not _holds(path, content)}
    if not wanted:
        return
    for path in wanted:
        if path.is_dir() and not path.is_symlink():
            raise ForkqError(f"{path} is a folder, where a file belongs", "Move it away.")
        if path.parent.exists() and not os.access(path.parent, os.W_OK):
            raise PermissionError(13, "Permission denied", str(path.parent))
    folders = sorted({parent for path in wanted for parent in path.parents if not parent.exists()})
    journal = {
        "folders": [os.path.relpath(folder, root) for folder in folders],
        "files": {os.path.relpath(path, root): item and _digest(item.data) for path, item in wanted.items()},
        "prune": prune,
    }
    try:
        _write(root / PREPARED, Content(json.dumps(journal).encode()))
        for folder in folders:
            folder.mkdir()
        for path, content in wanted.items():
            if content:
                _write(_staged(path), content, like=path)
        (root / PREPARED).replace(root / COMMITTED)
    finally:
        _recover(root)


def _holds(path: Path, content: Content | None) -> bool:
    if content is None or not path.is_file():
        return content is None and not os.path.lexists(path)
    return content.permissions in (None, path.stat().st_mode & 0o7777) and path.read_bytes() == content.data


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _staged(path: Path) -> Path:
    return path.with_name(f".{path.name}{STAGED}")


def _write(path: Path, content: Content, like: Path | None = None) -> None:
    path.unlink(missing_ok=True)
    with path.open("xb") as stream:
        stream.write(content.data)
        stream.flush()
        os.fsync(stream.fileno())
    permissions = content.permissions
    if like and like.exists():
        status = like.stat()
        permissions = status.st_mode & 0o7777 if permissions is None else permissions
        with suppress(PermissionError):
            os.chown(path, status.st_uid, status.st_gid)
    if permissions is not None:
        path.chmod(permissions)
    if content.mtime_ns is not None:
        os.utime(path, ns=(content.mtime_ns, content.mtime_ns))


def _recover(root: Path, *, own: bool = True) -> None:
    for name in (PREPARED, COMMITTED):
        if not (root / name).exists():
            continue
        try:
            journal = json.loads((root / name).read_bytes())
        except ValueError:  # killed while writing it, before anything else
            journal = {"folders": [], "files": {}, "prune": False}
        if not own and not _stays_inside(root, journal):
            raise ForkqError(f"{root / name} is not a journal that forkq wrote here", "Remove it.")
        if name == COMMITTED and _is_current(root, journal):
            _finish(root, journal)
        else:
            _roll_back(root, journal)
        (root / name).unlink()


def _stays_inside(root: Path, journal: Any) -> bool:
    """Whether *journal*, which may have come with a clone, writes only in *root*, a checkout or a dist-info."""
    home = (root.parent if root.name == ".git" else root).resolve()
    try:
        folders = [(root / name).parent.resolve() for name in (*journal["folders"], *journal["files"].keys())]
    except (KeyError, TypeError, AttributeError, ValueError):
        return False
    return "prune" in journal and all(f.is_relative_to(home) or f.suffix == ".dist-info" for f in folders)


def _is_current(root: Path, journal: dict[str, Any]) -> bool:
    """False when someone replaced the files after the kill, by reinstalling or by ``git checkout``."""
    return all(
        _staged(root / name).exists() or ((root / name).is_file() and _digest((root / name).read_bytes()) == digest)
        for name, digest in journal["files"].items()
        if digest
    )


def _finish(root: Path, journal: dict[str, Any]) -> None:
    for name, digest in journal["files"].items():
        if not digest:
            (root / name).unlink(missing_ok=True)
        elif _staged(root / name).exists():
            _staged(root / name).replace(root / name)
    for name, digest in journal["files"].items():
        for parent in Path(name).parents[:-1] if journal["prune"] and not digest else ():
            with suppress(OSError):
                (root / parent).rmdir()


def _roll_back(root: Path, journal: dict[str, Any]) -> None:
    for name in journal["files"]:
        with suppress(FileNotFoundError, NotADirectoryError):
            _staged(root / name).unlink()
    for name in reversed(journal["folders"]):
        with suppress(OSError):
            (root / name).rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream that becomes *path* when the block ends well, for one large file. The caller holds a lock."""
    staged = _staged(path)
    try:
        with staged.open("wb", buffering=2**20) as stream:
            yield stream
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Remove what a killed ``replacing`` left in *folder*. The caller holds its lock."""
    for path in folder.glob(f".*{STAGED}"):
        path.unlink()
