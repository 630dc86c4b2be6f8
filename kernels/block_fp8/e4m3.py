"""Convert e4m3 weights to bf16: in registers for the products, or in memory for cuBLAS."""

import torch
import triton
import triton.language as tl

from ..device import INTERPRETED, round_to

# Moves each byte's sign, exponent and mantissa to their places in a bf16, which then holds the weight times 2^-120,
# subnormals included. That is 1.5 instructions a weight; Triton's own conversion goes through fp16 and fp32.
E4M3_TO_BF16 = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, 4;
    shl.b32 high, high, 4;
    and.b32 $0, low, 0x87f087f0;
    and.b32 $1, high, 0x87f087f0;
}""")
# The same for two weights. Hopper's wgmma holds them in pairs, and regrouping would cost a third more.
E4M3_PAIR_TO_BF16 = tl.constexpr("""{
    .reg .b32 pair;
    cvt.u32.u16 pair, $1;
    prmt.b32 pair, pair, 0, 0x9180;
    shl.b32 pair, pair, 4;
    and.b32 $0, pair, 0x87f087f0;
}""")
TIMES_2_80 = tl.constexpr("{.reg .b32 k, z; mov.b32 k, 0x67806780; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, k, z;}")


@triton.jit
def e4m3_dot(q: tl.tensor, x: tl.tensor, PAIRS: tl.constexpr = False) -> tl.tensor:
    """The e4m3 bytes ``q`` times bf16 ``x``, times 2^-40.

    Converting leaves a factor of 2^-120, so one operand is multiplied by 2^80. If ``x`` has few rows, scaling it takes
    fewer instructions; its values must then be below 2^48. With ``PAIRS``, ``x`` stays in shared memory, unscaled.
    """
    if INTERPRETED:  # the interpreter runs neither assembly nor a bf16 dot
        result = tl.dot(q.to(tl.float8e4nv, bitcast=True).to(tl.float32), x.to(tl.float32)) * 2.0**-40
    else:
        if PAIRS:
            w = tl.inline_asm_elementwise(E4M3_PAIR_TO_BF16, "=r,h", [q], tl.bfloat16, is_pure=True, pack=2)
        else:
            w = tl.inline_asm_elementwise(E4M3_TO_BF16, "=r,=r,r", [q], tl.bfloat16, is_pure=True, pack=4)
        if x.shape[-1] <= 32 and not PAIRS:
            x = tl.inline_asm_elementwise(TIMES_2_80, "=r,r", [x], tl.bfloat16, is_pure=True, pack=2)
        else:
            w = tl.inline_asm_elementwise(TIMES_2_80, "=r,r", [w], tl.bfloat16, is_pure=True, pack=2)
        result = tl.dot(w, x)
    return result


@triton.jit
def _dequantize(
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    output = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    q = tl.load(weight + output * K + column, mask=column < K)
    factor = tl.load(scale + output // SCALE_N * ((K + SCALE_K - 1) // SCALE_K) + column // SCALE_K, mask=column < K)
    if factor.dtype == tl.uint8:
        factor = (factor.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if INTERPRETED:
        value = q.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        value = tl.inline_asm_elementwise(E4M3_TO_BF16, "=r,=r,r", [q], tl.bfloat16, is_pure=True, pack=4)
        value = value.to(tl.float32) * 2.0**120
    tl.store(out + output * K + column, round_to(value * factor, out.dtype.element_ty), mask=column < K)


def as_bytes(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if scale.dtype != torch.float32:
        scale = (scale.clone() if scale.data_ptr() % 4 else scale).view(torch.uint8)  # read in whole words
    return weight.view(torch.uint8), scale


def dequantize(weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """The scaled weight in bf16."""
    n, k = weight.shape
    out = torch.empty(n, k, dtype=torch.bfloat16, device=weight.device)
    width = min(4096, max(512, triton.next_power_of_2(k)))
    _dequantize[n, triton.cdiv(k, width)](*as_bytes(weight, scale), out, k, *block, width)
    return out
