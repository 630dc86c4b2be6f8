"""Launch configurations for EXL3, tuned on an H200 on the layers of Llama-3.1-8B and on DeepSeek-V4-Flash's experts."""

from functools import lru_cache

import triton

from ..device import Gpu
from ..launch_config import LaunchConfig, Plan
from .format import BLOCK, TILE
from .packed import Shape

BLOCK_K = 64  # 128 was no faster
MAX_FUSED_ROWS = 1024  # on any GPU and with any tuning table


def layer_name(weight: Shape) -> str:
    runs = (f"{outputs}:{width / TILE:g}:{codebook}" for outputs, width, codebook in weight.runs)
    return f"exl3:{weight.inputs}x{'+'.join(runs)}"


def experts_name(gate_up: Shape, down: Shape, top_k: int, all_experts: int) -> str:
    """Empty if the experts differ in rate: such a layer cannot be tuned."""
    if len(gate_up.runs) > 1 or len(down.runs) > 1:
        return ""
    held = f"{down.experts}of{all_experts}" if down.experts != all_experts else all_experts
    rates = dict.fromkeys(f"{width / TILE:g}:{codebook}" for _, width, codebook in (*gate_up.runs, *down.runs))
    return f"experts:{held}x{gate_up.inputs}x{down.inputs}:top{top_k}:{'+'.join(rates)}"


@lru_cache(maxsize=16384)
def linear_plan(weight: Shape, rows: int, gpu: Gpu) -> Plan:
    tuned = gpu.table.find(layer_name(weight), rows)
    if tuned is not None:
        return tuned
    return (gemm_config(weight, rows, gpu),) if rows <= max_fused_rows(weight, gpu) else ()


@lru_cache(maxsize=16384)
def experts_plan(gate_up: Shape, down: Shape, tokens: int, top_k: int, all_experts: int, gpu: Gpu) -> Plan:
    """The configurations of both products. They have the same ``block_m``."""
    if tuned := gpu.table.find(experts_name(gate_up, down, top_k, all_experts), tokens):
        return tuned
    rows, chosen = expected_load(tokens * top_k, down.experts, all_experts)
    shapes = gate_up, down
    if gpu.has_ptx and rows <= 16 and all(map(has_whole_bits, shapes)):
        choose = integer_config if rows <= 3 and all(map(is_mul1, shapes)) else decode_config
    else:
        choose = triton_config
    return tuple(choose(shape, rows, gpu, chosen) for shape in shapes)


def expected_load(pairs: int, held: int, all_experts: int) -> tuple[int, int]:
    """Rows for an expert, a third above the mean so that most fit one block; and how many of those held get any."""
    return triton.cdiv(4 * pairs, 3 * all_experts), triton.cdiv(min(pairs, all_experts) * held, all_experts)


def has_whole_bits(weight: Shape) -> bool:
    return not any(width % TILE for _, width, _ in weight.runs)


def is_mul1(weight: Shape) -> bool:
    return all(codebook == "mul1" for _, _, codebook in weight.runs)


def max_fused_rows(weight: Shape, gpu: Gpu) -> int:
    """Up to how many rows decoding inside the product beats dequantizing the weight for cuBLAS.

    The limit for sm_12x is not measured: with their low memory bandwidth, the scratch costs those GPUs more.
    """
    return MAX_FUSED_ROWS if gpu.arch >= 120 or (gpu.has_gluon and has_whole_bits(weight)) else 256


def gemm_config(weight: Shape, rows: int, gpu: Gpu) -> LaunchConfig:
    """For a dense layer."""
    if gpu.has_ptx and has_whole_bits(weight):
        if rows <= 4 and is_mul1(weight):
            return integer_config(weight, rows, gpu)
        if rows <= (16 if gpu.has_gluon else 32):
            return decode_config(weight, rows, gpu)
        if gpu.has_gluon:
            return wgmma_config(weight, rows, gpu)
    return triton_config(weight, rows, gpu)


