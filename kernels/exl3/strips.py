"""What the products that are written thread by thread (see ``warp``) have in common. They take whole bit rates.

A warp takes 128 inputs in each turn. Lane 4·g + t holds strip g (see ``trellis``) of the input tiles t and t + 4, and
loads its next strips into the registers that these free. The weights never pass through shared memory.

Decoding is bound by two pipes, each of which takes a warp's instruction every other cycle: one shifts, masks and
permutes bytes, and the other multiplies. So some work here goes to the pipe that a codebook leaves idle.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..device import INTERPRETED
from .trellis import values_of
from .warp import funnel_shift, multiply_add, pick_bytes, shuffle


def _mul1_pair_ptx(second_sum: str) -> str:
    """As in ``trellis.values_of``. Hopper adds bytes in either pipe; later GPUs emulate vabsdiff4."""
    return f"""{{ .reg .b32 a, b, zero, scale, offset; mov.b32 b, 0x6400; mov.b32 zero, 0;
    dp4a.u32.u32 a, $1, 0x01010101, b; {second_sum}
    prmt.b32 a, a, b, 0x5410; mov.b32 scale, 0x1EEE1EEE; mov.b32 offset, 0xC931C931;
    fma.rn.f16x2 $0, a, scale, offset; }}"""


ONE_PIPE = tl.constexpr(_mul1_pair_ptx("dp4a.u32.u32 b, $2, 0x01010101, b;"))
BOTH_PIPES = tl.constexpr(_mul1_pair_ptx("vabsdiff4.u32.u32.u32.add b, $2, zero, b;"))


@triton.jit
def with_previous_word(words: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """A strip has a word for each bit of the rate, and its first states begin in the strip before it."""
    return (shuffle(words[len(words) - 1], (lane + 28) % 32),) + words  # noqa: RUF005 (Triton has no unpacking)


@triton.jit
def states_of(words: tl.tuple, MULTIPLY: tl.constexpr) -> tl.tuple:
    """From ``with_previous_word``. State 8·p + 4·h + 2·q + i is input 8·q + 2·p + i of the strip's output h.

    With MULTIPLY, multiplications take the place of some masks.
    """
    BITS: tl.constexpr = len(words) - 1
    states: tl.tuple = ()
    for end in tl.static_range(BITS, 33 * BITS, BITS):
        low, high = words[(end + 31) // 32], words[(end - 1) // 32]
        window = funnel_shift(low, high, -end % 8)  # states whole bytes apart share it
        if MULTIPLY and 8 % BITS and -end % 8 and -end % 32 < 16:
            state = multiply_add(low, 1 << 16 - -end % 32, low & 0) >> 16
        elif MULTIPLY and 8 % BITS == 0 and -end % 32 < 8:  # the upper half is another state
            state = multiply_add(window >> 16, 0xFFFF0000, window)
        elif -end % 32 < 8:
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
    return states


@triton.jit
def mul1_pair(first: tl.tensor, second: tl.tensor, SHARE_PIPES: tl.constexpr) -> tl.tensor:
    """The fp16 weights of two states, in one word."""
    if INTERPRETED:
        low = values_of(first, "mul1", False, False).to(tl.uint16, bitcast=True).to(tl.uint32)
        pair = low | values_of(second, "mul1", False, False).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
    else:
        PTX: tl.constexpr = BOTH_PIPES if SHARE_PIPES and not cuda_capability_geq(10) else ONE_PIPE
        pair = tl.inline_asm_elementwise(PTX, "=r,r,r", [first * 0x83DCD12D, second * 0x83DCD12D], tl.uint32, True, 1)
    return pair


@triton.jit
def row_block(
    places: tl.tensor, blocks: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert in the trellis, its first row, and how many rows follow. With none, it has no work.

    It need not wait for the previous kernel, which lets this one start only once the routes are written.
    """
    if blocks is None:
        first = tl.program_id(2) * BLOCK_M
        expert, count = first * 0, rows - first
    else:
        blocks += 4 * tl.program_id(2)
        expert, first, count = tl.load(blocks), tl.load(blocks + 1), tl.load(blocks + 2)
        if places is not None:
            expert = tl.load(places + expert)
            count = tl.where(expert < 0, 0, count)
    return expert.to(tl.int64), first, count


@triton.jit
def rows_in(slot: tl.tensor, first: tl.tensor, count: tl.tensor, order: tl.tensor) -> tl.tensor:
    """Slots beyond the last row repeat it."""
    row = first + tl.minimum(slot, count - 1)
    if order is not None:
        row = tl.load(order + row)
    return row.to(tl.int64)


@triton.jit
def stack(values: tl.tuple) -> tl.tensor:
    """[len(values), threads]. With the threads on the last axis, Triton moves nothing between them."""
    THREADS: tl.constexpr = values[0].shape[0]
    for _ in tl.static_range(8):
        if len(values) > 1:
            joined: tl.tuple = ()
            for index in tl.static_range(len(values) // 2):
                pair = tl.join(values[2 * index], values[2 * index + 1]).T
                joined += (pair.reshape(pair.numel),)
            values = joined
    return values[0].reshape(values[0].numel // THREADS, THREADS)


@triton.jit
def add_warps(sums: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Add up the last axis, to [ROWS, OUTPUTS]. tl.sum is slower, because it shuffles every element."""
    flat = sums.reshape(sums.numel)
    for _ in tl.static_range(5):
        if flat.shape[0] > ROWS * OUTPUTS:
            left, right = tl.split(flat.reshape(flat.shape[0] // 2, 2))
            flat = left + right
    return flat.reshape(ROWS, OUTPUTS)
