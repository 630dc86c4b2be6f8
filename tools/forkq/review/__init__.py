"""``forkq review``: what a series does, or what changed in it, as text, Markdown or one HTML page."""

from forkq.base.errors import ForkqError
from forkq.queue import Series
from forkq.queue.apply import Stack
from forkq.review.changes import compare_stacks, describe
from forkq.review.kernels import reached_by_patches, show_kernel_changes
from forkq.review.model import Review


def review_series(series: Series, against: str | None = None) -> Review:
    new, kernels = series.applied(), series.queue.kernels()
    reached = reached_by_patches(new, kernels)
    if against is None:
        review = Review(str(series.name), [describe(step) for step in new.steps])
    elif other := _named_series(series, against):
        review = _comparison(series, other.applied(), new, str(other.name))
    else:
        from forkq.review.revisions import series_at

        earlier, old_kernels = series_at(series, against)
        old = earlier or Stack(new.upstream)
        review = _comparison(series, old, new, against)
        show_kernel_changes(review, old_kernels, kernels, [reached_by_patches(old, old_kernels), reached])
    for patch in review.patches:
        patch.kernels = reached.get(patch.name, [])
    return review


def _comparison(series: Series, old: Stack, new: Stack, against: str) -> Review:
    notes = []
    before, after = old.upstream.pin.as_dict(), new.upstream.pin.as_dict()
    for key in (key for key in before | after if before.get(key) != after.get(key)):
        if key != "artifacts":
            notes.append(f"The pin's {key} changed from {before.get(key, 'none')} to {after.get(key, 'none')}.")
        elif before["version"] == after["version"]:
            notes.append("The pin names other artifacts.")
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


def render(review: Review, style: str) -> str:
    if style == "html":
        from forkq.review.html import as_html

        return as_html(review)
    from forkq.review.plain import as_markdown, as_text

    return as_markdown(review) if style == "markdown" else as_text(review)
