"""Carrying a patch's operations on one Python file to where their statements are now.

Each operation ends in one of three ways: it is placed; it is placed with a doubt, which makes the result a
proposal; or it clashes.
"""

from dataclasses import dataclass, field

from forkq.base import syntax
from forkq.base.text import encode
from forkq.base.tree import File
from forkq.merge import absorbed
from forkq.merge.edits import modify, recomment, replace
from forkq.merge.expressions import Clash
from forkq.merge.imports import reimport, supply_imports
from forkq.merge.insertions import insert
from forkq.merge.operations import Insert, Modify, Operation, Recomment, Reimport, Replace, operations
from forkq.merge.outline import Source, Splice
from forkq.merge.plan import Plan


@dataclass
class Resolution:
    """*files* is None if something clashed. *trouble* holds the patched file's lines that clashed or are in doubt."""

    files: dict[str, File] | None = None
    rules: list[str] = field(default_factory=list)
    trouble: list[tuple[range, str]] = field(default_factory=list)

    @property
    def certain(self) -> bool:
        return self.files is not None and not self.trouble


def resolve(plan: Plan) -> Resolution:
    base, mine = plan.base, plan.mine
    trouble: list[tuple[range, str]] = []
    clashed = False
    # In the patch's order, which is then that of two splices in one place.
    todo = sorted(operations(base.root, mine.root), key=lambda op: (_rank(op, base), op.lines.start))
    plan.taken = absorbed.taken(plan, todo)
    for operation in todo:
        plan.doubts = []
        try:
            _carry(plan, operation)
        except Clash as clash:
            clashed = True
            plan.doubts = [str(clash)]
        trouble += ((operation.lines, doubt) for doubt in plan.doubts[:1])
    if clashed:
        return Resolution(trouble=trouble)
    supply_imports(plan)
    if (files := _files(plan.splices)) is None:
        trouble.append((range(len(mine.lines)), "the edits do not add up to valid Python"))
    return Resolution(files, list(dict.fromkeys(plan.rules)), trouble)


def _rank(operation: Operation, base: Source) -> int:
    """What merely serves other code (new helpers, then imports) comes last, so that it can follow that code."""
    if isinstance(operation, Insert) and operation.block is base.root:
        return 1
    return 2 + (operation.old is base.root) if isinstance(operation, Reimport) else 0


def _files(splices: list[Splice]) -> dict[str, File] | None:
    files = {}
    for source in dict.fromkeys(splice.source for splice in splices):
        text = source.spliced([splice for splice in splices if splice.source is source])
        if text is None or not syntax.parse(encode(text)):
            return None
        files[source.path] = File(encode(text), source.file.mode)
    return files


def _carry(plan: Plan, operation: Operation) -> None:
    match operation:
        case Modify(old=old, new=new):
            modify(plan, old, new)
        case Recomment(old=old, new=new):
            recomment(plan, old, new)
        case Replace(old=old, new=new):
            replace(plan, old, new)
        case Insert(block=block, index=index, new=new):
            insert(plan, block, index, new)
        case Reimport(old=old, new=new, reordered=reordered):
            plan.doubts += ["the patch moves an import past other code"] * reordered
            reimport(plan, old, new)
