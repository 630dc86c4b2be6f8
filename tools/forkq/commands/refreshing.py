"""``refresh``, and the report that ``add`` and ``propagate`` share with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkq.base.errors import count
from forkq.commands.common import CONFLICT, PATH, REFUSED, Session, command, problems_json, shown

if TYPE_CHECKING:
    from forkq.refresh.carry import CarriedPatch
    from forkq.refresh.run import Report


@command("refresh", "forkq refresh vllm/0.35.0 --to latest --dry-run\nforkq refresh --continue")
@click.argument("name", metavar="[SERIES]", required=False)
@click.argument("more", metavar="", nargs=-1)
@click.option("--to", "version", metavar="VERSION", help="The release to carry it to, older or newer, or `latest`.")
@click.option("--wheel", "wheels", multiple=True, metavar="FILE|URL", help="Pin this wheel of that release.")
@click.option("--site", type=PATH, metavar="DIR", help="Carry it to the installation in this site-packages folder.")
@click.option("--rev", metavar="REV", help="That release's commit, for a git pin.  [default: vVERSION]")
@click.option(
    "--patch", "only", multiple=True, metavar="NAME...", help="Carry only these, also into an existing series."
)
@click.option("--dry-run", is_flag=True, help="Report on every file, past conflicts, and write nothing.")
@click.option("--continue", "continuing", is_flag=True, help="Go on with the stopped patch as it is in the checkout.")
@click.option("--accept", is_flag=True, help="Go on, with the proposals for the files that you left as they were.")
@click.option("--skip", is_flag=True, help="Go on without the stopped patch.")
@click.option("--abort", is_flag=True, help="Give the refresh up.")
@click.option("--forget", is_flag=True, help="Forget the remembered resolutions.")
@click.option("--status", is_flag=True, help="Say where a stopped refresh stands.")
def refresh(
    session: Session,
    name: str | None,
    more: tuple[str, ...],
    version: str | None,
    wheels: tuple[str, ...],
    site: Path | None,
    rev: str | None,
    only: tuple[str, ...],
    dry_run: bool,
    continuing: bool,
    accept: bool,
    skip: bool,
    abort: bool,
    forget: bool,
    status: bool,
) -> int:
    """Carry a series to another release, as a new series.

    Without --to, renumber its hunks in place. A patch that conflicts or comes out broken stops the refresh with status
    3, in a git checkout.
    """
    from forkq.outputs.install.packing import pack_site
    from forkq.refresh import memory, resuming, run
    from forkq.refresh.renumber import renumber

    actions = (continuing or accept) + skip + abort + forget + status
    if actions > 1 or (actions and (version or wheels or site or rev or only or dry_run)):
        raise click.UsageError("--continue, --skip, --abort, --status and --forget each stand alone.")
    if not actions and not name:
        raise click.UsageError("Give a SERIES, or --continue, --skip or --abort.")
    if site and (wheels or rev):
        raise click.UsageError("--site, --wheel and --rev exclude each other.")
    if (not (version or site) and (wheels or rev or only)) or (more and not only):
        raise click.UsageError("Name the release with --to VERSION.")
    with session.queue.reading() if dry_run or status else session.queue.writing() as queue:
        if status:
            stands = resuming.standing(queue)
            session.report(stands, _standing_lines(stands))
            return 0
        if forget:
            session.report({"patches": []}, [f"Forgot {count(memory.forget(queue), 'resolution')}."])
            return 0
        if abort:
            notes = resuming.abort(queue)
            lines = [*notes, "Gave the refresh up. The series that it was writing has not changed."]
            session.report({"patches": [], "aborted": True, "notes": notes}, lines)
            return 0
        if actions or not name:
            reports = resuming.resume(queue, skip=skip, accept=accept)
        elif site:
            series = queue.series(name)
            target, packed = pack_site(queue, site, series.name.upstream, version, series.pin.package)
            reports = [run.start(series, str(target.version), packed=packed, only=only + more, dry_run=dry_run)]
        elif version:
            reports = [
                run.start(queue.series(name), version, wheels=wheels, rev=rev, only=only + more, dry_run=dry_run)
            ]
        else:
            reports = [renumber(queue.series(name), dry_run=dry_run)]
    return show(session, reports, dry_run=dry_run)


def show(
    session: Session, reports: Sequence["Report"], *, dry_run: bool, above: Sequence[object] = (), **more: Any
) -> int:
    """Print *reports*, one for each series, and give the exit status. The JSON is the last one's, with *more*."""
    last = reports[-1]
    if last.command == "propagate":
        more["series"] = list(map(_as_json, reports))
    session.report(
        _as_json(last) | more, [*above, *(line for report in reports for line in _as_lines(report, dry_run))]
    )
    if not any(report.needs_a_person for report in reports):
        return 0
    return REFUSED if last.source == last.target and last.command == "refresh" else CONFLICT


