"""Checking a carried series, and each proposal, for problems that neither the old series nor upstream has."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from forkq.base.text import encode
from forkq.base.tree import Changes, Edit, File, Overlay, Tree
from forkq.check.soundness import IGNORE, Finding, examine, explain, modules_of
from forkq.check.soundness.modules import Modules
from forkq.check.soundness.reach import Reach
from forkq.merge.files import Carried
from forkq.merge.lines import merge_lines
from forkq.merge.release import Release
from forkq.patch import edits_between, write_patch
from forkq.queue.apply import Stack
from forkq.refresh.attributes import changed_overrides, lost_attributes
from forkq.refresh.calls import changed_calls
from forkq.refresh.carried import CarriedPatch
from forkq.refresh.mending import Mender

Proposal = tuple[CarriedPatch, int]  # the number of the patch's file that has it


class Judge:
    """*new* has every patch on it, with upstream's side of each conflict. *old_kernels* go with the *old* stacks."""

    def __init__(
        self,
        old: Sequence[Stack],
        old_kernels: Tree,
        new: Stack,
        kernels: Tree,
        release: Release,
        *,
        certain_only: bool,
    ) -> None:
        self._old_kernels = old_kernels
        self.old, self.new, self.kernels, self.certain_only = old, new, kernels, certain_only
        self.modules, self._old_modules = modules_of(new, kernels), modules_of(old[0], old_kernels)
        self._old_stock, self._stock = (modules_of(Stack(stack.upstream), {}) for stack in (old[0], new))
        self._mender = Mender(self.modules, release)
        self._files: list[Carried] = []
        self._sources: dict[str, str] = {}  # the path that each changed file had in the old series
        self._known: dict[str, Counter[tuple[str, str]]] = {}  # by path: the old series' own findings

    def judge(self, patches: Sequence[CarriedPatch]) -> None:
        self._files = [file for patch in patches for file in patch.files]
        self._sources = {path: f.edit.path for f in self._files for path in (*f.changes, *(f.proposal or ()))}
        by_name = {patch.name: patch for patch in patches}
        faults, inherited = self._findings(self.new, self.modules, [f for f in self._files if f.status == "conflict"])
        blamed: dict[Finding, CarriedPatch] = {}
        findings = [*faults, *(finding for finding in inherited if finding.certain)]
        for finding, problem in zip(findings, explain(findings, self.new, self.modules), strict=True):
            patch = by_name.get(problem.patch or "", patches[-1])
            if finding not in faults:
                patch.problems.append(
                    replace(problem, message=f"as in the old series, {problem.message}", warning=True)
                )
                continue
            blamed[finding] = patch
            hint = problem.hint if finding.certain else f"If that is a false alarm, put `{IGNORE}` on the line."
            patch.problems.append(replace(problem, patch=patch.name, warning=False, hint=hint))
            for index, file in enumerate(patch.files):
                if problem.path in (file.path, *file.changes) and file.status != "conflict":
                    patch.files[index] = replace(file, status="broken")
        for patch in patches:
            for index, file in enumerate(patch.files):
                if file.status == "broken":
                    self._mend((patch, index), [finding for finding in faults if blamed[finding] is patch])
        proposals = [(patch, i) for patch in patches for i, file in enumerate(patch.files) if file.proposal]
        failed = self._try(proposals, blamed)
        if [proposal for proposal, found in failed if self._mend(proposal, found)]:
            failed = self._try(proposals, blamed)
        for (patch, index), _ in failed:
            patch.proposals.pop(patch.files[index].path, None)
            patch.files[index] = replace(patch.files[index], proposal=None)

    def _findings(
        self, stack: Stack, modules: Modules, open_: Sequence[Carried]
    ) -> tuple[list[Finding], list[Finding]]:
        """The new ones, and those that the old series had, without what only follows from *open_* conflicts."""
        findings = examine(stack, self.kernels, types=True, modules=modules)
        if not self.certain_only:
            edits = stack.edits() + _adapters(stack, modules)
            if not any(old.steps for old in self.old):
                # No old series excuses a doubt here, and no release causes one in a kernel that does not name it.
                kernels = stack.upstream.carrying(self.kernels).keys() - {edit.path for edit in edits}
                findings = [finding for finding in findings if finding.certain or finding.path not in kernels]
            seen = {(finding.subject, finding.path, finding.line) for finding in findings}
            findings += changed_calls(edits, modules, self._old_modules, self._stock, self._sources)
            findings += changed_overrides(edits, modules, self._old_modules, self._sources)
            changed = Modules(Overlay({}, stack.tree.changes | stack.upstream.carrying(self.kernels)), modules.prefix)
            lost = lost_attributes(edits, modules, changed, self._old_stock, self._stock)
            findings += (finding for finding in lost if (finding.subject, finding.path, finding.line) not in seen)
        findings = [
            f for f in dict.fromkeys(findings) if (f.certain or not self.certain_only) and not _follows_from(f, open_)
        ]
        paths = {path for finding in findings for path in (finding.path, self._sources.get(finding.path, finding.path))}
        if unknown := paths - self._known.keys():
            self._known |= {path: Counter() for path in unknown}
            for finding in (f for old in self.old for f in examine(old, self._old_kernels, only=unknown, types=True)):
                self._known.setdefault(finding.path, Counter())[finding.kind, finding.subject] += 1
        known = sum((self._known[path] for path in paths), Counter[tuple[str, str]]())
        sorted_out: tuple[list[Finding], list[Finding]] = [], []
        for finding in findings:
            known[finding.kind, finding.subject] -= 1
            sorted_out[known[finding.kind, finding.subject] >= 0].append(finding)
        return sorted_out

    def _try(
        self, proposals: Sequence[Proposal], blamed: dict[Finding, CarriedPatch]
    ) -> list[tuple[Proposal, list[Finding]]]:
        """Put all *proposals* on the finished series, and give those that fail the checks, with their findings."""
        trial, failed, applied = Overlay(self.new.tree), [], []
        for patch, index in proposals:
            if (changes := _rebased(patch.files[index].proposal or {}, patch.changes, self.new.tree, trial)) is None:
                failed.append(((patch, index), list[Finding]()))
            else:
                trial.changes |= changes
                applied.append((patch, index))
        if not applied:
            return failed
        stack = Stack(self.new.upstream, list(self.new.steps))
        stack.tree.changes = dict(self.new.tree.changes)
        if edits := edits_between(stack.tree, trial.changes):
            stack.push_text("proposals", write_patch("", edits))
        settled = {id(patch.files[index].edit) for patch, index in applied}
        open_ = [file for file in self._files if file.status == "conflict" and id(file.edit) not in settled]
        faults, _ = self._findings(stack, modules_of(stack, self.kernels), open_)
        for patch, index in applied:
            paths = patch.files[index].proposal or {}
            others = {
                (f.kind, f.subject, f.path) for f, owner in blamed.items() if owner is not patch or f.path not in paths
            }
            own = (f for f in faults if f.path in paths or any(map(f.relies_on, paths)))
            if found := [f for f in own if (f.kind, f.subject, f.path) not in others]:
                failed.append(((patch, index), found))
        return failed

    def _mend(self, proposal: Proposal, findings: Sequence[Finding]) -> bool:
        """Propose other imports for the file, or for its proposal, if they may answer *findings*."""
        patch, index = proposal
        file = patch.files[index]
        current = (patch.changes | (file.proposal or {})).get(file.path)
        own = [finding for finding in findings if finding.path == file.path]
        if not (current and own and (mended := self._mender.mend(file, current, own))):
            return False
        changes = (file.proposal or {}) | {file.path: mended}
        patch.files[index] = replace(file, proposal=changes)
        patch.proposals[file.path] = write_patch("", edits_between(Overlay(self.new.tree, patch.changes), changes))
        return True


