"""Dozens to a thousand rows times a trellis, in Gluon, for Hopper's TMA and wgmma.

Each warp decodes strips (see ``strips``) into the left operand's registers while its last product is in flight, which
Triton would wait for. The activations come through shared memory, in ``operand_order`` with a fragment width of 2.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..device import release_next_kernel, wait_for_previous_kernel
from ..hopper import async_load, descriptor, free_barriers, new_barriers, new_stages, wait_for_stage
from ..launch_config import LaunchConfig
from ..launcher import launch
from .format import TILE
from .packed import Packed
from .strips import mul1_pair, states_of, with_previous_word
from .trellis import halves_of, member_of
from .warp import load_words

# The sums of both words' fp16 halves, side by side. Each is rounded once.
ADD_HALVES = gl.constexpr("""{ .reg .b32 t, low, high; mov.b32 low, 0x00003C00; mov.b32 high, 0x3C000000;
prmt.b32 t, $1, $2, 0x5432; fma.rn.f16x2 t, $1, low, t; fma.rn.f16x2 $0, $2, high, t; }""")


@gluon.jit
def _decode(words: gl.tuple, lane: gl.tensor, CODEBOOK: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """Qᵀ for 64 inputs, and 16 outputs of each warp."""
    WARPS: gl.constexpr = gl.num_warps()
    states = states_of(with_previous_word(words, lane), False)
    values: gl.tuple = ()
    for j in gl.static_range(0, 32, 2):
        if CODEBOOK == "mul1":
            pair = mul1_pair(states[j], states[j + 1], False)
        else:
            terms = halves_of(states[j], CODEBOOK, True), halves_of(states[j + 1], CODEBOOK, True)
            pair = gl.inline_asm_elementwise(ADD_HALVES, "=r,r,r", terms, gl.uint32, True, 1)
        values += gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.float16, gl.float16), True, 1
        )
    for _ in gl.static_range(5):
        joined: gl.tuple = ()
        for index in gl.static_range(len(values) // 2):
            joined += (gl.join(values[index], values[index + len(values) // 2]),)
        values = joined
    # Axes: warp, strip, input tile, then the state's p, h, q and i.
    q = values[0].reshape(WARPS, 8, 4, 4, 2, 2, 2).permute(0, 4, 1, 5, 3, 2, 6).reshape(16 * WARPS, 64)
    return gl.convert_layout(q, OPERAND, assert_trivial=True)


@gluon.jit
def _request(step: gl.tensor, ring: gl.tuple) -> None:
    x, stages, barriers, row, start, steps = ring
    barrier, wanted = barriers.index(step % stages.shape[0]), step < steps
    mbarrier.expect(barrier, stages.shape[1] * 256, pred=wanted)
    async_load(x, [row, (start + step) * 128], barrier, stages.index(step % stages.shape[0]), wanted)


@gluon.jit
def _butterfly(x: gl.tensor, BIT: gl.constexpr, ACROSS_LANES: gl.constexpr) -> gl.tensor:
    pairs = x.reshape(x.numel >> (BIT + 1), 2, 1 << BIT)
    if ACROSS_LANES:
        keep = gl.arange(0, 2, gl.SliceLayout(1, gl.SliceLayout(0, pairs.type.layout)))[:, None][None, :, :] * -2.0
        result = gl.sum(pairs, 1)[:, None, :] + keep * pairs
    else:
        first, second = gl.split(pairs.permute(0, 2, 1))
        result = gl.join(first + second, first - second).permute(0, 2, 1)
    return gl.convert_layout(result.reshape(x.shape), x.type.layout, assert_trivial=True)


@gluon.jit
def _rotate_out(
    total: gl.tensor,
    svh: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    first_row: gl.tensor,
    rows: gl.tensor,
    outputs: gl.tensor,
    column: gl.tensor,
) -> None:
    """``rotations.rotate_out`` for [128 outputs, rows]. Four lanes hold a row, so only two butterflies shuffle."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
    x = gl.convert_layout(total.permute(1, 0), LAYOUT)
    for bit in gl.static_range(7):
        x = _butterfly(x, bit, bit >= 3 and bit < 5)
    row = first_row + gl.arange(0, x.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = column + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    x *= (gl.load(svh + output).to(gl.float32) * 0.08838834764831845)[None, :]
    if bias is not None:
        x += gl.load(bias + output).to(gl.float32)[None, :]
    gl.store(out + row.to(gl.int64) * outputs + output[None, :], x.to(out.dtype.element_ty), mask=row < rows)


@gluon.jit(do_not_specialize=["rows"])
def _wgmma_gemm(
    trellis: gl.tensor,
    svh: gl.tensor,  # with None, ``out`` gets partial sums
    bias: gl.tensor,
    out: gl.tensor,
    x: tma.tensor_descriptor,
    rows: gl.tensor,
    inputs: gl.tensor,
    outputs: gl.tensor,
    first_output: gl.tensor,
    run_outputs: gl.tensor,
    starts: gl.tuple,
    BITS: gl.constexpr,
    CODEBOOK: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = BLOCK_N // (16 * WARPS)
    TILE_WORDS: gl.constexpr = WARPS * 8 * BITS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_M, 16])
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    lane = thread % 32
    split, splits = gl.program_id(2), gl.num_programs(2)
    start = inputs // 128 * split // splits
    steps = inputs // 128 * (split + 1) // splits - start
    first_row, column = gl.program_id(0) * BLOCK_M, first_output + gl.program_id(1) * BLOCK_N
    row_words = (run_outputs // 16 * (8 * BITS)).to(gl.int64)  # from one input tile to the next
    words = trellis.to(gl.pointer_type(gl.uint32)) + (8 * start + lane % 4) * row_words
    words += (gl.program_id(1) * (BLOCK_N // 2) + thread // 4) * BITS
    strips: gl.tuple = ()  # by input tile and output tile
    for index in gl.static_range(2 * TILES):
        strips += (
            load_words(words + index // TILES * 4 * row_words + index % TILES * TILE_WORDS, lane >= 0, BITS, True),
        )
    stages, barriers = new_stages(x, STAGES), new_barriers(STAGES)
    ring = x, stages, barriers, member_of(column, starts) * rows + first_row, start, steps
    wait_for_previous_kernel()
    if svh is not None:
        release_next_kernel()
    for first in gl.static_range(STAGES - 1):
        _request(gl.to_tensor(first), ring)

    sums: gl.tuple = ()
    for _ in gl.static_range(TILES):
        sums += (warpgroup_mma_init(gl.zeros((16 * WARPS, BLOCK_M), gl.float32, SUMS)),)
    for step in range(steps):
        words += 8 * row_words
        more = 0 * lane + step + 1 < steps
        next_strips: gl.tuple = ()
        for half in gl.static_range(2):
            next_sums: gl.tuple = ()
            for tile in gl.static_range(TILES):
                q = _decode(strips[half * TILES + tile], lane, CODEBOOK, gl.DotOperandLayout(0, SUMS, 2))
                next_strips += (load_words(words + half * 4 * row_words + tile * TILE_WORDS, more, BITS, True),)
                if half + tile == 0:
                    wait_for_stage(barriers, step)
                right = stages.index(step % STAGES).slice(64 * half, 64, dim=1).permute((1, 0))
                issued = warpgroup_mma(q, right, sums[tile], is_async=True)
                next_sums += (warpgroup_mma_init(warpgroup_mma_wait(1, deps=(issued,))),)
                if half + tile == 0:
                    tl.debug_barrier()  # every warp has finished with the step before
                    _request(step + STAGES - 1, ring)
            sums = next_sums
        strips = next_strips
    release_next_kernel()
    totals: gl.tuple = ()
    for tile in gl.static_range(TILES):
        totals += (warpgroup_mma_wait(0, deps=(sums[tile],)),)
    tl.debug_barrier()
    free_barriers(barriers)

    if svh is not None:
        _rotate_out(totals[0], svh, bias, out, first_row, rows, outputs, column)
    else:
        row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, SUMS))[None, :]
        output = column + gl.arange(0, 16 * WARPS, gl.SliceLayout(1, SUMS))[:, None]
        target = out + (split * rows + row).to(gl.int64) * outputs + output
        for tile in gl.static_range(TILES):
            gl.store(target + 16 * WARPS * tile, totals[tile], mask=row < rows)


def can_rotate_out(config: LaunchConfig) -> bool:
    """Whether one accumulator holds the whole sums of a Hadamard block."""
    return (config.split_k, config.block_n, config.num_warps) == (1, 128, 8)


def multiply(
    x: Tensor, weight: Packed, config: LaunchConfig, out: Tensor, rotate: bool = False, bias: Tensor | None = None
) -> None:
    """Write the partial sums to ``out``, or with ``rotate`` the layer's result. ``x`` is that of ``rotate_in``."""
    _, rows, inputs = x.shape
    source = descriptor(x.view(-1, inputs), config.block_m, spare_rows=config.block_m)
    for run in weight.runs:
        _, _, tiles, width = run.trellis.shape
        sizes = inputs, weight.outputs, run.column, tiles * TILE, weight.starts
        launch(
            _wgmma_gemm,
            (-(-rows // config.block_m), tiles * TILE // config.block_n, config.split_k),
            (run.aligned_trellis, weight.svh if rotate else None, bias, out),
            (source, rows),
            (*sizes, width // TILE, run.codebook, config.block_m, config.block_n, config.num_stages),
            num_warps=config.num_warps,
            launch_pdl=config.pdl,
        )
