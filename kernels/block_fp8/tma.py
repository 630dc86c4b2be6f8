"""A split-K product of tens to hundreds of rows and block-scaled e4m3 weights, for Hopper's TMA and wgmma.

A program takes one tile, and all of K or a part. A step lies within one scale block, so it has a single scale, which
applies to its fp32 product: no weight is rounded. A second kernel adds the partial sums in a fixed order.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device import gpu_of, release_next_kernel, round_to, wait_for_previous_kernel
from ..launch_config import LaunchConfig
from .e4m3 import e4m3_dot

REDUCE_BLOCK = 1024


@triton.jit(do_not_specialize=["tokens", "steps_per_program"])
def _tma_gemm(
    x: tl.tensor_descriptor,  # [tokens, groups · K]
    weight: tl.tensor_descriptor,
    scale: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,  # of all groups
    n: tl.tensor,
    k: tl.tensor,
    steps_per_program: tl.tensor,
    SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    own_token, first_output, split = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N, tl.program_id(2)
    # A TMA load beyond the last row is slow, so the last tile overlaps the one before it.
    first_token = tl.maximum(tl.minimum(own_token, tokens - BLOCK_M), 0)
    start = split * steps_per_program * BLOCK_K
    group_start = first_output // n * k
    scale += first_output // SCALE_N * tl.cdiv(k, SCALE_K)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    wait_for_previous_kernel()
    release_next_kernel()
    next_scale = tl.load(scale + start // SCALE_K)  # Triton does not prefetch a scalar
    for column in range(start, tl.minimum(start + steps_per_program * BLOCK_K, k), BLOCK_K):
        q, inputs = weight.load([first_output, column]), x.load([first_token, group_start + column])
        factor = next_scale
        if factor.dtype == tl.uint8:
            factor = (factor.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        next_scale = tl.load(scale + tl.minimum(column + BLOCK_K, k - 1) // SCALE_K)
        sums += e4m3_dot(q, inputs.T, PAIRS=True) * factor

    token = first_token + tl.arange(0, BLOCK_M)[:, None]
    valid = (token >= own_token) & (token < tokens)
    target = out + (split * tokens + token).to(tl.int64) * outputs + first_output + tl.arange(0, BLOCK_N)[None, :]
    if out.dtype.element_ty == tl.float32:  # partial sums, which the next kernel reads from L2
        tl.store(target, (sums * 2.0**40).T, mask=valid, eviction_policy="evict_last")
    else:
        tl.store(target, round_to(sums * 2.0**40, out.dtype.element_ty).T, mask=valid)


@triton.jit
def _reduce_split_k(
    partials: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous_kernel()
    release_next_kernel()
    total = tl.load(partials + index, mask=index < size)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * size + index, mask=index < size)
    tl.store(out + index, round_to(total, out.dtype.element_ty), mask=index < size)


def supports(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], config: LaunchConfig
) -> bool:
    """Whether the operands divide into whole tiles, and have the strides and alignment of TMA.

    Each tile must have one scale, unless ``wgmma`` takes it.
    """
    _, groups, k = x.shape
    whole = not (len(weight) // groups % config.block_n or k % config.block_k)
    if block[1] == 32:
        whole &= scale.dtype != torch.float32 and gpu_of(x.device).has_gluon
    else:
        whole &= not (block[0] % config.block_n or block[1] % config.block_k)
    contiguous = x.stride(2) == 1 and (groups == 1 or x.stride(1) == k) and x.stride(0) >= groups * k
    return whole and contiguous and not any(at % 16 for at in (x.data_ptr(), 2 * x.stride(0), weight.data_ptr()))


def multiply(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], config: LaunchConfig
) -> torch.Tensor:
    """[tokens, groups, K] times [groups · N, K] gives [tokens, groups, N]. The caller has checked ``supports``."""
    tokens, groups, k = x.shape
    n, splits = len(weight) // groups, triton.cdiv(k, config.steps_per_program * config.block_k)
    out = x.new_empty(tokens, groups, n)
    sums = out if splits == 1 else x.new_empty(splits, *out.shape, dtype=torch.float32)
    if block[1] == 32:
        from . import wgmma

        wgmma.multiply(x, weight, scale, block[0], config, sums)
    else:
        # No launch_pdl here: while the previous kernel still runs, the GPU would spread these programs unevenly.
        _tma_gemm[triton.cdiv(tokens, config.block_m), len(weight) // config.block_n, splits](
            TensorDescriptor.from_tensor(x.flatten(1), [config.block_m, config.block_k]),
            TensorDescriptor.from_tensor(weight.view(torch.uint8), [config.block_n, config.block_k]),
            scale if scale.dtype == torch.float32 else scale.view(torch.uint8),
            sums, tokens, len(weight), n, k, config.steps_per_program, *block,
            config.block_m, config.block_n, config.block_k, num_warps=config.num_warps, num_stages=config.num_stages,
        )  # fmt: skip
    if splits > 1:
        grid = (triton.cdiv(out.numel(), REDUCE_BLOCK),)
        _reduce_split_k[grid](sums, out, out.numel(), splits, REDUCE_BLOCK, launch_pdl=gpu_of(x.device).has_pdl)
    return out
