"""The command layer: it parses arguments, calls the library and prints."""

from forkq.commands import building, editing, installing, queues, refreshing

COMMANDS = [
    queues.init,
    queues.pin,
    queues.list_,
    building.check,
    building.wheels,
    editing.checkout,
    editing.export,
    editing.import_,
    refreshing.refresh,
    refreshing.review,
    installing.apply,
    installing.status,
    installing.revert,
]
