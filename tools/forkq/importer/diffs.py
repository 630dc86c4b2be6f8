"""Reading diffs as people really save them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.tree import Edit, is_litter
from forkq.importer.draft import Draft
from forkq.importer.messages import read_header, split_messages
from forkq.importer.paths import resolve_paths
from forkq.importer.recount import NOWHERE, UNSIGNED, cut_off, recount
from forkq.importer.transport import unwrap
from forkq.importer.whitespace import restore_whitespace
from forkq.patch import FileDiff, Patch
from forkq.patch.placement import doubt, fits, occurrences
from forkq.patch.reader import parse
from forkq.queue.apply import Stack

STANDARD_INPUT = "standard input"


def read_diffs(label: str, text: str, notes: list[str], stack: Stack, *, drop_native: bool) -> Iterator[Draft]:
    """A draft for each commit in *text*, made against *stack* as it is when that draft is asked for."""
    messages = split_messages(text, notes)
    if len(messages) > 1 and (with_diff := [m for m in messages if re.search(r"^(@@|diff --git) ", m, re.MULTILINE)]):
        notes += [f"left out {count(len(messages) - len(with_diff), 'message')} without a diff"] * (
            with_diff != messages
        )
        messages = with_diff
    for number, message in enumerate(messages, 1):
        name = label if len(messages) == 1 else f"{label}, commit {number}"
        patch, shortfall = read_loosely(name, message, stack, notes)
        if files := _reachable(patch, stack, notes, drop_native=drop_native):
            shortfall = shortfall if files[-1] is patch.files[-1] else (0, 0)
            edits = _edits(replace(patch, files=tuple(files)), shortfall, stack, notes)
            header = read_header(patch.preamble)
            name_from = PurePath(label).name if len(messages) == 1 and label != STANDARD_INPUT else header.summary
            yield Draft(name_from, header, edits)


def read_loosely(name: str, text: str, stack: Stack, notes: list[str]) -> tuple[Patch, tuple[int, int]]:
    """One commit's diff with right counts and the repository's paths; and what its last hunk lacked."""
    text = unwrap(text, notes)
    if re.search(r"^\*{15}.*\n\*\*\* \d|\A\d+(,\d+)?[acd]\d+(,\d+)?\n[<>]", text, re.MULTILINE):
        raise ForkqError(f"{name} is not a unified diff", "Make it again with `diff -u` or `git diff`.")
    recounted = recount(name, text, notes)
    try:
        patch = parse(name, recounted.text)
    except ForkqError as error:
        hint = "Get the raw patch again, or make it with `git diff`."
        problems = [replace(p, hint=hint if "forkq import" in (p.hint or "") else p.hint) for p in error.problems]
        raise ForkqError(error.message, problems=problems) from None
    files = resolve_paths(name, patch.files, stack.upstream, stack.tree, notes)
    return replace(patch, files=tuple(files)), recounted.shortfall


def _reachable(patch: Patch, stack: Stack, notes: list[str], *, drop_native: bool) -> list[FileDiff]:
    """The diffs that can apply to this pin. Tests and docs are left out; what would change the product is not."""
    kept, refused = [], []
    for diff in patch.files:
        path = diff.old or diff.path
        obstacle = None if path in stack.tree else stack.upstream.obstacle(path, new=diff.old is None)
        if path not in stack.tree and is_litter(path):
            notes.append(f"left out {path}: a backup or cache")
        elif obstacle is None or obstacle.kind in ("kernels", "name"):
            kept.append(diff)
        elif obstacle.kind == "unshipped":
            notes.append(f"left out {path}: {obstacle.cause}")
        elif drop_native:
            advice = f". {obstacle.hint}" if obstacle.kind == "requirements" else ""
            notes.append(f"left out {path}: {obstacle.cause}{advice}")
        else:
            hint = f"{obstacle.hint} Add --drop-native to import the rest without it."
            refused.append(Problem(obstacle.cause, patch.name, path, hint=hint))
    if refused:
        raise ForkqError(
            f"{patch.name} changes {count(len(refused), 'file')} that the pin cannot build", problems=refused
        )
    return kept


def _edits(patch: Patch, shortfall: tuple[int, int], stack: Stack, notes: list[str]) -> list[Edit]:
    twins = (step for step in stack.steps if _substance(step.patch) == _substance(patch))
    if _is_present(patch, stack) and (twin := next(twins, None)):
        raise ForkqError(
            f"{patch.name} is in the series already, as {twin.name}", "To change it, use `forkq checkout`."
        )
    trial = stack.branch()
    for diff in patch.files:  # one at a time: a file may come twice
        lines = trial.tree[diff.old].lines if diff.old and diff.old in trial.tree else []
        hunks = tuple(restore_whitespace(lines, hunk, notes) for hunk in diff.hunks)
        last = diff is patch.files[-1] and shortfall != (0, 0)
        step = trial.push(replace(patch, files=(replace(diff, hunks=hunks),)), relocate=True)
        if last and (trial.problems or not _is_whole(step.placed[0], lines, shortfall)):
            raise cut_off(patch.name)
        stated = {hunk.source_line: hunk.old_index for hunk in hunks if hunk.old_index != NOWHERE - 1}
        stock = stack.upstream.tree.get(diff.old or "")
        for hunk in (hunk for placed in step.placed for hunk in placed.hunks):
            # A hunk that also fits the unpatched file at its line may have been made without the series.
            end = hunk.old_index + len(hunk.old) + 1
            shifted = bool(stock and fits(stock.lines, hunk, hunk.old_index) and stock.lines[:end] != lines[:end])
            if reason := doubt(lines, hunk, stated.get(hunk.source_line), shifted=shifted):
                message = f"the hunk's place is ambiguous: {reason}"
                advice = "If that place is right, correct its @@ line, or make the diff with more context."
                trial.problems.append(Problem(message, patch.name, diff.path, line=hunk.old_index + 1, hint=advice))
        moves = [h.old_index - stated[h.source_line] for d in step.placed for h in d.hunks if h.source_line in stated]
        if offsets := [f"{move:+}" for move in moves if move]:
            notes.append(
                f"moved {count(len(offsets), 'hunk')} of {diff.path} by an offset of {', '.join(offsets)} lines"
            )
    if failed := failures(trial.problems):
        hint = f"forkq {UNSIGNED}. If they are the ends of wrapped lines, join them." if UNSIGNED in notes else None
        raise ForkqError(f"{patch.name} does not apply to {stack.upstream.pin.name}", hint, failed)
    return trial.edits()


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
