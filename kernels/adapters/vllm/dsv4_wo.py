"""The output projection's back ends, chosen by VLLM_DSV4_WO_BACKEND.

The stock quant method creates the parameters of wo_a and wo_b, so the loaders
shard them as usual. It is replaced before it can repack them for DeepGEMM.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from ... import block_fp8

if TYPE_CHECKING:
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention

logger = init_logger(__name__)


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"VLLM_DSV4_WO_BACKEND={envs.VLLM_DSV4_WO_BACKEND} cannot be used: {reason}. "
        "Unset it for the stock output projection."
    )


def block_fp8_operands(layer: LinearBase) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int]]:
    name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    return layer.weight, getattr(layer, name), tuple(layer.weight_block_size)


def why_not_block_fp8(layer: LinearBase) -> str | None:
    if not getattr(layer, "weight_block_size", None):
        method = type(layer.quant_method).__name__
        return f"{layer.prefix} has {method}, not FP8 weights with block scales"
    try:
        block_fp8.check_weight(*block_fp8_operands(layer))
    except (AttributeError, ValueError) as error:
        return f"{layer.prefix} is in another format ({error})"
    return None


class TritonWoMethod(LinearMethodBase):
    """Multiplies by the checkpoint's own tensors, with bf16 activations."""

    def __init__(self, stock: LinearMethodBase) -> None:
        self.stock = stock

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self.stock.create_weights(*args, **kwargs)

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = block_fp8.matmul(x, *block_fp8_operands(layer))
        return out if bias is None else out + bias

    def apply_grouped(
        self, layer: LinearBase, o: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor
    ) -> torch.Tensor:
        """Inverse RoPE and wo_a: [tokens, groups, rank]."""
        operands = block_fp8_operands(layer)
        return block_fp8.unrotate_matmul(o, positions, cos_sin_cache, *operands)


def _use_triton(attention: "DeepseekV4Attention") -> None:
    wo_a, wo_b = attention.wo_a, attention.wo_b
    # Other formats may bring a grouped product of their own.
    if not hasattr(wo_a.quant_method, "apply_grouped"):
        if reason := why_not_block_fp8(wo_a):
            raise refusal(reason)
        wo_a.quant_method = TritonWoMethod(wo_a.quant_method)
    if why_not_block_fp8(wo_b) is None:
        wo_b.quant_method = TritonWoMethod(wo_b.quant_method)


def use_wo_backend(attention: "DeepseekV4Attention", vllm_config: VllmConfig, b12x_method: Callable[..., Any]) -> None:
    """Switch one attention layer, of the target or of a drafter. `b12x_method` suits this release's b12x."""
    if not any(".nvidia." in cls.__module__ for cls in type(attention).__mro__):
        raise refusal(f"it is for NVIDIA GPUs, not for {type(attention).__name__}")
    if vllm_config.model_config.dtype != torch.bfloat16:
        raise refusal(f"it needs --dtype bfloat16, not {vllm_config.model_config.dtype}")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("its sums depend on the batch size, against VLLM_BATCH_INVARIANT")
    if envs.VLLM_DSV4_WO_BACKEND == "triton":
        _use_triton(attention)
    else:
        method = b12x_method(attention, vllm_config)
        attention.wo_a.quant_method = attention.wo_b.quant_method = method
        attention._o_proj = method.project
    logger.info_once("Using the %s back end for DeepSeek-V4's output projection.", envs.VLLM_DSV4_WO_BACKEND)
