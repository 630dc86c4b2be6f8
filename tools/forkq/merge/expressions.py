"""Merging two edits of one statement: keyword arguments, parameters, dictionary and list entries, by name."""

import ast
import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from forkq.base.text import indentation
from forkq.merge.outline import BLOCK_FIELDS, Source, Splice, is_gap, reindent, shape


class Clash(Exception):
    """The two sides cannot both be had. The message says why."""


@dataclass(frozen=True)
class Entry:
    """One of a comma-separated list: *nodes* are its parts, such as key and value."""

    key: Hashable
    nodes: tuple[ast.AST, ...]

    def span(self, source: Source) -> tuple[int, int]:
        return source.span(self.nodes[0])[0], source.span(self.nodes[-1])[1]


class ExpressionMerge:
    """Gathers the splices that put the patch's edit into upstream's statement, and the tree that they should give."""

    def __init__(self, mine: Source, theirs: Source) -> None:
        self.mine, self.theirs = mine, theirs
        self.splices: list[Splice] = []
        self.doubts: list[str] = []

    def merge(
        self, base: ast.AST, mine: ast.AST, theirs: ast.AST, *, header: bool = False, is_set: bool = False
    ) -> ast.AST:
        """With *header*, the blocks of a compound statement are left alone. *is_set* says that order means nothing."""
        if not header:
            if shape(mine) in (shape(base), shape(theirs)):
                return theirs
            if shape(base) == shape(theirs) and hasattr(theirs, "lineno"):
                start, end = self.theirs.span(theirs)
                self.splices.append(Splice(self.theirs, start, end, self._text(*self.mine.span(mine), at=start)))
                return mine
        if not type(base) is type(mine) is type(theirs):
            raise Clash("both sides rewrote the same expression")
        result = copy.copy(theirs)
        fields = [field for field in theirs._fields if not (header and field in BLOCK_FIELDS)]
        if isinstance(result, ast.Dict):
            entries = self.entries(map(_dict_entries, (base, mine, theirs)), theirs)
            result.keys, result.values = [e[0] if e[1:] else None for e in entries], [e[-1] for e in entries]  # type: ignore[misc]
            return result
        if isinstance(result, ast.arguments):
            return self._parameters(base, mine, result)
        changed = [{f for f in fields if shape(getattr(base, f)) != shape(getattr(side, f))} for side in (mine, theirs)]
        if isinstance(result, ast.Call) and ("func" in changed[0]) != ("func" in changed[1]):
            self.doubts.append("one side calls something else, and the other changed the arguments")
        elif not isinstance(result, _INDEPENDENT_PARTS) and changed[0] != changed[1] and changed[1] and not header:
            self.doubts.append("both sides edited parts of one expression")
        for field in changed[0]:
            setattr(result, field, self._field(field, base, mine, theirs, is_set))
        return result

    def _field(self, field: str, base: ast.AST, mine: ast.AST, theirs: ast.AST, is_set: bool) -> object:
        old, my, their = (getattr(node, field) for node in (base, mine, theirs))
        if shape(my) == shape(their):
            return their
        is_set = is_set or isinstance(theirs, ast.Set)
        if all(isinstance(value, ast.AST) and value._fields for value in (old, my, their)):
            named_list = isinstance(theirs, ast.Assign | ast.AnnAssign) and _is_list_of_names(their)
            return self.merge(old, my, their, is_set=named_list)
        if not isinstance(their, list):
            raise Clash("both sides changed the same part of the statement")
        if field == "keywords" or (field == "elts" and (is_set or _is_catalogue(theirs, [*old, *my, *their]))):
            listed = (
                [Entry(getattr(node, "arg", None) or shape(node), (node,)) for node in side]
                for side in (old, my, their)
            )
            return [nodes[0] for nodes in self.entries(listed, theirs)]
        if not len(old) == len(my) == len(their) or not all(
            isinstance(node, ast.AST) and node._fields for node in their
        ):
            raise Clash("both sides changed a list in which position matters")
        if shape(old) != shape(their) and len(old) > 1:
            self.doubts.append("both sides edited a list in which position matters")
        among = isinstance(theirs, ast.Compare) and isinstance(theirs.ops[0], ast.In | ast.NotIn)
        return [self.merge(*nodes, is_set=among) for nodes in zip(old, my, their, strict=True)]

    def _parameters(self, base: ast.AST, mine: ast.AST, result: ast.arguments) -> ast.arguments:
        assert isinstance(base, ast.arguments) and isinstance(mine, ast.arguments)
        if any(
            shape(getattr(base, field)) != shape(getattr(mine, field)) for field in ("posonlyargs", "vararg", "kwarg")
        ):
            raise Clash("both sides changed the parameters")
        sides = [_parameter_entries(side.args, side.defaults) for side in (base, mine, result)]
        merged = self.entries(sides, None)
        order = [getattr(nodes[0], "arg", None) for nodes in merged]
        known = [entry.key for entry in (*sides[0], *sides[2])]
        for position, entry in enumerate(sides[1]):
            if entry.key not in known and order.index(str(entry.key)) != position and len(entry.nodes) == 1:
                self.doubts.append(f"the new parameter `{entry.key}` has no default, and its position moves")
        result.args, result.defaults = [n[0] for n in merged], [n[1] for n in merged if n[1:]]  # type: ignore[misc]
        merged = self.entries(
            (_parameter_entries(side.kwonlyargs, side.kw_defaults) for side in (base, mine, result)), None
        )
        result.kwonlyargs, result.kw_defaults = [n[0] for n in merged], [n[1] if n[1:] else None for n in merged]  # type: ignore[misc]
        return result

    def entries(self, sides: Iterable[list[Entry]], holder: ast.AST | None) -> list[tuple[ast.AST, ...]]:
        """The union by key. The patch's new entries go after any that upstream put in the same place."""
        base, mine, theirs = sides
        old, my, their = ({entry.key: entry for entry in side} for side in (base, mine, theirs))
        if len(old) + len(my) + len(their) != len(base) + len(mine) + len(theirs):
            raise Clash("an entry occurs twice")
        if [key for key in old if key in my] != [key for key in my if key in old]:
            raise Clash("the patch reorders the entries")
        added = [key for key in my if key not in old and key not in their]
        if added and any(key not in my and key not in their for key in old):
            raise Clash("both sides replaced the same entry")
        self.doubts += _doubts_about(added, old, my, their)
        result: dict[Hashable, tuple[ast.AST, ...]] = {}
        for key, entry in their.items():
            if key in old and key not in my:
                if _shapes(old[key]) != _shapes(entry):
                    raise Clash("upstream changed an entry that the patch removes")
                self._remove(entry)
            elif (
                key not in my
                or _shapes(my[key]) == _shapes(entry)
                or (key in old and _shapes(my[key]) == _shapes(old[key]))
            ):
                result[key] = entry.nodes
            elif key in old and len(old[key].nodes) == len(my[key].nodes) == len(entry.nodes):
                result[key] = tuple(
                    self.merge(*n) for n in zip(old[key].nodes, my[key].nodes, entry.nodes, strict=True)
                )
            else:
                raise Clash("both sides give the same entry, differently")
        if any(key not in their and _shapes(old[key]) != _shapes(my[key]) for key in old.keys() & my.keys()):
            raise Clash("upstream removed an entry that the patch changes")
        order = list(result)
        for key in added:
            following = [
                entry.key for entry in mine[list(my).index(key) + 1 :] if entry.key in their and entry.key in result
            ]
            order.insert(order.index(following[0]) if following else len(order), key)
            self._add(
                my[key], their[following[0]] if following else None, [their[k] for k in their if k in result], holder
            )
            result[key] = my[key].nodes
        return [result[key] for key in order]

    def _text(self, start: int, end: int, at: int) -> str:
        """The patch's text ``start:end``, its later lines indented for the place *at* in upstream's."""
        old, new = (
            indentation(s.text[s.text.rfind("\n", 0, p) + 1 : p + 1])
            for s, p in ((self.mine, start), (self.theirs, at))
        )
        first, *rest = self.mine.text[start:end].split("\n")
        return "\n".join([first, *(reindent(line, old, new) for line in rest)])

    def _add(self, entry: Entry, before: Entry | None, kept: Sequence[Entry], holder: ast.AST | None) -> None:
        text = self.theirs.text
        positional = getattr(holder, "args", [])
        beside = before or (kept[-1] if kept else Entry(None, (positional[-1],)) if positional else None)
        if beside is None:
            if holder is None:
                raise Clash("upstream's parameters leave no place for the patch's")
            at = self.theirs.span(holder)[1] - 1
            comma = ", " if any(splice.start == at for splice in self.splices) else ""
            self.splices.append(Splice(self.theirs, at, at, comma + self._text(*entry.span(self.mine), at=at)))
            return
        start, end = beside.span(self.theirs)
        new = self._text(*entry.span(self.mine), at=start)
        if not (own := _own_lines(text, start, end)):
            at, inserted = (start, f"{new}, ") if before else (end, f", {new}")
        else:
            indent = indentation(text[own[0] : start + 1])
            comments, remark = _comments(self.mine.text, *entry.span(self.mine))
            at = own[0] - sum(map(len, _comments(text, start, end)[0])) if before else own[1]
            inserted = (
                "".join(indent + line.lstrip() for line in comments if line.lstrip() not in text)
                + f"{indent}{new},{remark}\n"
            )
        self.splices.append(Splice(self.theirs, at, at, inserted))

    def _remove(self, entry: Entry) -> None:
        text = self.theirs.text
        start, end = entry.span(self.theirs)
        if own := _own_lines(text, start, end):
            start, end = own
        elif comma := re.compile(r"\s*,\s*").match(text, end):
            end = comma.end()
        elif not any(splice.end == start for splice in self.splices):
            start = len(text[:start].rstrip().removesuffix(","))
        self.splices.append(Splice(self.theirs, start, end, ""))


