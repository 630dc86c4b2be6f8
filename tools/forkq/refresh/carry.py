"""Carrying patches to another release, in memory."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from forkq.base.errors import Problem, failures
from forkq.base.tree import Changes, Edit, Overlay, Tree
from forkq.check.soundness import Finding, examine, explain, modules_of
from forkq.merge.files import Carried, carry_edit
from forkq.merge.outline import Source
from forkq.merge.release import Release
from forkq.merge.story import describe_conflicts
from forkq.patch import edits_between, write_patch
from forkq.queue.apply import Stack, Step, respell
from forkq.refresh.mending import Mender
from forkq.upstream.archive import identical_paths

STATUSES = ("upstream", "clean", "merged", "resolved", "broken", "conflict")  # from best to worst


@dataclass
class CarriedPatch:
    """*changes* are to the tree with the earlier patches on it. *text* is None when upstream has all of it."""

    step: Step
    files: list[Carried]
    changes: Changes
    text: str | None = None
    problems: list[Problem] = field(default_factory=list)
    proposals: dict[str, str] = field(default_factory=dict)  # a diff for each conflicting or broken path that has one

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def conflicts(self) -> list[Carried]:
        return [file for file in self.files if file.status == "conflict"]

    @property
    def status(self) -> str:
        statuses = {file.status for file in self.files} | ({"broken"} if failures(self.problems) else set())
        worst = max(statuses, key=STATUSES.index, default="upstream")
        return "merged" if worst == "clean" and "upstream" in statuses else worst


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

    def judge(self) -> None:
        """Mark as broken what has a soundness problem that the old series did not have."""
        conflicts = [file for patch in self.patches for file in patch.conflicts]
        self.new.damaged |= {file.path for file in conflicts}
        findings = [finding for finding in examine(self.new, self.kernels) if not _follows_from(finding, conflicts)]
        if not findings or not self.patches:
            return
        suspects = {finding.path for finding in findings}
        sources = {
            file.edit.path for patch in self.patches for file in patch.files if suspects & {file.path, *file.changes}
        }
        known = Counter(
            (f.kind, f.subject) for stack in self.old for f in examine(stack, self.kernels, only=sources | suspects)
        )
        by_name = {patch.name: patch for patch in self.patches}
        faults: dict[str, list[Finding]] = {}
        modules = modules_of(self.new, self.kernels)
        for finding, problem in zip(findings, explain(findings, self.new, modules), strict=True):
            patch = by_name.get(problem.patch or "", self.patches[-1])
            if not _is_new(finding, known):
                patch.problems.append(
                    replace(problem, message=f"as in the old series, {problem.message}", warning=True)
                )
                continue
            patch.problems.append(replace(problem, patch=patch.name, warning=False))
            at_fault = [file for file in patch.files if problem.path in (file.path, *file.changes)]
            patch.files = [
                replace(f, status="broken") if f in at_fault and f.status != "conflict" else f for f in patch.files
            ]
            faults.setdefault(patch.name, []).append(finding)
        mender = Mender(modules, self._release)
        for name, found in faults.items():
            _propose_imports(by_name[name], found, mender)


def _propose_imports(patch: CarriedPatch, findings: Sequence[Finding], mender: Mender) -> None:
    for index, file in enumerate(patch.files):
        own = [finding for finding in findings if finding.path == file.path and finding.kind in ("import", "name")]
        carried = patch.changes.get(file.path)
        if own and file.status == "broken" and carried and (source := Source.read(file.path, carried)):
            old = Source.read(file.edit.path, file.edit.after) if file.edit.after else None
            if mended := mender.mend(source, old, own):
                patch.files[index] = replace(file, proposal={file.path: mended})
                patch.proposals[file.path] = write_patch("", edits_between({file.path: carried}, {file.path: mended}))


def _is_new(finding: Finding, known: Counter[tuple[str, str]]) -> bool:
    known[finding.kind, finding.subject] -= 1
    return known[finding.kind, finding.subject] < 0


def _follows_from(finding: Finding, conflicts: Sequence[Carried]) -> bool:
    """Whether it only misses what a conflicting part of a patch would have defined."""
    lost = [c for file in conflicts if finding.relies_on(file.path) and file.merge for c in file.merge.conflicts]
    names = re.findall(r"\w+", " ".join(re.findall(r"^[\w.]+|`\w+`", finding.subject)))
    return any(name in "".join(c.mine) and name not in "".join(c.theirs) for c in lost for name in names[-1:])
