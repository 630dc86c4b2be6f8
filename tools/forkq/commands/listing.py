"""``list``."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from forkq.base.errors import ForkqError, count
from forkq.commands.common import REFUSED, Session, command, notice, problems_json

if TYPE_CHECKING:
    from forkq.patch import Patch
    from forkq.queue import Series


@command("list", "forkq list vllm/0.35.0")
@click.argument("name", metavar="[SERIES]", required=False)
def list_(session: Session, name: str | None) -> int:
    """Show the series, their patches and profiles, and what each is for.

    A patch's needs come from its header and, once the release is downloaded, from its lines. When one series is
    listed, the soundness checks add theirs.
    """
    with session.queue.reading() as queue:
        chosen = [queue.series(name)] if name else queue.all_series()
        data = [_described(series, thorough=bool(name) or len(chosen) == 1) for series in chosen]
    lines = [line for entry in data for line in _lines(entry)]
    session.report({"series": data}, lines or ["No series yet. Start one with `forkq pin vllm/latest`."])
    return REFUSED if any(entry["problems"] for entry in data) else 0


def _described(series: "Series", *, thorough: bool) -> dict[str, Any]:
    from forkq.queue.profiles import read_profiles

    patches, problems = series.read()
    by_name = {patch.name: patch for patch in (*patches, *series.disabled_patches())}
    needs = _needs(series, by_name, thorough=thorough)
    entries = [
        {
            "name": name,
            "summary": by_name[name].header.summary,
            "disabled": name in series.disabled,
            "needs": needs[name],
        }
        for name in (entry.name for entry in series.entries if entry.name in by_name)
    ]
    try:
        profiles = [
            vars(profile) | {"missing": profile.missing_from(series)} for profile in read_profiles(series).values()
        ]
    except ForkqError as error:
        profiles, problems = [], problems + error.as_problems()
    for problem in problems:
        notice(f"{series.name}: {problem}")
    described = {"name": str(series.name), "source": series.pin.source, "patches": entries, "profiles": profiles}
    return described | {"problems": problems_json(problems)}


def _needs(series: "Series", patches: dict[str, "Patch"], *, thorough: bool) -> dict[str, list[str]]:
    """Listing downloads nothing, and also serves a series that does not apply. Then only the headers are known."""
    from forkq.check import subsets_of
    from forkq.check.subsets import required_by
    from forkq.queue.profiles import find_patch
    from forkq.upstream import cache

    artifacts = series.pin.artifacts
    if len(patches) > 1 and any(artifact.path or cache.location(artifact).is_file() for artifact in artifacts):
        with suppress(ForkqError):
            subsets = subsets_of(series)
            return {name: list(subsets.needs(name, soundness=thorough)) for name in patches}
    return {
        name: list(filter(None, (find_patch(text, patches) for text in required_by(patch))))
        for name, patch in patches.items()
    }


def _lines(series: dict[str, Any]) -> Iterator[str]:
    patches = series["patches"]
    disabled = sum(patch["disabled"] for patch in patches)
    size = count(len(patches) - disabled, "patch") + (f", {disabled} disabled" if disabled else "")
    yield f"{series['name']} ({series['source']}, {size})"
    width = max((len(patch["name"]) for patch in patches), default=0)
    for patch in patches:
        needs = f" (needs {', '.join(patch['needs'])})" if patch["needs"] else ""
        yield f"  {patch['name']:{width}}  {'(disabled) ' * patch['disabled']}{patch['summary']}{needs}".rstrip()
    for profile in (profile for profile in series["profiles"] if not profile["missing"]):
        purpose = f" ({profile['description']})" if profile["description"] else ""
        yield f"  profile {profile['name']}: {', '.join(profile['patches'] + profile['optional'])}{purpose}"
