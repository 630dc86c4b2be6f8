"""``forkq add``: taking patches from another queue, with the patches and the kernels that they need."""

import ast
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from forkq.base import syntax
from forkq.base.errors import ForkqError, Problem
from forkq.base.text import encode
from forkq.base.transaction import Content
from forkq.base.tree import File, Tree
from forkq.check import subsets_of
from forkq.check.subsets import reached_kernels
from forkq.patch import Patch
from forkq.queue import Queue, Series, Writes
from forkq.queue.apply import Stack, Step
from forkq.queue.manifest import sha256
from forkq.queue.profiles import find_patch, nearest
from forkq.queue.selection import listed_name
from forkq.refresh import saving, stops
from forkq.refresh.carry import Carrier
from forkq.refresh.run import Job, Report, carry, run
from forkq.refresh.state import State

_RECORD = "series/added.json"


@dataclass
class Record:
    """Hashes of what ``add`` took, as the other queue had it. They tell its updates from the user's own edits."""

    patches: dict[str, dict[str, str]] = field(default_factory=dict)  # by series/patch: "from" and "sha256"
    kernels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, queue: Queue) -> "Record":
        path = queue.root / _RECORD
        try:
            table = json.loads(path.read_bytes()) if path.exists() else vars(cls())
            patches = {key: {"from": e["from"], "sha256": e["sha256"]} for key, e in table["patches"].items()}
            return cls(patches, dict(table["kernels"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ForkqError(f"{_RECORD} is damaged", "Restore it from git, or delete it.") from None


class Addition(Job):
    """The patches *state.only*, from a series of the queue *state.origin*, except those that the target keeps."""

    def __init__(self, queue: Queue, state: State, old: Stack | None = None) -> None:
        super().__init__(queue, state)
        self.origin = Queue.find(queue.root / (state.origin or ""))
        self._old = old

    @cached_property
    def source(self) -> Series:
        return self.origin.series(self.state.source)

    @cached_property
    def old(self) -> Stack:
        if self._old:
            return self._old
        subsets = subsets_of(self.source)
        return subsets.stack(subsets.completed([listed_name(self.source, name) for name in self.state.only]))

    def carried(self) -> list[Step]:
        return [step for step in self.old.steps if step.name not in self.state.kept]

    def steps(self) -> list[Step]:
        """A new patch comes last, or before the updated patches that follow it in the other queue."""
        steps, carried = super().steps(), self.carried()
        for step, following in reversed(list(pairwise(carried))):
            if step.name not in self.target.listing.names and steps.index(following) < steps.index(step):
                steps.insert(steps.index(following), steps.pop(steps.index(step)))
        return steps

    @cached_property
    def _taken(self) -> dict[str, File]:
        """The kernels to write. One that the user has changed while the run was stopped stays theirs."""
        theirs, ours = self.origin.kernels(), self.queue.kernels()
        wanted = self.state.kernels.items()
        return {name: theirs[name] for name, found in wanted if name in theirs and _hash(ours.get(name)) == found}

    def kernels(self) -> Tree:
        return self.queue.kernels() | self._taken

    def writes(self, carrier: Carrier, report: Report) -> Writes:
        files, record, ours = super().writes(carrier, report), Record.load(self.queue), self.queue.kernels()
        written = {step.name for step in carrier.new.steps}
        for patch in (step.patch for step in self.carried() if step.name in written):
            entry = {"from": self.state.source, "sha256": sha256(encode(patch.text))}
            record.patches[f"{self.target.name}/{patch.name}"] = entry
        taken = self._taken if written.intersection(self.state.only) else {}
        edited = {f"kernels/{n}": ours[n].data for n in taken if n in ours and _hash(ours[n]) != record.kernels.get(n)}
        report.notes += [f"{'Replaced' if name in ours else 'Added'} kernels/{name}" for name in taken]
        report.notes += saving.save(self.queue, "your versions of the kernels", edited)
        theirs = self.origin.kernels()
        reached = reached_kernels(self.old, theirs, self.old.steps)
        record.kernels |= {n: sha256(theirs[n].data) for n in reached if (taken.get(n) or ours.get(n)) == theirs[n]}
        files |= {self.queue.root / "kernels" / n: Content(f.data, f.mode & 0o777) for n, f in taken.items()}
        return files | {self.queue.root / _RECORD: json.dumps(vars(record), indent=2, sort_keys=True).encode() + b"\n"}


@dataclass
class Added:
    """*updates* are the patches and kernels of which the other queue has a newer version that was not taken."""

    report: Report | None
    updates: list[str]


def add(
    target: Series, texts: Sequence[str], origin: Queue, *, update: bool, force: bool, dry_run: bool = False
) -> Added:
    """Try the releases of *origin* that have the patches, the nearest first, and take the one that carries best."""
    queue = target.queue
    if origin.root == queue.root:
        raise ForkqError("that is this queue itself", "Use `forkq refresh SERIES --to VERSION --patch NAME`.")
    if not dry_run:
        State.require_none(queue)
    record, tried = Record.load(queue), list[tuple[tuple[int, int], Addition, Carrier, list[str]]]()
    present = {patch.name: patch for patch in target.patches()}
    for source in _sources(target, texts, origin):
        subsets = subsets_of(source)
        asked = [listed_name(source, text) for text in texts]
        old = subsets.stack(subsets.completed(asked))
        stale = [s.name for s in old.steps if s.name in present and _is_stale(present[s.name], target, origin, record)]
        if stale and not update:  # what only an update needs waits for that update
            needed = subsets.completed([name for name in asked if name not in present])
        else:
            needed = {step.name for step in old.steps}
        new = [name for name in needed if name not in present]
        kernels, updated, edited = _compare_kernels(old, queue.kernels(), origin.kernels(), record)
        offers = [*stale, *(f"kernels/{name}" for name in (*updated, *edited))]
        if not new and not (update if offers else kernels):
            return Added(None, offers)
        _require_consent(updated, edited, update=update, force=force)
        names = [step.name for step in old.steps if step.name in new or (update and step.name in stale)]
        state = State(str(source.name), str(target.name), target.pin.as_dict(), [step.name for step in old.steps])
        state.origin, state.kernels = str(origin.root), kernels | updated | edited
        state.kept = [name for name in state.only if name not in names]
        job = Addition(queue, state, old)
        carrier = carry(job)
        statuses = [patch.status for patch in carrier.patches]
        tried.append(((statuses.count("conflict"), statuses.count("broken")), job, carrier, [] if update else stale))
        if tried[-1][0] == (0, 0):
            break
    _, job, carrier, offers = min(tried, key=lambda attempt: attempt[0])
    if not dry_run:
        stops.discard(queue)
    return Added(run(job, carrier, dry_run=dry_run), offers)


def _sources(target: Series, texts: Sequence[str], origin: Queue) -> list[Series]:
    """The series that have all the patches, the nearest release first."""
    ours = origin.series_of(target.name.upstream)
    known = {name for series in ours for name in series.listing.names}
    for text in texts:
        if not find_patch(text, known):
            hint = f"{nearest(text, known)}`forkq -C {origin.root} list` shows its patches."
            raise ForkqError(f"{origin.root} has no patch {text} for {target.name.upstream}", hint)
        if name := find_patch(text, target.disabled):
            raise ForkqError(f"{target.name} has {name}, but it is disabled", "Uncomment its line in the series.")
    having = [series for series in ours if all(find_patch(text, series.listing.names) for text in texts)]
    if not having:
        raise ForkqError(f"no one series of {origin.root} has all of these patches", "Add them one at a time.")

    def distance(series: Series) -> tuple[int, bool]:
        pairs = zip(*((*s.name.version.release, 0, 0)[:3] for s in (series, target)), strict=True)
        return abs(sum((a - b) * 1000 ** (2 - n) for n, (a, b) in enumerate(pairs))), series.name != target.name

    return sorted(having, key=distance)


def _is_stale(patch: Patch, target: Series, origin: Queue, record: Record) -> bool:
    """Whether the patch changed in *origin* since it was added. Without a record, whether it differs from all there."""
    entry = record.patches.get(f"{target.name}/{patch.name}")
    for series in origin.series_of(target.name.upstream):
        for other in (other for other in series.read()[0] if other.name == patch.name):
            if entry and entry["sha256"] == sha256(encode(other.text)):
                return False
            if saving.changed_lines(other) == saving.changed_lines(patch) and other.header == patch.header:
                return False
    return True


def _compare_kernels(
    old: Stack, ours: Tree, theirs: Tree, record: Record
) -> tuple[dict[str, str | None], dict[str, str | None], dict[str, str | None]]:
    """Of the kernels that *old* needs: those that are new, those with an update, and those that both sides changed.

    Each comes with the hash of the user's file.
    """
    groups: tuple[dict[str, str | None], ...] = {}, {}, {}
    for name in reached_kernels(old, theirs, old.steps):
        mine, taken = ours.get(name), record.kernels.get(name)
        if mine is None or (_holds_no_code(name, mine) and not _holds_no_code(name, theirs[name]) and not taken):
            groups[0][name] = _hash(mine)
        elif _hash(theirs[name]) not in (_hash(mine), taken) and not _holds_no_code(name, theirs[name]):
            groups[1 if _hash(mine) == taken else 2][name] = _hash(mine)
    return groups[0], groups[1], groups[2]


def _require_consent(updated: Collection[str], edited: Collection[str], *, update: bool, force: bool) -> None:
    if edited and not force:
        raise ForkqError(
            "your kernels differ from those that the patches need",
            "Rename yours, or add --force to replace them; copies then go to .forkq/saved/.",
            [Problem("it is your own, or you have changed it", path=f"kernels/{name}") for name in edited],
        )
    if updated and not update:
        raise ForkqError(
            f"the patches need newer versions of {', '.join(f'kernels/{name}' for name in updated)}",
            "Add --update to take them. Patches that you added before use them too, so name those as well.",
        )


def _holds_no_code(name: str, file: File) -> bool:
    """Whether it is an ``__init__.py`` with a docstring at most. Either side's will do then."""
    module = syntax.parse(file.data) if name.endswith("__init__.py") else None
    return module is not None and len(module.body) == (ast.get_docstring(module) is not None)


def _hash(file: File | None) -> str | None:
    return sha256(file.data) if file else None
