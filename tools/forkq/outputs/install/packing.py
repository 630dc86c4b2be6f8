"""An installation as upstream: its stock files, packed reproducibly into a wheel in the cache."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.transaction import locked
from forkq.base.tree import File, FolderTree, Tree, is_inside, is_litter
from forkq.outputs.install.choosing import no_metadata
from forkq.outputs.install.locate import Installation, locate_in
from forkq.outputs.install.patching import stock_tree
from forkq.queue import Queue
from forkq.upstream import KERNELS, cache
from forkq.upstream.metadata import Row, write_record
from forkq.upstream.pin import PACKED, Artifact, SeriesName, is_wheel_of, parse_version
from forkq.upstream.zipwriter import add_file

_INSTALLERS_OWN = re.compile(r"RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json|PKG-INFO|SOURCES\.txt")
_PLAIN_WHEEL = File(b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n")


def pack_site(
    queue: Queue, folder: Path, upstream: str, version: str | None, package: str | None = None
) -> tuple[SeriesName, Artifact]:
    """The wheel of what *folder* has of *upstream*, and its series: that of *version*, or of the installed one."""
    upstream = canonicalize_name(upstream)
    known = (series.pin.package for series in queue.newest_series() if series.name.upstream == upstream)
    package = package or next(known, upstream.replace("-", "_"))
    if not (installation := locate_in(folder, upstream, package)):
        raise ForkqError(f"{folder} holds no {package}", "Give the site-packages folder of the installation.")
    if installation.version is None:
        raise no_metadata(installation)
    stem = f"{upstream.replace('-', '_')}-{installation.version}"
    with locked(installation.root, shared=True), tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        files, info = _stock_files(installation)
        tags = re.findall(r"^Tag: *(\w+)-(\w+)-([\w.]+)", decode(info["WHEEL"].data), re.MULTILINE)
        tag = "-".join(".".join(sorted(set(parts))) for parts in zip(*tags, strict=True)) or "py3-none-any"
        path = Path(scratch, f"{stem}-{PACKED}-{tag}.whl")
        name = SeriesName(upstream, parse_version(version) if version else _free_version(queue, installation))
        if not is_wheel_of(path.name, name):
            raise ForkqError(f"{installation} is not {name}", f"Name the series {upstream}/{installation.version}.")
        rows = []
        with zipfile.ZipFile(path, "w") as archive:
            for member, file in _members(files, info, f"{stem}.dist-info"):
                add_file(archive, member, file)
                rows.append(Row.of(member, file.data))
            record = f"{stem}.dist-info/RECORD"
            add_file(archive, record, File(write_record([*rows, Row(record)])))
        return name, cache.store_file(path, path.name)


def _free_version(queue: Queue, installation: Installation) -> Version:
    """The installed version, with a local label if a series of that name pins the official build."""
    version = installation.version
    assert version is not None
    series = queue.lookup(SeriesName(installation.upstream, version))
    taken = series.exists and not series.pin.artifacts[0].packed
    return Version(f"{version}+site") if taken and not version.local else version


def _stock_files(installation: Installation) -> tuple[Tree, dict[str, File]]:
    """The files of the distribution and those of its dist-info, as they were before any ``apply``."""
    root, dist_info, metadata = installation.root, installation.dist_info, installation.metadata
    assert dist_info and metadata
    recorded = () if installation.editable else filter(is_inside, installation.record())
    tops = {path.partition("/")[0] for path in (*installation.tree(""), *recorded)} - {dist_info.name, "__pycache__"}
    files = stock_tree(installation, FolderTree(root, sorted(tops), follow=True))
    if any(f"/{KERNELS}/" in path for path in files):
        raise ForkqError(f"{installation} is patched, and its original files are gone", "Install upstream's again.")
    own = stock_tree(installation, FolderTree(dist_info.parent, [dist_info.name], follow=True))
    named = {path.partition("/")[2]: path for path in own if path.startswith(f"{dist_info.name}/")}
    info = {name: File(own[path].data) for name, path in named.items() if not _INSTALLERS_OWN.fullmatch(name)}
    text = decode(own[named[metadata.name]].data)
    if canonicalize_name(dist_info.stem.partition("-")[0]) != installation.upstream:
        text = re.sub(r"(?m)^Name: *\S+", f"Name: {installation.upstream}", text, count=1)
    return files, {"WHEEL": _PLAIN_WHEEL} | info | {"METADATA": File(encode(text))}


def _members(files: Tree, info: Tree, dist_info: str) -> Iterator[tuple[str, File]]:
    packaged = (path for path in sorted(files) if is_inside(path) and not re.match(r"[^/]+\.(dist|egg)-info/", path))
    yield from ((path, files[path]) for path in packaged if not is_litter(path))
    yield from ((f"{dist_info}/{name}", info[name]) for name in sorted(info))
