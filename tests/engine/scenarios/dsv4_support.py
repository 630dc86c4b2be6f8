"""Builds vLLM's NVIDIA DeepSeek-V4 models, target and DSpark drafter, on whatever device there is.

They load weights, and their linear layers and output projections run. Attention itself does not.
"""

import contextlib
from unittest import mock

import torch
import vllm.utils.flashinfer
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import ModelRegistry
from vllm.models.deepseek_v4.nvidia import dspark, flashinfer_sparse, flashmla, model, mtp
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

DEVICE = torch.device(current_platform.device_type)
ATTENTION = {
    "flashmla": flashmla.DeepseekV4FlashMLAAttention,
    "flashinfer": flashinfer_sparse.DeepseekV4FlashInferMLAAttention,
    "flashinfer-sm120": flashinfer_sparse.DeepseekV4FlashInferSM120Attention,
}


class NoExperts(torch.nn.Module):
    """Spares a test the experts, whose kernels need a particular GPU."""

    n_redundant_experts, use_mega_moe, use_native_mega_moe = 0, False, False

    def __init__(self, *_, **__):
        super().__init__()

    def finalize_mega_moe_weights(self):
        pass


def engine_config(folder, drafter=False, **arguments):
    # Registered as classes, they are not inspected in another process, which takes longer than all the rest.
    ModelRegistry.register_model("DeepseekV4ForCausalLM", model.DeepseekV4ForCausalLM)
    ModelRegistry.register_model("DeepSeekV4MTPModel", mtp.DeepSeekV4MTP)
    ModelRegistry.register_model("DSparkDraftModel", dspark.DSparkDeepseekV4ForCausalLM)
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "max_num_batched_tokens": 512,
        "max_num_seqs": 4,
        "enforce_eager": True,
        "kv_cache_dtype": "fp8",
        "block_size": 256,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {"mode": 0, "custom_ops": ["none"]},
        "speculative_config": {"method": "dspark", "num_speculative_tokens": 5} if drafter else None,
    }
    return EngineArgs(str(folder), **defaults | arguments).create_engine_config()


@contextlib.contextmanager
def building(config, attention="flashmla", capability=(9, 0), experts=False):
    """Stands in for what the constructors ask of a GPU, and chooses the attention class."""
    with contextlib.ExitStack() as stack:
        for context in [
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            DEVICE,
            mock.patch.object(model, "_select_dsv4_attn_cls", lambda _: ATTENTION[attention]),
            mock.patch.object(
                vllm.utils.flashinfer, "has_flashinfer_sparse_mla_sm120_config", lambda *_: True, create=True
            ),
            mock.patch.object(vllm.utils.flashinfer, "has_flashinfer_sparse_mla_sm120", lambda *_: True, create=True),
        ]:
            stack.enter_context(context)
        if not experts:
            stack.enter_context(mock.patch.object(model, "DeepseekV4MoE", NoExperts))
            for network in (model.DeepseekV4ForCausalLM, dspark.DSparkDeepseekV4ForCausalLM):
                stack.enter_context(mock.patch.object(network, "set_moe_parameters", lambda _: None, create=True))
        if DEVICE.type == "cpu":
            stack.enter_context(mock.patch.multiple(torch.cuda, Event=mock.Mock, Stream=mock.Mock))
            found = DeviceCapability(*capability)
            stack.enter_context(
                mock.patch.object(type(current_platform), "get_device_capability", lambda *_, **__: found)
            )
        yield


def build(config, drafter=False, **options):
    """The model, whose attention layers are ``.model.layers[i].attn``. It needs ``tensor_parallel`` around it."""
    with building(config, **options):
        return (dspark.DSparkDeepseekV4ForCausalLM if drafter else model.DeepseekV4ForCausalLM)(vllm_config=config)


def load(network, tensors):
    """Loads some of a checkpoint's tensors, by their names there, and prepares the layers that took them."""
    loaded = network.load_weights(iter(tensors.items()))
    for name, module in network.named_modules():
        if any(parameter.rpartition(".")[0] == name for parameter in loaded) and hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)
    return loaded
