"""Builds an EXL3 model, and puts a ledger in front of its `load_weights`.

The tensors of EXL3 layers go straight to those layers. A quantized matrix whose layer is an ordinary one, as in vision
towers, embeddings and `nn.Linear`, is decoded. The model's own loader gets the remaining, ordinary tensors.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from ....exl3.architectures import ALWAYS_TIED, LOSES_ROUTING_BIAS
from ....exl3.format import Exl3Error
from ....exl3.headers import ADVICE, Layer
from ....exl3.ledger import Claims, Ledger, decoded_table, decoded_weight, joined_bias
from ....exl3.names import in_tower
from ....exl3.pack import ROUTING_BIAS, Pack, is_padded, member_sizes
from .config import Exl3Config
from .hooks import BUILDING
from .linear import Exl3HeadMethod, output_parts
from .storage import Exl3Method

logger = init_logger(__name__)

# Load formats that fill the parameters without a complete first call of `load_weights`.
BYPASSING_FORMATS = ("dummy", "sharded", "tensorizer")
# What no loaded parameter starts with.
UNFILLED = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), -torch.inf) | {
    torch.int32: -(2**31),
    torch.int64: -(2**63),
}


def build(initialize: Callable[[], nn.Module], vllm_config: VllmConfig, model_config: ModelConfig) -> nn.Module:
    config = vllm_config.quant_config
    if not (isinstance(config, Exl3Config) and config.source == model_config.model):  # a draft model's own pack
        config = VllmConfig.get_quantization_config(model_config, vllm_config.load_config)
    speculation = vllm_config.speculative_config
    drafter = model_config.runner_type == "draft" and not (speculation and speculation.method == "draft_model")
    pack = Pack(config.catalog, config.hf_config, drafter)
    if model_config.hf_config.model_type in ALWAYS_TIED:
        model_config.hf_config.tie_word_embeddings = True
    elif pack.has_head:
        model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = False
    token = BUILDING.set((config, pack))
    try:
        model = initialize()
    finally:
        BUILDING.reset(token)

    ledger, decoded = Ledger(pack), 0
    for path, module in model.named_modules():
        if isinstance(module, ParallelLMHead) and isinstance(module.quant_method, Exl3HeadMethod):
            module.quant_method.finish(module, for_lora=vllm_config.lora_config is not None)  # may replace the method
        if isinstance(method := getattr(module, "quant_method", None), Exl3Method):
            if method.layer is module:  # a MoE layer's runner shows its experts' method too
                method.claim(ledger, path)
        elif claims := _decoding(pack, config, path, module):
            ledger.claim(path, claims)
            decoded += 1
    _claim_routing_biases(ledger, model)
    encoder_only = model_config.multimodal_config is not None and model_config.multimodal_config.mm_encoder_only
    ledger.close(
        whole=not (drafter or encoder_only or vllm_config.parallel_config.pipeline_parallel_size > 1),
        towers=any(in_tower(name) for name, _ in model.named_parameters()),
    )
    if decoded:
        logger.info("EXL3: %d layers are decoded to %s as they are loaded.", decoded, model_config.dtype)
    complete = not any(word in str(vllm_config.load_config.load_format) for word in BYPASSING_FORMATS)
    vars(model)["load_weights"] = ClosedLoader(model, ledger, drafter, complete)
    record_metadata_for_reloading(model)  # again, since some parameters and their loaders have changed
    return model


def _decoding(pack: Pack, config: Exl3Config, path: str, module: nn.Module) -> Claims:
    """The claims of an ordinary layer that the pack stores quantized, or padded."""
    if not isinstance(module, LinearBase | nn.Linear | VocabParallelEmbedding | nn.Embedding):
        return []
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or isinstance(module, ParallelLMHead):
        return []
    names = [path, getattr(module, "prefix", "") or path]
    if isinstance(module, VocabParallelEmbedding | nn.Embedding):
        if not (table := next(filter(None, map(pack.tables.find, names)), None)):
            return []
        shape = module.num_embeddings, module.embedding_dim
        return decoded_table(pack, table, shape, weight.dtype, weight.device, partial(_deliver, module, "weight"))
    if isinstance(module, nn.Linear):
        inputs, parts = module.in_features, [module.out_features]
    elif isinstance(module.quant_method, UnquantizedLinearMethod):
        inputs, parts = module.input_size, output_parts(module)
    else:
        return []
    found = (pack.members(pack.member_names(name, config.packed_modules_mapping)) for name in names)
    members = next(filter(None, found), [])
    if not (any(isinstance(member, Layer) for member in members) or is_padded(members, inputs, sum(parts))):
        return []
    sizes = member_sizes(members, parts)
    biases = pack.biases(members, module.bias is not None)
    claims = decoded_weight(members, sizes, inputs, weight.device, partial(_deliver, module, "weight"))
    return claims + joined_bias(biases, sizes, partial(_deliver, module, "bias"))


def _claim_routing_biases(ledger: Ledger, model: nn.Module) -> None:
    """A model's loader may not know the name that the converter gave a router's bias, and would skip it."""
    pack = ledger.pack
    for name, bias in model.named_parameters():
        if not name.endswith(ROUTING_BIAS):
            continue
        if stored := pack.routing_bias(name):
            ledger.claim(name, [(stored, partial(_overwrite, bias, False))], copy=True)
        elif pack.config.get("model_type") in LOSES_ROUTING_BIAS:
            logger.warning_once("This EXL3 pack has lost the routers' bias. Like exllamav3, vLLM routes without it.")
            # It is zeroed when a tensor of its layer arrives, so that a reload restores it too.
            triggers = [f"{layer.name}.trellis" for layer in pack.layers_beside(name)[:1]]
            ledger.claim(name, [(trigger, partial(_overwrite, bias, True)) for trigger in triggers], copy=True)


def _overwrite(parameter: nn.Parameter, zero: bool, tensor: Tensor) -> None:
    parameter.data[:] = 0 if zero else tensor.flatten()


def _deliver(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Load a whole tensor through the parameter's own loader, which takes this rank's share."""
    parameter = getattr(module, name)
    getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor.to(parameter.dtype))


class ClosedLoader:
    """Stands in for a model's `load_weights`. Later calls are weight updates, which may be partial."""

    def __init__(self, model: nn.Module, ledger: Ledger, drafter: bool, complete: bool) -> None:
        self.model, self.ledger, self.drafter, self.complete = model, ledger, drafter, complete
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
            raise Exl3Error(f"No tensor of the pack fills the model's {missing[0]} ({len(missing)} in all). {ADVICE}")
        return loaded

    def _watched(self) -> dict[str, nn.Parameter]:
        """All but the optional scales of the KV cache, and the embeddings and head that a drafter gets later."""
        exempt = {
            id(parameter)
            for module in self.model.modules()
            if isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
            or (self.drafter and isinstance(module, VocabParallelEmbedding))
            for parameter in module.parameters(recurse=False)
        }
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if id(parameter) not in exempt and parameter.dtype in UNFILLED and parameter.numel()
        }


def _first(parameter: nn.Parameter) -> Tensor:
    return parameter.data[(0,) * parameter.dim()]
