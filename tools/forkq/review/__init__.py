"""``forkq review``: what a series does, or what changed in it, as text, Markdown or one HTML page."""

from collections.abc import Sequence
from copy import copy

from forkq.base.errors import ForkqError
from forkq.check import selected_stack
from forkq.queue import Queue, Series
from forkq.queue.apply import Stack
from forkq.queue.profiles import profiles_path
from forkq.queue.revisions import changed_since, series_at
from forkq.queue.selection import WHOLE, Selection
from forkq.review.changes import compare_stacks, describe
from forkq.review.kernels import reached_by_patches, show_kernel_changes
from forkq.review.model import Review


def review_series(series: Series, against: str | None = None, selection: Selection = WHOLE) -> Review:
    new = series.applied() if selection == WHOLE else selected_stack(series, selection)
    kernels = series.queue.kernels()
    reached = reached_by_patches(new, kernels)
    if against is None:
        review = Review(str(series.name), [describe(step) for step in new.steps])
    elif other := _named_series(series, against):
        review = _comparison(series, _narrowed(other.applied(), series, new), new, str(other.name))
    else:
        earlier, old_kernels = series_at(series, against)
        old = _narrowed(earlier, series, new) if earlier else Stack(new.upstream)
        review = _comparison(series, old, new, against)
        show_kernel_changes(review, old_kernels, kernels, [reached_by_patches(old, old_kernels), reached])
    for patch in review.patches:
        patch.kernels = reached.get(patch.name, [])
    review.notes += [f"Selection: {selection}."] if selection != WHOLE else []
    return review


def _narrowed(old: Stack, series: Series, new: Stack) -> Stack:
    """*old* without the patches that the selection leaves out of *series*, which would count as removed."""
    omitted = set(series.listing.names) - {step.name for step in new.steps}
    narrowed = copy(old)
    narrowed.steps = [step for step in old.steps if step.name not in omitted]
    return narrowed


def review_changes(queue: Queue, revision: str, selection: Selection = WHOLE) -> list[Review]:
    """A review of each series that changed since the git *revision*, or whose patches reach kernels that did."""
    changed = changed_since(queue, revision)
    kernels_changed = any(path.startswith("kernels/") for path in changed)
    reviews = []
    for series in selection.offered_by(queue.all_series()):
        folders = tuple(f"{path.relative_to(queue.root).as_posix()}/" for path in (series.folder, series.patch_folder))
        edited, profiles = any(path.startswith(folders) for path in changed), profiles_path(series) in changed
        if edited or profiles or kernels_changed:
            review = review_series(series, revision, selection)
            review.notes += [f"{profiles_path(series)} changed."] * profiles
            reviews += [review] if edited or profiles or review.kernel_changes else []
    gone = {path.split("/", 1)[1].removesuffix("/pin.toml") for path in changed if _is_lost_pin(queue, path)}
    return reviews + [Review(name, [], revision, ["The series was removed."]) for name in sorted(gone)]


def _is_lost_pin(queue: Queue, path: str) -> bool:
    return path.startswith("series/") and path.endswith("/pin.toml") and not (queue.root / path).exists()


def _comparison(series: Series, old: Stack, new: Stack, against: str) -> Review:
    notes = []
    before, after = old.upstream.pin.as_dict(), new.upstream.pin.as_dict()
    for key in (key for key in before | after if before.get(key) != after.get(key)):
        if key != "artifacts":
            notes.append(f"The pin's {key} changed from {before.get(key, 'none')} to {after.get(key, 'none')}.")
        elif before["version"] == after["version"]:
            notes.append("The pin names other artifacts.")
    notes += [f"{step.name} is disabled, not deleted." for step in old.steps if step.name in series.disabled]
    patches, order = compare_stacks(old, new)
    return Review(str(series.name), patches, against, notes + order)


def _named_series(series: Series, text: str) -> Series | None:
    """A series wins over a git revision of the same name. A version alone means one of the same upstream."""
    for name in (text if "/" in text else "", f"{series.name.upstream}/{text}"):
        try:
            return series.queue.series(name)
        except ForkqError:
            continue
    return None


def render(reviews: Sequence[Review], style: str) -> str:
    if style == "html":
        from forkq.review.html import as_html

        return as_html(*reviews)
    from forkq.review.plain import as_markdown, as_text

    return "\n\n".join(map(as_markdown if style == "markdown" else as_text, reviews))
