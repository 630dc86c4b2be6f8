"""Activations times an int8 head, on the integer tensor cores.

The sums are exact, so a row's logits do not depend on the tile shape or on the rest of the batch.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from .activations import OFFSET, SCALE, STATS, quantize_activations
from .heuristics import gemm_config, layer_name
from .weights import Int8Head

# Token tiles that sweep the vocabulary together: their planes stay in L2, and each weight is read once for them all.
GROUP_M = 16


@triton.jit
def _multiply_tile(
    values: tl.tensor,  # or a descriptor
    planes: tl.tensor,  # or a descriptor
    scales: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    first_token: tl.tensor,
    first_output: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    output, token = first_output + tl.arange(0, BLOCK_N), first_token + tl.arange(0, BLOCK_M)
    sums = tl.zeros((BLOCK_N, 2 * BLOCK_M), tl.int32)
    for first in range(0, PADDED, BLOCK_K):
        if TMA:
            left, right = values.load([first_output, first]), planes.load([2 * first_token, first])
        else:
            k = first + tl.arange(0, BLOCK_K)[None, :]
            plane = 2 * first_token + tl.arange(0, 2 * BLOCK_M)[:, None]
            weight_start = values + tl.minimum(output, outputs - 1)[:, None].to(tl.int64) * PADDED
            left = tl.load(weight_start + k, mask=k < PADDED if PADDED % BLOCK_K else None)
            right = tl.load(planes + plane.to(tl.int64) * PADDED + k, mask=(plane < 2 * tokens) & (k < PADDED), other=0)
        sums = tl.dot(left, right.T, sums, out_dtype=tl.int32)
    high, low = tl.split(tl.reshape(sums, (BLOCK_N, BLOCK_M, 2)))

    logits = high.to(tl.float32) * 254 + low.to(tl.float32)
    logits *= tl.load(scales + output, mask=output < outputs, other=0.0)[:, None]
    logits *= tl.load(stats + STATS * token + SCALE, mask=token < tokens, other=0.0)[None, :]
    logits += tl.load(stats + STATS * token + OFFSET, mask=token < tokens, other=0.0)[None, :]
    if bias is not None:
        logits += tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)[:, None]
    tl.store(
        out + token[:, None].to(tl.int64) * outputs + output[None, :],
        logits.to(out.dtype.element_ty).T,
        mask=(token[:, None] < tokens) & (output[None, :] < outputs),
        eviction_policy=EVICTION,
    )


@triton.jit(do_not_specialize=["tokens"])
def _product(
    scales: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,  # or a descriptor
    planes: tl.tensor,  # or a descriptor
    tail_planes: tl.tensor,  # the same, for a last tile of half as many tokens, or None
    tokens: tl.tensor,
    outputs: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    TMA: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    per_group = GROUP_M * tl.cdiv(outputs, BLOCK_N)
    group, index = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    group_size = tl.minimum(tl.cdiv(tokens, BLOCK_M) - group * GROUP_M, GROUP_M)
    first_token, first_output = (group * GROUP_M + index % group_size) * BLOCK_M, index // group_size * BLOCK_N
    release_next_kernel()
    wait_for_previous_kernel()

    if tail_planes is not None and tokens - first_token <= BLOCK_M // 2:
        _multiply_tile(
            values,
            tail_planes,
            scales,
            stats,
            bias,
            out,
            tokens,
            outputs,
            first_token,
            first_output,
            PADDED,
            BLOCK_M // 2,
            BLOCK_N,
            BLOCK_K,
            TMA,
            EVICTION,
        )
    else:
        _multiply_tile(
            values,
            planes,
            scales,
            stats,
            bias,
            out,
            tokens,
            outputs,
            first_token,
            first_output,
            PADDED,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            TMA,
            EVICTION,
        )


def multiply(
    x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None, out: torch.Tensor, bounds: bool = False
) -> torch.Tensor:
    """Write the logits to ``out``, and return the tokens' statistics. ``bounds`` adds those that exact mode needs."""
    tokens, (outputs, padded) = len(x), head.values.shape
    gpu = gpu_of(x.device)
    config = gemm_config(tokens, gpu, layer_name(head.hidden, outputs))
    token_tiles = -(-tokens // config.block_m)
    planes, stats = quantize_activations(x, head, config.block_m, bounds)
    if config.gluon:
        from . import wgmma

        wgmma.multiply(planes, stats, head, bias, out, config)
        return stats

    def source(matrix: torch.Tensor, height: int) -> torch.Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, [height, config.block_k]) if config.tma else matrix

    tail = source(planes, config.block_m) if token_tiles > 1 else None
    # A small batch's logits stay in L2, where the sampler reads them next. A write-back would slow the reads.
    eviction = "evict_last" if tail is None else ""
    launch(
        _product,
        (token_tiles * -(-outputs // config.block_n), 1, 1),
        (head.scales, stats, bias, out),
        (source(head.values, config.block_n), source(planes, 2 * config.block_m), tail, tokens),
        (outputs, padded, config.block_m, config.block_n, config.block_k, GROUP_M, config.tma, eviction),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=gpu.has_pdl,
    )
    return stats
