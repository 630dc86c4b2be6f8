"""Carrying what the patch removes, replaces, wraps or moves."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from forkq.base import syntax
from forkq.merge.layout import merge_gap, reindent, with_keyword
from forkq.merge.matching import identity
from forkq.merge.neighbours import Gap
from forkq.merge.operations import Operation, Replace, edits
from forkq.merge.outline import Clash, Item, likeness
from forkq.merge.plan import OWN_FORM, Plan, Superseded, find_run, is_untouched
from forkq.merge.rewrites import reimport

_RULE = "unchanged but for layout or neighbours"


def follow_moves(plan: Plan, op: Replace, carry: Callable[[Plan, Operation], None]) -> None:
    """Note what the patch moves or wraps, so that its new place gets upstream's version of it."""
    inside = [item for new in op.new for item in (new, *new.walk()) if not item.is_clause]
    for old in (item for item in op.old if not (item.is_imports or item.is_clause)):
        copies = [item for item in inside if item.means(old)]
        copies = copies or [i for i in inside if identity(i) == identity(old) and likeness([i], [old]) >= OWN_FORM]
        if not copies and len(_equals(plan.base.root, old)) == 1:
            copies = _equals(plan.mine.root, old)
        if len(copies) != 1 or not (found := plan.locator.find(old)):
            continue
        copy, code = copies[0], copies[0].code
        if not is_untouched(old, found):
            for edit in edits(old, copy, plan.needs_no_merge):
                carry(plan, edit)
            code = reindent(found.source.spliced(plan.now.splices, found.first, found.end), found.indent, copy.indent)
            plan.now.splices.clear()
        plan.moved[copy] = old, code
        others = (item for item in inside if copy not in item.lineage() and item not in copy.lineage())
        around = sum((item.words for item in op.new), Counter[str]()) - copy.words
        stale = (old.words - found.words).keys() & around.keys() or identity(old) in map(identity, others)
        if stale and not found.means(old):
            raise Clash("upstream changed a statement that the patch's lines around it repeat or rely on")
        if copy not in inside and not found.means(old):
            plan.now.doubts.append("upstream changed a statement that the patch moves")
        elif found.parent is not plan.locator.find(op.block):
            plan.now.doubts.append("both sides moved the same code, or put it under new blocks")


def _equals(module: Item, item: Item) -> list[Item]:
    size = item.end - item.first
    return [
        other
        for other in module.walk()
        if other.end - other.first == size and not other.is_clause and other.means(item)
    ]


def replace(plan: Plan, op: Replace) -> None:
    targets = {item: plan.locator.find(item) for item in op.old}
    gone = [item for item, found in targets.items() if not found and not item.is_imports]
    theirs: list[Item] = []
    with suppress(Clash):
        theirs = Gap(plan.locator, op.block, op.index, op.index + len(op.old), set()).items if op.new else []
    if (run := find_run(theirs, op.new)) and all({*run} & {*found.lineage()} for found in targets.values() if found):
        plan.now.doubts.clear()
        plan.absorb(run, op.new)
        return _removed_by_both(plan, op, gone)
    moved = {old for old, _ in plan.moved.values()}
    if (gone and op.new) or any(f and not (i.is_imports or i in moved or f.means(i)) for i, f in targets.items()):
        if likeness(op.new, theirs) >= max(OWN_FORM, likeness(op.old, theirs)):
            raise Superseded("upstream seems to have taken the patch's change in its own form")
        raise Clash("upstream changed the code that the patch replaces")
    _removed_by_both(plan, op, gone)
    beside = {*op.block.children[max(op.index - 1, 0) : op.index + len(op.old) + 1]} - {*op.old}
    twin = not op.new and any(item.means(other) for item in beside for other in op.old)
    if twin and not is_untouched(op.block, plan.target(op.block)):
        plan.now.doubts.append("the patch removes one of two equal statements, in a block that upstream changed")
    places = [plan.target(item) for item, found in targets.items() if found]
    for item, found in targets.items():
        if item.is_imports and not (found and found.means(item)):
            reimport(plan, item, None)
        elif found:
            plan.splice(found.source, found.start, found.end, "", _RULE)
    if op.new:
        if not places or (first := places[0]).siblings[first.siblings.index(first) :][: len(places)] != places:
            raise Clash("upstream split up the code that the patch replaces")
        text = merge_gap(op.old[0], op.new[0], first) + plan.text(op.new, first.indent, gap=False)
        text = with_keyword(text, first=first is first.siblings[0]) if first.is_clause else text
        plan.splice(first.source, first.start, first.start, text, _RULE)


def _removed_by_both(plan: Plan, op: Replace, gone: Sequence[Item]) -> None:
    """Upstream has a removal only if the code cannot have gone anywhere else, in whatever form."""
    for item in gone:
        scope = plan.target(op.block.scope)
        known = {
            other.skeleton for side in (op.block, *op.new[:1]) for other in side.scope.walk() if not other.children
        }
        fresh = (
            o for o in scope.walk(into_definitions=False) if not (o.children or o.is_imports or o.skeleton in known)
        )
        if any(isinstance(scope.node, syntax.Function) or item.words.keys() & other.words for other in fresh):
            raise Superseded("upstream removed the same code, but may have rewritten it")
        plan.now.rules.append("already upstream")