def _adapters(stack: Stack, modules: Modules) -> list[Edit]:
    """The reached files of the kernels that name the engine, as files that the series adds."""
    files = {path: modules.tree[path] for path in Reach(modules, stack.upstream.kernels_path).of_stack(stack)}
    engine = encode(stack.upstream.pin.package)
    return [Edit(path, None, file, path) for path, file in files.items() if engine in file.data]


def _rebased(proposal: Changes, start: Changes, final: Tree, trial: Tree) -> Changes | None:
    """*proposal* is for files as a patch left them (*start*). Later patches and proposals may have changed them."""
    changes: Changes = {}
    for path, file in proposal.items():
        before, now = start.get(path, final.get(path)), trial.get(path)
        if before == now or not (file and before and now):
            changes[path] = file
        elif (merge := merge_lines(before.lines, file.lines, now.lines)).conflicts:
            return None
        else:
            changes[path] = File.of(merge.lines(), now.mode)
    return changes


def _follows_from(finding: Finding, conflicts: Sequence[Carried]) -> bool:
    """Whether it is about a name that a conflicting part of a patch defines, or whose use that part removes."""
    names = re.findall(r"`(\w+)`", finding.message)[:1] if finding.kind == "call" else []
    for name in names or re.findall(r"\w+", finding.subject.partition(":")[0])[-1:]:
        word = re.compile(rf"\b{name}\b")
        definition = re.compile(
            rf"\b(def|class|import|as) {name}\b|(?<![\w.])(self\.)?{name} *([:=,)]|$)", re.MULTILINE
        )
        for file in conflicts:
            parts = file.merge.conflicts if file.merge else []
            before, after = "".join(x for c in parts for x in c.base), "".join(x for c in parts for x in c.mine)
            if definition.search(after) and not word.search(before):
                return True
            if (
                (finding.path == file.path or finding.relies_on(file.path))
                and word.search(before)
                and not word.search(after)
            ):
                return True
    return False
