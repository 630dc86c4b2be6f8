"""A change on its way into a series."""

from dataclasses import dataclass

from forkq.header import Header
from forkq.tree import Edit


@dataclass(frozen=True)
class Draft:
    """*name_from* is the text to name the patch after."""

    name_from: str
    header: Header
    edits: list[Edit]
