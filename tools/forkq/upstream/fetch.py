"""From a pin to upstream's tree: out of the cache if possible, else from where the pin says."""

from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.upstream import Upstream, cache
from forkq.upstream.archive import WheelTree, source_tree
from forkq.upstream.pin import Artifact, Pin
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
    else:
        from unearth import Link

        from forkq.upstream.index import Index

        if artifact.url:
            Index().download(Link(artifact.url), artifact.sha256)
        else:
            Index().fetch(pin.name.upstream, artifact)
    return cache.location(artifact)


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
