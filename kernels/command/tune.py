"""``tune``: share a time budget among the searches, and keep their winners in a tuning table."""

import os
from collections.abc import Sequence
from pathlib import Path

from .. import tuning
from .layer import Layer
from .machine import CommandError, Machine
from .search import Search, describe


def tune(machine: Machine, layers: Sequence[Layer], rows: Sequence[int] | None, seconds: float, folder: Path) -> bool:
    """Return whether every layer could be tuned. The table is saved as it grows, so an interruption loses little."""
    run = _Run(machine, folder / tuning.file_name(machine.name), seconds)
    searches = [
        Search(machine, layer, size)
        for layer in layers
        for size in layer.sizes
        if not rows or size in map(layer.size_for, rows)
    ]
    if not searches:
        sizes = "; ".join(f"{layer.name} up to {layer.sizes[-1]}" for layer in layers)
        raise CommandError(f"there is nothing to tune at so many rows. Choose fewer: {sizes}.")
    print(f"{machine}\nTuning {len(searches)} size classes of {len(layers)} layers for up to {seconds:g} s.\n")
    while run.seconds_left > 0 and (unfinished := [s for s in searches if s.layer not in run.failed and not s.done]):
        run.sweep(unfinished)

    improved = sum(search.winner != search.default for search in searches)
    print(f"\n{improved} of {len(searches)} size classes have a plan that is faster than the default.")
    if unfinished := [search for search in searches if search.layer not in run.failed and not search.done]:
        untried = sum(not search.times for search in unfinished)
        print(f"Time ran out before {len(unfinished)} were finished, {untried} of them not begun. Run again to go on.")
    if run.path.exists():
        print(f"The table is {run.path}. An engine reads it when it starts.")
    return not run.failed


class _Run:
    def __init__(self, machine: Machine, path: Path, seconds: float) -> None:
        self.machine, self.path, self.deadline = machine, path, machine.seconds() + seconds
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise CommandError(
                f"cannot write to {path.parent}: {error.strerror}. Choose a folder with --out."
            ) from None
        self.entries = tuning.read(path, machine.name) if path.exists() else {}
        self.known = {**machine.gpu.table.entries, **self.entries}
        self.failed: set[Layer] = set()

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.machine.seconds()

    def sweep(self, searches: list[Search]) -> None:
        """Give each search an equal share of the time that is left. One layer's weights exist at a time."""
        previous: Search | None = None
        copies: list[object] = []
        for index, search in enumerate(searches):
            layer, key = search.layer, (search.layer.name, search.size)
            if self.seconds_left <= 0:
                return
            if layer in self.failed:
                continue
            where = f"[{index + 1}/{len(searches)}, {self.seconds_left:.0f} s left] {layer.name}, {search.size} rows"
            reported = len(search.wrong)
            try:
                if previous and previous.layer is layer:
                    search.learn_from(previous)
                else:
                    copies.clear()
                    copies += self.machine.cold_weights(layer)
                search.suggest([self.known.get(key)])
                search.run(copies, self.seconds_left / (len(searches) - index))
            except CommandError:
                raise
            except Exception as error:
                self.failed.add(layer)
                print(f"{where}: FAILED, {self.machine.survive(error, where)}. Run `check` on this layer.", flush=True)
                continue
            before, after = search.times[search.default], search.times[search.winner]
            outcome = "the default stays" if search.winner == search.default else f"now {after:.1f} µs"
            print(f"{where}: {before:.1f} µs, {outcome} ({len(search.times)} tried)", flush=True)
            for plan in search.wrong[reported:]:
                print(f"    Rejected for a wrong result; please report this: {describe(plan)}")
            self._keep(search)
            previous = search

    def _keep(self, search: Search) -> None:
        key = search.layer.name, search.size
        # The default needs an entry only to overrule another.
        if self.entries.get(key) != search.winner and (
            search.winner != search.default or key in self.known | self.entries
        ):
            self.entries[key] = search.winner
            try:
                tuning.write(self.path, self.machine.name, self.entries)
            except OSError as error:
                raise CommandError(f"cannot write {self.path}: {error.strerror}. Choose a folder with --out.") from None
