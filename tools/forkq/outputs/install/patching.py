"""``forkq apply`` and ``forkq revert``."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from forkq.base.errors import ForkqError, Problem
from forkq.base.transaction import Content, commit, locked
from forkq.base.tree import File, Overlay, Tree, git_mode, is_inside, parents
from forkq.check import Checked, check_series
from forkq.outputs.install import originals as store
from forkq.outputs.install.choosing import no_metadata, series_for, unknown_files
from forkq.outputs.install.locate import Installation
from forkq.outputs.install.originals import Originals
from forkq.outputs.install.verify import is_current, patched_drift
from forkq.patch import Patch
from forkq.queue import Series
from forkq.queue import manifest as manifests
from forkq.queue.manifest import Manifest
from forkq.queue.selection import WHOLE, Selection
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
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Merged:
    """A series on other files than its pin's. *patches* are as the queue has them."""

    checked: Checked
    patches: list[Patch]
    notes: list[str]

    def manifest(self) -> Manifest:
        checked, series = self.checked, self.checked.series
        files, selection = checked.site_changes(), checked.selection.record(series)
        return Manifest.describe(series.pin, self.patches, checked.kernels, files, "apply --merge", selection)


Merger = Callable[[Installation, Upstream, Series, Selection], Merged]


def apply_all(
    installations: Sequence[Installation],
    choices: Sequence[Series],
    *,
    named: bool = False,
    force: bool = False,
    dry_run: bool = False,
    selection: Selection = WHOLE,
    merge: Merger | None = None,
) -> list[Outcome]:
    """Give each installation its series, or with *merge* the nearest. All are checked before one is written."""
    with ExitStack() as held:
        for root in sorted({installation.root for installation in installations}):
            held.enter_context(locked(root))
        plans = []
        for each in installations:
            ours = [series for series in choices if series.name.upstream == each.upstream]
            series = series_for(each, selection.offered_by(ours) if merge else ours, named=named, nearest=bool(merge))
            plans.append(_plan(each, series, selection, force, merge))
        return [plan.outcome if dry_run else plan.write() for plan in plans]


def _plan(
    installation: Installation, series: Series, selection: Selection, force: bool, merge: Merger | None
) -> "Plan":
    current = installation.manifest()
    if current and current.via == "wheel":
        return _plan_for_wheel(installation, series, selection, current)
    originals = _originals(installation, current)
    prefix, notes = series.pin.source_prefix, []
    stock = Upstream(series.pin, _restored(installation.tree(prefix), originals, prefix), built=True)
    if merge and unknown_files(stock.tree, series):
        merged = merge(installation, stock, series, selection)
        checked, manifest, notes = merged.checked, merged.manifest(), merged.notes
    else:
        checked = _check(installation, series, selection, stock)
        manifest = checked.manifest(checked.site_changes(), "apply")
    reinstalled = installation.records != installation.dist_info
    if manifest == current and not reinstalled and not patched_drift(installation, manifest):
        return Plan(Outcome(installation, "unchanged", current), {})
    outcome = Outcome(installation, "upgraded" if current else "applied", manifest, notes)
    files = _writes(installation, checked, manifest, originals)
    if not force:
        _require_no_loss(installation, current, originals, files)
    return Plan(outcome, files)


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
        originals = _originals(installation, current)
        if not force:
            _require_no_loss(installation, current, originals)
        stale = dict.fromkeys(_bytecode(installation.root, originals))
        return Plan(Outcome(installation, "reverted", current), stale | originals).write()


def _plan_for_wheel(installation: Installation, series: Series, selection: Selection, current: Manifest) -> Plan:
    selection.names_in(series)  # an unknown name is reported as such
    if not is_current(current, series, selection) or patched_drift(installation, current):
        raise ForkqError(
            f"{installation} came from a forkq wheel ({current.label}), and differs from {series.name}",
            "Build the new wheel with `forkq wheels` and install it, or reinstall upstream's and apply.",
        )
    return Plan(Outcome(installation, "unchanged", current), {})


def _originals(installation: Installation, current: Manifest | None) -> Originals:
    """What an earlier ``apply`` replaced, and nothing for the files that were added to the kernels since."""
    if current is None or installation.records is None:
        return {}
    originals = store.unpack(installation.records)
    own = _relative(installation, installation.records)
    if installation.records == installation.backup:
        # It was reinstalled, perhaps after a `git pull`: only the files that still are as forkq wrote them are ours.
        ours = current.files.keys() - patched_drift(installation, current).keys()
        originals = {name: file for name, file in originals.items() if name in ours or name.startswith(f"{own}/")}
    if not all(is_inside(name.removeprefix(f"{own}/")) for name in originals):
        raise ForkqError(f"{store.FILENAME} names a path outside the installation", "Reinstall the distribution.")
    return dict.fromkeys(_edited(installation, current)) | originals