# Statements and expressions whose parts can change without regard to each other.
_INDEPENDENT_PARTS = (ast.Call, ast.keyword, ast.Assert, ast.AnnAssign)


def is_variant(mine: object, theirs: object) -> bool:
    """Whether two new names are probably one thing, which upstream took under a shorter or longer name."""
    if not isinstance(mine, str) or not isinstance(theirs, str) or min(len(mine), len(theirs)) < 12:
        return False
    return mine.endswith(f"_{theirs}") or theirs.endswith(f"_{mine}")


def _doubts_about(added: list[Hashable], *sides: dict[Hashable, Entry]) -> Iterator[str]:
    old, mine, theirs = sides
    keys = list(mine)
    for key in added:
        yield from (
            f"upstream added `{other}`, which looks like `{key}`"
            for other in theirs.keys() - old
            if is_variant(key, other)
        )
        neighbours = (other for other in keys[max(keys.index(key) - 1, 0) : keys.index(key) + 2] if other in old)
        if any(other not in theirs and isinstance(old[other].nodes[0], ast.Tuple | ast.Call) for other in neighbours):
            yield "upstream rewrote the entries that the patch's is modelled on"


def _shapes(entry: Entry) -> Hashable:
    return shape(list(entry.nodes))


def _dict_entries(node: ast.AST) -> list[Entry]:
    assert isinstance(node, ast.Dict)
    pairs = zip(node.keys, node.values, strict=True)
    return [Entry(shape(key), (key, value)) if key else Entry(("**", shape(value)), (value,)) for key, value in pairs]


