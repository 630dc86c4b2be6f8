"""``forkq propagate``: carrying the change made to one patch to its namesakes in other series.

The change is merged as a patch of its own, right after the namesake, and is folded into that once the series is sound.
"""

from collections.abc import Sequence
from functools import cached_property

from forkq.base.errors import ForkqError
from forkq.base.git import Repository
from forkq.base.text import encode, split_lines
from forkq.base.tree import Edit, Overlay, changes_of
from forkq.merge.lines import merge_lines
from forkq.patch import Patch, edits_between, write_patch
from forkq.patch.reader import read_patch
from forkq.queue import Queue, Series, Writes
from forkq.queue.apply import Stack, Step, respell
from forkq.queue.revisions import series_at
from forkq.queue.selection import listed_name
from forkq.refresh import saving, stops
from forkq.refresh.carry import Carrier
from forkq.refresh.run import Job, Report, run
from forkq.refresh.state import State


def propagate(
    source: Series, text: str, targets: Sequence[Series], since: str, *, dry_run: bool = False
) -> list[Report]:
    """Without *targets*, every other series of the same upstream that has the patch. Each is written once done."""
    queue, name = source.queue, listed_name(source, text)
    if not dry_run:
        State.require_none(queue)
    others = [series for series in queue.series_of(source.name.upstream) if series.name != source.name]
    for target in targets:
        if target not in others:
            raise ForkqError(f"--to {target.name} is not another series of {source.name.upstream}", "Leave it out.")
        listed_name(target, name)
    names = [str(series.name) for series in others if (series in targets if targets else name in series.listing.names)]
    if not names:
        hint = f"Carry the whole patch with `forkq refresh {source.name} --to VERSION --patch {name}`."
        raise ForkqError(f"no other series of {source.name.upstream} has {name}", hint)
    if not (commit := Repository(queue.root).resolve(since)):
        hint = "Keep the queue in git, and name a commit from before the change with --since."
        raise ForkqError(f"{since!r} is not a git revision of {queue.root}", hint)
    state = _state_for(queue, str(source.name), name, commit, names)
    if not dry_run:
        stops.discard(queue)
    reports = propagate_pending(queue, state, dry_run=dry_run)
    disabled = (series.name for series in others if name in series.disabled and not targets)
    reports[-1].notes += [
        f"{name} is disabled in {series}, so that copy does not get the change." for series in disabled
    ]
    return reports


def propagate_pending(queue: Queue, state: State, *, dry_run: bool = False) -> list[Report]:
    """Work on the target of *state*, then on the pending ones, until one stops."""
    change, reports = _Change(queue.series(state.source), state.only[0], state.since or ""), []
    current: State | None = state
    while current:
        then = _state_for(queue, state.source, change.name, change.since, current.pending) if current.pending else None
        reports.append(run(_Propagation(queue, current, change), dry_run=dry_run, then=then))
        current = then if reports[-1].written or dry_run else None
    return reports


def _state_for(queue: Queue, source: str, name: str, since: str, targets: Sequence[str]) -> State:
    return State(
        source, targets[0], queue.series(targets[0]).pin.as_dict(), [name], since=since, pending=[*targets[1:]]
    )


class _Change:
    """How the patch *name* of *source* differs from what it was at the commit *since*."""

    def __init__(self, source: Series, name: str, since: str) -> None:
        self.name, self.since, self.stack = listed_name(source, name), since, source.applied()
        earlier, _ = series_at(source, since)
        steps = earlier.steps if earlier and earlier.upstream.pin.name == source.name else []
        if not (then := next((step for step in steps if step.name == name), None)):
            hint = f"Carry the whole patch with `forkq refresh {source.name} --to VERSION --patch {name}`."
            raise ForkqError(f"{source.name} had no {name} at {since[:12]}", hint)
        now = next(step for step in self.stack.steps if step.name == name)
        self.preambles = then.patch.preamble, now.patch.preamble
        edits = self._edits(then, now)
        if not edits and then.patch.preamble == now.patch.preamble:
            hint = "If the change is committed, name the commit before it, as in --since HEAD~1."
            raise ForkqError(f"{name} has not changed in {source.name} since {since[:12]}", hint)
        label, text = f"the change to {name}", write_patch("", edits)
        self.step = Step(read_patch(label, encode(text)) if edits else Patch(label, "", "", ()), edits, [])

    def _edits(self, then: Step, now: Step) -> list[Edit]:
        """The earlier patches may have changed too, so the old version is first put where the new one is."""
        below = Stack(self.stack.upstream)
        for step in self.stack.steps[: self.stack.steps.index(now)]:
            below.tree.changes |= changes_of(step.edits)
        old = Carrier([self.stack], below, {}).merge(then)
        if old.conflicts:
            raise ForkqError(
                f"the change to {self.name} cannot be told from changes to the patches before it",
                "Commit and propagate one patch's change at a time.",
                old.problems,
            )
        after = Overlay(below.tree, changes_of(now.edits))
        paths = {*old.changes, *after.changes}
        return edits_between(Overlay(below.tree, old.changes), {path: after.get(path) for path in paths})


class _Propagation(Job):
    def __init__(self, queue: Queue, state: State, change: _Change) -> None:
        super().__init__(queue, state)
        self._change = change

    @cached_property
    def old(self) -> Stack:
        return self._change.stack

    def carried(self) -> list[Step]:
        return [self._change.step]

    def steps(self) -> list[Step]:
        name = listed_name(self.target, self._change.name)
        own = self.existing.steps if self.existing else []
        return [each for step in own for each in (step, *self.carried() * (step.name == name))]

    def _preamble(self) -> str | None:
        """The namesake's header with the change; None if they conflict."""
        own = next(step.patch.preamble for step in self.steps() if step.name == self._change.name)
        merge = merge_lines(*map(split_lines, (*self._change.preambles, own)))
        return None if merge.conflicts else "".join(merge.lines())

    def notes(self, carrier: Carrier, report: Report) -> list[str]:
        return [] if self._preamble() is not None else [f"The header differs in {self.target.name}: edit it by hand."]

    def writes(self, carrier: Carrier, report: Report) -> Writes:
        change, stack, texts = self._change, Stack(carrier.new.upstream), dict[str, str]()
        if change.step.name in self.state.skipped:
            report.unchanged = True
            return {}
        results = {step.name: changes_of(step.edits) for step in carrier.new.steps}
        results[change.name] = results.get(change.name, {}) | results.pop(change.step.name, {})
        for patch in (step.patch for step in self.steps() if step is not change.step):
            preamble = self._preamble() if patch.name == change.name else None
            if edits := edits_between(stack.tree, results.get(patch.name, {})):
                texts[patch.name] = respell(patch, patch.preamble if preamble is None else preamble, stack, edits)
                stack.push_text(patch.name, texts[patch.name])
        stack.require(str(self.target.name))
        stored = {patch.name: patch.text for patch in self.target.patches()}
        report.unchanged = texts == stored
        old = {name: encode(text) for name, text in stored.items() if name not in texts}
        report.notes += saving.save(self.queue, f"the patches of {self.target.name} of which nothing is left", old)
        return self.target.writes(list(texts), texts)
