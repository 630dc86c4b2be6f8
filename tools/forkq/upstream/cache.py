"""The content-addressed cache of upstream files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from forkq.base import limits
from forkq.base.errors import ForkqError
from forkq.base.transaction import locked
from forkq.upstream.pin import Artifact


def root() -> Path:
    if folder := os.environ.get("FORKQ_CACHE"):
        return Path(folder).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("forkq")


def location(artifact: Artifact) -> Path:
    """Where *artifact* is cached: under its real file name, so that installers can read it too."""
    return root() / artifact.sha256 / artifact.filename


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def lookup(artifact: Artifact) -> Path | None:
    """The cached file, if it is there and whole."""
    path = location(artifact)
    return path if path.is_file() and file_hash(path) == artifact.sha256 else None


def store(filename: str, chunks: Iterable[bytes], sha256: str | None = None) -> Artifact:
    """Put *chunks* in the cache, unless they do not hash to *sha256*."""
    folder = root() / "incoming" / filename
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / "partial"
    with locked(folder):
        if sha256 and lookup(Artifact(filename, sha256)):  # a second forkq fetched it meanwhile
            return Artifact(filename, sha256)
        try:
            digest = hashlib.sha256()
            with partial.open("wb") as stream:
                for chunk in chunks:
                    digest.update(chunk)
                    stream.write(chunk)
                    limits.enforce(filename, stream.tell(), limits.ARCHIVE_BYTES)
            artifact = Artifact(filename, digest.hexdigest())
            if sha256 and artifact.sha256 != sha256:
                raise ForkqError(
                    f"{filename} has the wrong hash: expected sha256 {sha256}, found {artifact.sha256}",
                    "The file is damaged or was replaced. Try again; if the change is meant, `forkq pin --replace`.",
                )
            location(artifact).parent.mkdir(exist_ok=True)
            partial.replace(location(artifact))
        finally:
            partial.unlink(missing_ok=True)
    return artifact


def store_file(path: Path, filename: str, sha256: str | None = None) -> Artifact:
    limits.enforce(str(path), path.stat().st_size, limits.ARCHIVE_BYTES)
    with path.open("rb") as stream:
        return store(filename, iter(lambda: stream.read(limits.MIB), b""), sha256)
