"""PTX instructions for kernels that are written thread by thread, each with its meaning for Triton's interpreter.

Every tensor here has one axis and exactly one element for each thread of the program, so element i is in thread i.
"""

import triton
import triton.language as tl

from ..device import INTERPRETED


@triton.constexpr_function
def _load(count: int, once: bool) -> str:
    words = ", ".join(f"${index}" for index in range(count))
    kind = ".cs" * once + f".v{count}" * (count > 1)
    return f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; @p ld.global{kind}.b32 {{{words}}}, [${count}]; }}"


@triton.constexpr_function
def _with_constant(instruction: str, constant: int) -> str:
    return f"{instruction} $0, $1, $2, {constant};"


MMA_FP16 = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
MMA = tl.constexpr(
    "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)


@triton.jit
def load_words(pointer: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr, ONCE: tl.constexpr) -> tl.tuple:
    """COUNT consecutive uint32, arbitrary where not ``wanted``. It reads 4 or 2 at once if that divides COUNT.

    Words that are read only ONCE are the first to leave the caches.
    """
    words: tl.tuple = ()
    if INTERPRETED:
        for index in tl.static_range(COUNT):
            words += (tl.load(pointer + index, mask=wanted, other=0x5A5A5A5A),)
    else:
        VECTOR: tl.constexpr = 4 if COUNT % 4 == 0 else 2 if COUNT % 2 == 0 else 1
        for index in tl.static_range(0, COUNT, VECTOR):
            operands = (pointer + index).to(tl.int64), wanted.to(tl.int32)
            if VECTOR == 4:
                words += tl.inline_asm_elementwise(
                    _load(4, ONCE), "=r,=r,=r,=r,l,r", operands, (tl.uint32, tl.uint32, tl.uint32, tl.uint32), False, 1
                )
            elif VECTOR == 2:
                words += tl.inline_asm_elementwise(
                    _load(2, ONCE), "=r,=r,l,r", operands, (tl.uint32, tl.uint32), False, 1
                )
            else:
                words += (tl.inline_asm_elementwise(_load(1, ONCE), "=r,l,r", operands, tl.uint32, False, 1),)
    return words


@triton.jit
def keep_order(lane: tl.tensor) -> None:
    """Keep ptxas from moving earlier loads to the end of the loop, where nothing hides their latency.

    It moves nothing across a profiler event, which does nothing unless a profiler counts it.
    """
    if not INTERPRETED:
        tl.inline_asm_elementwise("pmevent 0; mov.b32 $0, 0;", "=r,r", [lane], tl.int32, False, 1)


@triton.jit
def shuffle(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The ``word`` of that lane of the same warp."""
    if INTERPRETED:
        result = tl.gather(word, tl.arange(0, word.shape[0]) // 32 * 32 + lane, 0)
    else:
        result = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, 0xFFFFFFFF;", "=r,r,r", [word, lane], tl.uint32, False, 1
        )
    return result


@triton.jit
def funnel_shift(low: tl.tensor, high: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The lower half of ``high`` and ``low`` side by side, shifted right by fewer than 32 bits."""
    if BITS == 0:
        result = low
    elif INTERPRETED:
        result = low >> BITS | high << (32 - BITS)
    else:
        result = tl.inline_asm_elementwise(
            _with_constant("shf.r.wrap.b32", BITS), "=r,r,r", [low, high], tl.uint32, True, 1
        )
    return result


@triton.constexpr_function
def _multiply_add(factor: int) -> str:
    return f"mad.lo.u32 $0, $1, {factor}, $2;"


@triton.jit
def multiply_add(word: tl.tensor, FACTOR: tl.constexpr, addend: tl.tensor) -> tl.tensor:
    """The compiler would turn this into shifts and masks."""
    if INTERPRETED:
        result = word * FACTOR + addend
    else:
        result = tl.inline_asm_elementwise(_multiply_add(FACTOR), "=r,r,r", [word, addend], tl.uint32, True, 1)
    return result


@triton.jit
def pick_bytes(first: tl.tensor, second: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    """Each hexadecimal digit of SELECTOR names the byte for its place: 0 to 3 of ``first``, 4 to 7 of ``second``."""
    if INTERPRETED:
        result = first & 0
        for place in tl.static_range(4):
            byte = SELECTOR >> 4 * place & 7
            result |= ((first if byte < 4 else second) >> byte % 4 * 8 & 255) << 8 * place
    else:
        result = tl.inline_asm_elementwise(
            _with_constant("prmt.b32", SELECTOR), "=r,r,r", [first, second], tl.uint32, True, 1
        )
    return result


@triton.jit
def mma_u8_s8(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    """In each warp, int32 C [16, 8] plus uint8 A [16, 32] times int8 B [32, 8].

    Lane 4·g + t holds A's row g, then g + 8, at columns 4·t to 4·t + 3, and the same 16 columns further on. It holds
    B's column g at those two sets of rows, and C's row g, then g + 8, at columns 2·t and 2·t + 1.
    """
    if INTERPRETED:
        WARPS: tl.constexpr = c[0].shape[0] // 32
        shift = 8 * tl.arange(0, 4).to(tl.uint32)
        left = tl.join(tl.join(a[0], a[1]), tl.join(a[2], a[3])).reshape(WARPS, 8, 4, 2, 2, 1) >> shift & 255
        right = tl.join(b[0], b[1]).reshape(WARPS, 8, 4, 2, 1) >> shift & 255
        left = left.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, 16, 32).to(tl.float32)
        right = right.permute(0, 3, 2, 4, 1).reshape(WARPS, 32, 8).to(tl.int8).to(tl.float32)
        d = _add_fragments(c, tl.dot(left, right, input_precision="ieee").to(tl.int32))  # exact, being below 2²⁴
    else:
        d = tl.inline_asm_elementwise(
            MMA, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r", a + b + c, (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
        )
    return d


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    """The lower and the upper fp16 of each word, along a new last axis."""
    return tl.join(words, words >> 16).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def mma_fp16(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    """The same for fp32 C, fp16 A [16, 16] and fp16 B [16, 8]. A word holds two values where it held four."""
    if INTERPRETED:
        WARPS: tl.constexpr = c[0].shape[0] // 32
        left = _halves(tl.join(tl.join(a[0], a[1]), tl.join(a[2], a[3]))).reshape(WARPS, 8, 4, 2, 2, 2)
        right = _halves(tl.join(b[0], b[1])).reshape(WARPS, 8, 4, 2, 2)
        left = left.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, 16, 16).to(tl.float32)
        right = right.permute(0, 3, 2, 4, 1).reshape(WARPS, 16, 8).to(tl.float32)
        d = _add_fragments(c, tl.dot(left, right, input_precision="ieee"))
    else:
        d = tl.inline_asm_elementwise(
            MMA_FP16,
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            a + b + c,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return d


@triton.jit
def _add_fragments(c: tl.tuple, product: tl.tensor) -> tl.tuple:
    WARPS: tl.constexpr = product.shape[0]
    even, odd = tl.split(product.reshape(WARPS, 2, 32, 2).permute(0, 2, 1, 3).reshape(32 * WARPS, 2, 2))
    d0, d2 = tl.split(even)
    d1, d3 = tl.split(odd)
    return c[0] + d0, c[1] + d1, c[2] + d2, c[3] + d3
