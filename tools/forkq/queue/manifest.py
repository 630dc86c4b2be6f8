"""``forkq.json`` in dist-info: what a wheel or a patched installation was made from."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from forkq.base.errors import ForkqError
from forkq.base.text import encode
from forkq.base.tree import File
from forkq.patch import Patch
from forkq.upstream.pin import Pin

FORMAT = 1
FILENAME = "forkq.json"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Manifest:
    """*files* maps each path in site-packages that forkq wrote to its hash, or to None if forkq removed it."""

    series: str
    label: str
    via: str  # "wheel" or "apply"
    pin: dict[str, Any]
    patches: list[dict[str, str]]
    kernels: str
    files: dict[str, str | None]
    selection: dict[str, Any] | None = None  # None for the whole series

    @classmethod
    def describe(
        cls,
        pin: Pin,
        patches: Sequence[Patch],
        kernels: Mapping[str, File],
        files: Mapping[str, File | None],
        via: str,
        selection: dict[str, Any] | None = None,
    ) -> "Manifest":
        """The label is the same on every platform, and for a wheel and an installation of the same inputs."""
        artifacts = [{"filename": artifact.filename, "sha256": artifact.sha256} for artifact in pin.artifacts]
        for entry, artifact in zip(artifacts, pin.artifacts, strict=True):
            entry |= {"commit": artifact.commit} if artifact.commit else {}
        pinned = pin.as_dict() | {"artifacts": artifacts}
        hashes = [{"name": patch.name, "sha256": sha256(encode(patch.text))} for patch in patches]
        kernels_hash = sha256(json.dumps({name: sha256(file.data) for name, file in kernels.items()}).encode())
        digest = sha256(json.dumps([pinned, hashes, kernels_hash], sort_keys=True).encode())
        # The `h` keeps an all-digit digest from being read as a number, which would lose its leading zeros.
        label = f"forkq.{pin.revision}.h{digest[:10]}" + (f".{selection['label']}" if selection else "")
        written = {path: sha256(file.data) if file else None for path, file in sorted(files.items())}
        return cls(str(pin.name), label, via, pinned, hashes, kernels_hash, written, selection)

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        try:
            table = json.loads(data)
            if table["format"] > FORMAT:
                raise ForkqError(f"{where} has format {table['format']}; this forkq reads {FORMAT}", "Upgrade forkq.")
            manifest = cls(**{field.name: table[field.name] for field in fields(cls) if field.name in table})
            [manifest.selection[key] for key in ("profile", "only", "without", "until") if manifest.selection]
            dict(manifest.files), [patch["name"] for patch in manifest.patches], manifest.pin["package"]
        except (ValueError, KeyError, TypeError):
            raise ForkqError(f"{where} is damaged", "Reinstall the distribution.") from None
        return manifest

    def to_bytes(self) -> bytes:
        table = {key: value for key, value in asdict(self).items() if value is not None}
        return json.dumps({"format": FORMAT, **table}, indent=2).encode() + b"\n"
