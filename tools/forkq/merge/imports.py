"""Merging the imports of a block, name by name."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forkq import syntax
from forkq.merge.expressions import Clash
from forkq.merge.outline import Item, Splice, reindent
from forkq.merge.plan import Plan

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


def reimport(plan: Plan, old: Item, new: Item) -> None:
    before, after = imports_of(old.children), imports_of(new.children)
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    block = plan.locator.find(old)
    if block is None and old is not plan.base.root:
        raise Clash("upstream removed or rewrote the code that the patch changes")
    if block is None:
        return  # the file is gone: `_supply_imports` serves the places that its code went to
    present = imports_of(block.children)
    for name in removed:
        if name not in present and any(other.binds == name.binds and other not in after for other in present):
            raise Clash(f"upstream now imports {name.binds} from elsewhere")
    bound = {name.binds: name for name in present if name not in removed and name.name != "*"}
    for name in added:
        if bound.get(name.binds, name) != name:
            plan.doubts.append(f"upstream now imports its own {name.binds}, from {bound[name.binds].module}")
    added = [name for name in added if name.binds not in bound and not _left_with_its_code(plan, name, block)]
    plan.rule("imports by name")
    splices = edit_imports(block, added, removed, list(after))
    plan.splices[:0] = splices  # first, to stay above whatever else goes in at the same line


def _left_with_its_code(plan: Plan, name: Imported, block: Item) -> bool:
    word = re.compile(rf"\b{re.escape(name.binds)}\b")
    users = {splice.source for splice in plan.splices if word.search(splice.text)}
    return bool(users) and block.source not in users and not word.search(block.source.text)


def supply_imports(plan: Plan) -> None:
    """Code that went to another file takes along the imports that it needs there."""
    available = {name.binds.partition(".")[0]: name for name in imports_of(plan.mine.root.children)}
    for source in dict.fromkeys(splice.source for splice in plan.splices if splice.source is not plan.theirs):
        assert isinstance(source.root.node, ast.Module)
        text = re.sub(r"#.*", "", "".join(splice.text for splice in plan.splices if splice.source is source))
        missing = set(re.findall(r"(?<![\w.])\w+\b(?!=[^=])", text)) - syntax.bindings(source.root.node).keys()
        needed = [_absolute(name, plan.mine.path, source.path) for word, name in available.items() if word in missing]
        plan.splices[:0] = edit_imports(source.root, needed, [], [])


def _absolute(name: Imported, origin: str, destination: str) -> Imported:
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
    block: Item, added: Sequence[Imported], removed: Sequence[Imported], like: Sequence[Imported]
) -> list[Splice]:
    """Splices that change the imports of *block*. New ones go beside their neighbours in the order *like*."""
    present = imports_of(block.children)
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
            for other, item in present.items()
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
        line = _line_for(block, names[0], present, like)
        splices.insert(len(splices) - len(rewritten), block.source.replace_lines(line, line, _statement(names, indent)))
    return splices


def _line_for(block: Item, name: Imported, present: dict[Imported, Item], like: Sequence[Imported]) -> int:
    position = like.index(name) if name in like else len(like)
    by_module = {other.module or other.name: item for other, item in present.items()}
    above, below = (
        next((by_module[key] for other in side if (key := other.module or other.name) in by_module), None)
        for side in (like[:position][::-1], like[position + 1 :])
    )
    children = block.children
    leading = next(
        (i for i, item in enumerate(children) if not (item.is_import or (i == 0 and _is_docstring(item)))),
        len(children),
    )
    if above and children.index(above) < leading:
        return above.end
    if below and children.index(below) < leading and "__future__" not in below.code:
        return below.first
    return children[leading - 1].end if leading else children[0].start if children else block.end


def _is_docstring(item: Item) -> bool:
    return isinstance(item.node, ast.Expr) and isinstance(item.node.value, ast.Constant)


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
