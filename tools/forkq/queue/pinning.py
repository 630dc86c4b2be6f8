"""Making a pin: from the official release, a wheel, an sdist or a commit."""

import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from forkq.base.errors import ForkqError
from forkq.base.text import encode
from forkq.base.tree import Tree
from forkq.queue import Queue, Series, Writes
from forkq.upstream import Upstream, cache, fingerprints
from forkq.upstream.fetch import open_upstream, readable_artifact
from forkq.upstream.pin import (
    DISTRIBUTION,
    Artifact,
    Pin,
    SeriesName,
    is_url,
    is_wheel_of,
    parse_version,
    pin_from,
    wheel_series,
    without_credentials,
)

# Where the package lies in repositories that do not keep it at the root. A wheel does not say.
SOURCE_PREFIXES = {"sglang": "python/"}
_PYTHON_TAGS = re.compile(r"-[^-]+-[^-]+(?=-[^-]+$)")


@dataclass(frozen=True)
class Origin:
    """Where a release comes from. With nothing set: its official wheels."""

    wheels: tuple[str, ...] = ()
    sdist: bool = False
    git: str | None = None
    rev: str | None = None
    packed: Artifact | None = None  # the cached wheel of an installation


def release_name(upstream: str, version: str) -> SeriesName:
    """The series of *version*, which may be ``latest``."""
    if version.strip().lower() != "latest":
        return SeriesName(upstream, parse_version(version))
    from forkq.upstream.index import Index

    return SeriesName(upstream, Index().latest(upstream))


def name_to_pin(text: str) -> SeriesName:
    upstream, _, version = text.strip().partition("/")
    if version.lower() == "latest" and DISTRIBUTION.fullmatch(upstream):
        return release_name(canonicalize_name(upstream), version)
    return SeriesName.parse(text)


def make_pin(
    name: SeriesName, origin: Origin, root: Path, package: str | None = None, prefix: str | None = None
) -> Pin:
    """Find and hash the artifacts of release *name*, for the queue at *root*."""
    if origin.git:
        source, artifacts = "git", [_commit(name, origin.git, origin.rev or "HEAD", root)]
    elif origin.packed:
        source, artifacts = "wheel", [origin.packed]
    elif origin.wheels:
        source, artifacts = "wheel", [_wheel(name, place, root) for place in origin.wheels]
    else:
        source, artifacts = "sdist" if origin.sdist else "wheel", _official(name, wheels=not origin.sdist)
    pin = Pin(name, source, "", "", tuple(artifacts))
    tree = open_upstream(pin, root).tree
    if source == "wheel":
        package = package or _wheel_package(name, tree)
        prefix = SOURCE_PREFIXES.get(name.upstream, "") if prefix is None else prefix
        folder = package.replace(".", "/")
    else:
        prefix, package = _source_layout(name, tree, package, prefix)
        folder = prefix + package.replace(".", "/")
    if not any(path.startswith(f"{folder}/") or path == f"{folder}.py" for path in tree):
        raise ForkqError(f"{name} has no package {package}", "Give its import name with --package.")
    return pin_from(replace(pin, package=package, source_prefix=prefix).as_dict(), name, "the new pin")


def pin_files(series: Series, pin: Pin) -> Writes:
    prints = fingerprints.write_fingerprints(_each_platform(pin, series.queue.root))
    return {series.folder / "pin.toml": encode(str(pin)), series.folder / fingerprints.FILENAME: prints}


def _each_platform(pin: Pin, root: Path) -> list[Upstream]:
    """The pin's artifacts. Of wheels that differ only in their Python version, no more than one is downloaded."""
    first = readable_artifact(pin)
    opened, platforms = [open_upstream(pin, root, first)], {_PYTHON_TAGS.sub("", first.filename)}
    for artifact in (artifact for artifact in pin.artifacts if artifact is not first):
        platform = _PYTHON_TAGS.sub("", artifact.filename)
        if platform in platforms and not cache.location(artifact).is_file():
            continue
        platforms.add(platform)
        try:
            opened.append(open_upstream(pin, root, artifact))
        except ForkqError as error:  # it is for another platform, so go on without it
            print(f"warning: `apply` may not recognize {artifact.filename}: {error.message}", file=sys.stderr)
    return opened


