"""Triton device functions that turn trellis words into a matrix operand without leaving registers.

States 32·s to 32·s + 31 of a tile, its *strip* s, are outputs s and s + 8 for all 16 inputs. A tensor-core thread
holds exactly two such outputs of the left operand. So each thread takes one whole strip, and every shift becomes a
constant; in return, each 64 inputs come out permuted, in ``operand_order``.

Triton keeps the decoding in the operand's layout only if all that it starts from is a load or a constant. One
``tl.arange`` or ``[:, None]`` on the way nearly triples the loop's instructions. The tests check the machine code.
"""

import triton
import triton.language as tl


@triton.jit
def operand_order(x: tl.tensor, FRAGMENT_WIDTH: tl.constexpr) -> tl.tensor:
    """Permute the last axis for an MMA fragment in which each thread holds FRAGMENT_WIDTH consecutive inputs."""
    return x.reshape(x.numel // 64, 4, 16 // FRAGMENT_WIDTH, FRAGMENT_WIDTH).permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def member_of(column: tl.tensor, starts: tl.tuple) -> tl.tensor:
    member = column * 0
    for index in tl.static_range(1, len(starts)):
        member += (column >= starts[index]).to(tl.int32)
    return member


@triton.jit
def strip_offsets(tile_columns: tl.tensor, WIDTH: tl.constexpr, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """For each strip of N outputs and K inputs, the word at which its tile starts. A tile is WIDTH int16 long.

    The result has one axis, because Triton lays a warp out badly over a load that it cannot prove contiguous.
    """
    tile = tl.arange(0, N * K // 32) // 8
    return (tile // (K // 16) + tile % (K // 16) * tile_columns) * (WIDTH // 2)


@triton.jit
def _load_words(tiles: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The word before each strip, then the strip's own: each [strips, 1]."""
    STRIPS: tl.constexpr = tiles.shape[0]
    RING: tl.constexpr = WIDTH // 2
    COUNT: tl.constexpr = (WIDTH + 15) // 16
    VECTOR: tl.constexpr = 4 if WIDTH % 64 == 0 else 2 if WIDTH % 32 == 0 else 1
    strip = tl.arange(0, STRIPS) % 8
    first = strip * WIDTH // 16 if WIDTH % 16 else strip * COUNT
    words: tl.tuple = (tl.load(tiles + (first + RING - 1) % RING).reshape(STRIPS, 1),)
    for start in tl.static_range(0, COUNT, VECTOR):
        if VECTOR == 1:
            words += (tl.load(tiles + first + start).reshape(STRIPS, 1),)
        else:
            vector = tl.load((tiles + first + start)[:, None] + tl.arange(0, VECTOR)[None, :])
            if VECTOR == 2:
                w0, w1 = tl.split(vector.reshape(STRIPS, 1, 2))
                words += (w0, w1)
            else:
                even, odd = tl.split(vector.reshape(STRIPS, 1, 2, 2))
                w0, w2 = tl.split(even)
                w1, w3 = tl.split(odd)
                words += (w0, w1, w2, w3)
    if WIDTH % 16:  # at a half-integer rate, odd strips start in the middle of a word
        # A load keeps the layout. Its addresses must differ, or Triton takes the values to be equal too.
        odd_strip = tl.load(tiles + first, mask=strip < 0, other=strip % 2).reshape(STRIPS, 1)
        shift = odd_strip * 16
        aligned: tl.tuple = ()
        for index in tl.static_range(COUNT):
            aligned += (words[index] << shift | (words[index + 1] >> 16) * odd_strip,)
        aligned += (words[COUNT] << shift,)
        words = aligned
    return words


@triton.jit
def _as_fp16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def halves_of(state: tl.tensor, CODEBOOK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """A word of two fp16 values, whose sum is the 3inst or mcg weight."""
    mixed = state * 0xCBAC1FED if CODEBOOK == "mcg" else state * 89226354 + 64248484
    if PTX:  # the compiler spends two instructions on an AND and an XOR that are both constants
        mixed = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x8FFF8FFF, 0x3B603B60, 0x6A;", "=r,r", [mixed], tl.uint32, is_pure=True, pack=1
        )
    else:
        mixed = mixed & 0x8FFF8FFF ^ 0x3B603B60
    return mixed


@triton.jit
def values_of(state: tl.tensor, CODEBOOK: tl.constexpr, PTX: tl.constexpr, SPLIT_HALVES: tl.constexpr) -> tl.tensor:
    if CODEBOOK == "mul1":
        mixed = state * 0x83DCD12D
        if PTX:  # 0x6400 + s is 1024 + s in fp16; 0x1EEE and 0xC931 are the scale and the offset
            value = tl.inline_asm_elementwise(
                """{ .reg .b32 a, b, scale, offset;
                dp4a.u32.u32 a, $1, 0x01010101, 0x6400; dp4a.u32.u32 b, $2, 0x01010101, 0x6400;
                prmt.b32 a, a, b, 0x5410; mov.b32 scale, 0x1EEE1EEE; mov.b32 offset, 0xC931C931;
                fma.rn.f16x2 $0, a, scale, offset; }""",
                "=r,r,r",
                [mixed],
                tl.float16,
                is_pure=True,
                pack=2,
            )
        else:
            pairs = (mixed & 0x00FF00FF) + (mixed >> 8 & 0x00FF00FF)
            total = (pairs & 0xFFFF) + (pairs >> 16) + 1024
            value = (total.to(tl.float32) * (887 / 131072) - 10.3828125).to(tl.float16)
    else:
        mixed = halves_of(state, CODEBOOK, PTX)
        low, high = _as_fp16(mixed), _as_fp16(mixed >> 16)
        value = tl.interleave(low, high) if SPLIT_HALVES else low + high
    return value


@triton.jit
def decode_strips(
    tiles: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CODEBOOK: tl.constexpr,
    FRAGMENT_WIDTH: tl.constexpr,
    PTX: tl.constexpr,
    SPLIT_HALVES: tl.constexpr = False,
) -> tl.tensor:
    """Qᵀ, fp16 [N, K] in ``operand_order``, from uint32 pointers laid out by ``strip_offsets``.

    3inst and mcg values are sums of two fp16 halves. With SPLIT_HALVES the result is [N, 2·K] and holds the
    halves side by side for the tensor cores to add, which takes a quarter fewer instructions.
    """
    N: tl.constexpr = tiles.shape[0] * 32 // K
    words = _load_words(tiles, WIDTH)
    count = tl.full((1,), 1, tl.int32)  # becomes 1 to 32
    for bit in tl.static_range(5):
        count = tl.join(count, count + (16 >> bit))
    end = count.reshape(1, 32) * WIDTH // 16
    high, low = words[0], words[1]
    for index in tl.static_range(1, (WIDTH + 15) // 16):
        high = tl.where(end > 32 * index, words[index], high)
        low = tl.where(end > 32 * index, words[index + 1], low)
    shift = (-end & 15).to(tl.uint32)
    window = low >> shift | (high << 1) << (31 - shift)  # states 16 bits apart share one funnel shift
    state = tl.where((-end & 16) != 0, window >> 16, window & 0xFFFF)
    # Axes: output tile, input tile, strip, input pair, output half, input half, input parity.
    state = state.reshape(N // 16, K // 16, 8, 4, 2, 2, 2).permute(0, 4, 2, 1, 5, 3, 6).reshape(N, K)
    return values_of(operand_order(state, FRAGMENT_WIDTH), CODEBOOK, PTX, SPLIT_HALVES)
