"""Where leaving patches out can make the rest unsound, judged by the names in their lines.

The soundness checks take seconds on an engine, and a series may have many profiles. If the whole series is sound, a
subset needs checking only where one side mentions a name whose definition the other side changes.
"""

import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from forkq.base.text import decode, encode, indentation
from forkq.base.tree import Edit, File, Tree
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


@dataclass
class _Names:
    """Those in one patch's changed lines of one file, whose whole text is *source*.

    What it binds matters in the *functions* that it changes. What it exports matters everywhere, its *variables*
    (imports too) where the module is named, and the *classes* whose bases it changes where they are named.
    """

    patch: str
    path: str
    source: bytes
    added: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    scopes: set[str] = field(default_factory=set)  # the innermost function or class of each line

    def matter_to(self, other: "_Names", words: set[str]) -> bool:
        """Whether *words* of *other* may mean something that this patch defines."""
        same_file = self.path == other.path
        return (
            not self.exported.isdisjoint(words)
            or (same_file and not self.functions.isdisjoint(other.functions) and not self.bound.isdisjoint(words))
            or (not self.variables.isdisjoint(words) and (same_file or encode(_module(self.path)) in other.source))
            or any(encode(name) in other.source for name in self.classes)
        )


class Interplay:
    def __init__(self, stack: Stack, kernels: Tree) -> None:
        self._stack, self._kernels = stack, kernels
        edits = ((step.name, edit) for step in stack.steps for edit in step.edits if edit.path.endswith(".py"))
        self._names = [_names_of(name, edit) for name, edit in edits]

    @cached_property
    def _links(self) -> set[tuple[str, str, str]]:
        """Each patch that may be unsound without another, that other, and the file in which it would show."""
        users: dict[str, list[_Names]] = {}
        everyone = [*self._names, *self._reached()]
        for names in everyone:
            for word in names.added | names.removed:
                users.setdefault(word, []).append(names)
        links = set()
        for definer in self._names:
            found = {id(user): user for word in definer.bound | definer.exported for user in users.get(word, ())}
            for user in everyone if definer.classes else found.values():
                if definer.matter_to(user, user.added):
                    links.add((user.patch, definer.patch, user.path))
                # Without that patch, the lines that it removed are back, and the names that it binds are gone.
                if (words := user.removed | user.bound) and definer.removed and definer.matter_to(user, words):
                    links.add((definer.patch, user.patch, user.path))
        return links

    def _reached(self) -> Iterator[_Names]:
        modules = modules_of(self._stack, self._kernels)
        reach = Reach(modules, self._stack.upstream.kernels_path)
        for step in self._stack.steps:
            for path in reach.of_step(step):
                source = modules.tree[path].data
                yield _Names(step.name, path, source, added=set(_WORD.findall(decode(source))) - _COMMON)

    def suspects(self, selected: Collection[str]) -> dict[str, set[str]]:
        """For each omitted patch that may matter to the *selected* ones, the files in which that would show."""
        found: dict[str, set[str]] = {}
        for patch, other, path in sorted(self._links):
            if patch in selected and other not in selected:
                found.setdefault(other, set()).add(path)
        return found

    def neighbours(self, selected: Collection[str]) -> dict[str, set[str]]:
        """For each omitted patch, the files in which it changes the same function or class as a *selected* one."""
        taken = {(names.path, scope) for names in self._names if names.patch in selected for scope in names.scopes}
        found: dict[str, set[str]] = {}
        for names in self._names:
            if names.patch not in selected and any((names.path, scope) in taken for scope in names.scopes):
                found.setdefault(names.patch, set()).add(names.path)
        return found


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]


def _names_of(patch: str, edit: Edit) -> _Names:
    before, after = edit.before or File(b""), edit.after or File(b"")
    names = _Names(patch, edit.path, after.data or before.data)
    if not (edit.before and edit.after) or edit.source != edit.path:
        names.exported |= {_module(edit.source), _module(edit.path)}
    for change in compare(before.lines, after.lines):
        sides = ((before.lines, change.a0, change.a1, names.removed), (after.lines, change.b0, change.b1, names.added))
        for lines, start, end, words in sides:
            for index in (index for index in range(start, end) if lines[index].strip()[:1] not in ("", "#")):
                words.update(_WORD.findall(lines[index]))
                _note(names, lines, index)
        headers = filter(None, map(_DEFINITION.match, before.lines[change.a0 : change.a1]))
        names.classes |= {header[2] for header in headers if header[1] == "class"}
    for words in (names.bound, names.exported, names.variables):
        words -= _COMMON
    return names


def _note(names: _Names, lines: Sequence[str], index: int) -> None:
    """Add to *names* what the changed line ``lines[index]`` binds."""
    line, headers = lines[index], list(_headers(lines, index))
    scopes = [match for header in headers if (match := _DEFINITION.match(header))]
    in_signature = bool(scopes) and not scopes[0].string.partition("#")[0].rstrip().endswith(":")
    words = set(_WORD.findall(line))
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
    names.functions |= {match[2] for match in (*scopes, defined) if match and match[1] == "def"}
    names.bound |= bound | (words if defined else set())
    names.exported |= set(_ATTRIBUTE.findall(line))
    if imported and "*" in imported[1]:
        bound = set(_WORD.findall(decode(names.source)))
        names.bound |= bound
    if in_signature:
        names.exported |= {scope[2] for scope in scopes[: 2 if scopes[0][2] == "__init__" else 1]}
    elif not scopes and not defined:
        names.variables |= bound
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
