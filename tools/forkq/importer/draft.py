"""A change on its way into a series."""

from dataclasses import dataclass

from forkq.base.tree import Edit
from forkq.patch.header import Header


@dataclass(frozen=True)
class Draft:
    """*name_from* is the text to name the patch after. *commit* is the git id that the input gave it."""

    name_from: str
    header: Header
    edits: list[Edit]
    commit: str | None = None
