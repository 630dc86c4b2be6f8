"""How ``block_fp8`` divides a product among a GPU's multiprocessors.

The figures are microseconds on an H200 with a cold L2. Every tiling fits the 99 KiB of shared memory of SM12x.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton


class Tiling(NamedTuple):
    batch: int  # rows of the input in a tile
    rows: int  # rows of the weight in a tile
    slab: int  # columns in one product; divides the width of a scale block
    slabs: int  # slabs in one step
    stages: int  # steps in the pipeline
    share: int = 0  # steps that one program takes

    @property
    def width(self) -> int:
        return self.slab * self.slabs


class Traits(NamedTuple):
    multiprocessors: int
    overlaps_launches: bool  # has programmatic dependent launch


@cache
def traits(device: torch.device) -> Traits:
    if device.type != "cuda":  # the interpreter, or compiling without a GPU
        return Traits(132, False)
    properties = torch.cuda.get_device_properties(device)
    return Traits(properties.multi_processor_count, properties.major >= 9)


# Above this, rotating inside the product spills registers: 24 against 14 without it, for wo_a at 32 rows.
MAX_ROTATED_TOKENS = 16


def max_tokens(block_k: int) -> int:
    """The largest batch that the kernel takes: two tiles. Beyond it, expanding the weight for cuBLAS is faster."""
    return 128 if block_k >= 128 else 64


def _tile(tokens: int, weight_bytes: int, block_k: int, rotates: bool) -> Tiling:
    slab = min(block_k, 64)
    if tokens > 32 and block_k >= 128:  # 4096 × 8192 at 64 rows: 21, against 28 in two tiles of 32
        return Tiling(64, 64, 128, 1, 4)
    if tokens > 16:
        return Tiling(32, 64, slab, 4, 3)
    batch = 8 if tokens <= 8 else 16
    # Tall tiles read and rotate the input less often; short ones leave fewer sums to add up.
    # With MXFP8 scales, 1280 × 15360 takes 9.7 in short tiles and 10.3 in tall; with 128 × 128, 8.1 and 8.6.
    if rotates or weight_bytes > 36 * 2**20:
        return Tiling(batch, 64, slab, 4, 4 if slab == 64 else 5)
    return Tiling(batch, 32, slab, 256 // slab, 5 if slab == 64 else 4)


@lru_cache(maxsize=4096)
def choose(tokens: int, groups: int, n: int, k: int, block_k: int, rotates: bool, multiprocessors: int) -> Tiling:
    tile = _tile(tokens, groups * n * k, block_k, rotates)
    steps = triton.cdiv(k, tile.width)
    tiles = groups * triton.cdiv(n, tile.rows) * triton.cdiv(tokens, tile.batch)
    # Whole tiles need no second launch: 3.2 against 4.2 at 4096 × 1024. Not for large weights: one program for each
    # multiprocessor lands unevenly beside the previous kernel's, and the output projection takes 28.9 for 24.9.
    small = tile.slab == 64 and tokens <= 16 and groups * n * k <= 16 * 2**20
    if small and 0.9 * multiprocessors <= tiles <= multiprocessors:
        return tile._replace(share=steps)
    # Two programs a multiprocessor, of at least 32 KiB of weights each: shorter ones mostly fill their pipelines.
    share = max(triton.cdiv(tiles * steps, 2 * multiprocessors), min(steps, 2**15 // (tile.rows * tile.width)))
    # A program that crosses into the next tile writes twice, which costs more than a little imbalance.
    fitting = (s for s in range(share, share + share // 16 + 1) if steps % s == 0 or s % steps == 0)
    return tile._replace(share=next(fitting, share))
