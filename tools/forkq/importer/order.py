"""The order of the commits in ``git log -p``, which may be newest first, oldest first, or neither."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

from forkq.base.errors import ForkqError
from forkq.base.tree import Changes

_BLOBS = re.compile(
    r"^diff --git .* (\S+)\n(?:\w.*\n){0,5}?index ([0-9a-f]{7})[0-9a-f]*\.\.([0-9a-f]{7})", re.MULTILINE
)


def oldest_first(label: str, commits: list[str], attempt: Callable[[list[str]], tuple[int, Changes]]) -> list[str]:
    """*commits* in the order in which they were made.

    The blob ids in the ``index`` lines decide, then *attempt*, which gives the number of commits that fail in an order
    and the result. Dates only break ties: a rebase or a cherry-pick leaves them in any order.
    """
    likely = commits if _dates_ascend(commits) else commits[::-1]
    orders = [list(order) for order in dict.fromkeys(map(tuple, (likely, likely[::-1], _by_blobs(likely))))]
    orders = [order for order in orders if _blobs_chain(order)] or orders
    if len(orders) == 1:
        return orders[0]
    results = [attempt(order) for order in orders]
    fewest = min(failed for failed, _ in results)
    best = [(order, changes) for order, (failed, changes) in zip(orders, results, strict=True) if failed == fewest]
    if not fewest and any(changes != best[0][1] for _, changes in best):
        raise ForkqError(
            f"the commits of {label} apply in either order, with different results", "Use `git format-patch --stdout`."
        )
    return best[0][0]


def _dates_ascend(commits: Sequence[str]) -> bool:
    try:
        stamps = [re.findall(r"^Date: +(.*)", commit, re.MULTILINE)[0] for commit in (commits[0], commits[-1])]
        first, last = (datetime.strptime(stamp, "%a %b %d %H:%M:%S %Y %z") for stamp in stamps)
    except (IndexError, ValueError):
        return False
    return first < last


def _blobs_chain(commits: Sequence[str]) -> bool:
    """Whether each commit starts every file from what the commit before left of it."""
    latest: dict[str, str] = {}
    for path, old, new in (blobs for commit in commits for blobs in _BLOBS.findall(commit)):
        if latest.get(path, old) != old:
            return False
        latest[path] = new
    return True


def _by_blobs(commits: Sequence[str]) -> list[str]:
    """*commits*, with each moved behind those that made the files that it starts from."""
    blobs = {commit: _BLOBS.findall(commit) for commit in commits}
    waiting, ordered = list(commits), []
    while waiting:
        to_come = {(path, new) for commit in waiting for path, _, new in blobs[commit]}
        ready = (commit for commit in waiting if to_come.isdisjoint((path, old) for path, old, _ in blobs[commit]))
        ordered.append(next(ready, waiting[0]))
        waiting.remove(ordered[-1])
    return ordered
