"""``forkq apply`` and ``forkq revert``."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from forkq.base.errors import ForkqError, Problem
from forkq.base.transaction import Content, commit, locked
from forkq.base.tree import File, Overlay, git_mode, is_inside
from forkq.check import Checked, check_series
from forkq.outputs.install import originals as store
from forkq.outputs.install.locate import Installation
from forkq.outputs.install.originals import Originals
from forkq.outputs.install.verify import is_current, patched_drift
from forkq.queue import Series
from forkq.queue import manifest as manifests
from forkq.queue.manifest import Manifest
from forkq.upstream import Upstream
from forkq.upstream.fetch import open_upstream
from forkq.upstream.fingerprints import fingerprint, read_fingerprints
from forkq.upstream.metadata import Row, read_record, rewrite_metadata, write_record


@dataclass(frozen=True)
class Outcome:
    """*action* is ``applied``, ``upgraded``, ``reverted`` or ``unchanged``."""

    installation: Installation
    action: str
    manifest: Manifest | None


def series_for(installation: Installation, choices: Sequence[Series]) -> Series:
    """The series of the installed version; for a build with a local label, else that of its public version."""
    version, name = installation.version, installation.upstream
    if version is None:
        raise _no_metadata(installation)
    ours = [series for series in choices if series.name.upstream == name]
    for wanted in (str(version), version.public):
        if found := next((series for series in ours if str(series.name.version) == wanted), None):
            return found
    wheel = " --wheel FILE" if version.local or version.is_devrelease else ""
    raise ForkqError(
        f"{installation} does not fit {' or '.join(str(series.name) for series in ours) or 'any series of the queue'}",
        f"Carry a series to it with `forkq refresh {ours[-1].name if ours else 'SERIES'} --to {version}{wheel}`.",
    )


def apply_all(
    installations: Sequence[Installation], choices: Sequence[Series], *, force: bool = False
) -> list[Outcome]:
    """Give each installation its series. All are checked before one is written."""
    with ExitStack() as held:
        for root in sorted({installation.root for installation in installations}):
            held.enter_context(locked(root))
        plans = [_plan(installation, series_for(installation, choices), force) for installation in installations]
        return [plan.write() for plan in plans]


def _plan(installation: Installation, series: Series, force: bool) -> "Plan":
    current = installation.manifest()
    if current and current.via == "wheel":
        return _plan_for_wheel(installation, series, current)
    originals = _originals(installation, current, force=force)
    checked = _check(installation, series, originals)
    manifest = checked.manifest(checked.site_changes(), "apply")
    if manifest == current and not patched_drift(installation, manifest):
        return Plan(Outcome(installation, "unchanged", current), {})
    outcome = Outcome(installation, "upgraded" if current else "applied", manifest)
    return Plan(outcome, _writes(installation, checked, manifest, originals))


@dataclass(frozen=True)
class Plan:
    outcome: Outcome
    files: Originals

    def write(self) -> Outcome:
        root = self.outcome.installation.root
        commit(root, {Path(os.path.normpath(root / name)): content for name, content in self.files.items()}, prune=True)
        return self.outcome


def revert(installation: Installation, *, force: bool = False) -> Outcome:
    with locked(installation.root):
        current = installation.manifest()
        if current is None:
            return Outcome(installation, "unchanged", None)
        if current.via == "wheel":
            stock = f"{installation.upstream}=={installation.version}"
            hint = f"Install upstream's: `pip install --force-reinstall --no-deps {stock}`."
            raise ForkqError(f"{installation} came from a forkq wheel, so there are no originals to restore", hint)
        originals = _originals(installation, current, force=force)
        stale = dict.fromkeys(_bytecode(installation.root, originals))
        return Plan(Outcome(installation, "reverted", current), stale | originals).write()


def _no_metadata(installation: Installation) -> ForkqError:
    hint = "Install it with pip or uv. Is PYTHONPATH pointing at a copy?"
    return ForkqError(
        f"the {installation.package} in {installation.root} has no dist-info, so its version is unknown", hint
    )


def _plan_for_wheel(installation: Installation, series: Series, current: Manifest) -> Plan:
    if not is_current(current, series) or patched_drift(installation, current):
        raise ForkqError(
            f"{installation} came from a forkq wheel ({current.label}), and differs from {series.name}",
            "Build the new wheel with `forkq wheels` and install it, or reinstall upstream's and apply.",
        )
    return Plan(Outcome(installation, "unchanged", current), {})


def _originals(installation: Installation, current: Manifest | None, *, force: bool) -> Originals:
    """What an earlier ``apply`` replaced. Refuses to go on if that would lose someone's edit."""
    if current is None or installation.dist_info is None:
        return {}
    originals = store.unpack(installation.dist_info)
    own = _relative(installation, installation.dist_info)
    if not all(is_inside(name.removeprefix(f"{own}/")) for name in originals):
        raise ForkqError(f"{store.FILENAME} names a path outside the installation", "Reinstall the distribution.")
    edited = [
        name
        for name, fault in patched_drift(installation, current).items()
        if fault != "missing" and (installation.root / name).read_bytes() != getattr(originals.get(name), "data", None)
    ]
    if edited and not force:
        raise ForkqError(
            f"{installation} has drifted: {', '.join(edited[:5])} changed after `forkq apply`",
            f"Keep the edits with `forkq import {current.series} --site {installation.root}`; --force discards them.",
        )
    return dict.fromkeys(edited) | originals


