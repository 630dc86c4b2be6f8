"""Chooses each layer's method from the tensors that the checkpoint has for it."""

from pathlib import Path
from typing import Any

import torch
import vllm.envs as envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ....checkpoints.headers import from_metadata, read_headers
from ....exl3.format import Exl3Error
from ....exl3.headers import SUFFIXES, Catalog, read_catalog
from .linear import Exl3HeadMethod, Exl3LinearMethod
from .moe import Exl3MoEMethod

# exllamav3 stores these apart even if the original checkpoint fused them.
USUAL_MEMBERS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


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
        self.tied = False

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
        self.tied = hf_config is not None and any(
            getattr(config, "tie_word_embeddings", False) for config in (hf_config, hf_config.get_text_config())
        )

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.catalog.add_names(hf_to_vllm_mapper._map_name)
        if self.fp8 is not None:
            self.fp8.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        """The one mapper that every model's loader asks its quantization for."""
        from vllm.model_executor.models.utils import WeightsMapper

        mapper = (self.fp8 or QuantizationConfig).get_cache_scale_mapper()
        if self.tied:
            # exllamav3 adds a quantized copy of tied embeddings. The embeddings
            # themselves are exact, and in memory anyway.
            copies = {f"lm_head.{suffix}": None for suffix in SUFFIXES}
            mapper |= WeightsMapper(orig_to_new_suffix=copies)
        return mapper

    def stored_names(self, layer: torch.nn.Module, prefix: str) -> list[str]:
        """The catalog's names for the matrices that make up a linear layer."""
        if prefix in self.catalog:
            return [prefix]
        leaf = prefix.rpartition(".")[2]
        choices = [
            [prefix.removesuffix(leaf) + member for member in mapping[leaf]]
            for mapping in (self.packed_modules_mapping, USUAL_MEMBERS)
            if leaf in mapping
        ]
        known = (names for names in choices if any(n in self.catalog for n in names))
        return next(known, [prefix])

    def expert_names(self, layer: RoutedExperts, prefix: str) -> list[list[str]]:
        """The catalog's names for each expert's gate, then up, then down."""
        kinds = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        experts = range(layer.moe_config.num_logical_experts)
        return [[f"{prefix}.{e}.{kind}" for e in experts] for kind in kinds if kind]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        catalog = self.catalog
        if isinstance(layer, RoutedExperts):
            kinds = self.expert_names(layer, prefix)
            names = [name for kind in kinds for name in kind]
            if catalog.all_or_none(names):
                layers = [[catalog.layers[name] for name in kind] for kind in kinds]
                return Exl3MoEMethod(layer.moe_config, catalog, layers)
            if all(map(catalog.unquantized, names)):
                return None
        elif isinstance(layer, ParallelLMHead):
            names = self.stored_names(layer, prefix)
            if names[0] in catalog.layers and not self.tied:
                return Exl3HeadMethod(catalog, names)
        elif isinstance(layer, LinearBase):
            names = self.stored_names(layer, prefix)
            if catalog.all_or_none([n for n in names if not catalog.unquantized(n)]):
                return Exl3LinearMethod(catalog, names)
            if self.fp8 is None or all(map(catalog.unquantized, names)):
                return UnquantizedLinearMethod()
            layer.quant_config = self.fp8  # the layer reads its block size there
        if self.fp8 is None:
            return None
        self.fp8.packed_modules_mapping = self.packed_modules_mapping
        return self.fp8.get_quant_method(layer, prefix)
