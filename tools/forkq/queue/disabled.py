"""Patches that are commented out in a series.

Commenting a line out changes no other file, so the later patches still count the disabled one's lines. forkq keeps it
that way when it writes a series, so that the line can be uncommented again. A disabled patch that no longer fits is
left out of the numbering.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, islice

from forkq.base.errors import ForkqError, failures
from forkq.base.tree import Changes, Edit, File, changes_of
from forkq.patch import Patch, edits_between
from forkq.patch.diff import compare
from forkq.queue.apply import Stack, Step, respell
from forkq.queue.history import History
from forkq.upstream import Upstream

_ATTEMPTS = 16


def stack_up(
    upstream: Upstream, patches: Sequence[Patch], disabled: Collection[str], omitted: Collection[str]
) -> Stack:
    """*patches* as they are numbered. One of the *omitted*, which include the *disabled*, need not apply."""
    stacks = []
    for absent in _numberings(list(disabled)):
        stack = Stack(upstream)
        for patch in (patch for patch in patches if patch.name not in absent):
            if patch.name not in omitted or _applies(stack, patch):
                stack.push(patch)
        if not failures(stack.problems):
            return stack
        stacks.append(stack)
    return stacks[0]


def _numberings(disabled: list[str]) -> Iterator[Collection[str]]:
    """The sets of disabled patches that the line numbers may leave out, the smallest first."""
    yield from islice((some for size in range(len(disabled)) for some in combinations(disabled, size)), _ATTEMPTS)
    yield disabled


def _applies(stack: Stack, patch: Patch) -> bool:
    trial = stack.branch()
    trial.push(patch)
    return not failures(trial.problems)


def interleaved(enabled: Stack, steps: Sequence[Step], earlier: Sequence[Patch]) -> dict[str, str] | None:
    """Texts for *steps*, which are those of *enabled* and disabled ones, numbered as one stack; None if they clash.

    A patch among the *earlier* ones keeps its text as far as possible.
    """
    stack, texts, old = Stack(enabled.upstream), {}, {patch.name: patch for patch in earlier}
    for step in steps:
        if not (edits := _rebased(step, old.get(step.name), stack)):
            return None
        texts[step.name] = respell(old.get(step.name), step.patch.preamble, stack, edits)
        stack.push_text(step.name, texts[step.name])
    return texts if _holds(stack, enabled) else None


def require_reads_as(enabled: Stack, patches: Sequence[Patch], disabled: Collection[str]) -> None:
    """Refuse to store *patches* whose hunks would fit look-alike code once a disabled one's lines are counted."""
    if not _holds(stack_up(enabled.upstream, patches, disabled, disabled), enabled):
        raise ForkqError(
            f"the line numbers would be ambiguous beside the disabled {', '.join(disabled)}",
            "Remove their lines from the series and move them out of diffs/, or enable them.",
        )


def _holds(stack: Stack, enabled: Stack) -> bool:
    """Whether leaving the other patches out of *stack* gives *enabled*."""
    if failures(stack.problems):
        return False
    names, history = {step.name for step in enabled.steps}, History(stack)
    if any(history.needs[name].keys() - names for name in names):
        return False
    pairs = zip(history.subset(names).steps, enabled.steps, strict=True)
    return all(changes_of(one.edits) == changes_of(other.edits) for one, other in pairs)


def _rebased(step: Step, old: Patch | None, stack: Stack) -> list[Edit] | None:
    if all(stack.tree.get(edit.source) == edit.before for edit in step.edits):
        return step.edits
    if old and _signed(old) == _signed(step.patch) and _applies(stack, old):
        return stack.branch().push(old).edits
    changes: Changes = {}
    for edit in step.edits:
        now = stack.tree.get(edit.source)
        merged = _both(edit.before, edit.after, now) if edit.before and edit.after and now else None
        if now != edit.before and not merged:
            return None
        changes |= {edit.source: None} | {edit.path: merged or edit.after}
    return edits_between(stack.tree, changes)


def _signed(patch: Patch) -> list[list[str]]:
    return [[diff.path, *diff.signed(sign)] for diff in patch.files for sign in "-+"]


def _both(base: File, mine: File, theirs: File) -> File | None:
    """*base* with the changes of both sides, unless they overlap."""
    sides = (theirs.lines, mine.lines)
    changes = ((c.a0, c.a1, n, side[c.b0 : c.b1]) for n, side in enumerate(sides) for c in compare(base.lines, side))
    lines, position = [], 0
    for start, end, _, added in sorted(changes):
        if start < position:
            return None
        lines += [*base.lines[position:start], *added]
        position = end
    return File.of([*lines, *base.lines[position:]], theirs.mode if mine.mode == base.mode else mine.mode)
