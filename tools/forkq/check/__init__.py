"""All the checks of a series. Wheels and installations are made from its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.tree import Changes, File
from forkq.check.soundness import problems_of
from forkq.check.subsets import Subsets, required_by
from forkq.patch import Patch
from forkq.queue import Series
from forkq.queue.apply import Stack
from forkq.queue.manifest import Manifest
from forkq.queue.profiles import find_patch, nearest, read_profiles
from forkq.queue.selection import WHOLE, Selection
from forkq.upstream import Upstream
from forkq.upstream.fetch import open_upstream


@dataclass(frozen=True)
class Checked:
    """*stack* has the selected patches."""

    series: Series
    stack: Stack
    kernels: dict[str, File]
    problems: list[Problem]
    selection: Selection = WHOLE

    def require(self) -> "Checked":
        """Return this result, or raise if it has a problem that is not a warning."""
        if failed := failures(self.problems):
            raise ForkqError(f"{self.series.name}: {count(len(failed), 'problem')}", problems=failed)
        return self

    def kernel_files(self) -> dict[str, File]:
        return self.stack.upstream.carrying(self.kernels)

    def site_changes(self) -> Changes:
        """The patched files and the kernels, by their path in site-packages."""
        changes = self.stack.tree.net_changes() | self.kernel_files()
        return {path.removeprefix(self.series.pin.source_prefix): file for path, file in changes.items()}

    def manifest(self, files: Changes, via: str) -> Manifest:
        patches = [step.patch for step in self.stack.steps]
        return Manifest.describe(self.series.pin, patches, self.kernels, files, via, self.selection.record(self.series))


@dataclass(frozen=True)
class CheckedProfile:
    """A profile with *missing* patches is not offered for the series, and not checked."""

    name: str
    missing: list[str]
    problems: list[Problem]


def check_series(
    series: Series, upstream: Upstream | None = None, *, types: bool = False, selection: Selection = WHOLE
) -> Checked:
    """Check the *selection* from *series* against *upstream*, by default the pinned one, and gather every problem.

    With *types* the type checker runs too. Building and installing do without it, to stay quick, except where a
    selected patch may need an omitted one.
    """
    names = selection.names_in(series)
    patches, unreadable = series.read()
    kernels = series.queue.kernels()
    whole = series.stacked(upstream or open_upstream(series.pin, series.queue.root), patches, names)
    stack, needs = _select(series, whole, kernels, names)
    hint = f"Add it to series/{series.name}/series, or remove the file."
    unlisted = [
        Problem("present in diffs/, but not listed in the series", name, hint=hint) for name in series.unlisted()
    ]
    problems = [*unreadable, *unlisted, *whole.problems, *(needs or problems_of(stack, kernels, types=types))]
    problems += _header_warnings(series, [patch for patch in patches if patch.name in names])
    return Checked(series, stack, kernels, problems, selection)


def selected_stack(series: Series, selection: Selection) -> Stack:
    """The *selection* on the pinned upstream. Raises unless it applies and has the patches that it needs."""
    names = selection.names_in(series)
    whole = series.stacked(open_upstream(series.pin, series.queue.root), series.patches(), names)
    stack, needs = _select(series, whole.require(str(series.name)), series.queue.kernels(), names)
    return Checked(series, stack, {}, needs).require().stack


def _select(
    series: Series, whole: Stack, kernels: dict[str, File], names: Sequence[str]
) -> tuple[Stack, list[Problem]]:
    """The stack of *names*, or *whole* if there is none, and a problem for each omitted patch that they need."""
    if len(names) == len(series.entries) or failures(whole.problems):
        return whole, []
    subsets = _subsets(series, whole, kernels)
    if unmet := subsets.unmet(names):
        return whole, unmet
    return subsets.stack(names), subsets.unsound(names)


def subsets_of(series: Series) -> Subsets:
    """Raises unless the series applies."""
    whole = series.stacked(open_upstream(series.pin, series.queue.root), series.patches())
    return _subsets(series, whole.require(str(series.name)), series.queue.kernels())


def _subsets(series: Series, whole: Stack, kernels: dict[str, File]) -> Subsets:
    return Subsets(whole, kernels, {entry.name for entry in series.entries} - {step.name for step in whole.steps})


def check_profiles(series: Series) -> list[CheckedProfile]:
    """What each profile's patches lack without the others. The problems of the whole series are not repeated."""
    if not (profiles := read_profiles(series)):
        return []
    subsets, results = subsets_of(series), []
    for name, profile in profiles.items():
        missing, names = profile.missing_from(series), profile.names_in(series)
        problems = [] if missing else subsets.unmet(names) or subsets.unsound(names)
        results.append(
            CheckedProfile(name, missing, [replace(p, message=f"in the profile {name}, {p.message}") for p in problems])
        )
    return results


def check_everything(series: Series, selection: Selection = WHOLE) -> tuple[list[Problem], list[CheckedProfile]]:
    """What ``forkq check`` reports. Without a *selection*, a series that passes has its profiles checked too."""
    problems = check_series(series, types=True, selection=selection).problems
    if selection != WHOLE:
        return problems, []
    try:
        read_profiles(series)
        profiles = [] if failures(problems) else check_profiles(series)
    except ForkqError as error:
        return problems + error.as_problems(), []
    return problems + [problem for profile in profiles for problem in profile.problems], profiles


def _header_warnings(series: Series, patches: Sequence[Patch]) -> Iterator[Problem]:
    known = {entry.name for entry in series.entries}
    for patch in patches:
        if patch.header.missing:
            yield Problem(f"the header lacks {', '.join(patch.header.missing)}", patch.name, warning=True)
        for text in (text for text in required_by(patch) if not find_patch(text, known)):
            hint = f"{nearest(text, known - {patch.name})}If upstream has taken that patch, remove it from the header."
            yield Problem(f"it requires {text}, which the series lacks", patch.name, hint=hint, warning=True)
