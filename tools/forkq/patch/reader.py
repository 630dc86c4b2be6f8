"""The strict patch reader. ``importer`` repairs what people paste before it comes here."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem
from forkq.base.text import decode, decode_saved, encode, saved_encoding, split_lines
from forkq.base.tree import git_mode, is_inside
from forkq.patch import HUNK_HEADER, FileDiff, Hunk, Patch

EXTENDED_HEADER = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|rename from|rename to|copy from|copy to"
    r"|similarity index|dissimilarity index|index|Binary files|GIT binary patch) ?(.*)\n?"
)
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_EPOCH = re.compile(
    r"(1970-01-01|1969-12-31) \d\d:\d[05]:00(\.0+)?( |$)|(Thu Jan +1|Wed Dec 31) \d\d:\d[05]:00 19(70|69)"
)
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_IMPORT_HINT = "Take it out of the series and bring it back with `forkq import`, which repairs this."


def read_patch(name: str, data: bytes, strip: int = 1, reverse: bool = False) -> Patch:
    """Read a patch of a series. Raises with every problem that it has."""
    data = decompress(name, data)
    if encoding := saved_encoding(data):
        cause = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is saved as {encoding.upper()}"
        raise _refusal(name, [Problem(f"the file {cause}", name, hint=f"Save it as plain UTF-8. Or: {_IMPORT_HINT}")])
    text = decode_saved(data, name)
    if re.search(r"^(diff --git .*|@@ -\d.* @@.*)\r$", text, re.MULTILINE):
        hint = "Convert it to LF, and put `*.patch -text` in .gitattributes so that git leaves it alone."
        raise _refusal(name, [Problem("the file has CRLF (Windows) line endings", name, hint=hint)])
    patch = parse(name, text)
    problems = []
    files = []
    for diff in patch.files:
        old, new = (_strip(path, strip) for path in (diff.old, diff.new))
        if old is not None and new is not None and not (diff.renamed or diff.copy):
            old = new  # as in `diff -u x.py.orig x.py`
        for path, written in ((old, diff.old), (new, diff.new)):
            if path == "":
                problems.append(Problem(f"-p{strip} leaves nothing of this path", name, written, hint=_IMPORT_HINT))
            elif path is not None and not is_inside(path):
                hint = "Paths must be relative to upstream's repository, without `..`."
                problems.append(Problem("the path lies outside the tree", name, path, hint=hint))
        stripped = replace(diff, old=old, new=new)
        files.append(stripped.reversed() if reverse else stripped)
    if problems:
        raise _refusal(name, list(dict.fromkeys(problems)))
    return replace(patch, files=in_applying_order(files), plain=strip == 1 and not reverse)


def decompress(name: str, data: bytes) -> bytes:
    """*data*, unpacked if it is compressed in one of the ways that quilt reads."""
    opener = next((opener for magic, opener in _COMPRESSED.items() if data.startswith(magic)), None)
    if opener is None:
        return data
    try:
        with opener(io.BytesIO(data)) as stream:
            return limits.read_stream(name, stream, limits.PATCH_BYTES)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ForkqError(f"{name} is a damaged compressed file: {error}", "Get it again.") from None


def in_applying_order(files: Sequence[FileDiff]) -> tuple[FileDiff, ...]:
    """*files* in an order in which one can be applied after the other.

    git sorts them by path, but means every copy to start from the unpatched file, and every removal to make room for
    new files. A diff of a path that an earlier one has written, as in diffs joined with ``cat``, stays behind it.
    """
    written: set[str | None] = set()
    created: set[str | None] = set()
    ranks = []
    for diff in files:
        if diff.copy:
            ranks.append(2 if diff.old in created else 0)
        else:
            ranks.append(1 if (diff.new is None or diff.renamed) and diff.old not in written else 2)
        written.add(diff.new)
        created.add(diff.new if diff.new != diff.old else None)
    return tuple(diff for _, diff in sorted(zip(ranks, files, strict=True), key=lambda pair: pair[0]))


def parse(name: str, text: str) -> Patch:
    """Split *text* into preamble and file diffs, with the paths as written."""
    return _Parser(name, text).patch()


def starts_file(lines: list[str], index: int) -> bool:
    """Whether a file's diff starts at *index*. A line of prose that begins with ``---`` or ``+++`` does not."""
    if lines[index].startswith("diff --git "):
        return True
    signs = [line[:4] for line in lines[index : index + 3]]
    return signs[:2] == ["--- ", "+++ "] and len(signs) == 3 and signs[2].startswith("@@")


