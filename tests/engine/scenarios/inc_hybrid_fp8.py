"""Engines on AutoRound checkpoints."""

import os
from pathlib import Path

import torch

from .vllm_support import generate, start, tensor_parallel


def methods(model):
    return {
        name: type(module.quant_method).__name__
        for name, module in model.named_modules()
        if getattr(module, "quant_method", None) is not None
    }


def decode(model, **arguments):
    llm = start(model, skip_tokenizer_init=True, **arguments)
    config = llm.llm_engine.vllm_config
    return generate(llm, list(range(5, 65))) | {
        "methods": llm.apply_model(methods)[0],
        "custom_ops": config.compilation_config.custom_ops,
        "deep_gemm_is_negotiable": hasattr(config.quant_config, "use_deep_gemm"),
    }


def build(model):
    """The quant methods that a model's layers get, without loading it."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model

    arguments = {"max_model_len": 64, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    config = EngineArgs(model, skip_tokenizer_init=True, language_model_only=True, **arguments).create_engine_config()
    torch.set_default_dtype(config.model_config.dtype)
    with tensor_parallel(0, 1, Path(f"group{os.getpid()}").resolve().as_uri(), config):
        return methods(initialize_model(config))


def from_hub(name, headers):
    """What ``INCConfig`` makes of a hub name, with the hub's answer given."""
    from vllm.forkq_kernels.adapters.vllm import inc_hybrid_fp8
    from vllm.model_executor.layers.quantization.inc import INCConfig
    from vllm.transformers_utils import config

    asked = []

    def metadata(model, revision):
        asked.append((model, revision))
        return headers

    inc_hybrid_fp8.get_safetensors_params_metadata = config.get_safetensors_params_metadata = metadata
    inc = INCConfig(weight_bits=4, group_size=128)
    inc.maybe_update_config(name, revision="v2")
    return {"asked": set(asked), "fp8": [name for name, layer in inc.hybrid.layers.items() if layer.block_scaled]}
