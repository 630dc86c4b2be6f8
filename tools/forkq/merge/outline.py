"""A Python file as a tree of statements that know their lines, so that it can be edited without reformatting."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from forkq.base import syntax
from forkq.base.text import decode, encode, indentation
from forkq.base.tree import File

BLOCK_FIELDS = ("body", "orelse", "handlers", "finalbody")
_LONG_STRING = re.compile(r"'''|\"\"\"|\\\n")
_LAYOUT = dict.fromkeys(map(ord, " \t\n\\(),'\""))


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
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return ("doc", *str(node.value.value).split())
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
        self.path, self.file, self.lines = path, file, file.lines
        self.text = "".join(self.lines)
        self.offsets = [0, *accumulate(map(len, self.lines))]
        self.root = Item(self, module, None, 0, 0, len(self.lines), module.body)

    @classmethod
    def read(cls, path: str, file: File) -> "Source | None":
        """None unless it is Python whose lines the parser and git count alike."""
        plain = b"\r" not in file.data and not file.data.startswith(b"\xef\xbb\xbf") and file.data[-1:] in (b"\n", b"")
        module = syntax.parse(file.data) if plain and path.endswith((".py", ".pyi")) else None
        return cls(path, file, module) if module else None

    def span(self, node: ast.AST) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:
            return self.offsets[line - 1] + len(decode(encode(self.lines[line - 1])[:column]))

        fields = vars(node)
        return offset(fields["lineno"], fields["col_offset"]), offset(fields["end_lineno"], fields["end_col_offset"])

    def replace_lines(self, start: int, end: int, text: str) -> Splice:
        return Splice(self, self.offsets[start], self.offsets[end], text)

    def spliced(self, splices: Sequence[Splice], start: int = 0, end: int | None = None) -> str | None:
        """The text from *start* to *end* with *splices* made; None if two of them overlap."""
        pieces, position = [], start
        for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
            if splice.start < position:
                return None
            pieces += [self.text[position : splice.start], splice.text]
            position = splice.end
        return "".join(pieces) + self.text[position:end]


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
        self.source, self.node, self.parent = source, node, parent
        self.start, self.first, self.end = start, first, end
        self.body = body

    @property
    def is_clause(self) -> bool:
        return self.body is not None and self.parent is not None

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_docstring(self) -> bool:
        return isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Constant)

    @cached_property
    def children(self) -> list["Item"]:
        lines, items = self.source.lines, list[Item]()
        if self.body is not None:
            start = syntax.first_line(self.body[0]) - 1 if self.parent else 0
            while start > self.first and is_gap(lines[start - 1]):
                start -= 1
            for node in self.body:
                items.append(Item(self.source, node, self, start, syntax.first_line(node) - 1, syntax.last_line(node)))
                start = items[-1].end
            return items if all(a.end <= b.first for a, b in pairwise(items)) else []
        start = self.first
        for header, block in _clauses(self.node, lines):
            first = next(i for i in range(start, len(lines)) if not is_gap(lines[i]))
            items.append(Item(self.source, header, self, start, first, syntax.last_line(block[-1]), block))
            start = items[-1].end
            if lines[block[0].lineno - 1][: block[0].col_offset].strip() or not items[-1].children:
                return []  # `if x: y` and `a; b` stay whole
        return items

    @cached_property
    def statements(self) -> list["Item"]:
        """Its children but the imports, which merge by name."""
        return [child for child in self.children if not child.is_import]

    def walk(self) -> Iterator["Item"]:
        for child in self.children:
            yield child
            yield from child.walk()

    def ancestors(self) -> Iterator["Item"]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    @property
    def scope(self) -> "Item":
        """The clause of the function or class that it lies in, or the module."""
        holders = (item for item in (self, *self.ancestors()) if item.is_clause)
        return next((item for item in holders if isinstance(item.node, syntax.Definition)), self.source.root)

    @property
    def indent(self) -> str:
        return indentation(self.source.lines[self.first])

    @property
    def gap(self) -> list[str]:
        return self.source.lines[self.start : self.first]

    @cached_property
    def code(self) -> str:
        return "".join(self.source.lines[self.first : self.end])

    @cached_property
    def shape(self) -> Hashable:
        return (self.header_shape, shape(list(self.body))) if self.body is not None else shape(self.node)

    @cached_property
    def header_shape(self) -> Hashable:
        fields = (getattr(self.node, field, None) for field in self.node._fields if field not in BLOCK_FIELDS)
        return (type(self.node).__name__, *map(shape, fields))

    @cached_property
    def bare(self) -> str:
        """Its code without comments."""
        return re.sub(r"#.*", "", self.code)

    @cached_property
    def words(self) -> Counter[str]:
        return Counter(re.findall(r"\w+", self.bare))

    @cached_property
    def skeleton(self) -> str:
        return skeleton(self.code)

    def means(self, other: "Item") -> bool:
        """Whether the two differ at most in layout and comments."""
        if self.code == other.code:
            return True
        return type(self.node) is type(other.node) and self.skeleton == other.skeleton and self.shape == other.shape

    @cached_property
    def name(self) -> str | None:
        """What a definition or a plain assignment binds."""
        if isinstance(self.node, syntax.Definition) and not self.is_clause:
            return self.node.name
        names = syntax.bound_names(self.node) if isinstance(self.node, ast.Assign | ast.AnnAssign) else []
        return names[0] if len(names) == 1 else None

    def text(self, indent: str, *, gap: bool = False) -> str:
        """Its lines, moved to *indent*. The insides of strings stay where they are."""
        start = self.start if gap else self.first
        fixed = self._string_lines() if indent != self.indent else set()
        lines = enumerate(self.source.lines[start : self.end], start)
        return "".join(line if number in fixed else reindent(line, self.indent, indent) for number, line in lines)

    def _string_lines(self) -> set[int]:
        nodes = [node for top in [self.node, *(self.body or ())] for node in ast.walk(top)]
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        strings = (
            node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr) and id(node) not in docstrings
        )
        long = (node for node in strings if _LONG_STRING.search(self.source.text, *self.source.span(node)))
        return {number for node in long for number in range(node.lineno, syntax.last_line(node))}


def skeleton(code: str) -> str:
    """What no formatter changes. It is much quicker to get than a shape."""
    return re.sub(r"#.*", "", code).replace('f"', "").replace("f'", "").translate(_LAYOUT)


def is_gap(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def reindent(line: str, old: str, new: str) -> str:
    return new + line[len(old) :] if line.strip() and line.startswith(old) else line


def likeness(a: Item, b: Item) -> float:
    """From 0 to 1, by the words of their code."""
    return 2 * (a.words & b.words).total() / max(a.words.total() + b.words.total(), 1)


def _clauses(node: ast.AST, lines: Sequence[str]) -> list[tuple[ast.AST, list[ast.stmt]]]:
    """Each header's node and block. ``else`` and ``finally`` have no node, so ``pass`` and ``break`` stand in."""
    if not isinstance(body := getattr(node, "body", None), list):
        return []
    clauses: list[tuple[ast.AST, list[ast.stmt]]] = [(node, body)]
    clauses += ((handler, handler.body) for handler in getattr(node, "handlers", ()))
    orelse = getattr(node, "orelse", [])
    if orelse and isinstance(orelse[0], ast.If) and lines[orelse[0].lineno - 1].lstrip().startswith("elif"):
        return clauses + _clauses(orelse[0], lines)
    rest = [(ast.Pass(), orelse), (ast.Break(), getattr(node, "finalbody", []))]
    return clauses + [(stand_in, block) for stand_in, block in rest if block]
