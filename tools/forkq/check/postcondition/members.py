"""Variables, members and values that each side brought into one definition on its own."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from forkq.base import syntax
from forkq.check.postcondition.facts import Version


def clashing_members(sides: Sequence[Version]) -> Iterator[tuple[str, str]]:
    """Each message comes with the name that it is about. *sides* are base, mine, theirs and the result."""
    for name in sorted(set(sides[0].definitions).intersection(*(side.definitions for side in sides))):
        nodes = [side.definitions[name] for side in sides]
        texts = [side.code(node) for side, node in zip(sides, nodes, strict=True)]
        if texts[0] in texts[1:3]:
            continue
        base, mine, theirs, result = map(_stores, nodes, texts)
        for stored in sorted(mine.keys() - base.keys()):
            shadows = isinstance(nodes[0], syntax.Function) and stored in texts[2] and not theirs[stored]
            shadows = shadows and _reads(nodes[2], stored) and not _reads(nodes[0], stored)
            if (
                (theirs[stored] or shadows)
                and result[stored] > theirs[stored]
                and result[stored] + shadows > mine[stored]
            ):
                yield f"both sides brought `{stored}` into {name}", stored
        if isinstance(nodes[0], ast.ClassDef):
            yield from _fields(name, *nodes)
            continue
        for stored in sorted(base.keys() & result.keys() - theirs.keys()):
            if not stored.startswith("_") and not _reads(nodes[3], stored):
                yield f"the patch sets `{stored}`, which upstream's {name} no longer has", stored
        yield from _changed_values(name, nodes, texts)
        yield from _set_too_late(name, texts, sides[3]) if name.endswith(".__init__") else ()


def _changed_values(name: str, nodes: Sequence[syntax.Definition], texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    """What the patch's lines take from the function, or give back from it, is something else in upstream's."""
    base, _, theirs, result = ([*syntax.statements(node.body)] for node in nodes)
    added = "\n".join(line for line in texts[1].split("\n") if line.strip() not in texts[0])
    returns = [sum(isinstance(s, ast.Return) and s.value is not None for s in side) for side in (theirs, result)]
    if returns[1] > returns[0] and returned(nodes[0]) != returned(nodes[2]):
        yield f"upstream changed the form of what {name} returns", "return"
    before, after = (
        {
            (ast.unparse(s.value), s.targets[0].id)
            for s in side
            if isinstance(s, ast.Assign) and isinstance(s.targets[0], ast.Name) and isinstance(s.value, ast.Call)
        }
        for side in (base, theirs)
    )
    for (value, old), (other, new) in product(before - after, after - before):
        if value == other and re.search(rf"(?<![\w.]){old}\b(?!=[^=])", added):
            yield f"what was `{old}` is `{new}` in upstream's {name}", old


def _set_too_late(name: str, texts: Sequence[str], result: Version) -> Iterator[tuple[str, str]]:
    """Attributes that a constructor set above the patch's lines, and now sets only in a method that it calls later."""
    methods = {
        other.rpartition(".")[2]: result.code(node)
        for other, node in result.definitions.items()
        if other.rpartition(".")[0] == name.rpartition(".")[0]
    }
    for line in (line.strip() for line in texts[1].split("\n") if line.strip() not in texts[0]):
        before, now = (text.partition(line)[0] for text in (texts[1], texts[3]))
        for attribute in re.findall(r"self\.\w+\b(?! *[:=][^=])", line):
            setting = re.compile(rf"{re.escape(attribute)}\b[^=\n]* = ")
            setters = [method for method, code in methods.items() if setting.search(code)]
            later = [method for method in setters if f"self.{method}(" in texts[3] and f"self.{method}(" not in now]
            if setting.search(before) and not setting.search(now) and later and later == setters:
                yield f"upstream now sets `{attribute}` after the patch reads it", attribute


def returned(function: syntax.Definition) -> set[int]:
    """The sizes of the tuples that it spells out after `return`; 0 stands for `yield`."""
    statements = [*syntax.statements(function.body)]
    values = [s.value for s in statements if isinstance(s, ast.Return | ast.Expr | ast.Assign)]
    sizes = {len(s.value.elts) for s in statements if isinstance(s, ast.Return) and isinstance(s.value, ast.Tuple)}
    return sizes | {0 for value in values if isinstance(value, ast.Yield | ast.YieldFrom)}


def _reads(function: ast.AST, name: str) -> bool:
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load) for n in ast.walk(function))


def _stores(definition: syntax.Definition, code: str) -> Counter[str]:
    """How often a function sets each variable, and a class each member. Equal imports count once."""
    stores = Counter(re.findall(r"(self\.\w+)(?::[^=\n]+)? = ", code) if isinstance(definition, ast.ClassDef) else ())
    for name, statements in syntax.bindings(definition).items():
        stores[name] = len({getattr(s, "module", "") if hasattr(s, "names") else s for s in statements})
    return stores


def _fields(name: str, *classes: syntax.Definition) -> Iterator[tuple[str, str]]:
    """Enumerations need distinct values, named tuples their positions, and dataclasses their defaults last."""
    kind = " ".join(map(ast.unparse, [*vars(classes[3])["bases"], *classes[3].decorator_list]))
    base, mine, theirs, result = (
        {
            syntax.bound_names(s)[0]: s.value and ast.unparse(s.value)
            for s in node.body
            if isinstance(s, ast.Assign | ast.AnnAssign) and syntax.bound_names(s)
        }
        for node in classes
    )
    ours = [field for field in result if field in mine and base.get(field, 0) != mine[field] != theirs.get(field, 0)]
    upstream = [
        field for field in result if field in theirs and base.get(field, 0) != theirs[field] != mine.get(field, 0)
    ]
    for a, b in ((a, b) for a in ours for b in upstream):
        first, second = sorted((a, b), key=list(result).index)
        forms = {tuple(re.findall(r"auto\(|<<|\*\*|\|", value)[:1]) for value in result.values() if value}
        if re.search("Enum|Flag", kind) and (len(forms) > 1 or (result[a] == result[b] and forms != {("auto(",)})):
            yield f"{name}.{a} and upstream's {name}.{b} may have the same value", a
        elif (
            re.search("dataclass|NamedTuple|Struct", kind)
            and "kw_only" not in kind
            and result[first]
            and not result[second]
        ):
            yield f"the field {second} has no default, and would follow {first}, which has one", a
    if "NamedTuple" in kind and list(result) not in (list(mine), list(theirs)):
        yield from ((f"both sides changed the fields of the named tuple {name}", field) for field in ours[:1] or [name])
