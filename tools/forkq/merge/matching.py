"""Which statement of one version of a block is which of another."""

import ast
import keyword
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from forkq.base import syntax
from forkq.merge.imports import imports_of
from forkq.merge.outline import Item, Run, likeness, shape, skeleton
from forkq.patch.diff import gaps, matches

Key = Callable[[Item], Hashable]
_OPPOSITES = {ast.IsNot: ast.Is, ast.NotEq: ast.Eq, ast.NotIn: ast.In, ast.GtE: ast.Lt, ast.LtE: ast.Gt}
_ALIKE = 0.6
_MAX_COMPARISONS = 2500


def pair(old: Sequence[Item], new: Sequence[Item]) -> dict[Item, Item]:
    """Counterparts, by what they say, by what they define, set, call or test, and by what they hold.

    A key that occurs once on each side pairs wherever it stands. Twins are told apart only by the pairs around them.
    """
    pairs: dict[Item, Item] = {}
    keys = (identity, meaning) if old and old[0].is_clause else (meaning, identity)
    for key in keys:
        _add(pairs, _unique(old, new, key))
    taken = set(pairs.values())
    _add(pairs, _by_content([a for a in old if a not in pairs], [b for b in new if b not in taken]))
    for key in keys if not pairs else ():
        ours, theirs = grouped(old, key), grouped(new, key)
        _add(pairs, (p for k in ours if len(ours[k]) == len(theirs[k]) for p in zip(ours[k], theirs[k], strict=True)))
    if not pairs and len(old) == len(new):
        pairs = {a: b for a, b in zip(old, new, strict=True) if meaning(a) == meaning(b)}
    taken, anchors = set(pairs.values()), in_order(old, new, pairs)
    moved = pairs.keys() - {old[i] for i, _ in anchors}
    for a0, a1, b0, b1 in gaps(anchors, len(old), len(new)) if pairs else ():
        left, right = [a for a in old[a0:a1] if a not in pairs], [b for b in new[b0:b1] if b not in taken]
        pairs |= pair(left, right) if left and right else {}
    # What seems to have moved may be a copy, beside the edited original.
    rivals = {identity(b) for b in set(new) - set(pairs.values())} if moved else set()
    return {a: b for a, b in pairs.items() if a not in moved or identity(a) not in rivals}


def in_order(old: Sequence[Item], new: Sequence[Item], pairs: Mapping[Item, Item | None]) -> list[tuple[int, int]]:
    """The indexes of the most *pairs* that keep their order."""
    return matches([pairs.get(item) or index for index, item in enumerate(old)], new)


def align(old: Sequence[Item], new: Sequence[Item]) -> list[tuple[int, int]]:
    """The patch's own pairs. Likeness may help here: it decides only how finely the patch is cut into edits."""
    pairs = in_order(old, new, pair(old, new))
    for a0, a1, b0, b1 in gaps(pairs, len(old), len(new)):
        ours, theirs = ([item.skeleton for item in side] for side in (old[a0:a1], new[b0:b1]))
        pairs += ((a0 + i, b0 + j) for i, j in matches(ours, theirs))
    for a0, a1, b0, b1 in gaps(sorted(pairs), len(old), len(new)):
        pairs += _by_likeness(old, new, range(a0, a1), range(b0, b1))
    return sorted(pairs)


def grouped(items: Iterable[Item], key: Key) -> dict[Hashable, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def meaning(item: Item) -> Hashable:
    return (item.is_clause, item.skeleton)


def identity(item: Item) -> Hashable:
    """What stays the same when a statement or clause is edited."""
    node = item.node
    if item.is_clause and isinstance(item.siblings[0].node, ast.If):
        tested = item if isinstance(node, ast.If) else item.siblings[-2]
        test, holds = _test(tested.node)
        return ("branch", test, holds == (tested is item))
    if item.is_clause:
        return (
            "clause",
            shape(getattr(node, "type", None)) if item is not item.siblings[0] else "first",
            type(node).__name__,
        )
    if isinstance(node, syntax.Definition):
        accessors = [d.attr for d in node.decorator_list if isinstance(d, ast.Attribute) and d.attr.endswith("ter")]
        return ("definition", node.name, *accessors)  # a property's setter and deleter share its name
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return ("assign", shape(targets), isinstance(node, ast.AugAssign))
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call := call.value if isinstance(call, ast.Await) else call, ast.Call):
        return ("call", shape(call.func), shape([a for a in call.args[:1] if isinstance(getattr(a, "value", 0), str)]))
    if isinstance(node, ast.If | ast.Assert):
        return (type(node).__name__, _test(node)[0])
    if item.is_docstring or isinstance(node, ast.Return | ast.Raise):
        return type(node).__name__
    return shape(item.children[0].head) if item.children and not isinstance(node, ast.Try) else meaning(item)


