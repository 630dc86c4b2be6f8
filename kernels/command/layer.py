"""A layer with random weights, run through the same entry points that an engine calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..device import INTERPRETED, Gpu
from ..launch_config import LaunchConfig, Plan
from ..tuning import size_class

# For one row, relative to its norm. Rounding to bf16 makes 0.0017, and 0.0024 if the weight was rounded too.
TOLERANCE = 0.005
REFERENCE_ELEMENTS = 1 << 25  # of the weight, dequantized at a time

Inputs = tuple[Tensor, ...]
Calls = list[Callable[[], object]]


class Layer(ABC):
    """Any plan that a layer offers must be valid for any number of rows."""

    syntax: ClassVar[str]  # of its name, for messages
    pattern: ClassVar[str]  # the same, as a regular expression whose named groups the constructor takes

    name: str  # as tuning tables spell it
    sizes: tuple[int, ...]  # the size classes that can be tuned
    checked_rows: tuple[int, ...]  # enough to reach each kernel
    nbytes: int  # of the weights
    modes: tuple[str, ...] = ("",)

    @abstractmethod
    def weights(self, device: str) -> Any: ...

    @abstractmethod
    def inputs(self, rows: int, device: str) -> Inputs: ...

    @abstractmethod
    def run(self, weights: Any, inputs: Inputs, mode: str = "") -> Tensor: ...

    @abstractmethod
    def expected(self, weights: Any, inputs: Inputs) -> Tensor:
        """The result in fp32, from the dequantized weights."""

    @abstractmethod
    def products(self, rows: int) -> list[tuple[int, int, int, int]]:
        """The same work for cuBLAS: the batch, rows, inputs and outputs of each product."""

    @abstractmethod
    def starts(self, rows: int, gpu: Gpu) -> list[Plan]:
        """Where a search begins: the plan that the kernels use without a table, then plans for other kernels."""

    @abstractmethod
    def variations(self, config: LaunchConfig, rows: int, gpu: Gpu, product: int) -> Iterable[LaunchConfig]:
        """Valid configurations near this one, first those that are likely to gain most and compile least."""

    def neighbours(self, plan: Plan, rows: int, gpu: Gpu) -> list[Plan]:
        ranked = [
            (rank, (*plan[:product], other, *plan[product + 1 :]))
            for product, config in enumerate(plan)
            for rank, other in enumerate(self.variations(config, rows, gpu, product))
        ]
        return [other for _, other in sorted(ranked, key=lambda pair: pair[0])]

    def size_for(self, rows: int) -> int:
        """The size class whose entry serves this batch."""
        return size_class(rows)

    def bytes_read(self, rows: int, mode: str = "") -> int:
        return self.nbytes

    def checked_inputs(self, rows: int, device: str) -> Inputs:
        """Inputs on which a wrong kernel shows. Timing takes the typical ones."""
        return self.inputs(rows, device)

    def error(self, weights: Any, rows: int, device: str, mode: str = "") -> float:
        """That of the worst row. The inputs are new, so a result that an earlier call left in memory cannot pass."""
        inputs = self.checked_inputs(rows, device)
        return worst_row(self.run(weights, inputs, mode), self.expected(weights, inputs))

    def calls(self, copies: list[Any], rows: int, device: str, mode: str = "") -> Calls:
        """What to time: a call for each copy of the weights."""
        inputs = self.inputs(rows, device)
        return [partial(self.run, weights, inputs, mode) for weights in copies]


def worst_row(result: Tensor, expected: Tensor) -> float:
    """Infinite for a NaN or another shape."""
    if result.shape != expected.shape:
        return torch.inf
    errors = (result.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp_min(1e-30)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def activations(*shape: int, device: str) -> Tensor:
    """bf16, as in an engine. Triton's interpreter rounds and multiplies that type wrongly, so it gets fp16."""
    return torch.randn(shape, device=device).to(torch.float16 if INTERPRETED else torch.bfloat16)


def powers_of_two(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(first.bit_length() - 1, last.bit_length()))


def steps(config: LaunchConfig, **choices: Iterable[Any]) -> Iterator[LaunchConfig]:
    """Move one field at a time to the next larger and the next smaller of its choices."""
    for field, values in choices.items():
        now, ordered = getattr(config, field), sorted(values)
        for value in [v for v in ordered if v > now][:1] + [v for v in ordered if v < now][-1:]:
            yield config._replace(**{field: value})
