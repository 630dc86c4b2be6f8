"""A few rows times a mul1 trellis on the integer tensor cores, without decoding it. Only a tuning table selects it.

A mul1 weight is linear in the sum of its hash's four bytes. So the hash is a uint8 operand as it stands, against an
int8 activation that is repeated four times. The activations come in the two planes of ``planes``.

The kernel is written thread by thread (see ``warp``). Lane 4·g + t takes strip g (see ``trellis``) of the input tiles t
and t + 4 of a block of 128 inputs. The eight columns of an MMA are both planes of four rows. The warps of a program
take turns along the inputs, and each loads its next block into the registers that this one frees.
"""

import triton
import triton.language as tl

from ..device import release_next_kernel, wait_for_previous_kernel
from .planes import LOW_STEPS, RECORD_WORDS
from .trellis import member_of
from .warp import funnel_shift, load_words, mma_u8_s8, pick_bytes, shuffle


@triton.jit
def _hashes(words: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """Of the 32 states of a strip, which has a word for each bit of the rate."""
    BITS: tl.constexpr = len(words)
    words = (shuffle(words[BITS - 1], (lane + 28) % 32),) + words  # noqa: RUF005 (Triton has no unpacking)
    states: tl.tuple = ()
    hashes: tl.tuple = ()
    for end in tl.static_range(BITS, 33 * BITS, BITS):
        low, high = words[(end + 31) // 32], words[(end - 1) // 32]
        window = funnel_shift(low, high, -end % 8)  # states whole bytes apart share it
        if -end % 32 < 8:
            state = window & 0xFFFF
        elif -end % 32 < 16:
            state = pick_bytes(window, window & 0, 0x4421)
        elif -end % 32 < 24:
            state = window >> 16
        elif 8 % BITS == 0 and end > 8:  # the state one byte earlier has the upper byte, and zeros
            state = pick_bytes(window, states[(end - 8) // BITS - 1], 0x7743)
        else:
            state = funnel_shift(low, high, -end % 32) & 0xFFFF
        states += (state,)
        hashes += (state * 0x83DCD12D,)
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
    """State 8·p + 4·h + 2·q + i of a strip is input 8·q + 2·p + i of its output h."""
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
        scale = load_words(scales[group] + block * RECORD_WORDS, wanted, 2)
        result += (load_words(plane, wanted, 4), load_words(plane + 16, wanted, 4), scale)
    return result


@triton.jit
def _stack(values: tl.tuple) -> tl.tensor:
    """[threads, len(values)]."""
    for _ in tl.static_range(4):
        if len(values) > 1:
            joined: tl.tuple = ()
            for index in tl.static_range(len(values) // 2):
                joined += (tl.join(values[index], values[index + len(values) // 2]),)
            values = joined
    return values[0].reshape(values[0].shape[0], values[0].numel // values[0].shape[0])


@triton.jit
def _rows(slot: tl.tensor, first: tl.tensor, count: tl.tensor, order: tl.tensor) -> tl.tensor:
    """Slots beyond the last row repeat it."""
    row = first + tl.minimum(slot, count - 1)
    if order is not None:
        row = tl.load(order + row)
    return row.to(tl.int64)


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
    words = trellis.to(tl.pointer_type(tl.uint32)) + tl.program_id(0) * (TILES * TILE_WORDS)
    if blocks is None:
        first = tl.program_id(2) * BLOCK_M
        count = rows - first
    else:
        wait_for_previous_kernel()
        blocks += 4 * tl.program_id(2)
        expert, first, count = tl.load(blocks), tl.load(blocks + 1), tl.load(blocks + 2)
        if count == 0:
            return
        if places is not None:
            expert = tl.load(places + expert)
            if expert < 0:
                return
        words += expert.to(tl.int64) * (inputs // 16) * row_words

    block = start + thread // 32
    words += (8 * block + lane % 4).to(tl.int64) * row_words + lane // 4 * BITS
    strips: tl.tuple = ()
    for index in tl.static_range(2 * TILES):
        strips += (load_words(words + index // TILES * 4 * row_words + index % TILES * TILE_WORDS, block < stop, BITS),)
    wait_for_previous_kernel()
    release_next_kernel()

    records = records.to(tl.pointer_type(tl.uint32))
    records += member_of(column, starts).to(tl.int64) * rows * all_blocks * RECORD_WORDS
    planes: tl.tuple = ()
    scales: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        operand, result = (
            _rows(4 * group + lane // 8, first, count, order),
            _rows(4 * group + lane % 4, first, count, order),
        )
        planes += (records + operand * all_blocks * RECORD_WORDS + lane // 4 % 2 * 32 + lane % 4 * 4,)
        scales += (records + result * all_blocks * RECORD_WORDS + 64,)
    x = _load_records(planes, scales, block, block < stop)
    zero = tl.zeros((32 * WARPS,), tl.int32)
    totals: tl.tuple = ()  # by group, tile and half of the tile
    for _ in tl.static_range(2 * TILES * GROUPS):
        totals += (zero.to(tl.float32),)

    for _ in range(start, stop, WARPS):
        more = block + WARPS < stop
        words += (8 * WARPS) * row_words.to(tl.int64)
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
            if half == 1:
                next_x = _load_records(planes, scales, block + WARPS, more)
            next_sums: tl.tuple = ()
            for tile in tl.static_range(TILES):
                hashes = _hashes(strips[half * TILES + tile], lane)
                for group in tl.static_range(GROUPS):
                    next_sums += (_multiply_strips(hashes, operands[group], sums[tile * GROUPS + group]),)
                next_strips += (load_words(words + half * 4 * row_words + tile * TILE_WORDS, more, BITS),)
            sums = next_sums
        next_totals: tl.tuple = ()
        for group in tl.static_range(GROUPS):
            scale = tl.where(block < stop, x[3 * group + 2][0].to(tl.float32, bitcast=True), 0.0)
            for index in tl.static_range(2 * TILES):
                own = sums[index // 2 * GROUPS + group]
                exact = own[index % 2 * 2] * LOW_STEPS + own[index % 2 * 2 + 1]
                next_totals += (totals[group * 2 * TILES + index] + exact.to(tl.float32) * scale,)
        strips, x, totals, block = next_strips, next_x, next_totals, block + WARPS

    for group in tl.static_range(GROUPS):
        total = tl.sum(_stack(totals[group * 2 * TILES : (group + 1) * 2 * TILES]).reshape(WARPS, 8, 4, 2 * TILES), 0)
        slot = 4 * group + tl.arange(0, 4)[:, None]
        target = partials + (split * rows + _rows(slot, first, count, order)) * outputs + column
        tl.store(target + tl.arange(0, BLOCK_N)[None, :], total.permute(1, 2, 0).reshape(4, BLOCK_N), mask=slot < count)
