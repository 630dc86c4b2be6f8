"""Which statement of one version of a block is which of another."""

import ast
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from forkq.base import syntax
from forkq.merge.outline import Item, likeness, shape
from forkq.patch.diff import gaps, matches

_ALIKE = 0.6
_MAX_COMPARISONS = 2500


def align(old: Sequence[Item], new: Sequence[Item]) -> list[tuple[int, int]]:
    """Ascending index pairs: by text, then by meaning, then by what they define or test, then by likeness."""
    pairs: list[tuple[int, int]] = []
    keys: tuple[Callable[[Item], Hashable], ...] = (_by_text, _by_meaning, identity)
    for key in keys:
        for a0, a1, b0, b1 in gaps(pairs, len(old), len(new)):
            if a0 < a1 and b0 < b1:
                a, b = [key(item) for item in old[a0:a1]], [key(item) for item in new[b0:b1]]
                if key is identity:  # of two `x = …` that both changed, nobody can say which is which
                    in_a, in_b = Counter(a), Counter(b)
                    a = [k if in_a[k] == in_b[k] else object() for k in a]
                pairs += ((a0 + i, b0 + j) for i, j in matches(a, b))
        pairs.sort()
    for a0, a1, b0, b1 in gaps(pairs, len(old), len(new)):
        pairs += _by_likeness(old, new, range(a0, a1), range(b0, b1))
    return sorted(pairs)


def _by_text(item: Item) -> Hashable:
    return identity(item) if isinstance(item.node, syntax.Definition) else item.code


def _by_meaning(item: Item) -> Hashable:
    return identity(item) if isinstance(item.node, syntax.Definition) else item.skeleton


def identity(item: Item) -> Hashable:
    """What stays the same when a statement is edited."""
    node = item.node
    if isinstance(node, syntax.Definition):
        accessors = [d.attr for d in node.decorator_list if isinstance(d, ast.Attribute) and d.attr.endswith("etter")]
        return "clause" if item.is_clause else ("definition", node.name, *accessors)
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return ("assign", shape(node.targets if isinstance(node, ast.Assign) else [node.target]))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ("call", shape(node.value.func), shape([a for a in node.value.args[:1] if isinstance(a, ast.Constant)]))
    if item.is_docstring:
        return "docstring"
    return "return" if isinstance(node, ast.Return) else item.header_shape


def _by_likeness(old: Sequence[Item], new: Sequence[Item], a: range, b: range) -> list[tuple[int, int]]:
    if len(a) * len(b) > _MAX_COMPARISONS:
        return []
    comparable = [(i, j) for i in a for j in b if _may_be_edited_into(old[i], new[j])]
    score, i, j = max(((likeness(old[i], new[j]), i, j) for i, j in comparable), default=(0, 0, 0))
    if score < _ALIKE and not (comparable and len(a) == len(b) == 1 and old[i].is_clause):
        return []
    before = _by_likeness(old, new, range(a.start, i), range(b.start, j))
    return [*before, (i, j), *_by_likeness(old, new, range(i + 1, a.stop), range(j + 1, b.stop))]


def _may_be_edited_into(old: Item, new: Item) -> bool:
    """However alike, things with different names are different things; and so are a statement and its wrapper."""
    if type(old.node) is not type(new.node) or (old.name and new.name and old.name != new.name):
        return False
    return not (_wraps(new, old) or _wraps(old, new))


def _wraps(outer: Item, inner: Item) -> bool:
    return inner.skeleton in outer.skeleton and any(item.means(inner) for item in outer.walk() if not item.is_clause)
