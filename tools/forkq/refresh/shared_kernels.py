"""Every series shares ``kernels/``, so an edit there that answers one stop may break the others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from forkq.base.errors import Problem, failures
from forkq.base.tree import Tree
from forkq.check.soundness import problems_of
from forkq.queue import Queue, Series
from forkq.refresh.state import State
from forkq.refresh.stops import Unresolved
from forkq.upstream.fetch import open_upstream

_HOW = "Let each release's patch pass in what differs, so that the file fits them all."


def advice(problems: Sequence[Problem], kernels: Tree) -> list[str]:
    """A note for each file of the kernels that has one of *problems*."""
    paths = {f"kernels/{name}" for name in kernels}.intersection(problem.path for problem in failures(problems))
    return [
        f"{path} is in the queue, not in the checkout, and every series shares it. {_HOW}" for path in sorted(paths)
    ]


def require_others_sound(queue: Queue, state: State, kernels: Tree) -> None:
    """Raise if the edits to *kernels* since the first stop break a series that this run does not write."""
    if (then := state.kernels_then()) is None or then == kernels:
        return
    others = (series for series in queue.all_series() if str(series.name) not in (state.target, *state.pending))
    if problems := [problem for series in others for problem in _new_problems(series, then, kernels)]:
        hint = f"{_HOW} Then run `forkq refresh --continue`."
        raise Unresolved("your edits to kernels/ break other series", hint, problems)


def _new_problems(series: Series, then: Tree, now: Tree) -> Iterator[Problem]:
    stack = series.stacked(open_upstream(series.pin, series.queue.root), series.read()[0])
    if found := failures(problems_of(stack, now, types=True)):
        known = {(problem.path, problem.message) for problem in problems_of(stack, then, types=True)}
        new = (problem for problem in found if (problem.path, problem.message) not in known)
        yield from (replace(problem, message=f"in {series.name}, {problem.message}") for problem in new)
