"""Tile shapes and the features of each architecture. Nothing is tuned at run time, so capturing a launch is safe.

Every tile fits the 99 KiB of shared memory of sm_86, sm_89 and sm_12x. On an H200 no larger one, with up
to 227 KiB, was clearly faster. The times below are from there, at 248320 × 3072, where reading the weight takes 164 µs.
"""

from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the vocabulary
    depth: int  # elements of the hidden dimension in one step
    warps: int
    stages: int


PRODUCT = (
    Tile(8, 64, 256, 4, 3),  # 170 µs
    Tile(16, 128, 128, 4, 3),  # 172 µs
    Tile(32, 128, 128, 4, 3),  # 184 µs
    Tile(64, 128, 128, 4, 3),  # 211 µs
)
# For more tokens. Triton waits for each integer product before it issues the next, so two of these on a
# multiprocessor beat one tile of twice the size: 331 µs against 359 at 128 tokens.
REPEATED = Tile(64, 128, 128, 8, 3)

# Fewer rows are no faster when there are few candidates, and up to 35% slower when there are many.
RECOMPUTE = (Tile(16, 64, 128, 4, 4), Tile(32, 64, 128, 8, 4), Tile(64, 64, 128, 8, 3))


def product_tile(tokens: int) -> Tile:
    return next((tile for tile in PRODUCT if tokens <= tile.tokens), REPEATED)


def recompute_tile(tokens: int) -> Tile:
    return next(tile for tile in RECOMPUTE if tokens <= tile.tokens)


def hopper_or_later() -> bool:
    """Whether there are tensor descriptors, and a kernel can be launched while the one before it ends."""
    return not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch >= 90


def multiprocessors(device: torch.device) -> int:
    """Two off a GPU: in Triton's interpreter, and when compiling offline."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 2
