"""The search for the fastest right plan of one layer at one size class."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from math import inf
from typing import Any

from ..device import assuming
from ..launch_config import Plan
from ..tuning import Table
from .check import edges
from .layer import TOLERANCE, Layer
from .machine import Machine

# A plan must be this much faster to be followed, and in the end to replace the default. Less may be noise.
MIN_STEP, MIN_GAIN = 0.01, 0.03
# A kernel whose best plan takes this many times as long as another kernel's is not searched further.
HOPELESS = 1.2


def describe(plan: Plan) -> str:
    settings = (" ".join(f"{name}={value}" for name, value in config.settings().items()) for config in plan)
    return "; ".join(settings) or "dequantize for cuBLAS"


def kernel_of(plan: Plan) -> tuple[object, ...]:
    """Plans for different kernels are not each other's neighbours, so each kernel gets a descent of its own."""
    return tuple((config.tma, config.gluon, config.integer, config.k_warps > 0) for config in plan)


class Search:
    """A descent from each starting plan, which can pause after any trial.

    A plan is checked before it is followed, so a wrong one cannot lead the search, however fast it is.
    """

    def __init__(self, machine: Machine, layer: Layer, size: int) -> None:
        self.machine, self.layer, self.size = machine, layer, size
        self.gpu = machine.gpu._replace(table=Table())
        self.starts = layer.starts(size, self.gpu)
        self.default = self.winner = self.starts[0]
        self.times: dict[Plan, float] = {}  # infinite for those that were rejected
        self.leaders: dict[tuple[object, ...], Plan] = {}  # by kernel
        self.wrong: list[Plan] = []
        self.turn = 0

    def suggest(self, plans: Iterable[Plan | None]) -> None:
        """Try these next."""
        self.starts[1:1] = [plan for plan in plans if plan is not None]

    def learn_from(self, smaller: "Search") -> None:
        """What led for a smaller batch is compiled already, and often leads here too."""
        kernels = {*map(kernel_of, self.starts), kernel_of(smaller.winner)}
        self.suggest(plan for kernel, plan in smaller.leaders.items() if kernel in kernels and plan != smaller.default)

    @property
    def done(self) -> bool:
        return self._next() is None

    def run(self, copies: list[Any], seconds: float) -> None:
        """Make at least one trial, and start none after ``seconds``. Raises if the default plan fails."""
        if not self.times:
            with self._using(self.default):
                if not self._is_right(copies):
                    raise ArithmeticError("the result is wrong without any tuning")
            self.times[self.default] = self._time(self.default, copies)
            self.leaders[kernel_of(self.default)] = self.default
        deadline = self.machine.seconds() + seconds
        while (plan := self._next()) is not None:
            self._try(plan, copies)
            if self.machine.seconds() >= deadline:
                break
        self._choose(copies)

    def _next(self) -> Plan | None:
        limit = HOPELESS * min(self.times.values(), default=inf)
        leaders = [plan for plan in self.leaders.values() if self.times[plan] <= limit]
        lists = [self.layer.neighbours(plan, self.size, self.gpu) for plan in leaders]
        first = self.turn % max(1, len(lists))
        plans = (plan for each in (self.starts, *lists[first:], *lists[:first]) for plan in each)
        return next((plan for plan in plans if plan not in self.times), None)

    def _try(self, plan: Plan, copies: list[Any]) -> None:
        self.turn += 1
        self.times[plan], leader = inf, self.leaders.get(kernel_of(plan))
        try:
            time = self._time(plan, copies)
            if leader is None or time < self.times[leader] * (1 - MIN_STEP):
                with self._using(plan):
                    if not self._is_right(copies):
                        self.wrong.append(plan)
                        return
                self.leaders[kernel_of(plan)] = plan
            self.times[plan] = time
        except Exception as error:  # most often, it needs more shared memory than this GPU has
            self.machine.survive(error, f"{self.layer.name}, {self.size} rows, {describe(plan)}")

    def _choose(self, copies: list[Any]) -> None:
        """The best of many timings flatters its plan, so the leaders and the default are timed again, in turns."""
        rivals = [plan for plan in self.leaders.values() if self.times[plan] < self.times[self.default]]
        self.winner = self.default
        if rivals:
            plans = [self.default, *rivals]
            rounds = [[self._time(plan, copies) for plan in plans] for _ in range(2)]
            self.times |= {plan: (first + second) / 2 for plan, first, second in zip(plans, *rounds, strict=True)}
            best = min(rivals, key=self.times.__getitem__)
            if self.times[best] <= self.times[self.default] * (1 - MIN_GAIN):
                self.winner = best

    def _using(self, plan: Plan) -> AbstractContextManager[None]:
        return assuming(self.gpu._replace(table=Table({(self.layer.name, self.size): plan})))

    def _time(self, plan: Plan, copies: list[Any]) -> float:
        with self._using(plan):
            return self.machine.microseconds(self.layer.calls(copies, self.size, self.machine.device))

    def _is_right(self, copies: list[Any]) -> bool:
        return all(self.layer.error(copies[0], rows, self.machine.device) <= TOLERANCE for rows in edges(self.size))
