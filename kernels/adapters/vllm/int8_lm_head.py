"""Applies VLLM_INT8_LM_HEAD to a worker's model and drafter.

It acts once both are loaded. By then vLLM has re-tied embeddings, wrapped layers
for LoRA and decided what the drafter shares, all on the unquantized weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import vllm.envs as envs
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.worker.worker_base import WorkerBase

from ... import int8_head
from .int8_head_methods import Int8HeadMethod, KeptInt8HeadMethod
from .int8_head_readers import reads_head_weight

logger = init_logger(__name__)


@dataclass(frozen=True)
class WeightUsers:
    """What else uses the head's unquantized weight in one release of vLLM. The patch supplies it."""

    readers: tuple[str, ...]  # the prefixes of the model modules that read it after loading
    # A direct reload writes into the weight, and traces its loader, which must therefore stay in place.
    reloads_directly: Callable[[nn.Module], bool] = lambda model: getattr(envs, "VLLM_RELOAD_MODE", None) == "direct"


@contextmanager
def quantizing_lm_heads(worker: WorkerBase, users: WeightUsers) -> Iterator[None]:
    """Wraps loading, inside sleep mode's pool and before memory is profiled."""
    if envs.VLLM_INT8_LM_HEAD == "0":
        yield
        return
    if problem := _unservable(worker.vllm_config):
        raise _refusal(problem)
    yield
    if get_pp_group().is_last_rank:
        with DeviceMemoryProfiler() as memory:
            _quantize_heads(_models(worker), worker.vllm_config, users)
        runner = worker.model_runner
        if hasattr(runner, "model_memory_usage"):  # it sizes the KV cache
            runner.model_memory_usage += memory.consumed_memory


def requantizing_lm_heads(update: Callable[..., None]) -> Callable[..., None]:
    """For a worker's methods that may write a kept weight behind its loader."""

    @wraps(update)
    def wrapper(worker: WorkerBase, *args: Any, **kwargs: Any) -> None:
        update(worker, *args, **kwargs)
        if envs.VLLM_INT8_LM_HEAD != "0":
            for method in {layer.quant_method for layer in _layers(_models(worker))}:
                if isinstance(method, Int8HeadMethod):  # during the update, the norm may have been empty
                    method.head.set_gain(method.gain())
                if isinstance(method, KeptInt8HeadMethod):
                    method.head.fill(method.weight)

    return wrapper


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"VLLM_INT8_LM_HEAD={envs.VLLM_INT8_LM_HEAD} cannot be honoured: {problem}. Change that, or unset the variable."
    )


def _unservable(config: VllmConfig) -> str | None:
    model = config.model_config
    ampere = current_platform.is_cuda() and current_platform.has_device_capability(80)
    if not (ampere or current_platform.is_cpu()):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more, or a CPU"
    if model.runner_type == "pooling":
        return "a pooling model has no lm_head"
    if model.dtype not in int8_head.DTYPES:
        return f"--dtype must be bfloat16 or float16, not {model.dtype}"
    if config.parallel_config.enable_elastic_ep:
        return "--enable-elastic-ep would not send the int8 head to new workers"
    if int8_head.keeps_weight(envs.VLLM_INT8_LM_HEAD) and envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and this mode depends on the batch size"
    return None


def _models(worker: WorkerBase) -> list[nn.Module]:
    """The target model, then the drafter if there is one."""
    runner = worker.model_runner
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    models = [runner.get_model(), getattr(drafter, "model", None)]
    return [model for model in models if model is not None and hasattr(model, "named_modules")]


def _layers(models: list[nn.Module]) -> list[VocabParallelEmbedding]:
    modules = dict.fromkeys(module for model in models for module in model.modules())
    return [module for module in modules if isinstance(module, VocabParallelEmbedding)]


def _is_plain(layer: VocabParallelEmbedding) -> bool:
    return (
        isinstance(layer.quant_method, (UnquantizedEmbeddingMethod, UnquantizedLinearMethod))
        and layer.weight.dtype in int8_head.DTYPES
        and layer.weight.shape[1:] == (layer.embedding_dim,)
    )


