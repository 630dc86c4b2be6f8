"""Recompute, from the unquantized weight, every logit that could be among the largest.

After the quantized product, ``threshold.py`` bounds each token's k-th largest logit from below. One kernel here lists
the candidates: the outputs whose upper bound reaches that. A second gathers their weights and multiplies. The list's
length stays on the device, so all grids are fixed. The shortlist takes the same steps with no error bounds.
"""

import torch
import triton
import triton.language as tl

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from .activations import NORM, STATS, THRESHOLD
from .gemm import multiply
from .heuristics import recompute_config, size_for
from .ranks import EXACT_TOP_K
from .threshold import SCAN_ELEMENTS, SCAN_WARPS, error_bound, find_thresholds
from .weights import Int8Head

# For the recomputation. With only one, a long list of candidates takes longer.
PROGRAMS_PER_MULTIPROCESSOR = 2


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
    """Whether a logit may, once rounded, reach the rounded threshold. Ties then break as without quantization."""
    inside = (output < outputs) & (token < tokens)
    logit = tl.load(out + token * outputs + output, mask=inside, other=0.0).to(tl.float32)
    threshold = tl.load(stats + STATS * token + THRESHOLD, mask=token < tokens, other=0.0)
    # Engines pad batches with zeros, where all outputs tie, but without error.
    if norms is None:
        inexact = inside & (tl.load(stats + STATS * token + NORM, mask=token < tokens, other=0.0) > 0)
    else:
        error = error_bound(logit, norms, stats, output, token, outputs, tokens, ROUNDING)
        inexact = error > 0
        logit = tl.where(error == float("inf"), error, logit + error)  # a logit that overflowed can be anything
    return inexact & (logit.to(out.dtype.element_ty) >= threshold.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def _select(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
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
    candidates: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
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
    stats = multiply(x, head, bias, out, bounds=True)
    return recompute_best(x, weight, bias, out, head.norms, stats, vocabulary, EXACT_TOP_K)


def recompute_best(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    norms: torch.Tensor | None,
    stats: torch.Tensor,
    vocabulary: int,
    rank: int,
) -> torch.Tensor:
    """Recompute in ``out`` each token's ``rank`` best logits or more; with ``norms``, all that could be among them."""
    tokens, outputs = out.shape
    count, candidates = x.new_empty(1, dtype=torch.int32), x.new_empty(outputs, dtype=torch.int32)
    find_thresholds(out, norms, stats, vocabulary, rank, count)
    tensors, gpu, rounding = (out, norms, stats, candidates, count), gpu_of(x.device), torch.finfo(out.dtype).eps / 2

    select_m = size_for(tokens)
    select_n = SCAN_ELEMENTS // select_m
    launch(
        _select,
        (-(-outputs // select_n), 1, 1),
        tensors,
        (tokens,),
        (outputs, rounding, select_m, select_n),
        num_warps=SCAN_WARPS,
        launch_pdl=gpu.has_pdl,
    )

    config = recompute_config(tokens)
    sizes = outputs, x.stride(0), weight.stride(0), weight.shape[1]
    launch(
        _recompute,
        (PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, 1, 1),
        (*tensors, x, weight, bias),
        (tokens,),
        (*sizes, rounding, config.block_m, config.block_n, config.block_k),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=gpu.has_pdl,
    )
    return count
