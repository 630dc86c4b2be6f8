"""``linear`` and ``routed_experts`` for an engine: the first call for a shape compiles for every batch size.

An engine makes that call at start-up, with the types and strides that requests will have. The other sizes go through
the same code on meta tensors, so they take no memory, launch nothing, and leave the engine's memory profile alone.
"""

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..device import assuming, gpu_of
from . import experts as experts_module
from . import heuristics
from . import linear as linear_module
from .packed import Packed
from .rotations import rows_per_program

logger = logging.getLogger(__name__)

_warm: set[tuple[object, ...]] = set()


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """See ``linear.linear``."""
    out = linear_module.linear(x, weight, bias, dtype)
    if x.is_cpu:
        return out
    key = x.device, x.dtype, x.dim(), x.shape[-1], dtype, _dtype(bias), weight.shape, weight.starts
    if key not in _warm:
        shape, gpu = weight.shape, gpu_of(x.device)
        batches = _one_of_each(
            range(1, heuristics.MAX_FUSED_ROWS + 2),
            lambda rows: (heuristics.linear_plan(shape, rows, gpu), rows_per_program(rows)),
        )
        with assuming(gpu):
            for rows in batches:
                linear_module.linear(_like(x, rows), weight, None if bias is None else _like(bias, len(bias)), dtype)
        _finish(key, heuristics.layer_name(shape))
    return out


def routed_experts(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    experts: Tensor,
    shares: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """See ``experts.routed_experts``."""
    out = experts_module.routed_experts(x, gate_up, down, experts, shares, activation, limit, expert_map)
    if x.is_cpu:
        return out
    shapes, top_k = (gate_up.shape, down.shape), experts.shape[1]
    count = down.svh.shape[0] if expert_map is None else expert_map.shape[0]
    types = *map(_dtype, (x, experts, shares, expert_map, gate_up.bias, down.bias)), x.shape[1]
    runs = [(run.column, run.places is None) for run in (*gate_up.runs, *down.runs)]
    key = x.device, types, shapes, top_k, count, activation, limit, *runs
    if key not in _warm:
        gpu, step = gpu_of(x.device), experts_module.tokens_at_a_time(top_k)
        batches = _one_of_each(
            range(1, step + 1),
            lambda tokens: (
                heuristics.experts_plan(*shapes, tokens, top_k, count, gpu),
                experts_module.size_settings(tokens, top_k),
            ),
        )
        meta_map = None if expert_map is None else _like(expert_map, count)
        with assuming(gpu):
            for tokens in batches:
                routing = _like(experts, tokens), _like(shares, tokens)
                experts_module.routed_experts(_like(x, tokens), gate_up, down, *routing, activation, limit, meta_map)
        _finish(key, heuristics.experts_name(*shapes, top_k, count) or "experts at several rates")
    return out


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _one_of_each(batches: Iterable[int], kind: Callable[[int], object]) -> list[int]:
    return list({kind(batch): batch for batch in batches}.values())


def _like(tensor: Tensor, rows: int) -> Tensor:
    """A meta tensor of this many rows, with the strides and alignment of ``tensor``."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    shape, strides = (rows, *tensor.shape[1:]), tensor.stride()
    size = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return torch.empty(size, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


def _finish(key: tuple[object, ...], name: str) -> None:
    _warm.add(key)
    logger.info("EXL3: compiled the kernels of %s for every batch size.", name)
