"""The fuzz-free apply, in memory, that ``check``, ``wheels``, ``checkout`` and ``apply`` share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from forkq.base.errors import ForkqError, Problem, count, failures
from forkq.base.text import encode
from forkq.base.tree import LINK, REGULAR, Edit, File, Overlay, Tree, changes_of, parents
from forkq.patch import FileDiff, Hunk, Patch, edits_between, placement, write_patch
from forkq.patch.reader import read_patch
from forkq.upstream import Upstream


@dataclass(frozen=True)
class Step:
    """One patch and what it did. *placed* holds its diffs with the line numbers that they really have."""

    patch: Patch
    edits: list[Edit]
    placed: list[FileDiff]

    @property
    def name(self) -> str:
        return self.patch.name


@dataclass
class Stack:
    """Patches pushed onto upstream. It goes on past a problem, so that all of them are found."""

    upstream: Upstream
    steps: list[Step] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    damaged: set[str] = field(default_factory=set)  # paths to which a hunk did not apply

    def __post_init__(self) -> None:
        self.tree = Overlay(self.upstream.tree)

    def push(self, patch: Patch, *, relocate: bool = False) -> Step:
        """Apply *patch*. With *relocate*, a hunk may move to the one place where it certainly belongs."""
        result = Overlay(self.tree)
        placed = []
        for diff in patch.files:
            if refusal := self._refusal(diff, result):
                self.problems.append(replace(refusal, patch=patch.name, path=diff.old or diff.new))
                self.damaged.add(diff.path)
                continue
            before = result[diff.old] if diff.old else File(b"")
            hunks, problems = self._place(diff, before.lines, relocate)
            after = File.of(placement.splice(before.lines, hunks), diff.mode or before.mode or REGULAR)
            if diff.new is None and after.data and not problems:
                problems.append(Problem("the patch removes the file, but not all of its lines"))
            self.problems += (replace(problem, patch=patch.name, path=diff.path) for problem in problems)
            if diff.old and not diff.copy:
                result.changes[diff.old] = None
            if diff.new:
                result.changes[diff.new] = after
            placed.append(replace(diff, hunks=hunks))
        step = Step(patch, edits_between(self.tree, result.changes), placed)
        self.tree.changes.update(result.changes)
        self.steps.append(step)
        return step

    def branch(self) -> "Stack":
        """A stack to try patches on, on top of this one, which stays as it is."""
        trial = Stack(self.upstream)
        trial.tree = Overlay(self.tree)
        return trial

    def edits(self) -> list[Edit]:
        """The combined edits of all its patches."""
        return edits_between(self.tree.base, self.tree.changes)

    def adopted(self, path: str, file: File | None) -> File | None:
        """*file*, found on disk, with the mode that *path* has here: installers and scripts set modes as they like."""
        known = self.tree.get(path)
        return File(file.data, known.mode) if file and known and file.mode != LINK else file

    def push_text(self, name: str, text: str) -> Step:
        return self.push(read_patch(name, encode(text)))

    def require(self, what: str) -> "Stack":
        """Return this stack, or raise if a patch did not apply."""
        if failed := failures(self.problems):
            raise ForkqError(f"{what}: {count(len(failed), 'problem')}", problems=failed)
        return self

    def _refusal(self, diff: FileDiff, tree: Tree) -> Problem | None:
        """Why *diff* cannot touch its file at all."""
        for path in filter(None, (diff.old, diff.new)):
            if path not in tree and (obstacle := self.upstream.obstacle(path, new=path != diff.old)):
                return Problem(obstacle.cause, hint=obstacle.hint)
        if diff.old and diff.old not in tree:
            name = diff.old.rpartition("/")[2]
            near = get_close_matches(diff.old, [path for path in tree if path.endswith(f"/{name}")][:50], 1)
            hint = f"Did it move to {near[0]}? " if near else ""
            return Problem("no such file", hint=f"{hint}Was the patch made for another release, or on another patch?")
        if diff.binary or (diff.old and tree[diff.old].binary):
            return Problem("a binary file cannot be patched", hint="Data files can go in kernels/.")
        if diff.mode == LINK or (diff.old and tree[diff.old].mode == LINK):
            return Problem("a patch cannot make or change a link", hint="Patch the file that it points to.")
        if diff.new and diff.new != diff.old:
            # quilt writes /dev/null for an empty file that it fills.
            fills = diff.old is None and diff.hunks and not diff.mode and tree.get(diff.new) == File(b"")
            if (diff.new in tree and not fills) or self.upstream.is_folder(diff.new):
                return Problem(f"the patch creates {diff.new}, which exists", hint="Is the patch applied twice?")
            if blocker := next((parent for parent in parents(diff.new) if parent in tree), None):
                return Problem(f"the path leads through {blocker}, which is a link or a file, not a folder")
        return None

    def _place(self, diff: FileDiff, lines: list[str], relocate: bool) -> tuple[tuple[Hunk, ...], list[Problem]]:
        """The hunks that match, numbered for where they match, and the problems of the others."""
        renumber = f"Run `forkq refresh {self.upstream.pin.name}` to renumber."
        problems = []
        found: list[tuple[Hunk, int]] = []
        growth = 0
        lenient = relocate or diff.path in self.damaged  # an earlier failed hunk explains any offset
        for number, (hunk, places) in enumerate(
            zip(diff.hunks, placement.candidates(lines, diff.hunks), strict=True), 1
        ):
            stated = hunk.old_index
            if len(places) > 1 and not relocate and stated in places:
                places = [stated]
            if len(places) != 1:
                problems.append(replace(_mismatch(lines, hunk, places), hunk=number))
                self.damaged.add(diff.path)
            elif places[0] != stated and not lenient:
                message = f"offset: the hunk names line {stated + 1} but matches at line {places[0] + 1}"
                problems.append(replace(_difference(lines, hunk, stated), message=message, hunk=number, hint=renumber))
            elif hunk.new_index != stated + growth and not lenient and not problems:
                message = f"its new side starts at line {stated + growth + 1}, not {hunk.new_index + 1}"
                problems.append(Problem(message, hunk=number, hint=renumber))
            elif not relocate and not is_portable(hunk, len(lines)):
                message = "quilt or git would refuse it: it has too little context below"
                problems.append(Problem(message, hunk=number, hint=renumber, warning=True))
            if len(places) == 1:
                found.append((hunk, places[0]))
            growth += len(hunk.new) - len(hunk.old)
        hunks = placement.moved([hunk for hunk, _ in found], [place for _, place in found])
        if placement.overlap(hunks):
            self.damaged.add(diff.path)
            return (), [*problems, Problem("two hunks overlap", hint="Make the diff again with `git diff`.")]
        if not lenient and not problems and not _in_order(hunks, diff.hunks):
            problems.append(Problem("the hunks are out of order", hint=renumber))
        return hunks, problems


def apply_patches(upstream: Upstream, patches: Iterable[Patch], *, relocate: bool = False) -> Stack:
    stack = Stack(upstream)
    for patch in patches:
        stack.push(patch, relocate=relocate)
    return stack


def is_portable(hunk: Hunk, size: int) -> bool:
    """Other tools take short trailing context to mean that a hunk ends the file of *size* lines."""
    leading, trailing = hunk.context
    return trailing >= max(leading, 1) or hunk.old_index + len(hunk.old) == size


def respell(old: Patch | None, preamble: str, stack: Stack, edits: Sequence[Edit]) -> str:
    """The text of a patch that makes *edits* to *stack*: *old* renumbered if that suffices, else written anew."""
    if old and old.plain:
        trial = stack.branch()
        step = trial.push(old, relocate=True)
        if not trial.problems and changes_of(step.edits) == changes_of(edits) and _keeps_its_text(step, stack.tree):
            return preamble + old.renumbered(step.placed)[len(old.preamble) :]
    return write_patch(preamble, edits)


def _keeps_its_text(step: Step, before: Tree) -> bool:
    for placed, stated in zip(step.placed, step.patch.files, strict=True):
        size = len(before[placed.old].lines) if placed.old and placed.old in before else 0
        if not _in_order(placed.hunks, stated.hunks) or not all(is_portable(hunk, size) for hunk in placed.hunks):
            return False
    return True


def _in_order(placed: Sequence[Hunk], stated: Sequence[Hunk]) -> bool:
    return [hunk.source_line for hunk in placed] == [hunk.source_line for hunk in stated]


def _mismatch(lines: list[str], hunk: Hunk, places: list[int]) -> Problem:
    if places:
        where = ", ".join(str(place + 1) for place in places[:8])
        message = f"ambiguous: the hunk names line {hunk.old_index + 1} but matches at lines {where}"
        hint = "Set the right line number in its @@ line, or make the diff with more context."
        return replace(_difference(lines, hunk, hunk.old_index), message=message, hint=hint)
    if hunk.new and placement.occurrences(lines, hunk.reversed()):
        hint = "The file already has this change: drop the hunk, or check that the patch is not reversed."
    else:
        hint = "Was it made for another release, or on top of another patch? Import it there, then `forkq refresh`."
    return replace(_difference(lines, hunk, _closest(lines, hunk)), hint=hint)


def _closest(lines: list[str], hunk: Hunk) -> int:
    """Where most of the hunk's lines match, so that the difference shown is the real one."""
    offsets = {line: offset for offset, line in enumerate(hunk.old) if line.strip()}
    votes = {hunk.old_index: 1}
    for index, line in enumerate(lines):
        if line in offsets and (place := index - offsets[line]) >= 0:
            votes[place] = votes.get(place, 0) + 1
    return max(votes, key=lambda place: (votes[place], -abs(place - hunk.old_index)))


def _difference(lines: list[str], hunk: Hunk, index: int) -> Problem:
    index = max(index, 0)
    for position, expected in enumerate(hunk.old, index):
        if position >= len(lines) or lines[position] != expected:
            found = _shown(lines[position]) if position < len(lines) else "the end of the file"
            return Problem("the hunk does not match", line=position + 1, expected=_shown(expected), found=found)
    return Problem("the hunk does not match the end of the file", line=index + 1)


def _shown(line: str) -> str:
    return repr(line[:-1][:200]) if line.endswith("\n") else f"{line[:200]!r} without a line feed"
