"""What became of one patch on another release."""

from dataclasses import dataclass, field

from forkq.base.errors import Problem, failures
from forkq.base.tree import Changes
from forkq.merge.files import Carried
from forkq.queue.apply import Step

STATUSES = ("upstream", "clean", "merged", "resolved", "broken", "conflict")  # from best to worst


@dataclass
class CarriedPatch:
    """*changes* are to the tree with the earlier patches on it. *text* is None when upstream has all of it."""

    step: Step
    files: list[Carried]
    changes: Changes
    text: str | None = None
    problems: list[Problem] = field(default_factory=list)
    proposals: dict[str, str] = field(default_factory=dict)  # a diff for each conflicting or broken path that has one

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def conflicts(self) -> list[Carried]:
        return [file for file in self.files if file.status == "conflict"]

    @property
    def status(self) -> str:
        statuses = {file.status for file in self.files} | ({"broken"} if failures(self.problems) else set())
        worst = max(statuses, key=STATUSES.index, default="upstream")
        return "merged" if worst == "clean" and "upstream" in statuses else worst
