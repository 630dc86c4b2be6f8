"""Carrying a patch whose base is not at hand: the base is rebuilt from its hunks, and a hunk in doubt is a conflict."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

from forkq.base.errors import Problem
from forkq.base.tree import REGULAR, Edit, File, Overlay
from forkq.merge.files import Carried
from forkq.merge.lines import Conflict, Merge
from forkq.patch import FileDiff, Patch
from forkq.patch.rebuilding import Unplaced, rebuild
from forkq.queue.apply import Stack, Step
from forkq.refresh.carry import CarriedPatch, Carrier


@dataclass(frozen=True)
class RebuiltStep(Step):
    """*edits* lack the *unplaced* hunks, which are listed by path."""

    unplaced: dict[str, list[Unplaced]] = field(default_factory=dict)


def rebuild_step(stack: Stack, patch: Patch, exact: Container[str] = ()) -> RebuiltStep:
    """What *patch* did to its base, which is rebuilt from the files of *stack*. Those at *exact* are the base."""
    base, files, unplaced = stack.branch(), list[FileDiff](), dict[str, list[Unplaced]]()
    for diff in patch.files:
        file = stack.tree.get(diff.old or "")
        if diff.old is None or diff.old in exact:
            files.append(diff)
        elif diff.new is None:
            lines = (line for hunk in diff.hunks for line in hunk.old)
            base.tree.changes[diff.old] = File.of(lines, file.mode if file else REGULAR)
            files.append(diff)
        elif diff.hunks and (file is None or any(diff.old in (other.old, other.new) for other in files)):
            reason = "the patch changes this file twice" if file else "there is no such file here"
            unplaced.setdefault(diff.new, []).extend(Unplaced(hunk, reason, 0) for hunk in diff.hunks)
        else:
            rebuilt = rebuild(file.lines if file else [], diff.hunks)
            base.tree.changes[diff.old] = file and File.of(rebuilt.base, file.mode)
            files.append(replace(diff, hunks=rebuilt.hunks))
            unplaced |= {diff.new: rebuilt.unplaced} if rebuilt.unplaced else {}
    vacated = {diff.old for diff in files if not diff.copy}
    base.tree.changes |= {diff.new: None for diff in files if diff.new and diff.new not in vacated}
    trial = base.branch()
    step = trial.push(replace(patch, files=tuple(files)), relocate=True)
    trial.require(patch.name)
    return RebuiltStep(patch, step.edits, step.placed, unplaced)


class RebuiltCarrier(Carrier):
    """Also shows the unplaced hunks of a ``RebuiltStep``, as conflicts."""

    def merge(self, step: Step, edits: Iterable[Edit] | None = None) -> CarriedPatch:
        patch = super().merge(step, edits)
        for path, unplaced in step.unplaced.items() if isinstance(step, RebuiltStep) and edits is None else ():
            ours, result = self.new.tree.get(path), Overlay(self.new.tree, patch.changes).get(path)
            blank = Carried(Edit(path, ours, ours, path), path, "conflict", theirs=ours)
            carried = next((file for file in patch.files if file.path == path), blank)
            parts = (carried.merge or Merge([result.lines if result else []])).parts
            for each in sorted(unplaced, key=lambda each: each.near):
                parts = _inserted(parts, Conflict(each.hunk.old, each.hunk.new, [], 0), each.near)
                message = f"the hunk `{each.hunk.numbers}` has no certain place: {each.reason}"
                patch.problems.append(Problem(message, step.name, path))
            conflict = replace(carried, status="conflict", merge=Merge(parts), proposal=None)
            patch.files = [*(file for file in patch.files if file is not carried), conflict]
            patch.proposals.pop(path, None)
        return patch


def _inserted(parts: Sequence[list[str] | Conflict], conflict: Conflict, index: int) -> list[list[str] | Conflict]:
    """*parts* with *conflict* above the line *index*, or else at the end."""
    for number, part in enumerate(parts):
        if isinstance(part, list) and index < len(part):
            cut = max(index, 0)
            return [*parts[:number], part[:cut], conflict, part[cut:], *parts[number + 1 :]]
        index -= len(part.theirs if isinstance(part, Conflict) else part)
    return [*parts, conflict]
