"""Applies SGLANG_INT8_LM_HEAD to a scheduler's model and drafters.

The model's head is quantized before the KV cache is sized, so that the cache gets what is freed. SGLang lets drafters
share that head only afterwards, so theirs follow then.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_spec
from torch import nn

from ... import int8_head
from .int8_head_method import Int8HeadMethod, free_weight
from .int8_head_readers import weight_reader
from .int8_head_switch import OFF, mode, refusal

logger = logging.getLogger(__name__)

# These pass the weight to the drafter's model, or leave it alone. The other algorithms' workers compute with it.
SPARING_ALGORITHMS = (None, "EAGLE", "EAGLE3", "NGRAM", "STANDALONE")


@contextmanager
def quantizing_lm_heads(worker: TpModelWorker, draft_worker: Any) -> Iterator[None]:
    """Wraps the allocation of the memory pools."""
    if mode() == OFF or not get_parallel().pp_group.is_last_rank:
        yield
        return
    target = worker.model_runner
    drafters = [runner for _, runner in draft_worker.weight_update_runners()] if draft_worker else []
    served: list[Any] = []
    for layer in _checked_heads(target):
        _serve(layer, target, served, _reason_to_keep(layer, target, drafters))
    yield
    for drafter in drafters:
        for name, layer in drafter.model.named_modules():
            is_head = name.rpartition(".")[2] in ("lm_head", "head") and isinstance(layer, ParallelLMHead)
            if is_head and layer not in served and (_is_plain(layer) or _sharer(layer, served)):
                _serve(layer, drafter, served, "it is a drafter's")


def _checked_heads(runner: ModelRunner) -> list[Any]:
    model, config = runner.model, runner.model_config
    if runner.device == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
        raise refusal("it needs an NVIDIA GPU of compute capability 8.0 or more, or a CPU")
    if config.dtype not in int8_head.DTYPES:
        raise refusal(f"--dtype must be bfloat16 or float16, not {config.dtype}")
    for processor in _processors(model):
        if type(processor)._compute_lm_head is not LogitsProcessor._compute_lm_head:
            raise refusal(f"{type(processor).__name__} computes this model's logits in its own way")
    modules = list(model.named_modules(remove_duplicate=False))
    heads = [layer for name, layer in modules if name.rpartition(".")[2] == "lm_head"]
    heads = heads or [layer for _, layer in modules if isinstance(layer, ParallelLMHead)]
    heads = heads or [  # some tied models project with the embedding layer itself
        layer
        for _, layer in modules
        if isinstance(layer, VocabParallelEmbedding | nn.Embedding)
        and layer.embedding_dim == config.hidden_size
        and layer.num_embeddings >= config.vocab_size
    ]
    if not (heads and _processors(model) and config.is_generation):
        raise refusal(f"{type(model).__name__} has no lm_head layer")
    for head in heads:
        if hasattr(head, "set_lora"):
            raise refusal("LoRA computes the lm_head itself while --lora-target-modules includes it")
        if not _is_plain(head):
            kind = type(getattr(head, "quant_method", head)).__name__
            raise refusal(f"the lm_head is not a plain bf16 or fp16 one ({kind})")
    embeddings = [layer for _, layer in modules if _is_plain(layer) and _sharer(layer, heads)]  # it may use either
    return list(dict.fromkeys(heads + embeddings))


def _processors(model: nn.Module) -> list[LogitsProcessor]:
    return [module for module in model.modules() if isinstance(module, LogitsProcessor)]


def _is_plain(layer: Any) -> bool:
    return (
        isinstance(layer, VocabParallelEmbedding | nn.Embedding)
        and isinstance(
            getattr(layer, "quant_method", None), UnquantizedEmbeddingMethod | UnquantizedLinearMethod | None
        )
        and layer.weight.dtype in int8_head.DTYPES
        and layer.weight.shape[1:] == (layer.embedding_dim,)
    )


def _sharer(layer: Any, served: list[Any]) -> Any:
    weight = getattr(layer, "weight", None)
    same = (other for other in served if weight is other.weight or (weight is not None and _same(weight, other.weight)))
    return next(same, None)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.numel() > 0 and (one.data_ptr(), one.shape) == (other.data_ptr(), other.shape)


def _serve(layer: Any, runner: ModelRunner, served: list[Any], reason_to_keep: str | None) -> None:
    weight, processors = layer.weight, _processors(runner.model)
    if sharer := _sharer(layer, served):
        head, gain = sharer.quant_method.head, sharer.quant_method.gain
        logger.info("INT8 lm-head: %s shares that copy.", type(runner.model).__name__)
    else:
        gain = partial(int8_head.final_norm_gain, runner.model, layer, weight.shape[1])
        features = get_exec().features
        backup = features.enable_weights_cpu_backup or (
            runner.is_draft_worker and features.enable_draft_weights_cpu_backup
        )
        with runner.memory_saver_adapter.region(GPU_MEMORY_TYPE_WEIGHTS, enable_cpu_backup=backup):
            head = int8_head.quantize_for(mode(), weight, gain())
        logger.info(
            "INT8 lm-head: %d x %d on this rank takes %.0f MiB; the %.0f MiB weight is %s.",
            *weight.shape,
            head.nbytes / 2**20,
            weight.nbytes / 2**20,
            f"kept, because {reason_to_keep}" if reason_to_keep else "freed",
        )
        if not reason_to_keep:
            free_weight(layer, head)
    fp32 = any(processor.use_fp32_lm_head or processor.use_fp32_lm_head_output for processor in processors)
    dtype = torch.float32 if fp32 else weight.dtype
    layer.quant_method = Int8HeadMethod(head, mode(), gain, _real_rows(layer, processors), dtype)
    served.append(layer)
    int8_head.warm_up(partial(layer.quant_method.apply, layer), head, weight.dtype)


def _real_rows(layer: Any, processors: list[LogitsProcessor]) -> int:
    """How many of this rank's rows survive the logits processor's cut and its mask."""
    start, stop = 0, layer.num_embeddings
    if isinstance(layer, VocabParallelEmbedding):
        start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    ends = [getattr(processor, "valid_vocab_size", None) or processor.vocab_size for processor in processors]
    return min([stop, *ends]) - start


def _reason_to_keep(layer: Any, target: ModelRunner, drafters: list[ModelRunner]) -> str | None:
    storage = layer.weight.untyped_storage().data_ptr()
    tensors = *target.model.named_parameters(remove_duplicate=False), *target.model.named_buffers()
    holders = sum(tensor.untyped_storage().data_ptr() == storage for _, tensor in tensors)
    reader = next(filter(None, (weight_reader(runner.model) for runner in (target, *drafters))), None)
    loading, speculation = get_model(), get_spec()
    reasons = {
        f"{mode()} mode recomputes the likeliest tokens from it": int8_head.keeps_weight(mode()),
        "it is tied to the embeddings": holders > 1 or not isinstance(layer, ParallelLMHead),
        f"{reader} may read it": reader,
        f"{speculation.speculative_algorithm} reads it": speculation.speculative_algorithm not in SPARING_ALGORITHMS,
        "--speculative-token-map copies rows from it": speculation.speculative_token_map,
        "the memory saver's pool would not give its memory back": get_exec().features.enable_memory_saver,
        "--custom-weight-loader may write it": loading.custom_weight_loader,
        "the weight cache owns it": loading.weight_cache_mode != "off",
        "other instances load it from this one": loading.remote_instance_weight_loader_start_seed_via_transfer_engine,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
