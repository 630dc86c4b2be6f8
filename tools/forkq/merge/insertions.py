"""Rules for what the patch adds: definitions go by name, other statements by their neighbours."""

import ast
import re
from collections.abc import Sequence
from itertools import takewhile

from forkq.base import syntax
from forkq.merge import hazards
from forkq.merge.align import identity
from forkq.merge.expressions import Clash, is_variant
from forkq.merge.import_lines import imports_of
from forkq.merge.outline import Item
from forkq.merge.plan import Plan, find_run, text_of


def insert(plan: Plan, block: Item, index: int, new: list[Item]) -> None:
    in_order = isinstance(block.scope.node, syntax.Function) or new[0].is_clause
    if in_order or not all(item.name or item.is_docstring for item in new):
        _insert_in_order(plan, block, index, new)
    else:
        _insert_by_name(plan, block, index, new)


def _insert_in_order(plan: Plan, block: Item, index: int, new: list[Item]) -> None:
    if not (between := plan.between(block, index, index)):
        holder, position = _beside_a_neighbour(plan, block, index)
        plan.doubts.append("upstream moved or removed the code on one side of the patch's lines")
        theirs = holder.statements
    else:
        holder, theirs, position = between
    if all(item.is_import for item in new):
        present = imports_of(new).keys() <= imports_of(holder.children).keys()
    else:
        present = bool(find_run(theirs, new))
    if present:
        plan.rule("already upstream")
        return
    if between and theirs and find_run(new, theirs):
        plan.rule("one insertion contains the other")
        plan.splices.append(
            holder.source.replace_lines(theirs[0].start, theirs[-1].end, text_of(new, theirs[0].indent))
        )
        return
    if between and theirs:
        plan.rule("independent statements")
        plan.doubts += ["both sides added a branch"] if new[0].is_clause else hazards.interference(new, theirs)
        plan.doubts += hazards.variant(new, theirs, plan.base.text)
    if (
        position
        and isinstance(holder.statements[position - 1].node, ast.Return | ast.Raise | ast.Continue | ast.Break)
        and not new[0].is_clause
    ):
        raise Clash("upstream now leaves the block before the patch's lines")
    plan.rule("between the same neighbours")
    plan.note_move(
        block.statements[0] if block.statements else block, holder.children[0] if holder.children else holder
    )
    plan.vet(hazards.used_by(new), block, holder)
    if follower := _import_after(plan, holder, position, new):
        plan.splices.append(holder.source.replace_lines(follower.start, follower.start, text_of(new, follower.indent)))
    else:
        _put(plan, holder, position, new)


def _import_after(plan: Plan, holder: Item, position: int, new: list[Item]) -> Item | None:
    """Upstream's import that the patch runs *new* ahead of, as it would to set a variable for that module."""
    siblings = new[0].parent.children if new[0].parent else []
    below = takewhile(lambda item: item.is_import or item in new, siblings[siblings.index(new[0]) :])
    if not (later := [item for item in below if item not in new]):
        return None
    above = holder.statements[position - 1].end if position else 0
    gap = takewhile(lambda item: item.is_import, (item for item in holder.children if item.first >= above))
    names = imports_of(later).keys()
    follower = next((item for item in gap if names & imports_of([item]).keys()), None)
    if follower is None or later[0].first < new[-1].first:
        plan.doubts.append("upstream changed the imports that the patch's lines stand among")
    return follower


def _beside_a_neighbour(plan: Plan, block: Item, index: int) -> tuple[Item, int]:
    for neighbour, offset in ((index - 1, 1), (index, 0)):
        item = block.statements[neighbour] if 0 <= neighbour < len(block.statements) else None
        if item and (found := plan.locator.find(item) or plan.locator.guess(item)) and found.parent:
            return found.parent, found.parent.statements.index(found) + offset
    raise Clash("upstream removed or rewrote the code around the patch's lines")


def _insert_by_name(plan: Plan, block: Item, index: int, new: list[Item]) -> None:
    holder = _home_of(plan, block, index, new)
    wanted = []
    for previous, item in zip([None, *new], new, strict=False):
        if previous and item.is_docstring:  # a field's, which goes where the field does
            wanted += [item] * (previous in wanted)
            continue
        namesake = next((other for other in holder.statements if identity(other) == identity(item)), None)
        overrides = any(identity(other) == identity(item) for other in block.statements)
        if namesake is None or overrides:
            wanted.append(item)
            plan.doubts += [f"the patch defines {item.name or 'a docstring'} a second time"] * overrides
        elif namesake.means(item) or not item.name:
            plan.rule("already upstream")
        else:
            raise Clash(f"upstream added its own {item.name}")
    if not wanted:
        return
    old_names = {item.name for item in block.statements}
    for name in (item.name for item in holder.statements if item.name and item.name not in old_names):
        plan.doubts += (
            f"upstream added {name}, which looks like {item.name}" for item in wanted if is_variant(item.name, name)
        )
    placed = [(item, _counterpart_in(plan, holder, item)) for item in block.statements]
    above = next(((item, found) for item, found in reversed(placed[:index]) if found), None)
    below = next(((item, found) for item, found in placed[index:] if found), None)
    for item, found in filter(None, (above, below)):
        plan.doubts += hazards.restyled_neighbour(wanted, item, found) if found else ()
    plan.doubts += hazards.repeated_member(wanted, holder)
    position = holder.statements.index(above[1]) + 1 if above and above[1] else 0
    limit = holder.statements.index(below[1]) if below and below[1] else len(holder.statements)
    like = isinstance(wanted[0].node, syntax.Definition)
    while position < limit and (like or not isinstance(holder.statements[position].node, syntax.Definition)):
        if isinstance(holder.statements[position].node, ast.If) and "__main__" in holder.statements[position].code:
            break
        position += 1  # past what upstream added here: its fields keep their positions
    plan.rule("definitions by name")
    _put(plan, holder, position, wanted)


def _counterpart_in(plan: Plan, holder: Item, item: Item) -> Item | None:
    found = plan.locator.in_place(item)
    if found is None or found.parent is not holder:
        found = next((other for other in holder.statements if item.name and other.name == item.name), None)
    return found


def _home_of(plan: Plan, block: Item, index: int, new: list[Item]) -> Item:
    """The block for new definitions. At the top level, they follow the patch's code that uses them."""
    home = plan.locator.find(block)
    if block is plan.base.root:
        names = re.compile(rf"\b({'|'.join(item.name or '__doc__' for item in new)})\b")
        users = {splice.source for splice in plan.splices if names.search(splice.text)}
        if len(users) == 1 and not (plan.theirs and names.search(plan.theirs.text)):
            home = users.pop().root
        elif home is None:
            home = _beside_a_neighbour(plan, block, index)[0].source.root
            plan.doubts.append("the file is gone, and its code went to several places")
    if home is None:
        raise Clash("upstream removed the class that the patch adds to")
    if home.source is not plan.theirs:
        plan.rule("moved to another file")
    return home


def _put(plan: Plan, holder: Item, position: int, new: Sequence[Item]) -> None:
    siblings, children = holder.statements, holder.children
    indent = children[0].indent if children else ""
    if children and new[0].is_docstring and new[0].parent and new[0] is new[0].parent.children[0]:
        top = children[0].first  # above the imports too, or it is no docstring
        plan.splices.append(holder.source.replace_lines(top, top, new[0].text(indent)))
        new = new[1:]
    line = siblings[position].start if position < len(siblings) else (children[-1] if children else holder).end
    plan.splices.append(holder.source.replace_lines(line, line, text_of(new, indent)))
