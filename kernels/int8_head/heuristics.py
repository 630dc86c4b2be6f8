"""Launch configurations for the INT8 head, tuned on an H200 at 248320 × 3072.

Each fits the 99 KiB of shared memory of sm_86, sm_89 and sm_12x. No larger one, with up to 227 KiB, was clearly faster.
"""

from ..device import Gpu
from ..launch_config import LaunchConfig
from ..tuning import size_class

# For batches of one tile. With a block_m below 64, TMA is no faster than pointers, and its descriptors cost host time.
GEMM = (
    LaunchConfig(8, 64, 256, num_warps=4, num_stages=3),
    LaunchConfig(16, 128, 128, num_warps=4, num_stages=3),
    LaunchConfig(32, 128, 128, num_warps=4, num_stages=3),
    LaunchConfig(64, 128, 128, num_warps=4, num_stages=3, tma=True),
)
# For larger batches. Triton waits for each integer MMA before it issues the next, so two of these programs on a
# multiprocessor beat one with twice the tile.
LARGE_GEMM = LaunchConfig(64, 128, 128, num_warps=8, num_stages=3, tma=True)

# A smaller block_n is no faster when there are few candidates, and slower when there are many.
RECOMPUTE = (
    LaunchConfig(16, 64, 128, num_warps=4, num_stages=4),
    LaunchConfig(32, 64, 128, num_warps=8, num_stages=4),
    LaunchConfig(64, 64, 128, num_warps=8, num_stages=3),
)


def layer_name(hidden: int, outputs: int) -> str:
    return f"head:{hidden}x{outputs}"


def size_for(rows: int) -> int:
    """``warm_up`` makes one call for all batches of up to 4 rows, and one for all of more than 64."""
    return min(max(size_class(rows), 4), 128)


def gemm_config(rows: int, gpu: Gpu, layer: str = "") -> LaunchConfig:
    if tuned := gpu.table.find(layer, size_for(rows)):
        return tuned[0]
    config = next((config for config in GEMM if rows <= config.block_m), LARGE_GEMM)
    return config if gpu.has_tma else config._replace(tma=False)


def recompute_config(rows: int) -> LaunchConfig:
    return next(config for config in RECOMPUTE if rows <= config.block_m)
