"""The parameters of EXL3 layers, and how a pack's tensors get into them.

Every write goes through the parameter's `weight_loader`. vLLM's layerwise reload replaces both, counts what is written,
and puts the layer back together once it is complete.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from .ledger import Claims, Ledger
from .shards import Lookup, Shard


class Exl3Method(ABC):
    """A quantization method that takes its layer's tensors from the ledger."""

    layer: Any = None

    @abstractmethod
    def claim(self, ledger: Ledger, path: str) -> None: ...


def write(param: Parameter, loaded_weight: Tensor, index: Any = slice(None)) -> None:
    param.data[index].copy_(loaded_weight)


def add_parameter(layer: Module, name: str, tensor: Tensor) -> None:
    parameter = Parameter(tensor, requires_grad=False)
    vars(parameter).update(weight_loader=write)
    layer.register_parameter(name, parameter)


def put(layer: Module, name: str, index: Any, tensor: Tensor) -> None:
    parameter = getattr(layer, name)
    parameter.weight_loader(parameter, tensor, index)


def add_storage(layer: Module, shard: Shard, prefix: str = "exl3_") -> None:
    for name, tensor in shard.allocate().items():
        add_parameter(layer, prefix + name, tensor)


def storage(layer: Module, prefix: str = "exl3_") -> Lookup:
    return lambda name: getattr(layer, prefix + name)


def shard_claims(layer: Module, shard: Shard, prefix: str = "exl3_") -> Claims:
    def receive(member: int, expert: int, suffix: str, tensor: Tensor) -> None:
        for name, index, piece in shard.pieces(member, expert, suffix, tensor):
            put(layer, prefix + name, index, piece)

    return [
        (f"{stored.name}.{suffix}", partial(receive, index, expert, suffix))
        for index, member in enumerate(shard.members)
        for expert, stored in enumerate(member.layers)
        for suffix in stored.suffixes
    ]
