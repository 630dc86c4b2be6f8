"""Whether the order of two runs of statements may matter."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from forkq.base import syntax
from forkq.merge.matching import identity
from forkq.merge.outline import Item

_HARMLESS = re.compile(r"(.*\.)?(logger|logging|log|warnings)\.\w+|print|.*\.(get|items|keys|values|\w+swith)")


@dataclass(frozen=True)
class Effects:
    """Of statements as they run: defining a function does not run its body. Names are dotted, as in ``self.a.b``."""

    reads: set[str]
    stores: set[str]  # by assignment
    writes: set[str]  # those, and what a call may change
    calls: bool  # for their effect alone
    leaves: bool  # by return, yield, break or continue
    registers: set[object]  # the function, if each statement calls one with a name, as `parser.add_argument("--x")`

    @classmethod
    def of(cls, items: Iterable[Item]) -> "Effects":
        items = list(items)
        nodes = [node for item in items for top in (item.head, *(item.body or ())) for node in _executed(top)]
        values = (node.value for node in nodes if isinstance(node, ast.Expr))
        calls = [value.value if isinstance(value, ast.Await) else value for value in values]
        calls = [c for c in calls if isinstance(c, ast.Call) and not _HARMLESS.fullmatch(_dotted(c.func))]
        changed = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)]
        stores = set(map(_dotted, changed))
        changed += (
            part for call in calls for part in (getattr(vars(call)["func"], "value", call), *vars(call)["args"])
        )
        bound = {name for node in nodes if isinstance(node, ast.stmt) for name in syntax.bound_names(node)}
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        used = [node for node in nodes if id(node) not in inner]
        used += (getattr(node.func, "value", node) for node in nodes if isinstance(node, ast.Call))  # a method's object
        loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
        exits = {node for node in nodes if isinstance(node, ast.Break | ast.Continue)}
        leaves = any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for node in nodes)
        keys = [identity(item) for item in items]
        return cls(
            set(map(_dotted, used)) - {""},
            stores,
            {*map(_dotted, changed), *bound} - {""},
            bool(calls),
            leaves or bool(exits.difference(*map(ast.walk, loops))),
            {key[1] if isinstance(key, tuple) and key[0] == "call" and key[2] else None for key in keys},
        )

    @property
    def lasting(self) -> bool:
        return self.calls or self.leaves or any("." in name for name in self.writes)

    def against(self, other: "Effects") -> str | None:
        """Why the two may not commute."""
        if len(self.registers | other.registers) == 1 and None not in self.registers:
            return None
        if (self.leaves and other.lasting) or (other.leaves and self.lasting):
            return "one may skip the other"
        for writer, reader in ((self, other), (other, self)):
            for written in sorted(writer.writes):
                if any(_overlap(written, name) for name in reader.reads | reader.writes):
                    return f"both use `{written}`"
        return "both make calls" if self.calls and other.calls else None


def _overlap(a: str, b: str) -> bool:
    return f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.")


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    body = node.body if isinstance(node, syntax.Function) else []
    for child in ast.iter_child_nodes(node):
        yield from _executed(child) if child not in body else ()


def _dotted(node: ast.AST) -> str:
    """``a.b.c``, also for ``a.b[0].c``; empty if it starts with no name."""
    if isinstance(node, ast.Attribute):
        return (head := _dotted(node.value)) and f"{head}.{node.attr}"
    return _dotted(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", "")
