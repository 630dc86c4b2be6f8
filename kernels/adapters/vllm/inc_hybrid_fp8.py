"""Block-FP8 linear layers inside an AutoRound integer checkpoint."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ...checkpoints import hybrid_fp8
from ...checkpoints.headers import from_metadata

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

logger = init_logger(__name__)


class HybridFp8Mixin:
    """The part of `INCConfig` that serves them. Inert without FP8 tensors."""

    data_type: str
    packed_modules_mapping: dict[str, list[str]]
    hybrid: hybrid_fp8.HybridCheckpoint | None = None

    def find_fp8_layers(self, model_name: str, revision: str | None) -> None:
        if self.data_type != "int":  # the configuration accounts for any FP8
            return
        if Path(model_name).is_dir():
            self.hybrid = hybrid_fp8.read(Path(model_name))
        else:
            try:
                headers = get_safetensors_params_metadata(model_name, revision=revision)
            except Exception as error:  # a plain checkpoint needs no headers
                logger.warning("Cannot search %s for FP8 layers: %s", model_name, error)
                return
            self.hybrid = hybrid_fp8.find(from_metadata(headers))
        if self.hybrid is not None and self.has_blocked_weights():
            # VllmConfig clears this where DeepGEMM costs accuracy, as it does for
            # Qwen3.5 on Blackwell, but only on a config that has the attribute.
            self.use_deep_gemm: bool | None = None
            logger.info_once(
                "Hybrid checkpoint: %d layers are FP8 in blocks of %d.", self.hybrid.block_scaled, self.hybrid.block
            )

    def has_blocked_weights(self) -> bool:
        return self.hybrid is not None and self.hybrid.block_scaled > 0

    def rename_fp8_layers(self, mapper: "WeightsMapper") -> None:
        if self.hybrid is not None:
            self.hybrid = self.hybrid.renamed(mapper.apply_dict)

    def get_fp8_method(self, layer: torch.nn.Module, prefix: str) -> Fp8LinearMethod | None:
        if not (
            self.hybrid is not None
            and isinstance(layer, LinearBase)
            and self.hybrid.is_block_fp8(prefix, self.packed_modules_mapping)
        ):
            return None
        config = Fp8Config(
            is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[self.hybrid.block] * 2
        )
        config.use_deep_gemm = self.use_deep_gemm
        return Fp8LinearMethod(config)

    def check_built_model(self, model: torch.nn.Module) -> None:
        """Refuse FP8 tensors that would be cast into a layer without their scales.

        Many layers, such as routers and embeddings, never ask for a quant method.
        """
        if self.hybrid is None:
            return
        for path, module in model.named_modules():
            own = getattr(module, "layer_name", None) or getattr(module, "prefix", None)
            name = own if isinstance(own, str) and own else path
            weights = [p for p in module.parameters(recurse=False) if p.dim() >= 2]
            if weights and not any(p.dtype == torch.float8_e4m3fn for p in weights):
                experts = any(p.dim() == 3 for p in weights)
                self.hybrid.refuse_fp8(name, self.packed_modules_mapping, experts)
