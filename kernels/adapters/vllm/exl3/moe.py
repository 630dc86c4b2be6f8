"""EXL3 routed experts, under tensor or expert parallelism."""

from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ....exl3.format import Exl3Error
from ....exl3.headers import Catalog, Layer
from ....exl3.shards import Cut, Member, Shard
from .loading import add_inlets, add_storage, bypasses_loaders, storage

GATE_UP, DOWN = "exl3_gate_up_", "exl3_down_"
PLACES = {"w1": (GATE_UP, 0), "w3": (GATE_UP, 1), "w2": (DOWN, 0)}


class Exl3MoEMethod(FusedMoEMethodBase):
    """One layer's method. `layers` holds every expert's gate, then up, then down."""

    def __init__(self, moe: FusedMoEConfig, catalog: Catalog, layers: list[list[Layer]]) -> None:
        super().__init__(moe)
        self.catalog, self.layers = catalog, layers
        self.may_stay_empty = bypasses_loaders()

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

        unsupported = {
            f"the activation {layer.activation.value}": (layer.activation.value not in ACTIVATIONS),
            "a scaled or shifted SwiGLU": (layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta),
            "biases": self.moe.has_bias,
        }
        if reasons := [reason for reason, found in unsupported.items() if found]:
            raise Exl3Error(
                f"{self.layers[0][0].name}.trellis belongs to experts with "
                f"{reasons[0]}. EXL3 experts are gated by one of "
                f"{', '.join(ACTIVATIONS)}; use another quantization of this model."
            )

        experts = range(len(self.layers[0]))
        local_id = layer._map_global_expert_id_to_local_expert_id
        held = sorted((e for e in experts if local_id(e) >= 0), key=local_id)
        self.index_of = {expert: index for index, expert in enumerate(held)}
        gate, up, down = ([kind[e] for e in held] for kind in self.layers)
        hidden, ranks = Cut.share(hidden_size), self.moe.tp_size
        inner = Cut.share(intermediate_size_per_partition * ranks, self.moe.tp_rank, ranks)
        self.shards = {
            GATE_UP: Shard([Member(gate, inner), Member(up, inner)], hidden),
            DOWN: Shard([Member(down, hidden)], inner),
        }
        for prefix, shard in self.shards.items():
            add_storage(layer, shard, prefix)
        every = [stored for kind in self.layers for stored in kind]
        for prefix in ("w13_", "w2_"):
            add_inlets(layer, self.catalog, every, partial(self.receive, layer), prefix)

    def receive(
        self,
        layer: Any,
        suffix: str,
        param: Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if expert_id not in self.index_of:
            return False
        prefix, member = PLACES[shard_id]
        lookup, index = storage(layer, prefix), self.index_of[expert_id]
        self.shards[prefix].load(lookup, member, index, suffix, loaded_weight)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        for shard in self.shards.values():
            shard.check_loaded(self.may_stay_empty)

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
        from ....exl3.experts import routed_experts

        if layer.apply_router_weight_on_input:  # only with one expert per token
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        return routed_experts(
            x,
            self.shards[GATE_UP].packed(storage(layer, GATE_UP)),
            self.shards[DOWN].packed(storage(layer, DOWN)),
            topk_ids,
            topk_weights,
            layer.activation.value,
            layer.swiglu_limit,
            layer.expert_map,
        )
