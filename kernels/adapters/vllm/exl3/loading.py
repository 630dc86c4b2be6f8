"""Builds an EXL3 model, and puts the closed loader in front of its `load_weights`."""

from collections.abc import Callable
from functools import partial

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from ....exl3.architectures import ALWAYS_TIED
from ....exl3.ledger import Ledger
from ....exl3.loading import ClosedLoader, claim_routing_biases, decoding
from ....exl3.names import in_tower
from ....exl3.pack import Pack
from ....exl3.storage import Exl3Method
from .config import Exl3Config
from .hooks import BUILDING
from .linear import Exl3HeadMethod

logger = init_logger(__name__)

# Load formats that fill the parameters without a complete first call of `load_weights`.
BYPASSING_FORMATS = ("dummy", "sharded", "tensorizer")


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
        elif _is_ordinary(module) and (claims := decoding(pack, config.packed_modules_mapping, path, module)):
            ledger.claim(path, claims)
            decoded += 1
    claim_routing_biases(ledger, model, logger.warning_once)
    encoder_only = model_config.multimodal_config is not None and model_config.multimodal_config.mm_encoder_only
    ledger.close(
        whole=not (drafter or encoder_only or vllm_config.parallel_config.pipeline_parallel_size > 1),
        towers=any(in_tower(name) for name, _ in model.named_parameters()),
    )
    if decoded:
        logger.info("EXL3: %d layers are decoded to %s as they are loaded.", decoded, model_config.dtype)
    complete = not any(word in str(vllm_config.load_config.load_format) for word in BYPASSING_FORMATS)
    vars(model)["load_weights"] = ClosedLoader(model, ledger, complete, partial(_is_optional, drafter))
    record_metadata_for_reloading(model)  # again, since some parameters and their loaders have changed
    return model


def _is_ordinary(module: nn.Module) -> bool:
    """Whether this is an unquantized embedding or linear layer."""
    if isinstance(module, LinearBase):
        return isinstance(module.quant_method, UnquantizedLinearMethod)
    layers = nn.Linear | nn.Embedding | VocabParallelEmbedding
    return isinstance(module, layers) and not isinstance(module, ParallelLMHead)


def _is_optional(drafter: bool, module: nn.Module) -> bool:
    """The scales of the KV cache may be missing, and a drafter gets its embeddings and head later."""
    scales = isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
    return scales or (drafter and isinstance(module, VocabParallelEmbedding))
