"""Launch configurations for the block-FP8 kernels, tuned on an H200 with a cold L2.

Every stream-K configuration fits the 99 KiB of shared memory of SM12x. The TMA configurations are for Hopper alone.
"""

from functools import lru_cache

import triton

from ..launch_config import LaunchConfig

# With more rows, fusing the inverse RoPE into the product spills registers, and a separate pass is faster.
MAX_FUSED_ROPE_ROWS = 16

# With fewer rows the stream-K kernel is as fast. With more, the TMA kernel beats cuBLAS only at some shapes.
TMA_ROWS = range(17, 257)


def layer_name(groups: int, n: int, k: int, block: tuple[int, int], e8m0: bool, fuses_rope: bool) -> str:
    shape = f"{groups}x{k}x{n}" if groups > 1 else f"{k}x{n}"
    return f"fp8:{shape}:{block[0]}x{block[1]}:{'e8m0' if e8m0 else 'fp32'}{':rope' * fuses_rope}"


def max_stream_k_rows(scale_k: int) -> int:
    """The largest batch that the stream-K kernel takes: two tiles. Beyond it, dequantizing for cuBLAS is faster."""
    return 128 if scale_k >= 128 else 64


def _stream_k_tile(rows: int, weight_bytes: int, scale_k: int, fuses_rope: bool) -> LaunchConfig:
    slice_k = min(scale_k, 64)
    if rows > 32 and scale_k >= 128:
        return LaunchConfig(64, 64, 128, num_warps=4, num_stages=4)
    if rows > 16:
        return LaunchConfig(32, 64, 4 * slice_k, num_warps=4, num_stages=3, k_slices=4)
    # A larger block_n reads and rotates the activations less often; a smaller one leaves fewer partial sums to add.
    if fuses_rope or weight_bytes > 36 * 2**20:
        block_n, block_k, stages, registers = 64, 4 * slice_k, 4 if slice_k == 64 else 5, 128
    else:
        block_n, block_k, stages, registers = 32, 256, 5 if slice_k == 64 else 4, 168
    return LaunchConfig(
        8 if rows <= 8 else 16,
        block_n,
        block_k,
        num_warps=4,
        num_stages=stages,
        k_slices=block_k // slice_k,
        # Without a limit, ptxas fits slices of 32 into 96 registers, for an occupancy that the kernel never reaches.
        max_registers=registers if slice_k == 32 and not fuses_rope else None,
    )


@lru_cache(maxsize=4096)
def stream_k_config(
    rows: int, groups: int, n: int, k: int, scale_k: int, fuses_rope: bool, multiprocessors: int
) -> LaunchConfig:
    config = _stream_k_tile(rows, groups * n * k, scale_k, fuses_rope)
    steps = triton.cdiv(k, config.block_k)
    tiles = groups * triton.cdiv(n, config.block_n) * triton.cdiv(rows, config.block_m)
    # One program for each tile needs no reduction kernel. That pays only for small weights: with one program for each
    # multiprocessor, the GPU spreads them unevenly while the previous kernel still runs.
    small = scale_k >= 64 and rows <= 16 and groups * n * k <= 16 * 2**20
    if small and 0.9 * multiprocessors <= tiles <= multiprocessors:
        return config._replace(steps_per_program=steps)
    # Two programs for each multiprocessor, with at least 32 KiB of weights each: a shorter program spends most of its
    # time filling its pipeline.
    shortest = min(steps, 2**15 // (config.block_n * config.block_k))
    share = max(triton.cdiv(tiles * steps, 2 * multiprocessors), shortest)
    # A program that crosses into the next tile writes twice, which costs more than a little imbalance.
    aligned = (s for s in range(share, share + share // 16 + 1) if steps % s == 0 or s % steps == 0)
    return config._replace(steps_per_program=next(aligned, share))


@lru_cache(maxsize=4096)
def tma_config(rows: int, outputs: int, k: int, multiprocessors: int, scale_k: int = 128) -> LaunchConfig:
    """Tuned on DeepSeek-V4's output projection at each TP size. A block_n above 64 was slower."""
    output_tiles, steps, min_steps = triton.cdiv(outputs, 64), triton.cdiv(k, 128), 8
    # TMA loads a tile slowly if much of it lies beyond the last row.
    block_m = 32 if rows <= 32 else 128 if rows >= 128 and triton.cdiv(rows, 64) % 2 == 0 else 64
    if scale_k == 32:  # only one such program of the Gluon kernel would fit a multiprocessor
        block_m = min(block_m, 64)
    while block_m > 32 and output_tiles * triton.cdiv(rows, block_m) * steps < 0.9 * multiprocessors * min_steps:
        block_m //= 2
    # The programs that share a multiprocessor, and as many stages as then fit its shared memory.
    occupancy, stages = (2, 3) if block_m == 128 else (3, 3) if rows > 128 else (2, 4)
    splits = occupancy * multiprocessors // (output_tiles * triton.cdiv(rows, block_m))
    share = triton.cdiv(steps, max(1, min(splits, steps // min_steps)))
    return LaunchConfig(block_m, 64, 128, num_warps=4, num_stages=stages, tma=True, steps_per_program=share)
