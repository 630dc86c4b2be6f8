"""Merging the imports of a block, name by name."""

import ast
import re
from collections.abc import Sequence
from itertools import groupby

from forkq.base import syntax
from forkq.merge.expressions import Clash
from forkq.merge.import_lines import Imported, edit_imports, head_of, imports_of, relative_to
from forkq.merge.outline import Item
from forkq.merge.plan import Plan


def reimport(plan: Plan, old: Item, new: list[Item]) -> None:
    before, after = imports_of(old.children), imports_of(new)
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    block = plan.locator.find(old)
    if block is None and old is not plan.base.root:
        raise Clash("upstream removed or rewrote the code that the patch changes")
    if block is None:
        return  # the file is gone: `supply_imports` serves the places that its code went to
    present = imports_of(block.children)
    for name in removed:
        if name not in present and any(other.binds == name.binds and other not in after for other in present):
            raise Clash(f"upstream now imports {name.binds} from elsewhere")
    bound = {name.binds: name for name in present if name not in removed and name.name != "*"}
    for name in added:
        if bound.get(name.binds, name) != name:
            plan.doubts.append(f"upstream now imports its own {name.binds}, from {bound[name.binds].module}")
    added = [name for name in added if name.binds not in bound and not _left_with_its_code(plan, name, block)]
    plan.rule("imports by name")
    late = {name: run for name in added if (run := _late_run(plan, after[name], block))}
    splices = edit_imports(block, added, removed, list(after), late)
    plan.splices[:0] = splices  # first, to stay above whatever else goes in at the same line


def _late_run(plan: Plan, statement: Item, block: Item) -> Sequence[Item]:
    """If the patch has *statement* below other code, the adjacent imports of upstream's *block* that it belongs to."""
    if not statement.parent or statement in head_of(statement.parent):
        return []
    mine = next(run for run in _runs(statement.parent) if statement in run)
    names = {name.binds for name in imports_of(mine)}
    shared = [run for run in _runs(block) if any(name.binds in names for name in imports_of(run))]
    if len(shared) != 1:
        plan.doubts.append("upstream moved the imports that the patch's stands among")
    return shared[0] if shared else []


def _runs(block: Item) -> list[list[Item]]:
    return [list(run) for imports, run in groupby(block.children, lambda child: child.is_import) if imports]


def _left_with_its_code(plan: Plan, name: Imported, block: Item) -> bool:
    """Whether the patch's code that used *name* is no longer in this file."""
    word = re.compile(rf"\b{re.escape(name.binds)}\b")
    if word.search(block.source.text) or any(word.search(s.text) for s in plan.splices if s.source is block.source):
        return False
    before, after = (any(word.search(item.bare) for item in side.root.statements) for side in (plan.base, plan.mine))
    return (after and not before and not block.parent) or any(word.search(splice.text) for splice in plan.splices)


def supply_imports(plan: Plan) -> None:
    """Code that went to another file takes along the imports that it needs there."""
    available = {name.binds.partition(".")[0]: name for name in imports_of(plan.mine.root.children)}
    for source in dict.fromkeys(splice.source for splice in plan.splices if splice.source is not plan.theirs):
        assert isinstance(source.root.node, ast.Module)
        text = re.sub(r"#.*", "", "".join(splice.text for splice in plan.splices if splice.source is source))
        missing = set(re.findall(r"(?<![\w.])\w+\b(?!=[^=])", text)) - syntax.bindings(source.root.node).keys()
        needed = [relative_to(name, plan.mine.path, source.path) for word, name in available.items() if word in missing]
        plan.splices[:0] = edit_imports(source.root, needed, [], [])
