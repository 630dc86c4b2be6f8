"""A series as it was at a git revision of the queue."""

import tempfile
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.git import Repository
from forkq.base.tree import LINK, File, is_inside, write_file
from forkq.queue import Queue, Series
from forkq.queue.apply import Stack, apply_patches
from forkq.upstream.fetch import open_upstream


def series_at(series: Series, revision: str) -> tuple[Stack | None, dict[str, File]]:
    """The series and the kernels at *revision*. If it did not exist yet, its upstream's newest series then."""
    git = Repository(series.queue.root)
    if not (commit := git.resolve(revision)):
        raise ForkqError(
            f"{revision!r} is neither a series nor a git revision of {series.queue.root}",
            "`forkq list` shows the series, and `git log` the revisions.",
        )
    upstream = series.folder.parent.name
    files = git.files(commit, [f"series/{upstream}", f"diffs/{upstream}", "kernels"])
    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        for path, file in files.items():
            if file and file.mode != LINK and is_inside(path):
                write_file(Path(scratch, path), file)
        queue = Queue(Path(scratch).resolve())
        found = next((s for s in (queue.lookup(series.name), *queue.newest_series()) if s.exists), None)
        if found is None:
            return None, queue.kernels()
        stack = apply_patches(open_upstream(found.pin, series.queue.root), found.patches(), relocate=True)
        return stack.require(f"{found.name} at {revision}"), queue.kernels()
