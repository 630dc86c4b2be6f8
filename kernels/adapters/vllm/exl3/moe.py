"""EXL3 routed experts, under tensor or expert parallelism."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ....exl3.format import Exl3Error
from ....exl3.headers import Layer
from ....exl3.routed import ExpertsMethod
from ....exl3.shards import Cut


class Exl3MoEMethod(FusedMoEMethodBase, ExpertsMethod):
    """One layer's method. `layers` holds every expert's gate, then up, then down."""

    def __init__(self, moe: FusedMoEConfig, layers: list[list[Layer]]) -> None:
        super().__init__(moe)
        self.layers = layers

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        from ....exl3.experts import ACTIVATIONS  # needs Triton

        activation = layer.activation.value
        usual = (1.702, 1) if activation == "swigluoai" else (1, 0)
        given = layer.swiglu_alpha, layer.swiglu_beta
        if activation not in ACTIVATIONS or any(x not in (None, y) for x, y in zip(given, usual, strict=True)):
            raise Exl3Error(
                f"{self.layers[0][0].name}.trellis belongs to experts with the activation {activation} (alpha and beta "
                f"{given}). EXL3 experts take {', '.join(ACTIVATIONS)}; use another quantization of this model."
            )

        experts = range(len(self.layers[0]))
        local_id = layer._map_global_expert_id_to_local_expert_id
        held = sorted((e for e in experts if local_id(e) >= 0), key=local_id)
        hidden, ranks = Cut.share(hidden_size), self.moe.tp_size
        inner = Cut.share(intermediate_size_per_partition * ranks, self.moe.tp_rank, ranks)
        self.plan(layer, held, hidden, inner, self.moe.has_bias)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        from ....exl3.serving import routed_experts

        if layer.apply_router_weight_on_input:  # only with one expert per token
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        return routed_experts(
            x,
            *self.weights(layer),
            topk_ids,
            topk_weights,
            layer.activation.value,
            layer.swiglu_limit or (7.0 if layer.activation.value == "swigluoai" else None),
            layer.expert_map,
        )
