"""Choosing the series for an installation: by its version, and by its files where the version does not decide."""

from collections.abc import Sequence

from packaging.version import Version

from forkq.base.errors import ForkqError
from forkq.base.tree import Tree
from forkq.outputs.install.locate import Installation
from forkq.queue import Series
from forkq.upstream.fingerprints import fingerprint, read_fingerprints

_VERSION_FILES = ("/_version.py", "/version.py")  # the build writes these


def series_for(
    installation: Installation, choices: Sequence[Series], *, named: bool = False, nearest: bool = False
) -> Series:
    """The one of *choices* that fits. With *named*, the user chose it, which is enough for an untagged build.

    With *nearest*, if none fits: the one applied already, else the one whose release shares the most files with it.
    """
    version = installation.version
    if version is None:
        raise no_metadata(installation)
    ours = [series for series in choices if series.name.upstream == installation.upstream]
    fitting = [series for series in ours if Version(series.name.version.public) == Version(version.public)]
    if version.local and (exact := [series for series in fitting if series.name.version == version]):
        return exact[0]
    untagged = version.is_devrelease or not any(version.release)
    if untagged and not fitting:
        fitting = ours if named else _applied(installation, ours) or _identical(installation, ours)
    if len(fitting) > 1:  # a vendor's build may keep upstream's version
        fitting = _applied(installation, fitting) or sorted(fitting, key=lambda s: len(_unknown_files(installation, s)))
    if fitting:
        return fitting[0]
    if nearest and ours:
        older = [series for series in reversed(ours) if series.name.version <= version]
        ranked = _applied(installation, ours) or [*older, *(series for series in ours if series not in older)]
        return min(ranked, key=lambda series: len(_unknown_files(installation, series)))
    newest = ours[-1].name if ours else "SERIES"
    target = f"--site {installation.root}" if version.local or untagged else f"--to {version}"
    hint = f"Add --merge to merge the nearest series onto it, or carry one to it: `forkq refresh {newest} {target}`."
    if untagged:
        hint += f" If it was built from a release, name that series: `forkq apply {newest}`."
    names = " or ".join(str(series.name) for series in ours) or "any series of the queue"
    raise ForkqError(f"{installation} does not fit {names}", hint)


def no_metadata(installation: Installation) -> ForkqError:
    return ForkqError(
        f"the {installation.package} in {installation.root} has no dist-info, so its version is unknown",
        "Install it with pip or uv. Is PYTHONPATH pointing at a copy?",
    )


def _applied(installation: Installation, choices: Sequence[Series]) -> list[Series]:
    manifest = installation.manifest()
    return [series for series in choices if manifest and manifest.series == str(series.name)]


def _identical(installation: Installation, choices: Sequence[Series]) -> list[Series]:
    return [series for series in choices if not _unknown_files(installation, series)]


def _unknown_files(installation: Installation, series: Series) -> list[str]:
    return unknown_files(installation.tree(series.pin.source_prefix), series)


def unknown_files(tree: Tree, series: Series) -> list[str]:
    """The Python files of *tree* that the release pinned by *series* does not have, byte for byte."""
    prints = read_fingerprints(series.folder) or set()
    sources = (path for path in tree if path.endswith(".py") and not path.endswith(_VERSION_FILES))
    return [path for path in sources if fingerprint(path, tree[path]) not in prints]