def _quantize_heads(models: list[nn.Module], config: VllmConfig, users: WeightUsers) -> None:
    layers = _layers(models[:1])
    heads = [layer for layer in layers if isinstance(layer, ParallelLMHead)] or [
        layer  # some tied models project with the embedding layer itself
        for layer in layers
        if layer.embedding_dim == config.model_config.get_hidden_size()
        and layer.num_embeddings >= config.model_config.get_vocab_size()
    ]
    if not heads:
        raise _refusal(f"{config.model_config.architecture} has no lm_head layer")
    for head in heads:
        if not _is_plain(head):
            method = type(head.quant_method).__name__
            raise _refusal(f"the lm_head is not a plain bf16 or fp16 one ({method})")
    owners = dict.fromkeys(heads, models[0])
    for drafter in models[1:]:
        for name, head in drafter.named_modules():
            named = name.rpartition(".")[2] in ("lm_head", "head")
            if named and isinstance(head, ParallelLMHead) and _is_plain(head):
                owners.setdefault(head, drafter)
    for head, owner in owners.items():
        if not isinstance(head.quant_method, Int8HeadMethod):
            _quantize(head, owner, models, config, users)


def _quantize(
    head: VocabParallelEmbedding, owner: nn.Module, models: list[nn.Module], config: VllmConfig, users: WeightUsers
) -> None:
    """Give one quantized copy to every layer that shares the storage of `head`."""
    weight = head.weight
    storage = weight.untyped_storage().data_ptr()
    holders = {
        module: tensor
        for model in models
        for module in model.modules()
        for tensor in (*module.parameters(False), *module.buffers(False))
        if tensor.untyped_storage().data_ptr() == storage
    }
    sharers = [layer for layer in _layers(models) if layer in holders and holders[layer].is_set_to(weight)]
    tied = len(holders) > sum(isinstance(layer, ParallelLMHead) for layer in sharers)
    reason = "it is tied to the embeddings" if tied else _reason_to_keep(models, config, users)

    mode = envs.VLLM_INT8_LM_HEAD
    if int8_head.keeps_weight(mode):
        reason = f"{mode} mode recomputes the likeliest tokens from it"
    gain = partial(int8_head.final_norm_gain, owner, head, weight.shape[1])
    method = (KeptInt8HeadMethod if reason else Int8HeadMethod)(mode, weight, gain, _real_rows(head, owner))
    if not isinstance(method, KeptInt8HeadMethod):
        method.free(sharers)
    elif not users.reloads_directly(owner):
        method.follow_loader()
    for layer in sharers:
        layer.quant_method = method
        vars(layer).pop("cpu_linear", None)  # holds a packed copy

    dtype = config.model_config.head_dtype
    serve = partial(method.apply, head, bias=getattr(head, "bias", None), dtype=dtype)
    int8_head.warm_up(serve, method.head, weight.dtype)
    logger.info(
        "INT8 lm-head: %d x %d on this rank takes %.0f MiB; the %.0f MiB weight is %s.",
        *weight.shape,
        method.head.nbytes / 2**20,
        weight.nbytes / 2**20,
        f"kept, because {reason}" if reason else "freed",
    )


def _real_rows(head: VocabParallelEmbedding, owner: nn.Module) -> int:
    """How many of this rank's rows survive the logits processor's cut."""
    shard = head.shard_indices
    ends = [m.org_vocab_size for m in owner.modules() if isinstance(m, LogitsProcessor)]
    return min([shard.org_vocab_end_index, *ends]) - shard.org_vocab_start_index


def _reason_to_keep(models: list[nn.Module], config: VllmConfig, users: WeightUsers) -> str | None:
    for module in (module for model in models for module in model.modules()):
        for cls in type(module).__mro__:
            if f"{cls.__module__}.".startswith(users.readers) or reads_head_weight(cls.__module__):
                return f"{cls.__name__} reads it"
            if "compute_logits" in vars(cls) and not cls.__module__.startswith("vllm."):
                return f"{cls.__name__} is not vLLM's own model and may read it"
    if config.weight_transfer_config is not None:
        return "weight transfers may write parts of it"
    if users.reloads_directly(models[0]):
        return "direct reloads write into it"
    if getattr(config.speculative_config, "draft_lm_head_quantization", None):
        return "the drafter's quantized copy is derived from it"
    if getattr(config.model_config, "sleep_preserve_parameter_names", None):
        return "sleep mode may preserve it instead of reloading it"
    return None
