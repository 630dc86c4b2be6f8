"""A refresh from start to end. Each command runs it again from the start, with what a person has decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from forkq.base.errors import ForkqError, Problem
from forkq.base.text import encode
from forkq.base.tree import Changes, Edit, Overlay, Tree
from forkq.outputs.checkout import Checkout
from forkq.patch import edits_between, write_patch
from forkq.queue import Queue, Series
from forkq.queue.apply import Stack, Step
from forkq.queue.manifest import sha256
from forkq.queue.pinning import Origin, make_pin, pin_files, release_name
from forkq.queue.selection import listed_name
from forkq.refresh import memory, saving, stops
from forkq.refresh.carry import CarriedPatch, Carrier
from forkq.refresh.selections import broken_profiles, new_series_writes
from forkq.refresh.state import Resolution, State, Stop, unpack
from forkq.upstream.fetch import open_upstream
from forkq.upstream.pin import Pin, SeriesName, pin_from


@dataclass
class Report:
    source: SeriesName
    target: SeriesName
    patches: list[CarriedPatch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stopped_at: str | None = None
    checkout: Path | None = None
    written: bool = False

    @property
    def needs_a_person(self) -> bool:
        return any(patch.status in ("conflict", "broken") for patch in self.patches)


def start(
    series: Series,
    version: str,
    *,
    wheels: Sequence[str] = (),
    rev: str | None = None,
    only: Sequence[str] = (),
    dry_run: bool = False,
) -> Report:
    queue = series.queue
    if not dry_run and State.path(queue).exists():
        raise ForkqError("a refresh is in progress", "Finish it with `forkq refresh --continue`, --skip or --abort.")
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
    pin = target.pin if target.exists and not wheels and not rev else _new_pin(series, name, wheels, rev)
    if target.exists and {a.sha256 for a in pin.artifacts} - {a.sha256 for a in target.pin.artifacts} and not dry_run:
        raise ForkqError(f"{name} exists already, with another pin", f"Change that with `forkq pin {name} --replace`.")
    if not dry_run:
        stops.discard(queue)
    return _run(queue, State(str(series.name), str(name), pin.as_dict(), names), dry_run=dry_run)


def resume(queue: Queue, *, skip: bool = False, accept: bool = False) -> Report:
    state = State.load(queue)
    notes = []
    if (stop := state.stop) and skip:
        notes = stops.save_others(queue, stop, f"your edits for {stop.patch}")
        state.skipped.append(stop.patch)
        state.stop = None
        queue.commit(state.writes(queue))
    elif stop and Checkout.exists(stops.folder_of(queue)):
        notes = _take_resolution(queue, state, stop, accept=accept)
    report = _run(queue, state)
    return replace(report, notes=notes + report.notes)


def _take_resolution(queue: Queue, state: State, stop: Stop, *, accept: bool) -> list[str]:
    """Record what the person left in the checkout, and give the notes on it.

    The stop stays in the state until the next one replaces it: if this run fails, the checkout is read again.
    """
    if stops.was_reset(queue, stop):
        note = f"The checkout had nothing of {stop.patch} left, so it is shown again. To drop the patch, use --skip."
        return [note, *stops.save_others(queue, stop, "your new files")]
    before, after = stops.read(queue, stop, open_upstream(_pin_of(state), queue.root), accept=accept)
    state.resolve(stop, before, after)
    shown = Overlay(_tree(before), unpack(stop.shown))
    queue.commit(memory.remember(queue, stop, shown, after) | state.writes(queue))
    notes = [f"{stop.patch} now also changes {p}." for p in after if p not in stop.shown and after[p] != before[p]]
    notes += [f"{stop.patch} no longer changes {p}." for p in stop.shown if shown.get(p) != after[p] == before[p]]
    return notes + stops.save_others(queue, stop, "the files that are not part of the patch", taken=after)


def abort(queue: Queue) -> list[str]:
    """Forget the refresh and its checkout, and give the notes. Resolutions that `--continue` took stay remembered."""
    notes = []
    try:
        if stop := State.load(queue).stop:
            notes = stops.save_others(queue, stop, f"your edits for {stop.patch}")
    except ForkqError:  # a refresh whose state is damaged can still be given up
        if not State.path(queue).exists():
            raise
    stops.discard(queue)
    queue.commit({State.path(queue): None})
    return notes


def _new_pin(series: Series, name: SeriesName, wheels: Sequence[str], rev: str | None) -> Pin:
    """Release *name*, from the kind of source that *series* has."""
    old, root = series.pin, series.queue.root
    origin = Origin(tuple(wheels), sdist=old.source == "sdist" and not wheels)
    if old.source == "git" and not wheels:
        place = old.artifacts[0]
        origin = Origin(git=place.url or str(root / (place.path or "")), rev=rev or f"v{name.version}")
    elif rev:
        raise ForkqError(f"--rev needs a git pin, and {series.name} has none", "Leave it out.")
    prefix = old.source_prefix if old.source == "wheel" or wheels else None
    return replace(make_pin(name, origin, root, old.package, prefix), overrides=old.overrides)


def _pin_of(state: State) -> Pin:
    return pin_from(state.pin, SeriesName.parse(state.target), "the refresh in progress")


def _tree(files: Changes) -> Tree:
    return {path: file for path, file in files.items() if file}


def _digest(step: Step) -> str:
    return sha256(encode(step.name + step.patch.text))


def _run(queue: Queue, state: State, *, dry_run: bool = False) -> Report:
    source, pin = queue.series(state.source), _pin_of(state)
    target = queue.lookup(pin.name)
    old = source.applied()
    steps = {step.name: step for step in old.steps if step.name in state.only or not state.only}
    stacks = [old]
    if target.exists and target.listing.names and state.only:
        stacks.append(target.applied())
        steps = {step.name: step for step in stacks[1].steps} | steps
    elif target.exists and target.listing.names and not dry_run:
        raise ForkqError(f"{pin.name} was created while this refresh waited", "Run `forkq refresh --abort`.")
    upstream = open_upstream(pin, queue.root)
    carrier = Carrier(stacks, Stack(upstream), queue.kernels())
    report = Report(source.name, pin.name, notes=[f"{name}: skipped" for name in state.skipped])
    for step in (step for step in steps.values() if step.name not in state.skipped):
        carrier.push(_merged(queue, state, carrier, step))
    carrier.new.require(str(pin.name))
    carrier.judge()
    report.patches = [p for p in carrier.patches if p.name in state.only or not state.only or p.status != "clean"]
    replaced = _replaced_patches(report, stacks[1]) if len(stacks) > 1 else {}
    report.notes += [] if state.only else broken_profiles(source, carrier)
    if dry_run:
        return report
    if report.needs_a_person:
        return _stop(queue, state, carrier, report)
    texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
    if len(stacks) > 1 or target.disabled:
        files = target.writes(list(texts), texts)
    else:
        files = new_series_writes(source, target, carrier, report.notes, whole=not state.only)
    if not target.exists:
        files |= pin_files(target, pin)
        if pin.overrides:
            report.notes.append(f"The pin keeps the overrides of {', '.join(pin.overrides)}: check them.")
    report.notes += saving.save(queue, f"the earlier copies from {pin.name}", replaced)
    report.notes += saving.save(queue, "your resolutions of patches that are gone", _unused(state, carrier))
    stops.discard(queue)
    queue.commit(files | {State.path(queue): None})
    return replace(report, written=True)


def _replaced_patches(report: Report, target: Stack) -> dict[str, bytes]:
    """The patches of *target* that lose lines to their carried namesakes. The lines go into the report's notes."""
    carried = {patch.name: patch for patch in report.patches if not patch.conflicts}
    replaced = {}
    for step in target.steps:
        if step.name in carried and (lost := saving.replaced_lines(step.patch, carried[step.name].text)):
            report.notes.append(f"{step.name} replaces the copy in {report.target}, which alone has these lines:")
            report.notes += (f"  {line}" for line in lost)
            replaced[step.name] = encode(step.patch.text)
    return replaced


def _unused(state: State, carrier: Carrier) -> dict[str, bytes]:
    """As patch files, the resolutions whose patch was skipped later, or has left the old series."""
    used = [state.resolution(patch.name, _digest(patch.step)) for patch in carrier.patches]
    unused = (entry for entry in state.resolved if entry not in used)
    return {entry.patch or f"{entry.digest[:8]}.patch": encode(write_patch("", _edits(entry))) for entry in unused}


def _edits(resolution: Resolution) -> list[Edit]:
    return edits_between(_tree(unpack(resolution.before)), unpack(resolution.after))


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
    state.stop = None  # while the checkout changes, it is not a resolution of anything
    queue.commit(state.writes(queue))
    state.stop = stops.show(queue, stack, patch, _digest(patch.step))
    queue.commit(state.writes(queue))
    return replace(report, stopped_at=patch.name, checkout=stops.folder_of(queue))
