"""A refresh from start to end. Each command runs it again from the start, with what a person has decided."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from forkq.base.errors import ForkqError, Problem, failures
from forkq.base.text import encode
from forkq.base.tree import Edit, Tree
from forkq.patch import Patch, edits_between, write_patch
from forkq.queue import Queue, Series, Writes
from forkq.queue.apply import Stack, Step
from forkq.queue.manifest import sha256
from forkq.queue.pinning import Origin, make_pin, pin_files, release_name
from forkq.queue.selection import listed_name
from forkq.refresh import memory, saving, shared_kernels, stops
from forkq.refresh.carry import CarriedPatch, Carrier
from forkq.refresh.selections import broken_profiles, new_series_writes
from forkq.refresh.state import Resolution, State, pack, present, unpack
from forkq.upstream.fetch import open_upstream
from forkq.upstream.pin import Artifact, Pin, SeriesName


@dataclass
class Report:
    source: SeriesName
    target: SeriesName
    patches: list[CarriedPatch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stopped_at: str | None = None
    checkout: Path | None = None
    written: bool = False
    unchanged: bool = False  # what was written is what the target had
    command: str = "refresh"

    @property
    def needs_a_person(self) -> bool:
        return any(patch.status in ("conflict", "broken") for patch in self.patches)


def start(
    series: Series,
    version: str,
    *,
    wheels: Sequence[str] = (),
    rev: str | None = None,
    packed: Artifact | None = None,
    only: Sequence[str] = (),
    dry_run: bool = False,
) -> Report:
    queue = series.queue
    if not dry_run:
        State.require_none(queue)
    name = release_name(series.name.upstream, version.removeprefix(f"{series.name.upstream}/"))
    if name == series.name:
        if version.strip().lower().endswith("latest"):
            return Report(name, name, notes=[f"{name} is the latest release: nothing to carry."])
        raise ForkqError(f"{name} exists already: it is the series itself", f"`forkq refresh {name}` renumbers it.")
    names = [listed_name(series, text) for text in only]
    target = queue.lookup(name)
    if target.exists and target.listing.names and not (only or dry_run):
        hint = f"Carry single patches into it with --patch NAME, or remove series/{name} and diffs/{name}."
        raise ForkqError(f"{name} exists already", hint)
    pin = target.pin if target.exists and not (wheels or rev or packed) else _new_pin(series, name, wheels, rev, packed)
    if target.exists and {a.sha256 for a in pin.artifacts} - {a.sha256 for a in target.pin.artifacts} and not dry_run:
        raise ForkqError(f"{name} exists already, with another pin", f"Change that with `forkq pin {name} --replace`.")
    if not dry_run:
        stops.discard(queue)
    return run(Job(queue, State(str(series.name), str(name), pin.as_dict(), names)), dry_run=dry_run)


def _new_pin(series: Series, name: SeriesName, wheels: Sequence[str], rev: str | None, packed: Artifact | None) -> Pin:
    """Release *name*, from the kind of source that *series* has."""
    old, root = series.pin, series.queue.root
    built = bool(wheels or packed)
    origin = Origin(tuple(wheels), sdist=old.source == "sdist" and not built, packed=packed)
    if old.source == "git" and not built:
        place = old.artifacts[0]
        origin = Origin(git=place.url or str(root / (place.path or "")), rev=rev or f"v{name.version}")
    elif rev:
        raise ForkqError(f"--rev needs a git pin, and {series.name} has none", "Leave it out.")
    prefix = old.source_prefix if old.source == "wheel" or built else None
    return replace(make_pin(name, origin, root, old.package, prefix), overrides=old.overrides)


def _digest(step: Step) -> str:
    return sha256(encode(step.name + step.patch.text))


class Job:
    """What one run carries, and how it writes the result. ``add`` and ``propagate`` differ from a refresh only here."""

    carrier_type: type[Carrier] = Carrier

    def __init__(self, queue: Queue, state: State) -> None:
        self.queue, self.state, self.pin = queue, state, state.target_pin()
        self.target = queue.lookup(self.pin.name)

    @cached_property
    def source(self) -> Series:
        return self.queue.series(self.state.source)

    @cached_property
    def old(self) -> Stack:
        return self.source.applied()

    @cached_property
    def existing(self) -> Stack | None:
        """The target's own patches, when single patches go into it."""
        return self.target.applied() if self.target.exists and self.target.listing.names and self.state.only else None

    def kernels(self) -> Tree:
        return self.queue.kernels()

    def carried(self) -> list[Step]:
        return [step for step in self.old.steps if step.name in self.state.only or not self.state.only]

    def steps(self) -> list[Step]:
        """All that make up the target. A carried patch takes the place of its namesake, or else comes last."""
        return list(
            {step.name: step for step in (*(self.existing.steps if self.existing else ()), *self.carried())}.values()
        )

    def notes(self, carrier: Carrier, report: Report) -> list[str]:
        """What to say of the result, also in a dry run."""
        if not self.state.only:
            return broken_profiles(self.source, carrier)
        return [note for _, notes in self._replaced(report) for note in notes]

    def writes(self, carrier: Carrier, report: Report) -> Writes:
        texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
        if self.existing or self.target.disabled or self.state.origin:
            files = self.target.writes(list(texts), texts)
        else:
            files = new_series_writes(self.source, self.target, carrier, report.notes, whole=not self.state.only)
        if not self.target.exists:
            files |= pin_files(self.target, self.pin)
            if self.pin.overrides:
                report.notes.append(f"The pin keeps the overrides of {', '.join(self.pin.overrides)}: check them.")
        replaced = {patch.name: encode(patch.text) for patch, _ in self._replaced(report)}
        report.notes += saving.save(self.queue, f"the earlier copies from {self.pin.name}", replaced)
        return files

    def _replaced(self, report: Report) -> Iterator[tuple[Patch, list[str]]]:
        """The target's patches that lose lines to their carried namesakes, each with the notes that list the lines."""
        carried = {patch.name: patch for patch in report.patches if not patch.conflicts}
        for step in self.existing.steps if self.existing else ():
            if step.name in carried and (lost := saving.replaced_lines(step.patch, carried[step.name].text)):
                heading = f"{step.name} replaces the copy in {report.target}, which alone has these lines:"
                yield step.patch, [heading, *(f"  {line}" for line in lost)]


