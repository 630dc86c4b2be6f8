"""Finds the models whose own code uses the head's weight, which must then stay in memory."""

import ast
import inspect
from functools import cache
from pathlib import Path

from torch import nn


def weight_reader(model: nn.Module) -> str | None:
    """The name of a class in ``model`` that may read the weight of an lm_head."""
    for cls in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__):
        if cls.__name__.removesuffix("Pooler") not in ("", cls.__name__):  # a pooler of its own may be given it
            return cls.__name__
        if not issubclass(cls, nn.Module) or cls.__module__.startswith(("torch.", "sglang.srt.layers.")):
            continue
        foreign = hasattr(cls, "load_weights") and not cls.__module__.startswith("sglang.")
        if foreign or (cls.__module__.startswith("sglang.") and file_reads_weight(inspect.getfile(cls))):
            return cls.__name__
    return None


@cache
def file_reads_weight(path: str) -> bool:
    source = Path(path).read_bytes()
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return any(map(_function_reads, functions))


def _function_reads(function: ast.FunctionDef) -> bool:
    """Handing the weight to a drafter, a pooler or its loader, and asking for its dtype or device, do not read it."""
    shares = function.name.endswith("_head") and function.name.startswith(("get_", "set_"))
    poolers = (n for n in ast.walk(function) if isinstance(n, ast.Call) and _callee(n).endswith("Pooler"))
    for parent in set(ast.walk(function)).difference(*map(ast.walk, poolers)):
        for node in ast.iter_child_nodes(parent):
            if not (_is_weight(node) or (shares and isinstance(node, ast.Name) and node.id == "head")):
                continue
            described = isinstance(parent, ast.Attribute) and parent.attr in ("dtype", "device")
            handed = shares and isinstance(parent, ast.Assign | ast.Return | ast.Tuple | ast.IfExp | ast.Compare)
            forwarded = _callee(parent) == "weight_loader" or (shares and _callee(parent) == function.name)
            if not (described or handed or forwarded):
                return True
    return False


def _is_weight(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == "weight" and isinstance(node.ctx, ast.Load) and ast.unparse(node.value).endswith("head")
    return _callee(node) == "getattr" and "head, 'weight'" in ast.unparse(node)


def _callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")
