"""A series as a git repository: upstream's commit, then one commit a patch."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.git import NewCommit, Repository
from forkq.base.text import decode
from forkq.base.transaction import STAGED, Content, commit, locked
from forkq.base.tree import Changes, File, changes_of, is_litter, parents, write_file
from forkq.patch.header import Header
from forkq.queue import Series
from forkq.queue.apply import Stack, Step
from forkq.queue.manifest import sha256
from forkq.upstream import Upstream
from forkq.upstream.archive import WheelTree
from forkq.upstream.pin import Pin

_STATE = "forkq.json"
_IN_PROGRESS = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")


@dataclass(frozen=True)
class State:
    """What forkq remembers in ``.git``."""

    series: str
    pin: str  # a hash of what the base commit was made from
    base: str
    head: str  # the last commit known to be in the queue
    queue: str  # the series' digest at that time
    moving: bool = False  # the files are at *head*, and git has yet to be told
    main: str = ""  # after an export from another branch: the commit of ``main`` that this made obsolete


@dataclass
class Checkout:
    folder: Path
    state: State

    @property
    def git(self) -> Repository:
        return Repository(self.folder)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / ".git" / _STATE).is_file()

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Checkout"]:
        with locked(folder / ".git"):
            try:
                checkout = cls(folder, State(**json.loads((folder / ".git" / _STATE).read_bytes())))
            except (ValueError, TypeError):
                raise ForkqError(
                    f"{folder}/.git/{_STATE} is damaged", "Check the series out anew, elsewhere."
                ) from None
            checkout._arrive()
            yield checkout

    def save(self, state: State, files: Mapping[Path, Content | None] | None = None) -> None:
        self.state = state
        commit(self.folder / ".git", {**(files or {}), self.folder / ".git" / _STATE: _encoded(state)}, prune=True)

    def move(self, stack: Stack, queue_digest: str, uncommitted: Changes | None = None) -> None:
        """Make *stack* the branch and the files, with *uncommitted* on top. Whatever was there is replaced."""
        wanted = stack.tree.changes | (uncommitted or {})
        stale = {path: stack.upstream.tree.get(path) for path in self.git.modified(self.state.base)}
        changes = stale | wanted
        self._clear_way(changes)
        files = {
            self.folder / path: Content(file.data, file.mode & 0o777) if file else None
            for path, file in changes.items()
            if file or not (self.folder / path).is_dir()
        }
        commits = self.git.write_commits([_commit_of(step) for step in stack.steps], self.state.base)
        head = commits[-1] if commits else self.state.base
        self.save(replace(self.state, head=head, queue=queue_digest, moving=True, main=""), files)
        self._arrive()

    def _clear_way(self, changes: Changes) -> None:
        """Where a file becomes a folder or the reverse, remove the old one first: one transaction cannot do both."""
        written = {path for path, file in changes.items() if file}
        folders = {parent for path in written for parent in parents(path)}
        in_the_way = (p for p in changes.keys() - written if p in folders or not written.isdisjoint(parents(p)))
        self.save(self.state, {self.folder / path: None for path in in_the_way if (self.folder / path).is_file()})

    def _arrive(self) -> None:
        if self.state.moving:
            for name in ("index", "HEAD", "ORIG_HEAD", "refs/heads/main"):  # left by a git that was killed with us
                (self.folder / ".git" / f"{name}.lock").unlink(missing_ok=True)
            self.git.point_at(self.state.head)
            self.save(replace(self.state, moving=False))

    def branch(self) -> str | None:
        """The current branch; None when HEAD is detached."""
        return decode(self.git.call("symbolic-ref", "--quiet", "--short", "HEAD").stdout).strip() or None

    def is_ancestor(self, older: str, newer: str) -> bool:
        return not self.git.call("merge-base", "--is-ancestor", older, newer).returncode

    def mark_exported(self, queue_digest: str) -> None:
        """Record that the queue has HEAD, and that ``main`` may be replaced if it holds nothing else."""
        head, main = self.git.resolve("HEAD") or "", self.git.resolve("main") or ""
        obsolete = main != head and (main in (self.state.head, self.state.main) or self.is_ancestor(main, head))
        self.save(replace(self.state, head=head, queue=queue_digest, main=main if obsolete else ""))

    def untracked(self) -> list[str]:
        return [path for path in self.git.untracked() if not is_litter(path)]

    def require_committed(self, hint: str) -> None:
        if any((self.folder / ".git" / name).exists() for name in _IN_PROGRESS):
            raise ForkqError(f"git is in the middle of a rebase or merge in {self.folder}", "Finish or abort it.")
        if modified := self.git.modified():
            raise ForkqError(f"{self.folder} has uncommitted changes: {', '.join(modified[:5])}", hint)

    def require_of(self, series: Series) -> None:
        if self.state.series != str(series.name):
            raise ForkqError(
                f"{self.folder} is a checkout of {self.state.series}", f"Give the folder of {series.name}."
            )
        if self.state.pin != _pin_digest(series.pin):
            raise ForkqError(
                f"the pin of {series.name} changed after {self.folder} was checked out",
                "Check out into another folder; `git format-patch` and `forkq import` bring unexported work along.",
            )


def surrounding() -> Checkout | None:
    """The checkout that the user stands in."""
    for folder in filter(Checkout.exists, (Path.cwd(), *Path.cwd().parents)):
        with Checkout.open(folder) as checkout:
            return checkout
    return None


def default_folder(series: Series) -> Path:
    """The checkout of *series* that the user stands in, else the usual one."""
    if (checkout := surrounding()) and checkout.state.series == str(series.name):
        return checkout.folder
    return series.queue.root / "checkouts" / str(series.name)


def check_out(series: Series, folder: Path) -> None:
    """Create the checkout of *series* in *folder*, or bring it up to date if that loses nothing."""
    stack = series.applied()
    if not Checkout.exists(folder):
        create(folder, stack.upstream, series.queue.root / "kernels")
    with Checkout.open(folder) as checkout:
        checkout.require_of(series)
        keep = f"Commit and run `forkq export {series.name}`, or check out into another folder."
        checkout.require_committed(keep)
        state = checkout.state
        outdated = state.queue != series.digest() or checkout.git.resolve("HEAD") != state.head
        for name in ("HEAD", "main") if outdated else ():
            if checkout.git.resolve(name) not in (None, state.head, state.main):
                hint = (
                    f"There, run `forkq export {series.name}`, or drop them with `git reset --hard {state.head[:12]}`."
                )
                raise ForkqError(f"{folder} has commits that are not exported, at {name}", hint)
        if taken := [path for path in checkout.untracked() if path in stack.tree]:
            raise ForkqError(f"the untracked file {folder / taken[0]} would be overwritten", keep)
        if outdated:
            checkout.move(stack, series.digest())


def create(folder: Path, upstream: Upstream, kernels: Path) -> None:
    """A repository that holds only upstream. It appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ForkqError(f"{folder} exists and is not a forkq checkout", "Give a new or empty folder.")
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}{STAGED}")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        repository = Repository.create(scratch)
        ignored = ["__pycache__/", "*.orig", "*.rej", f"/{upstream.kernels_path}"]
        tracked = []
        for path, file in runnable_files(upstream):
            write_file(scratch / path, file)
            if file.binary or path not in upstream.tree:
                ignored.append("/" + re.sub(r"([*?\[ ])", r"\\\1", path))
            else:
                tracked.append((path, file))
        if (scratch / upstream.pin.package_path).is_dir() and not (scratch / upstream.kernels_path).exists():
            (scratch / upstream.kernels_path).symlink_to(kernels)
        write_file(scratch / ".git/info/exclude", File.of(f"{pattern}\n" for pattern in ignored))
        write_file(scratch / ".git/info/attributes", File(b"* -text -filter -ident -working-tree-encoding\n"))
        (base,) = repository.write_commits([NewCommit(f"{upstream.pin.name}, as pinned\n", tracked)])
        repository.run("update-ref", "refs/tags/upstream", base)
        repository.point_at(base)
        state = State(str(upstream.pin.name), _pin_digest(upstream.pin), base, base, "")
        (scratch / ".git" / _STATE).write_bytes(_encoded(state))
        scratch.replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def runnable_files(upstream: Upstream) -> Iterator[tuple[str, File]]:
    """The tree, and the wheel's metadata: engines look their version up in it."""
    tree = upstream.tree
    yield from tree.items()
    if isinstance(tree, WheelTree):
        for name, member in tree.members.items():
            if name.startswith(f"{tree.dist_info}/"):
                yield upstream.pin.source_prefix + name, tree.read(member)


def commit_text(name: str, header: Header) -> tuple[str, str]:
    """The message and author of the commit that stands for a patch."""
    if re.fullmatch(r"[^<>\n]+ <[^<>\n]*>", header.author):
        return header.message(name), header.author
    fields = (("Author", header.author), *header.fields) if header.author else header.fields
    return replace(header, fields=fields).message(name), ""


def _commit_of(step: Step) -> NewCommit:
    message, author = commit_text(step.name, step.patch.header)
    return NewCommit(message, changes_of(step.edits).items(), author)


def _encoded(state: State) -> bytes:
    return json.dumps(asdict(state), indent=2).encode()


def _pin_digest(pin: Pin) -> str:
    return sha256(repr([pin.source_prefix, sorted(artifact.sha256 for artifact in pin.artifacts)]).encode())
