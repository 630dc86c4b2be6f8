"""``review``."""

from typing import TYPE_CHECKING

import click

from forkq.commands.common import Session, command
from forkq.commands.selecting import selecting

if TYPE_CHECKING:
    from forkq.queue.selection import Selection


@command(
    "review",
    "forkq review vllm/0.35.0 --against vllm/0.28.0 --format html > review.html\nforkq review --against origin/main",
)
@click.argument("name", metavar="[SERIES]", required=False)
@click.option("--against", metavar="SERIES|GIT_REF", help="Show only what changed since that series or revision.")
@click.option("--format", "style", type=click.Choice(["text", "markdown", "html"]), default="text", show_default=True)
@selecting
def review(session: Session, name: str | None, against: str | None, style: str, selection: "Selection") -> None:
    """Show what a series does, or what changed in it.

    Without SERIES, every series that changed since the git revision.
    """
    from forkq.review import render, review_changes, review_series

    with session.queue.reading() as queue:
        if name:
            reviews = [review_series(queue.series(name), against, selection)]
            data = reviews[0].as_json()
        elif against:
            reviews = review_changes(queue, against, selection)
            data = {"against": against, "reviews": [review.as_json() for review in reviews]}
        else:
            raise click.UsageError("Give a SERIES, or --against GIT_REF for every series that changed.")
    if not reviews:
        session.report(data, [f"No series changed since {against}."])
    else:
        session.report(data, [] if session.as_json else [render(reviews, style)])
