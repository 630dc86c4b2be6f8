"""``block_fp8`` for tens to hundreds of rows on Hopper, whose copy engine and warp-group products it is tuned for.

A program takes one tile of weight rows, one of tokens, and all of K or a part. The tile lies within one row of
scale blocks, so a step has a single scale, which applies to its fp32 product: no weight is rounded. Parts go to
separate slots, which a second kernel adds in a fixed order.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .block_fp8_kernel import product
from .block_fp8_tiling import Tiling
from .inverse_rope import narrow
from .launch import follow_previous_kernel, traits

ADDED_AT_ONCE = 1024


@triton.jit(do_not_specialize=["tokens", "share"])
def _multiply_wide(
    x: tl.tensor_descriptor,  # [tokens, groups · K]
    weight: tl.tensor_descriptor,
    scale: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,  # of all groups
    n: tl.tensor,
    k: tl.tensor,
    share: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    own_token, top, slot = tl.program_id(0) * BATCH, tl.program_id(1) * ROWS, tl.program_id(2)
    first_token = tl.maximum(tl.minimum(own_token, tokens - BATCH), 0)  # loading over the edge is slow, so overlap
    start = slot * share * WIDTH
    group_start = top // n * k
    scale += top // BLOCK_N * tl.cdiv(k, BLOCK_K)
    sums = tl.zeros((ROWS, BATCH), tl.float32)
    follow_previous_kernel()
    upcoming = tl.load(scale + start // BLOCK_K)  # Triton does not fetch a scalar ahead
    for column in range(start, tl.minimum(start + share * WIDTH, k), WIDTH):
        q, inputs = weight.load([top, column]), x.load([first_token, group_start + column])
        factor = (upcoming.to(tl.int32) << 23).to(tl.float32, bitcast=True) if upcoming.dtype == tl.uint8 else upcoming
        upcoming = tl.load(scale + tl.minimum(column + WIDTH, k - 1) // BLOCK_K)
        sums += product(q, inputs.T, PAIRS=True) * factor

    token = first_token + tl.arange(0, BATCH)[:, None]
    live = (token >= own_token) & (token < tokens)
    target = out + (slot * tokens + token).to(tl.int64) * outputs + top + tl.arange(0, ROWS)[None, :]
    if out.dtype.element_ty == tl.float32:  # a slot, which the next kernel reads from L2
        tl.store(target, (sums * 2.0**40).T, mask=live, eviction_policy="evict_last")
    else:
        tl.store(target, narrow(sums * 2.0**40, out.dtype.element_ty).T, mask=live)


@triton.jit
def _add_parts(slots: tl.tensor, out: tl.tensor, size: tl.tensor, SLOTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    follow_previous_kernel()
    total = tl.load(slots + index, mask=index < size)
    for slot in tl.static_range(1, SLOTS):
        total += tl.load(slots + slot * size + index, mask=index < size)
    tl.store(out + index, narrow(total, out.dtype.element_ty), mask=index < size)


def fits(x: torch.Tensor, weight: torch.Tensor, block: tuple[int, int], tiling: Tiling) -> bool:
    """Whether the operands divide into whole tiles of one scale each, and lie as the copy engine needs them."""
    _, groups, k = x.shape
    whole = not any(size % tiling.rows for size in (block[0], len(weight) // groups))
    whole &= not any(size % tiling.width for size in (block[1], k))
    side_by_side = x.stride(2) == 1 and (groups == 1 or x.stride(1) == k) and x.stride(0) >= groups * k
    return whole and side_by_side and not any(at % 16 for at in (x.data_ptr(), 2 * x.stride(0), weight.data_ptr()))


def multiply(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], tiling: Tiling
) -> torch.Tensor:
    """[tokens, groups, K] times [groups · N, K] gives [tokens, groups, N]. The caller has asked ``fits``."""
    tokens, groups, k = x.shape
    n, slots = len(weight) // groups, triton.cdiv(k, tiling.share * tiling.width)
    out = x.new_empty(tokens, groups, n)
    sums = out if slots == 1 else x.new_empty(slots, *out.shape, dtype=torch.float32)
    # This launch does not overlap the one before: beside that kernel's programs its own land unevenly, and on an H200
    # the output projection takes 35 µs for 31 at 32 tokens.
    _multiply_wide[triton.cdiv(tokens, tiling.batch), len(weight) // tiling.rows, slots](
        TensorDescriptor.from_tensor(x.flatten(1), [tiling.batch, tiling.width]),
        TensorDescriptor.from_tensor(weight.view(torch.uint8), [tiling.rows, tiling.width]),
        scale if scale.dtype == torch.float32 else scale.view(torch.uint8),
        sums, tokens, len(weight), n, k, tiling.share, *block, tiling.batch, tiling.rows, tiling.width,
        num_warps=4, num_stages=tiling.stages,
    )  # fmt: skip
    if slots > 1:
        grid, overlap = (triton.cdiv(out.numel(), ADDED_AT_ONCE),), traits(x.device).overlaps_launches
        _add_parts[grid](sums, out, out.numel(), slots, ADDED_AT_ONCE, launch_pdl=overlap)
    return out