def start_series(queue: Queue, pin: Pin, *, replacing: bool = False) -> Series:
    """Write *pin*. An existing series keeps its patches, revision and overrides."""
    series = queue.lookup(pin.name)
    if (series.folder / "pin.toml").exists():
        try:
            old = series.pin
        except ForkqError:
            if not replacing:
                raise
        else:
            pin = replace(pin, revision=old.revision, overrides={**old.overrides, **pin.overrides})
            if pin == old and not replacing:
                return series
            if not replacing:
                raise ForkqError(f"{pin.name} exists already, with another pin", "Add --replace to pin it anew.")
    listing: Writes = {} if (series.folder / "series").exists() else {series.folder / "series": b""}
    queue.commit(pin_files(series, pin) | listing)
    series.patch_folder.mkdir(parents=True, exist_ok=True)
    return queue.lookup(pin.name)


def _official(name: SeriesName, *, wheels: bool) -> list[Artifact]:
    from forkq.upstream.index import Index, stated_hash

    index = Index()
    links = index.release(name, wheels=wheels)
    links = [link for link in links if not link.is_yanked] or links
    return [
        Artifact(link.filename, sha256) if (sha256 := stated_hash(link)) else index.download(link)
        for link in (links if wheels else links[:1])
    ]


def _wheel(name: SeriesName, place: str, root: Path) -> Artifact:
    from unearth import Link

    from forkq.upstream.index import Index, stated_hash

    link = Link(place) if "://" in place else Link.from_path(Path(place).expanduser().absolute())
    if link.is_file and not link.file_path.is_file():
        raise ForkqError(f"there is no file {link.file_path}", "Give the path or URL of a wheel.")
    filename = link.file_path.name if link.is_file else link.filename
    if not (found := wheel_series(filename)):
        raise ForkqError(f"{filename!r} is not a wheel's name", "Keep the name that it was built with.")
    if re.search(r"[+.]forkq\.|-\d+forkq_", filename):
        raise ForkqError(f"{filename} was built by forkq, so it is patched already", "Pin the wheel it was made from.")
    if not is_wheel_of(filename, name):
        raise ForkqError(f"{filename} is a wheel of {found}, not of {name}", f"Name the series {found}.")
    if link.is_file:
        return replace(cache.store_file(link.file_path, filename), path=_relative(link.file_path, root))
    return replace(Index().download(link, stated_hash(link)), url=without_credentials(place))


def _commit(name: SeriesName, place: str, rev: str, root: Path) -> Artifact:
    from forkq.upstream.snapshot import take_snapshot

    place = place.removeprefix("git+")
    if is_url(place) and not place.startswith("file://"):
        return replace(take_snapshot(name, place, rev), url=without_credentials(place))
    folder = Path(place.removeprefix("file://")).expanduser().absolute()
    if not folder.exists():
        raise ForkqError(f"{place!r} is neither a git URL nor a folder", "Give an https, ssh or file URL.")
    return replace(take_snapshot(name, str(folder), rev), path=_relative(folder, root))


def _relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, root)).as_posix()


def _wheel_package(name: SeriesName, tree: Tree) -> str:
    """The top-level package named after the distribution, else the largest."""
    sizes = Counter(path.partition("/")[0].removesuffix(".py") for path in tree if path.endswith(".py"))
    tops = [top for top, _ in sizes.most_common() if top.isidentifier()]
    if not tops:
        raise ForkqError(f"the wheel of {name} holds no Python package", "Give the import name with --package.")
    return next((top for top in tops if canonicalize_name(top) == name.upstream), tops[0])


def _source_layout(name: SeriesName, tree: Tree, package: str | None, prefix: str | None) -> tuple[str, str]:
    prefixes = ("", "python/", "src/") if prefix is None else (f"{prefix.rstrip('/')}/".lstrip("/"),)
    packages = (package,) if package else (name.upstream.replace("-", "_"), name.upstream.partition("-")[0])
    for candidate in packages:
        for folder in prefixes:
            path = folder + candidate.replace(".", "/")
            if f"{path}/__init__.py" in tree or f"{path}.py" in tree:
                return folder, candidate
    raise ForkqError(f"cannot find the package in the source of {name}", "Give --package and --source-prefix.")
