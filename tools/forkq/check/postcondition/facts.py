"""A file as the postcondition reads it: a flat list of statements, each with its definition and its conditions."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from forkq.base import syntax
from forkq.base.text import decode, indentation
from forkq.base.tree import File

Condition = frozenset[tuple[str, bool]]  # the operands of the enclosing tests, and whether each has to hold
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl", ".hip", ".rs", ".py", ".cmake", "CMakeLists.txt")
_NEGATED = {ast.IsNot: ast.Is, ast.NotEq: ast.Eq, ast.NotIn: ast.In, ast.GtE: ast.Lt, ast.LtE: ast.Gt}


@dataclass(frozen=True)
class Branch:
    failed: Sequence[ast.AST]
    held: ast.AST | None

    @cached_property
    def literals(self) -> Condition:
        excluded = (one for test in self.failed if not _exclusive(test, self.held) for one in _literals(test, False))
        return frozenset([*excluded, *(_literals(self.held, True) if self.held else ())])


@dataclass(frozen=True)
class Violation:
    """*line* is the code that it is about. A *fatal* one leaves no proposal."""

    message: str
    line: str
    fatal: bool = False


@dataclass(frozen=True)
class Version:
    """One side's file."""

    path: str
    file: File

    @cached_property
    def module(self) -> ast.Module | None:
        return syntax.parse(self.file.data) if self.path.endswith((".py", ".pyi")) else None

    @cached_property
    def text(self) -> str:
        return decode(self.file.data)

    @cached_property
    def definitions(self) -> dict[str, syntax.Definition]:
        return dict(syntax.definitions(self.module)) if self.module else {}

    def code(self, node: ast.stmt) -> str:
        return "".join(self.file.lines[syntax.first_line(node) - 1 : node.end_lineno])

    def facts(self) -> Iterator["Fact"]:
        """Each function is one fact, until it is expanded. In a file that is not Python, each line is one."""
        if self.module:
            yield from _facts(self.file.lines, self.module.body, "", (), in_function=False)
        else:
            yield from _text_facts(self.path, self.file.lines)


@dataclass(frozen=True, eq=False)
class Fact:
    """A statement without its blocks, or one imported name, in the file of *lines*; without a *node*, one line."""

    definition: str
    lines: Sequence[str]
    node: ast.AST | None = None
    branches: tuple[Branch, ...] = ()
    in_function: bool = False

    def expanded(self) -> Iterator["Fact"]:
        yield self
        if isinstance(self.node, syntax.Function) and not self.in_function:
            yield from _facts(self.lines, self.node.body, self.definition, self.branches, in_function=True)

    @property
    def line(self) -> str:
        return self.lines[getattr(self.node, "lineno", 1) - 1].strip()

    @property
    def source(self) -> object:
        """Equal if neither its text nor its place among the branches changed. It is quick to get."""
        first = syntax.first_line(self.node) if isinstance(self.node, ast.stmt) else getattr(self.node, "lineno", 1)
        last = (
            self.node.body[0].lineno - 1 if isinstance(self.node, ast.ClassDef) else getattr(self.node, "end_lineno", 1)
        )
        return self.lines[first - 1 : last], self.text if self.is_import else None

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.alias)

    @property
    def is_distinct(self) -> bool:
        """Whether both sides would hardly add it by chance."""
        kinds = syntax.Definition | ast.Assign | ast.AnnAssign | ast.Expr
        return isinstance(self.node, kinds) if self.node else len(self.line) > 40

    @cached_property
    def _read(self) -> tuple[list[ast.AST], list[str]]:
        """Its nodes, and its node types, names, operators and words of strings in order, with brackets."""
        nodes, tokens = list[ast.AST](), list[str]()

        def visit(value: object, skipped: Sequence[str] = ("ctx", "kind")) -> None:
            if isinstance(value, ast.AST):
                nodes.append(value)
                tokens.append(type(value).__name__)
                for field in value._fields:
                    visit(getattr(value, field, None)) if field not in skipped else None
            elif isinstance(value, list):
                for item in value:
                    visit(item)
                tokens.append("]")
            else:
                tokens.extend(["]"] if value is None else repr(value).split("\\n"))

        if isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Constant):
            return [], str(self.node.value.value).split()
        visit(self.node, _BLOCKS)
        return nodes, tokens if self.node else [" ".join(self.line.split())]

    @cached_property
    def text(self) -> str:
        return " ".join(self._read[1])

    @cached_property
    def parts(self) -> Counter[str]:
        return Counter(token for token in self._read[1] if token != "]")

    @cached_property
    def key(self) -> str | None:
        """What it registers or sets by name: `add_argument("--x", …)`, `TABLE["x"] = …`, or a key of JSON or YAML."""
        match self.node:
            case ast.Expr(value=ast.Call(func=function, args=[ast.Constant(value=str(name)), *_])):
                return f"{ast.unparse(function)} {name}"
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant()) as target]):
                return ast.unparse(target)
            case None if found := re.match(r'"?[\w.-]+"? *(:(?!:)|=(?!=))', self.line):
                return found[0]
        return None

    @cached_property
    def names(self) -> set[str]:
        return {ast.unparse(node) for node in self._read[0] if isinstance(node, ast.Name | ast.Attribute)}

    @cached_property
    def stores(self) -> set[str]:
        return {ast.unparse(node) for node in self._read[0] if isinstance(getattr(node, "ctx", None), ast.Store)}

    @property
    def condition(self) -> Condition:
        depths = ((f"nested {depth}", True) for depth in range(len(self.branches)))
        return frozenset(depths).union(*(branch.literals for branch in self.branches))


