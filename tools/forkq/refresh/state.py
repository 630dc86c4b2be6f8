"""What a stopped refresh keeps in ``.forkq/``. With it, the refresh can be run again to the same point."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.tree import Changes, File
from forkq.queue import Queue, Writes

FORMAT = 1
Packed = dict[str, tuple[int, str] | None]  # changes, as JSON holds them


def pack(changes: Changes) -> Packed:
    return {path: (file.mode, decode(file.data)) if file else None for path, file in changes.items()}


def unpack(packed: Packed) -> Changes:
    return {path: File(encode(entry[1]), entry[0]) if entry else None for path, entry in packed.items()}


@dataclass
class Stop:
    """*shown* is what was put in the checkout on top of *commit*. *keys* and *proposals* are by path."""

    patch: str
    digest: str
    commit: str
    shown: Packed
    keys: dict[str, str]
    proposals: dict[str, Packed]


@dataclass
class State:
    """*resolved* holds, by the digest of a patch, the files before and after it as a person left them."""

    source: str
    target: str
    pin: dict[str, Any]
    only: list[str]
    skipped: list[str] = field(default_factory=list)
    resolved: dict[str, tuple[Packed, Packed]] = field(default_factory=dict)
    stop: Stop | None = None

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
            if table.pop("format") > FORMAT:
                raise ForkqError("a newer forkq started this refresh", "Upgrade forkq, or run `forkq refresh --abort`.")
            return cls(**table | {"stop": table["stop"] and Stop(**table["stop"])})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ForkqError(f"{path} is damaged", "Run `forkq refresh --abort`, and start again.") from None

    def writes(self, queue: Queue) -> Writes:
        path = self.path(queue)
        return {path.with_name(".gitignore"): b"*\n", path: json.dumps({"format": FORMAT, **asdict(self)}).encode()}
