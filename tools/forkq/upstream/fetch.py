"""From a pin to upstream's tree: out of the cache if possible, else from where the pin says."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.upstream import Upstream, cache
from forkq.upstream.archive import WheelTree, source_tree
from forkq.upstream.pin import Artifact, Pin, wheel_series
from forkq.upstream.tags import Target


def obtain(pin: Pin, artifact: Artifact, queue_root: Path) -> Path:
    """The file of *artifact*, with its hash verified."""
    if path := cache.lookup(artifact):
        return path
    local = queue_root / artifact.path if artifact.path else None
    if local and not local.exists():
        raise ForkqError(
            f"{artifact.filename} is neither in the cache nor at {local}, where the pin of {pin.name} expects it",
            "Put it back there, or copy the cache (FORKQ_CACHE) from a machine that has it.",
        )
    if pin.source == "git":
        from forkq.upstream.snapshot import take_snapshot

        take_snapshot(pin.name, str(local or artifact.url), artifact.commit or "", artifact.sha256)
    elif local:
        cache.store_file(local, artifact.filename, artifact.sha256)
    elif artifact.packed and not artifact.url:
        raise ForkqError(
            f"{pin.name} was pinned from an installation, and {artifact.filename} is not in the cache",
            f"Run `forkq pin {pin.name} --site DIR` on that installation again, or copy the cache (FORKQ_CACHE).",
        )
    else:
        _download(pin, artifact)
    return cache.location(artifact)


def _download(pin: Pin, artifact: Artifact) -> None:
    from unearth import Link

    from forkq.upstream.client import NotFound
    from forkq.upstream.index import Index

    try:
        if artifact.url:
            Index().download(Link(artifact.url), artifact.sha256)
        else:
            Index().fetch(pin.name.upstream, artifact)
    except NotFound as error:
        if not (artifact.url or pin.name.version.is_devrelease or pin.name.version.local):
            raise ForkqError(error.message, "Check pip's index-url, or copy the cache (FORKQ_CACHE).") from None
        raise ForkqError(
            f"the build that {pin.name} pins has vanished from its index, as nightly builds do: {error.message}",
            f"If it is installed somewhere, run `forkq pin {pin.name} --site DIR --replace`; or copy the cache "
            "(FORKQ_CACHE) from a machine that has it. Otherwise pin another build, and bring the patches over in "
            f"the series' order with `forkq import NEW --3way diffs/{pin.name}/PATCH...`.",
        ) from None


def is_at_hand(pin: Pin, queue_root: Path) -> bool:
    """Whether the pinned release can be read without git and without the network."""
    artifact = readable_artifact(pin)
    return cache.location(artifact).is_file() or bool(artifact.path and (queue_root / artifact.path).is_file())


def cached_releases(like: Pin) -> Iterator[Upstream]:
    """Every wheel of the same upstream in the cache. Their hashes are not verified."""
    for path in sorted(cache.root().glob("*/*.whl")):
        if path.is_file() and (name := wheel_series(path.name)) and name.upstream == like.name.upstream:
            pin = replace(like, name=name, source="wheel", artifacts=(Artifact(path.name, path.parent.name),))
            with suppress(ForkqError):
                yield Upstream(pin, WheelTree(path, path.name, pin.source_prefix), built=True)


def readable_artifact(pin: Pin) -> Artifact:
    """The artifact to read sources from, when any will do: a cached one before this machine's."""
    if pin.source != "wheel":
        return pin.artifacts[0]
    choices = [*Target().ranked(pin.artifacts), *pin.artifacts]
    return next((artifact for artifact in choices if cache.location(artifact).is_file()), choices[0])


def open_upstream(pin: Pin, queue_root: Path, artifact: Artifact | None = None) -> Upstream:
    artifact = artifact or readable_artifact(pin)
    path = obtain(pin, artifact, queue_root)
    if pin.source == "wheel":
        return Upstream(pin, WheelTree(path, artifact.filename, pin.source_prefix), built=True)
    return Upstream(pin, source_tree(path, artifact.filename), built=False)
