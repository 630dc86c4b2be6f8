"""What upstream has taken of a patch's statements."""

from collections.abc import Iterable, Sequence

from forkq.merge.operations import Insert, Operation, Replace
from forkq.merge.outline import Item
from forkq.merge.plan import Plan, find_run


def taken(plan: Plan, operations: Iterable[Operation]) -> set[Item]:
    """Upstream's statements that stand where the patch puts the same ones. They are no old statement's counterpart."""
    found: set[Item] = set()
    for operation in operations:
        if isinstance(operation, Insert):
            between = plan.between(operation.block, operation.index, operation.index)
        elif isinstance(operation, Replace):
            between = _around(plan, operation.old)
        else:
            continue
        for item in (find_run(between[1], operation.new) or []) if between else []:
            found.update([item, *item.walk()])
    return found


def is_replaced(plan: Plan, old: Sequence[Item], new: Sequence[Item]) -> bool:
    """Whether upstream has *new* where *old* was, and has *old* only where the patch has it too."""
    found = [other for item in old if (other := plan.locator.find(item))]
    if not (between := _around(plan, old)) or (run := find_run(between[1], new)) is None:
        return False
    if not found:
        return len(run) == len(between[1]) == len(new)
    return plan.taken.issuperset(found)


def _around(plan: Plan, old: Sequence[Item]) -> tuple[Item, list[Item], int] | None:
    block = old[0].parent
    assert block is not None
    start = block.statements.index(old[0])
    return plan.between(block, start, start + len(old))
