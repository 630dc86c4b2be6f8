"""From the text of one commit to file diffs with the repository's paths."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from forkq.base.errors import ForkqError
from forkq.base.tree import File
from forkq.importer.messages import split_quoted
from forkq.importer.paths import resolve_paths
from forkq.importer.recount import recount
from forkq.importer.transport import unwrap, without_fences
from forkq.patch import FileDiff, Patch
from forkq.patch.reader import parse
from forkq.queue.apply import Stack

_ONLY_IN = re.compile(r"^Only in (.+?)/?: (.+)$", re.MULTILINE)
_DIFFERS = re.compile(
    r"^(?:(?:Binary files|Files|Symbolic links) (.+) and (.+) differ|File (.+) is a .* while file (.+) is a .*)$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Parsed:
    """One commit's diff.

    *contentless* lists the paths that ``diff -r`` only mentions. *shortfall* is how many old and new lines the last
    hunk of the file diff *last* lacked where the text ended.
    """

    patch: Patch
    contentless: list[str]
    last: FileDiff
    shortfall: tuple[int, int]

    @property
    def base_blobs(self) -> list[str]:
        """The abbreviated git ids of the files that the diff was made from."""
        return re.findall(r"^index ([0-9a-f]{7,})\.\.", self.patch.text, re.MULTILINE)

    def was_made_from(self, file: File) -> bool:
        blob = b"blob %d\0%b" % (len(file.data), file.data)
        digests = [hashlib.new(kind, blob, usedforsecurity=False).hexdigest() for kind in ("sha1", "sha256")]
        return any(digest.startswith(tuple(self.base_blobs)) for digest in digests)


def parse_commit(name: str, message: str, stack: Stack, notes: list[str], *, repair: bool) -> Parsed | None:
    """Read *message* as it is, which gives None unless it is a valid diff; or *repair* what copying did to it."""
    quoted, text = split_quoted(message)
    if quoted:
        notes.append("took the diff that the message quotes for part of the message")
    if re.search(r"^diff --(cc|combined) ", text, re.MULTILINE):
        raise ForkqError(f"{name} is the combined diff of a merge", "Make it again with `git diff MERGE^ MERGE`.")
    patch, shortfall = _repaired(name, text, notes) if repair else (_as_it_is(name, text, notes), (0, 0))
    if patch is None:
        return None
    files = resolve_paths(name, [*patch.files, *_mentioned(patch.text)], stack.upstream, stack.tree, notes)
    files, mentioned = files[: len(patch.files)], files[len(patch.files) :]
    patch = replace(patch, preamble=quoted + patch.preamble, files=tuple(files))
    return Parsed(patch, [diff.path for diff in mentioned], files[-1], shortfall)


def _as_it_is(name: str, text: str, notes: list[str]) -> Patch | None:
    try:
        patch = parse(name, text)
    except ForkqError:
        return None
    body = text[len(patch.preamble) :]
    in_hunks = [line for diff in patch.files for hunk in diff.hunks for line in hunk.lines]
    signed = re.findall(r"^[-+]", re.sub(r"(?m)^--- .*\n\+\+\+ .*\n(?=@@)|^-- \n\d.*\s*\Z", "", body), re.MULTILINE)
    if len(signed) != sum(line[0] != " " for line in in_hunks) or not re.search(
        "^(@@|diff) ", without_fences(text), re.M
    ):
        return None  # there are changed lines outside the hunks, or it stands in a Markdown code block
    if in_hunks.count(" \n") > len(re.findall(r"^ $", body, re.MULTILINE)):
        notes.append("restored the space of blank context lines")
    return patch


def _repaired(name: str, text: str, notes: list[str]) -> tuple[Patch, tuple[int, int]]:
    text = unwrap(text, notes)
    if re.search(r"^\*{15}.*\n\*\*\* \d|\A\d+(,\d+)?[acd]\d+(,\d+)?\n[<>]", text, re.MULTILINE):
        raise ForkqError(f"{name} is not a unified diff", "Make it again with `diff -u` or `git diff`.")
    recounted = recount(name, text, notes)
    try:
        return replace(parse(name, recounted.text), text=text), recounted.shortfall
    except ForkqError as error:
        hint = "Get the raw patch again, or make it with `git diff`."
        problems = [replace(p, hint=hint if "forkq import" in (p.hint or "") else p.hint) for p in error.problems]
        raise ForkqError(error.message, problems=problems) from None


def _mentioned(text: str) -> Iterator[FileDiff]:
    """An empty diff for each file that ``diff -r`` names without showing its content."""
    if not re.search(r"^diff --git ", text, re.MULTILINE):
        yield from (FileDiff(None, f"{folder}/{name}") for folder, name in _ONLY_IN.findall(text))
        yield from (FileDiff(match[1] or match[3], match[2] or match[4]) for match in _DIFFERS.finditer(text))
