"""Chooses each layer's method from the tensors that the checkpoint has for it."""

from pathlib import Path
from typing import Any

import torch
import vllm.envs as envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ....checkpoints.headers import from_metadata, read_headers
from ....exl3.architectures import check_architecture, pads_value_heads
from ....exl3.dense import output_parts
from ....exl3.format import Exl3Error
from ....exl3.headers import Catalog, Layer, read_catalog
from ....exl3.names import HEAD, in_tower
from ....exl3.pack import Pack, is_float
from .hooks import BUILDING
from .linear import Exl3HeadMethod, Exl3LinearMethod
from .moe import Exl3MoEMethod

logger = init_logger(__name__)


class Exl3Config(QuantizationConfig):
    """EXL3 where a layer has a trellis; elsewhere bf16, or the pack's FP8 config."""

    fp8_class: type[Fp8Config] = Fp8Config

    def __init__(self, fp8_settings: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.fp8_settings = fp8_settings
        self.fp8: Fp8Config | None = None
        if fp8_settings:
            defaults = {"quant_method": "fp8", "activation_scheme": "dynamic"}
            settings = defaults | fp8_settings
            if settings["quant_method"] not in ("fp8", "deepseek_v4_fp8"):
                raise Exl3Error(
                    "non_routed_quantization in config.json has quant_method "
                    f"{settings['quant_method']!r}; only fp8 can be mixed with EXL3."
                )
            self.fp8 = self.fp8_class.from_config(settings)
        self.catalog = Catalog()
        self.source = ""
        self.hf_config: dict[str, Any] = {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Exl3Config":
        return cls(config.get("non_routed_quantization"))

    def get_name(self) -> QuantizationMethods:
        return "exl3"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def has_blocked_weights(self) -> bool:
        return self.fp8 is not None and self.fp8.weight_block_size is not None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise Exl3Error(
                "EXL3 chooses its kernels by the batch size, so it cannot honour VLLM_BATCH_INVARIANT. Unset it."
            )
        self.source, self.hf_config = model_name, hf_config.to_dict()
        if warning := check_architecture(self.hf_config):
            logger.warning_once(warning)
        if Path(model_name).is_dir():
            headers = read_headers(model_name)
        else:
            metadata = get_safetensors_params_metadata(model_name, revision=revision)
            headers = from_metadata(metadata)
        self.catalog = read_catalog(headers)
        if not self.catalog.layers:
            raise Exl3Error(
                f"No safetensors header of {model_name} lists an EXL3 trellis. Point "
                "vLLM at a folder or repository with the converted weights: they are "
                "needed even with --load-format dummy, to learn each layer's rate."
            )

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if building := BUILDING.get():
            building[1].add_names(hf_to_vllm_mapper._map_name)
        if self.fp8 is not None:
            self.fp8.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        return (self.fp8 or QuantizationConfig).get_cache_scale_mapper()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if building := BUILDING.get():
            return self.method_for(building[1], layer, prefix)
        # An unquantized draft model may be handed the target's config.
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def member_names(self, pack: Pack, layer: LinearBase, prefix: str) -> list[str]:
        return pack.member_names(prefix, self.packed_modules_mapping)

    def method_for(self, pack: Pack, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            kinds = [kind for kind in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if kind]
            kinds.append(layer.ckpt_down_proj_name)
            if experts := pack.experts(prefix, layer.moe_config.num_logical_experts, kinds):
                return Exl3MoEMethod(layer.moe_config, experts)
            if is_float(pack.plain.find(f"{prefix}.0.{kinds[0]}")):
                return None
        elif isinstance(layer, VocabParallelEmbedding):
            stored = pack.layers.find(prefix or HEAD) if isinstance(layer, ParallelLMHead) else None
            return None if stored is None else Exl3HeadMethod(stored)
        elif isinstance(layer, LinearBase):
            members = pack.members(self.member_names(pack, layer, prefix))
            if not members:
                pack.check_unmatched(prefix, layer.input_size, output_parts(layer))
            if any(isinstance(member, Layer) for member in members):
                # A tower is decoded at load. Its batches are large, and its sizes rarely divide among ranks.
                if in_tower(members[0].name):
                    return UnquantizedLinearMethod()
                return Exl3LinearMethod(members, isinstance(layer, QKVParallelLinear) and pads_value_heads(pack.config))
            if self.fp8 is None or (members and all(map(is_float, members))):
                return UnquantizedLinearMethod()
            layer.quant_config = self.fp8  # the layer reads its block size there
        if self.fp8 is None:
            return None
        self.fp8.packed_modules_mapping = self.packed_modules_mapping
        return self.fp8.get_quant_method(layer, prefix)
