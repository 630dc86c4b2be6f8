"""Rotated activations as integers, for ``integer_gemm``.

Each 128 inputs of a row become one *record*. They are scaled to ±127 and split into two int8 *planes*, the rounded
value and 254 times the remainder, which keeps 15 bits. The fp32 scale and an int32 offset follow.
"""

import triton
import triton.language as tl

RECORD_WORDS = tl.constexpr(68)  # 32 for each plane, the scale, the offset, and padding to 16 bytes
LOW_STEPS = tl.constexpr(254)
# A mul1 weight is STEP · (the sum of its hash's bytes − CENTER), before it is rounded to fp16.
STEP = tl.constexpr(887 / 131072)
CENTER = tl.constexpr(10.3828125 * 131072 / 887 - 1024)


@triton.jit
def store_records(records: tl.tensor, x: tl.tensor, valid: tl.tensor) -> None:
    """Quantize fp32 [rows, 128] into the int32 ``records``, which are [rows, 1] like ``valid``."""
    largest = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
    steps = x * (127 / largest)
    high = tl.floor(steps + 0.5)
    low = tl.floor((steps - high) * LOW_STEPS + 0.5)
    total = tl.sum(high * LOW_STEPS + low, 1, keep_dims=True)
    planes = records.to(tl.pointer_type(tl.int8)) + tl.arange(0, 128)[None, :]
    tl.store(planes, high.to(tl.int8), mask=valid)
    tl.store(planes + 128, low.to(tl.int8), mask=valid)
    scale = largest * (STEP / (127 * LOW_STEPS)) + 0 * total  # a NaN in x reaches the result
    tl.store(records + 64, scale.to(tl.int32, bitcast=True), mask=valid)
    tl.store(records + 65, (total * -CENTER).to(tl.int32), mask=valid)
