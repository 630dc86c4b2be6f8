"""Up to a few dozen rows times a trellis that is decoded in the operands of ``mma.sync``. See ``strips``.

Of a program's warps, K_WARPS take turns along the inputs. The others divide the outputs, and share activations in L1.
"""

import triton
import triton.language as tl

from ..device import INTERPRETED, release_next_kernel, wait_for_previous_kernel
from .strips import add_warps, mul1_pair, row_block, rows_in, stack, states_of, with_previous_word
from .trellis import halves_of, member_of
from .warp import keep_order, load_words, mma_fp16, pick_bytes


@triton.jit
def store_fragments(out: tl.tensor, row: tl.tensor, inputs: tl.tensor, x: tl.tensor, valid: tl.tensor) -> None:
    """Write fp32 [rows, 128] as fp16 block ``program_id(1)``, so that a warp's load is 512 contiguous bytes.

    The axes are: groups of eight rows, 64 inputs, p // 2, the row in its group, the input tile, p % 2, q and i.
    """
    ROWS: tl.constexpr = x.shape[0]
    x = x.to(tl.float16).reshape(ROWS, 2, 4, 2, 2, 2, 2).permute(0, 1, 4, 2, 5, 3, 6).reshape(ROWS, 128)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    out = out.to(tl.pointer_type(tl.float16)) + (row // 8 * 8 * inputs + row % 8 * 32)
    tl.store(out + (column // 32 * 256 + column % 32), x, mask=valid)


@triton.jit
def _weights(words: tl.tuple, HALF: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tuple:
    """The left operands for half of a strip. The tensor cores add the two fp16 terms of a 3inst or mcg weight."""
    states = states_of(words, CODEBOOK != "mul1")
    operands: tl.tuple = ()
    for j in tl.static_range(16 * HALF, 16 * HALF + 16, 8 if CODEBOOK == "mul1" else 2):
        if j & 4 == 0:
            a: tl.tuple = ()
            for index in tl.static_range(4):
                if CODEBOOK == "mul1":
                    pair = states[j + index % 2 * 4 + index // 2 * 2], states[j + index % 2 * 4 + index // 2 * 2 + 1]
                    a += (mul1_pair(pair[0], pair[1], 8 % (len(words) - 1) == 0),)
                else:
                    a += (halves_of(states[j + index % 2 * 4 + index // 2], CODEBOOK, not INTERPRETED),)
            operands += (a,)
    return operands


@triton.jit
def _inputs(words: tl.tuple, CODEBOOK: tl.constexpr) -> tl.tuple:
    """The right operands that go with those."""
    if CODEBOOK == "mul1":
        operands: tl.tuple = (words[0], words[1]), (words[2], words[3])
    else:
        operands = ()
        for index in tl.static_range(4):
            word = words[index]
            operands += ((pick_bytes(word, word, 0x1010), pick_bytes(word, word, 0x3232)),)
    return operands


@triton.jit
def _multiply(weights: tl.tuple, inputs: tl.tuple, sums: tl.tuple) -> tl.tuple:
    """One tile's sums for each eight rows."""
    for index in tl.static_range(len(weights)):
        next_sums: tl.tuple = ()
        for group in tl.static_range(len(inputs)):
            next_sums += (mma_fp16(weights[index], inputs[group][index], sums[group]),)
        sums = next_sums
    return sums


@triton.jit
def _load_inputs(x: tl.tuple, offset: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    loaded: tl.tuple = ()
    for group in tl.static_range(len(x)):
        loaded += (load_words(x[group] + offset, wanted, 4, False),)
    return loaded


@triton.jit(do_not_specialize=["rows"])
def decode_gemm(
    activations: tl.tensor,
    trellis: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,  # a multiple of 128 · K_WARPS
    outputs: tl.tensor,
    first_output: tl.tensor,
    run_outputs: tl.tensor,
    starts: tl.tuple,
    BITS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    K_WARPS: tl.constexpr,
) -> None:
    N_WARPS: tl.constexpr = WARPS // K_WARPS
    TILES: tl.constexpr = BLOCK_N // 16 // N_WARPS
    GROUPS: tl.constexpr = BLOCK_M // 8
    TILE_WORDS: tl.constexpr = 8 * BITS
    thread = tl.arange(0, 32 * WARPS)
    lane, warp, always = thread % 32, thread // 32, thread >= 0
    split, splits, turns = tl.program_id(1), tl.num_programs(1), inputs // (128 * K_WARPS)
    start, stop = turns * split // splits, turns * (split + 1) // splits
    column = first_output + tl.program_id(0) * BLOCK_N
    row_words = run_outputs // 16 * TILE_WORDS  # from one input tile to the next
    expert, first, count = row_block(places, blocks, rows, BLOCK_M)
    if count <= 0:
        wait_for_previous_kernel()
        return

    block = start * K_WARPS + warp // N_WARPS
    words = trellis.to(tl.pointer_type(tl.uint32)) + (expert * (inputs // 16) + 8 * block + lane % 4) * row_words
    words += (tl.program_id(0) * N_WARPS + warp % N_WARPS) * (TILES * TILE_WORDS) + lane // 4 * BITS
    strips: tl.tuple = ()  # by input tile and output tile
    for index in tl.static_range(2 * TILES):
        strips += (load_words(words + index // TILES * 4 * row_words + index % TILES * TILE_WORDS, always, BITS, True),)
    activations = activations.to(tl.pointer_type(tl.uint32)) + (block * 512 + lane % 4 * 4)
    x: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        row = member_of(column, starts).to(tl.int64) * rows + rows_in(8 * group + lane // 4, first, count, order)
        x += (activations + (row // 8 * 4 * inputs + row % 8 * 16),)
    wait_for_previous_kernel()

    current, following = _load_inputs(x, 0, always), _load_inputs(x, 128, always)
    zero = tl.zeros((32 * WARPS,), tl.float32)
    zeros: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        zeros += ((zero, zero, zero, zero),)
    sums: tl.tuple = ()  # by tile and group
    for _ in tl.static_range(TILES):
        sums += (zeros,)

    for turn in range(start, stop):
        more = 0 * lane + turn + 1 < stop
        words += (8 * K_WARPS) * row_words.to(tl.int64)
        next_strips: tl.tuple = ()
        for quarter in tl.static_range(4):
            if quarter % 2 == 0:
                whole: tl.tuple = ()
                for tile in tl.static_range(TILES):
                    whole += (with_previous_word(strips[quarter // 2 * TILES + tile], lane),)
            operands: tl.tuple = ()
            for group in tl.static_range(GROUPS):
                operands += (_inputs(current[group], CODEBOOK),)
            next_sums: tl.tuple = ()
            for tile in tl.static_range(TILES):
                next_sums += (_multiply(_weights(whole[tile], quarter % 2, CODEBOOK), operands, sums[tile]),)
                if quarter % 2:
                    next_strips += (
                        load_words(words + quarter // 2 * 4 * row_words + tile * TILE_WORDS, more, BITS, True),
                    )
            if quarter == 2:
                next_x: tl.tuple = ()
                for group in tl.static_range(GROUPS):
                    next_x += (x[group] + K_WARPS * 512,)
                x = next_x
            loaded = _load_inputs(x, (quarter + 2) % 4 * 128, always if quarter < 2 else more)
            keep_order(lane)
            sums, current, following = next_sums, following, loaded
        strips = next_strips
    release_next_kernel()

    flat: tl.tuple = ()
    for index in tl.static_range(TILES * GROUPS):
        flat += sums[index // GROUPS][index % GROUPS]
    # Axes: tile, group, output half, row parity, the warp's turn and its outputs, strip, row pair.
    total = stack(flat).reshape(TILES, GROUPS, 2, 2, K_WARPS, N_WARPS, 8, 4).permute(1, 7, 3, 5, 0, 2, 6, 4)
    slot = tl.arange(0, BLOCK_M)[:, None]
    target = partials + (split * rows + rows_in(slot, first, count, order)) * outputs + column
    tl.store(target + tl.arange(0, BLOCK_N)[None, :], add_warps(total, BLOCK_M, BLOCK_N), mask=slot < count)
