"""Finding the copy of a distribution that a Python would import, without importing it."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from forkq.base.errors import ForkqError
from forkq.base.text import decode
from forkq.base.tree import FolderTree
from forkq.queue.manifest import FILENAME, Manifest
from forkq.upstream.metadata import Row, read_record, stated_version

_EGG = ".egg-info"
# Runs in the target interpreter. The working folder, first on its path, is not part of the installation.
_PROBE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util, json
def place(name):
    spec = importlib.util.find_spec(name)
    return spec and (list(spec.submodule_search_locations or ()) or [spec.origin])[0]
print()
print(json.dumps({"path": sys.path, "places": {name: place(name) for name in sys.argv[1:]}}))
"""


@dataclass(frozen=True)
class Installation:
    """*root* holds the package. *dist_info* lies elsewhere in an editable install, and a bare copy has none.

    After ``setup.py develop``, *dist_info* is the egg-info folder.
    """

    upstream: str
    package: str
    root: Path
    dist_info: Path | None

    @property
    def metadata(self) -> Path | None:
        return self.dist_info and _metadata_file(self.dist_info)

    @cached_property
    def version(self) -> Version | None:
        """Upstream's version: without the label of a forkq wheel."""
        if not self.metadata:
            return None
        if not (version := stated_version(self.metadata.read_bytes())):
            raise ForkqError(f"{self.metadata} has no valid version", "Reinstall it.")
        return Version(re.sub(r"[+.]forkq\..*", "", str(version)))

    @property
    def editable(self) -> bool:
        return self.dist_info is not None and (self.dist_info.parent != self.root or self.dist_info.suffix == _EGG)

    @property
    def backup(self) -> Path:
        """Where an editable install has a second copy of forkq's records: reinstalling it replaces its dist-info."""
        return self.root / ".forkq-applied" / self.upstream

    @property
    def records(self) -> Path | None:
        """The folder that holds the manifest, if forkq has patched this installation."""
        folders = (self.dist_info, self.backup if self.editable else None)
        return next((folder for folder in folders if folder and (folder / FILENAME).is_file()), None)

    def manifest(self) -> Manifest | None:
        path = self.records and self.records / FILENAME
        return Manifest.parse(path.read_bytes(), str(path)) if path else None

    def record(self) -> dict[str, Row]:
        path = self.dist_info and self.dist_info / "RECORD"
        return read_record(path.read_bytes()) if path and path.is_file() else {}

    def tree(self, prefix: str) -> FolderTree:
        top = self.package.partition(".")[0]
        recorded = (
            {path.partition("/")[0] for path in self.record()}
            if self.dist_info and self.dist_info.parent == self.root
            else set()
        )
        tops = {name for name in recorded | {top} if name.removesuffix(".py").isidentifier() and name != "__pycache__"}
        return FolderTree(self.root, sorted(tops), prefix, follow=True)

    def __str__(self) -> str:
        return f"{self.upstream} {self.version or '(no metadata)'} in {self.root}"


def find_installations(packages: Mapping[str, str], python: str | None, site: Path | None) -> list[Installation]:
    """The installed ones of *packages* (distribution to import name), and whatever else forkq has patched there."""
    found = _search(packages, python, site)
    # A queue may have series for both `sglang` and `sglang-cpu`. The installed name decides whose the package is.
    named = {(each.root, each.package) for each in found if _is_named(each.dist_info, each.upstream)}
    return [e for e in found if _is_named(e.dist_info, e.upstream) or (e.root, e.package) not in named]


def _search(packages: Mapping[str, str], python: str | None, site: Path | None) -> list[Installation]:
    if site:
        if not site.is_dir():
            raise ForkqError(f"there is no folder {site}", "Give a site-packages folder, or use --python.")
        folders = _site_folders(site)
        known = {**_patched_in(folders), **packages}
        return [found for name, package in known.items() if (found := locate_in(site, name, package))]
    if python:
        return _ask(python, packages)
    on_path = shutil.which("python3")  # forkq may live in an environment of its own
    return _ask(sys.executable, packages) or (_ask(on_path, packages) if on_path else [])


