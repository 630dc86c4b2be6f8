"""EXL3 linear layers, heads and routed experts, as SGLang divides them among ranks."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.linear import LinearBase, MergedColumnParallelRepeatedLinear, QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase, QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from ....exl3.architectures import pads_value_heads
from ....exl3.dense import DenseMethod, HeadMethod, exl3_linear, exl3_linear_fake, output_parts
from ....exl3.format import Exl3Error
from ....exl3.headers import Layer
from ....exl3.names import HEAD, in_tower
from ....exl3.pack import Matrix, Pack, is_float
from ....exl3.routed import ExpertsMethod
from ....exl3.shards import Cut
from .limits import check_experts

# Qwen3-Next stores each key head's outputs together, so a rank takes one range, whatever parts the layer declares.
GROUPED_BY_HEAD = (".linear_attn.in_proj_qkvz", ".linear_attn.in_proj_ba")

# One opaque operator, since the number of rows decides which kernels run.
torch.library.custom_op("forkq::exl3_linear", exl3_linear, mutates_args=()).register_fake(exl3_linear_fake)


def method_for(
    pack: Pack, members_of: Callable[[str], list[Matrix]], layer: Any, prefix: str
) -> QuantizeMethodBase | None:
    if isinstance(layer, FusedMoE):
        check_experts(layer)
        experts = pack.experts(prefix, layer.num_experts, ("gate_proj", "up_proj", "down_proj"))
        return Exl3MoEMethod(experts) if experts else None
    if isinstance(layer, ParallelLMHead):
        stored = pack.layers.find(prefix or HEAD)
        return None if stored is None else Exl3HeadMethod(stored)
    if not isinstance(layer, LinearBase):
        return None
    members = members_of(prefix)
    if not members:
        pack.check_unmatched(prefix, layer.input_size, output_parts(layer))
    if other := next((m for m in members if not (isinstance(m, Layer) or is_float(m))), None):
        raise Exl3Error(f"{other.name}.weight is neither EXL3 nor unquantized, which SGLang cannot load. Use vLLM.")
    # A tower is decoded at load. Its batches are large, and its sizes rarely divide among ranks.
    if all(map(is_float, members)) or in_tower(members[0].name):
        return UnquantizedLinearMethod()
    if isinstance(layer, MergedColumnParallelRepeatedLinear):
        raise Exl3Error(f"{prefix} is split among ranks only in part, so it cannot be EXL3. Use vLLM for this pack.")
    return Exl3LinearMethod(members, isinstance(layer, QKVParallelLinear) and pads_value_heads(pack.config))


class Exl3LinearMethod(DenseMethod, LinearMethodBase):
    operator = staticmethod(torch.ops.forkq.exl3_linear)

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
        rank, _ = get_group_rank_size(layer.tp_group)
        ranks = input_size // input_size_per_partition
        inputs = Cut.share(input_size, rank % ranks, ranks)
        ranks = output_size // sum(output_partition_sizes)
        shares = [(rank % ranks, ranks)] * len(output_partition_sizes)
        if isinstance(layer, QKVParallelLinear):  # keys and values have a group of their own, and may be replicated
            rank, ranks = get_group_rank_size(layer.kv_tp_group)
            shares[1:] = [(rank // layer.num_kv_head_replicas, ranks // layer.num_kv_head_replicas)] * 2
        if len(self.members) == 1 and len(shares) > 1 and max(of for _, of in shares) > 1:
            if not self.members[0].name.endswith(GROUPED_BY_HEAD):
                raise Exl3Error(
                    f"{self.members[0].name}.trellis holds several projections in an order that only the model's own "
                    "loader knows, so it cannot be divided. Use --pp-size instead of --tp-size."
                )
            shares, output_partition_sizes = shares[:1], [sum(output_partition_sizes)]
        parts = [Cut.share(size * of, own, of) for size, (own, of) in zip(output_partition_sizes, shares, strict=True)]
        self.plan(layer, inputs, parts, params_dtype)


class Exl3HeadMethod(HeadMethod, Exl3LinearMethod):
    def __init__(self, stored: Layer) -> None:
        super().__init__(stored)
        self.dtype = torch.get_default_dtype()  # the model's, while it is built

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """SGLang asks for fp32 logits by passing fp32 activations."""
        return super().apply(layer, x.to(self.dtype), bias, dtype or x.dtype)


class Exl3MoEMethod(FusedMoEMethodBase, ExpertsMethod):
    """It has no runner, so SGLang hands it the router's choices as this rank's expert numbers."""

    def __init__(self, layers: list[list[Layer]]) -> None:
        self.layers = layers

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        held = range(layer.moe_ep_rank * num_experts, (layer.moe_ep_rank + 1) * num_experts)
        inner = Cut.share(intermediate_size_per_partition * layer.moe_tp_size, layer.moe_tp_rank, layer.moe_tp_size)
        self.plan(layer, held, Cut.share(hidden_size), inner, layer.with_bias)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        config = self.moe_runner_config = moe_runner_config
        plain = config.gemm1_alpha is config.gemm1_beta is config.gemm1_clamp_limit is config.swiglu_limit is None
        if not (config.activation in ("silu", "gelu", "gelu_tanh") and plain and config.is_gated) or config.no_combine:
            raise Exl3Error(
                f"{self.layers[0][0].name}.trellis belongs to experts with the activation {config.activation} (alpha "
                f"{config.gemm1_alpha}, limit {config.gemm1_clamp_limit}). EXL3 experts must be gated, use plain SiLU "
                "or GELU, and be summed by their layer. Use vLLM, or another quantization of this model."
            )

    @torch.compiler.disable  # the number of tokens chooses the kernels
    def apply(self, layer: Any, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        from ....exl3.serving import routed_experts  # needs Triton

        config, x, routing = self.moe_runner_config, dispatch_output.hidden_states, dispatch_output.topk_output
        shares = routing.topk_weights
        if config.apply_router_weight_on_input:  # only with one expert per token
            x, shares = x * shares.to(x.dtype), torch.ones_like(shares)
        # SGLang's models leave this factor to the experts on CUDA, and apply it themselves elsewhere.
        if x.is_cuda and config.routed_scaling_factor not in (None, 1):
            shares = shares * config.routed_scaling_factor
        y = routed_experts(x, *self.weights(layer), routing.topk_ids, shares, config.activation)
        return StandardCombineInput(hidden_states=y)