def _check(installation: Installation, series: Series, originals: Originals) -> Checked:
    """Check *series* against the installation as it was before any ``apply``."""
    pin = series.pin
    restored = {
        pin.source_prefix + name: File(c.data, git_mode(c.permissions or 0)) if c else None
        for name, c in originals.items()
    }
    stock = Overlay(installation.tree(pin.source_prefix), restored)
    touched = {diff.old for patch in series.read()[0] for diff in patch.files if diff.old and diff.old in stock}
    if (prints := read_fingerprints(series.folder)) is None:
        pinned = open_upstream(pin, series.queue.root).tree
        prints = {fingerprint(path, pinned[path]) for path in touched if path in pinned}
    if foreign := sorted(path for path in touched if fingerprint(path, stock[path]) not in prints):
        version = installation.version
        target = version if version and version != pin.name.version else f"{version}+vendor"
        raise ForkqError(
            f"{installation} is not the pinned {pin.name}: a vendor build, or edited by something else",
            f"For a vendor build, pin that build and refresh onto it: `forkq refresh {pin.name} --to {target} --wheel "
            f"FILE`. To keep edits, `forkq import {pin.name} --site {installation.root}`, then reinstall.",
            [Problem("differs from the pinned file", path=path) for path in foreign],
        )
    return check_series(series, Upstream(pin, stock, built=True)).require()


def _writes(installation: Installation, checked: Checked, manifest: Manifest, earlier: Originals) -> Originals:
    root, dist_info = installation.root, installation.dist_info
    if dist_info is None:
        raise _no_metadata(installation)
    info = _relative(installation, dist_info)

    def original(name: str) -> Content | None:
        return earlier[name] if name in earlier else store.capture(root / name)

    changes = checked.site_changes()
    for name in changes:
        if not (root / name).parent.resolve().is_relative_to((root / name.partition("/")[0]).resolve().parent):
            raise ForkqError(f"{root / name} lies behind a link that leaves the installation", "Replace the link.")
    files: Originals = {name: _content(file, original(name)) for name, file in changes.items()}
    files |= dict.fromkeys([*_bytecode(root, changes), *(name for name in earlier if name.endswith(".pyc"))])
    if (overrides := checked.series.pin.overrides) and (metadata := original(f"{info}/METADATA")):
        files[f"{info}/METADATA"] = Content(rewrite_metadata(metadata.data, overrides))
    files[f"{info}/{manifests.FILENAME}"] = Content(manifest.to_bytes(), 0o644)
    kept, record = f"{info}/{store.FILENAME}", f"{info}/RECORD"
    originals = {name: original(name) for name in (*files, kept, record)}
    originals = {name: c for name, c in originals.items() if not name.endswith(".pyc") or _was_stock(name, earlier)}
    files[kept] = Content(store.pack(originals), 0o644)
    if stock_record := originals[record]:
        rows = read_record(stock_record.data)
        for name, content in files.items():
            path = os.path.relpath(root / name, dist_info.parent)
            if content is None:
                rows.pop(path, None)
            elif is_inside(path):  # uninstalling an editable install must leave its sources alone
                rows[path] = Row.of(path, content.data)
        files[record] = Content(write_record(rows.values()))
    return dict.fromkeys(_bytecode(root, earlier)) | earlier | files


def _was_stock(bytecode: str, earlier: Originals) -> bool:
    """False for bytecode that Python compiled from a file that an earlier ``apply`` wrote."""
    folder, _, name = bytecode.replace("__pycache__/", "").rpartition("/")
    return bytecode in earlier or f"{folder}/{name.partition('.')[0]}.py".lstrip("/") not in earlier


def _content(file: File | None, original: Content | None) -> Content | None:
    if file is None:
        return None
    same_mode = original and git_mode(original.permissions or 0) == file.mode
    return Content(file.data, original.permissions if original and same_mode else file.mode & 0o777)


def _bytecode(root: Path, names: Iterable[str]) -> list[str]:
    """The cached bytecode of *names*, which Python may run instead of a changed source."""
    sources = (root / name for name in names if name.endswith(".py"))
    cached = (path for source in sources for path in source.parent.glob(f"__pycache__/{escape(source.stem)}.*.pyc"))
    return [path.relative_to(root).as_posix() for path in cached]


def _relative(installation: Installation, path: Path) -> str:
    return os.path.relpath(path, installation.root)
