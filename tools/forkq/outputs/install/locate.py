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
from packaging.version import InvalidVersion, Version

from forkq.base.errors import ForkqError
from forkq.base.text import decode
from forkq.base.tree import FolderTree
from forkq.queue.manifest import FILENAME, Manifest
from forkq.upstream.metadata import Row, read_record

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
    """*root* holds the package. *dist_info* lies elsewhere in an editable install, and a bare copy has none."""

    upstream: str
    package: str
    root: Path
    dist_info: Path | None

    @cached_property
    def version(self) -> Version | None:
        """Upstream's version: without the label of a forkq wheel."""
        if not self.dist_info:
            return None
        match = re.search(r"^Version: *(\S+)", decode((self.dist_info / "METADATA").read_bytes()), re.MULTILINE)
        try:
            return Version(re.sub(r"[+.]forkq\..*", "", match[1] if match else ""))
        except InvalidVersion:
            raise ForkqError(f"{self.dist_info}/METADATA has no valid version", "Reinstall it.") from None

    def manifest(self) -> Manifest | None:
        path = self.dist_info and self.dist_info / FILENAME
        return Manifest.parse(path.read_bytes(), str(path)) if path and path.is_file() else None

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
            return Installation(upstream, package, site, _dist_info(upstream, [site]))
    return None


def _site_folders(folder: Path) -> list[Path]:
    folder = folder.resolve()
    return (
        [folder.parent]
        if (folder / "__init__.py").is_file()
        else [folder, *sorted(folder.glob("lib/python*/*-packages"))]
    )


def _patched_in(folders: list[Path]) -> dict[str, str]:
    records = (path for folder in folders for path in folder.glob(f"*.dist-info/{FILENAME}"))
    manifests = (Manifest.parse(path.read_bytes(), str(path)) for path in records)
    return {manifest.series.partition("/")[0]: manifest.pin["package"] for manifest in manifests}


def _dist_info(upstream: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        found = [
            path.parent
            for path in sorted(folder.glob("*.dist-info/METADATA"))
            if canonicalize_name(path.parent.name.partition("-")[0]) == upstream
        ]
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise ForkqError(f"{folder} holds {names}", f"Uninstall {upstream} until none is left, then install it.")
        if found:
            return found[0]
    return None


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
    return [Installation(name, packages[name], root, _metadata_of(name, root, folders)) for name, root in roots.items()]


def _metadata_of(upstream: str, root: Path, folders: list[Path]) -> Path | None:
    """The dist-info beside the package, or that of an editable install; never that of a copy it shadows."""
    if beside := _dist_info(upstream, [root]):
        return beside
    other = _dist_info(upstream, folders)
    origin = other and other / "direct_url.json"
    return other if origin and origin.is_file() and re.search(rb'"editable": *true', origin.read_bytes()) else None
