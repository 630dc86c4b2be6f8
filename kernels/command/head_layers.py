"""The INT8 head, in each of its modes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import int8_head
from ..device import INTERPRETED, Gpu
from ..int8_head import Int4Head, Int8Head, QuantizedHead, gemm, heuristics, reference
from ..int8_head.exact import multiply_exact
from ..int8_head.shortlist import multiply_shortlist
from ..int8_head.weights import MAX_HIDDEN
from ..launch_config import LaunchConfig, Plan
from .layer import REFERENCE_ELEMENTS, Inputs, Layer, activations, powers_of_two, steps, worst_row

Weights = tuple[Int8Head, Tensor, QuantizedHead]  # with what it was quantized from, and the shortlist's head

WEIGHT_SIZE = 0.02
# A recomputed logit is the unquantized one, but for the order of an fp32 sum. int8 is off by about 0.002.
EXACT_TOLERANCE = 1e-4
# What int8 loses is about 0.009 of a typical logit.
INT8_TOLERANCE = 0.03
# How many of the largest logits must have been recomputed.
CHECKED_LOGITS = {"exact": int8_head.EXACT_TOP_K, "shortlist": 5}


class Head(Layer):
    syntax = "head:HIDDENxVOCABULARY"
    pattern = r"head:(?P<hidden>[1-9]\d*)x(?P<vocabulary>[1-9]\d*)"
    sizes = powers_of_two(4, 128)
    checked_rows = (1, 13, 50, 150, 200, 300)
    modes = tuple(mode if int8_head.keeps_weight(mode) else "" for mode in int8_head.MODES)

    def __init__(self, hidden: str, vocabulary: str) -> None:
        self.hidden, self.vocabulary = int(hidden), int(vocabulary)
        if self.hidden > MAX_HIDDEN:
            raise ValueError(f"the hidden size is at most {MAX_HIDDEN}")
        self.name, self.nbytes = heuristics.layer_name(self.hidden, self.vocabulary), self.hidden * self.vocabulary

    def weights(self, device: str) -> Weights:
        weight = activations(self.vocabulary, self.hidden, device=device).mul_(WEIGHT_SIZE)
        return int8_head.quantize(weight), weight, int8_head.quantize_for("shortlist", weight)

    def inputs(self, rows: int, device: str) -> Inputs:
        return (activations(rows, self.hidden, device=device),)

    def run(self, weights: Weights, inputs: Inputs, mode: str = "", dtype: torch.dtype | None = None) -> Tensor:
        (head, weight, small), (x,) = weights, inputs
        quantized = small if mode == "shortlist" else head
        if not INTERPRETED or (mode and len(x) > int8_head.EXACT_MAX_TOKENS):
            return int8_head.project(mode or "1", x, quantized, weight, dtype=dtype)
        out = x.new_empty(len(x), self.vocabulary, dtype=dtype)  # the entry points give CPU tensors to torch
        if isinstance(quantized, Int4Head):
            multiply_shortlist(x, quantized, weight, None, out, self.vocabulary)
        elif mode:
            multiply_exact(x, head, weight, None, out, self.vocabulary)
        else:
            gemm.multiply(x, head, None, out)
        return out

    def _logits(self, x: Tensor, weight: Tensor) -> Tensor:
        parts = weight.split(max(1, REFERENCE_ELEMENTS // self.hidden))
        return torch.cat([x.float() @ part.float().T for part in parts], 1)

    def expected(self, weights: Weights, inputs: Inputs) -> Tensor:
        return reference.approximate(inputs[0], weights[0], None)

    def error(self, weights: Weights, rows: int, device: str, mode: str = "") -> float:
        """In the other modes each logit is the quantized or the unquantized one, and the largest are unquantized."""
        inputs = self.checked_inputs(rows, device)
        precise = self._logits(inputs[0], weights[1])
        if not mode:  # on a CPU the reference is what runs, so hold it to the unquantized product too
            result = self.run(weights, inputs)
            typical = inputs[0].float().norm() * WEIGHT_SIZE * self.vocabulary**0.5
            near = (result - precise).norm() <= INT8_TOLERANCE * typical
            return worst_row(result, self.expected(weights, inputs)) if near else torch.inf
        result = self.run(weights, inputs, mode, torch.float32)
        quantized = reference.approximate(inputs[0], weights[2] if mode == "shortlist" else weights[0], None)
        largest, token = result.topk(min(CHECKED_LOGITS[mode], self.vocabulary))
        best = precise.topk(token.shape[1]).values
        if not max(worst_row(largest, best), worst_row(precise.gather(1, token), best)) <= EXACT_TOLERANCE:
            return torch.inf
        return worst_row(result, precise.where((result - precise).abs() < (result - quantized).abs(), quantized))

    def size_for(self, rows: int) -> int:
        return heuristics.size_for(rows)

    def bytes_read(self, rows: int, mode: str = "") -> int:
        if mode and rows > int8_head.EXACT_MAX_TOKENS:  # the unquantized weight serves
            return 2 * self.nbytes
        return self.nbytes // 2 if mode == "shortlist" else self.nbytes

    def products(self, rows: int) -> list[tuple[int, int, int, int]]:
        return [(1, rows, self.hidden, self.vocabulary)]

    def starts(self, rows: int, gpu: Gpu) -> list[Plan]:
        return [(heuristics.gemm_config(rows, gpu),)]

    def variations(self, config: LaunchConfig, rows: int, gpu: Gpu, product: int) -> Iterator[LaunchConfig]:
        if config.gluon:
            yield from steps(config, num_stages=range(3, 7), num_warps=(4, 8))
            return
        yield from steps(config, block_n=(64, 128, 256), block_k=(64, 128, 256), num_stages=range(2, 7))
        yield from steps(config, num_warps=(4, 8))
        if gpu.has_tma:
            yield config._replace(tma=not config.tma)
