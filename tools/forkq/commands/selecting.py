"""The options that select patches, which several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

_OPTIONS = (
    click.option("--profile", metavar="NAME", help="Only the patches of this profile."),
    click.option("--only", multiple=True, metavar="PATCH", help="Only this patch; repeat for more."),
    click.option("--without", multiple=True, metavar="PATCH", help="Leave this patch out; repeat for more."),
    click.option("--until", metavar="PATCH", help="Leave out the patches after this one."),
)


def selecting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the four options, as one argument *selection*."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        from forkq.queue.selection import Selection

        selection = Selection(*(options.pop(name) for name in ("profile", "only", "without", "until")))
        if selection.profile is not None and selection.only:
            raise click.UsageError("--profile and --only exclude each other. Narrow a profile with --without.")
        return function(*arguments, selection=selection, **options)

    return functools.reduce(lambda made, option: option(made), reversed(_OPTIONS), run)
