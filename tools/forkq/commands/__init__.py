"""The command layer: it parses arguments, calls the library and prints."""

from forkq.commands import bisecting, building, editing, installing, listing, queues, refreshing, reviewing, sharing

COMMANDS = [
    queues.init,
    queues.pin,
    listing.list_,
    building.check,
    building.wheels,
    bisecting.bisect,
    editing.checkout,
    editing.export,
    editing.import_,
    sharing.add,
    refreshing.refresh,
    sharing.propagate,
    reviewing.review,
    installing.apply,
    installing.status,
    installing.revert,
]
