"""The quant method of an lm_head under SGLANG_INT8_LM_HEAD.

The quantized tensors belong to the method, not to the layer. To the loaders the layer still has one parameter,
`weight`. Every update requantizes in place, so captured CUDA graphs stay valid.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod
from torch import nn

from ... import int8_head

Gain = Callable[[], torch.Tensor | None]
FREED = "SGLANG_INT8_LM_HEAD has freed the lm_head's weight, so {}. Unset it, or set it to 'exact', which keeps it."


class Int8HeadMethod(UnquantizedEmbeddingMethod):
    """Serves one layer. If that is also the embedding, its lookups read the unquantized weight."""

    def __init__(
        self, head: int8_head.QuantizedHead, mode: str, gain: Gain, vocabulary: int, dtype: torch.dtype
    ) -> None:
        """``vocabulary`` is this shard's rows, less its padding, and ``dtype`` is that of the logits."""
        self.head, self.mode, self.gain, self.vocabulary, self.dtype = head, mode, gain, vocabulary, dtype

    @torch.compiler.disable  # the number of rows chooses the kernels
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weight = layer.weight
        return int8_head.project(self.mode, x.to(weight.dtype), self.head, weight, bias, self.dtype, self.vocabulary)

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang ends every kind of update with this call."""
        self.head.set_gain(self.gain())
        if layer.weight.numel():
            self.head.fill(layer.weight)


def free_weight(layer: Any, head: int8_head.QuantizedHead) -> None:
    """Leave the weight without rows, and quantize what is loaded into it.

    It stays the same parameter, because some models keep a dictionary of theirs for later updates.
    """
    weight, load, shape = layer.weight, layer.weight.weight_loader, layer.weight.shape

    def weight_loader(param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        # Sharded where the update lies: the device may have no room for it.
        shard = nn.Parameter(loaded_weight.new_empty(shape, dtype=param.dtype), requires_grad=False)
        vars(shard).update(input_dim=1, output_dim=0)
        load(shard, loaded_weight)
        head.fill(shard)

    def refuse_state_dict(*args: Any) -> NoReturn:
        raise RuntimeError(layer._weight_export_error)

    weight.data = weight.new_empty(0, shape[1])
    weight.weight_loader = layer.weight_loader = weight_loader
    layer._weight_export_error = FREED.format("the model's weights cannot be saved, read or sent")
    layer._direct_weight_update_error = FREED.format("load_format='direct' cannot write it")
    layer.register_state_dict_pre_hook(refuse_state_dict)


def direct_update_error(model: nn.Module) -> str | None:
    """For releases that do not look for a layer's objection to a direct update themselves."""
    return next(filter(None, (getattr(layer, "_direct_weight_update_error", None) for layer in model.modules())), None)
