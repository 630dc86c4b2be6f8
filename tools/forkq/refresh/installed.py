"""``apply --merge``: carrying a series onto installed files in memory, without git or the network."""

from collections.abc import Sequence
from dataclasses import replace

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.tree import changes_of
from forkq.check import Checked, check_series
from forkq.check.subsets import required_by
from forkq.outputs.install.locate import Installation
from forkq.outputs.install.patching import Merged
from forkq.patch import Patch
from forkq.queue import Series
from forkq.queue.apply import Stack, Step
from forkq.queue.profiles import find_patch
from forkq.queue.selection import Selection
from forkq.refresh.rebuilt import RebuiltCarrier, rebuild_step
from forkq.refresh.stops import Unresolved
from forkq.upstream import Upstream
from forkq.upstream.fetch import is_at_hand


def merge_onto(installation: Installation, stock: Upstream, series: Series, selection: Selection) -> Merged:
    """The *selection* on *stock*, the installed files. Raises unless every patch goes through and passes the checks."""
    resolve = f"Resolve it once with `forkq refresh {series.name} --site {installation.root}`, then `forkq apply`."
    notes = []
    if is_at_hand(series.pin, series.queue.root):
        old = check_series(series, selection=selection).require().stack
        steps = old.steps
    else:
        # The old stack stays empty: on a base made of the installed files, every new fault would pass for an old one.
        old, steps = Stack(stock), []
        notes.append(f"{series.name} is not in the cache, so its files were rebuilt from the hunks")
        resolve += f" It may also merge as it is, once `forkq check {series.name}` has put that release in the cache."
        patches = _selected(series, selection)
        try:
            steps = _rebuilt(stock, patches)
        except ForkqError as error:
            raise Unresolved(f"{series.name} does not merge onto {installation}", resolve, error.problems) from None
    kernels = series.queue.kernels()
    carrier = RebuiltCarrier([old], Stack(stock), kernels)
    for step in steps:
        carrier.push(carrier.merge(step))
    carrier.judge()
    problems = [replace(problem, patch=patch.name) for patch in carrier.patches for problem in patch.problems]
    stuck = [patch for patch in carrier.patches if patch.status in ("conflict", "broken")]
    if stuck or failures(carrier.new.problems):
        message = f"{count(len(stuck), 'patch')} of {series.name} did not merge onto {installation}; nothing changed"
        raise Unresolved(message, resolve, failures([*problems, *carrier.new.problems]))
    notes += [*(f"{patch.status:9} {patch.name}" for patch in carrier.patches), *map(str, problems)]
    return Merged(Checked(series, carrier.new, kernels, [], selection), [step.patch for step in steps], notes)


def _selected(series: Series, selection: Selection) -> list[Patch]:
    names = selection.names_in(series)
    patches = [patch for patch in series.patches() if patch.name in names]
    omitted = {entry.name for entry in series.entries} - set(names)
    needs = ((patch.name, find_patch(text, omitted)) for patch in patches for text in required_by(patch))
    if unmet := [Problem(f"it requires {other}, which is left out", name) for name, other in needs if other]:
        raise ForkqError(f"{series.name}: {count(len(unmet), 'problem')}", "Select that patch too.", unmet)
    return patches


def _rebuilt(stock: Upstream, patches: Sequence[Patch]) -> list[Step]:
    stack, steps = Stack(stock), list[Step]()
    for patch in patches:
        steps.append(rebuild_step(stack, patch))
        stack.tree.changes |= changes_of(steps[-1].edits)
    return steps