def carry(job: Job) -> Carrier:
    """Merge and judge, in memory."""
    stacks = [job.old, *([job.existing] if job.existing else [])]
    carrier = job.carrier_type(stacks, Stack(open_upstream(job.pin, job.queue.root)), job.kernels())
    for step in (step for step in job.steps() if step.name not in job.state.skipped):
        carrier.push(_merged(job.queue, job.state, carrier, step))
    carrier.new.require(str(job.pin.name))
    carrier.judge(old_kernels=job.state.kernels_then())
    return carrier


def run(job: Job, carrier: Carrier | None = None, *, dry_run: bool = False, then: State | None = None) -> Report:
    """Write the result of *job*, or stop at its first conflict. *then* is the state that follows a written result."""
    queue, state = job.queue, job.state
    if job.target.exists and job.target.listing.names and not (state.only or dry_run):
        raise ForkqError(f"{job.pin.name} was created while this refresh waited", "Run `forkq refresh --abort`.")
    carrier = carrier or carry(job)
    report = Report(job.source.name, job.pin.name, command=state.command)
    carried = {step.name for step in job.carried()}
    report.patches = [patch for patch in carrier.patches if patch.name in carried or patch.status != "clean"]
    report.notes = [*(f"{name}: skipped" for name in state.skipped), *job.notes(carrier, report)]
    if dry_run:
        return report
    if report.needs_a_person:
        return _stop(queue, state, carrier, report)
    shared_kernels.require_others_sound(queue, state, carrier.kernels)
    files = job.writes(carrier, report)
    report.notes += saving.save(queue, "your resolutions of patches that are gone", _unused(state, carrier))
    stops.discard(queue)
    queue.commit(files | (then.writes(queue) if then else {State.path(queue): None}))
    return replace(report, written=True)


def _unused(state: State, carrier: Carrier) -> dict[str, bytes]:
    """As patch files, the resolutions whose patch was skipped later, or has left the old series."""
    used = [state.resolution(patch.name, _digest(patch.step)) for patch in carrier.patches]
    unused = (entry for entry in state.resolved if entry not in used)
    return {entry.patch or f"{entry.digest[:8]}.patch": encode(write_patch("", _edits(entry))) for entry in unused}


def _edits(resolution: Resolution) -> list[Edit]:
    return edits_between(present(unpack(resolution.before)), unpack(resolution.after))


def _merged(queue: Queue, state: State, carrier: Carrier, step: Step) -> CarriedPatch:
    patch = carrier.merge(step)
    if resolution := state.resolution(step.name, _digest(step)):
        by_rule = {file.path: file for file in patch.files if file.status != "conflict"}
        patch = carrier.merge(step, _edits(resolution))
        for index, file in enumerate(patch.files):
            if file.path in by_rule and by_rule[file.path].changes == file.changes:
                patch.files[index] = by_rule[file.path]
            elif file.status != "conflict":
                patch.files[index] = replace(file, status="resolved", rules=["by hand"])
        patch.problems += _changed_since(resolution, step, state.source)
    memory.reuse(queue, patch, carrier.new.tree)
    return patch


def _changed_since(resolution: Resolution, step: Step, source: str) -> list[Problem]:
    """A problem, which stops the refresh again, if the patch changes other lines than it did when it was resolved."""
    then, now = resolution.lines, saving.changed_lines(step.patch)
    if resolution.digest == _digest(step) or then == now:
        return []
    lines = [f"the patch changed in {source} after the refresh stopped at it"]
    if then is not None:
        lines += (f"  no longer has {line}" for line in saving.missing_from(now, then))
        lines += (f"  now has {line}" for line in saving.missing_from(then, now))
    return [Problem("\n".join(lines), step.name, hint="Your edits are kept. Make the same change in the checkout.")]


def _stop(queue: Queue, state: State, carrier: Carrier, report: Report) -> Report:
    index, patch = next((i, p) for i, p in enumerate(carrier.patches) if p.status in ("conflict", "broken"))
    stack = Stack(carrier.new.upstream)
    for earlier in carrier.patches[:index]:
        if earlier.text:
            stack.push_text(earlier.name, earlier.text)
    if state.old_kernels is None:
        state.old_kernels = pack(dict(carrier.kernels))
    report.notes += shared_kernels.advice(patch.problems, carrier.kernels)
    state.stop = None  # while the checkout changes, it is not a resolution of anything
    queue.commit(state.writes(queue))
    names = [each.name for each in report.patches]
    position, problems = names.index(patch.name), [str(problem) for problem in failures(patch.problems)]
    stop = stops.show(queue, stack, patch, _digest(patch.step))
    state.stop = replace(stop, problems=problems, done=names[:position], ahead=names[position + 1 :])
    queue.commit(state.writes(queue))
    return replace(report, stopped_at=patch.name, checkout=stops.folder_of(queue))
