"""``import --3way``: finding the files that a diff was made from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from forkq.base.errors import ForkqError, Problem, failures
from forkq.base.tree import File
from forkq.importer.applying import DoesNotApply, try_diffs
from forkq.importer.parsing import Parsed
from forkq.patch import FileDiff
from forkq.patch.placement import fits, look_alike
from forkq.queue import Series
from forkq.queue.apply import Stack
from forkq.queue.pinning import Origin, make_pin, release_name
from forkq.refresh.rebuilt import RebuiltStep, rebuild_step
from forkq.upstream import Upstream
from forkq.upstream.fetch import cached_releases, is_at_hand, open_upstream


class Bases:
    """A file's base is the one with the diff's blob id, else that of release *version*, else rebuilt from hunks."""

    def __init__(self, series: Series, version: str | None) -> None:
        self.series = series
        self.named = _release(series, version) if version else None
        self.release = self.named  # or the first in which a blob id was found
        self._edited: set[str] = set()  # by the earlier commits of this import

    def step(self, parsed: Parsed, files: Sequence[FileDiff], stack: Stack, notes: list[str]) -> RebuiltStep:
        """What *files*, the selected diffs of *parsed*, did to their base. *stack* has the earlier commits."""
        base, exact, placed = stack.branch(), set[str](), []
        for diff in files:
            if diff.old and (found := self._find(parsed, diff, stack, notes)):
                exact.add(diff.old)
                base.tree.changes[diff.old], diff = found
            elif diff.old and diff.new:
                notes.append(f"rebuilt the base of {diff.old} from the hunks")
            placed.append(diff)
        step = rebuild_step(base, replace(parsed.patch, files=tuple(placed)), exact)
        self._edited.update(edit.path for edit in step.edits)
        return step

    def refuse_look_alikes(self, parsed: Parsed, stack: Stack) -> None:
        """For an import without a merge: where a file's base is known, it says which method each hunk belongs to."""
        for diff in parsed.patch.files if parsed.base_blobs else ():
            ours = stack.tree.get(diff.old or "")
            base, release = (
                next(self._candidates(parsed, diff.old or "", stack), (None, None)) if ours else (None, None)
            )
            if not (ours and base and release):
                continue
            meant = {hunk.source_line: hunk for hunk in diff.hunks if fits(base.lines, hunk, hunk.old_index)}
            placed = try_diffs(parsed, [diff], stack, []).stack.steps[0].placed
            for hunk in (hunk for each in placed for hunk in each.hunks if hunk.source_line in meant):
                if reason := look_alike(base.lines, meant[hunk.source_line], ours.lines, hunk):
                    name = parsed.patch.name
                    problem = Problem(f"the hunk's place is wrong: {reason}", patch=name, path=diff.path)
                    hint = f"It was made against {release.pin.name}: add --3way to merge it."
                    raise DoesNotApply(f"{name} does not apply to {stack.upstream.pin.name}", hint, [problem])

    def _find(self, parsed: Parsed, diff: FileDiff, stack: Stack, notes: list[str]) -> tuple[File, FileDiff] | None:
        """The true base of *diff*, and *diff* as it fits there."""
        path, problems = diff.old or "", []
        for file, release in self._candidates(parsed, path, stack):
            base = stack.branch()
            base.tree.changes |= {diff.path: None} | {path: file}
            trial = try_diffs(parsed, [diff], base, []).stack
            if not (problems := failures(trial.problems)):
                self.release = self.release or release
                notes += [f"took the base of {path} from {release.pin.name}"] if release else []
                return file, trial.steps[0].placed[0]
        if self.named:
            hint = "Name the release that it was made for, or leave --base out."
            cause = "it does not apply" if problems else f"there is no {path}"
            raise DoesNotApply(f"{self.named.pin.name} is not the base of {parsed.patch.name}: {cause}", hint, problems)
        return None

    def _candidates(self, parsed: Parsed, path: str, stack: Stack) -> Iterator[tuple[File, Upstream | None]]:
        ours = stack.tree.get(path)
        if ours and (parsed.was_made_from(ours) or (self.named and path in self._edited)):
            yield ours, None
        if self.named and path in self.named.tree:
            yield self.named.tree[path], self.named
        for release in self._known if parsed.base_blobs else ():
            if (file := release.tree.get(path)) and parsed.was_made_from(file):
                yield file, release

    @cached_property
    def _known(self) -> list[Upstream]:
        """The releases that can be read without a download."""
        queue, pin = self.series.queue, self.series.pin
        releases = [open_upstream(pin, queue.root), *cached_releases(pin)]
        for other in (other for other in queue.all_series() if other.name.upstream == pin.name.upstream):
            with suppress(ForkqError):  # a damaged pin of another series does not stop this import
                if all(other.name != each.pin.name for each in releases) and is_at_hand(other.pin, queue.root):
                    releases.append(open_upstream(other.pin, queue.root))
        return releases


def _release(series: Series, version: str) -> Upstream:
    pin, queue = series.pin, series.queue
    name = release_name(pin.name.upstream, version.removeprefix(f"{pin.name.upstream}/"))
    if (other := queue.lookup(name)).exists:
        return open_upstream(other.pin, queue.root)
    origin = Origin(sdist=pin.source != "wheel")
    return open_upstream(make_pin(name, origin, queue.root, pin.package, pin.source_prefix), queue.root)
