"""What both engines need to split the DSpark draft's main_proj, and to give its small batches to `matmul`."""

from collections.abc import Callable

import torch
from torch import nn

from . import E8M0


def why_no_split(outputs: int, ranks: int, quant_config: object) -> str | None:
    """The engines' loaders shard whole blocks of the scales."""
    block_rows = (getattr(quant_config, "weight_block_size", None) or [1])[0]
    if ranks > 1 and outputs % (ranks * block_rows):
        return f"main_proj's {outputs} outputs do not split into whole blocks of {block_rows}"
    return None


def why_no_kernel(dtype: torch.dtype, device: torch.device, batch_invariant: bool) -> str | None:
    if dtype != torch.bfloat16:
        return "the model is not in bfloat16"
    if torch.version.hip or device.type not in ("cuda", "cpu"):
        return "the Triton kernel is for NVIDIA GPUs"
    if batch_invariant:
        return "deterministic inference needs one kernel for all batch sizes"
    return None


def _reads_the_same(now: torch.Tensor | None, before: torch.Tensor) -> bool:
    if now is None or not now.is_contiguous():
        return False
    if before.dtype in E8M0 and now.dtype == torch.float32:  # as DeepGEMM wants its scales on Hopper
        return torch.equal(now, before.view(torch.float8_e8m0fnu).float())
    return now.dtype == before.dtype and torch.equal(now.view(torch.uint8), before.view(torch.uint8))


def process_unless_it_repacks(layer: nn.Module, process: Callable[[nn.Module], None]) -> bool:
    """Let the engine's method prepare a loaded layer, and return whether `matmul` can share the result.

    Some back ends shuffle or requantize the weight, in place and without a trace. Only comparing shows it. Then that is
    undone, so that the layer keeps one copy, at the same address, and the engine's method must not be used.
    """
    attributes, parameters = set(vars(layer)), dict(layer.named_parameters(recurse=False))
    storage = {name: value.data for name, value in parameters.items()}
    loaded = {name: data.clone() for name, data in storage.items()}
    process(layer)
    if all(_reads_the_same(getattr(layer, name, None), before) for name, before in loaded.items()):
        return True
    for name in (vars(layer).keys() - attributes) | dict(layer.named_parameters(recurse=False)).keys():
        delattr(layer, name)
    for name, parameter in parameters.items():
        parameter.data = storage[name].copy_(loaded[name])
        layer.register_parameter(name, parameter)
    return False
