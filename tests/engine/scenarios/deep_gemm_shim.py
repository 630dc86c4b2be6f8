"""Lets vLLM's DeepGEMM kernel class prepare and run layers on a CPU. Torch replaces only the compiled functions."""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm import deep_gemm
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.platforms import PlatformEnum

batches = []  # the rows of each product


def dequantize(values, scale):
    assert scale.dtype == torch.float32
    rows, columns = values.shape[-2] // scale.shape[-2], values.shape[-1] // scale.shape[-1]
    return values.float() * scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)


def rotate(o, positions, cos_sin_cache, n_groups, **_):
    from vllm.forkq_kernels.inverse_rope import inverse_rope_reference

    return inverse_rope_reference(o, positions, cos_sin_cache).reshape(len(o), n_groups, -1), None


def einsum(equation, inputs, weights, out, recipe):
    batches.append(len(out))
    out.copy_(torch.einsum(equation, inputs[0].float(), dequantize(*weights)))


def gemm(inputs, weights, out, **_):
    batches.append(len(out))
    out.copy_(dequantize(*inputs) @ dequantize(*weights).T)


def install():
    """As on Hopper, where DeepGEMM takes fp32 block scales as they are."""
    kernel = deep_gemm.DeepGemmFp8BlockScaledMMKernel
    kernel.is_supported = kernel.can_implement = classmethod(lambda *_: (True, None))
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [kernel]
    deep_gemm.is_deep_gemm_supported = deep_gemm.is_deep_gemm_e8m0_used = lambda: True
    fp8_utils.transform_sf_into_required_layout = lambda sf, **_: sf
    deep_gemm.fp8_gemm_nt, o_proj.fp8_einsum, o_proj.fused_inv_rope_fp8_quant = gemm, einsum, rotate
