"""Carrying patches to another release, in memory."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import replace

from forkq.base.tree import Edit, Overlay, Tree
from forkq.merge.files import carry_edit
from forkq.merge.release import Release
from forkq.patch import edits_between, write_patch
from forkq.queue.apply import Stack, Step, respell
from forkq.refresh.carried import CarriedPatch
from forkq.refresh.describe import describe_conflicts
from forkq.refresh.judge import Judge
from forkq.upstream.archive import identical_paths

__all__ = ["CarriedPatch", "Carrier"]


class Carrier:
    """Pushes steps, one at a time, onto *new*. They come from the stacks *old*, most from the first."""

    def __init__(self, old: Sequence[Stack], new: Stack, kernels: Tree) -> None:
        self.old, self.new, self.kernels = old, new, kernels
        self.patches: list[CarriedPatch] = []
        self._working = Overlay(new.tree)
        before = old[0].upstream.tree
        self._release = Release(before, self._working, identical_paths(before, new.upstream.tree))

    def merge(self, step: Step, edits: Iterable[Edit] | None = None) -> CarriedPatch:
        """What *step*, or *edits* in its place, would become. Nothing is pushed yet."""
        self._working.changes = {}
        files = []
        for edit in step.edits if edits is None else edits:
            carried = carry_edit(edit, self._release)
            if carried.path not in self._working and (obstacle := self.new.upstream.obstacle(carried.path, new=True)):
                carried = replace(carried, status="conflict", changes={}, reasons=[(range(0), obstacle.cause)])
            self._working.changes |= carried.changes
            files.append(carried)
        patch = CarriedPatch(step, files, self._working.changes)
        for carried in patch.conflicts:
            patch.problems += (replace(p, patch=step.name) for p in describe_conflicts(carried, self._release))
            if carried.proposal and carried.merge:
                diff = write_patch("", edits_between(self._working, carried.proposal))
                patch.proposals[carried.path] = diff or "Keep upstream's side.\n"
        return patch

    def push(self, patch: CarriedPatch) -> None:
        if edits := edits_between(self.new.tree, patch.changes):
            patch.text = respell(patch.step.patch, patch.step.patch.preamble, self.new, edits)
            self.new.push_text(patch.name, patch.text)
        self.patches.append(patch)
        gc.collect(0)  # the command line turns the collector off, and a merge's trees of statements are cyclic

    def judge(self, *, same_release: bool = False, old_kernels: Tree | None = None) -> None:
        """Mark as broken what has a problem that the old series did not have, and keep only the sound proposals.

        On the *same_release* there is no old series to compare with, so only what is certain counts. The old series
        had *old_kernels*, if a person has edited the kernels since.
        """
        if self.patches:
            then = self.kernels if old_kernels is None else old_kernels
            Judge(self.old, then, self.new, self.kernels, self._release, certain_only=same_release).judge(self.patches)
