"""Reading the import statements of a block as names, and writing them back."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from forkq.merge.outline import Item, Splice, reindent

_LINE_LENGTH = 88


class Imported(NamedTuple):
    """*module* is None for a plain ``import name``, and starts with dots if relative."""

    module: str | None
    name: str
    alias: str | None

    @property
    def binds(self) -> str:
        return self.alias or self.name

    @property
    def spelled(self) -> str:
        return f"{self.name} as {self.alias}" if self.alias else self.name


def imports_of(items: Iterable[Item]) -> dict[Imported, Item]:
    found: dict[Imported, Item] = {}
    for item in items:
        if isinstance(node := item.node, ast.Import | ast.ImportFrom):
            module = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else None
            found |= {Imported(module, alias.name, alias.asname): item for alias in node.names}
    return found


def head_of(block: Item) -> list[Item]:
    """The docstring and imports that come before any other code."""
    return list(takewhile(lambda child: child.is_import or child.is_docstring, block.children))


def relative_to(name: Imported, origin: str, destination: str) -> Imported:
    """*name*, imported by the file *origin*, as the file *destination* must write it."""
    module = name.module or ""
    if not (level := len(module) - len(module.lstrip("."))):
        return name
    target, here = [*origin.split("/")[:-level], *filter(None, module[level:].split("."))], destination.split("/")[:-1]
    shared = next(
        (i for i, (a, b) in enumerate(zip(target, here, strict=False)) if a != b), min(len(target), len(here))
    )
    return name._replace(module="." * (len(here) - shared + 1) + ".".join(target[shared:]))


def edit_imports(
    block: Item,
    added: Sequence[Imported],
    removed: Sequence[Imported],
    like: Sequence[Imported],
    late: Mapping[Imported, Sequence[Item]] | None = None,
) -> list[Splice]:
    """Splices that change the imports of *block*.

    New ones go beside their neighbours in the order *like*: at its head, or among the statements that *late* gives.
    """
    present, head = imports_of(block.children), head_of(block)
    places = {name: (late or {}).get(name, head) for name in added}
    rewritten: dict[Item, list[Imported]] = {}

    def names_of(item: Item) -> list[Imported]:
        return rewritten.setdefault(item, list(imports_of([item])))

    for name in removed:
        if name in present:
            names_of(present[name]).remove(name)
    fresh: dict[tuple[str | None, str], list[Imported]] = {}
    for name in added:
        hosts = (
            item
            for other, item in imports_of(places[name]).items()
            if other.module == name.module and "*" not in (other.name, name.name)
        )
        if name.module and (host := next(hosts, None)):
            names = names_of(host)
            later = (
                (names.index(other) for other in like[like.index(name) :] if other in names)
                if name in like
                else iter(())
            )
            names.insert(next(later, len(names)), name)
        else:
            fresh.setdefault((name.module, "" if name.module and name.name != "*" else name.spelled), []).append(name)
    splices = [
        item.source.replace_lines(item.first, item.end, _rewrite(item, names)) for item, names in rewritten.items()
    ]
    indent = block.children[0].indent if block.children else ""
    for names in fresh.values():
        line = _line_for(block, names[0], places[names[0]], like)
        splices.insert(len(splices) - len(rewritten), block.source.replace_lines(line, line, _statement(names, indent)))
    return splices


def _line_for(block: Item, name: Imported, run: Sequence[Item], like: Sequence[Imported]) -> int:
    position = like.index(name) if name in like else len(like)
    by_module = {other.module or other.name: item for other, item in imports_of(run).items()}
    above, below = (
        next((by_module[key] for other in side if (key := other.module or other.name) in by_module), None)
        for side in (like[:position][::-1], like[position + 1 :])
    )
    if above:
        return above.end
    if below and "__future__" not in below.code:
        return below.first
    return run[-1].end if run else block.children[0].start if block.children else block.end


def rewrite_import(item: Item, names: list[Imported]) -> Splice:
    """The ``from`` import *item* as one statement for each module of *names*, in the same place."""
    by_module: dict[str | None, list[Imported]] = {}
    for name in names:
        by_module.setdefault(name.module, []).append(name)
    kept = by_module.pop(next(iter(imports_of([item]))).module, [])
    moved = "".join(_statement(group, item.indent) for group in by_module.values())
    return item.source.replace_lines(item.first, item.end, _rewrite(item, kept) + moved)


def _rewrite(item: Item, names: list[Imported]) -> str:
    """Lines that hold one name each keep their comments."""
    if not names:
        return ""
    lines = item.source.lines[item.first : item.end]
    own = {line.partition("#")[0].strip().removesuffix(","): line for line in lines[1:-1] if "," in line}
    if lines[0].partition("#")[0].rstrip().endswith("(") and own.keys() == {
        name.spelled for name in imports_of([item])
    }:
        body = (own.get(name.spelled) or f"{item.indent}    {name.spelled},\n" for name in names)
        return "".join([lines[0], *body, lines[-1]])
    remark = "".join(lines[0].rstrip("\n").partition("  #")[1:])
    return _statement(names, item.indent).replace("\n", f"{remark}\n", 1)


def _statement(names: Sequence[Imported], indent: str) -> str:
    start = f"from {names[0].module} import " if names[0].module else "import "
    line = start + ", ".join(name.spelled for name in names)
    if len(indent + line) <= _LINE_LENGTH or not names[0].module:
        return f"{indent}{line}\n"
    lines = [f"{start}(\n", *(f"    {name.spelled},\n" for name in names), ")\n"]
    return "".join(reindent(line, "", indent) for line in lines)
