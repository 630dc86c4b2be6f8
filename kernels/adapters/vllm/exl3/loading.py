"""How EXL3 tensors get through the models' own loaders.

A loader looks up the parameter that is named like a tensor of the checkpoint, and calls
its `weight_loader`. So a layer has an empty parameter, an *inlet*, for each suffix, and
keeps what arrives in parameters of other names.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter
from vllm.config import get_current_vllm_config

from ....exl3.headers import Catalog, Layer
from ....exl3.shards import Lookup, Shard

DTYPES = {"trellis": torch.int16, "su": torch.int16, "sv": torch.int16, "mcg": torch.int32, "mul1": torch.int32}
# An overlay may leave these in the files of the checkpoint that it was made from.
SUPERSEDED = ("weight", "weight_scale", "weight_scale_inv")


def add_inlets(
    module: Module, catalog: Catalog, layers: Iterable[Layer], receive: Callable[..., Any], prefix: str = ""
) -> None:
    """Have `receive(suffix, param, tensor, ...)` called for each tensor of `layers`."""
    suffixes: set[str] = set()
    for layer in layers:
        suffixes.update(layer.suffixes)
        if layer.name in catalog.weights:
            suffixes.update(SUPERSEDED)
    for suffix in sorted(suffixes):
        add_inlet(module, prefix + suffix, partial(receive, suffix), DTYPES.get(suffix))


def add_inlet(module: Module, name: str, receive: Callable[..., Any], dtype: torch.dtype | None = None) -> None:
    inlet = Parameter(torch.empty(0, dtype=dtype or torch.half), requires_grad=False)
    vars(inlet).update(weight_loader=receive)
    module.register_parameter(name, inlet)


def add_storage(module: Module, shard: Shard, prefix: str = "exl3_") -> None:
    for name, tensor in shard.allocate().items():
        parameter = Parameter(tensor, requires_grad=False)
        module.register_parameter(prefix + name, parameter)


def storage(module: Module, prefix: str = "exl3_") -> Lookup:
    return lambda name: getattr(module, prefix + name)


def bypasses_loaders() -> bool:
    """Whether the load format fills parameters without calling `weight_loader`."""
    load_format = str(get_current_vllm_config().load_config.load_format)
    return any(word in load_format for word in ("dummy", "sharded", "tensorizer"))
