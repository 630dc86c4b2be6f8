"""A series as it was at a git revision of the queue."""

import tempfile
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.git import Repository
from forkq.base.text import decode
from forkq.base.tree import LINK, File, is_inside, write_file
from forkq.queue import Queue, Series
from forkq.queue.apply import Stack, apply_patches
from forkq.upstream.fetch import open_upstream


def _commit_of(queue: Queue, revision: str) -> str:
    if commit := Repository(queue.root).resolve(revision):
        return commit
    raise ForkqError(
        f"{revision!r} is neither a series nor a git revision of {queue.root}",
        "`forkq list` shows the series, and `git log` the revisions.",
    )


def changed_since(queue: Queue, revision: str) -> set[str]:
    """The paths in the queue that differ from *revision*, new files that git does not track included."""
    git = Repository(queue.root)
    differing = git.run("diff", "--name-only", "--no-renames", "--relative", "-z", _commit_of(queue, revision), "--")
    return {*decode(differing).split("\0")[:-1], *git.untracked()}


def series_at(series: Series, revision: str) -> tuple[Stack | None, dict[str, File]]:
    """The series and the kernels at *revision*. If it did not exist yet, its upstream's newest series then."""
    git, commit = Repository(series.queue.root), _commit_of(series.queue, revision)
    folder = series.folder.parent.name
    files = git.files(commit, [f"series/{folder}", f"diffs/{folder}", "kernels"])
    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        for path, file in files.items():
            if file and file.mode != LINK and is_inside(path):
                write_file(Path(scratch, path), file)
        queue = Queue(Path(scratch).resolve())
        found = next((s for s in (queue.lookup(series.name), *queue.newest_series()) if s.exists), None)
        if found is None:
            return None, queue.kernels()
        upstream = open_upstream(found.pin, series.queue.root)
        stack = found.applied(upstream) if found.disabled else apply_patches(upstream, found.patches(), relocate=True)
        return stack.require(f"{found.name} at {revision}"), queue.kernels()
