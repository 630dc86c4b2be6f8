"""vLLM's linear layers as operands of the block-FP8 kernel."""

import torch
from vllm.model_executor.layers.linear import LinearBase

from ... import block_fp8


def block_fp8_operands(layer: LinearBase) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int]]:
    """DeepGEMM gives a grouped layer's tensors a leading dimension of groups, which this merges again."""
    scale = getattr(layer, "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale")
    if layer.weight.ndim == scale.ndim == 3:
        return layer.weight.view(-1, layer.weight.shape[2]), scale.flatten(0, 1), tuple(layer.weight_block_size)
    return layer.weight, scale, tuple(layer.weight_block_size)


def why_not_block_fp8(layer: LinearBase) -> str | None:
    if not getattr(layer, "weight_block_size", None):
        method = type(layer.quant_method).__name__
        return f"{layer.prefix} has {method}, not FP8 weights with block scales"
    try:
        block_fp8.check_weight(*block_fp8_operands(layer))
    except (AttributeError, ValueError) as error:
        return f"{layer.prefix} is in another format ({error})"
    return None
