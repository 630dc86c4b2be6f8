"""All the checks of a series. Wheels and installations are made from its result."""

from dataclasses import dataclass

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.tree import Changes, File
from forkq.check.soundness import problems_of
from forkq.queue import Series
from forkq.queue.apply import Stack, apply_patches
from forkq.queue.manifest import Manifest
from forkq.upstream import Upstream
from forkq.upstream.fetch import open_upstream


@dataclass(frozen=True)
class Checked:
    series: Series
    stack: Stack
    kernels: dict[str, File]
    problems: list[Problem]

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
        return Manifest.describe(self.series.pin, [step.patch for step in self.stack.steps], self.kernels, files, via)


def check_series(series: Series, upstream: Upstream | None = None, *, types: bool = False) -> Checked:
    """Check *series* against *upstream*, by default the pinned one, and gather every problem.

    With *types* the type checker runs too. Building and installing do without it, to stay quick.
    """
    patches, unreadable = series.read()
    stack = apply_patches(upstream or open_upstream(series.pin, series.queue.root), patches)
    kernels = series.queue.kernels()
    hint = f"Add it to series/{series.name}/series, or remove the file."
    unlisted = [
        Problem("present in diffs/, but not listed in the series", name, hint=hint) for name in series.unlisted()
    ]
    problems = [*unreadable, *unlisted, *stack.problems, *problems_of(stack, kernels, types=types)]
    for patch in patches:
        if patch.header.missing:
            message = f"the header lacks {', '.join(patch.header.missing)}"
            problems.append(Problem(message, patch.name, warning=True))
    return Checked(series, stack, kernels, problems)
