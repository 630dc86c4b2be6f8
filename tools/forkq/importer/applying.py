"""Applying one commit's diff to a series: exactly, or with hunks moved to where they certainly belong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.tree import Edit
from forkq.importer.parsing import Parsed
from forkq.importer.recount import NOWHERE, UNSIGNED, cut_off
from forkq.importer.whitespace import restore_whitespace
from forkq.patch import FileDiff, Hunk, Patch
from forkq.patch.placement import doubt, fits, occurrences
from forkq.queue.apply import Stack, is_portable


class AlreadyUpstream(ForkqError):
    def __init__(self, name: str, stack: Stack) -> None:
        super().__init__(f"{stack.upstream.pin.name} has the change in {name} already, unless the diff is reversed")


class DoesNotApply(ForkqError):
    """The diff was read, and its hunks have no certain place."""


@dataclass
class Trial:
    """*distance* adds up how far hunks moved, and how many could fit only because they lack context."""

    stack: Stack
    distance: int = 0


def apply_diffs(parsed: Parsed, files: Sequence[FileDiff], stack: Stack, notes: list[str]) -> list[Edit]:
    """What *files*, the selected diffs of *parsed*, do to *stack*."""
    patch = replace(parsed.patch, files=tuple(files))
    trial = try_diffs(parsed, files, stack, notes)
    failed = failures(trial.stack.problems)
    twins = (step for step in stack.steps if _substance(step.patch) == _substance(patch))
    if _is_present(patch, stack) and (twin := next(twins, None)):
        raise ForkqError(
            f"{patch.name} is in the series already, as {twin.name}", "To change it, use `forkq checkout`."
        )
    if failed or trial.distance:  # a diff that only adds lines can apply a second time
        undone = _undo(parsed, files, Stack(stack.upstream))
        if undone and (failed or undone.distance < trial.distance) and _is_present(patch, stack):
            raise AlreadyUpstream(patch.name, stack)
    if failed:
        hint = "If it was made against another commit, add --3way to merge it."
        if UNSIGNED in notes:
            hint = f"forkq {UNSIGNED}. If they are the ends of wrapped lines, join them."
        raise DoesNotApply(f"{patch.name} does not apply to {stack.upstream.pin.name}", hint, failed)
    return trial.stack.edits()


def unapplied(parsed: Parsed, files: Sequence[FileDiff], stack: Stack) -> Stack | None:
    """*stack* without the change that *files* make, if it has all of that change."""
    trial = _undo(parsed, files, stack)
    return trial.stack if trial else None


def _undo(parsed: Parsed, files: Sequence[FileDiff], stack: Stack) -> Trial | None:
    edited = [hunk for diff in files if diff.new for hunk in diff.hunks]
    if not edited or not all(hunk.new for hunk in edited) or any(diff.copy for diff in files):
        return None  # nothing in the files could prove it
    backwards = [diff.reversed() for diff in reversed(files)]
    trial = try_diffs(replace(parsed, shortfall=(0, 0)), backwards, stack, [])
    return None if failures(trial.stack.problems) else trial


def try_diffs(parsed: Parsed, files: Sequence[FileDiff], stack: Stack, notes: list[str]) -> Trial:
    """*files* on a branch of *stack*. Its problems say which hunks have no certain place."""
    trial = Trial(stack.branch())
    for diff in files:  # one at a time: a file may come twice
        before = trial.stack.tree.get(diff.old or "")
        lines = before.lines if before else []
        hunks = tuple(restore_whitespace(lines, hunk, notes) for hunk in diff.hunks)
        step = trial.stack.push(replace(parsed.patch, files=(replace(diff, hunks=hunks),)), relocate=True)
        is_short = diff.hunks == parsed.last.hunks and parsed.shortfall != (0, 0)
        if is_short and (trial.stack.problems or not _is_whole(step.placed[0], lines, parsed.shortfall)):
            raise cut_off(parsed.patch.name)
        placed = [hunk for each in step.placed for hunk in each.hunks]
        stated = {hunk.source_line: hunk.old_index for hunk in hunks if hunk.old_index != NOWHERE - 1}
        moves = [hunk.old_index - stated.get(hunk.source_line, hunk.old_index) for hunk in placed]
        if offsets := [f"{move:+}" for move in moves if move]:
            notes.append(
                f"moved {count(len(offsets), 'hunk')} of {diff.path} by an offset of {', '.join(offsets)} lines"
            )
        if before and not parsed.was_made_from(before):
            trial.distance += sum(map(abs, moves)) + sum(not is_portable(hunk, len(lines)) for hunk in placed)
            stock = stack.upstream.tree.get(diff.old or "")
            for problem in _doubts(placed, stated, lines, stock.lines if stock else []):
                trial.stack.problems.append(replace(problem, patch=parsed.patch.name, path=diff.path))
    return trial


def _doubts(placed: Sequence[Hunk], stated: dict[int, int], lines: list[str], stock: list[str]) -> Iterator[Problem]:
    for hunk in placed:
        # A hunk that also fits the unpatched file at its line may have been made without the series.
        end = hunk.old_index + len(hunk.old) + 1
        shifted = fits(stock, hunk, hunk.old_index) and stock[:end] != lines[:end]
        if reason := doubt(lines, hunk, stated.get(hunk.source_line), shifted=shifted):
            hint = "If that place is right, correct its @@ line, or make the diff with more context."
            yield Problem(f"the hunk's place is ambiguous: {reason}", line=hunk.old_index + 1, hint=hint)


def _is_present(patch: Patch, stack: Stack) -> bool:
    """Whether what it would leave is there already. A patch that only appends would apply a second time."""
    files = [(diff, stack.tree.get(diff.path)) for diff in patch.files if diff.new]
    return all(file and all(occurrences(file.lines, hunk.reversed()) for hunk in diff.hunks) for diff, file in files)


def _substance(patch: Patch) -> list[tuple[str, list[str], list[str]]]:
    changes = ((diff.path, sorted(diff.signed("+")), sorted(diff.signed("-"))) for diff in patch.files)
    return sorted(changes) if any(diff.hunks for diff in patch.files) else [(patch.text, [], [])]


def _is_whole(diff: FileDiff, lines: list[str], shortfall: tuple[int, int]) -> bool:
    """Whether the file shows that a last hunk, shorter than it says, lost no change."""
    if not diff.old:
        return False
    hunk = max(diff.hunks, key=lambda hunk: hunk.source_line)
    following = lines[hunk.old_index + len(hunk.old) :][: max(shortfall[0], 1)]
    if shortfall[0] == shortfall[1]:
        return not "".join(following).strip()
    return shortfall[0] == 0 and hunk.context[1] > 0 and bool(following)