def _parameter_entries(parameters: list[ast.arg], defaults: Sequence[ast.expr | None]) -> list[Entry]:
    padded = [None] * len(parameters) + list(defaults)
    pairs = zip(parameters, padded[len(padded) - len(parameters) :], strict=True)
    return [Entry(parameter.arg, (parameter, default) if default else (parameter,)) for parameter, default in pairs]


def _is_catalogue(holder: ast.AST, elements: list[ast.AST]) -> bool:
    """Whether a list holds things of one kind, such as names or pairs, rather than the fields of a record."""
    if all(isinstance(element, ast.Constant) and isinstance(element.value, str) for element in elements):
        return True
    return isinstance(holder, ast.List) and all(isinstance(element, ast.Tuple | ast.Call) for element in elements)


def _is_list_of_names(node: ast.AST) -> bool:
    """Classes or constants, as in a registry. Lower-case names are more often a shape or a record."""
    elements = node.elts if isinstance(node, ast.List | ast.Tuple) and isinstance(node.ctx, ast.Load) else []
    return bool(elements) and all(re.fullmatch(r"(\w+\.)*_?[A-Z]\w+", ast.unparse(element)) for element in elements)


def _own_lines(text: str, start: int, end: int) -> tuple[int, int] | None:
    """The span of the whole lines, if the entry ``start:end`` and its comma have them to themselves."""
    first = text.rfind("\n", 0, start) + 1
    rest = re.compile(r" *,[ \t]*(#.*)?\n").match(text, end)
    return (first, rest.end()) if rest and not text[first:start].strip() else None


def _comments(text: str, start: int, end: int) -> tuple[list[str], str]:
    """The comment lines above an entry that has lines of its own, and the comment behind it."""
    if not (own := _own_lines(text, start, end)):
        return [], ""
    above: list[str] = []
    position = own[0]
    while position and (line := text[text.rfind("\n", 0, position - 1) + 1 : position]).strip() and is_gap(line):
        above.insert(0, line)
        position -= len(line)
    return above, text[end : own[1] - 1].partition(",")[2]
