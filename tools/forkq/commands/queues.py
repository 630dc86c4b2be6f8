"""``init``, ``pin`` and ``list``."""

from dataclasses import replace
from pathlib import Path

import click

from forkq.commands.common import PATH, Session, command, shown


@command("init", "forkq init --bundled")
@click.option("--bundled", is_flag=True, help="Start from a copy of the queue shipped with forkq.")
@click.option("--ci", is_flag=True, help="Write a GitHub workflow and a .dockerignore, also into an existing queue.")
def init(session: Session, bundled: bool, ci: bool) -> None:
    """Start a queue in this folder."""
    from forkq.outputs.ci import write_ci
    from forkq.queue import Queue, is_queue

    folder, lines, written = session.folder or Path.cwd(), [], []
    if bundled or not (ci and is_queue(folder)):
        step = "`forkq list` shows its series" if bundled else "start a series with `forkq pin vllm/latest`"
        lines.append(f"Started a queue in {Queue.create(folder, bundled=bundled).root}; {step}.")
    if ci:
        with Queue.find(folder).writing() as queue:
            written = write_ci(queue)
        lines += [f"Wrote {shown(path)}" for path in written]
        lines.append("For the workflow, commit forkq's wheel in vendor/, or set the variable FORKQ_REQUIREMENT.")
    session.report({"queue": folder.resolve(), "written": written}, lines)


@command("pin", "forkq pin vllm/0.35.0\nforkq pin vllm/0.23.0+vendor --wheel vendor/vllm-0.23.0+vendor-*.whl")
@click.argument("name", metavar="SERIES")
@click.option("--wheel", "wheels", multiple=True, metavar="FILE|URL", help="Pin this wheel; repeat for each platform.")
@click.option("--site", type=PATH, metavar="DIR", help="Pin the installation in this site-packages folder.")
@click.option("--sdist", is_flag=True, help="Pin the release's sdist, to patch compiled sources.")
@click.option("--git", metavar="URL", help="Pin a commit of this repository, to patch compiled sources.")
@click.option("--rev", metavar="REV", help="The commit, tag or branch for --git.")
@click.option("--package", metavar="NAME", help="The import name, where forkq does not find it.")
@click.option("--source-prefix", "prefix", metavar="DIR", help="Where upstream's repository keeps the package.")
@click.option("--override", "overrides", multiple=True, metavar="REQUIREMENT", help="Change a dependency.")
@click.option("--replace", "replacing", is_flag=True, help="Pin an existing series anew, keeping its patches.")
def pin(
    session: Session,
    name: str,
    wheels: tuple[str, ...],
    site: Path | None,
    sdist: bool,
    git: str | None,
    rev: str | None,
    package: str | None,
    prefix: str | None,
    overrides: tuple[str, ...],
    replacing: bool,
) -> None:
    """Start a series on an upstream release.

    SERIES is <upstream>/<version>, or <upstream>/latest. By default the release's official wheels are pinned, for
    every platform, through your pip settings. With --site, <upstream> alone means the installed version.
    """
    from forkq.outputs.install.packing import pack_site
    from forkq.queue.pinning import Origin, make_pin, name_to_pin, start_series
    from forkq.upstream.metadata import parse_overrides
    from forkq.upstream.pin import DISTRIBUTION

    if bool(wheels) + bool(site) + sdist + bool(git) > 1:
        raise click.UsageError("--wheel, --site, --sdist and --git exclude each other.")
    if bool(git) != bool(rev):
        raise click.UsageError("--git and --rev go together.")
    dependencies = parse_overrides(overrides)
    with session.queue.writing() as queue:
        if site and DISTRIBUTION.fullmatch(name):
            release, packed = pack_site(queue, site, name, None, package)
        elif site:
            release = name_to_pin(name)
            release, packed = pack_site(queue, site, release.upstream, str(release.version), package)
        else:
            release, packed = name_to_pin(name), None
        made = make_pin(release, Origin(wheels, sdist, git, rev, packed), queue.root, package, prefix)
        series = start_series(queue, replace(made, overrides=dependencies), replacing=replacing)
        lines = [f"Pinned {series.name}:", *(f"  {artifact.filename}" for artifact in series.pin.artifacts)]
        step = f"Next: `forkq checkout {series.name}` to write patches, or `forkq import {series.name} FILE`."
        session.report({"series": str(series.name), "pin": series.pin.as_dict()}, [*lines, step])
