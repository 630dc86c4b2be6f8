"""What DeepSeek-V4 adds to EXL3: its own names, and wo_a stored in slices."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

from ....exl3 import deepseek_v4
from ....exl3.format import Exl3Error
from ....exl3.headers import Layer
from ....exl3.pack import Pack
from ....exl3.shards import Cut, Member, Shard
from .config import Exl3Config
from .linear import Exl3LinearMethod


def adapt_exl3(vllm_config: VllmConfig) -> None:
    """Give an EXL3 checkpoint the config below. Call it before building layers."""
    config = vllm_config.quant_config
    if type(config) is not Exl3Config:
        return
    backend = vllm_config.kernel_config.moe_backend
    experts = (name for name in config.catalog.layers if "experts." in name)
    if "mega" in backend and (name := next(experts, None)):
        raise Exl3Error(
            f"The MoE back end {backend} reads FP4 and FP8 experts only, and "
            f"{name}.trellis is EXL3. Leave moe_backend unset."
        )
    vllm_config.quant_config = DeepseekV4Exl3Config(config, vllm_config.model_config.hf_text_config)


def exl3_only(vllm_config: VllmConfig) -> Exl3Config | None:
    """The config for a layer that every other kind of checkpoint keeps in bf16."""
    config = vllm_config.quant_config
    return config if isinstance(config, DeepseekV4Exl3Config) else None


def rope_config(vllm_config: VllmConfig, compress_ratio: int) -> Any:
    """Only layers with a compressor use YaRN. vLLM 0.28 gives it to the others too, which a pack must not inherit."""
    config = vllm_config.model_config.hf_config
    if compress_ratio > 1 or exl3_only(vllm_config) is None:
        return config
    unscaled = {"factor": 1.0, "original_max_position_embeddings": config.max_position_embeddings}
    return SimpleNamespace(rope_theta=config.rope_theta, rope_parameters=config.rope_parameters | unscaled)


class DeepseekV4Exl3Config(Exl3Config):
    """Serves the target and its drafters, whatever mappers they have applied."""

    fp8_class = DeepseekV4FP8Config

    def __init__(self, general: Exl3Config, hf_config: Any) -> None:
        super().__init__(general.fp8_settings)
        if self.fp8 is not None and general.fp8 is not None:
            self.fp8.ignored_layers = general.fp8.ignored_layers  # already mapped
        self.packed_modules_mapping = general.packed_modules_mapping
        self.catalog, self.source, self.hf_config = general.catalog, general.source, general.hf_config
        self.groups = hf_config.o_groups

    def member_names(self, pack: Pack, layer: LinearBase, prefix: str) -> list[str]:
        return deepseek_v4.stored_names(prefix, pack.depth, len(getattr(layer, "output_sizes", ())))

    def method_for(self, pack: Pack, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        if prefix.endswith(".wo_a"):
            (name,) = self.member_names(pack, layer, prefix)
            if slices := deepseek_v4.output_slices(pack.catalog, name, self.groups):
                return Exl3WoAMethod(slices)
        method = super().method_for(pack, layer, prefix)
        if prefix.endswith("context_wkv_proj") and isinstance(method, Exl3LinearMethod):
            method.copy = True
        return method


class Exl3WoAMethod(Exl3LinearMethod):
    """Each group of heads has a whole layer, `wo_a.slice.N`; a rank keeps its own."""

    def __init__(self, slices: list[Layer]) -> None:
        super().__init__(slices)
        self.slices = slices

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        groups = len(self.slices)
        if groups % layer.tp_size:
            raise Exl3Error(
                f"{self.slices[0].name}.trellis is one of {groups} slices, which "
                f"{layer.tp_size} ranks cannot share. Choose a tensor-parallel size "
                f"that divides {groups}."
            )
        own = Cut.share(groups, layer.tp_rank, layer.tp_size)
        outputs = Cut.share(output_size // groups)
        members = [Member([stored], outputs) for stored in self.slices[own.start : own.stop]]
        self.hold(layer, Shard(members, Cut.share(input_size)))
        self.rank = outputs.size

    def apply(self, layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise Exl3Error(
            f"{self.slices[0].name}.trellis takes one group of heads, but the layer "
            "was called as a whole: this attention class does not support EXL3."
        )

    def apply_grouped(
        self, layer: Any, o: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor
    ) -> torch.Tensor:
        """Inverse RoPE and wo_a: [tokens, groups, rank]."""
        from ....inverse_rope import inverse_rope  # needs Triton

        groups = len(self.starts)
        x = inverse_rope(o, positions, cos_sin_cache).flatten(1)
        z = self.product(layer, x.unflatten(1, (groups, -1)), None, o.dtype)
        return z.unflatten(1, (groups, -1))[..., : self.rank].contiguous()
