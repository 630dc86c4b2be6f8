"""The quant methods of an lm_head under VLLM_INT8_LM_HEAD.

The quantized tensors belong to the method, not to the layer. To the loaders the
layer still has one parameter, `weight`, and whatever writes it requantizes in
place, so captured CUDA graphs stay valid.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from ... import int8_head


class Int8HeadMethod(QuantizeMethodBase):
    """Serves an untied head whose unquantized weight has been freed.

    Not an `UnquantizedEmbeddingMethod`: that would promise a readable weight.
    """

    def __init__(
        self, mode: str, weight: nn.Parameter, gain: Callable[[], torch.Tensor | None], vocabulary: int
    ) -> None:
        self.mode, self.gain = mode, gain
        self.vocabulary = vocabulary  # this shard's rows, less its padding
        self.head = int8_head.quantize_for(mode, weight, gain())

    def create_weights(self, layer: VocabParallelEmbedding, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("an INT8 lm-head is made from a loaded one")

    def apply(
        self,
        layer: VocabParallelEmbedding,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        return int8_head.project(self.mode, x, self.head, layer.weight, bias, dtype, self.vocabulary)

    def process_weights_after_loading(self, layer: VocabParallelEmbedding) -> None:
        # A layerwise reload has put a whole weight on the layer. Next it copies
        # the layer's parameters into the old ones, so the shapes must agree.
        if layer.weight.numel():
            self.head.fill(layer.weight)
            layer.weight = nn.Parameter(layer.weight[:0], requires_grad=False)

    def free(self, layers: list[VocabParallelEmbedding]) -> None:
        stand_in = FreedWeight.replacing(layers[0].weight, self.head)
        for layer in layers:
            layer.weight = stand_in
            layer.register_state_dict_pre_hook(_refuse_state_dict)


class KeptInt8HeadMethod(Int8HeadMethod, UnquantizedEmbeddingMethod):
    """Serves a head beside its unquantized weight, and an embedding tied to it."""

    def __init__(
        self, mode: str, weight: nn.Parameter, gain: Callable[[], torch.Tensor | None], vocabulary: int
    ) -> None:
        super().__init__(mode, weight, gain, vocabulary)
        self.weight = weight

    def process_weights_after_loading(self, layer: VocabParallelEmbedding) -> None:
        self.head.fill(layer.weight)

    def follow_loader(self) -> None:
        """Requantize after a bare `model.load_weights`, as RL trainers call it."""
        load = self.weight.weight_loader  # type: ignore[attr-defined]

        def weight_loader(param: nn.Parameter, *args: Any, **kwargs: Any) -> None:
            load(param, *args, **kwargs)
            self.head.fill(param)

        self.weight.weight_loader = weight_loader  # type: ignore[attr-defined]


class FreedWeight(nn.Parameter):
    """Has a freed weight's dtype, device and width, and no rows.

    What is loaded or copied into it is quantized into the int8 head.
    """

    head: int8_head.QuantizedHead
    load: Callable[[nn.Parameter, torch.Tensor], None]

    @classmethod
    def replacing(cls, weight: nn.Parameter, head: int8_head.QuantizedHead) -> "FreedWeight":
        self = cls(weight.data.new_empty((0, head.hidden)), requires_grad=False)
        self.head, self.load = head, weight.weight_loader  # type: ignore[attr-defined]
        return self

    def weight_loader(self, param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        # Sharded where the update lies: the device may have no room for it.
        shape = len(self.head.values), self.head.hidden
        shard = nn.Parameter(loaded_weight.new_empty(shape, dtype=self.dtype), requires_grad=False)
        vars(shard).update(input_dim=1, output_dim=0)
        self.load(shard, loaded_weight)
        self.head.fill(shard)

    def copy_(self, src: torch.Tensor, non_blocking: bool = False) -> "FreedWeight":
        """Take an update that is already sharded (`is_checkpoint_format=False`)."""
        self.head.fill(src.to(self.dtype))
        return self


def _refuse_state_dict(*args: Any) -> NoReturn:
    raise RuntimeError(
        "VLLM_INT8_LM_HEAD=1 has freed the lm_head's weight, so this model cannot "
        "be saved. Unset it, or set it to 'exact', which keeps the weight."
    )
