"""Which files of ``kernels/`` a patch reaches: those that it imports, and those that they import in turn."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from forkq.base import syntax
from forkq.base.text import encode
from forkq.base.tree import File
from forkq.check.soundness.modules import Modules
from forkq.patch.diff import compare
from forkq.queue.apply import Stack, Step
from forkq.upstream import KERNELS

# A module's name as lazy registries and `import_module` spell it: `a.b`, `a.b.Class`, `a.b:Class` or `.b`.
_DOTTED_NAME = re.compile(r"(\.*)(\w+(?:\.\w+)*)(?::[\w.]+)?")


class Reach:
    """Follows imports into the kernels of *modules*, which lie in the folder *kernels_path*.

    Results map the path of each file reached to the number of imports that lead to it from the patch.
    """

    def __init__(self, modules: Modules, kernels_path: str) -> None:
        self._modules = modules
        self._folder = f"{kernels_path}/"

    def of_stack(self, stack: Stack) -> dict[str, int]:
        """What the patched tree reaches. An import that a later patch removes does not count."""
        files = ((path, file) for path, file in stack.tree.changes.items() if file)
        return self._follow(target for path, file in files for _, target in self._imports(path, file))

    def of_step(self, step: Step) -> dict[str, int]:
        """What the lines that one patch adds reach."""
        targets: list[str] = []
        for edit in step.edits:
            if edit.after and (imports := list(self._imports(edit.path, edit.after))):
                changes = compare(edit.before.lines if edit.before else [], edit.after.lines)
                targets += (target for line, target in imports if any(c.b0 < line <= c.b1 for c in changes))
        return self._follow(targets)

    def _follow(self, targets: Iterable[str]) -> dict[str, int]:
        distances = dict.fromkeys(targets, 1)
        pending = list(distances)
        for path in pending:  # breadth first: the list grows
            for _, target in self._imports(path, self._modules.tree[path]):
                if target not in distances:
                    distances[target] = distances[path] + 1
                    pending.append(target)
        return distances

    def _imports(self, path: str, file: File) -> Iterator[tuple[int, str]]:
        """Each file of the kernels that importing from *file* runs, the packages above included, with the line."""
        if not path.endswith(".py") or not (path.startswith(self._folder) or encode(KERNELS) in file.data):
            return
        package = path.removeprefix(self._modules.prefix).split("/")
        for line, level, name in _named_modules(file.data):
            parts = [*(package[:-level] if level else ()), *name.split(".")]
            for length in range(1, len(parts) + 1) if KERNELS in parts else ():
                source = self._modules.source(".".join(parts[:length]))
                if source and source.startswith(self._folder):
                    yield line, source


@lru_cache(maxsize=256)
def _named_modules(source: bytes) -> list[tuple[int, int, str]]:
    """Line, number of leading dots and dotted name of everything in *source* that may name a module."""
    module = syntax.parse(source)
    found = []
    for node in ast.walk(module) if module else ():
        if isinstance(node, ast.Import):
            found += [(alias.lineno, 0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                found += [(line, node.level, name) for line in {node.lineno, alias.lineno}]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
            match = _DOTTED_NAME.fullmatch(node.value)
            found += [(node.lineno, len(match[1]), match[2])] if match else []
    return found