def _strip(path: str | None, components: int) -> str | None:
    return None if path is None else "/".join(re.split("/+", path)[components:])


def _refusal(name: str, problems: list[Problem]) -> ForkqError:
    return ForkqError(f"{name} is not a valid patch", problems=problems)


def _unquote(path: str) -> str:
    if not re.fullmatch(_QUOTED, path):
        return path
    try:
        return decode(codecs.escape_decode(re.sub(rb'\\([^0-7abtnvfr"\\])', rb"\1", encode(path[1:-1])))[0])
    except ValueError:
        return path


def _marked_path(line: str, *, empty: bool) -> str | None:
    """The path of a ``---`` or ``+++`` line; None when it says that there is no file.

    ``diff -N`` dates a missing file to 1970. Reproducible images give real files that date too, so it counts only if
    that side of the diff is *empty*.
    """
    path, _, stamp = re.sub(r" +(?=\d{4}-\d\d-\d\d \d\d:)", "\t", line[4:].rstrip("\n"), count=1).partition("\t")
    absent = path.strip() == "/dev/null" or (empty and _EPOCH.match(stamp))
    return None if absent else _unquote(path.strip())


def _git_paths(line: str) -> tuple[str, str]:
    """The two paths of a ``diff --git`` line, which may both hold spaces."""
    both = line.removeprefix("diff --git ").strip()
    if match := re.fullmatch(rf'({_QUOTED}|[^"]+) ({_QUOTED})|({_QUOTED}) (.+)', both):
        return _unquote(match[1] or match[3]), _unquote(match[2] or match[4])
    middle = len(both) // 2
    if both[middle : middle + 1] != " ":
        middle = both.find(" b/") if " b/" in both else both.find(" ")
    return both[:middle], both[middle + 1 :]