def _edited(installation: Installation, current: Manifest) -> list[str]:
    if installation.records in (None, installation.backup):
        return []
    return [name for name, fault in patched_drift(installation, current).items() if fault != "missing"]


def _require_no_loss(installation: Installation, current: Manifest | None, *known: Originals) -> None:
    """Refuse to overwrite a file that was edited after ``apply``, unless it is now as in one of *known*."""
    if current is None:
        return
    lost = [
        name
        for name in _edited(installation, current)
        if (installation.root / name).read_bytes() not in [getattr(files.get(name), "data", None) for files in known]
    ]
    if lost:
        raise ForkqError(
            f"{installation} has drifted: {', '.join(lost[:5])} changed after `forkq apply`",
            f"Keep the edits with `forkq import {current.series} --site {installation.root}`, and then "
            "`forkq apply`; --force discards them.",
        )


def stock_tree(installation: Installation, tree: Tree) -> Tree:
    """*tree*, which has files of the installation, as it was before any ``apply``."""
    current = installation.manifest()
    if current and current.via == "wheel":
        raise ForkqError(f"{installation} came from a forkq wheel, so it is patched already", "Install upstream's.")
    originals = _originals(installation, current)
    _require_no_loss(installation, current, originals)
    return _restored(tree, originals, "")


def _restored(tree: Tree, originals: Originals, prefix: str) -> Tree:
    files = {prefix + n: File(c.data, git_mode(c.permissions or 0)) if c else None for n, c in originals.items()}
    return Overlay(tree, files)


def _check(installation: Installation, series: Series, selection: Selection, upstream: Upstream) -> Checked:
    """Check *series* against *upstream*: the installation as it was before any ``apply``."""
    pin, stock = series.pin, upstream.tree
    names = selection.names_in(series)
    patches = [patch for patch in series.read()[0] if patch.name in names]
    touched = {diff.old for patch in patches for diff in patch.files if diff.old and diff.old in stock}
    if (prints := read_fingerprints(series.folder)) is None:
        pinned = open_upstream(pin, series.queue.root).tree
        prints = {fingerprint(path, pinned[path]) for path in touched if path in pinned}
    if foreign := sorted(path for path in touched if fingerprint(path, stock[path]) not in prints):
        raise ForkqError(
            f"{installation} is not the pinned {pin.name}: a vendor build, or edited by something else",
            f"For a vendor build, add --merge, or carry the series to it: `forkq refresh {pin.name} --site "
            f"{installation.root}`. To keep edits, `forkq import {pin.name} --site {installation.root}`, "
            "then reinstall.",
            [Problem("differs from the pinned file", path=path) for path in foreign],
        )
    return check_series(series, upstream, selection=selection).require()


def _writes(installation: Installation, checked: Checked, manifest: Manifest, earlier: Originals) -> Originals:
    root, dist_info = installation.root, installation.dist_info
    if dist_info is None or installation.metadata is None:
        raise no_metadata(installation)
    info = _relative(installation, dist_info)

    def original(name: str) -> Content | None:
        return earlier[name] if name in earlier else store.capture(root / name)

    changes = checked.site_changes()
    for name in changes:
        if not (root / name).parent.resolve().is_relative_to((root / name.partition("/")[0]).resolve().parent):
            raise ForkqError(f"{root / name} lies behind a link that leaves the installation", "Replace the link.")
        if blocker := next((parent for parent in parents(name) if (root / parent).is_file()), None):
            raise ForkqError(f"`apply` cannot turn the file {blocker} into a folder", "Install a wheel of the series.")
    files: Originals = {name: _content(file, original(name)) for name, file in changes.items()}
    files |= dict.fromkeys([*_bytecode(root, changes), *(name for name in earlier if name.endswith(".pyc"))])
    metadata = _relative(installation, installation.metadata)
    if (overrides := checked.series.pin.overrides) and (stock_metadata := original(metadata)):
        files[metadata] = Content(rewrite_metadata(stock_metadata.data, overrides))
    folders = [info]
    if installation.editable:
        folders.append(_relative(installation, installation.backup))
        files[f"{folders[1]}/.gitignore"] = Content(b"*\n", 0o644)
    files |= {f"{folder}/{manifests.FILENAME}": Content(manifest.to_bytes(), 0o644) for folder in folders}
    kept, record = [f"{folder}/{store.FILENAME}" for folder in folders], f"{info}/RECORD"
    originals = {name: original(name) for name in (*files, *kept, record)}
    originals = {name: c for name, c in originals.items() if not name.endswith(".pyc") or _was_stock(name, earlier)}
    files |= dict.fromkeys(kept, Content(store.pack(originals), 0o644))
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
