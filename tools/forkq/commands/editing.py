"""``checkout``, ``export`` and ``import``."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkq.base.errors import count
from forkq.commands.common import PATH, REFUSED, Session, command, notice, problems_json, shown
from forkq.commands.refreshing import show
from forkq.commands.selecting import selecting

if TYPE_CHECKING:
    from forkq.queue.selection import Selection


@command("checkout", "forkq checkout vllm/0.35.0\nforkq checkout vllm/0.35.0 --onto ../vllm --only my-fix")
@click.argument("name", metavar="SERIES")
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option(
    "--onto", "clone", type=PATH, metavar="CLONE", help="Make a new branch in your clone of upstream instead."
)
@click.option("--branch", metavar="NAME", help="That branch's name.  [default: forkq/SERIES]")
@click.option("--base", metavar="REV", help="Where it starts.  [default: the release's tag, else HEAD]")
@selecting
def checkout(
    session: Session,
    name: str,
    folder: Path | None,
    clone: Path | None,
    branch: str | None,
    base: str | None,
    selection: "Selection",
) -> None:
    """Make a git repository of upstream, with one commit a patch.

    DIR is checkouts/SERIES in the queue by default. An existing checkout is brought up to date, unless it holds work
    that is not exported. The other options go with --onto.
    """
    from forkq.queue.selection import WHOLE

    if clone and folder:
        raise click.UsageError("DIR and --onto exclude each other.")
    if clone:
        _branch(session, name, selection, clone.absolute(), branch, base)
    elif branch or base or selection != WHOLE:
        raise click.UsageError("--branch, --base and the options that select patches go with --onto.")
    else:
        _check_out(session, name, folder)


def _branch(
    session: Session, name: str, selection: "Selection", clone: Path, branch: str | None, base: str | None
) -> None:
    from forkq.check import selected_stack
    from forkq.outputs.branch import put_on_branch

    with session.queue.reading() as queue:
        series = queue.series(name)
        made = put_on_branch(series, selected_stack(series, selection), clone, branch, base)
    session.report(
        {"series": str(series.name), "clone": clone, "branch": made.name, "base": made.base, "commits": made.commits},
        [
            f"{made.name} has {count(len(made.commits), 'commit')} on {made.base}.",
            f"Next: `git -C {shown(clone)} switch {made.name}`.",
        ],
    )


def _check_out(session: Session, name: str, folder: Path | None) -> None:
    from forkq.outputs.checkout import check_out, default_folder

    queue = session.queue
    with queue.reading() if folder and queue.shipped else queue.writing():
        series = queue.series(name)
        folder = (folder or default_folder(series)).absolute()
        check_out(series, folder)
    where = "" if folder == default_folder(series) else f" {shown(folder)}"
    step = f"Edit and commit there with git, then run `forkq export {series.name}{where}`."
    session.report({"series": str(series.name), "checkout": folder}, [f"{series.name} is in {shown(folder)}", step])


@command("export", "forkq export vllm/0.35.0")
@click.argument("name", metavar="[SERIES]", required=False)
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option(
    "--force",
    is_flag=True,
    help="Also when that undoes later changes to the series, or deletes patches from a detached or emptied checkout.",
)
def export(session: Session, name: str | None, folder: Path | None, force: bool) -> None:
    """Write a checkout's commits back as patches and series.

    A commit's message becomes its patch's header; a `Patch-Name: NAME.patch` line in it names the file. Inside a
    checkout, SERIES can be left out.
    """
    from forkq.outputs.checkout import default_folder, surrounding
    from forkq.outputs.export import export

    if name is None:
        if not (checkout := surrounding()):
            raise click.UsageError("Give a SERIES, or run the command inside its checkout.")
        name, folder = checkout.state.series, checkout.folder
    with session.queue.writing() as queue:
        series = queue.series(name)
        result = export(series, (folder or default_folder(series)).absolute(), force=force)
    patches = [{"name": patch, "status": status} for patch, status in result.patches.items()]
    lines = [f"{status:9}  {patch}" for patch, status in result.patches.items()] or ["No commits to export."]
    session.report({"series": str(series.name), "patches": patches, "notices": result.notices}, lines + result.notices)


@command(
    "import",
    "forkq import vllm/0.35.0 fix.patch patch_scheduler.py mods/fix-rope/\n"
    "forkq import vllm/0.35.0 --squash https://github.com/vllm-project/vllm/pull/12345\n"
    "git format-patch -3 --stdout | forkq import vllm -",
)
@click.argument("name", metavar="SERIES")
@click.argument("files", metavar="[FILE|DIR|URL]...", nargs=-1)
@click.option("--name", "patch_name", metavar="NAME", help="The new patch's file name.")
@click.option("--drop-native", is_flag=True, help="Leave out compiled sources, build and requirement files.")
@click.option("--site", type=PATH, metavar="DIR", help="Capture an edited installation instead of files.")
@click.option("--overlay", type=PATH, metavar="DIR", help="Take a folder of whole replacement files.")
@click.option("--3way", "three_way", is_flag=True, help="Merge diffs that were made against another commit.")
@click.option("--base", metavar="VERSION", help="The release that they were made against, for --3way.")
@click.option("--squash", is_flag=True, help="Make one patch of all the commits and files.")
@click.option("--keep-going", is_flag=True, help="Import what can be imported, and list the rest.")
@click.option(
    "--arg", "arguments", multiple=True, metavar="ARG", help="An argument for scripts; may use {site}, {package}."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0.1, 86400),
    default=30,
    metavar="S",
    help="Seconds that a script may take.",
    show_default=True,
)
@click.option("--allow-partial", is_flag=True, help="Take a script's changes although some seem to have missed.")
def import_(
    session: Session,
    name: str,
    files: tuple[str, ...],
    patch_name: str | None,
    drop_native: bool,
    site: Path | None,
    overlay: Path | None,
    three_way: bool,
    base: str | None,
    squash: bool,
    keep_going: bool,
    arguments: tuple[str, ...],
    timeout: float,
    allow_partial: bool,
) -> int:
    """Append patches, mailboxes, pull requests or patch scripts to a series.

    `-` reads standard input. All files are imported, or none, unless you add --keep-going. A Python or shell script,
    or a folder's run.sh, is EXECUTED, with your permissions, against a scratch copy of the series: import only
    scripts that you would run.

    With --3way, a conflict stops it with status 3, as it stops `refresh`; go on with `forkq refresh --continue`.
    """
    from forkq.base import limits
    from forkq.importer import Importer
    from forkq.importer.bases import Bases
    from forkq.importer.diffs import STANDARD_INPUT
    from forkq.importer.scripts import ScriptOptions
    from forkq.refresh.state import State

    if bool(files or overlay) == bool(site):
        raise click.UsageError("Give files to import (- for standard input) or --overlay DIR; or else --site DIR.")
    if (base and not three_way) or (three_way and (site or overlay)):
        raise click.UsageError("--base goes with --3way, which takes neither --site nor --overlay.")
    piped = limits.read_stream(STANDARD_INPUT, sys.stdin.buffer, limits.PATCH_BYTES) if "-" in files else b""
    with session.queue.writing() as queue:
        if three_way:
            State.require_none(queue)
        series = queue.series(name)
        bases = Bases(series, base) if three_way else None
        importer = Importer(
            series, patch_name, drop_native=drop_native, keep_going=keep_going, squash=squash, bases=bases
        )
        script = ScriptOptions(arguments, timeout, allow_partial)
        if overlay:
            importer.add_overlay(overlay)
        for file in files:
            if file == "-":
                importer.add_file(STANDARD_INPUT, piped, script=script, announce=notice)
            elif "://" in file:
                importer.add_url(file)
            else:
                importer.add_path(Path(file), script=script, announce=notice)
        if site:
            importer.add_site(site)
        merged = importer.merge() if importer.steps else None
        problems = [] if merged else importer.write()
    lines: list[object] = []
    for result in importer.results:
        outcome = "the release has this change already" if result.already_upstream else "no patch was added"
        if result.patches:
            outcome = f"{'read' if merged else 'imported'} as {', '.join(result.patches)}"
        lines += [f"{result.source}: {outcome}", *(f"  {note}" for note in result.notes)]
    if importer.failed:
        lines += ["Not imported:", *importer.failed]
    if problems:
        lines += ["`forkq check` will report this; fix it in a checkout:", *problems]
    data: dict[str, Any] = {
        "series": str(importer.series.name),
        "imported": [vars(result) for result in importer.results],
        "problems": problems_json(problems),
        "failed": problems_json(importer.failed),
    }
    if merged:
        status = show(session, [merged], dry_run=False, above=lines, **data)
    else:
        status = 0
        session.report(data, lines)
    return status or (REFUSED if importer.failed else 0)
