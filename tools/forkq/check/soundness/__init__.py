"""Whether patched Python can still work: it compiles, and its names, imports, attributes and calls resolve.

Only faults that the patches introduce are reported, not those that upstream's own code has.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from forkq.base import syntax
from forkq.base.errors import Problem
from forkq.base.text import encode
from forkq.base.tree import Edit, File, Overlay, Tree
from forkq.check.soundness.finding import Finding, beyond
from forkq.check.soundness.modules import Modules
from forkq.check.soundness.names import check_names
from forkq.check.soundness.reach import Reach
from forkq.check.soundness.references import check_references
from forkq.check.soundness.signatures import incompatible_members
from forkq.patch import edits_between
from forkq.patch.diff import compare
from forkq.queue.apply import Stack, Step
from forkq.upstream import KERNELS

__all__ = ["Finding", "examine", "explain", "modules_of", "problems_of"]

IGNORE = "# forkq: ignore"


def problems_of(stack: Stack, kernels: Tree, *, types: bool = False) -> list[Problem]:
    """What ``check`` reports. It leaves out what may only follow from a hunk that did not apply."""
    findings = [finding for finding in examine(stack, kernels, types=types) if finding.certain]
    findings = [finding for finding in findings if not any(finding.relies_on(path) for path in stack.damaged)]
    return explain(findings, stack, modules_of(stack, kernels))


def examine(
    stack: Stack,
    kernels: Tree,
    only: Container[str] | None = None,
    *,
    types: bool = False,
    modules: Modules | None = None,
) -> list[Finding]:
    """What is unsound in *stack* with *kernels* in it, or in *only* some files. A damaged file is not judged.

    A file of the kernels that no patch reaches may be written for another engine or release. It is held only
    against the other kernels. With *types*, the type checker runs too, and findings that are not certain are included.
    A caller that has the stack's *modules* passes them, so that each file is read once.
    """
    upstream, skip = stack.upstream, stack.damaged
    before = Modules(upstream.tree, upstream.pin.source_prefix, built=upstream.built)
    after = modules or modules_of(stack, kernels)
    changes = stack.tree.changes | upstream.carrying(kernels)
    edits = [e for e in edits_between(upstream.tree, changes) if e.path.endswith(".py") and e.path not in skip]
    edits = [edit for edit in edits if only is None or edit.path in only]
    findings: list[Finding] = []
    sound = {}
    for edit in edits:
        if not edit.after:
            continue
        if not (error := syntax.compile_error(edit.after.data)):
            sound[edit.path] = edit
        elif not (edit.before and syntax.compile_error(edit.before.data)):
            findings.append(Finding("syntax", error[1], edit.path, error[0], f"does not compile: {error[1]}"))
    findings += _new_name_findings(list(sound.values()))
    unreached = upstream.carrying(kernels).keys() - Reach(after, upstream.kernels_path).of_stack(stack).keys()
    for path, lines in _lines_to_check(edits, sound, before, after, unreached).items():
        if path not in skip:
            found = _new_reference_findings(before, after, path, sound[path].source if path in sound else path, lines)
            findings += (f for f in found if path not in unreached or KERNELS in (f.depends_on or KERNELS))
    if types:
        from forkq.check.soundness.typecheck import check_types

        checked = [edit for path, edit in sound.items() if path not in unreached]
        users = _users_of_changed_methods(stack, after) - sound.keys() - unreached - skip
        checked += (Edit(p, after.tree[p], after.tree[p], p) for p in sorted(users) if only is None or p in only)
        reported = {(finding.kind, finding.path, finding.line) for finding in findings if finding.certain}
        findings += (f for f in check_types(upstream, changes, checked) if (f.kind, f.path, f.line) not in reported)
    else:
        findings = [finding for finding in findings if finding.certain]
    findings = [replace(f, text="".join(after.tree[f.path].lines[f.line - 1 : f.line])) for f in findings]
    findings = [finding for finding in findings if IGNORE not in finding.text]
    return sorted(set(findings), key=lambda finding: (finding.path, finding.line, finding.message))


def modules_of(stack: Stack, kernels: Tree) -> Modules:
    upstream = stack.upstream
    tree = Overlay(upstream.tree, stack.tree.changes | upstream.carrying(kernels))
    return Modules(tree, upstream.pin.source_prefix, built=upstream.built)


def _new_name_findings(edits: Sequence[Edit]) -> Iterator[Finding]:
    found = check_names([(edit.path, edit.after or File(b"")) for edit in edits])
    suspects = [(edit, findings) for edit, findings in zip(edits, found, strict=True) if findings]
    stock = check_names([(edit.path, edit.before or File(b"")) for edit, _ in suspects])
    for (edit, findings), old_findings in zip(suspects, stock, strict=True):
        yield from beyond(old_findings, findings, edit)


def _users_of_changed_methods(stack: Stack, modules: Modules) -> set[str]:
    """The files that name a class and a member of it which the patches removed, or whose old calls may not fit."""
    users: set[str] = set()
    for edit in stack.edits():
        if edit.path.endswith(".py") and edit.before and edit.after:
            for owner, member in incompatible_members(edit.before.data, edit.after.data):
                users.update(modules.containing(owner, f"{owner}(" if member == "__init__" else f".{member}"))
    return users


def _lines_to_check(
    edits: Iterable[Edit], sound: dict[str, Edit], stock: Modules, modules: Modules, unreached: Container[str]
) -> dict[str, set[int]]:
    """The changed lines, and those that mention what the patches removed or gave other parameters."""
    suspects: dict[str, set[int]] = {}
    new_signatures: set[str] = set()
    removed: list[tuple[str, str]] = []
    for edit in edits:
        old, new = ((file or File(b"")).lines for file in (edit.before, edit.after))
        stem = modules.name_of(edit.source).rpartition(".")[2]
        if edit.before and (not edit.after or edit.source != edit.path):
            removed.append((stem, stem))
        if edit.path not in sound or not edit.after:
            continue
        if edit.path in unreached:
            suspects[edit.path] = set(_mentions(edit.after, ["import "]))
            continue
        changes = compare(old, new)
        lines = suspects[edit.path] = {n + 1 for c in changes for n in range(c.b0, max(c.b1, c.b0 + 1))}
        gone = "".join(line for change in changes for line in old[change.a0 : change.a1])
        names = set(re.findall(r"^(?:(?:async def|def|class) )?(\w+) *[(:=]", gone, re.MULTILINE))
        removed += ((stem, name) for name in names - modules.bindings(edit.path).keys())
        if "__getattr__" in modules.bindings(edit.path):  # the keys of its tables are its names too
            own, keys = modules.name_of(edit.path), re.findall(r"[\"'](\w+)[\"']", gone)
            removed += ((stem, key) for key in keys if stock.provides(own, key) and not modules.provides(own, key))
        module = modules.parsed(edit.path) if edit.before else None
        known = "".join(old)
        for name, node in syntax.definitions(module) if module else ():
            if isinstance(node, syntax.Function) and lines.intersection(range(node.lineno, node.body[0].lineno)):
                called = name.removesuffix(".__init__").rpartition(".")[2]
                new_signatures.update([called] if called in known else [])  # a new one has no old callers
    for path in suspects if new_signatures else ():
        suspects[path].update(_mentions(modules.tree[path], [f"{name}(" for name in new_signatures]))
    for stem, name in removed:
        for path in modules.containing(name, stem):
            suspects.setdefault(path, set()).update(_mentions(modules.tree[path], [name]))
    return suspects


def _mentions(file: File, words: Iterable[str]) -> list[int]:
    present = [word for word in words if encode(word) in file.data]
    return [number for word in present for number, line in enumerate(file.lines, 1) if word in line]


def _new_reference_findings(before: Modules, after: Modules, path: str, source: str, lines: set[int]) -> list[Finding]:
    findings = check_references(after, path, lines)
    if not findings or source not in before.tree:
        return findings
    old, new = before.tree[source].lines, after.tree[path].lines
    texts = {new[finding.line - 1] for finding in findings}
    stock = check_references(before, source, (number for number, line in enumerate(old, 1) if line in texts))
    known = {(finding.subject, old[finding.line - 1]) for finding in stock}
    return [finding for finding in findings if (finding.subject, new[finding.line - 1]) not in known]


def explain(findings: Iterable[Finding], stack: Stack, modules: Modules) -> list[Problem]:
    """*findings* as problems of the patches that caused them, each saying where a name that it misses is now."""
    touching: dict[str, list[Step]] = {}
    for step in reversed(stack.steps):
        for edit in step.edits:
            touching.setdefault(edit.path, []).append(step)
    findings = list(findings)
    kernels = f"{stack.upstream.kernels_path}/"
    importers = _importers(stack, modules) if any(finding.path.startswith(kernels) for finding in findings) else {}
    problems = []
    for finding in findings:
        problem = Problem(finding.message, path=finding.path, line=finding.line, warning=finding.warning)
        if finding.kind in ("name", "import", "attribute"):
            name = finding.subject.rpartition(".")[2]
            homes = ", ".join(modules.homes(name, near=finding.path)[:3])
            nowhere = f"No module defines {name}. Was it renamed, or did it come from a patch that was dropped?"
            problem = (
                replace(problem, message=f"{finding.message}; {name} is in {homes}")
                if homes
                else replace(problem, hint=nowhere)
            )
        if finding.path.startswith(kernels):
            path = f"kernels/{finding.path.removeprefix(kernels)}"
            problems.append(replace(problem, patch=importers.get(finding.path), path=path))
        else:
            patch, hunk = _blame(finding, touching.get(finding.path, []), stack.steps)
            problems.append(replace(problem, patch=patch, hunk=hunk))
    return problems


def _importers(stack: Stack, modules: Modules) -> dict[str, str]:
    """For each file of the kernels that is reached, the first of the patches that import it most directly."""
    reach = Reach(modules, stack.upstream.kernels_path)
    routes = [(distance, path, step.name) for step in stack.steps for path, distance in reach.of_step(step).items()]
    importers: dict[str, str] = {}
    for _, path, name in sorted(routes, key=lambda route: route[0]):
        importers.setdefault(path, name)
    return importers


def _blame(finding: Finding, touching: Sequence[Step], steps: Sequence[Step]) -> tuple[str | None, int | None]:
    """The patch and hunk that added the line; else the one that changed its subject; else the file's last."""
    for step in touching:
        for diff in (diff for diff in step.patch.files if diff.path == finding.path):
            adding = [(n, hunk) for n, hunk in enumerate(diff.hunks, 1) if f"+{finding.text}" in hunk.lines]
            if adding:
                return step.name, min(adding, key=lambda pair: abs(pair[1].new_index - finding.line))[0]
    words = [word for word in (*re.findall(r"`(\w+)`", finding.subject), finding.subject.partition(":")[0]) if word]
    module = (finding.depends_on or "").replace(".", "/")
    providers = [s for s in reversed(steps) if module and any(module in edit.source for edit in s.edits)]
    for step in (*touching, *providers):
        changed = (line for diff in step.patch.files for sign in "-+" for line in diff.signed(sign))
        if any(word in line for line in changed for word in words):
            return step.name, None
    return next((step.name for step in (*touching, *providers)), None), None
