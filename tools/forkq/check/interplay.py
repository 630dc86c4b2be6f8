"""Where leaving patches out can make the rest unsound, judged by the names in their lines.

The soundness checks take seconds on an engine, and a series may have many profiles. If the whole series is sound, a
subset needs checking only where one side mentions a name whose definition the other side changes.
"""

import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from forkq.base.text import decode, indentation
from forkq.base.tree import Edit, Tree
from forkq.check.soundness import modules_of
from forkq.check.soundness.reach import Reach
from forkq.patch.diff import compare
from forkq.queue.apply import Stack

_WORD = re.compile(r"[^\W\d]\w*")
_DEFINITION = re.compile(r"\s*(?:async )?(def|class) +(\w+)")
_TARGETS = re.compile(r"^\s*([\w.,*()\[\] ]+?)\s*(?::|=(?!=))|\b(?:as|for|del|global) ([\w, ()]+)|(\w+) *:=")
_IMPORT = re.compile(r"\s*(?:from \S+ )?import (.*)")
_ATTRIBUTE = re.compile(r"\.(\w+)(?=[\w., ]*(?::[^=]*)?=(?!=))")
_COMMON = {*keyword.kwlist, "self", "cls", "__init__"}
_ANY_NAME = "*"


@dataclass
class _Names:
    """Those in one patch's changed lines of one file. *exported* ones are bound for other files too."""

    patch: str
    path: str
    mentioned: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)
    scopes: set[str] = field(default_factory=set)

    def matter_to(self, other: "_Names") -> bool:
        names = self.exported | self.bound if self.path == other.path else self.exported
        return _ANY_NAME in names or not names.isdisjoint(other.mentioned)


class Interplay:
    def __init__(self, stack: Stack, kernels: Tree) -> None:
        self._stack, self._kernels = stack, kernels
        edits = ((step.name, edit) for step in stack.steps for edit in step.edits if edit.path.endswith(".py"))
        self._names = [_names_of(name, edit) for name, edit in edits]

    @cached_property
    def _pairs(self) -> list[tuple[_Names, _Names]]:
        """Each definer with each user of one of its names, in another patch or in the kernels that one reaches."""
        users: dict[str, list[_Names]] = {}
        for names in (*self._names, *self._reached()):
            for word in (*names.mentioned, _ANY_NAME):
                users.setdefault(word, []).append(names)
        pairs: list[tuple[_Names, _Names]] = []
        for definer in self._names:
            found = {id(user): user for word in definer.bound | definer.exported for user in users.get(word, ())}
            pairs += ((definer, user) for user in found.values() if user.patch != definer.patch)
        return [(definer, user) for definer, user in pairs if definer.matter_to(user)]

    def _reached(self) -> Iterator[_Names]:
        modules = modules_of(self._stack, self._kernels)
        reach = Reach(modules, self._stack.upstream.kernels_path)
        for step in self._stack.steps:
            for path in reach.of_step(step):
                yield _Names(step.name, path, set(_WORD.findall(decode(modules.tree[path].data))) - _COMMON)

    def suspects(self, selected: Collection[str]) -> dict[str, set[str]]:
        """For each omitted patch that may matter to the *selected* ones, the files in which that would show."""
        found: dict[str, set[str]] = {}
        for definer, user in self._pairs:
            if (definer.patch in selected) != (user.patch in selected):
                found.setdefault(user.patch if definer.patch in selected else definer.patch, set()).add(user.path)
        return found

    def neighbours(self, selected: Collection[str]) -> dict[str, set[str]]:
        """For each omitted patch, the files in which it changes the same function or class as a *selected* one."""
        taken = {(names.path, scope) for names in self._names if names.patch in selected for scope in names.scopes}
        found: dict[str, set[str]] = {}
        for names in self._names:
            if names.patch not in selected and any((names.path, scope) in taken for scope in names.scopes):
                found.setdefault(names.patch, set()).add(names.path)
        return found


def _names_of(patch: str, edit: Edit) -> _Names:
    names = _Names(patch, edit.path)
    old, new = (file.lines if file else [] for file in (edit.before, edit.after))
    if not (edit.before and edit.after) or edit.source != edit.path:
        for path in (edit.source, edit.path):
            names.exported.add(path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
    for change in compare(old, new):
        for lines, start, end in ((old, change.a0, change.a1), (new, change.b0, change.b1)):
            for index in (index for index in range(start, end) if lines[index].strip()[:1] not in ("", "#")):
                _note(names, lines, index)
        if any(line.lstrip().startswith("class ") for line in old[change.a0 : change.a1]):
            names.exported.add(_ANY_NAME)  # other bases bring other members
    for words in (names.mentioned, names.bound, names.exported):
        words -= _COMMON
    return names


def _note(names: _Names, lines: Sequence[str], index: int) -> None:
    line, headers = lines[index], list(_headers(lines, index))
    scopes = [match for header in headers if (match := _DEFINITION.match(header))]
    in_signature = bool(scopes) and not scopes[0].string.partition("#")[0].rstrip().endswith(":")
    words = set(_WORD.findall(line))
    names.mentioned |= words
    names.scopes.add(scopes[0][2] if scopes else "")
    if line.lstrip().startswith("@"):
        line = next((later for later in lines[index:] if _DEFINITION.match(later)), line)
    defined, imported = _DEFINITION.match(line), _IMPORT.match(line)
    if defined or imported:
        bound = {defined[2]} if defined else set(_WORD.findall(line.partition("import ")[2]))
    elif in_signature or (headers and _IMPORT.match(headers[0])):
        bound = words
    else:
        bound = {word for groups in _TARGETS.findall(line) for word in _WORD.findall(" ".join(groups))}
    names.bound |= bound | (words if defined else set())
    names.exported |= set(_ATTRIBUTE.findall(line)) | ({_ANY_NAME} if imported and "*" in imported[1] else set())
    if in_signature:
        names.exported |= {scope[2] for scope in scopes[: 2 if scopes[0][2] == "__init__" else 1]}
    elif not scopes or scopes[0][1] == "class":
        names.exported |= bound
        if scopes and (not defined or defined[2] == "__init__"):  # a field or a constructor changes the class's calls
            names.exported.add(scopes[0][2])


def _headers(lines: Sequence[str], index: int) -> Iterator[str]:
    """The lines that open the blocks and brackets around ``lines[index]``, the innermost first."""
    depth = len(indentation(lines[index])) + lines[index].lstrip().startswith(")")
    closed = False
    for position in range(index - 1, -1, -1):
        if not depth:
            return
        line = lines[position]
        if not line.startswith(" " * depth) and line.strip()[:1] not in ("", "#") and len(indentation(line)) < depth:
            if line.lstrip().startswith(")"):  # the end of a header that takes several lines
                closed = True
                continue
            yield f"{line.rstrip()}):" if closed else line
            depth, closed = len(indentation(line)), False
