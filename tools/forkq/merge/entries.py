"""The entries of an argument list, a parameter list or a display: which is which, and editing them in place."""

import ast
import copy
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forkq.base.text import indentation
from forkq.merge.layout import reindent
from forkq.merge.outline import Clash, Source, Splice, shape
from forkq.patch.diff import gaps, matches


@dataclass(frozen=True)
class Entry:
    """*nodes* are its parts, such as a key and its value."""

    nodes: Sequence[Any]

    @cached_property
    def shape(self) -> Hashable:
        return shape(list(self.nodes))

    @property
    def name(self) -> Hashable:
        return getattr(self.nodes[0], "arg", None) or shape(self.nodes[0])

    @property
    def callee(self) -> Hashable:
        return shape(getattr(_bare(self.nodes[0]), "func", None))

    def span(self, source: Source) -> tuple[int, int]:
        last = getattr(self.nodes[-1], "optional_vars", None) or _bare(self.nodes[-1])
        return source.span(_bare(self.nodes[0]))[0], source.span(last)[1]


def _bare(node: ast.AST) -> ast.AST:
    return node.context_expr if isinstance(node, ast.withitem) else node


def entries_of(field: str, *sides: Any, by_name: bool) -> list[dict[Hashable, Entry]]:
    """The list *field* of base, mine and theirs, each under keys that are equal for the same entry."""
    lists = [_read(node, field) for node in sides]
    if not all(hasattr(_bare(entry.nodes[0]), "lineno") or field == "generators" for side in lists for entry in side):
        raise Clash("both sides changed the same part of the statement")
    if by_name or isinstance(sides[0], ast.arguments):
        keyed = [{entry.name: entry for entry in side} for side in lists]
        if list(map(len, keyed)) != list(map(len, lists)):
            raise Clash("an entry occurs twice")
        return keyed
    base, mine, theirs = ([entry.shape for entry in side] for side in lists)
    origins = [_origins(lists[0], side) for side in lists]
    new = [[(s, side[:j].count(s)) for j, s in enumerate(side)] for side in (base, mine, theirs)]
    mine_new, theirs_new = ({s for j, s in enumerate(new[i]) if j not in origins[i]} for i in (1, 2))
    shared = mine_new <= theirs_new or theirs_new <= mine_new  # else an equal entry is equal by chance
    return [
        {origins[i].get(j, (new[i][j], 0 if shared else i)): entry for j, entry in enumerate(side)}
        for i, side in enumerate(lists)
    ]


def _origins(base: list[Entry], side: list[Entry]) -> dict[int, Hashable]:
    """For each entry of *side* that was kept, moved or edited in place, its index in *base*."""
    pairs = matches(*([entry.shape for entry in entries] for entries in (base, side)))
    found: dict[int, Hashable] = {j: i for i, j in pairs}
    for key in ("shape", "callee"):
        ours, theirs = ([getattr(entry, key) for entry in entries] for entries in (base, side))
        unique = {j: ours.index(k) for j, k in enumerate(theirs) if k and ours.count(k) == theirs.count(k) == 1}
        found |= {j: i for j, i in unique.items() if j not in found and i not in found.values()}
    for a0, a1, b0, b1 in gaps(pairs, len(base), len(side)):
        old, new = [i for i in range(a0, a1) if i not in found.values()], [j for j in range(b0, b1) if j not in found]
        found.update(zip(new, old, strict=True) if len(old) == len(new) else ())
    return found


def _read(node: Any, field: str) -> list[Entry]:
    firsts = getattr(node, field)
    if field == "keys" or field == "kwonlyargs":
        seconds = node.values if field == "keys" else node.kw_defaults
    else:
        seconds = node.defaults if isinstance(node, ast.arguments) and field == "args" else []
    padded = ([None] * len(firsts) + seconds)[len(seconds) :]
    return [Entry([part for part in parts if part is not None]) for parts in zip(firsts, padded, strict=True)]


