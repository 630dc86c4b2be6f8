"""The merge of one Python file: plan it, make it, and hold the result to the postcondition."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from forkq.base import syntax
from forkq.base.text import encode
from forkq.base.tree import File
from forkq.check.postcondition import Version, Violation, violations
from forkq.merge.imports import edit_imports, imports_of
from forkq.merge.insertions import define, insert
from forkq.merge.lines import merge_lines
from forkq.merge.operations import Operation, Recomment, Replace, Rewrite, goes_by_name
from forkq.merge.outline import Clash, Source, Splice, shape
from forkq.merge.plan import Outcome, Plan
from forkq.merge.release import Release
from forkq.merge.replacements import follow_moves, replace
from forkq.merge.rewrites import recomment, reimport, rewrite


@dataclass
class Resolution:
    """*files* hold what is certain. *settled* is the patched file without the rest, which *reasons* explain."""

    files: dict[str, File] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    reasons: list[tuple[range, str]] = field(default_factory=list)  # by lines of the patched file
    settled: list[str] = field(default_factory=list)
    proposal: dict[str, File] | None = None


def merge_python(base: Source, mine: Source, theirs: Source | None, release: Release, doubt: str = "") -> Resolution:
    """*doubt* says why *theirs* may be the wrong file."""
    plan = Plan(base, mine, theirs, release)
    outcomes = plan.outcomes
    for step in (_note_moves, _carry):
        for plan.now in sorted((outcome for outcome in outcomes if not outcome.clash), key=_rank):
            try:
                step(plan, plan.now.operation)
            except Clash as clash:
                plan.now.splices, plan.now.doubts, plan.now.clash = [], [str(clash)], clash
    if not theirs and not any(outcome.elsewhere for outcome in outcomes):
        return Resolution(reasons=[(range(len(mine.lines)), "upstream removed the file")], settled=base.lines)
    for outcome in outcomes if doubt else ():
        outcome.doubts += [doubt] * (not outcome.elsewhere)
    files, faults = _make(plan, [outcome for outcome in outcomes if not outcome.clash])
    for fault in faults:
        for outcome in _blamed(plan, fault):
            outcome.doubts.insert(0 if fault.fatal and not outcome.clash else len(outcome.doubts), fault.message)
    if not any(outcome.doubts for outcome in outcomes):
        return Resolution(files, _rules(outcomes), [], mine.lines)
    hopeless = any(type(outcome.clash) is Clash for outcome in outcomes) or any(fault.fatal for fault in faults)
    reasons = [(outcome.operation.after, outcome.doubts[0]) for outcome in outcomes if outcome.doubts]
    certain = [outcome for outcome in outcomes if not outcome.doubts] if theirs else []
    partial, faults = _make(plan, certain)
    if faults:
        certain, partial = [], {}
    return Resolution(partial, _rules(certain), reasons, _with_only(plan, certain).lines, None if hopeless else files)


def _rank(outcome: Outcome) -> int:
    """What only serves other code comes last, so that it can follow that code: new helpers, then imports."""
    if isinstance(op := outcome.operation, Replace) and not op.block.parent and not op.old:
        return 1 + all(item.is_imports for item in op.new)
    return 2 * (isinstance(op, Rewrite) and op.old.is_imports)


def _note_moves(plan: Plan, op: Operation) -> None:
    if isinstance(op, Replace):
        follow_moves(plan, op, _carry)


def _carry(plan: Plan, op: Operation) -> None:
    match op:
        case Rewrite(old=old, new=new):
            (reimport if old.is_imports and new.is_imports else rewrite)(plan, old, new)
        case Recomment(old=old, new=new):
            recomment(plan, old, new)
        case Replace():
            (replace if op.old else define if goes_by_name(op.block, op.new) else insert)(plan, op)


def _rules(outcomes: Sequence[Outcome]) -> list[str]:
    moved = ["moved to another file"] * any(outcome.elsewhere for outcome in outcomes)
    return list(dict.fromkeys(moved + [rule for outcome in outcomes for rule in outcome.rules]))


def _with_only(plan: Plan, outcomes: Sequence[Outcome]) -> File:
    """The patched file, with just these of its operations."""
    lines = list(plan.mine.lines)
    for op in (outcome.operation for outcome in reversed(plan.outcomes) if outcome not in outcomes):
        lines[op.after.start : op.after.stop] = plan.base.lines[op.before.start : op.before.stop]
    return File.of(lines)


def _blamed(plan: Plan, fault: Violation) -> list[Outcome]:
    def mentions(outcome: Outcome) -> bool:
        before, after = outcome.operation.before, outcome.operation.after
        lines = (*plan.base.lines[before.start : before.stop], *plan.mine.lines[after.start : after.stop])
        return any(fault.line in line for line in lines)

    return [outcome for outcome in plan.outcomes if mentions(outcome)] or plan.outcomes


def _make(plan: Plan, outcomes: Sequence[Outcome]) -> tuple[dict[str, File], list[Violation]]:
    """The files that *outcomes* make of upstream's, and what is wrong with them."""
    invalid = [Violation("the patch's edits cannot all be made in upstream's code", "", fatal=True)]
    splices = [splice for outcome in outcomes for splice in outcome.splices]
    mine = plan.mine if len(outcomes) == len(plan.outcomes) else Source.read(plan.mine.path, _with_only(plan, outcomes))
    merged = []
    for source in dict.fromkeys(filter(None, [plan.theirs, *(s for outcome in outcomes for s in outcome.elsewhere)])):
        try:
            text = source.spliced([*_needed_imports(plan, source, splices), *splices])
        except Clash:
            return {}, invalid
        if not mine or not (result := Source.read(source.path, File(encode(text), source.file.mode))):
            return {}, invalid
        merged.append((source, _by_lines(plan.base, mine, source, result) if source is plan.theirs else result))
    if not mine:
        return {}, invalid
    before, *after = ((Version(a.path, a.file), Version(b.path, b.file)) for a, b in [(plan.base, mine), *merged])
    faults = violations(*before, after, plan.release.old, plan.release.tree)
    return {result.path: result.file for theirs, result in merged if result.text != theirs.text}, faults


def _by_lines(base: Source, mine: Source, theirs: Source, result: Source) -> Source:
    """The merge by lines if it is the same program as *result*: it keeps the patch's text as it is."""
    merge = merge_lines(base.lines, mine.lines, theirs.lines)
    if merge.conflicts or merge.lines() == result.lines:
        return result
    other = Source.read(result.path, File.of(merge.lines(), result.file.mode))
    return other if other and _is_same_program(other, result) else result


def _is_same_program(a: Source, b: Source) -> bool:
    ours, theirs = ([item for item in side.root.children if not item.is_imports] for side in (a, b))
    imports = [sorted(map(str, imports_of(side.root.children))) for side in (a, b)]
    same = (x.code == y.code or shape(x.node) == shape(y.node) for x, y in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and imports[0] == imports[1] and all(same)


def _needed_imports(plan: Plan, source: Source, splices: Sequence[Splice]) -> list[Splice]:
    """Code that goes to another file takes along the imports that it needs there."""
    if source is plan.theirs:
        return []
    text = re.sub(r"#.*", "", "".join(splice.text for splice in splices if splice.source is source))
    missing = set(re.findall(r"(?<![\w.])\w+\b(?!=[^=])", text)) - syntax.bindings(source.module).keys()
    names = [name for name in imports_of(plan.mine.root.children) if name.binds.partition(".")[0] in missing]
    return edit_imports(source.root, None, [name.moved(plan.mine.path, source.path) for name in names], [])
