"""Short hashes of upstream's text files, kept beside the pin.

``apply`` has no network and no wheel, yet must know whether the files it is about to patch are the pinned ones.
Every file is listed, so the list never goes stale when patches change.
"""

import hashlib
import textwrap
from collections.abc import Sequence
from pathlib import Path

from forkq.base import limits
from forkq.base.text import decode_saved, encode
from forkq.base.tree import File
from forkq.upstream import Upstream
from forkq.upstream.archive import identical_paths

FILENAME = "fingerprints"
_HEAD = "# Written by `forkq pin`: the first 32 bits of SHA-256(path, NUL, content) of each upstream text file.\n"


def fingerprint(path: str, file: File) -> str:
    return hashlib.sha256(encode(path) + b"\0" + file.data).hexdigest()[:8]


def write_fingerprints(artifacts: Sequence[Upstream]) -> bytes:
    """The list for all *artifacts* of a pin: a file may differ between platforms."""
    prints: set[str] = set()
    for upstream in artifacts:
        seen = set() if upstream is artifacts[0] else identical_paths(artifacts[0].tree, upstream.tree)
        paths = (path for path in upstream.tree if upstream.built or path.startswith(upstream.pin.package_path))
        files = ((path, upstream.tree[path]) for path in paths if not path.endswith(".so") and path not in seen)
        prints |= {fingerprint(path, file) for path, file in files if not file.binary}
    return encode(_HEAD + textwrap.fill(" ".join(sorted(prints)), 120) + "\n")


def read_fingerprints(folder: Path) -> set[str] | None:
    if not (folder / FILENAME).is_file():
        return None
    lines = decode_saved(limits.read(folder / FILENAME, limits.PATCH_BYTES), str(folder / FILENAME)).splitlines()
    return {word for line in lines if not line.startswith("#") for word in line.split()}
