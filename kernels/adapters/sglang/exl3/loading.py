"""Builds an EXL3 model, and puts the closed loader in front of its `load_weights`."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_loader.weight_utils import download_weights_from_hf
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from ....checkpoints.headers import read_headers
from ....exl3.architectures import ALWAYS_TIED, check_architecture
from ....exl3.format import Exl3Error
from ....exl3.headers import read_catalog
from ....exl3.ledger import Ledger
from ....exl3.loading import ClosedLoader, claim_routing_biases, decoding
from ....exl3.names import in_tower
from ....exl3.pack import Pack
from ....exl3.storage import Exl3Method
from .config import Exl3Config
from .hooks import BUILDING
from .limits import check_model
from .methods import Exl3HeadMethod

logger = logging.getLogger(__name__)
warn_once = cache(logger.warning)


def build(construct: Callable[[], nn.Module], model_config: Any, load_config: Any, config: Exl3Config) -> nn.Module:
    check_model(model_config, load_config)
    pack = config.pack = _read_pack(model_config, load_config)
    if warning := check_architecture(pack.config):
        warn_once(warning)
    for mapper in config.mappers:
        pack.add_names(mapper._map_name)
    if model_config.hf_config.model_type in ALWAYS_TIED:
        model_config.hf_config.tie_word_embeddings = True
    elif pack.has_head:
        model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = False
    rope = pack.config.get("rope_parameters") or {}
    if pack.config.get("model_type") == "qwen3_next" and "rope_theta" in rope:  # SGLang looks only beside them
        model_config.hf_config.rope_theta = rope["rope_theta"]
    token = BUILDING.set(config)
    try:
        model = construct()
    except AttributeError as error:
        if not str(error).endswith("has no attribute 'weight'"):
            raise
        raise Exl3Error(f"SGLang's model reads the weight of a layer that is EXL3 ({error}). Use vLLM.") from error
    finally:
        BUILDING.reset(token)

    ledger, decoded = Ledger(pack), 0
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, Exl3HeadMethod) and hasattr(module, "weight"):  # the model has tied it
            method.release(module)
            vars(module)["quant_method"] = UnquantizedEmbeddingMethod()
        elif isinstance(method, Exl3Method):
            if method.layer is module:
                method.claim(ledger, path)
        elif _is_ordinary(module) and (claims := decoding(pack, config.packed_modules_mapping, path, module)):
            ledger.claim(path, claims)
            decoded += 1
    claim_routing_biases(ledger, model, warn_once)
    towers = any(in_tower(name) for name, _ in model.named_parameters())
    ledger.close(whole=get_parallel().pp_size == 1, towers=towers)
    if decoded:
        logger.info("EXL3: %d layers are decoded to %s as they are loaded.", decoded, model_config.dtype)
    loader = ClosedLoader(model, ledger, load_config.load_format != "dummy", optional=lambda module: False)
    vars(model)["load_weights"] = lambda weights: loader(_without_strays(pack, weights))
    return model


def _read_pack(model_config: Any, load_config: Any) -> Pack:
    folder = Path(model_config.model_path)
    if not folder.is_dir():
        files = ["*.safetensors", "model.safetensors.index.json", "config.json"]
        folder = Path(
            download_weights_from_hf(model_config.model_path, load_config.download_dir, files, model_config.revision)
        )
    catalog = read_catalog(read_headers(folder))
    if not catalog.layers:
        raise Exl3Error(
            f"No safetensors header of {model_config.model_path} lists an EXL3 trellis. Point SGLang at a folder or "
            "repository with the converted weights: they are needed even with --load-format dummy."
        )
    # SGLang's own copy has other names for some architectures and settings.
    return Pack(catalog, json.loads((folder / "config.json").read_bytes()))


def _is_ordinary(module: nn.Module) -> bool:
    """Whether this is an unquantized embedding or linear layer."""
    if isinstance(module, LinearBase):
        return isinstance(module.quant_method, UnquantizedLinearMethod)
    layers = nn.Linear | nn.Embedding | VocabParallelEmbedding
    return isinstance(module, layers) and not isinstance(module, ParallelLMHead)


def _without_strays(pack: Pack, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """SGLang's loaders skip a weight that has no parameter, so an unquantized update would be applied in part."""
    for name, tensor in weights:
        if name not in pack.stored.tensors:
            raise Exl3Error(
                f"{name} was not in the pack's headers at start-up. New weights must have the same tensors, rates and "
                "codebooks; restart the server to load another checkpoint."
            )
        yield name, tensor
