"""``check`` and ``wheels``."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from forkq.base.errors import ForkqError, count, failures
from forkq.commands.common import PATH, REFUSED, Session, command, problems_json, shown
from forkq.commands.selecting import selecting

if TYPE_CHECKING:
    from forkq.queue.selection import Selection


@command("check", "forkq check vllm/0.35.0")
@click.argument("names", metavar="[SERIES]...", nargs=-1)
@selecting
def check(session: Session, names: tuple[str, ...], selection: "Selection") -> int:
    """Verify that series apply fuzz-free and leave sound Python.

    By default every series, and every profile of each. All problems are reported at once.
    """
    from forkq.check import check_everything

    data, lines = [], list[object]()
    with session.queue.reading() as queue:
        for series in [queue.series(name) for name in names] or selection.offered_by(queue.all_series()):
            try:
                problems, profiles = check_everything(series, selection)
            except ForkqError as error:
                problems, profiles = error.as_problems(), []
            failed = failures(problems)
            lines += [*problems, f"{series.name}: {count(len(failed), 'problem') if failed else 'ok'}"]
            for profile in profiles:
                verdict = count(len(profile.problems), "problem") if profile.problems else "ok"
                lacking = f"not offered, for lack of {', '.join(profile.missing)}"
                lines.append(f"  profile {profile.name}: {lacking if profile.missing else verdict}")
            verdicts = [{"name": p.name, "ok": not p.problems, "missing": p.missing} for p in profiles]
            data.append(
                {"name": str(series.name), "ok": not failed, "problems": problems_json(problems), "profiles": verdicts}
            )
    passed = all(entry["ok"] for entry in data)
    session.report({"ok": passed, "series": data}, lines or ["No series to check."])
    return 0 if passed else REFUSED


@command("wheels", "forkq wheels vllm/0.35.0 --platform aarch64")
@click.argument("names", metavar="[SERIES]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Build every series.")
@click.option("--out", type=PATH, metavar="DIR", help="Where the wheels go.  [default: dist/ in the queue]")
@click.option("--platform", metavar="TAG", help="Build for another machine: aarch64, x86_64 or a platform tag.")
@click.option("--python-version", "python", metavar="V", help="Build for another Python, such as 3.12.")
@click.option("--from-source", is_flag=True, help="Run upstream's own build, for a series that pins source.")
@click.option("--no-build-isolation", is_flag=True, help="Run that build with the packages installed beside forkq.")
@click.option("--keep-version", is_flag=True, help="Keep upstream's version exactly, for pins such as ==1.0+cpu.")
@selecting
def wheels(
    session: Session,
    names: tuple[str, ...],
    everything: bool,
    out: Path | None,
    platform: str | None,
    python: str | None,
    from_source: bool,
    no_build_isolation: bool,
    keep_version: bool,
    selection: "Selection",
) -> None:
    """Build patched wheels.

    By default each upstream's newest series, for this machine. Nothing is written unless every series passes `check`,
    which here runs without its type checker.
    """
    from forkq.outputs import wheel
    from forkq.upstream.tags import Target

    if names and everything:
        raise click.UsageError("Give series or --all, not both.")
    with session.queue.reading() as queue:
        chosen = [queue.series(name) for name in names] or selection.offered_by(
            queue.all_series() if everything else queue.newest_series()
        )
        if not chosen:
            raise ForkqError("the queue has no series", "Start one with `forkq pin vllm/latest`.")
        prepared = [
            wheel.prepare(series, Target(platform, python), from_source=from_source, selection=selection)
            for series in chosen
        ]
    out = (out or (Path.cwd() if queue.shipped else queue.root) / "dist").absolute()
    built = [
        wheel.build(checked, out, isolated=not no_build_isolation, keep_version=keep_version) for checked in prepared
    ]
    lines = [f"Removed {shown(path)}" for result in built for path in result.removed]
    session.report({"wheels": [vars(result) for result in built]}, lines + [f"Built {shown(b.path)}" for b in built])
