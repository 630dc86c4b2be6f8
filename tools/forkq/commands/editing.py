"""``checkout``, ``export`` and ``import``."""

from pathlib import Path

import click

from forkq.commands.common import PATH, Session, command, shown


@command("checkout", "forkq checkout vllm/0.35.0")
@click.argument("name", metavar="SERIES")
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
def checkout(session: Session, name: str, folder: Path | None) -> None:
    """Make a git repository of upstream, with one commit a patch.

    DIR is checkouts/SERIES in the queue by default. An existing checkout is brought up to date, unless it holds work
    that is not exported.
    """
    from forkq.checkout import check_out, default_folder

    queue = session.queue
    with queue.reading() if folder else queue.writing():
        series = queue.series(name)
        folder = (folder or default_folder(series)).absolute()
        check_out(series, folder)
    where = "" if folder == default_folder(series) else f" {shown(folder)}"
    step = f"Edit and commit there with git, then run `forkq export {series.name}{where}`."
    session.report({"series": str(series.name), "checkout": folder}, [f"{series.name} is in {shown(folder)}", step])


@command("export", "forkq export vllm/0.35.0")
@click.argument("name", metavar="SERIES")
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option("--force", is_flag=True, help="Also when that undoes changes made to the series since the checkout.")
def export(session: Session, name: str, folder: Path | None, force: bool) -> None:
    """Write a checkout's commits back as patches and series.

    A commit's message becomes its patch's header; a `Patch-Name: NAME.patch` line in it names the file.
    """
    from forkq.checkout import default_folder
    from forkq.export import export

    with session.queue.writing() as queue:
        series = queue.series(name)
        result = export(series, (folder or default_folder(series)).absolute(), force=force)
    patches = [{"name": patch, "status": status} for patch, status in result.patches.items()]
    lines = [f"{status:9}  {patch}" for patch, status in result.patches.items()] or ["No commits to export."]
    session.report({"series": str(series.name), "patches": patches, "notices": result.notices}, lines + result.notices)
