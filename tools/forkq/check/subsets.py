"""What each patch of a series needs: by its lines, by its ``Requires:`` header, or to be sound."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from forkq.base import syntax
from forkq.base.errors import Problem
from forkq.base.tree import Tree, parents
from forkq.check.interplay import Interplay
from forkq.check.soundness import Finding, examine, explain, modules_of
from forkq.check.soundness.reach import Reach
from forkq.patch import Patch
from forkq.queue.apply import Stack, Step
from forkq.queue.history import History
from forkq.queue.profiles import find_patch


def required_by(patch: Patch) -> list[str]:
    """The names in its ``Requires:`` headers, as they are written."""
    values = (value for key, value in patch.header.fields if key.lower() == "requires")
    return [name for value in values for name in re.findall(r"[^\s,]+", value)]


def reached_kernels(stack: Stack, kernels: Tree, steps: Iterable[Step]) -> list[str]:
    """The names in *kernels* of the files that *steps* of *stack* reach, and of the data files beside or below them."""
    upstream = stack.upstream
    reach = Reach(modules_of(stack, kernels), upstream.kernels_path)
    names = {path.removeprefix(f"{upstream.kernels_path}/") for step in steps for path in reach.of_step(step)}
    with_code, used = ({n.rpartition("/")[0] for n in some if n.endswith(".py")} for some in (kernels, names))
    data = (name for name in kernels if not name.endswith(".py"))
    return sorted(names | {name for name in data if next((p for p in parents(name) if p in with_code), "") in used})


class Subsets:
    """The subsets of *whole*, a stack without problems. *absent* patches are in its series, but not in it."""

    def __init__(self, whole: Stack, kernels: Tree, absent: Collection[str] = ()) -> None:
        self.whole, self._kernels = whole, kernels
        self._history = History(whole)
        self._needs = self._history.needs | {name: dict[str, str]() for name in absent}
        self._faults: dict[str, list[Finding]] = {}  # those of the whole stack, by path
        for step in whole.steps:
            for name in filter(None, (find_patch(text, self._needs) for text in required_by(step.patch))):
                self._needs[step.name].setdefault(name, "its Requires: header says so")

    @cached_property
    def _interplay(self) -> Interplay:
        return Interplay(self.whole, self._kernels)

    def stack(self, names: Collection[str]) -> Stack:
        return self._history.subset(names)

    def unmet(self, names: Collection[str]) -> list[Problem]:
        """A problem for each omitted patch whose lines one of *names* needs, or that a header requires."""
        needs = ((name, *need) for name in self._needs if name in names for need in self._needs[name].items())
        return [_needing(Problem(reason, name), other) for name, other, reason in needs if other not in names]

    def unsound(self, names: Collection[str]) -> list[Problem]:
        """The soundness problems that *names*, which have nothing ``unmet``, have for want of an omitted patch."""
        return [_needing(problem, other) if other else problem for problem, other in self._unsound(names)]

    def needs(self, name: str, *, soundness: bool) -> dict[str, str]:
        """The patches that *name* needs directly, each with the reason. Those for *soundness* take longer to find."""
        needs = dict(self._needs[name])
        for problem, other in self._unsound(self._with_needs({name})) if soundness else ():
            if other and problem.patch in (name, None):
                needs.setdefault(other, problem.message)
        return needs

    def completed(self, names: Collection[str]) -> set[str]:
        """*names* and all that they need."""
        chosen = self._with_needs(names)
        while more := {other for _, other in self._unsound(chosen) if other}:
            chosen = self._with_needs(chosen | more)
        return chosen

    def _with_needs(self, names: Collection[str]) -> set[str]:
        pending = list(names)
        for name in pending:  # the list grows
            pending += (other for other in self._needs[name] if other not in pending)
        return set(pending)

    def _unsound(self, names: Collection[str]) -> Iterator[tuple[Problem, str | None]]:
        """Each problem that the whole stack does not have, with the omitted patch that mends it."""
        suspects, neighbours = self._interplay.suspects(names), self._interplay.neighbours(names)
        if not suspects and not neighbours:
            return
        stack = self.stack(names)
        shared = {path for paths in neighbours.values() for path in paths if path in stack.tree}
        broken = {path for path in shared if syntax.compile_error(stack.tree[path].data)}
        for other, paths in neighbours.items():
            suspects.setdefault(other, set()).update(paths & broken)
        findings = self._new_faults(stack, {path for paths in suspects.values() for path in paths})
        mended_by: dict[Finding, str] = {}
        for other, paths in suspects.items():
            if open_ := [finding for finding in findings if finding.path in paths and finding not in mended_by]:
                wider = self.stack(self._with_needs({*names, other}))
                left = set(map(_identity, self._new_faults(wider, {finding.path for finding in open_})))
                mended_by |= {finding: other for finding in open_ if _identity(finding) not in left}
        problems = explain(findings, stack, modules_of(stack, self._kernels)) if findings else []
        yield from zip(problems, map(mended_by.get, findings), strict=True)

    def _new_faults(self, stack: Stack, paths: set[str]) -> list[Finding]:
        if not paths:
            return []
        found = [f for f in examine(stack, self._kernels, paths, types=True) if f.certain and not f.warning]
        if unknown := {finding.path for finding in found} - self._faults.keys():
            faults = examine(self.whole, self._kernels, unknown, types=True)
            self._faults |= {path: [fault for fault in faults if fault.path == path] for path in unknown}
        return [f for f in found if _identity(f) not in map(_identity, self._faults[f.path])]


def _identity(finding: Finding) -> tuple[str, str, str]:
    return finding.kind, finding.subject, finding.path


def _needing(problem: Problem, other: str) -> Problem:
    hint = f"Select or enable {other} too, or leave {problem.patch or 'the patch that needs it'} out."
    return replace(problem, message=f"needs {other}, which is left out: {problem.message}", hint=hint)
