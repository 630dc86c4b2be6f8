"""Carrying one edit in memory, for the tests of the merge."""

from forkq.base.tree import Edit, File
from forkq.merge.files import carry_edit
from forkq.merge.release import Release

PATH = "demo/core.py"


def carry(base, mine, theirs, path=PATH):
    """*theirs* is a text, or the whole new tree."""
    before, after = File(base.encode()), File(mine.encode())
    tree = {
        name: File(text.encode()) for name, text in (theirs if isinstance(theirs, dict) else {path: theirs}).items()
    }
    return carry_edit(Edit(path, before, after, path), Release({path: before}, tree))


def texts(changes):
    return {path: file and file.data.decode() for path, file in changes.items()}


def function(*lines, head="def f(self, x):"):
    return "".join(f"{line}\n" for line in (head, *(f"    {line}" for line in lines)))


STAYER = "".join(f"SETTING_{number} = {number}\n" for number in range(12))
