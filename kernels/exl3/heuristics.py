"""Launch configurations for EXL3, tuned on an H200 at 4096 × 8192 and on DeepSeek-V4-Flash's experts."""

import triton

from ..device import Gpu
from ..launch_config import LaunchConfig
from .packed import Packed

BLOCK_K = 64  # 128 was no faster


def max_fused_rows(gpu: Gpu) -> int:
    """Up to how many rows decoding inside the product beats dequantizing the weight for cuBLAS.

    The limit for sm_12x is not measured: with their low memory bandwidth, the scratch costs those GPUs more.
    """
    return 1024 if gpu.arch >= 120 else 256


def gemm_config(weight: Packed, rows: int, gpu: Gpu, experts: int | None = None) -> LaunchConfig:
    """The configuration for ``rows`` rows, or for about that many in each of ``experts`` experts."""
    max_block_m = 32 if not gpu.is_hopper else 128 if experts else 256
    block_m = min(max_block_m, max(8, triton.next_power_of_2(rows)))
    row_blocks = experts or triton.cdiv(rows, block_m)
    if gpu.is_hopper and block_m >= 32:  # wgmma; with fewer rows, its waits make it slower than mma.sync
        block_n = 128 if experts or block_m > 64 else 64
        warps = 8 if block_n == 128 and block_m > 32 else 4
        occupancy, fragment_width, split_halves = min(4, 256 // block_m), 2, False
    else:  # with two warps, Triton uses mma.sync on every architecture
        large = row_blocks * weight.inputs * weight.outputs >= 1 << 25
        few_registers = block_m == 8 or (block_m == 16 and all(run.trellis.shape[-1] <= 64 for run in weight.runs))
        block_n, warps = 128 if large and few_registers else 64, 2
        occupancy = 4 if block_n == 128 and not experts else 8
        split_halves = block_m <= 16 and all(run.codebook != "mul1" for run in weight.runs)
        fragment_width = 2 if split_halves else 4
    splits = triton.cdiv(occupancy * gpu.multiprocessors * 15 // 16, row_blocks * weight.outputs // block_n)
    return LaunchConfig(
        block_m,
        block_n,
        BLOCK_K,
        num_warps=warps,
        num_stages=3,
        split_k=min(triton.next_power_of_2(splits), 16, weight.inputs // (2 * BLOCK_K)),
        fragment_width=fragment_width,
        split_halves=split_halves,
    )
