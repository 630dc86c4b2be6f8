"""Going on with a stopped ``refresh``, ``add`` or ``propagate``, or giving it up."""

from forkq.base.errors import ForkqError
from forkq.base.tree import Overlay, read_file
from forkq.merge.lines import has_markers
from forkq.outputs.checkout import Checkout
from forkq.queue import Queue
from forkq.refresh import memory, stops
from forkq.refresh.adding import Addition
from forkq.refresh.backporting import Backport
from forkq.refresh.propagating import propagate_pending
from forkq.refresh.run import Job, Report, run
from forkq.refresh.state import State, Stop, present, unpack
from forkq.upstream.fetch import open_upstream


def resume(queue: Queue, *, skip: bool = False, accept: bool = False) -> list[Report]:
    """A report for each series that was worked on; only ``propagate`` has several."""
    state = State.load(queue)
    notes = []
    if (stop := state.stop) and skip:
        notes = stops.save_others(queue, stop, f"your edits for {stop.patch}")
        state.skipped.append(stop.patch)
        state.stop = None
        queue.commit(state.writes(queue))
    elif stop and Checkout.exists(stops.folder_of(queue)):
        notes = _take_resolution(queue, state, stop, accept=accept)
    if state.since:
        reports = propagate_pending(queue, state)
    else:
        reports = [run((Backport if state.backport else Addition if state.origin else Job)(queue, state))]
    reports[0].notes[:0] = notes
    return reports


def _take_resolution(queue: Queue, state: State, stop: Stop, *, accept: bool) -> list[str]:
    """Record what the person left in the checkout, and give the notes on it.

    The stop stays in the state until the next one replaces it: if this run fails, the checkout is read again.
    """
    if stops.was_reset(queue, stop):
        note = f"The checkout had nothing of {stop.patch} left, so it is shown again. To drop the patch, use --skip."
        return [note, *stops.save_others(queue, stop, "your new files")]
    before, after = stops.read(queue, stop, open_upstream(state.target_pin(), queue.root), accept=accept)
    state.resolve(stop, before, after)
    shown = Overlay(present(before), unpack(stop.shown))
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


def standing(queue: Queue) -> dict[str, object]:
    """Where the stopped refresh stands. It reads the state and the checkout, and merges nothing."""
    if not State.path(queue).exists():
        return {"in_progress": False}
    state, folder = State.load(queue), stops.folder_of(queue)
    shown = state.stop.shown if state.stop and Checkout.exists(folder) else {}
    marked = [path for path in shown if (folder / path).is_file() and has_markers(read_file(folder / path).lines)]
    return {
        "in_progress": True,
        "command": state.command,
        "from": state.source,
        "to": state.target,
        "stopped_at": state.stop and state.stop.patch,
        "checkout": folder if shown else None,
        "unresolved": marked,
        "problems": state.stop.problems if state.stop else [],
        "proposals": list(state.stop.proposals) if state.stop else [],
        "done": state.stop.done if state.stop else [],
        "ahead": state.stop.ahead if state.stop else [],
        "skipped": state.skipped,
        "pending": state.pending,
    }
