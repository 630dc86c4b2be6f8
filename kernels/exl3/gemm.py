"""Rotated activations times Q, decoding the trellis on the fly. It serves dense layers and routed experts.

The kernel here takes any bit rate on any GPU. ``multiply`` also launches the faster ones for whole bit rates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launch_config import LaunchConfig
from ..launcher import launch
from .decode_gemm import decode_gemm
from .format import TILE
from .integer_gemm import integer_gemm
from .packed import Packed
from .trellis import decode_strips, member_of, strip_offsets


class Routes(NamedTuple):
    """Rows sorted by expert, and cut into blocks of at most ``block_m``."""

    order: Tensor  # int32 [rows]
    blocks: Tensor  # int32 [blocks, 4]: expert, first index into ``order``, row count (0 if unused), padding


@triton.jit(do_not_specialize=["rows"])
def _trellis_gemm(
    x: tl.tensor,
    trellis: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first_output: tl.tensor,
    run_outputs: tl.tensor,
    starts: tl.tuple,
    WIDTH: tl.constexpr,
    CODEBOOK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FRAGMENT_WIDTH: tl.constexpr,
    PTX: tl.constexpr,
    SPLIT_HALVES: tl.constexpr,
) -> None:
    split, splits, block = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first_step = inputs // BLOCK_K * split // splits
    steps = inputs // BLOCK_K * (split + 1) // splits - first_step
    column = first_output + tl.program_id(0) * BLOCK_N
    tile_columns = run_outputs // 128 * 8
    step_words = tile_columns * (BLOCK_K // 16 * WIDTH // 2)
    words = trellis.to(tl.pointer_type(tl.uint32)) + first_step.to(tl.int64) * step_words
    words += tl.program_id(0) * (BLOCK_N // 16 * WIDTH // 2)
    wait_for_previous_kernel()
    release_next_kernel()
    if blocks is None:
        row = block * BLOCK_M + tl.arange(0, BLOCK_M)
        valid = row < rows
    else:
        blocks += 4 * block
        expert, first, count = tl.load(blocks), tl.load(blocks + 1), tl.load(blocks + 2)
        if count == 0:
            return
        if places is not None:
            expert = tl.load(places + expert)
            if expert < 0:
                return
        words += expert.to(tl.int64) * (inputs // BLOCK_K) * step_words
        valid = tl.arange(0, BLOCK_M) < count
        row = tl.load(order + first + tl.arange(0, BLOCK_M), mask=valid, other=0)
    row = row.to(tl.int64)[None, :]
    x += member_of(column, starts).to(tl.int64) * rows * inputs + first_step * BLOCK_K
    x += row * inputs + tl.arange(0, BLOCK_K)[:, None]
    tiles = words + strip_offsets(tile_columns, WIDTH, BLOCK_N, BLOCK_K)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for _ in range(steps):
        q = decode_strips(tiles, BLOCK_K, WIDTH, CODEBOOK, FRAGMENT_WIDTH, PTX, SPLIT_HALVES)
        values = tl.load(x, mask=valid[None, :], other=0)
        if SPLIT_HALVES:
            values = tl.interleave(values.T, values.T).T
        total = tl.dot(q, values, total)
        if PTX:
            # Any use of the sums makes Triton wait for them here. Otherwise it leaves a wgmma in flight, whose left
            # operand the next step's decoding may overwrite.
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
        tiles += step_words
        x += BLOCK_K
    tl.store(
        partials + (split * rows + row) * outputs + column + tl.arange(0, BLOCK_N)[:, None], total, mask=valid[None, :]
    )


def multiply(x: Tensor, weight: Packed, config: LaunchConfig, routes: Routes | None = None) -> Tensor:
    """Partial sums [split_k, rows, N] of ``x Q``, from the result of ``rotate_in``."""
    rows, inputs, outputs = x.shape[1], weight.inputs, weight.outputs
    partials = x.new_empty(config.split_k, rows, outputs, dtype=torch.float32)
    if config.gluon:
        from . import wgmma

        wgmma.multiply(x, weight, config, partials)
        return partials
    order, blocks = routes or (None, None)
    row_blocks = -(-rows // config.block_m) if blocks is None else blocks.shape[0]
    has_ptx = gpu_of(x.device).has_ptx
    for run in weight.runs:
        _, _, tiles, width = run.trellis.shape
        settings: tuple[object, ...]
        if config.integer:
            kernel, settings = integer_gemm, (width // TILE, *config[:2], config.num_warps)
        elif config.k_warps:
            kernel, settings = decode_gemm, (width // TILE, run.codebook, *config[:2], config.num_warps, config.k_warps)
        else:
            kernel = _trellis_gemm
            settings = width, run.codebook, *config[:3], config.fragment_width, has_ptx, config.split_halves
        launch(
            kernel,
            (tiles * TILE // config.block_n, config.split_k, row_blocks),
            (x, run.trellis if kernel is _trellis_gemm else run.aligned_trellis, run.places, order, blocks, partials),
            (rows,),
            (inputs, outputs, run.column, tiles * TILE, weight.starts, *settings),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            launch_pdl=config.pdl,
        )
    return partials
