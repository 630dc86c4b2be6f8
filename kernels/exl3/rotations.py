"""The Hadamard rotations before and after a trellis product, in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launch_config import LaunchConfig
from ..launcher import launch
from .decode_gemm import store_fragments
from .format import BLOCK
from .packed import Packed
from .planes import RECORD_WORDS, store_records
from .trellis import operand_order


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """``x H`` for fp32 [rows, 128]: seven butterflies, each a sum within a thread or one shuffle."""
    keep = tl.arange(0, 2)[None, :, None] * -2.0
    for bit in tl.static_range(7):
        pairs = x.reshape(x.numel >> (bit + 1), 2, 1 << bit)
        x = (tl.sum(pairs, 1, keep_dims=True) + keep * pairs).reshape(x.shape)
    return x * 0.08838834764831845


@triton.jit
def sum_splits(partials: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(partials, mask=mask, other=0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * stride, mask=mask, other=0)
    return total


@triton.jit
def store_operand(
    out: tl.tensor, row: tl.tensor, inputs: tl.tensor, x: tl.tensor, valid: tl.tensor, FRAGMENT_WIDTH: tl.constexpr
) -> None:
    """Write fp32 [rows, 128] as block ``program_id(1)`` of these rows of a tensor from ``new_operand``."""
    if out.dtype.element_ty == tl.int32:
        store_records(out + (row * (inputs // 128) + tl.program_id(1)) * RECORD_WORDS, x, valid)
    elif out.dtype.element_ty == tl.int16:
        store_fragments(out, row, inputs, x, valid)
    else:
        column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
        tl.store(out + row * inputs + column, operand_order(x.to(tl.float16), FRAGMENT_WIDTH), mask=valid)


@triton.jit(do_not_specialize=["rows"])
def _rotate_in(
    x: tl.tensor,
    suh: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    member_stride: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FRAGMENT_WIDTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    member = tl.program_id(2).to(tl.int64)
    valid = row < rows
    suh += member * inputs + column
    if experts is None:
        release_next_kernel()  # the product can load its first weights; for experts it needs the routes
        scale = tl.load(suh + 0 * row)
    wait_for_previous_kernel()
    release_next_kernel()
    if experts is not None:
        expert = tl.load(experts + row, mask=valid, other=-1)
        valid = expert >= 0
        scale = tl.load(suh + expert * tl.num_programs(2) * inputs, mask=valid, other=0)
    value = tl.load(x + row // TOP_K * row_stride + member * member_stride + column, valid & (column < width), other=0)
    store_operand(out, member * rows + row, inputs, hadamard(value.to(tl.float32) * scale), valid, FRAGMENT_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _rotate_out(
    partials: tl.tensor,
    svh: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    index = row * outputs + column
    scale = tl.load(svh + column + 0 * row)
    wait_for_previous_kernel()
    release_next_kernel()
    value = hadamard(sum_splits(partials + index, row < rows, rows * outputs, SPLITS)) * scale
    if bias is not None:
        value += tl.load(bias + column + 0 * row)
    tl.store(out + index, value, mask=row < rows)


def rows_per_program(rows: int) -> int:
    """Each of the four warps takes one row of a small, latency-bound batch, and four of a larger one."""
    return 4 if rows <= 64 else 16


def new_operand(like: Tensor, members: int, rows: int, inputs: int, config: LaunchConfig) -> Tensor:
    """Room for rotated activations: the records of ``planes``, int16 for ``store_fragments``, or fp16.

    Spare rows follow for the two kernels that read whole tiles.
    """
    if config.integer:
        return like.new_empty(members, rows, inputs // BLOCK * RECORD_WORDS.value, dtype=torch.int32)
    if config.k_warps or config.gluon:
        whole = like.new_empty(
            members * rows + config.block_m, inputs, dtype=torch.half if config.gluon else torch.int16
        )
        return whole.as_strided((members, rows, inputs), (rows * inputs, inputs, 1))
    return like.new_empty(members, rows, inputs, dtype=torch.float16)


def rotate_in(x: Tensor, weight: Packed, config: LaunchConfig, experts: Tensor | None = None) -> Tensor:
    """``(x·suh) H`` for every member, as the product with this configuration takes it.

    ``x`` is [tokens, width] or [tokens, members, width]. With ``experts`` [tokens, top k] there is a row for each of
    its entries.
    """
    top_k = 1 if experts is None else experts.shape[1]
    shape, strides = x.shape, x.stride()
    rows, members, inputs = shape[0] * top_k, len(weight.starts), weight.inputs
    out = new_operand(x, members, rows, inputs, config)
    step = rows_per_program(rows)
    launch(
        _rotate_in,
        (-(-rows // step), inputs // BLOCK, members),
        (x, weight.suh, experts, out),
        (rows,),
        (shape[-1], inputs, strides[0], strides[1] if len(shape) == 3 else 0, top_k, step, config.fragment_width),
        launch_pdl=gpu_of(x.device).has_pdl,
    )
    return out


def rotate_out(partials: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
    """Write ``(Σ partials) H·svh + bias`` to ``out``, from partials [splits, rows, N]."""
    splits, rows, outputs = partials.shape
    step = rows_per_program(rows)
    launch(
        _rotate_out,
        (-(-rows // step), outputs // BLOCK, 1),
        (partials, weight.svh, bias, out),
        (rows,),
        (outputs, splits, step),
        launch_pdl=gpu_of(out.device).has_pdl,
    )