def _test(node: ast.AST) -> tuple[Hashable, bool]:
    """What *node* tests, and whether it wants that to hold. An inverted test differs only in the second."""
    test, holds = vars(node)["test"], True
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, holds = test.operand, not holds
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and (opposite := _OPPOSITES.get(type(test.ops[0]))):
        test, holds = ast.Compare(test.left, [opposite()], test.comparators), not holds
    return shape(test), holds


def _add(pairs: dict[Item, Item], more: Iterable[tuple[Item, Item]]) -> None:
    taken = set(pairs.values())
    pairs.update([(a, b) for a, b in more if a not in pairs and b not in taken])


def _unique(old: Sequence[Item], new: Sequence[Item], key: Key) -> list[tuple[Item, Item]]:
    ours, theirs = grouped(old, key), grouped(new, key)
    return [(ours[k][0], theirs[k][0]) for k in ours if len(ours[k]) == len(theirs[k]) == 1]


def _contents(item: Item) -> set[Hashable]:
    """The names that a run of imports binds; the statements and headers in a compound statement or a clause."""
    if item.is_imports:
        return {name.binds for name in imports_of([item])}
    inner = (i for i in item.walk() if (i.is_clause or not i.children) and not item.is_definition)
    texts = (i.head_code for i in inner)
    return {skeleton(text) for text in texts if not all(map(keyword.iskeyword, text.replace(":", " ").split()))}


def _by_content(old: Sequence[Item], new: Sequence[Item]) -> list[tuple[Item, Item]]:
    """Those that share more of their contents with each other than with any other, and at least half."""
    ours, theirs = ({item: _contents(item) for item in side} for side in (old, new)) if old and new else ({}, {})
    votes = {
        (a, b): len(ours[a] & theirs[b])
        for a in ours
        for b in theirs
        if ours[a] & theirs[b] and (a.is_clause or type(a.node) is type(b.node)) and not _nested(a, b)
    }
    return [
        (a, b)
        for (a, b), count in votes.items()
        if (2 * count >= min(len(ours[a]), len(theirs[b])) or isinstance(a.node, Run))
        and all(other < count for (x, y), other in votes.items() if (x is a) != (y is b))
    ]


def _nested(a: Item, b: Item) -> bool:
    """Whether one is a wrapper around the other."""
    return not a.is_clause and any(
        (inner.children and identity(inner) == identity(other) != identity(outer)) or inner.means(other)
        for outer, other in ((a, b), (b, a))
        for inner in outer.walk()
        if type(inner.node) is type(other.node) and not inner.is_clause
    )


def _by_likeness(old: Sequence[Item], new: Sequence[Item], a: range, b: range) -> list[tuple[int, int]]:
    if len(a) * len(b) > _MAX_COMPARISONS:
        return []
    comparable = [(i, j) for i in a for j in b if _may_become(old[i], new[j])]
    score, i, j = max(((likeness([old[i]], [new[j]]), i, j) for i, j in comparable), default=(0, 0, 0))
    if score < _ALIKE and not (comparable and len(a) == len(b) == 1 and (old[i].is_clause or old[i].is_imports)):
        return []
    before = _by_likeness(old, new, range(a.start, i), range(b.start, j))
    return [*before, (i, j), *_by_likeness(old, new, range(i + 1, a.stop), range(j + 1, b.stop))]


def _may_become(old: Item, new: Item) -> bool:
    same_name = old.name == new.name or not (old.name and new.name)
    return type(old.node) is type(new.node) and same_name and not _nested(old, new)