def _standing_lines(stands: dict[str, Any]) -> Iterator[str]:
    if not stands["in_progress"]:
        yield "No refresh is in progress."
        return
    place = f"stopped at {stands['stopped_at']}" if stands["stopped_at"] else "was interrupted"
    yield f"`forkq {stands['command']}` from {stands['from']} to {stands['to']} {place}."
    yield from (f"  {line}" for problem in stands["problems"] for line in problem.split("\n"))
    headings = {
        "done": "Carried so far",
        "skipped": "Skipped",
        "ahead": "Still ahead",
        "pending": "Series still ahead",
        "unresolved": "Conflict markers are left in",
        "proposals": "There are proposals for",
    }
    yield from (f"{heading}: {', '.join(stands[key])}" for key, heading in headings.items() if stands[key])
    where = f"Edit the files in {shown(stands['checkout'])}, then run" if stands["checkout"] else "Run"
    yield f"{where} `forkq refresh --continue`, --skip or --abort."


def _as_json(report: "Report") -> dict[str, Any]:
    patches = [
        {
            "name": patch.name,
            "status": patch.status,
            "files": [
                {
                    "path": file.path,
                    "status": file.status,
                    "rules": file.rules,
                    "proposal": patch.proposals.get(file.path),
                }
                for file in patch.files
            ],
            "problems": problems_json(patch.problems),
        }
        for patch in report.patches
    ]
    places = {"from": str(report.source), "to": str(report.target), "checkout": report.checkout}
    return {
        "patches": patches,
        **places,
        "stopped_at": report.stopped_at,
        "written": report.written,
        "notes": report.notes,
    }


def _as_lines(report: "Report", dry_run: bool) -> Iterator[str]:
    if report.command not in ("refresh", "import"):
        yield f"From {report.source} to {report.target}:"
    names = [patch.name for patch in report.patches]
    reached = names.index(report.stopped_at) + 1 if report.stopped_at else len(names)
    for patch in report.patches[:reached]:
        if report.command == "propagate" and patch.status == "upstream":
            yield f"{'nothing':9} {patch.name}: no line of code is left to change"
            continue
        yield f"{patch.status:9} {patch.name}" + _why_dropped(patch)
        yield from (f"  {line}" for line in _details(patch, with_proposals=patch.name == report.stopped_at))
    if ahead := [f"{patch.name} ({patch.status})" for patch in report.patches[reached:]]:
        yield f"Still ahead: {', '.join(ahead)}"
    yield from report.notes
    if report.written and report.command != "refresh":
        yield f"{report.target} stays as it is." if report.unchanged else f"Wrote {report.target}."
    elif report.written:
        kept = sum(patch.text is not None for patch in report.patches)
        yield f"Carried {count(kept, 'patch')} to {report.target}."
        yield f"Next: `forkq review {report.target} --against {report.source}`."
    elif report.checkout:
        yield f"\nStopped at {report.stopped_at}. Edit its files in {shown(report.checkout)}, then run one of:"
        yield "  forkq refresh --continue"
        if report.patches[reached - 1].proposals:
            yield "  forkq refresh --continue --accept   (takes the proposals above)"
        skipped = report.stopped_at if report.command == "propagate" else "this patch"
        yield f"  forkq refresh --skip                (drops {skipped})\n  forkq refresh --abort"
    elif dry_run and (report.source != report.target or report.command == "add"):
        stuck = sum(patch.status in ("conflict", "broken") for patch in report.patches)
        yield f"Dry run to {report.target}: {stuck} of {count(len(report.patches), 'patch')} would need a person."


def _why_dropped(patch: "CarriedPatch") -> str:
    if patch.text is not None or patch.status in ("conflict", "broken"):
        return ""
    by_upstream = patch.status == "upstream" and patch.files
    return ": dropped, upstream has it all" if by_upstream else ": dropped, the resolution leaves nothing of it"


def _details(patch: "CarriedPatch", *, with_proposals: bool) -> Iterator[str]:
    for file in patch.files:
        moved = f" (was {file.edit.path})" if file.path != file.edit.path else ""
        rules = ", ".join(file.rules)
        rules = rules and (f": merged in part ({rules})" if file.status == "conflict" else f": {rules}")
        if file.status != "clean" and patch.status != "upstream":
            yield f"{file.status:9} {file.path}{moved}{rules}"
    for problem in patch.problems:
        yield from str(replace(problem, patch=None)).split("\n")
    for path, proposal in patch.proposals.items():
        yield f"There is a proposal for {path}{':' if with_proposals else '.'}"
        yield from (f"  {line}" for line in proposal.splitlines() if with_proposals)
