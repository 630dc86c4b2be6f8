"""Merging two edits of one statement, by a closed table of what commutes."""

import ast
import copy
from collections.abc import Hashable, Sequence
from typing import Any

from forkq.merge.entries import Entry, EntryEditor, entries_of, with_entries
from forkq.merge.outline import Clash, Source, Splice, shape
from forkq.patch.diff import gaps, matches

# The lists whose entries are known by name, so that both sides may add, remove and edit them. `__all__`, and a display
# that is only searched (`x in […]`, `except (…)`, `Literal[…]`), count as sets, and so does one
# that a set or dictionary is built from.
COMMUTING_LISTS = {
    (ast.Call, "keywords"),
    (ast.ClassDef, "keywords"),
    (ast.Dict, "keys"),
    (ast.Set, "elts"),
    (ast.arguments, "kwonlyargs"),
}
# The nodes of which each side may change another part. A call's callee is not such a part.
INDEPENDENT_PARTS = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.arguments, ast.arg),
    *(ast.Call, ast.AnnAssign, ast.Assert),
)
_COMPANIONS = {"keys": "values", "kwonlyargs": "kw_defaults"}


class ExpressionMerge:
    """`merge` gives the merged syntax tree. *splices* mostly make it of upstream's text; the caller checks that."""

    def __init__(self, mine: Source, theirs: Source, *, cautious: bool = False) -> None:
        self.editor = EntryEditor(mine, theirs, cautious=cautious)
        self.splices = self.editor.splices
        self.doubts: list[str] = []

    def merge(self, base: Any, mine: Any, theirs: Any, *, is_set: bool = False) -> Any:
        old, my, their = map(shape, (base, mine, theirs))
        if my in (old, their):
            return theirs
        if old == their and not isinstance(theirs, ast.arguments | ast.keyword):
            if isinstance(theirs, ast.expr | ast.arg) and isinstance(mine, ast.expr | ast.arg):
                self._put(theirs, self.editor.text(*self.editor.mine.span(mine), beside=theirs))
            return mine
        if not all(isinstance(node, ast.AST) and node._fields for node in (base, mine, theirs)):
            raise Clash("both sides changed the same part of the statement")
        doubts = len(self.doubts)
        result = self._wrapped(base, mine, theirs) or self._parts(base, mine, theirs, is_set)
        if shape(result) == their:  # upstream has the edit, and went further
            del self.doubts[doubts:]
        return result

    def _put(self, node: ast.AST, text: str) -> None:
        text = f"({text})" if self.editor.cautious and isinstance(node, ast.expr) else text
        self.splices.append(Splice(self.editor.theirs, *self.editor.theirs.span(node), text))

    def _wrapped(self, base: ast.AST, mine: ast.AST, theirs: ast.AST) -> Any:
        """If a side made the expression an operand of a larger one, the other side's edit goes inside."""
        if not isinstance(base, ast.expr):
            return None
        if isinstance(mine, ast.BoolOp) and isinstance(theirs, ast.BoolOp) and type(mine.op) is type(theirs.op):
            return self._operands(base, mine, theirs)
        whole, nodes = shape(base), ([n for n in ast.walk(side) if type(n) is type(base)] for side in (mine, theirs))
        in_mine, in_theirs = ([node for node in side if shape(node) == whole] for side in nodes)
        if len(in_mine) + len(in_theirs) != 1:
            return None
        self.doubts.append("one side edited an expression that the other made part of a larger one")
        if in_theirs:
            return _replaced(theirs, in_theirs[0], self.merge(base, mine, in_theirs[0]))
        (start, end), (inner_start, inner_end) = map(self.editor.mine.span, (mine, in_mine[0]))
        left, right = (self.editor.text(*span, beside=theirs) for span in ((start, inner_start), (inner_end, end)))
        self._put(theirs, left + self.editor.theirs.text[slice(*self.editor.theirs.span(theirs))] + right)
        return _replaced(mine, in_mine[0], theirs)

    def _operands(self, base: ast.expr, mine: ast.BoolOp, theirs: ast.BoolOp) -> ast.AST:
        if not (isinstance(base, ast.BoolOp) and type(base.op) is type(mine.op)):
            base = ast.BoolOp(mine.op, [base])
        self.editor.separator = " and " if isinstance(mine.op, ast.And) else " or "
        result = self._list("values", base, mine, theirs, by_name=False)
        self.editor.separator = ", "
        return result

    def _parts(self, base: Any, mine: Any, theirs: Any, is_set: bool) -> ast.AST:
        if not type(base) is type(mine) is type(theirs) or isinstance(theirs, ast.Constant | ast.JoinedStr):
            raise Clash("both sides rewrote the same expression")
        companions = _COMPANIONS | ({"args": "defaults"} if isinstance(theirs, ast.arguments) else {})
        lead = {companion: field for field, companion in companions.items() if field in theirs._fields}
        ours, upstream = (
            {lead.get(f, f) for f in theirs._fields if shape(getattr(base, f)) != shape(getattr(side, f))}
            for side in (mine, theirs)
        )
        if isinstance(theirs, ast.IfExp) and ("test" in ours) != ("test" in upstream):
            raise Clash("one side changed a test, and the other what it chooses from")
        if ("func" in ours) != ("func" in upstream):
            self.doubts.append("one side calls something else, and the other changed the arguments")
        elif upstream and ours != upstream and not isinstance(theirs, INDEPENDENT_PARTS):
            self.doubts.append("each side edited another part of one expression")
        result: ast.AST = copy.copy(theirs)
        for field in (field for field in theirs._fields if field in ours):
            old, my, their = (getattr(node, field) for node in (base, mine, theirs))
            if isinstance(their, list) and not isinstance(theirs, ast.Compare | ast.DictComp | ast.SetComp):
                by_name = (type(theirs), field) in COMMUTING_LISTS or (is_set and field == "elts")
                result = self._list(field, base, mine, result, by_name=by_name)
            elif isinstance(their, list) and len(old) == len(my) == len(their) == 1:
                setattr(result, field, [self.merge(old[0], my[0], their[0], is_set=_is_set(theirs, their[0], is_set))])
            else:
                setattr(result, field, self.merge(old, my, their, is_set=_is_set(theirs, their, is_set)))
        return result

    def _list(self, field: str, base: Any, mine: Any, theirs: Any, *, by_name: bool) -> ast.AST:
        """The patch's new entries go after any that upstream put in the same place."""
        old, my, their = entries_of(field, base, mine, theirs, by_name=by_name)
        added, removed = [key for key in my if key not in old and key not in their], old.keys() - my.keys()
        theirs_added, theirs_removed = their.keys() - old.keys(), old.keys() - their.keys()
        edited, theirs_edited = ({k for k in old.keys() & s.keys() if s[k].shape != old[k].shape} for s in (my, their))
        if [key for key in old if key in my] != [key for key in my if key in old]:
            if _shapes(old) != _shapes(their):
                raise Clash("the patch reorders entries that upstream changed")
            return with_entries(theirs, field, [entry.nodes for entry in my.values()])
        if edited & theirs_removed or removed & theirs_edited:
            raise Clash("one side removed an entry that the other changed")
        if removed & theirs_removed and (added or theirs_added - my.keys()):
            raise Clash("both sides removed an entry, and not in the same way")
        shared = (my.keys() & their.keys()) - old.keys()
        if shared and not by_name and [key for key in my if key in their] != [key for key in their if key in my]:
            raise Clash("upstream added the same entry in another position")
        by_name = by_name or _is_table(theirs, old, my, their)
        if _is_signature(theirs) and added and not removed and (at := list(my).index(added[0])) + len(added) < len(my):
            by_name |= list(old)[: at + 1] == list(their)[: at + 1]  # the patch has shifted all that upstream changed
        reshaped = ((added or removed) and list(old) != list(their)) or (edited and list(old) != list(their))
        if not by_name and (reshaped or (theirs_edited and edited != theirs_edited and not _is_signature(theirs))):
            if added and theirs_added - my.keys() and isinstance(theirs, ast.Call | ast.Tuple):
                raise Clash("both sides added to a list in which position matters")
            if added or removed or not _is_signature(theirs):
                self.doubts.append("both sides changed a list in which position matters")
        elif isinstance(theirs, ast.Dict) and _shapes(old) != _shapes(their):
            spread = any(len(side[key].nodes) == 1 for side in (my, their) for key in side.keys() - old)
            self.doubts += ["a new `**` entry may override the other side's"] * spread
        result = {
            key: self._entry(old.get(key), my.get(key), entry) for key, entry in their.items() if key not in removed
        }
        kept, order = [their[key] for key in result], list(result)
        for key in their.keys() & removed:
            self.editor.remove(their[key])
        for key in added:
            following = next((other for other in list(my)[list(my).index(key) :] if other in their), None)
            order.insert(len(order) if following is None else order.index(following), key)
            self.editor.add(my[key], their.get(following), kept, theirs)
        return with_entries(theirs, field, [result.get(key) or my[key].nodes for key in order])

    def _entry(self, old: Entry | None, mine: Entry | None, theirs: Entry) -> Sequence[ast.AST]:
        if mine is None or mine.shape == theirs.shape or (old and old.shape == mine.shape):
            return theirs.nodes
        if old and len(old.nodes) == len(mine.nodes) == len(theirs.nodes):
            return [self.merge(*nodes) for nodes in zip(old.nodes, mine.nodes, theirs.nodes, strict=True)]
        if not old or old.shape != theirs.shape:
            raise Clash("both sides give the same entry, differently")
        text = self.editor.text(*mine.span(self.editor.mine), beside=theirs.nodes[0])
        self.splices.append(Splice(self.editor.theirs, *theirs.span(self.editor.theirs), text))
        return mine.nodes


