"""``forkq status``: whether an installation still is what was installed or applied."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.limits import MIB
from forkq.base.transaction import locked
from forkq.base.tree import FolderTree, is_litter
from forkq.outputs.install.locate import Installation
from forkq.queue import Series
from forkq.queue.manifest import Manifest, sha256
from forkq.queue.selection import Selection
from forkq.upstream import KERNELS
from forkq.upstream.metadata import Row, record_hash

_HASHED_BYTES = 4 * MIB  # compiled extensions are compared by size: hashing them would take seconds


@dataclass(frozen=True)
class Status:
    """*drift* maps each path that differs to ``modified``, ``missing`` or ``added``."""

    installation: Installation
    manifest: Manifest | None
    drift: dict[str, str]

    @property
    def state(self) -> str:
        if self.drift:
            return "drift"
        return "patched" if self.manifest else "stock" if self.installation.dist_info else "unknown"


def is_current(manifest: Manifest, series: Series, selection: Selection | None = None) -> bool:
    """Whether *manifest* was made from *series* as it is now, with *selection* or else the one that it records."""
    try:
        selection = selection or Selection.recorded(manifest.selection)
        names, record = selection.names_in(series), selection.record(series)
    except ForkqError:  # the series no longer has that profile or patch
        return False
    patches = [patch for patch in series.read()[0] if patch.name in names]
    return manifest.label == Manifest.describe(series.pin, patches, series.queue.kernels(), {}, "", record).label


def verify(installation: Installation) -> Status:
    with locked(installation.root, shared=True):
        manifest = installation.manifest()
        drift = patched_drift(installation, manifest) if manifest else _unrecorded_kernels(installation, ())
        site = installation.dist_info.parent if installation.dist_info else installation.root
        for row in installation.record().values():
            outside = row.path.startswith(("../", "/")) or row.path.endswith(".pyc")  # installers rewrite those
            if not outside and row.path not in drift and (fault := _fault(site / row.path, row)):
                drift[row.path] = fault
    return Status(installation, manifest, dict(sorted(drift.items())))


def patched_drift(installation: Installation, manifest: Manifest) -> dict[str, str]:
    """How the files that forkq wrote differ from *manifest*."""
    drift = {}
    for name, expected in manifest.files.items():
        path = installation.root / name
        found = sha256(path.read_bytes()) if path.is_file() else None
        if found != expected:
            drift[name] = "missing" if found is None else "added" if expected is None else "modified"
    return drift | _unrecorded_kernels(installation, manifest.files)


def _unrecorded_kernels(installation: Installation, recorded: Container[str]) -> dict[str, str]:
    """Without a manifest, these are what is left to show that ``apply`` ran and its records are lost."""
    folder = f"{installation.package.replace('.', '/')}/{KERNELS}"
    if not recorded and ((installation.root / folder).is_symlink() or not installation.dist_info):
        return {}  # a checkout, or a copy that cannot be verified at all
    kernels = FolderTree(installation.root, [folder])
    return {name: "added" for name in kernels if name not in recorded and not is_litter(name)}


def _fault(path: Path, row: Row) -> str | None:
    if not row.hash.startswith("sha256="):
        return None
    try:
        size = path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    same = (
        str(size) == row.size if size > _HASHED_BYTES else path.is_file() and record_hash(path.read_bytes()) == row.hash
    )
    return None if same else "modified"
