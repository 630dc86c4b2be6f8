"""A queue on disk: ``series/``, ``diffs/`` and ``kernels/``."""

import bz2
import gzip
import hashlib
import lzma
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from packaging.utils import canonicalize_name

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, count
from forkq.base.text import decode_saved, encode
from forkq.base.transaction import COMMITTED, PREPARED, Content, commit, locked
from forkq.base.tree import File, FolderTree, git_mode, is_litter
from forkq.patch import Patch
from forkq.patch.reader import read_patch
from forkq.queue.apply import Stack, Step, respell
from forkq.queue.disabled import interleaved, require_reads_as, stack_up
from forkq.queue.history import History
from forkq.queue.seriesfile import Entry, SeriesFile
from forkq.upstream import Upstream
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
            if not is_queue(folder):
                raise ForkqError(f"{folder} is not a queue: it has no series/", f"Run `forkq -C {folder} init`.")
            return cls(folder.resolve())
        here = Path.cwd()
        return next((cls(path) for path in (here, *here.parents) if is_queue(path)), None) or cls.bundled()

    @classmethod
    def bundled(cls) -> "Queue":
        package = Path(__file__).resolve().parents[1]
        return cls(package / "bundled" if (package / "bundled").is_dir() else package.parents[1], shipped=True)

    @classmethod
    def create(cls, folder: Path, *, bundled: bool = False) -> "Queue":
        """Start a queue in *folder*: empty, or a copy of the shipped one."""
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if is_queue(folder):
                raise ForkqError(f"{folder.resolve()} is a queue already", "Start a series with `forkq pin SERIES`.")
            files: Writes = {folder / name / ".gitkeep": b"" for name in ("series", "diffs")}
            if bundled:
                shipped = FolderTree(cls.bundled().root, ("series", "diffs", "kernels"))
                files = {folder / name: shipped[name].data for name in shipped if not is_litter(name)}
            elif not (folder / "kernels").exists():
                files[folder / "kernels/__init__.py"] = b'"""Carried into each wheel as <package>.forkq_kernels."""\n'
            if taken := next((path for path in files if path.exists()), None):
                raise ForkqError(f"{taken} exists and would be overwritten", "Start the queue in an empty folder.")
            files |= {folder / name: with_lines(folder / name, lines) for name, lines in _STARTER.items()}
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

    def series_of(self, upstream: str) -> list["Series"]:
        return [series for series in self.all_series() if series.name.upstream == upstream]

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


def with_lines(path: Path, lines: Sequence[str]) -> bytes:
    """The file *path*, which need not exist, with those of *lines* added that it lacks."""
    present = path.read_bytes().splitlines() if path.exists() else []
    return b"".join(line + b"\n" for line in present + [line for line in map(encode, lines) if line not in present])


