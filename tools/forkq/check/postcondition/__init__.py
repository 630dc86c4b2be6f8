"""What must hold of every merged file, however it was merged. This package imports nothing of the merge.

The edits from upstream to the result are the patch's own, less those that upstream has, in the same definitions and
under the same conditions; upstream's statements stay under theirs; and the patch's names mean what they meant.
"""

from collections.abc import Sequence

from forkq.base.tree import Tree
from forkq.check.postcondition.facts import Version, Violation
from forkq.check.postcondition.members import clashing_members
from forkq.check.postcondition.names import changed_names
from forkq.check.postcondition.statements import changed_statements

__all__ = ["Version", "Violation", "violations"]


def violations(
    base: Version, mine: Version, merged: Sequence[tuple[Version, Version]], old: Tree, new: Tree
) -> list[Violation]:
    """*merged* holds upstream's file and the result; several if code moved. *old* and *new* are the two releases."""
    found = changed_statements(
        [[base], [mine], [theirs for theirs, _ in merged], [result for _, result in merged]], old, new
    )
    for sides in ((base, mine, *pair) for pair in merged):
        if all(side.module for side in sides):
            faults = [*changed_names(sides, old, new), *clashing_members(sides)]
            found += (Violation(message, word, fatal=True) for message, word in faults)
    return found
