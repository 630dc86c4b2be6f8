"""EXL3 routed experts, under tensor or expert parallelism."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ....exl3.format import Exl3Error
from ....exl3.headers import Layer
from ....exl3.ledger import Ledger
from ....exl3.packed import Packed
from ....exl3.shards import Cut, Member, Shard
from .storage import Exl3Method, add_parameter, add_storage, put, shard_claims, storage

GATE_UP, DOWN = "exl3_gate_up_", "exl3_down_"


class Exl3MoEMethod(FusedMoEMethodBase, Exl3Method):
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

        self.layer = layer
        experts = range(len(self.layers[0]))
        local_id = layer._map_global_expert_id_to_local_expert_id
        held = sorted((e for e in experts if local_id(e) >= 0), key=local_id)
        gate, up, down = ([kind[e] for e in held] for kind in self.layers)
        hidden, ranks = Cut.share(hidden_size), self.moe.tp_size
        inner = Cut.share(intermediate_size_per_partition * ranks, self.moe.tp_rank, ranks)
        self.shards = {
            GATE_UP: Shard([Member(gate, inner), Member(up, inner)], hidden),
            DOWN: Shard([Member(down, hidden)], inner),
        }
        for prefix, shard in self.shards.items():
            add_storage(layer, shard, prefix)
            if self.moe.has_bias:
                add_parameter(layer, f"{prefix}bias", torch.empty(shard.experts, shard.outputs, dtype=torch.float16))

    def claim(self, ledger: Ledger, path: str) -> None:
        every = [stored for kind in self.layers for stored in kind]
        biased = ledger.pack.biases(every, self.moe.has_bias)
        claims = []
        for prefix, shard in self.shards.items():
            claims += shard_claims(self.layer, shard, prefix)
            for index, member in enumerate(shard.members if biased else ()):
                receive = partial(self._receive_bias, prefix, index)
                claims += [(f"{stored.name}.bias", partial(receive, e)) for e, stored in enumerate(member.layers)]
        ledger.claim(path, claims, elsewhere=every)

    def _receive_bias(self, prefix: str, member: int, expert: int, bias: torch.Tensor) -> None:
        shard = self.shards[prefix]
        cut, first = shard.members[member].outputs, shard.starts[member]
        own = bias.new_zeros(len(cut.blocks))
        if prefix == GATE_UP or self.moe.tp_rank == 0:  # the ranks' results are summed
            own[: cut.stop - cut.start] = bias[cut.start : cut.stop]
        put(self.layer, f"{prefix}bias", (expert, slice(first, first + len(own))), own)

    def _packed(self, layer: Any, prefix: str) -> Packed:
        lookup = storage(layer, prefix)
        return self.shards[prefix].packed(lookup)._replace(bias=lookup("bias") if self.moe.has_bias else None)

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
            self._packed(layer, GATE_UP),
            self._packed(layer, DOWN),
            topk_ids,
            topk_weights,
            layer.activation.value,
            layer.swiglu_limit or (7.0 if layer.activation.value == "swigluoai" else None),
            layer.expert_map,
        )