def is_queue(folder: Path) -> bool:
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

    @property
    def _files(self) -> set[str]:
        paths = (path for path in self.patch_folder.rglob("*") if {".patch", ".diff"}.intersection(path.suffixes))
        return {path.relative_to(self.patch_folder).as_posix() for path in paths}

    @cached_property
    def entries(self) -> list[Entry]:
        """The listed patches, and those that are commented out, in order."""
        return self.listing.with_disabled(self._files)

    @cached_property
    def disabled(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.disabled]

    def read(self) -> tuple[list[Patch], list[Problem]]:
        """The enabled patches that can be read, and what is wrong with the others and with the listing."""
        patches, problems = [], list(self.listing.problems)
        for entry in self.listing.entries:
            try:
                patches.append(self._read(entry))
            except ForkqError as error:
                problems += error.as_problems(entry.name)
        return patches, problems

    def disabled_patches(self) -> list[Patch]:
        """One that cannot be read has no files: a disabled patch fails nothing."""
        patches = []
        for entry in (entry for entry in self.entries if entry.disabled):
            try:
                patches.append(self._read(entry))
            except ForkqError:
                patches.append(Patch(entry.name, "", "", ()))
        return patches

    def _read(self, entry: Entry) -> Patch:
        path = self.patch_folder / entry.name
        if not path.is_file():
            where = self.patch_folder.relative_to(self.queue.root).as_posix()
            raise ForkqError(f"listed in the series, but missing from {where}", "Restore it, or unlist it.")
        if not path.resolve().is_relative_to(self.queue.root):
            raise ForkqError("a link that leads outside the queue", "Put a copy of the patch there.")
        return read_patch(entry.name, limits.read(path, limits.PATCH_BYTES), entry.strip, entry.reverse)

    def unlisted(self) -> list[str]:
        """Patch files that the series names nowhere, not even in a line that is commented out."""
        files = {name for name in self._files if name.endswith((".patch", ".diff"))}
        return sorted(files - {entry.name for entry in self.entries})

    def patches(self) -> list[Patch]:
        patches, problems = self.read()
        if problems:
            raise ForkqError(f"{self.name}: {count(len(problems), 'problem')}", problems=problems)
        return patches

    def stacked(self, upstream: Upstream, patches: Sequence[Patch], selected: Collection[str] | None = None) -> Stack:
        """The enabled *patches* and the disabled ones, as they are numbered. Only the *selected* ones must apply."""
        by_name = {
            patch.name: patch for patch in (*patches, *(patch for patch in self.disabled_patches() if patch.files))
        }
        ordered = [by_name[entry.name] for entry in self.entries if entry.name in by_name]
        omitted = by_name.keys() - set(self.listing.names if selected is None else selected)
        return stack_up(upstream, ordered, self.disabled, omitted)

    def applied(self, upstream: Upstream | None = None) -> Stack:
        """Every enabled patch on *upstream*, by default the pinned one; raises unless all apply."""
        stack = self.stacked(upstream or open_upstream(self.pin, self.queue.root), self.patches())
        stack.require(str(self.name))
        if not self.disabled:
            return stack
        history, names = History(stack), self.listing.names
        for name in names:
            for other in (other for other in history.needs[name] if other in self.disabled):
                hint = f"Enable {other} in series/{self.name}/series, or comment {name} out too."
                raise ForkqError(f"{name} needs {other}, which is disabled: {history.needs[name][other]}", hint)
        return history.subset(set(names))

    def digest(self) -> str:
        """Changes when the patches or their order do."""
        entries = [(patch.name, patch.text, patch.plain) for patch in self.patches()]
        return hashlib.sha256(ascii(entries).encode()).hexdigest()

    def writes(self, names: Sequence[str], texts: Mapping[str, str]) -> Writes:
        """The writes that make *names* the series, with new *texts*, which leave out disabled patches, for some."""
        return self.exact_writes(names, self.numbered(names, texts))

    def numbered(self, names: Sequence[str], texts: Mapping[str, str]) -> Mapping[str, str]:
        """*texts* as they are stored: with the lines of the series' disabled patches counted."""
        if not self.disabled:
            return texts
        stack = self.stacked(open_upstream(self.pin, self.queue.root), self.read()[0])
        return self.interleaving(stack.upstream, names, texts, [s for s in stack.steps if s.name in self.disabled])

    def interleaving(
        self, upstream: Upstream, names: Sequence[str], texts: Mapping[str, str], disabled: Sequence[Step]
    ) -> dict[str, str]:
        """The texts of *names*, and those of the *disabled* steps if all can be numbered as one stack."""
        enabled = Stack(upstream)
        unchanged = {step.name: step for step in self.applied().steps} if set(names) - texts.keys() else {}
        for name in names:
            if name in texts:
                enabled.push_text(name, texts[name])
            else:
                old = unchanged[name]
                enabled.push_text(name, respell(old.patch, old.patch.preamble, enabled, old.edits))
        kept = {patch.name: patch for patch in self.disabled_patches() if patch.files}
        order = [entry.name for entry in SeriesFile.parse(self.listing.rewritten(names, names)).with_disabled(kept)]
        # A line with -R or -pN would no longer fit its patch, if that were written anew.
        steps = {step.name: step for step in (*enabled.steps, *disabled) if step.patch.plain}
        earlier = [*self.read()[0], *kept.values()]
        stored = interleaved(enabled, [steps[name] for name in order if name in steps], earlier)
        stored = stored or {step.name: step.patch.text for step in enabled.steps}
        if left_out := kept.keys() - stored.keys():
            patches = [kept[name] if name in left_out else read_patch(name, encode(stored[name])) for name in order]
            require_reads_as(enabled, patches, list(kept))
        return stored

    def exact_writes(self, names: Sequence[str], texts: Mapping[str, str], like: "Series | None" = None) -> Writes:
        """As ``writes``, for *texts* that are numbered as they should be stored. Comments come from *like*, or stay."""
        listed = set(self.listing.names)
        for name in texts.keys() - listed:
            if name in self.disabled and name in names:
                raise ForkqError(f"{self.name} has a disabled patch {name}", "Enable it, or remove it and its line.")
            if name not in self.disabled and (self.patch_folder / name).exists():
                raise ForkqError(f"{self.patch_folder / name} exists, but the series does not list it", "Move it away.")
        files: Writes = {self.patch_folder / name: None for name in listed - set(names)}
        files |= {self.patch_folder / name: _stored(name, text) for name, text in texts.items()}
        listing = (like or self).listing
        text = listing.rewritten(names, bare=texts)
        if like or not self.exists or text != listing.rewritten(listing.names, bare=()):
            files[self.folder / "series"] = encode(text)
        return files


def _stored(name: str, text: str) -> bytes:
    """The bytes of a patch file. quilt goes by the name to know whether it is compressed."""
    compressors = {".gz": partial(gzip.compress, mtime=0), ".bz2": partial(bz2.compress), ".xz": partial(lzma.compress)}
    return compressors.get(Path(name).suffix, bytes)(encode(text))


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
