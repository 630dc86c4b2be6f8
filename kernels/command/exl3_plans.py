"""The configurations that ``tune`` tries for an EXL3 product."""

import itertools
from collections.abc import Iterator, Sequence

from ..device import Gpu
from ..exl3 import heuristics
from ..exl3.format import BLOCK
from ..exl3.packed import Shape
from ..launch_config import LaunchConfig, Plan
from ..tuning import size_class
from .layer import powers_of_two, steps

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


def variations(config: LaunchConfig, weight: Shape, rows: int, gpu: Gpu) -> Iterator[LaunchConfig]:
    turn = config.block_k * (config.k_warps or 1)
    yield from steps(config, split_k=[count for count in SPLITS if count * turn <= weight.inputs])
    if config.integer or config.k_warps or config.gluon:
        yield from _tile_variations(config, weight, rows)
        return
    if gpu.has_pdl:
        yield config._replace(pdl=not config.pdl)
    yield from steps(config, block_n=(32, 64, 128), num_warps=(2, 4, 8), num_stages=(2, 3, 4, 5))
    yield from steps(config, block_m=powers_of_two(8, max(8, min(rows, 256))), fragment_width=(2, 4))
    yield from steps(config, block_k=[size for size in (64, 128) if size * config.split_k <= weight.inputs])
    if all(codebook != "mul1" for _, _, codebook in weight.runs):
        yield config._replace(split_halves=not config.split_halves, fragment_width=4 if config.split_halves else 2)


def _tile_variations(config: LaunchConfig, weight: Shape, rows: int) -> Iterator[LaunchConfig]:
    """For the kernels of ``strips``. A new tile comes with as many warps in all, and then with as many splits."""
    sizes, largest = (32, 64, 128), max(8, size_class(rows))
    if config.integer:
        tiles = [*steps(config, block_n=sizes, num_warps=(1, 2, 4, 8, 16), block_m=(4, 8))]
    elif config.gluon:
        tiles = [config._replace(block_n=n, num_warps=warps) for n, warps in ((64, 4), (128, 4), (128, 8))]
        tiles += steps(config, num_stages=(2, 3, 4), block_m=powers_of_two(32, max(32, min(largest, 256))))
        tiles = [tile for tile in tiles if tile.block_m * tile.block_n <= 4096 * tile.num_warps]  # or they spill
    else:
        shapes = itertools.product(sizes, (4, 8, 16), (1, 2, 4, 8, 16))
        tiles = [
            config._replace(block_n=n, num_warps=warps, k_warps=k)
            for n, warps, k in shapes
            if k <= warps <= 2 * config.num_warps
            and n * k // warps in (32, 64)  # a warp's outputs
            and weight.inputs % (BLOCK * k) == 0
            and config.k_warps <= 2 * k <= 4 * config.k_warps
        ]
        tiles += steps(config, block_m=powers_of_two(8, min(largest, 32)))
    for tile in tiles:
        same_warps = config.split_k * config.num_warps * tile.block_n // (config.block_n * tile.num_warps)
        for splits in (same_warps, config.split_k):
            most = min(SPLITS[-1], weight.inputs // (BLOCK * (tile.k_warps or 1)))
            yield tile._replace(split_k=max(1, min(splits, most)))


def other_kernels(shapes: Sequence[Shape], rows: int, gpu: Gpu, experts: int | None = None) -> list[Plan]:
    """A plan for each kernel that could serve these products."""
    choices = [heuristics.triton_config]
    if gpu.has_ptx and all(map(heuristics.has_whole_bits, shapes)):
        choices += [heuristics.integer_config] * (rows <= 8 and all(map(heuristics.is_mul1, shapes)))
        choices += [heuristics.decode_config] * (rows <= 64)
    return [tuple(choose(shape, rows, gpu, experts) for shape in shapes) for choose in choices]
