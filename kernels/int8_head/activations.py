"""Takes each token's activations into the head's basis, and quantizes them.

Converting weights to bf16 costs more than reading them. So the activations are quantized instead: each row is scaled
to ±127 and split into two int8 *planes*, its rounded value and 254 times the remainder. That keeps 15 bits.
"""

import torch
import triton
import triton.language as tl

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from ..tuning import size_class
from .weights import FP32_SLACK, QuantizedHead

# Each token has a row of STATS fp32 values. These are its places.
SCALE = tl.constexpr(0)  # the value of one step of the low plane
OFFSET = tl.constexpr(1)  # μ·x, which every logit of the token has in common
NORM = tl.constexpr(2)  # ‖x‖ in the head's basis
LOST = tl.constexpr(3)  # a bound on ‖x − its planes‖
OFFSET_ERROR = tl.constexpr(4)  # a bound on the rounding in OFFSET
THRESHOLD = tl.constexpr(5)  # a later kernel's: the logit that a candidate must reach
STATS = tl.constexpr(8)


@triton.jit
def _butterfly(value: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """One stage of a Hadamard transform: the sum and the difference of the elements that are DISTANCE apart."""
    pairs = tl.reshape(value, (value.shape[0] // (2 * DISTANCE), 2, DISTANCE))
    first = tl.arange(0, 2)[None, :, None] == 0
    total = tl.sum(pairs, 1, keep_dims=True)
    difference = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
    return tl.reshape(tl.where(first, total, difference), (value.shape[0],))


@triton.jit
def _quantize_activations(
    x: tl.tensor,
    columns: tl.tensor,  # the equalizer's, or None
    planes: tl.tensor,
    stats: tl.tensor,
    x_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    SLACK: tl.constexpr,  # None if no bounds are wanted
) -> None:
    release_next_kernel()
    token = tl.program_id(0).to(tl.int64)
    stats += STATS * token
    k = tl.arange(0, BLOCK)
    wait_for_previous_kernel()
    value = tl.load(x + token * x_stride + k, mask=k < HIDDEN, other=0.0).to(tl.float32)
    terms = tl.zeros_like(value)
    if columns is not None:
        terms = value * tl.load(columns + k, mask=k < PADDED, other=0.0)
        value *= tl.load(columns + PADDED + k, mask=k < PADDED, other=0.0)
        for stage in tl.static_range(STAGES):
            value = _butterfly(value, 1 << stage)

    largest = tl.max(tl.abs(value))
    steps = value * (127 / tl.maximum(largest, 1e-30))
    high = tl.floor(steps + 0.5)
    remainder = (steps - high) * 254
    low = tl.floor(remainder + 0.5)
    tl.store(planes + 2 * token * PADDED + k, high.to(tl.int8), mask=k < PADDED)
    tl.store(planes + (2 * token + 1) * PADDED + k, low.to(tl.int8), mask=k < PADDED)

    norm = tl.sqrt(tl.sum(steps * steps)) * 254
    scale = tl.maximum(largest, 1e-30) / (127 * 254) + 0 * norm  # a NaN in x reaches the logits, as it does in bf16
    tl.store(stats + SCALE, scale)
    tl.store(stats + OFFSET, tl.sum(terms))
    tl.store(stats + NORM, scale * norm)
    if SLACK is not None:
        lost = tl.sqrt(tl.sum((remainder - low) * (remainder - low)))
        tl.store(stats + LOST, scale * (lost + SLACK * norm))
        tl.store(stats + OFFSET_ERROR, SLACK * tl.sum(tl.abs(terms)))


def quantize_activations(
    x: torch.Tensor, head: QuantizedHead, block_m: int, bounds: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The planes, interleaved, and the tokens' statistics: up to NORM, and with ``bounds`` up to OFFSET_ERROR."""
    tokens, padded, equalizer = len(x), head.padded, head.equalizer
    # The planes are padded to whole tiles, because a TMA load beyond the last row is slow.
    planes = x.new_empty((2 * (tokens + -tokens % block_m), padded), dtype=torch.int8)
    stats = x.new_empty((tokens, STATS.value), dtype=torch.float32)
    block = size_class(padded)
    stages = equalizer.rotation.bit_length() - 1 if equalizer else 0
    launch(
        _quantize_activations,
        (tokens, 1, 1),
        (x, equalizer.columns if equalizer else None, planes, stats),
        (),
        (x.stride(0), head.hidden, padded, block, stages, FP32_SLACK if bounds else None),
        num_warps=min(max(block // 512, 1), 32),
        launch_pdl=gpu_of(x.device).has_pdl,
    )
    return planes, stats
