"""Whether a call fits the function that it certainly reaches."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from forkq.base import syntax
from forkq.check.soundness.modules import Modules, Symbol

# Decorators that leave a function's parameters as they are.
_TRANSPARENT = re.compile(r"(\w+\.)*(staticmethod|classmethod|override|final|cache|lru_cache|no_grad|inference_mode)\b")
_DATACLASS = re.compile(r"(dataclasses\.)?dataclass(\((?!.*init=).*\))?")


@dataclass(frozen=True)
class Callable:
    path: str
    line: int
    parameters: ast.arguments
    bound: bool = False  # the first parameter is filled already
    certain: bool = True  # no decorator may have changed the parameters


def callable_of(modules: Modules, symbol: Symbol) -> Callable | None:
    node = symbol.node
    if isinstance(node, syntax.Function):
        return Callable(symbol.path, node.lineno, node.args, certain=_is_plain(modules, symbol.path, node))
    if node.decorator_list:
        return _dataclass(modules, symbol)
    if node.keywords or "__new__" in syntax.bindings(node):
        return None
    return method_of(modules, symbol, "__init__")


def method_of(modules: Modules, owner: Symbol, name: str, *, inherited: bool = False) -> Callable | None:
    """The method *name* of class *owner*, or with *inherited* of its base."""
    for depth, symbol in enumerate(_ancestry(modules, owner)):
        if symbol is None or name.encode() in _assigned(modules.tree[symbol.path].data):
            return None
        if inherited and not depth:
            continue
        if bound := syntax.bindings(symbol.node).get(name):
            node = bound[0]
            if len(bound) > 1 or not isinstance(node, syntax.Function):
                return None
            if re.search(r"property|setter", " ".join(map(ast.unparse, node.decorator_list))):
                return None
            static = any(ast.unparse(decorator) == "staticmethod" for decorator in node.decorator_list)
            return Callable(symbol.path, node.lineno, node.args, not static, _is_plain(modules, symbol.path, node))
        if symbol.node.decorator_list and name.startswith("__"):  # a decorator may write it
            return None
    return None


@lru_cache(maxsize=256)
def _assigned(source: bytes) -> set[bytes]:
    """Attributes that are set somewhere, and so may hide a method."""
    return set(re.findall(rb"\.(\w+) *(?::[^=\n]*)?=[^=]", source))


def _ancestry(modules: Modules, owner: Symbol) -> Iterator[Symbol | None]:
    """*owner* and its ancestors, while there is one base. None stands for ancestors that are not certain."""
    for _ in range(20):
        yield owner
        bases = getattr(owner.node, "bases", [])
        if not bases:
            return
        base = modules.member(modules.name_of(owner.path), bases[0].id) if isinstance(bases[0], ast.Name) else None
        if len(bases) > 1 or not isinstance(base, Symbol) or not isinstance(base.node, ast.ClassDef):
            break
        owner = base
    yield None


def _is_plain(modules: Modules, path: str, function: syntax.Function) -> bool:
    return all(
        _TRANSPARENT.match(ast.unparse(decorator)) or _keeps_parameters(modules, path, decorator)
        for decorator in function.decorator_list
    )


def _keeps_parameters(modules: Modules, path: str, decorator: ast.expr) -> bool:
    """Whether *decorator* returns the function itself, or a wrapper that passes its arguments on untouched."""
    name = decorator.func if isinstance(decorator, ast.Call) else decorator
    symbol = modules.member(modules.name_of(path), name.id) if isinstance(name, ast.Name) else None
    node: ast.AST | None = symbol.node if isinstance(symbol, Symbol) else None
    if isinstance(decorator, ast.Call) and isinstance(node, ast.FunctionDef):
        node = _returned(node)
    if not isinstance(node, ast.FunctionDef) or not node.args.args:
        return False
    function, wrapper = node.args.args[0].arg, _returned(node)
    if not isinstance(wrapper, syntax.Function):
        return isinstance(wrapper, ast.arg) and wrapper.arg == function
    parameters, body = wrapper.args, "\n".join(map(ast.unparse, wrapper.body))
    if not (parameters.vararg and parameters.kwarg) or parameters.args or parameters.kwonlyargs:
        return False
    args, kwargs = parameters.vararg.arg, parameters.kwarg.arg
    rest = body.replace(f"{function}(*{args}, **{kwargs})", "")
    return rest != body and not re.search(rf"\b({args}|{kwargs})\b", rest)


def _returned(function: ast.FunctionDef) -> ast.AST | None:
    """The one parameter or inner definition that *function* returns on every path."""
    returns = [node for node in syntax.statements(function.body) if isinstance(node, ast.Return)]
    names = {ast.unparse(node.value) if node.value else "" for node in returns}
    bound = syntax.bindings(function).get(names.pop(), []) if len(names) == 1 else []
    return bound[0] if len(bound) == 1 else None


def _dataclass(modules: Modules, owner: Symbol) -> Callable | None:
    """The constructor of a dataclass. It accepts the names of the fields; all are treated as optional."""
    names: list[str] = []
    for symbol in _ancestry(modules, owner):
        if symbol is None or {"__init__", "__new__"} & syntax.bindings(symbol.node).keys():
            return None
        if not all(_DATACLASS.fullmatch(ast.unparse(decorator)) for decorator in symbol.node.decorator_list):
            return None
        fields = (s.target for s in syntax.statements(symbol.node.body) if isinstance(s, ast.AnnAssign))
        names += (field.id for field in fields if isinstance(field, ast.Name))
    optional: list[ast.expr | None] = [ast.Constant(None)] * len(names)
    parameters = ast.arguments([], [], ast.arg("args"), [ast.arg(name) for name in names], optional, None, [])
    return Callable(owner.path, owner.node.lineno, parameters)


def misfit(call: ast.Call, callee: Callable) -> str | None:
    """Why *call* would raise TypeError, if it certainly would."""
    parameters = callee.parameters
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    required = positional[callee.bound : len(positional) - len(parameters.defaults)]
    positional = positional[callee.bound :]
    keyword_only = dict(
        zip((parameter.arg for parameter in parameters.kwonlyargs), parameters.kw_defaults, strict=True)
    )
    by_name = {*positional, *keyword_only} - {parameter.arg for parameter in parameters.posonlyargs}
    given = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
    for keyword in keywords:
        if keyword not in by_name and not parameters.kwarg:
            return f"it takes no argument `{keyword}`"
        if keyword in by_name and keyword in positional[:given]:
            return f"`{keyword}` is given twice"
    if given > len(positional) and not parameters.vararg:
        return f"it takes {len(positional)} positional arguments, not {given}"
    if given < len(call.args) or len(keywords) < len(call.keywords):
        return None
    needed = [*required[given:], *(name for name, default in keyword_only.items() if default is None)]
    return next((f"the argument `{name}` is missing" for name in needed if name not in keywords), None)


def incompatible_members(before: bytes, after: bytes) -> Iterator[tuple[str, str]]:
    """Class and name of each member that the file *after* lacks, or that takes less or needs more than *before*."""
    old, new = syntax.interface(before), syntax.interface(after)
    for name, node in old.items():
        if isinstance(node, ast.ClassDef) and name in new:
            members = syntax.bindings(new[name])
            for member, statements in syntax.bindings(node).items():
                if member not in members or not _accepts_calls_of(members[member][-1], statements[-1]):
                    yield node.name, member


def _accepts_calls_of(new: ast.AST, old: ast.AST) -> bool:
    if not (isinstance(new, syntax.Function) and isinstance(old, syntax.Function)):
        return True
    (old_names, old_needed), (new_names, new_needed) = _parameters(old.args), _parameters(new.args)
    return old_names <= new_names and new_needed <= old_needed


def _parameters(parameters: ast.arguments) -> tuple[set[str], int]:
    """Their names, and how many have no default."""
    names = {parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs)}
    return names, len(names) - len(parameters.defaults) - len(list(filter(None, parameters.kw_defaults)))
