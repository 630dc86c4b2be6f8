"""Signs that a merge by lines, however clean, may be wrong."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import groupby

from forkq.base import syntax
from forkq.base.text import decode
from forkq.base.tree import File
from forkq.merge.lines import Conflict, Merge
from forkq.merge.outline import is_gap, shape, skeleton
from forkq.patch.diff import compare

_TELLING = 80  # characters of code, without layout, that two sides do not write alike by chance


def may_be_absorbed(before: File, after: File, theirs: File) -> bool:
    """Whether upstream has newly what the patch adds, in a place or a layout that the line merge does not see."""
    return any(len(added) > 8 and _gain(added, before, theirs) > 0 for _, added in _rewrites(before, after))


def may_share_a_change(before: File, after: File, theirs: File) -> bool:
    """Whether upstream has more of anything that the patch adds, however short, or less of anything that it removes."""
    return any(
        (added and _gain(added, before, theirs) > 0) or (removed and _gain(removed, before, theirs) < 0)
        for removed, added in _rewrites(before, after)
    )


def may_have_slipped(before: File, after: File, theirs: File) -> bool:
    """Whether only closing brackets part the patch's new lines from code that upstream changed.

    One bracket looks like the next, so the line merge may have put them behind another statement.
    """
    ends = {change.a1 for change in compare(before.lines, theirs.lines) if change.a0 < change.a1}
    for change in compare(before.lines, after.lines):
        start = change.a0
        while start and start not in ends and not re.search(r"\w", before.lines[start - 1]):
            start -= 1
        if change.a0 == change.a1 and start in ends and "".join(before.lines[start : change.a0]).strip():
            return True
    return False


def doubled(before: File, after: File, theirs: File, result: File, *, python: bool = False) -> Merge:
    """*result*, with a conflict for each run of lines that it adds although upstream has it newly too."""
    changes = compare(theirs.lines, result.lines)
    suspects: set[int] = set()
    for change in changes:
        if change.a0 < change.a1 or len(code := skeleton("".join(result.lines[change.b0 : change.b1]))) <= _TELLING:
            continue
        new = _times(code, theirs)
        if new and _times(code, before) < new and _times(code, result) > max(_times(code, after), new):
            suspects.update(range(change.b0, change.b1))
    if python and (added := {line for change in changes for line in range(change.b0, change.b1)}):
        suspects.update(_second_copies(after, theirs, result, added))
    for run in (range(change.b0, change.b1) for change in changes if change.a0 == change.a1):
        if suspects.intersection(run) and all(line in suspects or not result.lines[line].strip() for line in run):
            suspects.update(run)  # or its blank lines would be left over
    parts: list[list[str] | Conflict] = []
    for suspect, group in groupby(range(len(result.lines)), suspects.__contains__):
        numbers = list(group)
        lines = result.lines[numbers[0] : numbers[-1] + 1]
        parts.append(Conflict([], lines, [], numbers[0]) if suspect else lines)
    return Merge(parts)


def _second_copies(after: File, theirs: File, result: File, added: set[int]) -> Iterator[int]:
    """The lines of statements, however short, that a module or class now holds more often than on either side."""
    for key, copies in _repeats(result).items():
        if len(copies) > max(len(_repeats(side).get(key, ())) for side in (after, theirs)):
            mine = max(copies, key=lambda lines: len(added.intersection(lines)) / len(lines))
            start = mine.start
            while start - 1 in added and is_gap(result.lines[start - 1]):
                start -= 1
            yield from range(start, mine.stop)


def _repeats(file: File) -> dict[Hashable, list[range]]:
    """The lines of the definitions, assignments and calls that stand more than once in one module or class."""
    if not (module := syntax.parse(file.data)):
        return {}
    namesakes: dict[Hashable, list[ast.stmt]] = defaultdict(list)  # shapes are too slow to take of everything
    classes = [(name, node.body) for name, node in syntax.definitions(module) if isinstance(node, ast.ClassDef)]
    for scope, body in [("", module.body), *classes]:
        for statement in body:
            call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
            if call or isinstance(statement, syntax.Definition | ast.Assign | ast.AnnAssign):
                namesakes[scope, *syntax.bound_names(statement)].append(statement)
    copies: dict[Hashable, list[range]] = defaultdict(list)
    for name, group in namesakes.items():
        for statement in group if len(group) > 1 else ():
            copies[name, shape(statement)].append(_span(statement))
    return {key: found for key, found in copies.items() if len(found) > 1}


def edited_again(before: File, after: File, theirs: File, result: File) -> Merge:
    """*result*, with a conflict for each function that it changes although upstream's already is the patched one."""
    patched, upstream = _functions(after), _functions(theirs)
    parts: list[list[str] | Conflict] = []
    position = 0
    for name, function in _functions(result).items():
        if name not in patched or name not in upstream:
            continue
        span, lines, their_lines = _span(function), _text(result, function), _text(theirs, upstream[name])
        if lines != their_lines and shape(patched[name]) == shape(upstream[name]) != shape(function):
            base = _text(before, old) if (old := _functions(before).get(name)) else []
            parts += [result.lines[position : span.start], Conflict(base, lines, their_lines, span.start)]
            position = span.stop
    return Merge([*parts, result.lines[position:]])


def _functions(file: File) -> dict[str, syntax.Function]:
    """In the file's order, and without those that share a name, as overloads do."""
    found = list(syntax.definitions(module)) if (module := syntax.parse(file.data)) else []
    counts = Counter(name for name, _ in found)
    return {name: node for name, node in found if isinstance(node, syntax.Function) and counts[name] == 1}


def _span(statement: ast.stmt) -> range:
    return range(syntax.first_line(statement) - 1, syntax.last_line(statement))


def _text(file: File, statement: ast.stmt) -> list[str]:
    span = _span(statement)
    return file.lines[span.start : span.stop]


def _rewrites(before: File, after: File) -> Iterator[tuple[str, str]]:
    """What each change removes and adds, without layout."""
    for c in compare(before.lines, after.lines):
        yield skeleton("".join(before.lines[c.a0 : c.a1])), skeleton("".join(after.lines[c.b0 : c.b1]))


def _gain(code: str, before: File, theirs: File) -> int:
    return _times(code, theirs) - _times(code, before)


def _times(code: str, file: File) -> int:
    return _skeleton(file.data).count(code)


@lru_cache(maxsize=4)
def _skeleton(data: bytes) -> str:
    return skeleton(decode(data))
