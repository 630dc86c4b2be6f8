"""The product of ``tma`` for e8m0 scales in blocks of 32 inputs, in Gluon.

A step spans four scale blocks, so the weights are scaled before the product. That rounds nothing, since the scales are
powers of two. Triton would send the scaled weights through shared memory; here they stay in the operand's registers.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ..device import release_next_kernel, wait_for_previous_kernel
from ..hopper import async_load, descriptor, free_barriers, new_barriers, new_stages, wait_for_stage
from ..launch_config import LaunchConfig
from .e4m3 import E4M3_PAIR_TO_BF16, as_bytes

TIMES = gl.constexpr("{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}")


@gluon.jit
def _request(step: gl.tensor, steps: gl.tensor, barriers: gl.shared_memory_descriptor, operands: gl.tuple) -> None:
    stage, wanted = step % barriers.shape[0], step < steps
    mbarrier.expect(barriers.index(stage), (operands[0][1].shape[1] + 2 * operands[1][1].shape[1]) * 128, pred=wanted)
    for index in gl.static_range(2):
        source, stages, row, column = operands[index]
        async_load(source, [row, column + step * 128], barriers.index(stage), stages.index(stage), wanted)


@gluon.jit(do_not_specialize=["tokens", "steps_per_program"])
def _small_block_gemm(
    x: tma.tensor_descriptor,  # [tokens, groups · K]
    weight: tma.tensor_descriptor,
    scale: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    outputs: gl.tensor,  # of all groups
    n: gl.tensor,
    k: gl.tensor,
    steps_per_program: gl.tensor,
    SCALE_N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = x.block_shape[0]
    BLOCK_N: gl.constexpr = weight.block_shape[0]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    own_token, first_output, split = gl.program_id(0) * BLOCK_M, gl.program_id(1) * BLOCK_N, gl.program_id(2)
    first_token = gl.maximum(gl.minimum(own_token, tokens - BLOCK_M), 0)
    start = split * steps_per_program * 128
    steps = gl.minimum(steps_per_program, (k - start) // 128)
    weights, inputs, barriers = new_stages(weight, STAGES), new_stages(x, STAGES), new_barriers(STAGES)
    operands = (weight, weights, first_output, start), (x, inputs, first_token, first_output // n * k + start)
    output = first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OPERAND))
    words = scale.to(gl.pointer_type(gl.int32)) + output // SCALE_N * (k // 128) + start // 128
    shift = gl.arange(0, 128, gl.SliceLayout(0, OPERAND))[None, :] // 32 * 8
    wait_for_previous_kernel()
    release_next_kernel()
    for first in gl.static_range(STAGES - 1):
        _request(gl.to_tensor(first), steps, barriers, operands)

    word, sums = gl.load(words), gl.zeros((BLOCK_N, BLOCK_M), gl.float32, SUMS)
    for step in range(steps):
        # Converting leaves a factor of 2^-120, and the scale makes up for 2^80 of that. From 2^48 on it is infinite.
        exponents = gl.minimum((word[:, None] >> shift & 255) + 80, 255)
        factors = (exponents << 7).to(gl.int16).to(gl.bfloat16, bitcast=True)
        word = gl.load(words + gl.minimum(step + 1, steps - 1))
        wait_for_stage(barriers, step)
        q = weights.index(step % STAGES).load(OPERAND)
        w = gl.inline_asm_elementwise(E4M3_PAIR_TO_BF16, "=r,h", [q], gl.bfloat16, is_pure=True, pack=2)
        w = gl.inline_asm_elementwise(TIMES, "=r,r,r", [w, factors], gl.bfloat16, is_pure=True, pack=2)
        issued = warpgroup_mma(w, inputs.index(step % STAGES).permute((1, 0)), sums, is_async=True)
        tl.debug_barrier()  # every warp has finished with the step before
        _request(step + STAGES - 1, steps, barriers, operands)
        sums, w = warpgroup_mma_wait(0, deps=(issued, w))
    tl.debug_barrier()
    free_barriers(barriers)

    token = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, SUMS))[None, :]
    column = first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS))[:, None]
    gl.store(
        out + (split * tokens + token).to(gl.int64) * outputs + column,
        (sums * 2.0**40).to(out.dtype.element_ty),
        mask=(token >= own_token) & (token < tokens),
        eviction_policy="evict_last" if out.dtype.element_ty == gl.float32 else "",
    )


def multiply(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, scale_n: int, config: LaunchConfig, sums: torch.Tensor
) -> None:
    tokens, groups, k = x.shape
    weight, scale = as_bytes(weight, scale)
    splits = triton.cdiv(k, 128 * config.steps_per_program)
    _small_block_gemm[triton.cdiv(tokens, config.block_m), len(weight) // config.block_n, splits](
        descriptor(x.flatten(1), config.block_m), descriptor(weight, config.block_n), scale, sums,
        tokens, len(weight), len(weight) // groups, k, config.steps_per_program, scale_n, config.num_stages,
        num_warps=config.num_warps,
    )  # fmt: skip