def _facts(
    lines: Sequence[str], body: Sequence[ast.AST], name: str, branches: tuple[Branch, ...], *, in_function: bool
) -> Iterator[Fact]:
    for node in body:
        own = f"{name}.{node.name}" if isinstance(node, syntax.Definition) and not in_function else name
        for part in node.names if isinstance(node, ast.Import | ast.ImportFrom) else [node]:
            yield Fact(own, lines, _qualified(node, part), branches, in_function)
        for header, block, branch in () if isinstance(node, syntax.Function) and not in_function else _blocks(node):
            yield from [Fact(own, lines, header, branches, in_function)] if header is not node else ()
            yield from _facts(lines, block, own, (*branches, branch) if branch else branches, in_function=in_function)


def _text_facts(path: str, lines: Sequence[str]) -> Iterator[Fact]:
    """Code is in a function and under tests; data is under keys or in a section. Indentation shows which."""
    above: list[tuple[int, str, Branch | None]] = []  # the depth, the text and the test of each line that it is under
    top = ""
    for line in (line for line in lines if re.search(r"\w", line) and not line.lstrip().startswith(("#", "//"))):
        depth, previous = len(indentation(line)), None
        while above and above[-1][0] >= depth:
            previous = above.pop()[2]
        code = path.endswith(_CODE)
        if heading := re.match(r"(?:\S.*?)?\b(\w+) ?\(" if code else r"\[+(.+?)\]+\s*$", line):
            top = heading[1] if not path.endswith((".cmake", "CMakeLists.txt")) else ""
        name = top * bool(depth) if code else "/".join([top, *(text for _, text, _ in above)])
        yield Fact(name, [line], None, tuple(test for _, _, test in above if test))
        above.append((depth, line.strip().rstrip("{[ "), _text_branch(line, previous) if code else None))
    yield from (Fact("", [line]) for line in lines if line.lstrip().startswith(("#", "//")))


