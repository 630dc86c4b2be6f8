"""``forkq refresh SERIES``: giving hunks their right numbers after patches were dropped or reordered by hand."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, failures
from forkq.patch import Patch, placement
from forkq.patch.reader import read_patch
from forkq.queue import Series
from forkq.queue.apply import Stack, Step, apply_patches
from forkq.refresh.carry import Carrier
from forkq.refresh.run import Report
from forkq.upstream.fetch import open_upstream

_USE_GIT = (
    "To drop or reorder safely, restore the series, run `forkq checkout` and `git rebase -i upstream`, and export."
)


def renumber(series: Series, *, dry_run: bool = False) -> Report:
    patches = series.patches()
    upstream = open_upstream(series.pin, series.queue.root)
    placed = apply_patches(upstream, patches, relocate=True)
    dropped = [*_unlisted(series), *series.disabled_patches()]
    steps = _steps_in_any_order(Stack(upstream), patches, dropped) if failures(placed.problems) else placed.steps
    if doubts := list(_doubts(steps, dropped)):
        raise ForkqError(
            f"{series.name} cannot be renumbered: a hunk may belong to other code that looks the same",
            f"If the place is right, correct the hunk's @@ line and move unlisted patches out of diffs/. {_USE_GIT}",
            doubts,
        )
    carrier = Carrier([Stack(upstream)], Stack(upstream), series.queue.kernels())
    for step in steps:
        carrier.push(carrier.merge(step))
    if len(steps) < len(patches) or any(patch.conflicts for patch in carrier.patches):
        raise ForkqError(
            f"{series.name} cannot be renumbered: a patch depends on one that is gone or comes later",
            _USE_GIT,
            failures(placed.problems),
        )
    carrier.judge(same_release=True)
    texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
    changed = [patch.name for patch in patches if texts.get(patch.name) != patch.text]
    if not dry_run:
        stored = series.interleaving(upstream, list(texts), texts, disabled=()) if series.disabled else texts
        series.queue.commit(series.exact_writes(list(texts), stored))
    verb = "Would renumber" if dry_run else "Renumbered"
    notes = [f"{verb} {', '.join(changed)}." if changed else "Every hunk has its right numbers already."]
    return Report(series.name, series.name, carrier.patches, notes)


def _doubts(steps: Sequence[Step], dropped: Sequence[Patch]) -> Iterator[Problem]:
    """A problem for each hunk whose place is not certain."""
    stated = {(s.name, h.source_line): h.old_index for s in steps for diff in s.patch.files for h in diff.hunks}
    hunks = [(step, diff, hunk) for step in steps for diff in step.placed for hunk in diff.hunks]
    shifted = {diff.path for patch in dropped for diff in patch.files}
    shifted |= {diff.path for step, diff, hunk in hunks if hunk.old_index != stated[step.name, hunk.source_line]}
    for step, diff, hunk in hunks:
        before = next((edit.before for edit in step.edits if edit.source == diff.old), None)
        index = stated[step.name, hunk.source_line]
        if before and (reason := placement.doubt(before.lines, hunk, index, shifted=diff.path in shifted)):
            yield Problem(f"the hunk's place is ambiguous: {reason}", step.name, diff.path, line=hunk.old_index + 1)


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
