"""Work that a refresh replaces or has no use for: it is named in the report, and a copy goes to ``.forkq/saved/``."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from forkq.base.text import encode
from forkq.patch import Patch
from forkq.patch.reader import read_patch
from forkq.queue import Queue
from forkq.queue.manifest import sha256

_LONG_NAME = re.compile(r"([^/]{220})[^/]+")  # the transaction needs room for a suffix


def save(queue: Queue, what: str, files: Mapping[str, bytes]) -> list[str]:
    """Keep a copy of *files*, and give the note that says so. Other contents get another folder."""
    if not files:
        return []
    folder = f".forkq/saved/{sha256(repr(sorted(files.items())).encode())[:8]}"
    copies = {queue.root / folder / _LONG_NAME.sub(r"\1", name): data for name, data in files.items()}
    queue.commit({queue.root / ".forkq/.gitignore": b"*\n", **copies})
    return [f"Saved {what} in {folder}: {', '.join(files)}"]


def changed_lines(patch: Patch) -> list[str]:
    """What *patch* does, apart from its header, line numbers and context: each line as ``path: +text``."""
    lines = []
    for diff in patch.files:
        if diff.old != diff.new:
            lines.append(
                f"{diff.path}: {f'was {diff.old}' if diff.old and diff.new else 'new' if diff.new else 'removed'}"
            )
        lines += (f"{diff.path}: {line.rstrip()}" for hunk in diff.hunks for line in hunk.lines if line[0] != " ")
    return lines


def missing_from(others: Sequence[str], lines: Sequence[str]) -> list[str]:
    """The *lines* that *others* lack."""
    return list((Counter(lines) - Counter(others)).elements())


def replaced_lines(old: Patch, text: str | None) -> list[str]:
    """The changes and header lines of *old* that the patch *text*, which takes its place, does not have."""

    def content(patch: Patch) -> list[str]:
        return [
            *(f"header: {line}" for line in patch.preamble.splitlines() if line.strip(" .-")),
            *changed_lines(patch),
        ]

    return missing_from(content(read_patch(old.name, encode(text))) if text else [], content(old))
