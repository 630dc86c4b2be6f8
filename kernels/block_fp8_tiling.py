"""How ``block_fp8`` divides a product among a GPU's multiprocessors.

The figures are microseconds on an H200 with a cold L2. Every tiling of ``choose`` fits the 99 KiB of shared memory of
SM12x. Those of ``choose_wide`` are for Hopper alone.
"""

from functools import lru_cache
from typing import NamedTuple

import triton

from .launch import Traits, traits  # noqa: F401  (patches may import them from here)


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


# Above this, rotating inside the product spills registers: 24 against 14 without it, for wo_a at 32 rows.
MAX_ROTATED_TOKENS = 16

# What block_fp8_wide takes. Below, the thin kernel is as fast. Above, it beats expanding only at some shapes.
WIDE_TOKENS = range(17, 257)


def max_tokens(block_k: int) -> int:
    """The largest batch that the thin kernel takes: two tiles. Beyond it, expanding for cuBLAS is faster."""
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


@lru_cache(maxsize=4096)
def choose_wide(tokens: int, outputs: int, k: int, multiprocessors: int) -> Tiling:
    """Tuned on DeepSeek-V4's output projection at each TP size. Tiles of more than 64 weight rows were slower."""
    row_tiles, steps, least_share = triton.cdiv(outputs, 64), triton.cdiv(k, 128), 8
    # A tile far over the batch's edge loads slowly: 31 at 72 rows of 4096 × 8192, against 24 at 128.
    batch = 32 if tokens <= 32 else 128 if tokens >= 128 and triton.cdiv(tokens, 64) % 2 == 0 else 64
    while batch > 32 and row_tiles * triton.cdiv(tokens, batch) * steps < 0.9 * multiprocessors * least_share:
        batch //= 2
    # The programs that share a multiprocessor, and as many stages as then fit its shared memory.
    resident, stages = (2, 3) if batch == 128 else (3, 3) if tokens > 128 else (2, 4)
    parts = resident * multiprocessors // (row_tiles * triton.cdiv(tokens, batch))
    return Tiling(batch, 64, 128, 1, stages, triton.cdiv(steps, max(1, min(parts, steps // least_share))))
