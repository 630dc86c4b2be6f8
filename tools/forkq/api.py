"""The public Python API. Each function does what the command of a similar name does, under the same lock."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from forkq import check
from forkq.base import limits
from forkq.base.errors import ForkqError as ForkqError
from forkq.base.errors import Problem as Problem
from forkq.outputs import wheel
from forkq.queue import Queue as Queue
from forkq.queue.selection import Selection
from forkq.refresh import run
from forkq.upstream.tags import Target

sys.setrecursionlimit(max(sys.getrecursionlimit(), limits.RECURSION))


@dataclass(frozen=True)
class RefreshResult:
    """*statuses* has each patch's status, in order. *checkout* is where a stopped refresh waits."""

    series: str
    statuses: dict[str, str]
    problems: list[Problem]
    notes: list[str]
    needs_a_person: bool
    written: bool
    checkout: Path | None


def open_queue(folder: str | PathLike[str] | None = None) -> Queue:
    """The queue in *folder*; without one, the nearest above the working folder, else the one shipped with forkq."""
    return Queue.find(None if folder is None else Path(folder))


def list_series(queue: Queue) -> list[str]:
    """The names of the queue's series, each upstream's oldest first."""
    with queue.reading():
        return [str(series.name) for series in queue.all_series()]


def check_series(queue: Queue, series: str, *, profile: str | None = None) -> list[Problem]:
    """Everything that ``forkq check`` reports. The series passes if every problem is a warning."""
    with queue.reading():
        return check.check_everything(queue.series(series), Selection(profile))[0]


def build_wheel(
    queue: Queue,
    series: str,
    out: str | PathLike[str],
    *,
    platform: str | None = None,
    python_version: str | None = None,
    from_source: bool = False,
    profile: str | None = None,
) -> Path:
    """Build the patched wheel into the folder *out*, and return its path."""
    with queue.reading():
        checked = wheel.prepare(
            queue.series(series),
            Target(platform, python_version),
            from_source=from_source,
            selection=Selection(profile),
        )
    return wheel.build(checked, Path(out).absolute()).path


def refresh_series(
    queue: Queue, series: str, to: str, *, wheels: Sequence[str | PathLike[str]] = (), dry_run: bool = False
) -> RefreshResult:
    """Carry *series* to the release *to*, which comes from the index or from *wheels*."""
    if isinstance(wheels, str | PathLike):
        wheels = [wheels]
    with queue.reading() if dry_run else queue.writing():
        report = run.start(queue.series(series), to, wheels=list(map(str, wheels)), dry_run=dry_run)
    return RefreshResult(
        series=str(report.target),
        statuses={patch.name: patch.status for patch in report.patches},
        problems=[replace(problem, patch=patch.name) for patch in report.patches for problem in patch.problems],
        notes=report.notes,
        needs_a_person=report.needs_a_person,
        written=report.written,
        checkout=report.checkout,
    )
