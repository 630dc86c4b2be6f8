"""Rotated activations times Q, decoding the trellis on the fly. It serves dense layers and routed experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .packed import Packed
from .rotations import await_inputs
from .target import Target, target_of
from .tiles import decode_strips, strip_offsets

STEP = 64  # inputs per turn of the loop; 128 was no faster


class Plan(NamedTuple):
    """How a product is cut into programs."""

    rows: int
    outputs: int
    splits: int  # programs that share the input axis; the next kernel adds their results
    warps: int
    span: int  # see operand_order
    halves: bool  # see decode_strips


class Routes(NamedTuple):
    """Rows sorted by expert, and cut into blocks of at most ``Plan.rows``."""

    order: Tensor  # int32 [rows]
    blocks: Tensor  # int32 [blocks, 4]: expert, first index into ``order``, row count (0 if unused), padding


@triton.jit
def member_of(column: tl.tensor, starts: tl.tuple) -> tl.tensor:
    member = column * 0
    for index in tl.static_range(1, len(starts)):
        member += (column >= starts[index]).to(tl.int32)
    return member


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    trellis: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first_output: tl.tensor,
    run_outputs: tl.tensor,
    starts: tl.tuple,
    WIDTH: tl.constexpr,
    CODEBOOK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    PTX: tl.constexpr,
    HALVES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    split, splits, block = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first_step = inputs // K * split // splits
    steps = inputs // K * (split + 1) // splits - first_step
    column = first_output + tl.program_id(0) * N
    tile_columns = run_outputs // 128 * 8
    step_words = tile_columns * (K // 16 * WIDTH // 2)
    words = trellis.to(tl.pointer_type(tl.uint32)) + first_step.to(tl.int64) * step_words
    words += tl.program_id(0) * (N // 16 * WIDTH // 2)
    await_inputs(CHAINED)
    if blocks is None:
        row = block * M + tl.arange(0, M)
        live = row < rows
    else:
        blocks += 4 * block
        expert, first, count = tl.load(blocks), tl.load(blocks + 1), tl.load(blocks + 2)
        if count == 0:
            return
        if places is not None:
            expert = tl.load(places + expert)
            if expert < 0:
                return
        words += expert.to(tl.int64) * (inputs // K) * step_words
        live = tl.arange(0, M) < count
        row = tl.load(order + first + tl.arange(0, M), mask=live, other=0)
    row = row.to(tl.int64)[None, :]
    x += member_of(column, starts).to(tl.int64) * rows * inputs + first_step * K
    x += row * inputs + tl.arange(0, K)[:, None]
    tiles = words + strip_offsets(tile_columns, WIDTH, N, K)
    total = tl.zeros((N, M), tl.float32)
    for _ in range(steps):
        q = decode_strips(tiles, K, WIDTH, CODEBOOK, SPAN, PTX, HALVES)
        values = tl.load(x, mask=live[None, :], other=0)
        if HALVES:
            values = tl.interleave(values.T, values.T).T
        total = tl.dot(q, values, total)
        tiles += step_words
        x += K
    tl.store(parts + (split * rows + row) * outputs + column + tl.arange(0, N)[:, None], total, mask=live[None, :])


def plan_for(weight: Packed, rows: int, target: Target, experts: int | None = None) -> Plan:
    """The plan for ``rows`` rows, or for about that many in each of ``experts`` experts.

    The choices come from sweeps on an H200, over 4096 × 8192 and over DeepSeek-V4-Flash's experts.
    """
    tallest = 32 if target.arch != 90 else 128 if experts else 256
    height = min(tallest, max(8, triton.next_power_of_2(rows)))
    blocks = experts or triton.cdiv(rows, height)
    if target.arch == 90 and height >= 32:  # wgmma; below 32 rows, its waits cost 1 to 2 µs more than mma.sync
        width = 128 if experts or height > 64 else 64
        warps = 8 if width == 128 and height > 32 else 4
        programs, span, halves = min(4, 256 // height), 2, False
    else:  # two warps get mma.sync on every architecture
        large = blocks * weight.inputs * weight.outputs >= 1 << 25
        light = height == 8 or (height == 16 and all(run.trellis.shape[-1] <= 64 for run in weight.runs))
        width, warps = 128 if large and light else 64, 2
        programs = 4 if width == 128 and not experts else 8
        halves = height <= 16 and all(run.codebook != "mul1" for run in weight.runs)
        span = 2 if halves else 4
    wanted = triton.cdiv(programs * target.processors * 15 // 16, blocks * weight.outputs // width)
    splits = min(triton.next_power_of_2(wanted), 16, weight.inputs // (2 * STEP))
    return Plan(height, width, splits, warps, span, halves)


def multiply(x: Tensor, weight: Packed, plan: Plan, routes: Routes | None = None) -> Tensor:
    """Partial sums [splits, rows, N] of ``x Q``, from the result of ``rotate_in``."""
    target, rows = target_of(x.device), x.shape[1]
    parts = x.new_empty(plan.splits, rows, weight.outputs, dtype=torch.float32)
    order, blocks = routes or (None, None)
    row_blocks = triton.cdiv(rows, plan.rows) if blocks is None else len(blocks)
    # Not launched early itself: that saves 0.4 µs at best, and at worst its programs land unevenly and take 10 more.
    for run in weight.runs:
        _product[run.outputs // plan.outputs, plan.splits, row_blocks](
            x, run.trellis, run.places, order, blocks, parts,
            rows, weight.inputs, weight.outputs, run.column, run.outputs, weight.starts,
            run.trellis.shape[-1], run.codebook, plan.rows, plan.outputs, STEP, plan.span, target.arch > 0,
            plan.halves, num_warps=plan.warps, num_stages=3, CHAINED=target.arch >= 90,
        )  # fmt: skip
    return parts