def _splits(programs: int, occupancy: int, gpu: Gpu, most: int) -> int:
    """The power of two with which each multiprocessor gets about ``occupancy`` programs, or more."""
    wanted = triton.cdiv(occupancy * gpu.multiprocessors * 15 // 16, max(1, programs))
    splits: int = max(1, min(triton.next_power_of_2(wanted), 16, most))
    return splits


def integer_config(weight: Shape, rows: int, gpu: Gpu, experts: int | None = None) -> LaunchConfig:
    """Here and below: the configuration for ``rows`` rows, or for about that many in each of ``experts`` experts."""
    outputs = (experts or 1) * weight.outputs
    block_n, occupancy = (64, 6) if outputs >= 128 * gpu.multiprocessors else (32, 3)
    splits = _splits(outputs // block_n, occupancy, gpu, weight.inputs // (4 * BLOCK))
    block_m = 4 if rows <= 4 else 8
    return LaunchConfig(block_m, block_n, BLOCK, 4, 1, split_k=splits, integer=True, pdl=gpu.has_pdl)


def decode_config(weight: Shape, rows: int, gpu: Gpu, experts: int | None = None) -> LaunchConfig:
    block_m, blocks = min(32, max(8, triton.next_power_of_2(rows))), weight.inputs // BLOCK
    k_warps = min(4 if experts or block_m == 32 else 8, blocks & -blocks)
    warps = max(4, k_warps)
    block_n = min(BLOCK, (64 if experts else 32) * warps // k_warps)
    occupancy = 5 if experts else 2 if block_m == 16 else 3
    splits = _splits((experts or 1) * weight.outputs // block_n, occupancy, gpu, blocks // k_warps)
    return LaunchConfig(block_m, block_n, BLOCK, warps, 1, split_k=splits, k_warps=k_warps, pdl=gpu.has_pdl)


def wgmma_config(weight: Shape, rows: int, gpu: Gpu) -> LaunchConfig:
    """The splits fill one wave of programs, and start no second."""
    wide = weight.outputs >= 192 * gpu.multiprocessors
    if rows <= 32:
        tile, occupancy = (32, 64, BLOCK, 4, 2), 8
    elif rows <= 64:
        tile, occupancy = ((64, 128, BLOCK, 8, 3), 2) if wide else ((64, 64, BLOCK, 4, 3), 4)
    elif rows <= 128:
        tile, occupancy = ((128, 128, BLOCK, 4, 3), 2) if wide else ((128, 64, BLOCK, 4, 2), 3)
    else:
        tile, occupancy = (256, 128, BLOCK, 8, 3), 1
    splits = occupancy * gpu.multiprocessors // (triton.cdiv(rows, tile[0]) * weight.outputs // tile[1])
    splits = max(1, min(splits, 16, weight.inputs // ((4 if rows <= 32 else 2) * BLOCK)))
    return LaunchConfig(*tile, gluon=True, split_k=splits, fragment_width=2, pdl=True)


def triton_config(weight: Shape, rows: int, gpu: Gpu, experts: int | None = None) -> LaunchConfig:
    max_block_m = 32 if not gpu.is_hopper else 128 if experts else 256
    block_m = min(max_block_m, max(8, triton.next_power_of_2(rows)))
    row_blocks = experts or triton.cdiv(rows, block_m)
    if gpu.is_hopper and block_m >= 32:  # wgmma; with fewer rows, its waits make it slower than mma.sync
        block_n = 128 if experts or block_m > 64 else 64
        warps = 8 if block_n == 128 and block_m > 32 else 4
        occupancy, fragment_width, split_halves = min(4, 256 // block_m), 2, False
    else:  # with two warps, Triton uses mma.sync on every architecture
        large = row_blocks * weight.inputs * weight.outputs >= 1 << 25
        few_registers = block_m == 8 or (block_m == 16 and all(width <= 64 for _, width, _ in weight.runs))
        block_n, warps = 128 if large and few_registers else 64, 2
        occupancy = 4 if block_n == 128 and not experts else 8
        split_halves = block_m <= 16 and all(codebook != "mul1" for _, _, codebook in weight.runs)
        fragment_width = 2 if split_halves else 4
    return LaunchConfig(
        block_m,
        block_n,
        BLOCK_K,
        num_warps=warps,
        num_stages=3,
        split_k=_splits(row_blocks * weight.outputs // block_n, occupancy, gpu, weight.inputs // (2 * BLOCK_K)),
        fragment_width=fragment_width,
        split_halves=split_halves,
    )
