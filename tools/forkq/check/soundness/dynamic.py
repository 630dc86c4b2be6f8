"""The names that a module gets at run time: from its ``__getattr__``, or because it or another writes into it."""

import ast
import builtins
import re
from collections.abc import Callable, Container, Iterable, Iterator

_WORDS = (b"globals()", b"vars()", b"locals()", b"sys.modules[", b"exec(")
_NAMESPACES = ("globals()", "vars()", "locals()")
_HOOKS = ("__getattr__", "__setattr__")
_INDIRECT_WRITES = {
    b"setattr(": rb"setattr\(\s*(?:\w+\.)*(\w+),",
    b"vars(": rb"vars\((?:\w+\.)*(\w+)\)",
    b".__dict__": rb"\b(\w+)\.__dict__",
    b".__getattr__ =": rb"\b(\w+)\.__getattr__ =",
}
_ADDERS = ("update", "extend", "setdefault", "add", "append", "insert")


def may_write_namespace(data: bytes) -> bool:
    """A quick test that spares most modules ``writes_namespace``."""
    return any(word in data for word in _WORDS)


def writes_namespace(module: ast.Module, own_name: str) -> bool:
    """Whether the module may bind names that none of its statements shows."""
    itself = re.compile(rf"(?<![.\w])(__name__|__package__|__spec__)\b|^f?'{re.escape(own_name)}['.]")

    def writes(node: ast.AST, parent: ast.AST, asked: str | None) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="exec")):
                return True
            case ast.Assign(value=ast.Call() as call) | ast.AnnAssign(value=ast.Call() as call):
                return ast.unparse(call.func) == "globals"  # as protobuf's generated modules do
            case ast.Attribute(value=ast.Call(args=[]) as call, attr="update" | "setdefault"):
                return ast.unparse(call) in _NAMESPACES
            case ast.Subscript(value=ast.Call(args=[]) as call, ctx=ast.Store()):
                return ast.unparse(call) in _NAMESPACES and ast.unparse(node.slice) != asked  # that is a hook's cache
            case ast.Subscript(value=ast.Attribute(attr="modules")) if itself.search(ast.unparse(node.slice)):
                read = isinstance(parent, ast.Attribute) and isinstance(parent.ctx, ast.Load)
                return not read or getattr(parent, "attr", "").startswith("__")
        return False

    for statement in module.body:
        asked = _parameter(statement) if isinstance(statement, ast.FunctionDef) and statement.name in _HOOKS else None
        inside = ((node, parent) for parent in ast.walk(statement) for node in ast.iter_child_nodes(parent))
        if writes(statement, module, asked) or any(writes(node, parent, asked) for node, parent in inside):
            return True
    return False


def written_objects(data: bytes) -> set[bytes]:
    """The last part of each name whose attributes the file may set other than by a plain assignment."""
    return {name for word, pattern in _INDIRECT_WRITES.items() if word in data for name in re.findall(pattern, data)}


def sets_from_outside(user: ast.Module, aliases: Container[str], name: str) -> bool:
    """Whether *user* may give *name* to the module that it calls by *aliases*."""
    return any(
        owner and ast.unparse(owner) in aliases and not _all_differ([key], name, "__getattr__")
        for owner, key in _attribute_writes(user)
    )


def _attribute_writes(module: ast.Module) -> Iterator[tuple[ast.expr | None, ast.expr | None]]:
    """Each object that is given an attribute, and that attribute's name. None stands for any name."""
    for node in ast.walk(module):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                yield node.value, ast.Constant(node.attr)
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, key, _]):
                yield owner, key
            case ast.Subscript(ctx=ast.Store()):
                yield _owner_of(node.value), node.slice
            case ast.Attribute(attr="update" | "setdefault"):
                yield _owner_of(node.value), None


def _owner_of(namespace: ast.expr) -> ast.expr | None:
    match namespace:
        case ast.Attribute(value=owner, attr="__dict__") | ast.Call(func=ast.Name(id="vars"), args=[owner]):
            return owner
    return None


def _parameter(hook: ast.FunctionDef) -> str | None:
    """The first parameter, if the function never changes it."""
    names = [argument.arg for argument in (*hook.args.posonlyargs, *hook.args.args)]
    return names[0] if names and _stores(hook, names[0]) == 0 else None


def _stores(scope: ast.AST, name: str) -> int:
    return sum(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(scope))


