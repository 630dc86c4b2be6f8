"""Group the (token, expert) pairs of a MoE layer by expert, on the GPU and with shapes that a CUDA graph can hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from .gemm import Routes


@triton.jit
def _first_block(row: tl.tensor, expert: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Where the blocks of an expert start, given its first sorted row.

    From one expert to the next, both terms grow by at least the number of that expert's blocks. So the experts' blocks
    never overlap, and no prefix sum is needed.
    """
    return tl.minimum(row, row // BLOCK_M + expert)


@triton.jit(do_not_specialize=["pairs", "block_count"])
def _route(
    experts: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    pairs: tl.tensor,
    block_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, STEP)
    wait_for_previous_kernel()
    release_next_kernel()
    earlier = tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        chosen = tl.load(experts + start + lane, mask=start + lane < pairs, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(earlier)
    stop = first
    for start in range(0, pairs, STEP):
        selected = (tl.load(experts + start + lane, mask=start + lane < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + stop + tl.cumsum(selected) - 1, start + lane, mask=selected != 0)
        stop += tl.sum(selected)
    first_block = _first_block(first, expert, BLOCK_M)
    stop_block = tl.where(expert == tl.num_programs(0) - 1, block_count, _first_block(stop, expert + 1, BLOCK_M))
    for start in range(first_block, stop_block, STEP):
        block = start + lane
        row = first + (block - first_block) * BLOCK_M
        tl.store(blocks + 4 * block, expert, mask=block < stop_block)
        tl.store(blocks + 4 * block + 1, row, mask=block < stop_block)
        tl.store(blocks + 4 * block + 2, tl.minimum(tl.maximum(stop - row, 0), BLOCK_M), mask=block < stop_block)


def pairs_per_step(pairs: int) -> int:
    return 128 if pairs <= 128 else 1024


def route(experts: Tensor, expert_count: int, block_m: int) -> Routes:
    """Sort the entries of ``experts``, leaving out the negative ones."""
    pairs = experts.numel()
    order = experts.new_empty(pairs, dtype=torch.int32)
    block_count = min(pairs, pairs // block_m + expert_count)
    blocks = order.new_empty(block_count, 4)
    launch(
        _route,
        (expert_count, 1, 1),
        (experts, order, blocks),
        (pairs, block_count),
        (block_m, pairs_per_step(pairs)),
        launch_pdl=gpu_of(experts.device).has_pdl,
    )
    return Routes(order, blocks)
