"""``forkq import``: diffs, mailboxes, scripts and edited installations become canonical patches."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from forkq.base.errors import ForkqError, Problem
from forkq.check.soundness import problems_of
from forkq.importer.diffs import read_diffs
from forkq.importer.draft import Draft
from forkq.importer.scripts import ScriptOptions, is_script, run_script
from forkq.importer.site import capture_site
from forkq.importer.transport import to_text
from forkq.patch import write_patch
from forkq.queue import Series, patch_name


@dataclass
class Imported:
    """What one input became. *notes* say what was mended or left out."""

    source: str
    patches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Importer:
    """Gathers patches on top of a series, and writes all of them or none."""

    def __init__(self, series: Series, name: str | None = None, *, drop_native: bool = False) -> None:
        self.series = series
        self.drop_native = drop_native
        self.stack = series.applied()
        self.name = _chosen_name(name, series) if name is not None else None
        self.texts: dict[str, str] = {}
        self.taken = {*series.listing.names, *(path.name for path in series.patch_folder.glob("*"))}
        self.results: list[Imported] = []

    def add_file(self, label: str, data: bytes, *, script: ScriptOptions, announce: Callable[[str], None]) -> None:
        result = Imported(label)
        text = to_text(label, data, result.notes)
        if is_script(label, text):
            announce(f"Executing {label} with your permissions, against a scratch copy of {self.series.name}.")
            self._add(result, [run_script(label, text, result.notes, self.stack, script)])
        else:
            self._add(result, read_diffs(label, text, result.notes, self.stack, drop_native=self.drop_native))

    def add_site(self, folder: Path) -> None:
        result = Imported("an installation")
        self._add(result, [capture_site(folder, result.notes, self.stack)])

    def _add(self, result: Imported, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            if not draft.edits:
                raise ForkqError(f"{result.source} changes nothing", "Check that it is the right file.")
            if self.name and self.texts:
                raise ForkqError("--name names one patch, and the input holds several", "Leave --name out.")
            name = self.name or patch_name(draft.name_from, self.taken, otherwise=draft.header.summary)
            header = draft.header
            if not header.summary:
                header = replace(header, summary=name.removesuffix(".patch").replace("-", " ").capitalize())
            if not header.author and not header.field("Origin"):
                header = replace(header, fields=(("Origin", f"other, {PurePath(result.source).name}"), *header.fields))
            self.texts[name] = write_patch(str(header), draft.edits)
            self.stack.push_text(name, self.texts[name])
            self.taken.add(name)
            result.patches.append(name)
        result.notes = list(dict.fromkeys(result.notes))
        self.results.append(result)

    def write(self) -> list[Problem]:
        """Append the patches. Gives what ``check`` will say of them: a fork is mended more easily once it is in."""
        self.stack.require("the result")
        if not self.texts and not self.drop_native:
            notes = "; ".join(note for result in self.results for note in result.notes)
            raise ForkqError(
                f"nothing is left to import ({notes})", f"A patch must change a file that {self.series.name} ships."
            )
        problems = problems_of(self.stack, self.series.queue.kernels())
        self.series.queue.commit(self.series.writes([*self.series.listing.names, *self.texts], self.texts))
        return [problem for problem in problems if problem.patch in self.texts]


def _chosen_name(name: str, series: Series) -> str:
    name = name.removesuffix(".patch") + ".patch"
    if not re.fullmatch(r"\w[\w.+-]{0,150}\.patch", name):
        raise ForkqError(f"{name!r} is not a patch name", "Use letters, digits and dashes, as in int8-lm-head.")
    if name in series.listing.names:
        raise ForkqError(f"{series.name} has {name} already", "Choose another name.")
    return name