def with_entries(node: ast.AST, field: str, entries: Sequence[Sequence[ast.AST]]) -> ast.AST:
    result: Any = copy.copy(node)
    setattr(result, field, [nodes[0] for nodes in entries])
    if field == "keys":
        result.keys, result.values = [nodes[0] if nodes[1:] else None for nodes in entries], [n[-1] for n in entries]
    elif field == "kwonlyargs":
        result.kw_defaults = [nodes[1] if nodes[1:] else None for nodes in entries]
    elif isinstance(node, ast.arguments) and field == "args":
        result.defaults = [nodes[1] for nodes in entries if nodes[1:]]
        if any(not nodes[1:] for nodes in entries[len(entries) - len(result.defaults) :]):
            raise Clash("a parameter without a default would follow one that has a default")
    return result  # type: ignore[no-any-return]


class EntryEditor:
    """Gathers splices of *theirs* that add entries of *mine* and remove others, in upstream's layout."""

    def __init__(self, mine: Source, theirs: Source, *, cautious: bool) -> None:
        self.mine, self.theirs, self.cautious = mine, theirs, cautious
        self.splices: list[Splice] = []
        self.separator = ", "

    def text(self, start: int, end: int, beside: ast.AST) -> str:
        """The patch's text ``start:end``, its later lines indented for the line of *beside*."""
        old = indentation(self.mine.text[self.mine.text.rfind("\n", 0, start) + 1 : start + 1])
        new = indentation(self.theirs.lines[vars(_bare(beside))["lineno"] - 1])
        return reindent(old + self.mine.text[start:end], old, new).removeprefix(new)

    def add(self, entry: Entry, before: Entry | None, kept: Sequence[Entry], holder: ast.AST) -> None:
        text, positional = self.theirs.text, holder.args if isinstance(holder, ast.Call) else []
        if before and self.cautious and kept.index(before):  # in case the next one is in brackets of its own
            before, kept = None, kept[: kept.index(before)]
        beside = before or (kept[-1] if kept else Entry(positional[-1:]) if positional else None)
        if isinstance(entry.nodes[0], ast.comprehension) or not (beside or isinstance(holder, ast.expr)):
            return
        if beside is None:
            at = self.theirs.span(holder)[1] - 1
            comma = ", " if any(splice.start == at for splice in self.splices) else ""
            self.splices.append(Splice(self.theirs, at, at, comma + self.text(*entry.span(self.mine), holder)))
            return
        start, end = beside.span(self.theirs)
        new = self.text(*entry.span(self.mine), beside.nodes[0])
        if own := _own_lines(text, start, end):
            above = re.search(r"(?:^[ \t]*#.*\n)*\Z", text[max(own[0] - 4000, 0) : own[0]], re.MULTILINE)
            at = own[0] - len(above[0] if above else "") if before else own[1]
            inserted = f"{text[own[0] : start]}{new},\n"
        else:
            at, inserted = (start, new + self.separator) if before else (end, self.separator + new)
        self.splices.append(Splice(self.theirs, at, at, inserted))

    def remove(self, entry: Entry) -> None:
        if isinstance(entry.nodes[0], ast.comprehension):
            return
        text, separator = self.theirs.text, self.separator.strip()
        start, end = entry.span(self.theirs)
        if own := _own_lines(text, start, end):
            start, end = own
        elif after := re.compile(rf"\s*{separator}\s*").match(text, end):
            end = after.end()
        elif not any(splice.end == start for splice in self.splices):
            start = len(text[:start].rstrip().removesuffix(separator).rstrip())
        self.splices.append(Splice(self.theirs, start, end, ""))


def _own_lines(text: str, start: int, end: int) -> tuple[int, int] | None:
    """The span of the whole lines, if the entry ``start:end`` and its comma have them to themselves."""
    first = text.rfind("\n", 0, start) + 1
    rest = re.compile(r" *,[ \t]*(#.*)?\n").match(text, end)
    return (first, rest.end()) if rest and not text[first:start].strip() else None
