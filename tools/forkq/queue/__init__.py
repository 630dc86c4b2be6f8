"""A queue on disk: ``series/``, ``diffs/`` and ``kernels/``."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, count
from forkq.base.text import decode_saved, encode
from forkq.base.transaction import COMMITTED, PREPARED, Content, commit, locked
from forkq.base.tree import File, FolderTree, git_mode, is_litter
from forkq.patch import Patch
from forkq.patch.reader import read_patch
from forkq.queue.apply import Stack, apply_patches
from forkq.queue.seriesfile import SeriesFile
from forkq.upstream.fetch import open_upstream
from forkq.upstream.pin import DISTRIBUTION, Pin, SeriesName, read_pin

Writes = dict[Path, Content | bytes | None]
_STARTER = {
    ".gitattributes": ["*.patch -text -whitespace", "fingerprints -diff linguist-generated"],
    ".gitignore": ["/checkouts/", "/dist/", "__pycache__/"],
}


@dataclass(frozen=True)
class Queue:
    root: Path
    shipped: bool = False

    @classmethod
    def find(cls, folder: Path | None = None) -> "Queue":
        """The queue in *folder*; without one, the nearest above the working folder, else the shipped one."""
        if folder:
            if not _is_queue(folder):
                raise ForkqError(f"{folder} is not a queue: it has no series/", f"Run `forkq -C {folder} init`.")
            return cls(folder.resolve())
        here = Path.cwd()
        return next((cls(path) for path in (here, *here.parents) if _is_queue(path)), None) or cls.bundled()

    @classmethod
    def bundled(cls) -> "Queue":
        package = Path(__file__).resolve().parents[1]
        return cls(package / "bundled" if (package / "bundled").is_dir() else package.parents[1], shipped=True)

    @classmethod
    def create(cls, folder: Path, *, bundled: bool = False) -> "Queue":
        """Start a queue in *folder*: empty, or a copy of the shipped one."""
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if _is_queue(folder):
                raise ForkqError(f"{folder.resolve()} is a queue already", "Start a series with `forkq pin SERIES`.")
            files: Writes = {folder / name / ".gitkeep": b"" for name in ("series", "diffs")}
            if bundled:
                shipped = FolderTree(cls.bundled().root, ("series", "diffs", "kernels"))
                files = {folder / name: shipped[name].data for name in shipped if not is_litter(name)}
            elif not (folder / "kernels").exists():
                files[folder / "kernels/__init__.py"] = b'"""Carried into each wheel as <package>.forkq_kernels."""\n'
            if taken := next((path for path in files if path.exists()), None):
                raise ForkqError(f"{taken} exists and would be overwritten", "Start the queue in an empty folder.")
            for name, lines in _STARTER.items():
                present = (folder / name).read_bytes().splitlines() if (folder / name).exists() else []
                added = [encode(line) for line in lines if encode(line) not in present]
                files[folder / name] = b"".join(line + b"\n" for line in present + added)
            commit(folder, files)
        return cls(folder.resolve())

    @contextmanager
    def reading(self) -> Iterator["Queue"]:
        with locked(self.root, shared=True):
            yield self

    @contextmanager
    def writing(self) -> Iterator["Queue"]:
        if self.shipped:
            raise ForkqError(
                "there is no queue here, and the one shipped with forkq is read-only",
                "Run `forkq init` for an empty queue or `forkq init --bundled` for a copy, or name one with -C.",
            )
        with locked(self.root):
            yield self

    def commit(self, files: Writes) -> None:
        commit(self.root, files)

    def all_series(self) -> list["Series"]:
        found = []
        for folder in (self.root / "series").glob("[!.]*/[!.]*/"):
            if folder.is_dir() and any(folder.iterdir()):
                try:
                    found.append(Series(self, SeriesName.parse(f"{folder.parent.name}/{folder.name}"), folder))
                except ForkqError as error:
                    raise ForkqError(f"{folder} is not a series: {error.message}", "Rename or move it.") from None
        return sorted(found, key=lambda series: series.name)

    def newest_series(self) -> list["Series"]:
        return list({series.name.upstream: series for series in self.all_series()}.values())

    def lookup(self, name: SeriesName) -> "Series":
        """The series *name*, which need not exist yet."""
        existing = next((series for series in self.all_series() if series.name == name), None)
        return existing or Series(self, name, self.root / "series" / str(name))

    def series(self, text: str) -> "Series":
        """The existing series that *text* names. An upstream alone means its newest."""
        if DISTRIBUTION.fullmatch(text.strip()):
            found = [s for s in self.newest_series() if s.name.upstream == canonicalize_name(text.strip())]
        else:
            found = [series for series in [self.lookup(SeriesName.parse(text))] if series.exists]
        if not found:
            known = ", ".join(str(series.name) for series in self.all_series()) or "none"
            raise ForkqError(f"no series {text} (the queue has: {known})", "Start one with `forkq pin SERIES`.")
        return found[0]

    def kernels(self) -> dict[str, File]:
        """The files that wheels carry, by their path under ``kernels/``."""
        folder = self.root / "kernels"
        files = {}
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            if is_litter(name) or re.search(r"(^|/)\.", name) or (path.is_dir() and not path.is_symlink()):
                continue
            if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
                raise ForkqError(f"kernels/{name} is a link that leads to no file in kernels/", "Put a copy there.")
            files[name] = File(limits.read(path, limits.MEMBER_BYTES), git_mode(path.stat().st_mode))
        return files


def _is_queue(folder: Path) -> bool:
    if (folder / COMMITTED).exists() or (folder / PREPARED).exists():
        with locked(folder):  # taking the lock finishes or rolls back a killed `init`
            pass
    return (folder / "series").is_dir() and ((folder / "diffs").is_dir() or any(folder.glob("series/*/*/pin.toml")))


@dataclass(frozen=True)
class Series:
    queue: Queue
    name: SeriesName
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / "pin.toml").exists() or (self.folder / "series").exists()

    @property
    def patch_folder(self) -> Path:
        return self.queue.root / "diffs" / self.folder.parent.name / self.folder.name

    @cached_property
    def pin(self) -> Pin:
        return read_pin(self.folder / "pin.toml", self.name)

    @cached_property
    def listing(self) -> SeriesFile:
        path = self.folder / "series"
        where = path.relative_to(self.queue.root).as_posix()
        if not path.is_file():
            missing = Problem("the series file is missing", path=where, hint="Restore it, or create it empty.")
            return SeriesFile(problems=(missing,))
        return SeriesFile.parse(decode_saved(limits.read(path, limits.SETTINGS_BYTES), where), where)

    def read(self) -> tuple[list[Patch], list[Problem]]:
        """The patches that can be read, and what is wrong with the others and with the listing."""
        patches, problems = [], list(self.listing.problems)
        where = self.patch_folder.relative_to(self.queue.root).as_posix()
        for entry in self.listing.entries:
            path = self.patch_folder / entry.name
            try:
                if not path.is_file():
                    raise ForkqError(f"listed in the series, but missing from {where}", "Restore it, or unlist it.")
                if not path.resolve().is_relative_to(self.queue.root):
                    raise ForkqError("a link that leads outside the queue", "Put a copy of the patch there.")
                patches.append(
                    read_patch(entry.name, limits.read(path, limits.PATCH_BYTES), entry.strip, entry.reverse)
                )
            except ForkqError as error:
                problems += error.as_problems(entry.name)
        return patches, problems

    def unlisted(self) -> list[str]:
        """Patch files that the series does not name: no wheel would have them."""
        paths = (path for path in self.patch_folder.rglob("*") if path.suffix in (".patch", ".diff"))
        return sorted({path.relative_to(self.patch_folder).as_posix() for path in paths} - set(self.listing.names))

    def patches(self) -> list[Patch]:
        patches, problems = self.read()
        if problems:
            raise ForkqError(f"{self.name}: {count(len(problems), 'problem')}", problems=problems)
        return patches

    def applied(self) -> Stack:
        """Every patch on the pinned upstream; raises unless all apply."""
        return apply_patches(open_upstream(self.pin, self.queue.root), self.patches()).require(str(self.name))

    def digest(self) -> str:
        """Changes when the patches or their order do."""
        entries = [(patch.name, patch.text, patch.plain) for patch in self.patches()]
        return hashlib.sha256(ascii(entries).encode()).hexdigest()

    def writes(self, names: Sequence[str], texts: Mapping[str, str], like: "Series | None" = None) -> Writes:
        """The writes that make *names* the series, with new *texts* for some. Comments come from *like*, or stay."""
        listed = set(self.listing.names)
        for name in texts.keys() - listed:
            if (self.patch_folder / name).exists():
                raise ForkqError(f"{self.patch_folder / name} exists, but the series does not list it", "Move it away.")
        files: Writes = {self.patch_folder / name: None for name in listed - set(names)}
        files |= {self.patch_folder / name: encode(text) for name, text in texts.items()}
        listing = (like or self).listing
        text = listing.rewritten(names, bare=texts)
        if like or not self.exists or text != listing.rewritten(listing.names, bare=()):
            files[self.folder / "series"] = encode(text)
        return files


def patch_name(words: str, taken: Collection[str] = (), otherwise: str = "") -> str:
    """A file name for a patch, made from a summary or from another file's name: unnumbered, and not taken."""
    stem = name = _slug(words) or _slug(otherwise) or "change"
    number = 0
    while f"{name}.patch" in taken:
        name = f"{stem}-{_letters(number := number + 1)}"
    return f"{name}.patch"


def _slug(words: str) -> str:
    stem = re.sub(r"(\.(patch|diff|mbox|eml|txt|py|gz))+$", "", words.lower())
    stem = re.sub(r"^(\d+(-|$))+", "", re.sub(r"[^a-z0-9]+", "-", stem).strip("-"))
    return stem if len(stem) <= 60 else stem[:61].rsplit("-", 1)[0][:60]


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("a") + number % 26)
