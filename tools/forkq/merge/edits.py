"""Rules for statements that the patch edits, replaces or removes."""

import ast

from forkq.base import syntax
from forkq.base.text import encode
from forkq.merge import absorbed, hazards
from forkq.merge.expressions import Clash, ExpressionMerge
from forkq.merge.outline import BLOCK_FIELDS, Item, Splice, reindent, shape
from forkq.merge.plan import Plan, text_of


def modify(plan: Plan, old: Item, new: Item) -> None:
    if not old.is_clause and old.means(new):  # only comments or layout: not worth a conflict
        if (found := plan.locator.find(old)) and found.text(old.indent) == old.code:
            plan.splices.append(found.source.replace_lines(found.first, found.end, new.text(found.indent)))
        return
    found = plan.target(old)
    if found.header_shape == new.header_shape if old.is_clause else found.means(new):
        plan.rule("already upstream")
    elif not old.is_clause and found.means(old):
        plan.rule("unchanged but for layout or neighbours")
        plan.vet(hazards.used_by([new]), old, found)
        plan.splices.append(found.source.replace_lines(found.first, found.end, new.text(found.indent)))
    elif old.is_clause and (parts := _header_parts(old, new, found)) is not None:
        plan.rule("unchanged but for layout or neighbours")
        plan.vet(hazards.references(hazards.header_nodes(new)), old, found)
        plan.splices += parts
    elif old.is_docstring:
        plan.rule("comments and docstrings")  # upstream's wording wins
    else:
        nodes = [
            hazards.references(hazards.header_nodes(i)) if i.is_clause else hazards.used_by([i]) for i in (old, new)
        ]
        plan.vet(nodes[1] - nodes[0], old, found)
        _merge_expressions(plan, old, new, found)


def _header_parts(old: Item, new: Item, found: Item) -> list[Splice] | None:
    """A header's decorators and its own lines are each the patch's, if upstream left the edited ones alone."""

    def split(clause: Item) -> tuple[range, range]:
        line = getattr(clause.node, "lineno", clause.first + 1) - 1
        return range(clause.first, line), range(line, clause.children[0].start)

    splices = []
    for parts in zip(split(old), split(new), split(found), strict=True):
        before, after, theirs = (
            c.source.lines[part.start : part.stop] for c, part in zip((old, new, found), parts, strict=True)
        )
        if before == after:
            continue
        if [line.strip() for line in before] != [line.strip() for line in theirs]:
            return None
        text = "".join(reindent(line, new.indent, found.indent) for line in after)
        splices.append(found.source.replace_lines(parts[2].start, parts[2].stop, text))
    return splices


def _merge_expressions(plan: Plan, old: Item, new: Item, found: Item) -> None:
    merge = ExpressionMerge(plan.mine, found.source)
    expected = merge.merge(old.node, new.node, found.node, header=old.is_clause)
    whole = found.parent if found.is_clause and found.parent else found
    offsets = found.source.offsets
    text = found.source.spliced(merge.splices, offsets[whole.first], offsets[whole.end])
    parsed = syntax.parse(encode(f"if 1:\n{text}" if whole.indent else text or "?"))

    def meaning(node: ast.AST) -> object:
        return [shape(value) for name, value in ast.iter_fields(node) if not (old.is_clause and name in BLOCK_FIELDS)]

    if not parsed or not any(type(n) is type(expected) and meaning(n) == meaning(expected) for n in ast.walk(parsed)):
        raise Clash("both sides edited the same statement")
    plan.rule("entries and arguments by name")
    plan.splices += merge.splices
    plan.doubts += merge.doubts


def recomment(plan: Plan, old: Item, new: Item) -> None:
    if not (found := plan.locator.find(old)):
        return
    before, after, theirs = ([line.strip() for line in item.gap] for item in (old, new, found))
    lines = [reindent(line, new.indent, found.indent) for line in new.gap]
    if theirs == before:
        plan.splices.append(found.source.replace_lines(found.start, found.first, "".join(lines)))
    elif added := [line for line, bare in zip(lines, after, strict=True) if bare and bare not in (*before, *theirs)]:
        plan.splices.append(found.source.replace_lines(found.first, found.first, "".join(added)))


def replace(plan: Plan, old: list[Item], new: list[Item]) -> None:
    if absorbed.is_replaced(plan, old, new):
        plan.rule("already upstream")
        return
    targets = [plan.target(item) for item in old]
    if plan.taken.intersection(targets):
        raise Clash("upstream took a part of the patch's change")
    for item, target in zip(old, targets, strict=True):
        plan.doubts += hazards.fewer_twins(item, target)
    if new and plan.new_blocks(old[0], targets[0]):
        if plan.left_blocks(old[0], targets[0]):
            plan.doubts.append("the code now runs under another condition")
        elif any(inner.means(old[0]) for item in new for inner in item.walk()):
            plan.doubts.append("both sides put the code under new blocks")
    siblings = targets[0].parent.statements if targets[0].parent else []
    start = siblings.index(targets[0])
    if new and siblings[start : start + len(targets)] != targets:
        raise Clash("upstream split up the code that the patch replaces")
    splices = []
    for before, target in zip(old, targets, strict=True):
        if not target.means(before):
            kept = [
                inner for item in new for inner in (item, *item.walk()) if not inner.is_clause and inner.means(before)
            ]
            if len(kept) != 1 or before.is_clause:
                raise Clash("upstream changed the code that the patch replaces")
            plan.rule("re-indented")
            plan.doubts += hazards.copied_stale(new, before, target)
            splices.append(plan.mine.replace_lines(kept[0].first, kept[0].end, target.text(kept[0].indent)))
    plan.rule("unchanged but for layout or neighbours")
    plan.vet(hazards.used_by(new), old[0], targets[0])
    text = text_of(new, targets[0].indent, splices)
    for target in targets:
        plan.splices.append(target.source.replace_lines(target.start, target.end, text))
        text = ""
