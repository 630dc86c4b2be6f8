"""Finds models that read the head's weight after loading, in a release that a patch's own list was not written for."""

import ast
import re
from functools import cache
from pathlib import Path

import vllm

_MODEL = re.compile(r"vllm\.(models|model_executor\.models)\.\w+")
_READ = re.compile(r"(lm_|\b)head(\.weight\b(?!\.dtype|\.device|'| = )|, 'weight')")


@cache
def reads_head_weight(module: str) -> bool:
    """Whether the source of the model that `module` belongs to reads more of it than its dtype or device."""
    if not (model := _MODEL.match(module)):
        return False
    place = Path(vllm.__file__).parents[1].joinpath(*model[0].split("."))
    paths = (path for path in (place.with_suffix(".py"), *place.rglob("*.py")) if path.is_file())
    return any(_reads(path.read_text(encoding="utf-8")) for path in paths)


def _reads(source: str) -> bool:
    if not re.search(r'head\.weight|head, "weight"', source):
        return False
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return any(
        _READ.search(ast.unparse(statement))
        for function in functions
        if not function.name.startswith(("__init__", "load_weights"))
        for statement in function.body[bool(ast.get_docstring(function)) :]
    )
