"""The one place that runs git, through GitPython: in bytes, and apart from the user's configuration."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from forkq.base.errors import ForkqError, redact
from forkq.base.text import decode, encode
from forkq.base.tree import Changes, File

GITLINK = 0o160000
_IDENTITY = "forkq <forkq@localhost>"
_EPOCH = 946684800  # fixed, so that the same series always gives the same commits
_ISOLATION = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.excludesFile": os.devnull,
    "core.autocrlf": "false",
    "core.fsmonitor": "false",
    "core.compression": "1",
    "gc.auto": "0",
    "log.showSignature": "false",
    "protocol.ext.allow": "never",
    "safe.directory": "*",
}
# What a hook or a rebase leaves in the environment would point git at another repository.
_LOCATION = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE")


@dataclass(frozen=True)
class NewCommit:
    message: str
    files: Iterable[tuple[str, File | None]]
    author: str = ""
    date: str = f"{_EPOCH} +0000"
    committer: str = f"{_IDENTITY} {_EPOCH} +0000"  # with its date


@dataclass(frozen=True)
class Commit:
    id: str
    parents: list[str]
    author: str
    message: str


@dataclass(frozen=True)
class Repository:
    folder: Path

    @classmethod
    def create(cls, folder: Path, *, bare: bool = False) -> "Repository":
        folder.mkdir(parents=True, exist_ok=True)
        repository = cls(folder)
        repository.run("init", "--quiet", "--template=", *(["--bare"] if bare else []))
        repository.run("symbolic-ref", "HEAD", "refs/heads/main")
        return repository

    def call(self, *arguments: str, stdin: bytes = b"", as_user: bool = False) -> subprocess.CompletedProcess[bytes]:
        """Run git. Only *as_user* does it see the user's settings, which fetching needs for credentials."""
        if not shutil.which("git"):
            raise ForkqError("this command needs git, which is not on the PATH", "Install git.")
        settings = [word for key, value in _SETTINGS.items() for word in ("-c", f"{key}={value}")]
        command = ["git", "-C", str(self.folder), "--literal-pathspecs", *settings, *arguments]
        with _environment((*_LOCATION, "GIT_PYTHON_"), {}) if as_user else _environment(("GIT_",), _ISOLATION):
            try:
                from git import Git  # importing it runs git, so commands that need none must not get here
            except ImportError as error:
                raise ForkqError(f"git cannot be used: {error}", "Check that `git version` works.") from None
            process = Git().execute(command, istream=subprocess.PIPE, as_process=True)
        output, errors = process.communicate(stdin)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def run(self, *arguments: str, stdin: bytes = b"", as_user: bool = False) -> bytes:
        result = self.call(*arguments, stdin=stdin, as_user=as_user)
        if result.returncode:
            reason = redact(decode(result.stderr).strip())
            raise ForkqError(f"git {arguments[0]} failed in {self.folder}: {reason}", "Fix that, and try again.")
        return result.stdout

    def _words(self, *arguments: str) -> list[str]:
        return decode(self.run(*arguments)).split("\0")[:-1]

    def resolve(self, revision: str) -> str | None:
        result = self.call("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return None if result.returncode else decode(result.stdout).strip()

    def write_commits(self, commits: Sequence[NewCommit], parent: str | None = None) -> list[str]:
        """Store *commits*, one on the other, and give their ids. No branch that a user sees moves."""
        stream = [b"reset refs/forkq/new\n" + (f"from {parent}\n".encode() if parent else b"")]
        for mark, commit in enumerate(commits, 1):
            people = f"author {commit.author or _IDENTITY} {commit.date}\ncommitter {commit.committer}\n"
            stream += [encode(f"commit refs/forkq/new\nmark :{mark}\n{people}"), *_data(encode(commit.message))]
            for path, file in commit.files:
                quoted = '"' + path.replace('"', '\\"') + '"'
                stream += (
                    [encode(f"M {file.mode:o} inline {quoted}\n"), *_data(file.data)]
                    if file
                    else [encode(f"D {quoted}\n")]
                )
            stream.append(f"\nget-mark :{mark}\n".encode())
        return decode(self.run("fast-import", "--quiet", "--force", "--depth=0", stdin=b"".join(stream))).split()

    def log(self, base: str) -> list[Commit]:
        """The commits after *base*, oldest first."""
        words = self._words(
            "log", "--reverse", "--topo-order", "-z", "--format=%H%x00%P%x00%an <%ae>%x00%B", f"{base}..HEAD"
        )
        return [
            Commit(id, parents.split(), "" if author == _IDENTITY else author, message)
            for id, parents, author, message in zip(*[iter(words)] * 4, strict=True)
        ]

    def changes(self, commits: Sequence[str]) -> dict[str, Changes]:
        """What each of *commits* changes against its parent."""
        output = self.run(
            "diff-tree", "--stdin", "-r", "-z", "--no-renames", "--always", stdin=encode("\n".join([*commits, ""]))
        )
        words = iter(decode(output).split("\0")[:-1])
        entries: list[tuple[str, str, int, str]] = []
        commit = ""
        for word in words:
            if word.startswith(":"):
                _, octal, _, blob, _ = word.split()
                entries.append((commit, next(words), int(octal, 8), blob))
            else:
                commit = word
        if nested := next((path for _, path, mode, _ in entries if mode == GITLINK), None):
            raise ForkqError(f"{nested} is a git repository of its own", "Commit its files instead.")
        contents = self.blobs([blob for _, _, mode, blob in entries if mode])
        result: dict[str, Changes] = {commit: {} for commit in commits}
        for commit, path, mode, _ in entries:
            result[commit][path] = File(next(contents), mode) if mode else None
        return result

    def entries(self, commit: str, *paths: str) -> list[tuple[str, int, str]]:
        """Path (below this folder), mode and object of every file of *commit*."""
        lines = (word.partition("\t") for word in self._words("ls-tree", "-r", "-z", commit, "--", *paths))
        return [(path, int(head.split()[0], 8), head.split()[2]) for head, _, path in lines]

    def files(self, commit: str, paths: Sequence[str]) -> Changes:
        """The files of *commit* at or under *paths*; None for a path that is no file there."""
        entries = [entry for entry in self.entries(commit, *paths) if entry[1] != GITLINK] if paths else []
        contents = self.blobs([blob for _, _, blob in entries])
        return dict.fromkeys(paths) | {path: File(next(contents), mode) for path, mode, _ in entries}

    def blobs(self, names: Sequence[str]) -> Iterator[bytes]:
        output = self.run("cat-file", "--batch", stdin=encode("".join(f"{name}\n" for name in names)))
        position = 0
        for name in names:
            start = output.index(b"\n", position) + 1
            size = output[position:start].split()[-1]
            if not size.isdigit():
                raise ForkqError(f"the repository {self.folder} lacks {name}", "Fetch it.")
            yield output[start : start + int(size)]
            position = start + int(size) + 1

    def modified(self, since: str = "HEAD") -> list[str]:
        """The tracked paths that differ from commit *since*, in the work tree or in the index."""
        options = ("diff", "--name-only", "--no-renames", "-z")
        return sorted({*self._words(*options, since, "--"), *self._words(*options, "--cached", since, "--")})

    def untracked(self) -> list[str]:
        return self._words("ls-files", "--others", "--exclude-standard", "-z")

    def point_at(self, commit: str) -> None:
        """Make *commit* the branch and the index, without touching a file."""
        self.run("update-ref", "refs/heads/main", commit)
        self.run("symbolic-ref", "HEAD", "refs/heads/main")
        self.run("reset", "--quiet", "--mixed")

    def stage(self, paths: Sequence[str]) -> None:
        self.run("update-index", "--add", "--remove", "-z", "--stdin", stdin=encode("".join(f"{p}\0" for p in paths)))

    def mark_unmerged(self, sides: Mapping[str, Sequence[File | None]]) -> None:
        """Put base, ours and theirs of each path in the index, as a merge does, for ``git status`` and merge tools."""
        lines = []
        for path, files in sides.items():
            lines.append(f"0 {'0' * 40}\t{path}\0")
            for stage, file in enumerate(files, 1):
                if file:
                    blob = decode(self.run("hash-object", "-w", "--stdin", stdin=file.data)).strip()
                    lines.append(f"{file.mode:o} {blob} {stage}\t{path}\0")
        self.run("update-index", "-z", "--index-info", stdin=encode("".join(lines)))

    def fetch(self, url: str, revision: str) -> str:
        """Bring *revision* of the repository at *url* here, and give its commit."""
        fetch = ("fetch", "--quiet", "--no-recurse-submodules")
        if not self.call(*fetch, "--depth=1", "--", url, revision, as_user=True).returncode:
            commit = self.resolve("FETCH_HEAD")
        else:  # a short hash, or a server that hands out only branches and tags
            result = self.call(*fetch, "--tags", "--", url, "+refs/heads/*:refs/remotes/origin/*", as_user=True)
            if result.returncode:
                reason = redact(decode(result.stderr).strip())
                raise ForkqError(f"cannot fetch {redact(url)}: {reason}", "Check the URL and git's credentials.")
            commit = self.resolve(revision)
        if not commit:
            raise ForkqError(f"{redact(url)} has no revision {revision}", "Give a commit, tag or branch that it has.")
        return commit

    def submodule_urls(self, commit: str) -> dict[str, str]:
        words = self._words("config", "--blob", f"{commit}:.gitmodules", "--list", "-z")
        settings = {key: value for key, _, value in (word.partition("\n") for word in words)}
        return {path: settings.get(f"{key[:-5]}.url", "") for key, path in settings.items() if key.endswith(".path")}


@contextmanager
def _environment(prefixes: tuple[str, ...], added: Mapping[str, str]) -> Iterator[None]:
    """For a moment, hide the variables that start with *prefixes*, and set *added*.

    GitPython hands the whole of ``os.environ`` to git, also when it is imported, and has no way to remove a variable.
    """
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefixes)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
        os.environ.update(hidden)


def _data(data: bytes) -> list[bytes]:
    return [f"data {len(data)}\n".encode(), data, b"\n"]
