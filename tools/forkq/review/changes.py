"""What a patch does, and how two versions of a patch differ."""

from collections.abc import Iterator
from dataclasses import replace

from forkq.base import syntax
from forkq.base.tree import Edit, File, Tree
from forkq.merge.release import Release
from forkq.patch import make_hunks
from forkq.patch.diff import compare, matches
from forkq.queue.apply import Stack, Step
from forkq.review.model import Excerpt, FileSummary, PatchReview

_EMPTY = File(b"")


def _signed(edit: Edit) -> list[tuple[str, str | None]]:
    """The lines that *edit* removes and adds, each with the function that it lies in."""
    before, after = edit.before or _EMPTY, edit.after or _EMPTY
    owners = [syntax.owners(file.data) if edit.path.endswith(".py") else {} for file in (before, after)]
    lines: list[tuple[str, str | None]] = []
    for change in compare(before.lines, after.lines):
        lines += ((f"-{before.lines[i]}", owners[0].get(i + 1)) for i in range(change.a0, change.a1))
        lines += ((f"+{after.lines[i]}", owners[1].get(i + 1)) for i in range(change.b0, change.b1))
    return lines


def _summary(edit: Edit) -> FileSummary:
    lines = _signed(edit)
    change = (
        "added"
        if not edit.before
        else "removed"
        if not edit.after
        else "renamed"
        if edit.source != edit.path
        else "modified"
    )
    functions = list(dict.fromkeys(owner for line, owner in lines if owner and line[1:].strip()))
    if not (edit.before and edit.after):
        functions = [name for name in functions if "." not in name]
    added = sum(line[0] == "+" for line, _ in lines)
    return FileSummary(edit.path, change, added, len(lines) - added, functions)


def describe(step: Step, status: str | None = None) -> PatchReview:
    header = step.patch.header
    excerpts = [
        Excerpt("patch", e.path, make_hunks((e.before or _EMPTY).lines, (e.after or _EMPTY).lines)) for e in step.edits
    ]
    shown = [excerpt for excerpt in excerpts if excerpt.hunks and status != "removed"]
    return PatchReview(step.name, header.summary, header.body, list(map(_summary, step.edits)), shown, status)


def compare_stacks(old: Stack, new: Stack) -> tuple[list[PatchReview], list[str]]:
    """A review of each patch of either stack, and notes on the series as a whole."""
    before = {step.name: step for step in old.steps}
    names = [step.name for step in new.steps]
    gone = {tuple(map(_listing, step.edits)): step for name, step in before.items() if name not in names}
    release = Release(old.upstream.tree, new.upstream.tree)
    reviews = []
    for step in new.steps:
        earlier = before.get(step.name) or gone.pop(tuple(map(_listing, step.edits)), None)
        reviews.append(_compare_steps(earlier, step, release) if earlier else describe(step, "added"))
    reviews += (describe(step, "removed") for step in gone.values())
    shared = [name for name in names if name in before]
    reordered = len(matches([name for name in before if name in shared], shared)) < len(shared)
    return reviews, [f"The order of the patches changed; it was {', '.join(before)}."] * reordered


def _listing(edit: Edit) -> tuple[str, ...]:
    """What *edit* does, without line numbers or context: its lines, under the names of their functions."""
    lines = [f" (mode {edit.after.mode:o})\n"] if edit.after and edit.after.mode != (edit.before or _EMPTY).mode else []
    heading: str | None = ""
    for line, owner in _signed(edit):
        if owner != heading and line[1:].strip():
            lines.append(f" in {owner or 'the file'}:\n")
            heading = owner
        lines.append(line)
    return tuple(lines)


def _compare_steps(old: Step, new: Step, release: Release) -> PatchReview:
    review = replace(describe(new), excerpts=[])
    if old.name != new.name:
        review.notes.append(f"It was named {old.name}.")
    if old.patch.header != new.patch.header:
        lines = [str(step.patch.header).removesuffix("---\n").splitlines(keepends=True) for step in (old, new)]
        review.excerpts.append(Excerpt("interdiff", "its header", make_hunks(lines[0], lines[1], context=1)))
    earlier = {_new_path(edit, new, release): edit for edit in old.edits}
    current = {edit.path: edit for edit in new.edits}
    for path in dict.fromkeys([*current, *earlier]):
        listings = [_listing(side[path]) if path in side else () for side in (earlier, current)]
        if path in earlier and earlier[path].path != path:
            review.notes.append(f"Upstream moved {earlier[path].path} to {path}.")
        if hunks := make_hunks(listings[0], listings[1], context=2):
            review.excerpts.append(Excerpt("interdiff", path, [replace(hunk, section="") for hunk in hunks]))
    review.status = "changed" if review.excerpts or review.notes else "unchanged"
    for file in review.files:
        source = earlier[file.path].source if file.path in earlier else file.path
        functions = dict.fromkeys(
            [*file.functions, *(_summary(earlier[file.path]).functions if file.path in earlier else ())]
        )
        review.excerpts += _upstream_changes(release.old, release.tree, source, file.path, list(functions))
    return review


def _new_path(edit: Edit, new: Step, release: Release) -> str:
    if edit.path in release.tree or edit.path not in release.old or any(e.path == edit.path for e in new.edits):
        return edit.path
    return release.renamed(edit.path, release.old[edit.path]) or edit.path


def _upstream_changes(old: Tree, new: Tree, source: str, path: str, functions: list[str]) -> Iterator[Excerpt]:
    before, after = old.get(source), new.get(path)
    for name in functions if before and after and before != after else ():
        sides = [syntax.own_lines(file, name) for file in (before, after) if file]
        if hunks := make_hunks(sides[0], sides[1]):
            yield Excerpt("upstream", path, [replace(hunk, section=name) for hunk in hunks], name)
