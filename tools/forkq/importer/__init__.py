"""``forkq import``: diffs, mailboxes, scripts, replacement files and edited installations become canonical patches."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem
from forkq.base.tree import changes_of
from forkq.check.soundness import problems_of
from forkq.importer.applying import AlreadyUpstream
from forkq.importer.bases import Bases
from forkq.importer.diffs import read_diffs
from forkq.importer.draft import Draft
from forkq.importer.overlay import capture_overlay
from forkq.importer.scripts import ScriptOptions, is_script, run_script
from forkq.importer.site import capture_site
from forkq.importer.transport import to_text
from forkq.importer.urls import fetch_change
from forkq.patch import Patch, edits_between, write_patch
from forkq.patch.header import Header
from forkq.queue import Series, patch_name
from forkq.queue.manifest import sha256
from forkq.refresh import stops
from forkq.refresh.backporting import Backport
from forkq.refresh.rebuilt import RebuiltStep
from forkq.refresh.run import Report, carry, run
from forkq.upstream.pin import without_credentials


@dataclass
class Imported:
    """What one input became. *notes* say what was repaired or left out."""

    source: str
    patches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    already_upstream: bool = False


class Importer:
    """Gathers patches on top of a series, and writes all of them or none.

    With *keep_going*, the problems of an input or a commit that fails go to ``failed``, and the others are written.
    With *bases*, ``stack`` holds each patch on its own base, and ``merge`` takes the place of ``write``.
    """

    def __init__(
        self,
        series: Series,
        name: str | None = None,
        *,
        drop_native: bool = False,
        keep_going: bool = False,
        squash: bool = False,
        bases: Bases | None = None,
    ) -> None:
        self.series, self.bases = series, bases
        self.known = bases or Bases(series, None)
        self.drop_native, self.keep_going, self.squash = drop_native, keep_going, squash
        self.stack = series.applied()
        self.name = _chosen_name(name, series) if name is not None else None
        self.texts: dict[str, str] = {}
        self.steps: list[RebuiltStep] = []  # for ``merge``
        self.taken = {*series.listing.names, *(path.name for path in series.patch_folder.glob("*"))}
        self.results: list[Imported] = []
        self.failed: list[Problem] = []

    def add_path(self, path: Path, *, script: ScriptOptions, announce: Callable[[str], None]) -> None:
        """Import a file, or the ``run.sh`` of a mod's folder."""
        with self._input(str(path)) as result:
            if path.is_dir():
                if not (path / "run.sh").is_file():
                    hint = "Name its patches or scripts; for whole replacement files, use --overlay."
                    raise ForkqError(f"{path} is a folder without a run.sh", hint)
                path /= "run.sh"
            self._add_data(result, str(path), limits.read(path, limits.PATCH_BYTES), script, announce)

    def add_file(self, label: str, data: bytes, *, script: ScriptOptions, announce: Callable[[str], None]) -> None:
        with self._input(label) as result:
            self._add_data(result, label, data, script, announce)

    def add_url(self, url: str) -> None:
        with self._input(without_credentials(url)) as result:
            data = fetch_change(url)
            text = to_text(result.source, data, result.notes)
            if is_script(result.source, text):
                raise ForkqError(f"{result.source} is a script", "Download it and read it, then import the file.")
            self._add(result, (_backport(draft, result.source, data) for draft in self._diffs(result, text)))

    def add_site(self, folder: Path) -> None:
        with self._input("an installation") as result:
            self._add(result, [capture_site(folder, result.notes, self.stack)])

    def add_overlay(self, folder: Path) -> None:
        with self._input(str(folder)) as result:
            self._add(result, [capture_overlay(folder, result.notes, self.stack, keep_going=self.keep_going)])

    @contextmanager
    def _input(self, source: str) -> Iterator[Imported]:
        result = Imported(source)
        self.results.append(result)
        try:
            yield result
        except AlreadyUpstream:
            result.notes, result.already_upstream = [], True
        except (ForkqError, OSError) as error:
            if not self.keep_going:
                raise
            self.failed += error.as_problems(source) if isinstance(error, ForkqError) else [Problem(str(error), source)]
        result.notes = list(dict.fromkeys(result.notes))

    def _add_data(
        self, result: Imported, label: str, data: bytes, script: ScriptOptions, announce: Callable[[str], None]
    ) -> None:
        text = to_text(label, data, result.notes)
        if is_script(label, text):
            self._add(result, [run_script(label, text, result.notes, self.stack, script, announce)])
        else:
            self._add(result, self._diffs(result, text))

    def _diffs(self, result: Imported, text: str) -> Iterator[Draft]:
        failed = self.failed if self.keep_going else None
        return read_diffs(
            result.source,
            text,
            result.notes,
            self.stack,
            drop_native=self.drop_native,
            known=self.known,
            failed=failed,
            bases=self.bases,
        )

    def _add(self, result: Imported, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            if not (draft.edits or draft.unplaced):
                raise ForkqError(f"{result.source} changes nothing", "Check that it is the right file.")
            if self.name and self.texts and not self.squash:
                hint = "Leave --name out, or add --squash."
                raise ForkqError("--name names one patch, and the input holds several", hint)
            chosen = None if self.texts else self.name
            name = chosen or patch_name(draft.name_from, self.taken, otherwise=draft.header.summary)
            header = draft.header
            if not header.summary:
                header = replace(header, summary=name.removesuffix(".patch").replace("-", " ").capitalize())
            if not header.author and not header.field("Origin"):
                header = replace(header, fields=(("Origin", f"other, {PurePath(result.source).name}"), *header.fields))
            self.texts[name] = write_patch(str(header), draft.edits)
            if self.bases:
                self.steps.append(RebuiltStep(Patch(name, "", str(header), ()), draft.edits, [], draft.unplaced))
                self.stack.tree.changes.update(changes_of(draft.edits))
            else:
                self.stack.push_text(name, self.texts[name])
            self.taken.add(name)
            result.patches.append(name)

    def write(self) -> list[Problem]:
        """Append the patches. Gives the problems that ``check`` will find: they are easier to fix in a checkout."""
        self.stack.require("the result")
        if not self.texts:
            self._explain_nothing()
        if self.squash and len(self.texts) > 1:
            self._squash()
        problems = problems_of(self.stack, self.series.queue.kernels())
        self.series.queue.commit(self.series.writes([*self.series.listing.names, *self.texts], self.texts))
        return [problem for problem in problems if problem.patch in self.texts]

    def merge(self) -> Report:
        """Merge the patches into the series, or stop at the first that needs a person."""
        release = self.bases and self.bases.release
        headers = [step.patch.header for step in self.steps]
        squashed = str(_joined(headers)) if self.squash and len(headers) > 1 else None
        job = Backport.of(self.series, self.steps, release.pin if release else None, squashed)
        carrier = carry(job)
        if all(patch.status == "upstream" for patch in carrier.patches if patch.name in self.texts):
            raise AlreadyUpstream(", ".join(result.source for result in self.results if result.patches), self.stack)
        stops.discard(self.series.queue)
        return run(job, carrier)

    def _explain_nothing(self) -> None:
        notes = "; ".join(note for result in self.results for note in result.notes)
        if self.failed:
            raise ForkqError("nothing could be imported" + (notes and f" ({notes})"), problems=self.failed)
        if present := [result.source for result in self.results if result.already_upstream]:
            raise AlreadyUpstream(", ".join(present), self.stack)
        if not self.drop_native:
            raise ForkqError(
                f"nothing is left to import ({notes})", f"A patch must change a file that {self.series.name} ships."
            )

    def _squash(self) -> None:
        """Replace the gathered patches by one, under the name of the first."""
        headers = [step.patch.header for step in self.stack.steps if step.name in self.texts]
        name, changes, self.stack = next(iter(self.texts)), self.stack.tree.changes, self.series.applied()
        if not (edits := edits_between(self.stack.tree, changes)):
            raise ForkqError("together, the commits change nothing", "Check that they are the right ones.")
        self.texts = {name: write_patch(str(_joined(headers)), edits)}
        self.stack.push_text(name, self.texts[name])
        for result in self.results:
            result.patches = [name] if result.patches else []


def _backport(draft: Draft, url: str, data: bytes) -> Draft:
    """*draft* with an ``Origin`` field that says where it came from, and exactly what was fetched."""
    commit = f"commit {draft.commit}, " if draft.commit else ""
    origin = ("Origin", f"backport, {url} ({commit}sha256 {sha256(data)})")
    fields = (origin, *draft.header.fields)
    if not draft.header.field("Forwarded"):
        fields += (("Forwarded", "not-needed"),)
    name_from = draft.header.summary or "-".join(["backport", PurePath(url).stem[:12]])
    return replace(draft, name_from=name_from, header=replace(draft.header, fields=fields))


def _joined(headers: list[Header]) -> Header:
    """The first of *headers*, with the messages, authors and fields of the others."""
    first, *others = headers
    messages = (text for header in others for text in (f"* {header.summary}", header.body))
    authors = [("Co-authored-by", header.author) for header in others if header.author not in ("", first.author)]
    fields = dict.fromkeys([*(field for header in headers for field in header.fields), *authors])
    return replace(first, body="\n\n".join(filter(None, [first.body, *messages])), fields=tuple(fields))


def _chosen_name(name: str, series: Series) -> str:
    name = name.removesuffix(".patch") + ".patch"
    if not re.fullmatch(r"\w[\w.+-]{0,150}\.patch", name):
        raise ForkqError(f"{name!r} is not a patch name", "Use letters, digits and dashes, as in int8-lm-head.")
    if name in series.listing.names:
        raise ForkqError(f"{series.name} has {name} already", "Choose another name.")
    return name
