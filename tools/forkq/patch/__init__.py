"""Patches, their files and hunks, and writing them in one canonical form."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from forkq.base.errors import ForkqError
from forkq.base.text import encode, split_lines
from forkq.base.tree import LINK, Edit, File, Tree
from forkq.patch.diff import Change, compare, find_renames
from forkq.patch.header import Header

CONTEXT = 3
NO_NEWLINE = "\\ No newline at end of file\n"
HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@", re.ASCII)


@dataclass(frozen=True)
class Hunk:
    """*old_index* and *new_index* count the lines above the hunk. Each of *lines* starts with its sign."""

    old_index: int
    new_index: int
    lines: tuple[str, ...]
    section: str = ""
    source_line: int = 0  # where its @@ line is in the patch file, from 0

    @cached_property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @cached_property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]

    @property
    def context(self) -> tuple[int, int]:
        """How many unchanged lines lead and trail."""
        signs = "".join(line[0] for line in self.lines)
        return len(signs) - len(signs.lstrip(" ")), len(signs) - len(signs.rstrip(" "))

    @property
    def numbers(self) -> str:
        return f"@@ -{_span(self.old_index, len(self.old))} +{_span(self.new_index, len(self.new))} @@"

    def reversed(self) -> "Hunk":
        lines = tuple({"+": "-", "-": "+", " ": " "}[line[0]] + line[1:] for line in self.lines)
        return replace(self, old_index=self.new_index, new_index=self.old_index, lines=lines)

    def __str__(self) -> str:
        body = (line if line.endswith("\n") else f"{line}\n{NO_NEWLINE}" for line in self.lines)
        return f"{self.numbers} {self.section}".rstrip() + "\n" + "".join(body)


@dataclass(frozen=True)
class FileDiff:
    """*old* is None for a new file and *new* for a removed one. *mode* is None when it stays."""

    old: str | None
    new: str | None
    hunks: tuple[Hunk, ...] = ()
    mode: int | None = None
    old_mode: int | None = None
    renamed: bool = False
    copy: bool = False
    binary: bool = False

    @property
    def path(self) -> str:
        return self.new or self.old or ""

    def reversed(self) -> "FileDiff":
        hunks = tuple(hunk.reversed() for hunk in self.hunks)
        return replace(self, old=self.new, new=self.old, hunks=hunks, mode=self.old_mode, old_mode=self.mode)

    def signed(self, sign: str) -> Iterator[str]:
        """The lines that it adds (``+``) or removes (``-``)."""
        return (line[1:] for hunk in self.hunks for line in hunk.lines if line[0] == sign)


@dataclass(frozen=True)
class Patch:
    """*plain* says that the series applies *text* as it is: with ``-p1``, and not reversed."""

    name: str
    text: str
    preamble: str
    files: tuple[FileDiff, ...]
    plain: bool = True

    @cached_property
    def header(self) -> Header:
        return Header.parse(self.preamble)

    def renumbered(self, files: Iterable[FileDiff]) -> str:
        """The text, changed only in its ``@@`` numbers, which become those of the moved hunks in *files*."""
        lines = split_lines(self.text)
        stated = {hunk.source_line: hunk for diff in self.files for hunk in diff.hunks}
        for hunk in (hunk for diff in files for hunk in diff.hunks):
            if hunk.numbers != stated[hunk.source_line].numbers:
                lines[hunk.source_line] = HUNK_HEADER.sub(hunk.numbers, lines[hunk.source_line], count=1)
        return "".join(lines)


def _span(index: int, size: int) -> str:
    return str(index + 1) if size == 1 else f"{index + 1 if size else index},{size}"


def edits_between(before: Tree, changes: Mapping[str, File | None]) -> list[Edit]:
    """*changes* to the tree *before* as edits, in path order, with renames found."""
    real = {path: file for path, file in sorted(changes.items()) if file != before.get(path)}
    removed = {path: before[path] for path, file in real.items() if file is None}
    renames = find_renames(removed, {path: file for path, file in real.items() if file and path not in before})
    sources = set(renames.values())
    return [
        Edit(path, before.get(renames.get(path, path)), file, renames.get(path, path))
        for path, file in real.items()
        if path not in sources
    ]


def make_hunks(old: Sequence[str], new: Sequence[str], context: int = CONTEXT) -> list[Hunk]:
    groups: list[list[Change]] = []
    for change in compare(old, new):
        if groups and change.a0 - groups[-1][-1].a1 <= 2 * context:
            groups[-1].append(change)
        else:
            groups.append([change])
    hunks = []
    for group in groups:
        start = position = max(group[0].a0 - context, 0)
        lines: list[str] = []
        for change in group:
            lines += (" " + line for line in old[position : change.a0])
            lines += ("-" + line for line in old[change.a0 : change.a1])
            lines += ("+" + line for line in new[change.b0 : change.b1])
            position = change.a1
        lines += (" " + line for line in old[position : position + context])
        hunks.append(Hunk(start, start + group[0].b0 - group[0].a0, tuple(lines), section_above(old, start)))
    return hunks


def section_above(lines: Sequence[str], index: int) -> str:
    """The heading that git puts after ``@@``: the nearest line above that starts a top-level block."""
    for position in range(min(index, len(lines)) - 1, -1, -1):
        if lines[position][0].isalpha() or lines[position][0] in "_$":
            return lines[position][:80].rstrip()
    return ""


def write_patch(preamble: str, edits: Iterable[Edit]) -> str:
    """The canonical text: git's format without ``index`` lines, whose hashes would churn."""
    if preamble and not preamble.endswith("\n"):
        preamble += "\n"
    return preamble + "".join(_write_edit(edit) for edit in edits)


def _write_edit(edit: Edit) -> str:
    before, after = edit.before, edit.after
    for file in filter(None, (before, after)):
        if file.binary or file.mode == LINK:
            raise ForkqError(
                f"{edit.path} is a {'binary file' if file.binary else 'link'}, which a patch cannot hold",
                "Leave it out. Data files can go in kernels/, which every wheel carries.",
            )
    a, b = _quote(f"a/{edit.source}"), _quote(f"b/{edit.path}")
    head = [f"diff --git {a} {b}"]
    if before and after:
        if before.mode != after.mode:
            head += [f"old mode {before.mode:o}", f"new mode {after.mode:o}"]
        if edit.source != edit.path:
            head += [f"rename from {_quote(edit.source)}", f"rename to {_quote(edit.path)}"]
    elif after:
        head.append(f"new file mode {after.mode:o}")
    elif before:
        head.append(f"deleted file mode {before.mode:o}")
        if not before.data:
            head.append("index e69de29..0000000")  # GNU patch removes an empty file only with this line
    if hunks := make_hunks(before.lines if before else [], after.lines if after else []):
        head += [f"--- {a if before else '/dev/null'}", f"+++ {b if after else '/dev/null'}"]
    return "".join(line + "\n" for line in head) + "".join(map(str, hunks))


def _quote(path: str) -> str:
    if re.fullmatch(r"[!#-\[\]-~]+", path):
        return path
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in encode(path)) + '"'