class Lookup:
    """Follows a module's ``__getattr__`` for one name. Where a condition cannot be decided, it takes both branches.

    *users* gives the other modules that may refer to a table of this one, since a plugin registers its keys there.
    """

    def __init__(
        self,
        module: ast.Module,
        bound: dict[str, list[ast.AST]],
        getter: ast.FunctionDef,
        name: str,
        users: Callable[[str], Iterable[ast.Module]],
    ) -> None:
        self.module, self.bound, self.getter, self.name, self.users = module, bound, getter, name, users
        self.parameter = _parameter(getter)
        self.nones: set[str] = set()

    def may_return(self) -> bool:
        return bool(self.getter.decorator_list) or self.run(self.getter.body) != "raises"

    def run(self, body: list[ast.stmt]) -> str:
        """``returns`` if the statements may return, or else ``raises`` if they must raise, or else ``goes on``."""
        for statement in body:
            match statement:
                case ast.Raise():
                    return "raises"
                case ast.If():
                    truth = self.truth(statement.test)
                    branches = {True: statement.body, False: statement.orelse}
                    ends = {self.run(branch) for taken, branch in branches.items() if truth in (taken, None)}
                    if "returns" in ends or ends == {"raises"}:
                        return "returns" if "returns" in ends else "raises"
                case ast.Assign(targets=[ast.Name(id=local)]) if self.finds_nothing(statement.value):
                    if _stores(self.getter, local) == 1:
                        self.nones.add(local)
                case _ if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                    return "returns"
        return "goes on"

    def truth(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return None if (inner := self.truth(test.operand)) is None else not inner
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
                return isinstance(op, ast.Is) if self.finds_nothing(left) else None
            case ast.Compare(left=ast.Name(id=self.parameter), ops=[ast.Eq() | ast.NotEq() as op]):
                other = test.comparators[0]
                return (other.value == self.name) == isinstance(op, ast.Eq) if isinstance(other, ast.Constant) else None
            case ast.Compare(left=ast.Name(id=self.parameter), ops=[ast.In() | ast.NotIn() as op]):
                return isinstance(op, ast.NotIn) if self.lacks(test.comparators[0]) else None
        return False if self.finds_nothing(test) else None

    def finds_nothing(self, node: ast.expr) -> bool:
        """Whether *node* is ``table.get(name)``, or a variable that holds it, for a table that lacks the name."""
        match node:
            case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[ast.Name(id=self.parameter)]):
                return self.lacks(table)
            case ast.NamedExpr():
                return self.finds_nothing(node.value)
        return isinstance(node, ast.Name) and node.id in self.nones

    def lacks(self, table: ast.expr) -> bool:
        """Whether *table* certainly does not hold the name."""
        if not isinstance(table, ast.Name):  # Python calls the getter only for names that are not among the globals
            return ast.unparse(table) == "globals()" or _all_differ(_keys(table), self.name)
        statements = self.bound.get(table.id, [])
        values = [s.value if isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign) else None for s in statements]
        if not all(_all_differ(_keys(value), self.name) for value in values):
            return False
        if not values or _stores(self.module, table.id) > len(values):
            return False
        return _all_differ(_added(self.module, table.id, {table.id}), self.name) and all(
            _all_differ(_added(user, table.id, _imported_as(user, table.id)), self.name)
            for user in self.users(table.id)
        )


def _all_differ(keys: Iterable[ast.expr | None], *names: str) -> bool:
    return all(isinstance(key, ast.Constant) and key.value not in names for key in keys)


def _keys(node: ast.expr | None) -> Iterable[ast.expr | None]:
    """The keys or items of a literal. None stands for any."""
    match node:
        case ast.Dict():
            return node.keys
        case ast.List() | ast.Set() | ast.Tuple():
            return node.elts
        case ast.Call(func=ast.Name(id="frozenset" | "set" | "tuple" | "list"), args=[items]):
            return _keys(items)
    return [None]


def _imported_as(module: ast.Module, name: str) -> set[str]:
    return {
        node.asname or name for node in ast.walk(module) if isinstance(node, ast.alias) and node.name in (name, "*")
    }


def _added(module: ast.Module, table: str, aliases: set[str]) -> Iterator[ast.expr | None]:
    """The keys that *module* adds to *table*, which it may also call by *aliases*. None stands for any."""

    def is_table(node: ast.expr | None) -> bool:
        match node:
            case (
                ast.Attribute(attr=found)
                | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(found)), *_])
            ):
                return found == table
        return isinstance(node, ast.Name) and node.id in aliases

    for node in ast.walk(module):
        match node:
            case ast.Subscript(ctx=ast.Store()) if is_table(node.value):
                yield node.slice
            case ast.AugAssign() if is_table(node.target):
                yield from _keys(node.value)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _ADDERS and is_table(owner):
                if method in ("update", "extend"):
                    yield from (key for argument in node.args for key in _keys(argument))
                    yield from (ast.Constant(word.arg) if word.arg else None for word in node.keywords)
                else:
                    yield from node.args[-1:] if method == "insert" else node.args[:1]
            case ast.Call() if any(map(is_table, [*node.args, *(word.value for word in node.keywords)])):
                if not hasattr(builtins, ast.unparse(node.func)):  # the function may fill it
                    yield None
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() | ast.Return() if is_table(node.value):
                yield None  # so may whoever has it under another name
            case ast.Assign() if any(isinstance(target, ast.Attribute) and is_table(target) for target in node.targets):
                yield from _keys(node.value)
