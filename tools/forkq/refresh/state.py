"""What a stopped refresh keeps in ``.forkq/``. With it, the refresh can be run again to the same point."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.tree import Changes, File, Tree
from forkq.queue import Queue, Writes
from forkq.upstream.pin import Pin, SeriesName, pin_from

FORMAT = 2
Packed = dict[str, tuple[int, str] | None]  # changes, as JSON holds them


def pack(changes: Changes) -> Packed:
    return {path: (file.mode, decode(file.data)) if file else None for path, file in changes.items()}


def unpack(packed: Packed) -> Changes:
    return {path: File(encode(entry[1]), entry[0]) if entry else None for path, entry in packed.items()}


def present(files: Changes) -> Tree:
    return {path: file for path, file in files.items() if file}


@dataclass
class Stop:
    """*shown* is what was put in the checkout on top of *commit*. *keys* and *proposals* are by path."""

    patch: str
    digest: str
    commit: str
    shown: Packed
    keys: dict[str, str]
    proposals: dict[str, Packed]
    lines: list[str] | None = None  # what the patch added and removed then; format 1 did not record it
    problems: list[str] = field(default_factory=list)  # these three are only for `--status`
    done: list[str] = field(default_factory=list)
    ahead: list[str] = field(default_factory=list)


@dataclass
class Resolution:
    """The files before and after a patch, as a person left them. The other fields are those of its ``Stop``."""

    patch: str | None  # format 1 recorded only the digest
    digest: str
    lines: list[str] | None
    before: Packed
    after: Packed


@dataclass
class State:
    """The arguments of the refresh, and what a person has decided so far."""

    source: str
    target: str
    pin: dict[str, Any]
    only: list[str]
    skipped: list[str] = field(default_factory=list)
    resolved: list[Resolution] = field(default_factory=list)
    stop: Stop | None = None
    old_kernels: Packed | None = None  # as they were at the first stop
    origin: str | None = None  # for `add`: the folder of the queue that has *source*
    kernels: dict[str, str | None] = field(default_factory=dict)  # for `add`: those to take, and the hash to replace
    kept: list[str] = field(default_factory=list)  # for `add`: those of *only* that the target has already
    since: str | None = None  # for `propagate`: the commit of the queue
    pending: list[str] = field(default_factory=list)  # for `propagate`: the series after *target*
    backport: dict[str, Any] = field(default_factory=dict)  # for `import --3way`: the commits, and their base

    @property
    def command(self) -> str:
        return "import" if self.backport else "add" if self.origin else "propagate" if self.since else "refresh"

    def kernels_then(self) -> Tree | None:
        return None if self.old_kernels is None else present(unpack(self.old_kernels))

    def target_pin(self) -> Pin:
        return pin_from(self.pin, SeriesName.parse(self.target), "the refresh in progress")

    @classmethod
    def require_none(cls, queue: Queue) -> None:
        if cls.path(queue).exists():
            hint = "Finish it with `forkq refresh --continue`, --skip or --abort; --status says where it stands."
            raise ForkqError("a refresh is in progress", hint)

    @staticmethod
    def path(queue: Queue) -> Path:
        return queue.root / ".forkq/refresh.json"

    @classmethod
    def load(cls, queue: Queue) -> "State":
        path = cls.path(queue)
        if not path.exists():
            raise ForkqError("no refresh is in progress", "Start one with `forkq refresh SERIES --to VERSION`.")
        try:
            table = json.loads(path.read_bytes())
            if (written := table.pop("format")) > FORMAT:
                raise ForkqError("a newer forkq started this refresh", "Upgrade forkq, or run `forkq refresh --abort`.")
            if written == 1:
                resolved = [Resolution(None, digest, None, *sides) for digest, sides in table["resolved"].items()]
            else:
                resolved = [Resolution(**entry) for entry in table["resolved"]]
            return cls(**table | {"stop": table["stop"] and Stop(**table["stop"]), "resolved": resolved})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ForkqError(f"{path} is damaged", "Run `forkq refresh --abort`, and start again.") from None

    def resolution(self, patch: str, digest: str) -> Resolution | None:
        return next((entry for entry in self.resolved if patch == entry.patch or digest == entry.digest), None)

    def resolve(self, stop: Stop, before: Changes, after: Changes) -> None:
        """Record the resolution of *stop*, in place of an earlier one of that patch."""
        earlier = self.resolution(stop.patch, stop.digest)
        self.resolved = [entry for entry in self.resolved if entry is not earlier]
        self.resolved.append(Resolution(stop.patch, stop.digest, stop.lines, pack(before), pack(after)))

    def writes(self, queue: Queue) -> Writes:
        path = self.path(queue)
        return {path.with_name(".gitignore"): b"*\n", path: json.dumps({"format": FORMAT, **asdict(self)}).encode()}
