"""Carrying the edit of one statement, one header, one run of imports or one comment."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from forkq.base import syntax
from forkq.base.comments import comments
from forkq.base.text import encode, split_lines
from forkq.merge.expressions import ExpressionMerge
from forkq.merge.imports import edit_imports, imports_of
from forkq.merge.layout import gap_of, merge_gap, reindent, with_comments, with_keyword
from forkq.merge.lines import merge_lines, side_by_side
from forkq.merge.outline import Clash, Item, shape, skeleton, without_blocks
from forkq.merge.plan import Plan, Superseded, is_untouched


def rewrite(plan: Plan, old: Item, new: Item) -> None:
    if old.means(new) and comments(old.code) == comments(new.code) and not plan.locator.find(old):
        return  # only its layout changed
    found = plan.target(old)
    whole = not old.is_clause and is_untouched(old, found)
    text = plan.text([new], found.indent, gap=False) if whole else _rewritten(plan, old, new, found)
    rule = "unchanged but for layout or neighbours" if found.means(old) else "entries and arguments by name"
    plan.splice(found.source, found.first, found.head_end, text, rule)


def recomment(plan: Plan, old: Item, new: Item) -> None:
    if found := plan.locator.find(old):
        end = found.first if plan.reach(found).parent else found.end
        plan.splice(found.source, end - len(gap_of(found)), end, merge_gap(old, new, found), "comments and docstrings")
    elif set(map(str.strip, gap_of(new))) - {"", *map(str.strip, gap_of(old))}:
        raise Superseded("upstream removed or rewrote the code that the patch comments on")


def reimport(plan: Plan, old: Item, new: Item | None) -> None:
    """Add and remove the names by which the run of imports *new* differs from *old*."""
    assert old.parent
    if not (found := plan.locator.nearby(old)) and not old.parent.parent and not plan.theirs:
        return  # the file is gone, and its code takes its imports along
    block = plan.reach(found.parent) if found and found.parent else plan.target(old.parent)
    before, after, present = imports_of([old]), imports_of([new] if new else []), imports_of(block.children)
    removed = [name for name in before if name not in after]
    early = {name for name, item in present.items() if not found or item.first < found.end}
    added = [name for name in after if name not in (*before, *early) and plan.needs_import(name.binds)]
    theirs = {name.binds for name in present if name not in (*before, *after)}
    if moved := next((name.binds for name in removed if name not in present and name.binds in theirs), None):
        raise Clash(f"upstream now imports {moved} from elsewhere")
    if taken := next((name.binds for name in added if name.binds in theirs), None):
        raise Clash(f"upstream now imports its own {taken}")
    orders = [
        [*dict.fromkeys(n.module or n.name for n in side if n in before and n in after and n in present)]
        for side in (before, after, present)
    ]
    if orders[1] not in (orders[0], orders[2]) and not (found and is_untouched(old, found)):
        plan.now.doubts.append("the patch reorders imports that upstream changed, and the proposal does not")
    if added and not found and block.parent:
        raise Clash("upstream removed the imports that the patch adds to")
    splices = edit_imports(block, found, added, removed, list(after))
    if found and new:
        base, mine = (reindent(item.code, item.indent, found.indent) for item in (old, new))
        inside = [s for s in splices if found.source.offsets[found.first] <= s.start <= found.source.offsets[found.end]]
        text = with_comments(found.source.spliced(inside, found.first, found.end), base, mine)
        whole = base == found.code and {*after} <= {*before, *added}
        plan.splice(found.source, found.first, found.end, mine if whole else text, "imports by name")
        splices = [splice for splice in splices if splice not in inside]
    plan.now.splices += splices
    plan.now.rules += ["imports by name"] * bool(splices)


def _rewritten(plan: Plan, old: Item, new: Item, found: Item) -> str:
    """The code of *found*, or its header, with the edit that made *new* of *old*."""
    base, mine, theirs = (_as(reindent(item.head_code, item.indent, found.indent), found) for item in (old, new, found))
    if base == theirs or mine == theirs:
        return mine
    by_lines = side_by_side(merge_lines(*map(split_lines, (base, mine, theirs))))
    lines_give = _parsed(text := "".join(by_lines or ()), found)
    if shape(new.head) in (shape(old.head), shape(found.head)):
        if shape(lines_give) == shape(found.head):
            return text
        if shape(new.head) == shape(old.head) and skeleton(mine) not in (skeleton(base), skeleton(theirs)):
            raise Superseded("upstream changed the statement that the patch spells differently")
        return with_comments(theirs, base, mine)
    if shape(old.head) == shape(found.head):
        return with_comments(mine, base, theirs)
    if lines_give and (old.is_docstring or base.rstrip().endswith(('"""', "'''"))):
        plan.now.doubts += ["both sides changed the same string"] * (not old.is_docstring)
        return text
    if old.is_docstring:
        raise Superseded("both sides changed the docstring")
    merge = ExpressionMerge(new.source, found.source)
    expected = merge.merge(old.head, new.head, found.head)
    plan.now.doubts += merge.doubts
    for text in _layouts(old, new, found, by_lines, merge, expected):
        if shape(_parsed(text, found)) == shape(expected):
            return with_comments(with_comments(text, base, mine), base, theirs)
    raise Clash("both sides edited the same statement")


def _layouts(
    old: Item, new: Item, found: Item, by_lines: list[str] | None, merge: ExpressionMerge, expected: Any
) -> Iterator[str]:
    """Texts that may spell *expected*; first those that keep most of the two layouts."""
    yield from ["".join(by_lines)] if by_lines else ()
    cautious = ExpressionMerge(new.source, found.source, cautious=True)
    cautious.merge(old.head, new.head, found.head)
    for attempt in (merge, cautious):
        with suppress(Clash):
            yield found.source.spliced(attempt.splices, found.first, found.head_end)
    yield _as(reindent(ast.unparse(expected).strip("\n") + "\n", "", found.indent), found)


def _as(text: str, clause: Item) -> str:
    """*text* with the `if` or `elif` that *clause* has."""
    return with_keyword(text, first=clause is clause.siblings[0]) if clause.is_clause else text


def _parsed(text: str, like: Item) -> Any:
    """The statement or header *text*, which stands where *like* does."""
    handler = isinstance(like.node, ast.ExceptHandler)
    if like.is_clause:
        text = f"{like.indent}try: pass\n" * handler + with_keyword(text, first=True) + f"{like.indent} pass\n"
    module = syntax.parse(encode(f"if 1:\n{text}" if like.indent else text))
    body: list[Any] = (vars(module.body[0])["body"] if like.indent else module.body) if module else []
    if len(body) != 1:
        return None
    return without_blocks(body[0].handlers[0] if handler else body[0]) if like.is_clause else body[0]
