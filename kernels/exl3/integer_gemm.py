"""A few rows times a mul1 trellis on the integer tensor cores, without decoding it. See ``strips``.

A mul1 weight is linear in the sum of its hash's four bytes. So the hash is a uint8 operand as it stands, against an
int8 activation that is repeated four times. The activations come in the two planes of ``planes``.

The eight columns of an MMA are both planes of four rows. The warps of a program take turns along the inputs.
"""

import triton
import triton.language as tl

from ..device import release_next_kernel, wait_for_previous_kernel
from .planes import LOW_STEPS, RECORD_WORDS
from .strips import add_warps, row_block, rows_in, stack, states_of, with_previous_word
from .trellis import member_of
from .warp import keep_order, load_words, mma_u8_s8, pick_bytes


@triton.jit
def _hashes(words: tl.tuple, lane: tl.tensor) -> tl.tuple:
    states = states_of(with_previous_word(words, lane), 8 % len(words) > 0)
    hashes: tl.tuple = ()
    for index in tl.static_range(32):
        hashes += (states[index] * 0x83DCD12D,)
    return hashes


@triton.jit
def _repeated(words: tl.tuple) -> tl.tuple:
    """Each byte four times in a word of its own."""
    result: tl.tuple = ()
    for index in tl.static_range(4 * len(words)):
        result += (pick_bytes(words[index // 4], words[index // 4], index % 4 * 0x1111),)
    return result


@triton.jit
def _multiply_strips(hashes: tl.tuple, inputs: tl.tuple, sums: tl.tuple) -> tl.tuple:
    for j in tl.static_range(32):
        if j & 5 == 0:
            a = hashes[j], hashes[j + 4], hashes[j + 1], hashes[j + 5]
            sums = mma_u8_s8(a, (inputs[j % 8 * 4 + j // 8 * 2], inputs[j % 8 * 4 + j // 8 * 2 + 1]), sums)
    return sums


@triton.jit
def _load_records(planes: tl.tuple, scales: tl.tuple, block: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """For each four rows: a plane's inputs in both halves of a block, then a row's scale and offset."""
    result: tl.tuple = ()
    for group in tl.static_range(len(planes)):
        plane = planes[group] + block * RECORD_WORDS
        scale = load_words(scales[group] + block * RECORD_WORDS, wanted, 2, False)
        result += (load_words(plane, wanted, 4, False), load_words(plane + 16, wanted, 4, False), scale)
    return result


@triton.jit(do_not_specialize=["rows"])
def integer_gemm(
    records: tl.tensor,
    trellis: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first_output: tl.tensor,
    run_outputs: tl.tensor,
    starts: tl.tuple,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = BLOCK_N // 16
    GROUPS: tl.constexpr = BLOCK_M // 4
    TILE_WORDS: tl.constexpr = 8 * BITS
    thread = tl.arange(0, 32 * WARPS)
    lane = thread % 32
    split, splits, all_blocks = tl.program_id(1), tl.num_programs(1), inputs // 128
    start, stop = all_blocks * split // splits, all_blocks * (split + 1) // splits
    column = first_output + tl.program_id(0) * BLOCK_N
    row_words = run_outputs // 16 * TILE_WORDS  # from one input tile to the next
    turn_words = (8 * WARPS) * row_words.to(tl.int64)
    expert, first, count = row_block(places, blocks, rows, BLOCK_M)
    if count <= 0:
        wait_for_previous_kernel()
        return

    block = start + thread // 32
    words = trellis.to(tl.pointer_type(tl.uint32)) + (expert * (inputs // 16) + 8 * block + lane % 4) * row_words
    words += tl.program_id(0) * (TILES * TILE_WORDS) + lane // 4 * BITS
    strips: tl.tuple = ()
    for index in tl.static_range(2 * TILES):
        strips += (
            load_words(words + index // TILES * 4 * row_words + index % TILES * TILE_WORDS, block < stop, BITS, True),
        )

    records = records.to(tl.pointer_type(tl.uint32))
    records += member_of(column, starts).to(tl.int64) * rows * all_blocks * RECORD_WORDS
    planes: tl.tuple = ()
    scales: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        operand, result = (
            rows_in(4 * group + lane // 8, first, count, order),
            rows_in(4 * group + lane % 4, first, count, order),
        )
        planes += (records + operand * all_blocks * RECORD_WORDS + lane // 4 % 2 * 32 + lane % 4 * 4,)
        scales += (records + result * all_blocks * RECORD_WORDS + 64,)
    wait_for_previous_kernel()
    x = _load_records(planes, scales, block, block < stop)
    zero = tl.zeros((32 * WARPS,), tl.int32)
    totals: tl.tuple = ()  # by group, tile and half of the tile
    for _ in tl.static_range(2 * TILES * GROUPS):
        totals += (zero.to(tl.float32),)

    for _ in range(start, stop, WARPS):
        more = block + WARPS < stop
        words += turn_words
        # Each sum starts at the offset, which centers the hashes. That also keeps both planes' total within int32.
        sums: tl.tuple = ()
        for index in tl.static_range(TILES * GROUPS):
            offset = x[index % GROUPS * 3 + 2][1].to(tl.int32, bitcast=True)
            sums += ((zero, offset, zero, offset),)
        next_strips: tl.tuple = ()
        for half in tl.static_range(2):
            operands: tl.tuple = ()
            for group in tl.static_range(GROUPS):
                operands += (_repeated(x[3 * group + half]),)
            if half == 0:
                next_x = _load_records(planes, scales, block + WARPS, more)
            next_sums: tl.tuple = ()
            for tile in tl.static_range(TILES):
                hashes = _hashes(strips[half * TILES + tile], lane)
                for group in tl.static_range(GROUPS):
                    next_sums += (_multiply_strips(hashes, operands[group], sums[tile * GROUPS + group]),)
                next_strips += (load_words(words + half * 4 * row_words + tile * TILE_WORDS, more, BITS, True),)
            sums = next_sums
            if half == 0:
                keep_order(lane)
        next_totals: tl.tuple = ()
        for group in tl.static_range(GROUPS):
            scale = tl.where(block < stop, x[3 * group + 2][0].to(tl.float32, bitcast=True), 0.0)
            for index in tl.static_range(2 * TILES):
                own = sums[index // 2 * GROUPS + group]
                exact = own[index % 2 * 2] * LOW_STEPS + own[index % 2 * 2 + 1]
                next_totals += (totals[group * 2 * TILES + index] + exact.to(tl.float32) * scale,)
        strips, x, totals, block = next_strips, next_x, next_totals, block + WARPS
    release_next_kernel()

    # Axes: group, half of a tile, warp, strip, row.
    total = stack(totals).reshape(GROUPS, 2 * TILES, WARPS, 8, 4).permute(0, 4, 1, 3, 2)
    slot = tl.arange(0, BLOCK_M)[:, None]
    target = partials + (split * rows + rows_in(slot, first, count, order)) * outputs + column
    tl.store(target + tl.arange(0, BLOCK_N)[None, :], add_warps(total, BLOCK_M, BLOCK_N), mask=slot < count)
