"""A pass over 4-bit weights, whose best outputs are then recomputed from the unquantized weight.

The pass is the int8 product with half the bytes. Two masks turn a tile of bytes into two tiles of int8, and a whole
row has one scale, so the loop has no floating point. It takes only the high plane of the activations, whose error is
far below that of the weights.
"""

import torch
import triton
import triton.language as tl

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launch_config import LaunchConfig
from ..launcher import launch
from .activations import OFFSET, SCALE, STATS, quantize_activations
from .exact import recompute_best
from .ranks import SHORTLIST_RANK
from .weights import Int4Head

# block_k counts bytes. Tuned on an H200; each fits 99 KiB of shared memory.
CONFIGS = (
    LaunchConfig(8, 64, 256, num_warps=2, num_stages=3),
    LaunchConfig(16, 64, 256, num_warps=4, num_stages=3),
    LaunchConfig(32, 128, 128, num_warps=4, num_stages=3),
    LaunchConfig(64, 128, 128, num_warps=4, num_stages=3),
)


@triton.jit
def _unpack(packed: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The levels of the low and of the high nibbles. The PTX takes four bytes at a time; 0xEA is (a & b) | c.

    Of one statement with two results, Triton 3.8 would pass the second through shared memory.
    """
    if PTX:
        LEVELS: tl.constexpr = "lop3.b32 $0, $1, 0xF0F0F0F0, 0x08080808, 0xEA;"
        shifted = tl.inline_asm_elementwise("shl.b32 $0, $1, 4;", "=r,r", [packed], tl.int8, is_pure=True, pack=4)
        low = tl.inline_asm_elementwise(LEVELS, "=r,r", [shifted], tl.int8, is_pure=True, pack=4)
        high = tl.inline_asm_elementwise(LEVELS, "=r,r", [packed], tl.int8, is_pure=True, pack=4)
    else:
        low, high = (packed << 4) | 8, (packed & -16) | 8
    return low, high


@triton.jit(do_not_specialize=["tokens"])
def _int4_product(
    values: tl.tensor,
    planes: tl.tensor,
    scales: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    BYTES: tl.constexpr,  # of a row
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    release_next_kernel()
    wait_for_previous_kernel()
    output, token = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    weight_start = values + tl.minimum(output, outputs - 1)[:, None].to(tl.int64) * BYTES
    plane_start = planes + token[:, None] * (4 * BYTES)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.int32)
    for first in range(0, BYTES, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        low, high = _unpack(tl.load(weight_start + k, mask=k < BYTES if BYTES % BLOCK_K else None), PTX)
        inside = (token[:, None] < tokens) & (k < BYTES)
        sums = tl.dot(low, tl.load(plane_start + k, mask=inside, other=0).T, sums, out_dtype=tl.int32)
        sums = tl.dot(high, tl.load(plane_start + BYTES + k, mask=inside, other=0).T, sums, out_dtype=tl.int32)

    logits = sums.to(tl.float32) * 254
    logits *= tl.load(scales + output, mask=output < outputs, other=0.0)[:, None]
    logits *= tl.load(stats + STATS * token + SCALE, mask=token < tokens, other=0.0)[None, :]
    logits += tl.load(stats + STATS * token + OFFSET, mask=token < tokens, other=0.0)[None, :]
    if bias is not None:
        logits += tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)[:, None]
    tl.store(
        out + token[:, None] * outputs + output[None, :],
        logits.to(out.dtype.element_ty).T,
        mask=(token[:, None] < tokens) & (output[None, :] < outputs),
        eviction_policy="evict_last",  # the selection reads them next
    )


def multiply_int4(x: torch.Tensor, head: Int4Head, bias: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    """Write the 4-bit logits of one tile of tokens to ``out``, and return the tokens' statistics."""
    (tokens, outputs), gpu = out.shape, gpu_of(x.device)
    config = next(config for config in CONFIGS if tokens <= config.block_m)
    planes, stats = quantize_activations(x, head, config.block_m, bounds=False)
    launch(
        _int4_product,
        (-(-outputs // config.block_n), 1, 1),
        (head.values, planes, head.scales, stats, bias, out),
        (tokens,),
        (outputs, head.values.shape[1], config.block_m, config.block_n, config.block_k, gpu.has_ptx),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=gpu.has_pdl,
    )
    return stats


def multiply_shortlist(
    x: torch.Tensor, head: Int4Head, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, vocabulary: int
) -> torch.Tensor:
    """Write the logits to ``out``, and return how many outputs were recomputed, as a tensor."""
    stats = multiply_int4(x, head, bias, out)
    return recompute_best(x, weight, bias, out, None, stats, vocabulary, SHORTLIST_RANK)
