"""What ``apply`` replaced, kept in dist-info so that ``revert`` needs nothing else."""

import io
import json
import zipfile
import zlib
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.transaction import Content
from forkq.base.tree import File
from forkq.upstream.zipwriter import add_file

FILENAME = "forkq-originals.zip"
Originals = dict[str, Content | None]  # by path relative to the installation's root; None if there was no file


def capture(path: Path) -> Content | None:
    if not path.is_file():
        return None
    status = path.stat()
    return Content(path.read_bytes(), status.st_mode & 0o7777, status.st_mtime_ns)


def pack(originals: Originals) -> bytes:
    stream = io.BytesIO()
    index = {path: content and [content.permissions, content.mtime_ns] for path, content in sorted(originals.items())}
    with zipfile.ZipFile(stream, "w") as archive:
        add_file(archive, "index.json", File(json.dumps(index).encode()))
        for number, path in enumerate(index):
            if content := originals[path]:
                add_file(archive, str(number), File(content.data))
    return stream.getvalue()


def unpack(folder: Path) -> Originals:
    try:
        with zipfile.ZipFile(folder / FILENAME) as archive:
            index = json.loads(archive.read("index.json"))
            return {
                path: entry and Content(archive.read(str(n)), *entry) for n, (path, entry) in enumerate(index.items())
            }
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError, ValueError):
        raise ForkqError(
            f"{folder / FILENAME}, which holds the original files, is missing or damaged",
            "Reinstall the distribution with `pip install --force-reinstall --no-deps`.",
        ) from None
