"""The command layer: it parses arguments, calls the library and prints."""

from forkq.commands import building, editing, installing, queues

COMMANDS = [
    queues.init,
    queues.pin,
    queues.list_,
    building.check,
    building.wheels,
    editing.checkout,
    editing.export,
    editing.import_,
    installing.apply,
    installing.status,
    installing.revert,
]
