"""The int8 product for dozens to hundreds of tokens, in Gluon, for Hopper's TMA and wgmma.

Triton waits for each integer wgmma before it issues the next. Here one is always in flight. A program stays on its
multiprocessor and walks through the tiles, loading the next tile's operands while it writes this one's logits.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..hopper import async_load, descriptor, free_barriers, new_barriers, new_stages, wait_for_stage
from ..launch_config import LaunchConfig
from ..launcher import launch
from .activations import OFFSET, SCALE, STATS
from .weights import Int8Head

# Two programs share a multiprocessor if their stages take no more than this.
HALF_OF_SHARED_MEMORY = 100 * 1024


@gluon.jit
def _request(step: gl.tensor, ring: gl.tuple, STEPS: gl.constexpr, BLOCK_M: gl.constexpr) -> None:
    """Start to load the operands of this program's ``step``, counted over all of its tiles."""
    sources, stages, barriers, token_tiles, tiles = ring
    BLOCK_N: gl.constexpr = stages[0].shape[1]
    stage, k = step % barriers.shape[0], step % STEPS * 128
    tile = gl.program_id(0) + step // STEPS * gl.num_programs(0)
    barrier, wanted = barriers.index(stage), tile < tiles
    mbarrier.expect(barrier, (BLOCK_N + 2 * BLOCK_M) * 128, pred=wanted)
    async_load(sources[0], [tile // token_tiles * BLOCK_N, k], barrier, stages[0].index(stage), wanted)
    plane = tile % token_tiles * 2 * BLOCK_M
    for part in gl.static_range(1, len(sources)):
        async_load(sources[part], [plane, k], barrier, stages[part].index(stage), wanted)
        plane += stages[part].shape[1]


@gluon.jit
def _zeros(OUTPUTS: gl.constexpr, PLANES: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = min(PLANES, 128)  # Triton has no integer wgmma of width 256
    return gl.zeros(
        (OUTPUTS, PLANES), gl.int32, gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, WIDTH, 32])
    )


@gluon.jit
def _store(
    sums: gl.tensor,
    scales: gl.tensor,
    stats: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    outputs: gl.tensor,
    first_token: gl.tensor,
    first_output: gl.tensor,
) -> None:
    N: gl.constexpr = sums.shape[0]
    M: gl.constexpr = sums.shape[1] // 2
    high, low = gl.split(sums.reshape(N, M, 2))
    logits = high.to(gl.float32) * 254 + low.to(gl.float32)
    output = gl.minimum(first_output + gl.arange(0, N, gl.SliceLayout(1, logits.type.layout)), outputs - 1)
    token = gl.minimum(first_token + gl.arange(0, M, gl.SliceLayout(0, logits.type.layout)), tokens - 1)
    logits *= gl.load(scales + output)[:, None]
    logits *= gl.load(stats + STATS * token + SCALE)[None, :]
    logits += gl.load(stats + STATS * token + OFFSET)[None, :]
    if bias is not None:
        logits += gl.load(bias + output).to(gl.float32)[:, None]

    if out.dtype.element_ty != gl.float32:  # fp32 fills whole sectors as it is, and shared memory has no room for it
        ROWS: gl.constexpr = gl.BlockedLayout([8, 1], [N // 8, 256 // N], [1, gl.num_warps()], [0, 1])
        logits = gl.convert_layout(logits.to(out.dtype.element_ty), ROWS)
    output = first_output + gl.arange(0, N, gl.SliceLayout(1, logits.type.layout))[:, None]
    token = first_token + gl.arange(0, M, gl.SliceLayout(0, logits.type.layout))[None, :]
    gl.store(out + token.to(gl.int64) * outputs + output, logits, mask=(token < tokens) & (output < outputs))


@gluon.jit(do_not_specialize=["tokens"])
def _persistent_product(
    scales: gl.tensor,
    stats: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    values: tma.tensor_descriptor,
    planes: tma.tensor_descriptor,
    more_planes: tma.tensor_descriptor,  # for the rest of a tile that is not a power of two, or None
    tokens: gl.tensor,
    outputs: gl.tensor,
    STEPS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    sources: gl.tuple = values, planes
    if more_planes is not None:
        sources += (more_planes,)
    stages: gl.tuple = ()
    for part in gl.static_range(len(sources)):
        stages += (new_stages(sources[part], STAGES),)
    barriers, token_tiles = new_barriers(STAGES), gl.cdiv(tokens, BLOCK_M)
    tiles = token_tiles * gl.cdiv(outputs, BLOCK_N)
    ring = sources, stages, barriers, token_tiles, tiles
    release_next_kernel()
    wait_for_previous_kernel()
    for first in gl.static_range(STAGES - 1):
        _request(gl.to_tensor(first), ring, STEPS, BLOCK_M)

    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        sums: gl.tuple = ()
        for part in gl.static_range(1, len(sources)):
            sums += (warpgroup_mma_init(_zeros(BLOCK_N, stages[part].shape[1])),)
        for _ in range(STEPS):
            wait_for_stage(barriers, step)
            issued: gl.tuple = ()
            for part in gl.static_range(1, len(sources)):
                left, right = stages[0].index(step % STAGES), stages[part].index(step % STAGES).permute((1, 0))
                issued += (warpgroup_mma(left, right, sums[part - 1], is_async=True),)
            sums = ()
            for part in gl.static_range(len(issued)):
                sums += (warpgroup_mma_init(warpgroup_mma_wait(len(issued), deps=(issued[part],))),)
            tl.debug_barrier()  # every warp has finished with the step before
            _request(step + STAGES - 1, ring, STEPS, BLOCK_M)
            step += 1
        first_token = tile % token_tiles * BLOCK_M
        for part in gl.static_range(len(sums)):
            done = warpgroup_mma_wait(0, deps=(sums[part],))
            _store(done, scales, stats, bias, out, tokens, outputs, first_token, tile // token_tiles * BLOCK_N)
            first_token += done.shape[1] // 2
    free_barriers(barriers)


def multiply(
    planes: torch.Tensor,
    stats: torch.Tensor,
    head: Int8Head,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    config: LaunchConfig,
) -> None:
    """``block_m`` is a power of two, or the sum of two."""
    tokens, outputs = out.shape
    main = 1 << config.block_m.bit_length() - 1
    occupancy = 1 + ((config.block_n + 2 * config.block_m) * 128 * config.num_stages <= HALF_OF_SHARED_MEMORY)
    tiles = -(-tokens // config.block_m) * -(-outputs // config.block_n)
    rest = descriptor(planes, 2 * (config.block_m - main)) if config.block_m > main else None
    launch(
        _persistent_product,
        (min(tiles, occupancy * gpu_of(out.device).multiprocessors), 1, 1),
        (head.scales, stats, bias, out),
        (descriptor(head.values, config.block_n), descriptor(planes, 2 * main), rest, tokens),
        (outputs, -(-head.padded // 128), config.block_m, config.block_n, config.num_stages),
        num_warps=config.num_warps,
        launch_pdl=True,
    )