def _is_signature(node: ast.AST) -> bool:
    """Parameters have names, so editing one leaves every position as it is."""
    return isinstance(node, ast.arguments)


def _is_table(node: ast.AST, *sides: dict[Hashable, Entry]) -> bool:
    """Whether it is a dictionary in all but syntax: a list of pairs with distinct keys, changed in different places."""
    rows = [[entry.nodes[0] for entry in side.values()] for side in sides]
    if not isinstance(node, ast.List) or not all(
        isinstance(r, ast.Tuple) and r.elts[1:] for side in rows for r in side
    ):
        return False
    keys = [[shape(row.elts[0]) for row in side] for side in rows]
    old, *changed = map(_shapes, sides)
    changes = (gaps(matches(old, side), len(old), len(side)) for side in changed)
    ours, theirs = ({place for change in side for place in range(change.a0, change.a1 + 1)} for side in changes)
    added = [key for side in keys[1:] for key in side if key not in keys[0]]
    return len({*keys[0], *added}) == len(keys[0]) + len(added) and ours.isdisjoint(theirs)


def _shapes(entries: dict[Hashable, Entry]) -> list[Hashable]:
    return [entry.shape for entry in entries.values()]


def _is_set(parent: ast.AST, child: object, parent_is_set: bool) -> bool:
    match parent:
        case ast.Compare(ops=[ast.In() | ast.NotIn()]) | ast.ExceptHandler() | ast.DictComp() | ast.SetComp():
            return isinstance(child, ast.comprehension) or not hasattr(parent, "generators")
        case ast.comprehension():
            return parent_is_set and child is parent.iter
        case ast.Assign(targets=[ast.Name(id="__all__")]) | ast.AugAssign(target=ast.Name(id="__all__")):
            return True
        case ast.Subscript(value=ast.Name(id="Literal")):
            return child is parent.slice
    return False


def _replaced(node: Any, old: ast.AST, new: ast.AST) -> Any:
    if isinstance(node, list):
        return [_replaced(item, old, new) for item in node]
    if node is old or not isinstance(node, ast.AST):
        return new if node is old else node
    result = copy.copy(node)
    vars(result).update({field: _replaced(value, old, new) for field, value in ast.iter_fields(node)})
    return result
