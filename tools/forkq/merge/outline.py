"""A Python file as a tree of statements that know their lines, so that it can be edited without reformatting."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from forkq.base import syntax
from forkq.base.text import decode, encode, indentation
from forkq.base.tree import File

_LAYOUT = dict.fromkeys(map(ord, " \t\r\n\\(),'\""))


class Clash(Exception):
    """The two sides cannot both be had. The message says why."""


class Run(ast.stmt):
    """Statements that merge as one: consecutive imports, or those that share a line."""

    _fields = ("body",)
    body: list[ast.stmt]


class Case(ast.stmt):
    """A case of a `match`, as a statement with one clause."""

    _fields = ("pattern", "guard", "body")


def shape(node: object) -> Hashable:
    """What *node* means, whatever its layout, quotes and comments."""
    if isinstance(node, list):
        return tuple(map(shape, node))
    if isinstance(node, ast.Name):
        return ("Name", node.id)
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr) and len(node.values) == 1 and isinstance(node.values[0], ast.Constant):
        return shape(node.values[0])
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ("docstring", *str(node.value.value).split())
    return (type(node).__name__, *[shape(getattr(node, field, None)) for field in node._fields])


@dataclass(frozen=True)
class Splice:
    """Characters ``start:end`` of a source become *text*."""

    source: "Source"
    start: int
    end: int
    text: str


class Source:
    def __init__(self, path: str, file: File, module: ast.Module) -> None:
        self.path, self.file, self.module, self.lines = path, file, module, file.lines
        self.text = "".join(self.lines)
        self.offsets = [0, *accumulate(map(len, self.lines))]
        self.root = Item(self, module, None, 0, 0, len(self.lines), module.body)

    @classmethod
    def read(cls, path: str, file: File) -> "Source | None":
        """None unless it is Python whose lines and columns the parser counts as git does."""
        file = File(file.data + b"\n", file.mode) if file.data[-1:] not in (b"\n", b"") else file
        plain = not re.search(rb"\A\xef\xbb\xbf|\r(?!\n)", file.data)
        module = syntax.parse(file.data) if plain and path.endswith((".py", ".pyi")) else None
        return cls(path, file, module) if module else None

    def span(self, node: ast.AST) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:
            return self.offsets[line - 1] + len(decode(encode(self.lines[line - 1])[:column]))

        fields = vars(node)
        return offset(fields["lineno"], fields["col_offset"]), offset(fields["end_lineno"], fields["end_col_offset"])

    def replace_lines(self, start: int, end: int, text: str) -> Splice:
        return Splice(self, self.offsets[start], self.offsets[end], text)

    def spliced(self, splices: Iterable[Splice], first: int = 0, last: int | None = None) -> str:
        """Lines ``first:last`` with *splices* made. Those at one place keep their order."""
        pieces, position = [], self.offsets[first]
        for splice in sorted((s for s in splices if s.source is self), key=lambda s: (s.start, s.end)):
            if splice.start < position:
                raise Clash("two of the patch's edits now overlap")
            pieces += [self.text[position : splice.start], splice.text]
            position = splice.end
        return "".join(pieces) + self.text[position : None if last is None else self.offsets[last]]


class Item:
    """A module, a statement, or a clause: one header of a compound statement with the block under it.

    Its code is lines ``first:end``; ``start:first`` are the comments and blank lines above. A compound
    statement's children are its clauses, and a clause's are statements.
    """

    def __init__(
        self,
        source: Source,
        node: ast.AST,
        parent: "Item | None",
        start: int,
        first: int,
        end: int,
        body: Sequence[ast.stmt] | None = None,
    ) -> None:
        self.source, self.node, self.parent, self.body = source, node, parent, body
        self.start, self.first, self.end = start, first, end
        self.is_clause = body is not None and parent is not None
        self.is_definition = isinstance(node, syntax.Definition) and not self.is_clause
        self.is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        self.is_imports = isinstance(node, Run) and all(isinstance(s, ast.Import | ast.ImportFrom) for s in node.body)

    @cached_property
    def children(self) -> list["Item"]:
        lines, items = self.source.lines, list[Item]()
        if self.body is not None:
            start = syntax.first_line(self.body[0]) - 1 if self.parent else 0
            while start > self.first and is_gap(lines[start - 1]):
                start -= 1
            for node in _with_runs(self.body):
                items.append(Item(self.source, node, self, start, syntax.first_line(node) - 1, syntax.last_line(node)))
                start = items[-1].end
            return items
        start = self.first
        for header, block in _clauses(self.node, lines):
            if lines[block[0].lineno - 1][: block[0].col_offset].strip():
                return []  # `if x: y` stays whole
            first = next(i for i in range(start, len(lines)) if not is_gap(lines[i]))
            items.append(Item(self.source, header, self, start, first, syntax.last_line(block[-1]), block))
            start = items[-1].end
        return items

    @property
    def siblings(self) -> list["Item"]:
        return self.parent.children if self.parent else [self]

    def walk(self, *, into_definitions: bool = True) -> Iterator["Item"]:
        for child in self.children:
            yield child
            if into_definitions or not child.is_definition:
                yield from child.walk(into_definitions=into_definitions)

    def lineage(self) -> Iterator["Item"]:
        """Itself, then what it lies in."""
        yield self
        yield from self.parent.lineage() if self.parent else ()

    @property
    def scope(self) -> "Item":
        """The clause of the function or class that it is or lies in, or the module."""
        clauses = (item for item in self.lineage() if item.is_clause)
        return next((item for item in clauses if isinstance(item.node, syntax.Definition)), self.source.root)

    @property
    def indent(self) -> str:
        return indentation(self.source.lines[self.first]) if self.parent else ""

    @property
    def gap(self) -> list[str]:
        return self.source.lines[self.start : self.first]

    @cached_property
    def code(self) -> str:
        return "".join(self.source.lines[self.first : self.end])

    @property
    def head_end(self) -> int:
        return self.children[0].start if self.is_clause else self.end

    @property
    def head_code(self) -> str:
        return "".join(self.source.lines[self.first : self.head_end])

    @cached_property
    def head(self) -> ast.AST:
        """A clause's node without its blocks; a statement's whole."""
        return without_blocks(self.node) if self.is_clause else self.node

    @cached_property
    def words(self) -> Counter[str]:
        return Counter(re.findall(r"\w+", re.sub(r"#.*", "", self.code)))

    @cached_property
    def skeleton(self) -> str:
        return skeleton(self.code)

    def means(self, other: "Item") -> bool:
        """Whether the two differ at most in layout and comments."""
        if self.code == other.code:
            return True
        return self.skeleton == other.skeleton and shape([self.head, self.body]) == shape([other.head, other.body])

    @cached_property
    def name(self) -> str | None:
        """What a definition or a plain assignment binds."""
        if isinstance(self.node, syntax.Definition | ast.Assign | ast.AnnAssign) and not self.is_clause:
            names = syntax.bound_names(self.node)
            return names[0] if len(names) == 1 else None
        return None


def likeness(a: Iterable[Item], b: Iterable[Item]) -> float:
    """From 0 to 1, by the words of their code. It never makes a merge certain."""
    ours, theirs = (sum((item.words for item in side), Counter[str]()) for side in (a, b))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def skeleton(code: str) -> str:
    """What no formatter changes. It is much quicker to get than a shape."""
    return re.sub(r"#.*", "", code).replace('f"', "").replace("f'", "").translate(_LAYOUT).replace("elif", "if")


def is_gap(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def without_blocks(node: ast.AST) -> ast.AST:
    head = copy.copy(node)
    for field in {"body", "orelse", "handlers", "finalbody", "cases"}.intersection(node._fields):
        setattr(head, field, [])
    return head


def _with_runs(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    groups: list[list[ast.stmt]] = []
    for node in body:
        pair = (groups[-1][-1], node) if groups else ()
        imports = all(isinstance(one, ast.Import | ast.ImportFrom) for one in pair)
        if pair and (imports or syntax.last_line(pair[0]) == node.lineno):
            groups[-1].append(node)
        else:
            groups.append([node])
    for group in groups:
        if group[1:] or isinstance(group[0], ast.Import | ast.ImportFrom):
            run = Run(lineno=group[0].lineno, col_offset=group[0].col_offset)
            run.body, run.end_lineno, run.end_col_offset = group, group[-1].end_lineno, group[-1].end_col_offset
            yield run
        else:
            yield group[0]


def _case(case: ast.match_case, lines: Sequence[str]) -> ast.stmt:
    line = next(n for n in range(case.pattern.lineno, 0, -1) if lines[n - 1].lstrip().startswith("case"))
    node = Case(lineno=line, col_offset=len(indentation(lines[line - 1])), end_lineno=case.body[-1].end_lineno)
    vars(node).update(vars(case))
    return node


def _clauses(node: ast.AST, lines: Sequence[str]) -> list[tuple[ast.AST, list[ast.stmt]]]:
    """Each header's node and block. ``else`` and ``finally`` have no node, so ``pass`` and ``break`` stand in."""
    if isinstance(node, ast.Match):
        return [(node, [_case(case, lines) for case in node.cases])]
    if isinstance(node, Run) or not isinstance(body := getattr(node, "body", None), list):
        return []
    clauses: list[tuple[ast.AST, list[ast.stmt]]] = [(node, body)]
    clauses += ((handler, handler.body) for handler in getattr(node, "handlers", ()))
    orelse = getattr(node, "orelse", [])
    if orelse and isinstance(orelse[0], ast.If) and lines[orelse[0].lineno - 1].lstrip().startswith("elif"):
        return clauses + _clauses(orelse[0], lines)
    rest = [(ast.Pass(), orelse), (ast.Break(), getattr(node, "finalbody", []))]
    return clauses + [(stand_in, block) for stand_in, block in rest if block]
