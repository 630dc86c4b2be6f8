"""One commit, submodules included, as a zip file in the cache. The same commit always gives the same bytes."""

import posixpath
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.git import GITLINK, Repository
from forkq.base.tree import File
from forkq.upstream import cache
from forkq.upstream.pin import Artifact, SeriesName, is_url
from forkq.upstream.zipwriter import add_file


def take_snapshot(name: SeriesName, url: str, revision: str, sha256: str | None = None) -> Artifact:
    if not re.fullmatch(r"\w[\w./+@~^-]*", revision):
        raise ForkqError(f"{revision!r} is not a commit, tag or branch", "Give one with --rev.")
    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        repository = Repository.create(Path(scratch, "git"), bare=True)
        commit = repository.fetch(url, revision)
        path = Path(scratch, f"{name.upstream}-{commit[:12]}.zip")
        with zipfile.ZipFile(path, "w") as archive:
            for member, file in _files(repository, url, commit):
                add_file(archive, f"{name.upstream}/{member}", file)
        return replace(cache.store_file(path, path.name, sha256), commit=commit)


def _files(repository: Repository, url: str, commit: str) -> Iterator[tuple[str, File]]:
    entries = repository.entries(commit)
    contents = repository.blobs([blob for _, mode, blob in entries if mode != GITLINK])
    for path, mode, blob in entries:
        if mode != GITLINK:
            yield path, File(next(contents), mode)
            continue
        nested_url = _submodule_url(url, path, repository.submodule_urls(commit).get(path, ""))
        nested = Repository.create(Path(tempfile.mkdtemp(dir=repository.folder)), bare=True)
        for member, file in _files(nested, nested_url, nested.fetch(nested_url, blob)):
            yield f"{path}/{member}", file


def _submodule_url(parent: str, path: str, url: str) -> str:
    if url.startswith(("./", "../")):
        scheme, separator, rest = parent.rpartition("://")
        return scheme + separator + posixpath.normpath(f"{rest}/{url}")
    local = url.startswith(("/", "file://"))
    if not (is_url(url) or local) or (local and not parent.startswith("/")):
        raise ForkqError(f"the submodule {path} has the URL {url!r}, which forkq does not follow", "Pin an sdist.")
    return url
