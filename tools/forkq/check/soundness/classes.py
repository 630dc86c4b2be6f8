"""The class hierarchy of a tree, to tell whether an object may have more than its declared class shows.

Classes are known by their bare names. Two classes of one name count as one, which can only add doubt.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache

from forkq.base import limits, syntax
from forkq.base.text import decode, encode
from forkq.check.soundness.modules import Modules

_CLASS = re.compile(rb"class (\w+)(?:\[[^]]*\])?(?:\(([^)]*)\))?:")
_PLAIN_BASES = {"object", "ABC", "Generic", "NamedTuple", "Enum", "IntEnum", "StrEnum", "Flag", "IntFlag", "str", "int"}
_COMPUTED_ATTRIBUTES = r"setattr(__)?\((self|cls), *[^\"' ]|(self\.__dict__|vars\(self\))(\.update|\[)|def __getattr"


class Classes:
    """The classes under the folder *package*. Tests and examples beside it are full of stand-ins, and do not count."""

    def __init__(self, modules: Modules, package: str) -> None:
        self._modules = modules
        self._sources = {path: data for path, data in modules.sources.items() if path.startswith(f"{package}/")}
        self._set_from_outside: dict[str, bool] = {}
        self.paths: dict[str, list[str]] = defaultdict(list)
        self._bases: dict[str, set[str]] = defaultdict(set)
        for path, data in self._sources.items():
            for name, bases in _classes_in(data):
                self.paths[name].append(path)
                self._bases[name].update(bases)

    @cached_property
    def _subclasses(self) -> dict[str, set[str]]:
        subclasses = defaultdict(set)
        for name, bases in self._bases.items():
            for base in bases:
                subclasses[base].add(name)
        return subclasses

    def ancestors(self, names: Iterable[str]) -> set[str]:
        return _closure(names, self._bases.get)

    def relatives(self, name: str) -> set[str]:
        """The classes whose members an instance of *name* may have: its subclasses, and all their bases."""
        return self.ancestors(_closure([name], self._subclasses.get))

    def certainly_lacks(self, owner: str, member: str) -> bool:
        """Whether no instance of *owner*, for which the type checker finds no *member*, can have one."""
        relatives = self.relatives(owner)
        foreign_mixins = relatives - self.ancestors([owner]) - self.paths.keys() - _PLAIN_BASES
        if foreign_mixins or "Protocol" in self._bases[owner] or "Module" in relatives:
            return False
        if self._is_set_from_outside(member):
            return False
        pattern = re.compile(rf"\b(def|class) {member}\b|(^ *|self\.){member} *[:=,]|[\"']{member}[\"']", re.MULTILINE)
        return not any(
            pattern.search(text) or re.search(_COMPUTED_ATTRIBUTES, text) or self._has_foreign_decorator(path, node)
            for path, node, text in self._definitions(relatives)
        )

    def may_be_registered(self, owner: str, member: str) -> bool:
        """Whether *owner* is a torch module, and some code adds a *member* to objects, as quantization methods do."""
        return "Module" in self.ancestors([owner]) and self._is_set_from_outside(member)

    def is_only_definition(self, owner: str, method: str) -> bool:
        """Whether every instance of *owner* runs the *method* that the type checker found."""
        others = self.relatives(owner) - self.ancestors([owner])
        overridden = any(method in syntax.bindings(node) for _, node, _ in self._definitions(others))
        return not (overridden or "Protocol" in self._bases[owner] or self._is_set_from_outside(method))

    def has_known_constructor(self, name: str) -> bool:
        """False if a decorator from another package may write the constructor."""
        return not any(
            node.decorator_list and "__init__" not in syntax.bindings(node) and self._has_foreign_decorator(path, node)
            for path, node, _ in self._definitions(self.ancestors([name]))
        )

    def _definitions(self, names: Iterable[str]) -> Iterator[tuple[str, ast.ClassDef, str]]:
        for name in names:
            for path in self.paths.get(name, ()):
                file, module = self._modules.tree[path], self._modules.parsed(path)
                for _, node in syntax.definitions(module) if module else ():
                    if isinstance(node, ast.ClassDef) and node.name == name:
                        yield path, node, "".join(file.lines[node.lineno - 1 : node.end_lineno])

    def _is_set_from_outside(self, member: str) -> bool:
        if member not in self._set_from_outside:
            word = encode(member)
            assigned = re.compile(rb"\.%s(?<!\bself\.%s) *(:[^=\n]+)?=[^=]" % (word, word))
            by_name = re.compile(rb"(setattr(__)?\([^,]+,|register_(parameter|buffer)\()\s*[\"']%s[\"']" % word)
            mentions = (data for data in self._sources.values() if word in data)
            self._set_from_outside[member] = any(assigned.search(data) or by_name.search(data) for data in mentions)
        return self._set_from_outside[member]

    def _has_foreign_decorator(self, path: str, node: ast.ClassDef) -> bool:
        for decorator in node.decorator_list:
            root = re.split(r"\W", ast.unparse(decorator))[0]
            for statement in self._modules.bindings(path).get(root, ()):
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    module = self._modules.absolute(path, statement) if isinstance(statement, ast.ImportFrom) else root
                    if not self._modules.owns(module) and module.partition(".")[0] not in sys.stdlib_module_names:
                        return True
        return False


@lru_cache(maxsize=limits.CACHED_SOURCES)
def _classes_in(data: bytes) -> list[tuple[str, list[str]]]:
    """Each class with its bases."""
    return [
        (decode(name), re.findall(r"\w+", re.sub(r"#.*|\[.*\]|\w+ *=[^,]*|\w+\.", "", decode(bases))))
        for name, bases in _CLASS.findall(data)
    ]


def _closure(names: Iterable[str], neighbours: Callable[[str], set[str] | None]) -> set[str]:
    found = set(names)
    pending = list(found)
    while pending:
        new = (neighbours(pending.pop()) or set()) - found
        found |= new
        pending += new
    return found
