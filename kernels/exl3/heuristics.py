"""Launch configurations for EXL3, tuned on an H200 at 4096 × 8192 and on DeepSeek-V4-Flash's experts."""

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
    return (gemm_config(weight, rows, gpu),) if rows <= max_fused_rows(gpu) else ()


@lru_cache(maxsize=16384)
def experts_plan(gate_up: Shape, down: Shape, tokens: int, top_k: int, all_experts: int, gpu: Gpu) -> Plan:
    """The configurations of both products. They have the same ``block_m``."""
    if tuned := gpu.table.find(experts_name(gate_up, down, top_k, all_experts), tokens):
        return tuned
    rows, chosen = expected_load(tokens * top_k, down.experts, all_experts)
    return gemm_config(gate_up, rows, gpu, chosen), gemm_config(down, rows, gpu, chosen)


def expected_load(pairs: int, held: int, all_experts: int) -> tuple[int, int]:
    """Rows for an expert, a third above the mean so that most fit one block; and how many of those held get any."""
    return triton.cdiv(4 * pairs, 3 * all_experts), triton.cdiv(min(pairs, all_experts) * held, all_experts)


def integer_config(weight: Shape, rows: int, gpu: Gpu, experts: int = 1) -> LaunchConfig | None:
    """Where ``tune`` starts with ``integer_gemm``, if that suits. It has not been timed, so it is never the default."""
    if rows > 8 or any(codebook != "mul1" or width % TILE for _, width, codebook in weight.runs):
        return None
    block_n, warps = 64, 4
    splits = 4 * gpu.multiprocessors // (experts * weight.outputs // block_n)  # the registers hold four programs
    splits = max(1, min(splits, weight.inputs // (BLOCK * warps)))
    return LaunchConfig(4 if rows <= 4 else 8, block_n, BLOCK, warps, num_stages=1, split_k=splits, integer=True)


def max_fused_rows(gpu: Gpu) -> int:
    """Up to how many rows decoding inside the product beats dequantizing the weight for cuBLAS.

    The limit for sm_12x is not measured: with their low memory bandwidth, the scratch costs those GPUs more.
    """
    return MAX_FUSED_ROWS if gpu.arch >= 120 else 256


def gemm_config(weight: Shape, rows: int, gpu: Gpu, experts: int | None = None) -> LaunchConfig:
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
        few_registers = block_m == 8 or (block_m == 16 and all(width <= 64 for _, width, _ in weight.runs))
        block_n, warps = 128 if large and few_registers else 64, 2
        occupancy = 4 if block_n == 128 and not experts else 8
        split_halves = block_m <= 16 and all(codebook != "mul1" for _, _, codebook in weight.runs)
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
