"""EXL3: a dense layer, and a layer of routed experts."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import INTERPRETED, Gpu
from ..exl3 import heuristics
from ..exl3.experts import MAX_PAIRS, fused_experts, routed_experts
from ..exl3.format import BLOCK, TILE, rates, reconstruct
from ..exl3.linear import linear, per_member, triton_linear
from ..exl3.packed import Packed, Shape
from ..launch_config import LaunchConfig, Plan
from .exl3_plans import other_kernels, variations
from .exl3_weights import random_packed
from .layer import REFERENCE_ELEMENTS, Calls, Inputs, Layer, activations, powers_of_two

RATE = r"\d(?:\.5)?:\w+"
ROUTINGS = 24  # that take turns while experts are timed
LIMIT = 10.0  # DeepSeek-V4's


def _size(text: str) -> int:
    if not int(text) or int(text) % BLOCK:
        raise ValueError(f"EXL3 sizes are multiples of {BLOCK}, and {text} is not")
    return int(text)


def _run(outputs: int, rate: str) -> tuple[int, int, str]:
    bits, codebook = rate.split(":")
    if float(bits) not in rates(codebook):
        raise ValueError(f"the {codebook} codebook comes in {', '.join(map(str, rates(codebook)))} bits")
    return outputs, int(float(bits) * TILE), codebook


def _nbytes(shape: Shape) -> int:
    return sum(shape.experts * shape.inputs * outputs * width // (8 * TILE) for outputs, width, _ in shape.runs)


def _product(x: Tensor, weight: Packed, member: int, expert: int = 0) -> Tensor:
    trellis, suh, svh, codebook = weight.member(member, expert)
    step = max(1, REFERENCE_ELEMENTS // (BLOCK * len(suh))) * BLOCK
    parts = zip(trellis.split(step // TILE, 1), svh.split(step), strict=True)
    return torch.cat([x.float() @ reconstruct(part, suh, scales, codebook).T for part, scales in parts], 1)


class Dense(Layer):
    syntax = "exl3:INPUTSxOUTPUTS:BITS:CODEBOOK[+OUTPUTS:BITS:CODEBOOK...]"
    pattern = rf"exl3:(?P<inputs>\d+)x(?P<runs>\d+:{RATE}(?:\+\d+:{RATE})*)"
    sizes = powers_of_two(1, heuristics.MAX_FUSED_ROWS)
    checked_rows = (1, 7, 13, 30, 50, 100, 300, 1030)

    def __init__(self, inputs: str, runs: str) -> None:
        parts = tuple(_run(_size(size), rate) for size, rate in (run.split(":", 1) for run in runs.split("+")))
        self.shape = Shape(_size(inputs), parts, sum(outputs for outputs, _, _ in parts))
        self.name, self.nbytes = heuristics.layer_name(self.shape), _nbytes(self.shape)

    def weights(self, device: str) -> Packed:
        inputs, runs = self.shape.inputs, self.shape.runs
        parts = [random_packed(inputs, [size], width / TILE, book, device=device) for size, width, book in runs]
        starts = tuple(accumulate((part.outputs for part in parts[:-1]), initial=0))
        return Packed(
            tuple(part.runs[0]._replace(column=start) for part, start in zip(parts, starts, strict=True)),
            torch.cat([part.suh for part in parts], 1),
            torch.cat([part.svh for part in parts], 1),
            starts,
        )

    def inputs(self, rows: int, device: str) -> Inputs:
        return (activations(rows, self.shape.inputs, device=device),)

    def run(self, weights: Packed, inputs: Inputs, mode: str = "") -> Tensor:
        (x,) = inputs
        if not INTERPRETED:
            return linear(x, weights)
        out = x.new_empty(len(x), weights.outputs)
        triton_linear(per_member(x, weights), weights, None, out)
        return out

    def expected(self, weights: Packed, inputs: Inputs) -> Tensor:
        return torch.cat([_product(inputs[0], weights, member) for member in range(len(weights.starts))], 1)

    def products(self, rows: int) -> list[tuple[int, int, int, int]]:
        return [(1, rows, self.shape.inputs, self.shape.outputs)]

    def starts(self, rows: int, gpu: Gpu) -> list[Plan]:
        plans = [heuristics.linear_plan(self.shape, rows, gpu), *other_kernels([self.shape], rows, gpu)]
        return [*plans, ()] if rows >= 64 else plans

    def variations(self, config: LaunchConfig, rows: int, gpu: Gpu, product: int) -> Iterator[LaunchConfig]:
        return variations(config, self.shape, rows, gpu)


class Experts(Layer):
    syntax = "experts:[HELDof]COUNTxHIDDENxINNER:topK:BITS:CODEBOOK[+BITS:CODEBOOK]"
    pattern = (
        r"experts:(?:(?P<held>[1-9]\d*)of)?(?P<count>[1-9]\d*)x(?P<hidden>\d+)x(?P<inner>\d+)"
        rf":top(?P<top_k>[1-9]\d*):(?P<first>{RATE})(?:\+(?P<second>{RATE}))?"
    )
    checked_rows = (1, 9, 100)

    def __init__(
        self, held: str | None, count: str, hidden: str, inner: str, top_k: str, first: str, second: str | None
    ) -> None:
        self.count, self.held, self.top_k = int(count), int(held or count), int(top_k)
        if max(self.held, self.top_k) > self.count:
            raise ValueError(f"there are only {count} experts to hold and to choose from")
        self.hidden, self.inner = _size(hidden), _size(inner)
        self.shapes = (
            Shape(self.hidden, (_run(2 * self.inner, first),), 2 * self.inner, self.held),
            Shape(self.inner, (_run(self.hidden, second or first),), self.hidden, self.held),
        )
        self.name = heuristics.experts_name(*self.shapes, self.top_k, self.count)
        self.nbytes = sum(map(_nbytes, self.shapes))
        self.sizes = powers_of_two(1, min(256, MAX_PAIRS // self.top_k))

    def weights(self, device: str) -> tuple[Packed, ...]:
        return tuple(
            random_packed(shape.inputs, members, shape.runs[0][1] / TILE, shape.runs[0][2], self.held, device)
            for shape, members in zip(self.shapes, ([self.inner] * 2, [self.hidden]), strict=True)
        )

    def inputs(self, rows: int, device: str) -> Inputs:
        """The first experts are those held, so the map sends each to itself or to −1."""
        shares, experts = torch.rand(rows, self.count, device=device).topk(self.top_k)
        places = torch.arange(self.count, dtype=torch.int32, device=device)
        return (
            activations(rows, self.hidden, device=device),
            experts.int(),
            shares,
            places.where(places < self.held, -1),
        )

    def run(self, weights: tuple[Packed, Packed], inputs: Inputs, mode: str = "") -> Tensor:
        x, experts, shares, places = inputs
        if not INTERPRETED:
            expert_map = places if self.held < self.count else None
            return routed_experts(x, *weights, experts, shares, limit=LIMIT, expert_map=expert_map)
        out = torch.empty_like(x)
        fused_experts(x, *weights, places[experts], shares, "silu", LIMIT, out, self.count)
        return out

    def expected(self, weights: tuple[Packed, Packed], inputs: Inputs) -> Tensor:
        (gate_up, down), (x, experts, shares, _) = weights, inputs
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts[experts < self.held].unique().tolist():
            token, choice = torch.where(experts == expert)
            gate, up = (_product(x[token], gate_up, member, expert) for member in (0, 1))
            hidden = F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
            out[token] += _product(hidden, down, 0, expert) * shares[token, choice, None]
        return out

    def checked_inputs(self, rows: int, device: str) -> Inputs:
        """A token without a held expert gives zero under any plan, so every other one gets one, from the last."""
        inputs = self.inputs(rows, device)
        experts = inputs[1][(rows - 1) % 2 :: 2]
        held = torch.randint_like(experts[:, 0], self.held)
        experts[:, 0] = experts[:, 0].where((experts < self.held).any(1), held)
        return inputs

    def _chosen(self, rows: int) -> float:
        """How many of the experts held get a token, on average."""
        return self.held * (1 - (1 - self.top_k / self.count) ** rows)

    def bytes_read(self, rows: int, mode: str = "") -> int:
        return round(self.nbytes * self._chosen(rows) / self.held)

    def products(self, rows: int) -> list[tuple[int, int, int, int]]:
        chosen = max(1, round(self._chosen(rows)))
        each = max(1, round(rows * self.top_k * self.held / self.count / chosen))
        return [(chosen, each, shape.inputs, shape.outputs) for shape in self.shapes]

    def calls(self, copies: list[tuple[Packed, Packed]], rows: int, device: str, mode: str = "") -> Calls:
        turns = range(max(ROUTINGS, len(copies)))
        return [partial(self.run, copies[turn % len(copies)], self.inputs(rows, device)) for turn in turns]

    def starts(self, rows: int, gpu: Gpu) -> list[Plan]:
        default = heuristics.experts_plan(*self.shapes, rows, self.top_k, self.count, gpu)
        each, chosen = heuristics.expected_load(rows * self.top_k, self.held, self.count)
        return [default, *other_kernels(self.shapes, each, gpu, chosen)]

    def variations(self, config: LaunchConfig, rows: int, gpu: Gpu, product: int) -> Iterator[LaunchConfig]:
        return variations(config, self.shapes[product], rows, gpu)

    def neighbours(self, plan: Plan, rows: int, gpu: Gpu) -> list[Plan]:
        """The rows are cut into blocks once, so ``block_m`` changes in both products together."""
        return [
            tuple(config._replace(block_m=block_m) for config in other)
            for other in super().neighbours(plan, rows, gpu)
            for block_m in {config.block_m for config in other} - {plan[0].block_m} or {plan[0].block_m}
        ]
