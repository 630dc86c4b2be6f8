"""``import --3way``: commits that were made against other files are carried into a series, as a refresh carries."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import cached_property
from typing import Any

from forkq.base.errors import ForkqError
from forkq.base.tree import Edit
from forkq.patch import Hunk, Patch, edits_between, write_patch
from forkq.patch.rebuilding import Unplaced
from forkq.queue import Series, Writes
from forkq.queue.apply import Stack, Step, apply_patches
from forkq.refresh.carry import Carrier
from forkq.refresh.rebuilt import RebuiltCarrier, RebuiltStep
from forkq.refresh.run import Job, Report
from forkq.refresh.state import State, pack, unpack
from forkq.upstream.fetch import open_upstream
from forkq.upstream.pin import Pin, SeriesName, pin_from


class Backport(Job):
    """The commits in *state.backport*, on top of the target's own patches."""

    carrier_type = RebuiltCarrier

    @classmethod
    def of(cls, series: Series, steps: Sequence[RebuiltStep], base: Pin | None, squashed: str | None) -> "Backport":
        """*base* is the release that their files came from, if any. *squashed* is the header of one patch for all."""
        state = State(str(series.name), str(series.name), series.pin.as_dict(), [step.name for step in steps])
        commits = list(map(_packed, steps))
        state.backport = {"commits": commits, "base": (base or series.pin).as_dict(), "squashed": squashed}
        return cls(series.queue, state)

    @cached_property
    def old(self) -> Stack:
        """The base without the commits. They may need what neither release has, so no fault of theirs is excused."""
        table = self.state.backport["base"]
        name = SeriesName.parse(f"{table['upstream']}/{table['version']}")
        return Stack(open_upstream(pin_from(table, name, "the import in progress"), self.queue.root))

    def carried(self) -> list[Step]:
        if taken := set(self.state.only).intersection(self.target.listing.names):
            hint = "Rename that patch, or run `forkq refresh --abort`."
            raise ForkqError(f"{self.target.name} got a patch {min(taken)} while this import waited", hint)
        return list(map(_unpacked, self.state.backport["commits"]))

    def writes(self, carrier: Carrier, report: Report) -> Writes:
        texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
        if header := self.state.backport["squashed"]:
            texts = {name: text for name, text in texts.items() if name not in self.state.only}
            own = apply_patches(carrier.new.upstream, (step.patch for step in carrier.new.steps if step.name in texts))
            if edits := edits_between(own.tree, carrier.new.tree.changes):
                texts[self.state.only[0]] = write_patch(header, edits)
                report.notes.append(f"Squashed them into {self.state.only[0]}.")
        return self.target.writes(list(texts), texts)


def _packed(step: RebuiltStep) -> dict[str, Any]:
    return {
        "name": step.name,
        "header": step.patch.preamble,
        "edits": [[e.path, e.source, pack({"before": e.before, "after": e.after})] for e in step.edits],
        "unplaced": {
            path: [[asdict(each.hunk), *astuple(each)[1:]] for each in hunks] for path, hunks in step.unplaced.items()
        },
    }


def _unpacked(entry: dict[str, Any]) -> RebuiltStep:
    edits = [Edit(path, source=source, **unpack(sides)) for path, source, sides in entry["edits"]]
    unplaced = {
        path: [Unplaced(Hunk(**hunk), reason, near) for hunk, reason, near in hunks]
        for path, hunks in entry["unplaced"].items()
    }
    return RebuiltStep(Patch(entry["name"], entry["header"], entry["header"], (), plain=False), edits, [], unplaced)
