"""A stream-K product of a few rows of bf16 activations and block-scaled e4m3 weights.

The weights are the left operand of the tensor cores, so that a batch of 8 rows wastes nothing. Each warp takes
its own slice of K, which lies within one scale block, and scales its fp32 product: no weight is rounded.

The work is one list of steps along K: every step of the first tile, then of the second, and so on. Each program takes
an equal share of that list, whatever the shape. Programs that share a tile write separate partial sums, which a second
kernel adds in a fixed order. So results repeat bit for bit, and calls share no state.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..device import INTERPRETED, gpu_of, release_next_kernel, round_to, wait_for_previous_kernel
from ..inverse_rope import load_angles, unrotate
from ..launch_config import LaunchConfig
from .e4m3 import as_bytes, e4m3_dot

PICK_BYTE = tl.constexpr("prmt.b32 $0, $1, 0, $2;")


class Rope(NamedTuple):
    """A rotary embedding to undo on the activations while multiplying. ``block_k`` must divide ``head``."""

    positions: torch.Tensor
    cos_sin: torch.Tensor
    head: int


@triton.jit
def _load_scales(
    scale: tl.tensor,
    output: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    SCALE_K: tl.constexpr,
    SLICE_K: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """The fp32 scales, [slice, output], of the step that starts at column ``k``."""
    PITCH: tl.constexpr = (K + SCALE_K - 1) // SCALE_K
    start = output * PITCH + k // SCALE_K
    offset = tl.arange(0, SLICES)[:, None] * SLICE_K // SCALE_K
    if K % (SLICE_K * SLICES):
        offset = tl.minimum(offset, PITCH - 1 - k // SCALE_K)
    if scale.dtype.element_ty == tl.uint8:
        # Triton pipelines no load of fewer than 4 bytes, so load whole words and extract each exponent.
        words = scale.to(tl.pointer_type(tl.int32))
        if PITCH % 4 == 0 and SLICE_K * SLICES == 4 * SCALE_K:  # one word serves the whole step
            word, byte = tl.broadcast(tl.load(words + (start >> 2)), offset)
        elif PITCH % 4 == 0 and SLICE_K * SLICES > 4 * SCALE_K:
            word, byte = tl.broadcast(tl.load(words + ((start + offset) >> 2)), offset & 3)
        else:
            word, byte = tl.load(words + ((start + offset) >> 2)), (start + offset) & 3
        if INTERPRETED:
            exponent = (word >> byte * 8) & 255
        else:
            exponent = tl.inline_asm_elementwise(PICK_BYTE, "=r,r,r", [word, byte + 0x4440], tl.int32, True, pack=1)
        value = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        value = tl.load(scale + (start + offset))
    return value


@triton.jit
def _add_slices(sums: tl.tensor) -> tl.tensor:
    """Add up [slices, outputs, rows] to [rows, outputs]. tl.sum is slower, because it shuffles every element."""
    size: tl.constexpr = sums.shape[1] * sums.shape[2]
    flat = sums.permute(2, 1, 0).reshape(sums.numel)
    for _ in tl.static_range(4):
        if flat.shape[0] > size:
            left, right = tl.split(flat.reshape(flat.shape[0] // 2, 2))
            flat = left + right
    return flat.reshape(sums.shape[2], sums.shape[1])


@triton.jit(do_not_specialize=["tokens"])
def _stream_k_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLICE_K: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    STEPS_PER_PROGRAM: tl.constexpr,
) -> None:
    BLOCK_K: tl.constexpr = SLICE_K * SLICES
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    # This many consecutive outputs of a tile share their scales.
    SAME_SCALE: tl.constexpr = min(SCALE_N, BLOCK_N) if N % BLOCK_N == 0 else 1

    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = token < tokens
    output, column = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    x += token.to(tl.int64)[:, None] * token_stride + column
    weight += output[:, None] * K + column
    first = tl.program_id(0).to(tl.uint32) * STEPS_PER_PROGRAM
    last = tl.minimum(first + STEPS_PER_PROGRAM, GROUPS * TILES * STEPS)

    wait_for_previous_kernel()
    release_next_kernel()
    if ROPE > 0:  # the rotary channels are the last of a head, and so the last of a step
        pair = tl.arange(0, BLOCK_K // 2) - (BLOCK_K - ROPE) // 2
        cos, sin = load_angles(positions, cos_sin, token, valid, pair, ROPE)
    sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M) if SLICES > 1 else (BLOCK_N, BLOCK_M), tl.float32)
    done = first  # not derived from step, or the pipeline would carry every index through its stages
    for step in tl.range(first, last, num_stages=STAGES):
        tile, k = tl.cast(step // STEPS, tl.int32), tl.cast(step % STEPS, tl.int32) * BLOCK_K
        group, n = tile // TILES if GROUPS > 1 else 0, (tile % TILES if GROUPS > 1 else tile) * BLOCK_N
        first_output = group * N + n
        in_outputs = output < (N - n if N % BLOCK_N else BLOCK_N)
        in_columns = column < (K - k if K % BLOCK_K else BLOCK_K)
        start = tl.cast(first_output, tl.int64 if GROUPS * N * K >= 2**31 else tl.int32) * K + k
        q = tl.load(weight + start, mask=in_outputs[:, None] & in_columns, other=0)
        inputs = tl.load(x + (group * group_stride + k), mask=valid[:, None] & in_columns, other=0.0)
        if ROPE > 0:
            ends_head = (done + 1) * BLOCK_K % HEAD == 0
            inputs = unrotate(inputs, tl.where(ends_head, cos, 1.0), tl.where(ends_head, sin, 0.0))

        scale_output = first_output + tl.arange(0, BLOCK_N // SAME_SCALE)[None, :] * SAME_SCALE
        if N % BLOCK_N:
            scale_output = tl.minimum(scale_output, group * N + N - 1)
        factors = _load_scales(scale, scale_output // SCALE_N, k, K, SCALE_K, SLICE_K, SLICES)
        factors = factors[:, :, None].broadcast_to(SLICES, BLOCK_N // SAME_SCALE, SAME_SCALE)

        if SLICES > 1:
            q, inputs = q.reshape(BLOCK_N, SLICES, SLICE_K), inputs.reshape(BLOCK_M, SLICES, SLICE_K)
            sums += e4m3_dot(q.permute(1, 0, 2), inputs.permute(1, 2, 0)) * factors.reshape(SLICES, BLOCK_N)[:, :, None]
        else:
            sums += e4m3_dot(q, inputs.T) * factors.reshape(BLOCK_N)[:, None]

        done += 1
        if (done % STEPS == 0) | (done == last):
            finished = ((done - 1) // STEPS).to(tl.int32)
            split = tl.program_id(0) - finished * STEPS // STEPS_PER_PROGRAM
            outputs = finished % TILES * BLOCK_N + output[None, :]
            target = out + ((split * tokens + token[:, None]) * GROUPS + finished // TILES) * N + outputs
            total = (_add_slices(sums) if SLICES > 1 else sums.T) * 2.0**40
            mask = valid[:, None] & (outputs < N)
            if out.dtype.element_ty == tl.float32:  # keep partial sums in L2: a write-back would slow the reads
                tl.store(target, total, mask=mask, eviction_policy="evict_last")
            else:
                tl.store(target, round_to(total, out.dtype.element_ty), mask=mask)
            sums = tl.zeros_like(sums)


@triton.jit(do_not_specialize=["tokens"])
def _reduce_stream_k(
    partials: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEPS: tl.constexpr,
    STEPS_PER_PROGRAM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0)
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile % TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    index, mask = (token * GROUPS + tile // TILES) * N + n, (token < tokens) & (n < N)
    written = tl.where(mask, ((tile + 1) * STEPS - 1) // STEPS_PER_PROGRAM - tile * STEPS // STEPS_PER_PROGRAM + 1, 0)
    wait_for_previous_kernel()
    release_next_kernel()
    total = tl.load(partials + index, mask=mask)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * tokens * (GROUPS * N) + index, mask=split < written, other=0.0)
    tl.store(out + index, round_to(total, out.dtype.element_ty), mask=mask)


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int],
    config: LaunchConfig,
    rope: Rope | None = None,
) -> torch.Tensor:
    """[tokens, groups, K] times [groups · N, K] gives [tokens, groups, N]. The caller has checked the operands."""
    tokens, groups, k = x.shape
    n, share = len(weight) // groups, config.steps_per_program
    tiles, steps = groups * triton.cdiv(n, config.block_n), triton.cdiv(k, config.block_k)
    splits = triton.cdiv(steps + share - math.gcd(steps, share), share)  # the most programs that share one tile
    out = torch.empty(tokens, groups, n, dtype=x.dtype, device=x.device)
    sums = out if splits == 1 else torch.empty(splits, *out.shape, dtype=torch.float32, device=x.device)
    pdl = gpu_of(x.device).has_pdl
    positions, cos_sin, head = rope or (None, None, 0)
    _stream_k_gemm[triton.cdiv(tiles * steps, share), triton.cdiv(tokens, config.block_m)](
        x, *as_bytes(weight, scale), sums, positions, cos_sin, tokens, *x.stride()[:2],
        GROUPS=groups, N=n, K=k, SCALE_N=block[0], SCALE_K=block[1],
        HEAD=head, ROPE=0 if cos_sin is None else cos_sin.shape[1],
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, SLICE_K=config.block_k // config.k_slices,
        SLICES=config.k_slices, STAGES=config.num_stages, STEPS_PER_PROGRAM=share,
        num_warps=config.num_warps, num_stages=config.num_stages, maxnreg=config.max_registers, launch_pdl=pdl,
    )  # fmt: skip
    if splits > 1:
        block_m = 512 // config.block_n
        _reduce_stream_k[tiles, triton.cdiv(tokens, block_m)](
            sums, out, tokens, GROUPS=groups, N=n, BLOCK_M=block_m, BLOCK_N=config.block_n,
            STEPS=steps, STEPS_PER_PROGRAM=share, SPLITS=splits, launch_pdl=pdl,
        )  # fmt: skip
    return out
