"""Activations times an int8 head, on the integer tensor cores.

Converting weights to bf16 costs more than reading them. So the activations are converted instead: each row is
scaled to ±127 and split into two int8 planes, its rounded value and 254 times the remainder. That keeps 15 bits.
The sums are exact, so a row's logits do not depend on the tile shape or on the rest of the batch.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from . import tiles
from .weights import FP32_SLACK, Int8Head

# Token tiles that sweep the vocabulary together: their planes stay in L2, and each weight is read once for them all.
GROUP = 16
# From this tile on, descriptors are 5 to 13% faster than pointers. Below it they only cost the host time.
DESCRIPTOR_TOKENS = 64


@triton.jit
def follow(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before, and let the next one be launched meanwhile. It saves about 1 µs a launch."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _split(
    x: tl.tensor,
    planes: tl.tensor,
    stats: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    SLACK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, BLOCK)
    value = tl.load(x + token * x_stride + k, mask=k < HIDDEN, other=0.0).to(tl.float32)
    largest = tl.max(tl.abs(value))
    steps = value * (127 / tl.maximum(largest, 1e-30))
    high = tl.floor(steps + 0.5)
    remainder = (steps - high) * 254
    low = tl.floor(remainder + 0.5)
    tl.store(planes + 2 * token * PADDED + k, high.to(tl.int8), mask=k < PADDED)
    tl.store(planes + (2 * token + 1) * PADDED + k, low.to(tl.int8), mask=k < PADDED)

    length = tl.sqrt(tl.sum(steps * steps)) * 254
    scale = tl.maximum(largest, 1e-30) / (127 * 254) + 0 * length  # a NaN in x reaches the logits, as it does in bf16
    tl.store(stats + 4 * token, scale)
    if count is not None:
        lost = tl.sqrt(tl.sum((remainder - low) * (remainder - low)))
        tl.store(stats + 4 * token + 1, scale * length)
        tl.store(stats + 4 * token + 2, scale * (lost + SLACK * length))
        tl.store(stats + 4 * token + 3, float("-inf"))
        tl.store(count, 0, mask=token == 0)


@triton.jit
def _tile(
    values: tl.tensor,  # or a descriptor
    planes: tl.tensor,  # or a descriptor
    scales: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    first_row: tl.tensor,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    row, token = first_row + tl.arange(0, ROWS), first_token + tl.arange(0, TOKENS)
    sums = tl.zeros((ROWS, 2 * TOKENS), tl.int32)
    for first in range(0, PADDED, DEPTH):
        if DESCRIPTORS:
            left, right = values.load([first_row, first]), planes.load([2 * first_token, first])
        else:
            k = first + tl.arange(0, DEPTH)[None, :]
            plane = 2 * first_token + tl.arange(0, 2 * TOKENS)[:, None]
            row_start = values + tl.minimum(row, rows - 1)[:, None].to(tl.int64) * PADDED
            left = tl.load(row_start + k, mask=k < PADDED if PADDED % DEPTH else None)
            right = tl.load(planes + plane.to(tl.int64) * PADDED + k, mask=(plane < 2 * tokens) & (k < PADDED), other=0)
        sums = tl.dot(left, right.T, sums, out_dtype=tl.int32)
    high, low = tl.split(tl.reshape(sums, (ROWS, TOKENS, 2)))

    logits = high.to(tl.float32) * 254 + low.to(tl.float32)
    logits *= tl.load(scales + row, mask=row < rows, other=0.0)[:, None]
    logits *= tl.load(stats + 4 * token, mask=token < tokens, other=0.0)[None, :]
    if bias is not None:
        logits += tl.load(bias + row, mask=row < rows, other=0.0).to(tl.float32)[:, None]
    tl.store(
        out + token[:, None].to(tl.int64) * rows + row[None, :],
        logits.to(out.dtype.element_ty).T,
        mask=(token[:, None] < tokens) & (row[None, :] < rows),
        eviction_policy=EVICTION,
    )


@triton.jit(do_not_specialize=["tokens"])
def _product(
    values: tl.tensor,  # or a descriptor
    planes: tl.tensor,  # or a descriptor
    tail_planes: tl.tensor,  # the same, for a last tile of half the width, or None
    scales: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    EVICTION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    per_group = GROUP * tl.cdiv(rows, ROWS)
    group, index = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    group_size = tl.minimum(tl.cdiv(tokens, TOKENS) - group * GROUP, GROUP)
    first_token, first_row = (group * GROUP + index % group_size) * TOKENS, index // group_size * ROWS
    follow(OVERLAP)

    # Just past a whole number of tiles, a narrow last one takes 454 µs against 496 for 144 tokens on an H200.
    if tail_planes is not None and tokens - first_token <= TOKENS // 2:
        _tile(
            values,
            tail_planes,
            scales,
            stats,
            bias,
            out,
            tokens,
            rows,
            first_token,
            first_row,
            PADDED,
            TOKENS // 2,
            ROWS,
            DEPTH,
            DESCRIPTORS,
            EVICTION,
        )
    else:
        _tile(
            values,
            planes,
            scales,
            stats,
            bias,
            out,
            tokens,
            rows,
            first_token,
            first_row,
            PADDED,
            TOKENS,
            ROWS,
            DEPTH,
            DESCRIPTORS,
            EVICTION,
        )


def product(
    x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None, out: torch.Tensor, count: torch.Tensor | None = None
) -> torch.Tensor:
    """Write the logits to ``out``, and return four fp32 figures for each token. The first is its scale.

    Exact mode passes ``count``, which is zeroed here to save a launch. It gets the other three as well: ‖x‖,
    ‖x − its planes‖, and −∞, which it raises to a lower bound on the largest logit.
    """
    tokens, (rows, padded) = len(x), head.values.shape
    tile, overlap = tiles.product_tile(tokens), tiles.hopper_or_later()
    token_tiles = triton.cdiv(tokens, tile.tokens)
    # Whole tiles, since a descriptor's load over the edge is slow: 650 µs against 488 for 144 tokens on an H200.
    planes = x.new_empty((2 * token_tiles * tile.tokens, padded), dtype=torch.int8)
    stats = x.new_empty((tokens, 4), dtype=torch.float32)
    block = triton.next_power_of_2(padded)
    warps = min(max(block // 512, 1), 32)
    _split[(tokens,)](
        x, planes, stats, count, x.stride(0), head.hidden, padded, block, FP32_SLACK, overlap, num_warps=warps
    )

    descriptors = overlap and tile.tokens >= DESCRIPTOR_TOKENS

    def source(matrix: torch.Tensor, height: int) -> torch.Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, [height, tile.depth]) if descriptors else matrix

    _product[(token_tiles * triton.cdiv(rows, tile.rows),)](
        source(head.values, tile.rows),
        source(planes, 2 * tile.tokens),
        source(planes, tile.tokens) if token_tiles > 1 else None,
        head.scales,
        stats,
        bias,
        out,
        tokens,
        rows,
        PADDED=padded,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        GROUP=GROUP,
        DESCRIPTORS=descriptors,
        # A small batch's logits stay in L2, where the sampler reads them next. Writing them back in the midst of
        # the weights' stream takes 182 µs against 173 for 16 tokens on an H200.
        EVICTION="evict_last" if token_tiles == 1 else "",
        OVERLAP=overlap,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=overlap,
    )
    return stats
