"""A series as a new branch of the user's own clone of upstream, ready for a pull request."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

from forkq.base.errors import ForkqError, failures
from forkq.base.git import NewCommit, Repository
from forkq.base.text import decode
from forkq.base.tree import changes_of
from forkq.check.subsets import reached_kernels
from forkq.patch import write_patch
from forkq.patch.header import Header
from forkq.queue import Series
from forkq.queue.apply import Stack, Step
from forkq.upstream import Upstream

_TRAILERS = re.compile(r"[\w-]+-by|bug(-\w+)?", re.IGNORECASE)  # the other fields mean nothing to upstream


@dataclass(frozen=True)
class Branch:
    name: str
    base: str
    commits: list[str]


def put_on_branch(series: Series, stack: Stack, folder: Path, name: str | None, base: str | None) -> Branch:
    """Commit each patch of *stack*, with the kernels that it is the first to reach. The work tree is not touched."""
    clone = Repository(folder)
    if not folder.is_dir() or clone.call("rev-parse", "--show-cdup").stdout.strip() or not clone.resolve("HEAD"):
        raise ForkqError(f"{folder} is not the top of a git clone", f"Clone {series.name.upstream}'s repository first.")
    if not stack.steps:
        raise ForkqError(f"{series.name} has no patches", "Name another series or selection.")
    name = name or f"forkq/{series.name}"
    if clone.resolve(f"refs/heads/{name}"):
        raise ForkqError(f"{folder} has a branch {name} already", "Delete it, or name another with --branch.")
    base, parent = _base(series, clone, base)
    kernels, committer = series.queue.kernels(), _committer(clone)
    commits, carried = [], set[str]()
    for step, placed in zip(stack.steps, _on_clone(stack, clone, base, parent).steps, strict=True):
        needed = {path: kernels[path] for path in reached_kernels(stack, kernels, [step]) if path not in carried}
        carried |= needed.keys()
        files = changes_of(placed.edits) | stack.upstream.carrying(needed)
        commits.append(_commit(series, step, NewCommit("", files.items(), committer=committer)))
    written = clone.write_commits(commits, parent)
    try:
        clone.run("branch", "--", name, written[-1])
    finally:
        clone.run("update-ref", "-d", "refs/forkq/new")
    return Branch(name, base, written)


def _base(series: Series, clone: Repository, named: str | None) -> tuple[str, str]:
    """The revision to start from, and its commit: the one *named*, else the pinned commit, the tag, or HEAD."""
    version = series.name.version.public
    tags = (f"refs/tags/{prefix}{version}" for prefix in ("v", "", f"{series.name.upstream}-"))
    for revision in [named] if named else filter(None, (series.pin.artifacts[0].commit, *tags, "HEAD")):
        if commit := clone.resolve(revision):
            return revision.removeprefix("refs/tags/"), commit
    raise ForkqError(f"{clone.folder} has no revision {named}", "Fetch it, or give another with --base.")


def _on_clone(stack: Stack, clone: Repository, base: str, commit: str) -> Stack:
    """The patches on the clone's own files, fuzz-free."""
    paths = {path for step in stack.steps for edit in step.edits for path in (edit.source, edit.path)}
    tree = {path: file for path, file in clone.files(commit, sorted(paths)).items() if file}
    result = Stack(Upstream(stack.upstream.pin, tree, built=False))
    for step in stack.steps:
        result.push_text(step.name, write_patch("", step.edits))
    if failed := failures(result.problems):
        raise ForkqError(
            f"{stack.upstream.pin.name} does not apply to {base} of {clone.folder}",
            "Fetch the release's tag (`git fetch --tags`), or name its commit with --base.",
            [replace(problem, hint=None) for problem in failed],
        )
    return result


def _committer(clone: Repository) -> str:
    """The user and the time, as git would record them."""
    result = clone.call("var", "GIT_COMMITTER_IDENT", as_user=True)
    return decode(result.stdout).strip() or f"forkq <forkq@localhost> {datetime.now(UTC).timestamp():.0f} +0000"


def _commit(series: Series, step: Step, commit: NewCommit) -> NewCommit:
    """Author and date come from the header, else from the queue's commit that added the patch, else from the user."""
    header, path = step.patch.header, series.patch_folder / step.name
    options = ("--follow", "--format=%an <%ae> %ad", "--date=raw")
    log = decode(Repository(series.queue.root).call("log", *options, "--", str(path)).stdout).splitlines()
    author, _, date = (log[-1] if log else commit.committer).rpartition("> ")
    if re.fullmatch(r"[^<>\n]+ <[^<>\n]*>", header.author):
        author = header.author[:-1]
    elif header.author:
        author = f"{re.sub('[<>]', '', header.author)} <"
    trailers = "".join(f"{key}: {value}\n" for key, value in header.fields if _TRAILERS.fullmatch(key))
    message = "\n\n".join(filter(None, (header.summary or step.name, header.body, trailers))).rstrip() + "\n"
    return replace(commit, message=message, author=f"{author}>", date=_stated_date(header) or date)


def _stated_date(header: Header) -> str | None:
    for text in filter(None, map(header.field, ("Date", "Last-Update"))):
        for parse in (datetime.fromisoformat, parsedate_to_datetime):
            with suppress(ValueError):
                time = parse(text)
                time = time if time.tzinfo else time.replace(tzinfo=UTC)
                return f"{max(time.timestamp(), 0):.0f} {time:%z}"
    return None