def locate_in(folder: Path, upstream: str, package: str) -> Installation | None:
    """*folder* is site-packages, the package in it, or an environment's root."""
    top = package.partition(".")[0]
    for site in _site_folders(folder):
        if (site / top).is_dir() or (site / f"{top}.py").is_file():
            return Installation(upstream, package, site, _metadata_of(upstream, top, site, []))
    return None


def _site_folders(folder: Path) -> list[Path]:
    folder = folder.resolve()
    return (
        [folder.parent]
        if (folder / "__init__.py").is_file()
        else [folder, *sorted(folder.glob("lib/python*/*-packages"))]
    )


def _patched_in(folders: list[Path]) -> dict[str, str]:
    records = (path for folder in folders for path in folder.glob(f"*.*-info/{FILENAME}"))
    manifests = (Manifest.parse(path.read_bytes(), str(path)) for path in records)
    return {manifest.series.partition("/")[0]: manifest.pin["package"] for manifest in manifests}


def _metadata_file(info: Path) -> Path:
    return info / ("PKG-INFO" if info.suffix == _EGG else "METADATA")


def _is_named(info: Path | None, upstream: str) -> bool:
    return info is not None and canonicalize_name(info.stem.partition("-")[0]) == upstream


def _provides(info: Path, top: str) -> bool:
    """Whether the distribution, whatever its name, installed the package *top*. A plugin that adds files did not."""
    record, listing = info / "RECORD", info / "top_level.txt"
    if record.is_file() and (info.parent / top).exists():
        return f"\n{top}/__init__.py," in "\n" + decode(record.read_bytes())
    return listing.is_file() and top in decode(listing.read_bytes()).split()


def _is_editable(info: Path) -> bool:
    origin = info / "direct_url.json"
    return origin.is_file() and re.search(rb'"editable": *true', origin.read_bytes()) is not None


def _ask(python: str, packages: Mapping[str, str]) -> list[Installation]:
    tops = {name: package.partition(".")[0] for name, package in packages.items()}
    executable = str(Path(python, "bin/python")) if Path(python).is_dir() else python
    hint = "Give the engine's interpreter with --python, or its site-packages with --site."
    try:
        command = [executable, "-B", "-c", _PROBE, *tops.values()]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        answer = json.loads(result.stdout.splitlines()[-1])
        folders, places = [Path(entry).resolve() for entry in answer["path"]], answer["places"]
    except OSError as error:
        raise ForkqError(f"cannot run {python}: {error.strerror}", hint) from None
    except (ValueError, LookupError, TypeError, subprocess.TimeoutExpired):
        raise ForkqError(f"{python} did not answer as a Python interpreter does", hint) from None
    if more := {name: package for name, package in _patched_in(folders).items() if name not in packages}:
        return _ask(python, {**packages, **more})
    roots = {name: Path(places[top]).parent.resolve() for name, top in tops.items() if places.get(top)}
    return [
        Installation(name, packages[name], root, _metadata_of(name, tops[name], root, folders))
        for name, root in roots.items()
    ]


def _metadata_of(upstream: str, top: str, root: Path, folders: list[Path]) -> Path | None:
    """The dist-info beside the package, that of an editable install, or an egg-info; never that of a shadowed copy."""
    groups = [
        sorted(root.glob("*.dist-info")),
        *(sorted(filter(_is_editable, folder.glob("*.dist-info"))) for folder in folders),
        sorted(root.glob(f"*{_EGG}")),
    ]
    for group in groups:
        infos = [info for info in group if _metadata_file(info).is_file()]
        found = [info for info in infos if _is_named(info, upstream)] or [i for i in infos if _provides(i, top)]
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            hint = f"Uninstall {upstream} until none is left, then install it."
            raise ForkqError(f"{found[0].parent} holds {names}", hint)
        if found:
            return found[0]
    return None