class _Parser:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.lines = split_lines(text)
        self.index = 0
        self.problems: list[Problem] = []

    def peek(self) -> str:
        return self.lines[self.index] if self.index < len(self.lines) else ""

    def patch(self) -> Patch:
        files: list[FileDiff] = []
        preamble = ""
        while line := self.peek():
            if starts_file(self.lines, self.index):
                preamble = preamble if files else "".join(self.lines[: self.index])
                files.append(self.file())
                continue
            if line.startswith("@@ -"):
                self.fail(f"line {self.index + 1} starts a hunk that belongs to no file", None, None)
            self.index += 1
        if not files and not self.problems:
            html = re.match(r"\s*<(!doctype|html|\?xml)", self.text, re.IGNORECASE)
            cause = "is empty" if not self.text.strip() else "is a web page, not a diff" if html else "holds no diff"
            hint = "Download the raw patch again." if html else "A patch is a unified diff, as `git diff` writes it."
            self.problems.append(Problem(f"the file {cause}", self.name, hint=hint))
        if self.problems:
            raise _refusal(self.name, self.problems)
        return Patch(self.name, self.text, preamble, tuple(files))

    def fail(self, message: str, path: str | None, hunk: int | None, hint: str = _IMPORT_HINT) -> None:
        path = path and path.removeprefix("a/").removeprefix("b/")
        self.problems.append(Problem(message, self.name, path, hunk, hint=hint))

    def file(self) -> FileDiff:
        diff = self.git_header() if self.peek().startswith("diff --git ") else FileDiff("", "")
        marked = [line[:4] for line in self.lines[self.index : self.index + 2]] == ["--- ", "+++ "]
        if marked:
            numbers = "".join(self.lines[self.index + 2 : self.index + 3])
            old = _marked_path(self.lines[self.index], empty=numbers.startswith("@@ -0,0 "))
            new = _marked_path(self.lines[self.index + 1], empty=" +0,0 @@" in numbers)
            diff = replace(diff, old=None if diff.old is None else old, new=None if diff.new is None else new)
            self.index += 2
        hunks: list[Hunk] = []
        before = len(self.problems)
        number = 0
        while self.peek().startswith("@@"):
            number += 1
            if hunk := self.hunk(diff.path, number):
                hunks.append(hunk)
        says_nothing = not (diff.old is None or diff.new is None or diff.mode or diff.renamed or diff.copy)
        if not diff.path:
            self.fail(f"the diff above line {self.index + 1} names no file", None, None, "Correct its header.")
        elif not hunks and len(self.problems) == before and not diff.binary and (marked or says_nothing):
            self.fail("the diff is cut off: it has no hunk", diff.path, None, "Get the whole patch again.")
        return replace(diff, hunks=tuple(hunks))

    def git_header(self) -> FileDiff:
        diff = FileDiff(*_git_paths(self.peek()))
        self.index += 1
        while match := EXTENDED_HEADER.fullmatch(self.peek()):
            key, value = match[1], match[2].strip()
            mode = git_mode(int(value, 8)) if re.fullmatch("[0-7]{6}", value) else None
            if key in ("new file mode", "new mode"):
                diff = replace(diff, mode=mode, old=diff.old if key == "new mode" else None)
            elif key in ("deleted file mode", "old mode"):
                diff = replace(diff, old_mode=mode, new=diff.new if key == "old mode" else None)
            elif key in ("rename from", "copy from"):
                diff = replace(diff, renamed=key == "rename from", copy=key == "copy from")
            elif key in ("Binary files", "GIT binary patch"):
                diff = replace(diff, binary=True)
            self.index += 1
        return diff

    def hunk(self, path: str, number: int) -> Hunk | None:
        source_line = self.index
        match = HUNK_HEADER.match(self.peek())
        self.index += 1
        if not match:
            self.fail(f"line {source_line + 1} is not a valid @@ line", path, number)
            self.skip_body()
            return None
        old_size, new_size = int(match[2] or 1), int(match[4] or 1)
        body: list[str] = []
        old = new = 0
        while (line := self.peek()) and (old < old_size or new < new_size or line[0] == "\\"):
            if line[0] == "\\" and body:
                body[-1] = body[-1].removesuffix("\n")
            elif line[0] in " +-\n" and line.endswith("\n"):
                body.append(" \n" if line == "\n" else line)
                old, new = old + (line[0] != "+"), new + (line[0] != "-")
            else:
                break
            self.index += 1
        more_old, more_new = self.skip_body()
        found = (old + more_old, new + more_new)
        if found != (old_size, new_size) or more_old or more_new:
            cut_off = not self.peek() and found[0] <= old_size and found[1] <= new_size
            cause = "the patch is cut off, or its counts are wrong" if cut_off else "wrong line counts"
            sizes = f"the @@ line says {old_size} old and {new_size} new lines, the hunk has {found[0]} and {found[1]}"
            if found == (old_size, new_size):
                cause, sizes = "the patch is cut off", "its last line has no line feed"
            self.fail(f"{cause}: {sizes}", path, number, "Get the whole patch again." if cut_off else _IMPORT_HINT)
            return None
        old_index, new_index = int(match[1]) - bool(old_size), int(match[3]) - bool(new_size)
        hunk = Hunk(old_index, new_index, tuple(body), self.lines[source_line][match.end() :].strip(), source_line)
        if (
            any(not line.endswith("\n") for side in (hunk.old, hunk.new) for line in side[:-1])
            or "" in hunk.old + hunk.new
        ):
            self.fail("a `\\ No newline` marker follows a line that is not a file's last", path, number, "Remove it.")
        elif all(line[0] == " " for line in body):
            self.fail("the hunk changes nothing", path, number)
        return hunk

    def skip_body(self) -> tuple[int, int]:
        """Skip and count the hunk lines beyond the counts of the @@ line. Other tools drop them in silence."""
        old = new = blank = 0
        while (line := self.peek()) and line[0] in " +-\\\n" and not starts_file(self.lines, self.index):
            if line == "-- \n":  # a mail's signature
                break
            if line == "\n":
                blank += 1
            elif line[0] != "\\":
                old, new, blank = old + blank + (line[0] != "+"), new + blank + (line[0] != "-"), 0
            self.index += 1
        return old, new
