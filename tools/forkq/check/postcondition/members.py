"""Variables, members and values that each side brought into one definition on its own."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence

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
        yield from _fields(name, *nodes) if isinstance(nodes[0], ast.ClassDef) else ()


def _reads(function: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(function))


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
        if re.search("Enum|Flag", kind) and result[a] == result[b] and "auto(" not in str(result[a]):
            yield f"{name}.{a} and upstream's {name}.{b} have the same value", a
        elif (
            re.search("dataclass|NamedTuple|Struct", kind)
            and "kw_only" not in kind
            and result[first]
            and not result[second]
        ):
            yield f"the field {second} has no default, and would follow {first}, which has one", a
    if "NamedTuple" in kind and list(result) not in (list(mine), list(theirs)):
        yield from ((f"both sides changed the fields of the named tuple {name}", field) for field in ours[:1] or [name])
