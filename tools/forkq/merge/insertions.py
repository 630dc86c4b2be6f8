"""Carrying what the patch adds: definitions go by name, other statements between the same neighbours."""

from collections.abc import Sequence

from forkq.merge.effects import Effects
from forkq.merge.imports import imports_of
from forkq.merge.layout import with_keyword
from forkq.merge.matching import identity
from forkq.merge.neighbours import Gap, ends_block, place_by_name
from forkq.merge.operations import Replace
from forkq.merge.outline import Clash, Item, Splice, likeness
from forkq.merge.plan import OWN_FORM, Plan, Superseded, find_run


def define(plan: Plan, op: Replace) -> None:
    users = plan.users(item.name or "__doc__" for item in op.new) if op.block is plan.base.root else set()
    holder = plan.reach(users.pop().root) if len(users) == 1 else plan.target(op.block)  # helpers follow their users
    known = {identity(item) for item in op.block.children}
    fresh = {identity(item): item for item in holder.children if item.name and identity(item) not in known}
    after, position = None, 0  # upstream's copy of the previous item; where the previous one went
    for item in op.new:
        slot = holder.children.index(after) + 1 if after else 0 if item is item.siblings[0] else len(holder.children)
        docstrings = (other for other in holder.children[slot : slot + 1] if other.is_docstring and item.is_docstring)
        if not (twin := fresh.get(identity(item)) or next(docstrings, None)):
            if after or not item.is_docstring or item is op.new[0]:
                position = max(position, place_by_name(plan.locator, op.block, op.index, holder, item, after))
            _put(plan, holder, position, [item], "definitions by name")
        elif twin.means(item):
            plan.absorb([twin], [item])
        else:
            similar = item.is_docstring or (item.words.total() > 12 and likeness([item], [twin]) >= OWN_FORM)
            raise (Superseded if similar else Clash)(f"upstream added its own {item.name or 'docstring'}")
        after = twin


def insert(plan: Plan, op: Replace) -> None:
    new, imports = op.new, imports_of(op.new) if all(item.is_imports for item in op.new) else {}
    if (
        imports
        and op.block is plan.base.root
        and not (plan.theirs and any(plan.needs_import(n.binds) for n in imports))
    ):
        return
    gap = Gap(plan.locator, op.block, op.index, op.index, plan.leaving)
    holder = plan.reach(gap.holder)
    plan.now.doubts += gap.doubts
    if (run := find_run(gap.items, new)) or (imports and imports.keys() <= imports_of(gap.items).keys()):
        return plan.absorb(run, new[: len(run)])
    if gap.items and (run := find_run(new, gap.items)):
        first, last = (holder.children.index(gap.items[i]) for i in (0, -1))
        for position, part in ((first, new[: new.index(run[0])]), (last + 1, new[new.index(run[-1]) + 1 :])):
            _put(plan, holder, position, part, "one insertion contains the other") if part else None
        return plan.absorb(gap.items, run)
    if not any(item in plan.moved for top in new for item in (top, *top.walk())):
        _refuse_a_second_copy(op, gap)
    position = gap.position(new)
    was_last = op.index and ends_block(op.block.children[op.index - 1], new[0])
    if position and ends_block(holder.children[position - 1], new[0]) and not was_last:
        raise Clash("upstream now ends the block before the patch's lines")
    plan.now.doubts += gap.hazards(new)
    _put(plan, holder, position, new, "independent statements" if gap.items else "between the same neighbours")


def _refuse_a_second_copy(op: Replace, gap: Gap) -> None:
    before, now = (list(scope.walk(into_definitions=False)) for scope in (op.block.scope, gap.holder.scope))
    gained = (sum(map(item.means, now)) > sum(map(item.means, before)) for item in op.new)
    if all(gained) and sum(item.words.total() for item in op.new) > 1:
        raise Superseded("upstream added the same lines elsewhere")
    fresh = [item for item in gap.items if item not in gap.found.values()]
    ours = set(map(identity, op.new)) - set(map(identity, op.block.children))
    rivals = [item for item in fresh if identity(item) in ours and item.words.total() > 4]
    alike = rivals and max(likeness(op.new, fresh), likeness(op.new, rivals)) >= OWN_FORM
    attributes = any("." in name for name in Effects.of(op.new).stores & Effects.of(fresh).stores)
    if alike or (attributes and likeness(op.new, fresh) >= OWN_FORM / 2):
        raise Superseded("upstream seems to have taken the patch's lines in its own form")


def _put(plan: Plan, holder: Item, position: int, new: Sequence[Item], rule: str) -> None:
    siblings, source = holder.children, holder.source
    text = plan.text(new, siblings[0].indent if siblings else "")
    line = siblings[position].start if position < len(siblings) else siblings[-1].end if siblings else 0
    plan.splice(source, line, line, with_keyword(text, first=not position) if new[0].is_clause else text, rule)
    if new[0].is_clause and not position:  # upstream's `if` becomes an `elif`
        at = source.offsets[siblings[0].first] + len(siblings[0].indent)
        plan.now.splices.append(Splice(source, at, at, "el"))
