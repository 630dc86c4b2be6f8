"""The quantization config. SGLang imports it before its layers, so `methods` chooses each layer's method."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from ....exl3.format import Exl3Error
from ....exl3.headers import Layer
from ....exl3.pack import Matrix, Pack


class Exl3Config(QuantizationConfig):
    """EXL3 where a layer has a trellis, and unquantized elsewhere."""

    def __init__(self, packed_modules_mapping: dict[str, list[str]] | None = None) -> None:
        super().__init__()
        self.packed_modules_mapping = packed_modules_mapping or {}
        self.mappers: list[Any] = []
        self.pack: Pack | None = None  # read when the model is built

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Exl3Config":
        if config.get("non_routed_quantization"):
            raise Exl3Error(
                "This pack mixes EXL3 with another quantization, which SGLang cannot load. Use vLLM for it."
            )
        return cls(config.get("packed_modules_mapping"))

    @classmethod
    def get_name(cls) -> str:
        return "exl3"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self.mappers.append(hf_to_sglang_mapper)

    def members(self, prefix: str) -> list[Matrix]:
        return self.pack.members(self.pack.member_names(prefix, self.packed_modules_mapping)) if self.pack else []

    def is_linear_unquantized(self, prefix: str) -> bool:
        return self.pack is not None and not any(isinstance(member, Layer) for member in self.members(prefix))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from .methods import method_for

        if self.pack is None:
            raise Exl3Error(f"{prefix} is built outside SGLang's model loader, which must read the EXL3 pack first.")
        return method_for(self.pack, self.members, layer, prefix)
