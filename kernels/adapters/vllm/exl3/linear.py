"""EXL3 linear layers and heads, as vLLM divides them among ranks."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import direct_register_custom_op

from ....exl3.dense import DenseMethod, HeadMethod, exl3_linear, exl3_linear_fake
from ....exl3.shards import Cut, Shard

# One opaque operator, since the number of rows decides which kernels run.
direct_register_custom_op("exl3_linear", exl3_linear, fake_impl=exl3_linear_fake)


class Exl3LinearMethod(DenseMethod, LinearMethodBase):
    operator = staticmethod(torch.ops.vllm.exl3_linear)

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
        ranks = input_size // input_size_per_partition
        inputs = Cut.share(input_size, layer.tp_rank % ranks, ranks)
        ranks = output_size // sum(output_partition_sizes)
        parts = []
        for index, size in enumerate(output_partition_sizes):
            copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
            shares, rank = ranks // copies, layer.tp_rank % ranks // copies
            parts.append(Cut.share(size * shares, rank, shares))
        self.plan(layer, inputs, parts, params_dtype)

    def hold(self, layer: Any, shard: Shard) -> None:
        super().hold(layer, shard)
        # LoRA and MLA learn a quantized layer's device from this name.
        layer.register_buffer("qweight", torch.empty(0), persistent=False)


class Exl3HeadMethod(HeadMethod, Exl3LinearMethod):
    def finish(self, layer: Any, for_lora: bool) -> None:
        """Called once the model is built, and may have tied the head to its embeddings."""
        if hasattr(layer, "weight"):  # the embeddings are exact, and in memory anyway
            self.release(layer)
            del layer.qweight
            layer.quant_method = UnquantizedEmbeddingMethod()
        elif for_lora:  # its logits processor asks the weight for a dtype and a device
            layer.weight = layer.qweight.new_empty(0)
