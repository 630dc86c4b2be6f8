"""The output projection's back ends, chosen by VLLM_DSV4_WO_BACKEND.

The stock quant method creates the parameters of wo_a and wo_b, so the loaders shard them as usual. Then it is replaced.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import DeepGemmFp8BlockScaledMMKernel
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_supported

from ... import block_fp8
from .fp8_layers import block_fp8_operands, why_not_block_fp8

if TYPE_CHECKING:
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention

logger = init_logger(__name__)

# On an H200 the Triton kernel wins at 16 tokens for every TP size, and DeepGEMM from 32 on. See bench.wo_projection.
AUTO_MAX_TOKENS = 16


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"VLLM_DSV4_WO_BACKEND={envs.VLLM_DSV4_WO_BACKEND} cannot be used: {reason}. "
        "Unset it for the stock output projection."
    )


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


class AutoWoMethod(Fp8LinearMethod):
    """Stock's method on Hopper, except for small batches. DeepGEMM's operands suit the Triton kernel too.

    It stays an `Fp8LinearMethod`, by which vLLM finds the layers to warm DeepGEMM up for.
    """

    def __init__(self, stock: Fp8LinearMethod) -> None:
        self.__dict__.update(vars(stock))
        self.triton = TritonWoMethod(stock)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        super().process_weights_after_loading(layer)
        if reason := why_not_block_fp8(layer):
            raise refusal(f"once prepared for DeepGEMM, {reason}")

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.triton.apply(layer, x, bias) if prefers_triton(x) else super().apply(layer, x, bias)

    def apply_grouped(
        self, layer: LinearBase, o: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor
    ) -> torch.Tensor | None:
        """None leaves the batch to DeepGEMM."""
        return self.triton.apply_grouped(layer, o, positions, cos_sin_cache) if prefers_triton(o) else None


def prefers_triton(x: torch.Tensor) -> bool:
    """A CUDA graph is captured for one size. A compiled graph serves all sizes, so it gets stock's kernel."""
    return not torch.compiler.is_compiling() and len(x) <= AUTO_MAX_TOKENS


def _auto_method(stock: LinearMethodBase) -> LinearMethodBase:
    if not is_deep_gemm_supported():
        return TritonWoMethod(stock)
    if type(stock) is not Fp8LinearMethod:
        return stock
    kernel = getattr(stock.fp8_linear, "fallback", stock.fp8_linear)  # FlashInfer may take DeepGEMM's small batches
    if not isinstance(kernel, DeepGemmFp8BlockScaledMMKernel):
        return TritonWoMethod(stock)
    # On Blackwell DeepGEMM packs the scales in its own way, and no crossover has been measured.
    return AutoWoMethod(stock) if current_platform.is_device_capability(90) else stock


def _replace_methods(attention: "DeepseekV4Attention", choose: Callable[[LinearMethodBase], LinearMethodBase]) -> None:
    wo_a, wo_b = attention.wo_a, attention.wo_b
    # Other formats may bring a grouped product of their own.
    if not hasattr(wo_a.quant_method, "apply_grouped"):
        if reason := why_not_block_fp8(wo_a):
            raise refusal(reason)
        wo_a.quant_method = choose(wo_a.quant_method)
    if why_not_block_fp8(wo_b) is None:
        wo_b.quant_method = choose(wo_b.quant_method)


def _describe(method: LinearMethodBase) -> str:
    if isinstance(method, AutoWoMethod):
        return f"Triton up to {AUTO_MAX_TOKENS} tokens, and DeepGEMM for more"
    return "Triton" if isinstance(method, TritonWoMethod) else type(method).__name__


def use_wo_backend(attention: "DeepseekV4Attention", vllm_config: VllmConfig, b12x_method: Callable[..., Any]) -> None:
    """Switch one attention layer, of the target or of a drafter. `b12x_method` suits this release's b12x."""
    if not any(".nvidia." in cls.__module__ for cls in type(attention).__mro__):
        raise refusal(f"it is for NVIDIA GPUs, not for {type(attention).__name__}")
    if vllm_config.model_config.dtype != torch.bfloat16:
        raise refusal(f"it needs --dtype bfloat16, not {vllm_config.model_config.dtype}")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("its sums depend on the batch size, against VLLM_BATCH_INVARIANT")
    if envs.VLLM_DSV4_WO_BACKEND == "triton":
        _replace_methods(attention, TritonWoMethod)
    elif envs.VLLM_DSV4_WO_BACKEND == "auto":
        _replace_methods(attention, _auto_method)
        for name in ("wo_a", "wo_b"):
            logger.info_once("%s uses %s.", name, _describe(getattr(attention, name).quant_method))
    else:
        method = b12x_method(attention, vllm_config)
        attention.wo_a.quant_method = attention.wo_b.quant_method = method
        attention._o_proj = method.project
    logger.info_once("Using the %s back end for DeepSeek-V4's output projection.", envs.VLLM_DSV4_WO_BACKEND)
