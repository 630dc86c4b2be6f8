"""Size limits, each far above real use, so that wrong input is refused before it fills memory or disk."""

from pathlib import Path
from typing import BinaryIO

from forkq.base.errors import ForkqError

MIB = 2**20
SETTINGS_BYTES = 1 * MIB  # a series or pin file
PATCH_BYTES = 32 * MIB  # the largest public patch is about 0.2 MiB
PATCHES = 10_000  # in one series
MEMBER_BYTES = 2048 * MIB  # one file of an archive, unpacked
ARCHIVE_BYTES = 8192 * MIB  # a download, or an archive unpacked; vLLM's wheel unpacks to under 1 GiB
MEMBERS = 500_000  # files in one archive
RECURSION = 10_000  # for Python itself: a long `elif` chain is a deep syntax tree
CACHED_SOURCES = 8192  # files whose index is remembered: two releases of an engine


def enforce(what: str, size: int, limit: int) -> None:
    """Refuse *what* when its *size* in bytes is over *limit*."""
    if size > limit:
        raise ForkqError(f"{what} is larger than the limit of {limit // MIB} MiB", "Check that it is the right file.")


def read(path: Path, limit: int) -> bytes:
    with path.open("rb") as stream:
        return read_stream(str(path), stream, limit)


def read_stream(what: str, stream: BinaryIO, limit: int) -> bytes:
    """All of *stream*, which may be a pipe, without ever reading far past *limit*."""
    chunks: list[bytes] = []
    size = 0
    while chunk := stream.read(MIB // 16):
        size += len(chunk)
        enforce(what, size, limit)
        chunks.append(chunk)
    return b"".join(chunks)
