"""Launch configurations for the INT8 head, tuned on an H200 at 248320 × 3072.

All but Hopper's own fit the 99 KiB of shared memory of sm_86, sm_89 and sm_12x.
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

# Hopper's, from 33 rows on.
WGMMA = (
    LaunchConfig(64, 128, 128, num_warps=4, num_stages=6, gluon=True),
    LaunchConfig(96, 128, 128, num_warps=8, num_stages=5, gluon=True),
    LaunchConfig(128, 128, 128, num_warps=8, num_stages=4, gluon=True),
    LaunchConfig(144, 128, 128, num_warps=8, num_stages=4, gluon=True),
    LaunchConfig(160, 128, 128, num_warps=8, num_stages=3, gluon=True),
)
LARGE_WGMMA = LaunchConfig(64, 128, 128, num_warps=4, num_stages=3, gluon=True)
# Padded rows are multiplied too. These batches take several tiles of this height, which pad no more than LARGE_WGMMA.
WGMMA_HEIGHTS = {
    range(193, 257): 128,
    range(257, 289): 144,
    range(289, 321): 160,
    range(321, 385): 128,
    range(449, 513): 128,
}
MAX_WGMMA_ROWS = 1024  # with more, the planes would leave L2 between two tiles of outputs
# LARGE_GEMM's last tile has half the size, so it keeps level here. The warm-up then reaches it with a small batch.
LARGE_GEMM_ROWS = range(385, 393)

# A batch size for each kernel that any GPU launches, with or without a tuning table.
WARM_UP_ROWS = (4, 8, 16, 32, 64, 96, 128, 144, 160, 192, 385)

# A smaller block_n is no faster when there are few candidates, and slower when there are many.
RECOMPUTE = (
    LaunchConfig(16, 64, 128, num_warps=4, num_stages=4),
    LaunchConfig(32, 64, 128, num_warps=8, num_stages=4),
    LaunchConfig(64, 64, 128, num_warps=8, num_stages=3),
)


def layer_name(hidden: int, outputs: int) -> str:
    return f"head:{hidden}x{outputs}"


def size_for(rows: int) -> int:
    """``warm_up`` makes one call for all batches of up to 4 rows."""
    return max(size_class(rows), 4)


def gemm_config(rows: int, gpu: Gpu, layer: str = "") -> LaunchConfig:
    if tuned := gpu.table.find(layer, size_for(rows)):
        return tuned[0]
    if gpu.has_gluon and 32 < rows <= MAX_WGMMA_ROWS and rows not in LARGE_GEMM_ROWS:
        height = next((height for batches, height in WGMMA_HEIGHTS.items() if rows in batches), rows)
        return next((config for config in WGMMA if height <= config.block_m), LARGE_WGMMA)
    config = next((config for config in GEMM if rows <= config.block_m), LARGE_GEMM)
    return config if gpu.has_tma else config._replace(tma=False)


def recompute_config(rows: int) -> LaunchConfig:
    return next(config for config in RECOMPUTE if rows <= config.block_m)
