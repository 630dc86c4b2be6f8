"""What DeepSeek-V4 adds to EXL3: its own names, and wo_a stored in slices."""

from functools import partial
from typing import Any

import torch
from torch.nn import Module, ModuleDict
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

from ....exl3 import deepseek_v4
from ....exl3.format import Exl3Error
from ....exl3.headers import SUFFIXES, Catalog, Layer
from ....exl3.shards import Cut, Member, Shard
from .config import Exl3Config
from .linear import Exl3LinearMethod
from .loading import SUPERSEDED, add_inlet, add_inlets

HEAD_NAMES = {f"head.{suffix}": f"lm_head.{suffix}" for suffix in SUFFIXES}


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


class DeepseekV4Exl3Config(Exl3Config):
    """Serves the target and its drafters, whatever mappers they have applied."""

    fp8_class = DeepseekV4FP8Config

    def __init__(self, general: Exl3Config, hf_config: Any) -> None:
        super().__init__(general.fp8_settings)
        if self.fp8 is not None and general.fp8 is not None:
            self.fp8.ignored_layers = general.fp8.ignored_layers  # already mapped
        self.packed_modules_mapping = general.packed_modules_mapping
        self.catalog = general.catalog
        self.catalog.add_names(lambda name: name.removeprefix("model."))
        self.target_layers = hf_config.num_hidden_layers
        self.groups = hf_config.o_groups

    def stored_names(self, layer: Any, prefix: str) -> list[str]:
        parts = len(getattr(layer, "output_sizes", ()))
        return deepseek_v4.stored_names(prefix, self.target_layers, parts)

    def expert_names(self, layer: Any, prefix: str) -> list[list[str]]:
        (stem,) = self.stored_names(layer, prefix)
        experts = range(layer.moe_config.num_logical_experts)
        kinds = deepseek_v4.EXPERT_NAMES
        return [[f"{stem}.{e}.{kind}" for e in experts] for kind in kinds]

    def get_quant_method(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        if prefix.endswith(".wo_a"):
            (name,) = self.stored_names(layer, prefix)
            if slices := deepseek_v4.output_slices(self.catalog, name, self.groups):
                return Exl3WoAMethod(self.catalog, name, slices)
        elif prefix.endswith(".fused_wkv_wgate"):
            names = self.stored_names(layer, prefix)
            if not any(name in self.catalog.layers for name in names):
                return UnquantizedLinearMethod()
        return super().get_quant_method(layer, prefix)


class Exl3WoAMethod(Exl3LinearMethod):
    """Each group of heads has a whole layer, `wo_a.slice.N`; a rank keeps its own."""

    def __init__(self, catalog: Catalog, name: str, slices: list[Layer]) -> None:
        super().__init__(catalog, [name])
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
        self.sources = list(range(own.start, own.stop))
        outputs = Cut.share(output_size // groups)
        members = [Member([self.slices[group]], outputs) for group in self.sources]
        self.hold(layer, Shard(members, Cut.share(input_size)))
        self.rank = outputs.size

        # Modules named like the slices, so that every loader finds them unaided.
        layer.slice = ModuleDict({str(group): Module() for group in range(groups)})
        for group, stored in enumerate(self.slices):
            receive = partial(self.receive, layer, shard_id=group)
            add_inlets(layer.slice[str(group)], self.catalog, [stored], receive)
        if self.names[0] in self.catalog.weights:
            for suffix in SUPERSEDED:
                add_inlet(layer, suffix, lambda param, tensor: None)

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

        groups = len(self.sources)
        x = inverse_rope(o, positions, cos_sin_cache).flatten(1)
        z = self.product(layer, x.unflatten(1, (groups, -1)), None, o.dtype)
        return z.unflatten(1, (groups, -1))[..., : self.rank].contiguous()
