"""Decode a slice of a layer into an ordinary weight, rotations and scales included."""

import triton
import triton.language as tl
from torch import Tensor

from ..device import gpu_of
from ..launcher import launch
from .format import BLOCK, TILE
from .trellis import decode_strips, operand_order, strip_offsets


@triton.jit
def _signs(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Entries of Sylvester's Hadamard matrix, ±1 in fp16."""
    bits = i & j
    bits ^= bits >> 4
    return ((0x6996 >> (bits & 15) & 1) << 15 | 0x3C00).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _dequantize_trellis(
    trellis: tl.tensor,
    suh: tl.tensor,
    svh: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    stored_outputs: tl.tensor,
    WIDTH: tl.constexpr,
    CODEBOOK: tl.constexpr,
    FRAGMENT_WIDTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """One program takes 128 inputs, and walks along the outputs in blocks of 128.

    The Hadamard matrix of order 128 is the Kronecker product of those of order 2 and 64. The first is applied across a
    block's quarters with additions, and the second within them on tensor cores. That halves the multiplications.
    """
    first_step = outputs // 128 * tl.program_id(1) // tl.num_programs(1)
    last_step = outputs // 128 * (tl.program_id(1) + 1) // tl.num_programs(1)
    tile_columns = stored_outputs // 128 * 8
    words = trellis.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * tile_columns * (4 * WIDTH)
    tiles = words + first_step * (4 * WIDTH) + strip_offsets(tile_columns, WIDTH, 64, 64)
    k, n = tl.arange(0, 64)[None, :], tl.arange(0, 64)[:, None]
    suh += tl.program_id(0) * 128 + k
    signs = _signs(operand_order(k, FRAGMENT_WIDTH).T, k)
    right0, right1 = signs * tl.load(suh), signs * tl.load(suh + 64)
    left = _signs(n, k) * 0.0078125  # both factors of 1/√128
    svh += first_step * 128 + n
    out += (first_step * 128 + n).to(tl.int64) * inputs + tl.program_id(0) * 128 + k
    for _ in range(first_step, last_step):
        scale0, scale1 = tl.load(svh), tl.load(svh + 64)
        q00 = decode_strips(tiles, 64, WIDTH, CODEBOOK, FRAGMENT_WIDTH, PTX)
        q10 = decode_strips(tiles + 2 * WIDTH, 64, WIDTH, CODEBOOK, FRAGMENT_WIDTH, PTX)
        q01 = decode_strips(tiles + tile_columns * 2 * WIDTH, 64, WIDTH, CODEBOOK, FRAGMENT_WIDTH, PTX)
        q11 = decode_strips(tiles + (tile_columns + 1) * 2 * WIDTH, 64, WIDTH, CODEBOOK, FRAGMENT_WIDTH, PTX)
        q00, q10, q01, q11 = q00 + q10, q00 - q10, q01 + q11, q01 - q11
        _store(out, left, q00 + q01, right0, scale0)
        _store(out + 64, left, q00 - q01, right1, scale0)
        _store(out + 64 * inputs, left, q10 + q11, right0, scale1)
        _store(out + 64 * inputs + 64, left, q10 - q11, right1, scale1)
        tiles += 4 * WIDTH
        svh += 128
        out += 128 * inputs


@triton.jit
def _store(out: tl.tensor, left: tl.tensor, q: tl.tensor, right: tl.tensor, scale: tl.tensor) -> None:
    tl.store(out, tl.dot(left, tl.dot(q, right).to(tl.float16)) * scale.to(tl.float32))


def dequantize(trellis: Tensor, suh: Tensor, svh: Tensor, codebook: str, out: Tensor) -> None:
    """Write what ``format.reconstruct`` returns to ``out`` [N, K]. ``trellis`` may be a slice of output columns."""
    gpu = gpu_of(out.device)
    outputs, inputs = out.shape
    width = trellis.shape[-1]
    splits = max(1, min(outputs // BLOCK, 2 * gpu.multiprocessors // (inputs // BLOCK)))
    launch(
        _dequantize_trellis,
        (inputs // BLOCK, splits, 1),
        (trellis, suh, svh, out),
        (),
        (inputs, outputs, trellis.stride(0) // width * TILE, width, codebook, 2 if gpu.is_hopper else 4, gpu.has_ptx),
        num_stages=5 if gpu.is_hopper else 3,
    )
