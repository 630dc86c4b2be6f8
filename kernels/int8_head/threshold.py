"""A logit that at least ``rank`` of a token's outputs reach, found without sorting the vocabulary.

Output i belongs to bucket i mod BUCKETS, which keeps apart the frequent tokens that have neighbouring numbers. One
kernel takes each bucket's best output. A second takes the ``rank``-th best of those. Every value has one writer.
"""

import torch
import triton
import triton.language as tl

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from ..tuning import size_class
from .activations import LOST, NORM, OFFSET_ERROR, STATS, THRESHOLD
from .ranks import BUCKETS

# The logits that one program scans at a time. Half or twice as many take the same time.
SCAN_ELEMENTS = 8192
SCAN_WARPS = 8
# Leaves a program 32 neighbouring buckets or more, which is 64 contiguous bytes.
MAX_DEPTH = 256


@triton.jit
def error_bound(
    logit: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    output: tl.tensor,
    token: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """How far the unquantized logits can be from these stored int8 ones. ``output`` and ``token`` broadcast.

    With w = q + e and x = p + d, the difference is e·x + q·d, which is at most ‖e‖‖x‖ + ‖q‖‖d‖. Where the bound is
    zero, as outside the matrix, the logit is already right.
    """
    weight_error = tl.load(norms + output, mask=output < outputs, other=0.0)
    weight_norm = tl.load(norms + outputs + output, mask=output < outputs, other=0.0)
    x_norm = tl.load(stats + STATS * token + NORM, mask=token < tokens, other=0.0)
    x_error = tl.load(stats + STATS * token + LOST, mask=token < tokens, other=0.0)
    offset_error = tl.load(stats + STATS * token + OFFSET_ERROR, mask=token < tokens, other=0.0)
    error = weight_error * x_norm + weight_norm * x_error + offset_error
    # Below 2**-14, fp16 rounds to a fixed step.
    return tl.where((error > 0) & (output < outputs), error + ROUNDING * tl.maximum(tl.abs(logit), 2**-14), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _best_of_buckets(
    out: tl.tensor,
    norms: tl.tensor,  # None takes the logits as they are, and not their lower bounds
    stats: tl.tensor,
    bests: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    VOCABULARY: tl.constexpr,
    ROUNDING: tl.constexpr,
    BUCKETS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    release_next_kernel()
    wait_for_previous_kernel()
    bucket, token = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    best = tl.full((WIDTH,), float("-inf"), tl.float32)
    for first in range(0, VOCABULARY, DEPTH * BUCKETS):
        output = first + tl.arange(0, DEPTH)[:, None] * BUCKETS + bucket[None, :]
        logits = tl.load(out + token * outputs + output, mask=output < outputs, other=0.0).to(tl.float32)
        logits = tl.where((output < VOCABULARY) & (logits == logits), logits, float("-inf"))
        if norms is None:
            found = tl.max(logits, 0)
        else:  # any output's lower bound is valid, so only the largest logit's norms are read
            found, depth = tl.max(logits, 0, return_indices=True)
            found -= error_bound(
                found, norms, stats, first + depth * BUCKETS + bucket, token, outputs, tokens, ROUNDING
            )
        best = tl.where(found > best, found, best)  # never NaN
    tl.store(bests + token * BUCKETS + bucket, best)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Maps the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _threshold(bests: tl.tensor, stats: tl.tensor, count: tl.tensor, RANK: tl.constexpr, BUCKETS: tl.constexpr) -> None:
    """Bisect for the largest key that RANK buckets reach, one bit at a time."""
    release_next_kernel()
    wait_for_previous_kernel()
    token = tl.program_id(0)
    keys = _flip_negatives(tl.load(bests + token * BUCKETS + tl.arange(0, BUCKETS)).to(tl.int32, bitcast=True))
    reached = (tl.sum((keys >= 0).to(tl.int32)) < RANK).to(tl.int32) << 31
    for step in range(31):
        trial = reached | (0x40000000 >> step)
        reached = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= RANK, trial, reached)
    tl.store(stats + STATS * token + THRESHOLD, _flip_negatives(reached).to(tl.float32, bitcast=True))
    tl.store(count, 0, mask=token == 0)


def find_thresholds(
    out: torch.Tensor, norms: torch.Tensor | None, stats: torch.Tensor, vocabulary: int, rank: int, count: torch.Tensor
) -> None:
    """Write each token's THRESHOLD, which is −∞ with fewer than ``rank`` outputs. Zero ``count``, to save a launch."""
    (tokens, outputs), pdl = out.shape, gpu_of(out.device).has_pdl
    bests = stats.new_empty((tokens, BUCKETS))
    depth = min(size_class(-(-vocabulary // BUCKETS)), MAX_DEPTH)
    width = min(SCAN_ELEMENTS // depth, BUCKETS)
    launch(
        _best_of_buckets,
        (BUCKETS // width, tokens, 1),
        (out, norms, stats, bests),
        (tokens,),
        (outputs, vocabulary, torch.finfo(out.dtype).eps / 2, BUCKETS, depth, width),
        num_warps=SCAN_WARPS,
        launch_pdl=pdl,
    )
    # One warp needs no barrier.
    launch(_threshold, (tokens, 1, 1), (bests, stats, count), (), (rank, BUCKETS), num_warps=1, launch_pdl=pdl)
