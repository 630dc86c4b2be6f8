"""``forkq refresh SERIES``: giving hunks their right numbers after patches were dropped or reordered by hand."""

from collections.abc import Sequence
from contextlib import suppress

from forkq.base import limits
from forkq.base.errors import ForkqError, failures
from forkq.patch import Patch
from forkq.patch.reader import read_patch
from forkq.queue import Series
from forkq.queue.apply import Stack, Step, apply_patches
from forkq.refresh.carry import Carrier
from forkq.refresh.run import Report
from forkq.upstream.fetch import open_upstream


def renumber(series: Series, *, dry_run: bool = False) -> Report:
    patches = series.patches()
    upstream = open_upstream(series.pin, series.queue.root)
    placed = apply_patches(upstream, patches, relocate=True)
    steps = (
        _steps_in_any_order(Stack(upstream), patches, _unlisted(series)) if failures(placed.problems) else placed.steps
    )
    carrier = Carrier([Stack(upstream)], Stack(upstream), series.queue.kernels())
    for step in steps:
        carrier.push(carrier.merge(step))
    if len(steps) < len(patches) or any(patch.conflicts for patch in carrier.patches):
        raise ForkqError(
            f"{series.name} cannot be renumbered: a patch depends on one that is gone or comes later",
            "Restore the series, run `forkq checkout`, drop or reorder with `git rebase -i upstream`, and export.",
            failures(placed.problems),
        )
    carrier.judge()
    texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
    changed = [patch.name for patch in patches if texts.get(patch.name) != patch.text]
    if not dry_run:
        series.queue.commit(series.writes(list(texts), texts))
    verb = "Would renumber" if dry_run else "Renumbered"
    notes = [f"{verb} {', '.join(changed)}." if changed else "Every hunk has its right numbers already."]
    return Report(series.name, series.name, carrier.patches, notes)


def _unlisted(series: Series) -> list[Patch]:
    patches = []
    for name in series.unlisted():
        with suppress(ForkqError):
            patches.append(read_patch(name, limits.read(series.patch_folder / name, limits.PATCH_BYTES)))
    return patches


def _steps_in_any_order(stack: Stack, listed: Sequence[Patch], dropped: Sequence[Patch]) -> list[Step]:
    """What each listed patch does, learnt by applying them in an order that works.

    A patch's context may hold lines of one that now comes later, or that is unlisted but still in its folder.
    """
    waiting = [*listed, *dropped]
    steps: dict[str, Step] = {}
    while len(steps.keys() & {patch.name for patch in listed}) < len(listed):
        ready = next((patch for patch in waiting if _applies(stack, patch)), None)
        if ready is None:
            return []
        waiting.remove(ready)
        steps[ready.name] = stack.push(ready, relocate=True)
    return [steps[patch.name] for patch in listed]


def _applies(stack: Stack, patch: Patch) -> bool:
    trial = stack.branch()
    trial.push(patch, relocate=True)
    return not trial.problems
