"""The Triton kernels behind ``block_fp8``: a few rows of bf16 times block-scaled e4m3 weights.

The weights are the left operand of the tensor cores, so that a batch of 8 rows wastes nothing. Each warp takes
its own slab of columns, which lies within one scale block, and scales its fp32 product: no weight is rounded.

The work is one list of steps: every step of the first tile of weight rows, then of the second, and so on. Each
program takes an equal share of that list, whatever the shape. Programs that share a tile write their sums to
separate slots, which a second kernel adds in a fixed order. So results repeat bit for bit, and calls share no state.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .block_fp8_tiling import Tiling
from .inverse_rope import load_angles, narrow, unrotate
from .launch import INTERPRETED, follow_previous_kernel, traits


class Rope(NamedTuple):
    """Undo this rotation on the input while multiplying. The tiling's width must divide ``head``."""

    positions: torch.Tensor
    cos_sin: torch.Tensor
    head: int


# Moves each byte's sign, exponent and mantissa to their places in a bf16, which then holds the weight times 2^-120,
# subnormals included. That is 1.5 instructions a weight; Triton's own conversion goes through fp16 and fp32.
SPREAD = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, 4;
    shl.b32 high, high, 4;
    and.b32 $0, low, 0x87f087f0;
    and.b32 $1, high, 0x87f087f0;
}""")
# The same for two weights. Hopper's wide products hold them in pairs, and regrouping costs a third more.
SPREAD_PAIR = tl.constexpr("""{
    .reg .b32 pair;
    cvt.u32.u16 pair, $1;
    prmt.b32 pair, pair, 0, 0x9180;
    shl.b32 pair, pair, 4;
    and.b32 $0, pair, 0x87f087f0;
}""")
PICK_BYTE = tl.constexpr("prmt.b32 $0, $1, 0, $2;")
TIMES_2_80 = tl.constexpr("{.reg .b32 k, z; mov.b32 k, 0x67806780; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, k, z;}")


@triton.jit
def product(q: tl.tensor, x: tl.tensor, PAIRS: tl.constexpr = False) -> tl.tensor:
    """The e4m3 bytes ``q`` times bf16 ``x``, times 2^-40.

    The other 2^80 goes to a thin ``x``, which saves 10% of the instructions. It holds for inputs below 2^48.
    With ``PAIRS``, ``x`` stays in shared memory, so the weights take it.
    """
    if INTERPRETED:  # it runs neither assembly nor a bf16 dot
        result = tl.dot(q.to(tl.float8e4nv, bitcast=True).to(tl.float32), x.to(tl.float32)) * 2.0**-40
    else:
        if PAIRS:
            w = tl.inline_asm_elementwise(SPREAD_PAIR, "=r,h", [q], tl.bfloat16, is_pure=True, pack=2)
        else:
            w = tl.inline_asm_elementwise(SPREAD, "=r,=r,r", [q], tl.bfloat16, is_pure=True, pack=4)
        if x.shape[-1] <= 32 and not PAIRS:
            x = tl.inline_asm_elementwise(TIMES_2_80, "=r,r", [x], tl.bfloat16, is_pure=True, pack=2)
        else:
            w = tl.inline_asm_elementwise(TIMES_2_80, "=r,r", [w], tl.bfloat16, is_pure=True, pack=2)
        result = tl.dot(w, x)
    return result


@triton.jit
def _load_scales(
    scale: tl.tensor,
    row: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLAB: tl.constexpr,
    SLABS: tl.constexpr,
) -> tl.tensor:
    """The fp32 scales, [slab, row], of the step that starts at column ``k``."""
    PITCH: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    start = row * PITCH + k // BLOCK_K
    offset = tl.arange(0, SLABS)[:, None] * SLAB // BLOCK_K
    if K % (SLAB * SLABS):
        offset = tl.minimum(offset, PITCH - 1 - k // BLOCK_K)
    if scale.dtype.element_ty == tl.uint8:
        # Triton fetches nothing narrower than 4 bytes ahead of its use, so take each exponent from its word.
        words = scale.to(tl.pointer_type(tl.int32))
        if PITCH % 4 == 0 and SLAB * SLABS == 4 * BLOCK_K:  # one word serves the whole step
            word, byte = tl.broadcast(tl.load(words + (start >> 2)), offset)
        elif PITCH % 4 == 0 and SLAB * SLABS > 4 * BLOCK_K:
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
def _add_slabs(sums: tl.tensor) -> tl.tensor:
    """Add up [slabs, rows, batch] to [batch, rows]. tl.sum shuffles every element: 1.5 µs more on an H200."""
    size: tl.constexpr = sums.shape[1] * sums.shape[2]
    flat = sums.permute(2, 1, 0).reshape(sums.numel)
    for _ in tl.static_range(4):
        if flat.shape[0] > size:
            left, right = tl.split(flat.reshape(flat.shape[0] // 2, 2))
            flat = left + right
    return flat.reshape(sums.shape[2], sums.shape[1])


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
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
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    SLAB: tl.constexpr,
    SLABS: tl.constexpr,
    STAGES: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SLAB * SLABS
    STEPS: tl.constexpr = (K + WIDTH - 1) // WIDTH
    TILES: tl.constexpr = (N + ROWS - 1) // ROWS
    # This many consecutive rows of a tile share their scales.
    ALIKE: tl.constexpr = min(BLOCK_N, ROWS) if N % ROWS == 0 else 1

    token = tl.program_id(1) * BATCH + tl.arange(0, BATCH)
    live = token < tokens
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    x += token.to(tl.int64)[:, None] * token_stride + column
    weight += row[:, None] * K + column
    first = tl.program_id(0).to(tl.uint32) * SHARE
    last = tl.minimum(first + SHARE, GROUPS * TILES * STEPS)

    follow_previous_kernel()
    if ROPE > 0:  # the rotary channels end a head, and so end a step
        cos, sin = load_angles(positions, cos_sin, token, live, tl.arange(0, WIDTH // 2) - (WIDTH - ROPE) // 2, ROPE)
    sums = tl.zeros((SLABS, ROWS, BATCH) if SLABS > 1 else (ROWS, BATCH), tl.float32)
    done = first  # not derived from step, or the pipeline would carry every index through its stages
    for step in tl.range(first, last, num_stages=STAGES):
        tile, k = tl.cast(step // STEPS, tl.int32), tl.cast(step % STEPS, tl.int32) * WIDTH
        group, n = tile // TILES if GROUPS > 1 else 0, (tile % TILES if GROUPS > 1 else tile) * ROWS
        top = group * N + n
        in_rows = row < (N - n if N % ROWS else ROWS)
        in_columns = column < (K - k if K % WIDTH else WIDTH)
        start = tl.cast(top, tl.int64 if GROUPS * N * K >= 2**31 else tl.int32) * K + k
        q = tl.load(weight + start, mask=in_rows[:, None] & in_columns, other=0)
        inputs = tl.load(x + (group * group_stride + k), mask=live[:, None] & in_columns, other=0.0)
        if ROPE > 0:
            ends_head = (done + 1) * WIDTH % HEAD == 0
            inputs = unrotate(inputs, tl.where(ends_head, cos, 1.0), tl.where(ends_head, sin, 0.0))

        scale_row = top + tl.arange(0, ROWS // ALIKE)[None, :] * ALIKE
        if N % ROWS:
            scale_row = tl.minimum(scale_row, group * N + N - 1)
        factors = _load_scales(scale, scale_row // BLOCK_N, k, K, BLOCK_K, SLAB, SLABS)
        factors = factors[:, :, None].broadcast_to(SLABS, ROWS // ALIKE, ALIKE)

        if SLABS > 1:
            q, inputs = q.reshape(ROWS, SLABS, SLAB), inputs.reshape(BATCH, SLABS, SLAB)
            sums += product(q.permute(1, 0, 2), inputs.permute(1, 2, 0)) * factors.reshape(SLABS, ROWS)[:, :, None]
        else:
            sums += product(q, inputs.T) * factors.reshape(ROWS)[:, None]

        done += 1
        if (done % STEPS == 0) | (done == last):
            finished = ((done - 1) // STEPS).to(tl.int32)
            slot = tl.program_id(0) - finished * STEPS // SHARE
            outputs = finished % TILES * ROWS + row[None, :]
            target = out + ((slot * tokens + token[:, None]) * GROUPS + finished // TILES) * N + outputs
            total = (_add_slabs(sums) if SLABS > 1 else sums.T) * 2.0**40
            mask = live[:, None] & (outputs < N)
            if out.dtype.element_ty == tl.float32:  # a slot; writing it back would interrupt the reads: 0.4 to 0.9 µs
                tl.store(target, total, mask=mask, eviction_policy="evict_last")
            else:
                tl.store(target, narrow(total, out.dtype.element_ty), mask=mask)
            sums = tl.zeros_like(sums)


@triton.jit(do_not_specialize=["tokens"])
def _add_slots(
    slots: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    SHARE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (N + ROWS - 1) // ROWS
    tile = tl.program_id(0)
    token = tl.program_id(1) * BATCH + tl.arange(0, BATCH)[:, None]
    n = tile % TILES * ROWS + tl.arange(0, ROWS)[None, :]
    index, mask = (token * GROUPS + tile // TILES) * N + n, (token < tokens) & (n < N)
    written = tl.where(mask, ((tile + 1) * STEPS - 1) // SHARE - tile * STEPS // SHARE + 1, 0)
    follow_previous_kernel()
    total = tl.load(slots + index, mask=mask)
    for slot in tl.static_range(1, SLOTS):
        total += tl.load(slots + slot * tokens * (GROUPS * N) + index, mask=slot < written, other=0.0)
    tl.store(out + index, narrow(total, out.dtype.element_ty), mask=mask)


@triton.jit
def _expand(
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    q = tl.load(weight + row * K + column, mask=column < K)
    factor = tl.load(scale + row // BLOCK_N * ((K + BLOCK_K - 1) // BLOCK_K) + column // BLOCK_K, mask=column < K)
    if factor.dtype == tl.uint8:
        factor = (factor.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if INTERPRETED:
        value = q.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        value = tl.inline_asm_elementwise(SPREAD, "=r,=r,r", [q], tl.bfloat16, True, pack=4).to(tl.float32) * 2.0**120
    tl.store(out + row * K + column, narrow(value * factor, out.dtype.element_ty), mask=column < K)


def _as_bytes(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if scale.dtype != torch.float32:
        scale = (scale.clone() if scale.data_ptr() % 4 else scale).view(torch.uint8)  # it is read in whole words
    return weight.view(torch.uint8), scale


def expand(weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """The scaled weight in bf16."""
    n, k = weight.shape
    out = torch.empty(n, k, dtype=torch.bfloat16, device=weight.device)
    width = min(4096, max(512, triton.next_power_of_2(k)))
    _expand[n, triton.cdiv(k, width)](*_as_bytes(weight, scale), out, k, *block, width)
    return out


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int],
    tiling: Tiling,
    rope: Rope | None = None,
) -> torch.Tensor:
    """[tokens, groups, K] times [groups · N, K] gives [tokens, groups, N]. The caller has checked the operands."""
    tokens, groups, k = x.shape
    n, share = len(weight) // groups, tiling.share
    tiles, steps = groups * triton.cdiv(n, tiling.rows), triton.cdiv(k, tiling.width)
    slots = triton.cdiv(steps + share - math.gcd(steps, share), share)  # the most programs that meet one tile
    out = torch.empty(tokens, groups, n, dtype=x.dtype, device=x.device)
    sums = out if slots == 1 else torch.empty(slots, *out.shape, dtype=torch.float32, device=x.device)
    overlap = traits(x.device).overlaps_launches
    positions, cos_sin, head = rope or (None, None, 0)
    # Left alone, ptxas squeezes narrow slabs into 96 registers, for an occupancy that they never reach: 0.3 to 0.7 µs.
    # Tall tiles with MXFP8 scales do best in between: 24.5 µs against 24.7 at 5120 × 15360.
    squeezed = tiling.slab == 32 and tiling.batch <= 16 and rope is None
    registers = (128 if tiling.rows == 64 else 168) if squeezed else None
    _multiply[triton.cdiv(tiles * steps, share), triton.cdiv(tokens, tiling.batch)](
        x, *_as_bytes(weight, scale), sums, positions, cos_sin, tokens, *x.stride()[:2],
        GROUPS=groups, N=n, K=k, BLOCK_N=block[0], BLOCK_K=block[1],
        HEAD=head, ROPE=0 if cos_sin is None else cos_sin.shape[1],
        BATCH=tiling.batch, ROWS=tiling.rows, SLAB=tiling.slab, SLABS=tiling.slabs, STAGES=tiling.stages, SHARE=share,
        num_warps=4, num_stages=tiling.stages, maxnreg=registers, launch_pdl=overlap,
    )  # fmt: skip
    if slots > 1:
        batch = 512 // tiling.rows
        _add_slots[tiles, triton.cdiv(tokens, batch)](
            sums, out, tokens, GROUPS=groups, N=n, BATCH=batch, ROWS=tiling.rows, STEPS=steps, SHARE=share, SLOTS=slots,
            launch_pdl=overlap,
        )  # fmt: skip
    return out
