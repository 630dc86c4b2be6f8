"""A change on its way into a series."""

from dataclasses import dataclass, field

from forkq.base.tree import Edit
from forkq.patch.header import Header
from forkq.patch.rebuilding import Unplaced


@dataclass(frozen=True)
class Draft:
    """*name_from* is the text to name the patch after. *commit* is the git id that the input gave it.

    With ``--3way``, *edits* start from the diff's own base, and lack its *unplaced* hunks.
    """

    name_from: str
    header: Header
    edits: list[Edit]
    commit: str | None = None
    unplaced: dict[str, list[Unplaced]] = field(default_factory=dict)