def _text_branch(line: str, previous: Branch | None) -> Branch | None:
    if not (match := re.match(r"[\s}]*(else)? ?(if\b)?(.*)", line)) or not (match[1] or match[2]):
        return None
    test: ast.expr = ast.Name(" ".join(re.findall(r"\w+|[<>=]+", match[3])))
    test = ast.UnaryOp(ast.Not(), test) if len(re.findall(r"!|\bNOT\b", match[3])) % 2 else test
    failed = [*previous.failed, *filter(None, [previous.held])] if previous and match[1] else []
    return Branch(failed, test if match[2] else None)


def _qualified(statement: ast.AST, part: ast.AST) -> ast.AST:
    """An imported name with the last part of its module, which a move to another folder leaves as it is."""
    if isinstance(part, ast.alias) and isinstance(statement, ast.ImportFrom):
        name = f"{(statement.module or '').rpartition('.')[2]}:{part.name}"
        return ast.copy_location(ast.alias(name, part.asname), part)
    return ast.copy_location(copy.copy(part), part.pattern) if isinstance(part, ast.match_case) else part


def _blocks(node: ast.AST) -> Iterator[tuple[ast.AST, Sequence[ast.AST], Branch | None]]:
    """Each block of *node* with its header, and what has to happen for it to run."""
    if isinstance(node, ast.If):
        clause: ast.AST = node
        failed: list[ast.AST] = []
        while isinstance(clause, ast.If):
            yield clause, clause.body, Branch(failed, clause.test)
            failed, rest = [*failed, clause.test], clause.orelse
            clause = rest[0] if len(rest) == 1 and rest[0].col_offset == clause.col_offset else node.test
        yield from [(node, rest, Branch(failed, None))] if rest else ()
        return
    if isinstance(node, ast.Try):
        caught = [handler.type or ast.Name("BaseException") for handler in node.handlers]
        yield from ((h, h.body, Branch(caught[:i], caught[i])) for i, h in enumerate(node.handlers))
    test = ast.Name("a loop") if hasattr(node, "iter") else getattr(node, "test", getattr(node, "pattern", None))
    test = ast.Name(node.name) if isinstance(node, syntax.Function) else test
    for field in _BLOCKS:
        if (block := getattr(node, field, None)) and not (field == "handlers" and isinstance(node, ast.Try)):
            otherwise = {
                "orelse": Branch([test or ast.Name("raised")], None),
                "finalbody": Branch([], ast.Name("at last")),
            }
            yield node, block, Branch([], test) if field == "body" and test else otherwise.get(field)


def _literals(test: ast.AST, holds: bool) -> Iterator[tuple[str, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _literals(test.operand, not holds)
    elif isinstance(test, ast.BoolOp):
        yield from [("either", True)] if isinstance(test.op, ast.Or) == holds else ()
        yield from (literal for operand in test.values for literal in _literals(operand, holds))
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and (opposite := _NEGATED.get(type(test.ops[0]))):
        yield ast.unparse(ast.Compare(test.left, [opposite()], test.comparators)), not holds
    else:
        yield ast.unparse(test), holds


def _exclusive(a: ast.AST, b: ast.AST | None) -> bool:
    """Whether both tests compare one thing with different constants, so that their order does not matter."""
    ours, theirs = _choices(a), _choices(b)
    return any(subject in theirs and values.isdisjoint(theirs[subject]) for subject, values in ours.items())


def _choices(test: ast.AST | None) -> dict[str, set[str]]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return {subject: values for operand in test.values for subject, values in _choices(operand).items()}
    if not (isinstance(test, ast.Compare) and [type(op) for op in test.ops] in ([ast.Eq], [ast.Is], [ast.In])):
        return {}
    right = test.comparators[0]
    values = getattr(right, "elts", [test.left]) if isinstance(test.ops[0], ast.In) else [right]
    constant = all(
        isinstance(v, ast.Constant) or re.search(r"\.[A-Z]\w*$|^torch\.\w+$", ast.unparse(v)) for v in values
    )
    return {ast.unparse(test.left): set(map(ast.unparse, values))} if constant else {}
