"""``add`` and ``propagate``: one patch, in several series."""

from pathlib import Path

import click

from forkq.commands.common import PATH, Session, command, notice
from forkq.commands.refreshing import show

_DRY_RUN = click.option("--dry-run", is_flag=True, help="Report how it would merge, and write nothing.")


@command("add", "forkq add vllm/0.30.0 int8-lm-head")
@click.argument("name", metavar="SERIES")
@click.argument("patches", metavar="PATCH...", nargs=-1, required=True)
@click.option(
    "--from", "folder", type=PATH, metavar="QUEUE", help="The queue that has them.  [default: the shipped one]"
)
@click.option("--update", is_flag=True, help="Take newer versions of patches and kernels that you added before.")
@click.option("--force", is_flag=True, help="As --update, and also replace kernels that you wrote or changed.")
@_DRY_RUN
def add(
    session: Session, name: str, patches: tuple[str, ...], folder: Path | None, update: bool, force: bool, dry_run: bool
) -> int:
    """Take patches from another queue, with the patches and kernels that they need.

    They are carried from the release that fits best. A conflict stops it with status 3, as it stops `refresh`; go on
    with `forkq refresh --continue`.
    """
    from forkq.queue import Queue
    from forkq.refresh.adding import add

    origin = Queue.find(folder) if folder else Queue.bundled()
    with session.queue.reading() if dry_run else session.queue.writing() as queue:
        series = queue.series(name)
        added = add(series, patches, origin, update=update or force, force=force, dry_run=dry_run)
    offer = f"There is an update of {', '.join(added.updates)}. Run the command with --update to take it."
    if not added.report:
        data = {"patches": [], "to": str(series.name), "written": False, "updates": added.updates}
        session.report(data, [offer if added.updates else f"{series.name} has {', '.join(patches)}, up to date."])
        return 0
    if added.updates:
        notice(offer)
    return show(session, [added.report], dry_run=dry_run, updates=added.updates)


@command(
    "propagate", "forkq propagate int8-lm-head --from vllm/0.35.0\nforkq propagate my-fix --from vllm --since HEAD~1"
)
@click.argument("patch", metavar="PATCH")
@click.argument("more", metavar="", nargs=-1)
@click.option("--from", "name", metavar="SERIES", required=True, help="The series in which you changed the patch.")
@click.option("--to", "targets", multiple=True, metavar="SERIES...", help="[default: all that have the patch]")
@click.option("--since", default="HEAD", metavar="REV", show_default=True, help="The git revision before the change.")
@_DRY_RUN
def propagate(
    session: Session, patch: str, more: tuple[str, ...], name: str, targets: tuple[str, ...], since: str, dry_run: bool
) -> int:
    """Carry the change made to a patch to its namesakes in other series.

    They keep their own adaptations. A conflict stops it with status 3, as it stops `refresh`; go on with
    `forkq refresh --continue`.
    """
    from forkq.refresh.propagating import propagate

    if more and not targets:
        raise click.UsageError("Give one PATCH, and the series with --from and --to.")
    with session.queue.reading() if dry_run else session.queue.writing() as queue:
        chosen = [queue.series(target) for target in targets + more]
        reports = propagate(queue.series(name), patch, chosen, since, dry_run=dry_run)
    return show(session, reports, dry_run=dry_run)
