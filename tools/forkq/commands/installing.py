"""``apply``, ``status`` and ``revert``."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkq.base.errors import ForkqError, count
from forkq.commands.common import PATH, REFUSED, Session, command
from forkq.commands.selecting import selecting

if TYPE_CHECKING:
    from forkq.outputs.install.locate import Installation
    from forkq.queue import Series
    from forkq.queue.manifest import Manifest
    from forkq.queue.selection import Selection

_VERBS = {  # for a real run, and for a dry run
    "applied": ("Applied", "Would apply"),
    "upgraded": ("Upgraded", "Would upgrade"),
    "unchanged": ("Already applied", "Already applied"),
}
_FORCE = click.option("--force", is_flag=True, help="Discard edits made to patched files after `forkq apply`.")


def _target(function: Callable[..., Any]) -> Callable[..., Any]:
    python = "The engine's interpreter.  [default: forkq's own, else python3]"
    function = click.option("--site", type=PATH, metavar="DIR", help="The engine's site-packages folder.")(function)
    return click.option("--python", metavar="EXE", help=python)(function)


def _find(choices: Sequence["Series"], python: str | None, site: Path | None) -> list["Installation"]:
    from forkq.outputs.install.locate import find_installations

    if python and site:
        raise click.UsageError("--python and --site exclude each other.")
    packages = {series.name.upstream: series.pin.package for series in choices}
    if found := find_installations(packages, python, site):
        return found
    raise ForkqError(
        f"found no {' or '.join(packages) or 'patched distribution'} installed in {site or python or 'this Python'}",
        "Give the engine's interpreter with --python, or its site-packages with --site.",
    )


def _described(installation: "Installation", manifest: "Manifest | None") -> dict[str, Any]:
    return {
        "upstream": installation.upstream,
        "version": installation.version,
        "location": installation.root,
        "series": manifest and manifest.series,
        "label": manifest and manifest.label,
        "via": manifest and manifest.via,
        "selection": manifest and manifest.selection,
        "patches": [patch["name"] for patch in manifest.patches] if manifest else [],
    }


def _selection_lines(manifest: "Manifest | None") -> list[str]:
    from forkq.queue.selection import Selection

    return [f"  selection: {Selection.recorded(manifest.selection)}"] if manifest and manifest.selection else []


@command("apply", "forkq apply --python /opt/venv/bin/python")
@click.argument("name", metavar="[SERIES]", required=False)
@_target
@_FORCE
@click.option("--dry-run", is_flag=True, help="Check everything and list the patched files, but write nothing.")
@click.option(
    "--merge", is_flag=True, help="Merge the nearest series onto whatever is installed; exit 3 on a conflict."
)
@selecting
def apply(
    session: Session,
    name: str | None,
    python: str | None,
    site: Path | None,
    force: bool,
    dry_run: bool,
    merge: bool,
    selection: "Selection",
) -> None:
    """Patch an installed engine in place, all or nothing.

    By default with the series of the installed version. Applying again changes nothing; a changed series or
    another selection replaces what is there.
    """
    from forkq.outputs.install.patching import apply_all

    merger = None
    if merge:  # the merge takes a while to import
        from forkq.refresh.installed import merge_onto

        merger = merge_onto
    with session.queue.reading() as queue:
        named = [queue.series(name)] if name and "/" in name else []
        choices = named or queue.all_series()
        upstreams = {series.name.upstream for series in ([queue.series(name)] if name else choices)}
        found = [installation for installation in _find(choices, python, site) if installation.upstream in upstreams]
        if not found:
            raise ForkqError(
                f"{' or '.join(sorted(upstreams)) or 'the queue'} is not installed there", "Check --python."
            )
        outcomes = apply_all(
            found, choices, named=bool(named), force=force, dry_run=dry_run, selection=selection, merge=merger
        )
    entries, lines = [], []
    for outcome in outcomes:
        entry = _described(outcome.installation, outcome.manifest)
        files = list(outcome.manifest.files) if outcome.manifest and outcome.action != "unchanged" else []
        entries.append(entry | {"action": outcome.action, "files": files, "notes": outcome.notes})
        verb = _VERBS[outcome.action][dry_run]
        lines.append(f"{verb}: {entry['series']} ({count(len(entry['patches']), 'patch')}) in {entry['location']}")
        lines += [*_selection_lines(outcome.manifest), *(f"  {note}" for note in outcome.notes)]
        lines += (f"  {path}" for path in files if dry_run)
    session.report({"installations": entries, "dry_run": dry_run}, lines)


@command("status", "forkq status --python /opt/venv/bin/python")
@_target
@click.option("--require-patched", is_flag=True, help="Exit 1 for a stock engine too; for a container's entry point.")
def status(session: Session, python: str | None, site: Path | None, require_patched: bool) -> int:
    """Verify the engine that Python would import; exit 1 on drift."""
    from forkq.outputs.install.verify import is_current, verify

    with session.queue.reading() as queue:
        results = [verify(installation) for installation in _find(queue.newest_series(), python, site)]
        known = {str(series.name): series for series in queue.all_series()}
        manifests = [result.manifest for result in results if result.manifest]
        current = {m.series: is_current(m, known[m.series]) for m in manifests if m.series in known}
    data, lines = [], []
    for result in results:
        entry = _described(result.installation, result.manifest)
        drift = [{"path": path, "status": fault} for path, fault in result.drift.items()]
        data.append(entry | {"state": result.state, "drift": drift, "current": current.get(entry["series"])})
        origin = f", {entry['series']} ({entry['label']}, by {entry['via']})" if result.manifest else ""
        lines += [f"{result.installation}: {result.state}{origin}", *(f"  {name}" for name in entry["patches"])]
        lines += _selection_lines(result.manifest)
        lines += (f"  {fault}: {path}" for path, fault in result.drift.items())
        if current.get(entry["series"]) is False:
            lines.append(f"The queue in {queue.root} has another version of {entry['series']}.")
        if result.drift:
            lines.append(
                "Keep the edits with `forkq import SERIES --site DIR`; `apply --force` or reinstalling drops them."
            )
        elif result.state == "unknown":
            lines.append("This copy has no dist-info and cannot be verified. Does it shadow the installed one?")
        elif result.state == "stock" and require_patched:
            lines.append("It is not patched. Run `forkq apply`, or install a wheel built by forkq.")
    sound = all(result.state == "patched" or (result.state == "stock" and not require_patched) for result in results)
    session.report({"ok": sound, "installations": data}, lines)
    return 0 if sound else REFUSED


@command("revert", "forkq revert --python /opt/venv/bin/python")
@_target
@_FORCE
def revert(session: Session, python: str | None, site: Path | None, force: bool) -> None:
    """Restore every byte that `apply` changed."""
    from forkq.outputs.install.patching import revert

    with session.queue.reading() as queue:
        outcomes = [revert(installation, force=force) for installation in _find(queue.newest_series(), python, site)]
    data = [_described(outcome.installation, outcome.manifest) | {"action": outcome.action} for outcome in outcomes]
    lines = (f"{o.installation}: {'reverted' if o.manifest else 'not patched, nothing to revert'}" for o in outcomes)
    session.report({"installations": data}, lines)
