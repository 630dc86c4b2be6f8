"""Recompute, from the unquantized weight, every logit that could be the largest.

After the int8 product, one kernel bounds each token's largest logit from below. A second lists the candidates: the
outputs whose upper bound reaches that. A third gathers their weights and multiplies. The list's length stays on the
device, so all grids are fixed.
"""

import torch
import triton
import triton.language as tl

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from .gemm import multiply
from .heuristics import recompute_config
from .weights import Int8Head

# The logits that one program of the first two kernels scans. Half or twice as many take the same time.
SCAN_ELEMENTS = 8192
SCAN_WARPS = 8
# For the third kernel. With only one, a long list of candidates takes longer.
PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _interval(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    output: tl.tensor,
    token: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The int8 logits, and how far the unquantized ones can be from them. ``output`` and ``token`` broadcast.

    With w = q + e and x = p + d, the difference is e·x + q·d, which is at most ‖e‖‖x‖ + ‖q‖‖d‖. Where that is zero,
    as outside the matrix, the logit is already right.
    """
    logit = tl.load(out + token * outputs + output, mask=(output < outputs) & (token < tokens), other=0.0).to(
        tl.float32
    )
    weight_error = tl.load(norms + output, mask=output < outputs, other=0.0)
    weight_norm = tl.load(norms + outputs + output, mask=output < outputs, other=0.0)
    x_norm = tl.load(stats + 4 * token + 1, mask=token < tokens, other=0.0)
    x_error = tl.load(stats + 4 * token + 2, mask=token < tokens, other=0.0)
    error = weight_error * x_norm + weight_norm * x_error
    return logit, tl.where(error > 0, error + ROUNDING * tl.abs(logit), 0.0)


@triton.jit
def _is_candidate(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    output: tl.tensor,
    token: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """Whether a logit may, once rounded, equal or pass the rounded largest one. Ties then break as without int8."""
    logit, error = _interval(out, norms, stats, output, token, outputs, tokens, ROUNDING)
    best = tl.load(stats + 4 * token + 3, mask=token < tokens, other=0.0)
    # Engines pad batches with zeros, where all outputs tie, but without error.
    return (error > 0) & ((logit + error).to(out.dtype.element_ty) >= best.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def _bound(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    vocabulary: tl.tensor,
    ROUNDING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    release_next_kernel()
    wait_for_previous_kernel()
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    logit, error = _interval(out, norms, stats, output, token[:, None], outputs, tokens, ROUNDING)
    lower = tl.max(tl.where(output < vocabulary, logit - error, float("-inf")), 1)
    tl.atomic_max(stats + 4 * token + 3, lower, mask=token < tokens, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _select(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    ROUNDING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    release_next_kernel()
    wait_for_previous_kernel()
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    token = tl.arange(0, BLOCK_M)[:, None]
    wanted = tl.max(_is_candidate(out, norms, stats, output[None, :], token, outputs, tokens, ROUNDING).to(tl.int32), 0)
    found = tl.sum(wanted)
    if found > 0:
        start = tl.atomic_add(count, found, sem="relaxed")
        tl.store(candidates + start + tl.cumsum(wanted, 0) - 1, output, mask=wanted > 0)


@triton.jit(do_not_specialize=["tokens"])
def _recompute(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    ROUNDING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    total = tl.load(count)
    token = tl.arange(0, BLOCK_M)[None, :]
    start = tl.program_id(0) * BLOCK_N
    while start < total:
        slot = start + tl.arange(0, BLOCK_N)
        output = tl.load(candidates + slot, mask=slot < total, other=outputs)[:, None]
        logits = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for first in range(0, HIDDEN, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            inside = (output < outputs) & (k[None, :] < HIDDEN)
            left = tl.load(weight + output.to(tl.int64) * weight_stride + k[None, :], mask=inside, other=0.0)
            right = tl.load(x + token * x_stride + k[:, None], (token < tokens) & (k[:, None] < HIDDEN), other=0.0)
            logits = tl.dot(left, right, logits)
        if bias is not None:
            logits += tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)
        # Only a token's own candidates change, so that its logits do not depend on the other tokens.
        is_candidate = _is_candidate(out, norms, stats, output, token, outputs, tokens, ROUNDING)
        tl.debug_barrier()  # threads that share an element all read it before one of them overwrites it
        tl.store(out + token * outputs + output, logits.to(out.dtype.element_ty), mask=is_candidate)
        start += tl.num_programs(0) * BLOCK_N


def multiply_exact(
    x: torch.Tensor, head: Int8Head, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, vocabulary: int
) -> torch.Tensor:
    """Write the logits to ``out``, and return how many outputs were recomputed, as a tensor."""
    tokens, outputs = out.shape
    count, candidates = x.new_empty(1, dtype=torch.int32), x.new_empty(outputs, dtype=torch.int32)
    logits = out, head.norms, multiply(x, head, bias, out, count), tokens, outputs
    gpu = gpu_of(x.device)
    common = {"ROUNDING": torch.finfo(out.dtype).eps / 2, "launch_pdl": gpu.has_pdl}

    select_m = max(triton.next_power_of_2(tokens), 4)
    bound_m = min(select_m, 16)  # few tokens and many outputs in a tile make few atomic updates
    grid = triton.cdiv(vocabulary, SCAN_ELEMENTS // bound_m), triton.cdiv(tokens, bound_m)
    _bound[grid](*logits, vocabulary, BLOCK_M=bound_m, BLOCK_N=SCAN_ELEMENTS // bound_m, num_warps=SCAN_WARPS, **common)
    select_n = SCAN_ELEMENTS // select_m
    _select[(triton.cdiv(outputs, select_n),)](
        *logits, candidates, count, BLOCK_M=select_m, BLOCK_N=select_n, num_warps=SCAN_WARPS, **common
    )

    config = recompute_config(tokens)
    _recompute[(PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors,)](
        *logits,
        candidates,
        count,
        x,
        weight,
        bias,
        x.stride(0),
        weight.stride(0),
        head.hidden,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **common,
    )
    return count
