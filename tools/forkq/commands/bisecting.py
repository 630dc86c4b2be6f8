"""``bisect``."""

from typing import TYPE_CHECKING

import click

from forkq.commands.common import REFUSED, Session, command, notice
from forkq.commands.selecting import selecting

if TYPE_CHECKING:
    from forkq.queue.selection import Selection


@command("bisect", "forkq bisect vllm/0.35.0 -- python smoke_test.py")
@click.argument("name", metavar="SERIES")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@selecting
def bisect(session: Session, name: str, words: tuple[str, ...], selection: "Selection") -> int:
    """Name the first patch with which a command fails.

    The command runs with a patched copy of the release first on PYTHONPATH. As for `git bisect run`, its status 0
    means good, 125 skip, any other up to 127 bad, and a higher one aborts.
    """
    from forkq.check import selected_stack
    from forkq.outputs.bisect import bisect

    with session.queue.reading() as queue:
        series = queue.series(name)
        stack, kernels = selected_stack(series, selection), queue.kernels()
    result = bisect(stack, kernels, words, notice)
    culprit = result.candidates[0] if len(result.candidates) == 1 else None
    line = f"Runs were skipped, so the first bad one is any of: {', '.join(result.candidates)}"
    data = {"series": str(series.name), "patch": culprit, "candidates": result.candidates}
    session.report(
        data | {"runs": list(map(vars, result.trials))}, [f"{culprit} is the first bad patch." if culprit else line]
    )
    return 0 if culprit else REFUSED
