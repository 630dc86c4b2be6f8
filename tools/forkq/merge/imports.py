"""Imports as a set of names: reading them, and adding and removing them in place."""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forkq.base import syntax
from forkq.merge.outline import Item, Run, Splice

_LINE_LENGTH = 88


class Imported(NamedTuple):
    """*module* is None for a plain ``import name``, and starts with dots if relative."""

    module: str | None
    name: str
    alias: str | None

    @property
    def binds(self) -> str:
        return f"{self.module}.*" if self.name == "*" else self.alias or self.name

    @property
    def spelled(self) -> str:
        return f"{self.name} as {self.alias}" if self.alias else self.name

    def moved(self, origin: str, destination: str) -> "Imported":
        """As the file *destination* must write what the file *origin* imports."""
        module = self.module or ""
        if not (level := len(module) - len(module.lstrip("."))):
            return self
        target = [*origin.split("/")[:-level], *filter(None, module[level:].split("."))]
        here = destination.split("/")[:-1]
        shared = max(size for size in range(len(here) + 1) if target[:size] == here[:size])
        return self._replace(module="." * (len(here) - shared + 1) + ".".join(target[shared:]))


def imports_of(items: Iterable[Item]) -> dict[Imported, Item]:
    """The names that the runs of imports among *items* bind, each with its statement."""
    found: dict[Imported, Item] = {}
    for run in items:
        for node in run.node.body if isinstance(run.node, Run) and run.is_imports else ():
            statement = Item(run.source, node, run, node.lineno - 1, node.lineno - 1, syntax.last_line(node))
            module = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else None
            found |= {Imported(module, alias.name, alias.asname): statement for alias in vars(node)["names"]}
    return found


def edit_imports(
    block: Item, run: Item | None, added: Sequence[Imported], removed: Iterable[Imported], like: Sequence[Imported] = ()
) -> list[Splice]:
    """Splices that remove names from *block*, and add others to its *run*, or else at its top.

    A new name goes beside its neighbours in the order *like*.
    """
    run = run or next((child for child in block.children[:2] if child.is_imports), None)
    present = imports_of(block.children)
    hosts = {name: item for name, item in present.items() if item.parent is run}
    rewritten: dict[Item, list[Imported]] = {}

    def names_of(item: Item) -> list[Imported]:
        return rewritten.setdefault(item, [name for name, other in present.items() if other is item])

    for name in present.keys() & removed:
        names_of(present[name]).remove(name)
    fresh: dict[tuple[str | None, str], list[Imported]] = {}
    for name in added:
        same = [item for other, item in hosts.items() if other.module == name.module and other.name != "*"]
        if name.module and name.name != "*" and same:
            names = names_of(same[0])
            later = (names.index(other) for other in like[like.index(name) :] if other in names) if like else iter(())
            names.insert(next(later, len(names)), name)
        else:
            fresh.setdefault((name.module, "" if name.module and name.name != "*" else name.spelled), []).append(name)
    splices = []
    for names in fresh.values():
        line = _line_for(names[0], hosts, like) if hosts else _top(block)
        splices.append(block.source.replace_lines(line, line, statement(names, run.indent if run else "")))
    return splices + [i.source.replace_lines(i.first, i.end, rewrite(i, names)) for i, names in rewritten.items()]


def _top(module: Item) -> int:
    first = module.children[0] if module.children else None
    return module.end if not first else first.end if first.is_docstring else first.first


def _line_for(name: Imported, hosts: dict[Imported, Item], like: Sequence[Imported]) -> int:
    position = like.index(name) if name in like else len(like)
    by_module = {other.module or other.name: item for other, item in hosts.items()}
    above, below = (
        next((by_module[key] for other in side if (key := other.module or other.name) in by_module), None)
        for side in (like[:position][::-1], like[position + 1 :])
    )
    if not above and below and "__future__" not in below.code:
        return below.first
    return (above or list(hosts.values())[-1]).end


def rewrite(item: Item, names: Sequence[Imported]) -> str:
    """The import statement *item* with other *names*. Lines that hold one name each keep their comments."""
    if not names:
        return ""
    lines = item.source.lines[item.first : item.end]
    own = {line.partition("#")[0].strip().removesuffix(","): line for line in lines[1:-1] if "," in line}
    spelled = {ast.unparse(alias) for alias in vars(item.node)["names"]}
    if lines[0].partition("#")[0].rstrip().endswith("(") and own.keys() == spelled:
        body = (own.get(name.spelled) or f"{item.indent}    {name.spelled},\n" for name in names)
        return "".join([lines[0], *body, lines[-1]])
    remark = "".join(lines[0].rstrip("\n").partition("  #")[1:])
    return statement(names, item.indent).replace("\n", f"{remark}\n", 1)


def statement(names: Sequence[Imported], indent: str) -> str:
    """One import of *names*, which share their module."""
    start = f"from {names[0].module} import " if names[0].module else "import "
    line = start + ", ".join(name.spelled for name in names)
    if len(indent + line) <= _LINE_LENGTH or not names[0].module:
        return f"{indent}{line}\n"
    return "".join(f"{indent}{line}\n" for line in (f"{start}(", *(f"    {name.spelled}," for name in names), ")"))
