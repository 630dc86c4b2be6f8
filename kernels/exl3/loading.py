"""Puts a ledger in front of a model's ``load_weights``, in any engine.

The tensors of EXL3 layers go straight to those layers. A quantized matrix whose layer is an ordinary one, as in vision
towers, embeddings and ``nn.Linear``, is decoded. The model's own loader gets the remaining, ordinary tensors.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .architectures import LOSES_ROUTING_BIAS
from .dense import output_parts
from .format import Exl3Error
from .headers import MISMATCH, Layer
from .ledger import Claims, Ledger, decoded_table, decoded_weight, joined_bias
from .pack import ROUTING_BIAS, Pack, is_padded, member_sizes
from .storage import write

# What no loaded parameter starts with.
UNFILLED = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), -torch.inf) | {
    torch.int32: -(2**31),
    torch.int64: -(2**63),
}


def decoding(pack: Pack, fused: Mapping[str, Sequence[str]], path: str, module: Any) -> Claims:
    """The claims of an unquantized embedding or linear layer that the pack stores quantized, or padded."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None:
        return []
    names = [path, getattr(module, "prefix", "") or path]
    if hasattr(module, "num_embeddings"):
        if not (table := next(filter(None, map(pack.tables.find, names)), None)):
            return []
        shape = module.num_embeddings, module.embedding_dim
        return decoded_table(pack, table, shape, weight.dtype, weight.device, partial(_deliver, module, "weight"))
    if isinstance(module, nn.Linear):
        inputs, parts = module.in_features, [module.out_features]
    else:
        inputs, parts = module.input_size, output_parts(module)
    found = (pack.members(pack.member_names(name, fused)) for name in names)
    members = next(filter(None, found), [])
    if not (any(isinstance(member, Layer) for member in members) or is_padded(members, inputs, sum(parts))):
        return []
    sizes = member_sizes(members, parts)
    biases = pack.biases(members, module.bias is not None)
    claims = decoded_weight(members, sizes, inputs, weight.device, partial(_deliver, module, "weight"))
    return claims + joined_bias(biases, sizes, partial(_deliver, module, "bias"))


def claim_routing_biases(ledger: Ledger, model: nn.Module, warn: Callable[[str], None]) -> None:
    """A model's loader may not know the name that the converter gave a router's bias, and would skip it."""
    pack = ledger.pack
    for name, bias in model.named_parameters():
        if not name.endswith(ROUTING_BIAS):
            continue
        if stored := pack.routing_bias(name):
            ledger.claim(name, [(stored, partial(_overwrite, bias, False))], copy=True)
        elif pack.config.get("model_type") in LOSES_ROUTING_BIAS:
            warn("This EXL3 pack has lost the routers' bias. Like exllamav3, the engine routes without it.")
            # It is zeroed when a tensor of its layer arrives, so that a reload restores it too.
            triggers = [f"{layer.name}.trellis" for layer in pack.layers_beside(name)[:1]]
            ledger.claim(name, [(trigger, partial(_overwrite, bias, True)) for trigger in triggers], copy=True)


def _overwrite(parameter: nn.Parameter, zero: bool, tensor: Tensor) -> None:
    parameter.data[:] = 0 if zero else tensor.flatten()


def _deliver(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Load a whole tensor through the parameter's own loader, which takes this rank's share."""
    parameter = getattr(module, name)
    getattr(parameter, "weight_loader", write)(parameter, tensor.to(parameter.dtype))


class ClosedLoader:
    """Stands in for a model's `load_weights`. Later calls are weight updates, which may be partial."""

    def __init__(self, model: nn.Module, ledger: Ledger, complete: bool, optional: Callable[[nn.Module], bool]) -> None:
        """The pack need not fill the parameters of a module that is ``optional``."""
        self.model, self.ledger, self.complete, self.optional = model, ledger, complete, optional
        self.load: Callable[..., set[str] | None] = getattr(model, "load_weights")  # noqa: B009

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> set[str] | None:
        complete, self.complete = self.complete, False
        return self._load_all(weights) if complete else self.load(self.ledger.route(weights))

    def _load_all(self, weights: Iterable[tuple[str, Tensor]]) -> set[str] | None:
        watched = self._watched()
        before = {name: _first(parameter).clone() for name, parameter in watched.items()}
        for parameter in watched.values():
            _first(parameter).fill_(UNFILLED[parameter.dtype])
        loaded = self.load(self.ledger.route(weights, once=True))
        self.ledger.check_arrived()
        unfilled = set()
        for name, parameter in watched.items():
            if _first(parameter) == UNFILLED[parameter.dtype]:
                _first(parameter).copy_(before[name])
                unfilled.add(name)
        # A loader may report an optional parameter as loaded and leave it at its default.
        if missing := sorted(unfilled - set(loaded or ())):
            raise Exl3Error(
                f"No tensor of the pack fills the model's {missing[0]} ({len(missing)} in all). {MISMATCH} If it does, "
                "download or convert the checkpoint again."
            )
        return loaded

    def _watched(self) -> dict[str, nn.Parameter]:
        exempt = {
            id(parameter)
            for module in self.model.modules()
            if self.optional(module)
            for parameter in module.parameters(recurse=False)
        }
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if id(parameter) not in exempt and parameter.dtype in UNFILLED and parameter.numel()
        }


def _first(parameter: nn.Parameter) -> Tensor:
    return parameter.data[(0,) * parameter.dim()]
