"""Other quantized heads: vLLM's W8A16 kernels, the heads that vLLM 0.35 quantizes online, and their number formats."""

import inspect
import tempfile
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from forkq_kernels.int8_head import Int8Head, quantize

Product = Callable[[torch.Tensor], torch.Tensor]
Loader = Callable[[torch.Tensor], Product]


def packed(head: Int8Head) -> torch.Tensor:
    """The weights as vLLM's uint8b128: four to an int32, [hidden / 4, vocabulary], column-major."""
    return (head.values.view(torch.uint8) ^ 128).view(torch.int32).T


def marlin(unquantized: torch.Tensor) -> Product:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    head = quantize(unquantized, equalize=False)
    rows, hidden = head.values.shape
    none = torch.empty(0, dtype=torch.int32, device="cuda")

    def bind(function: Callable[..., torch.Tensor], **arguments: object) -> Callable[..., torch.Tensor]:
        """Later releases dropped the arguments for reordered activations."""
        known = inspect.signature(function).parameters
        return partial(function, **{name: value for name, value in arguments.items() if name in known})

    return bind(
        marlin_utils.apply_gptq_marlin_linear,
        weight=bind(ops.gptq_marlin_repack, perm=none, size_k=hidden, size_n=rows, num_bits=8)(
            packed(head).contiguous()
        ),
        weight_scale=marlin_utils.marlin_permute_scales(head.scales[None].bfloat16(), hidden, rows, -1),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin_utils.marlin_make_workspace_new(none.device),
        wtype=scalar_types.uint8b128,
        output_size_per_partition=rows,
        input_size_per_partition=hidden,
        is_k_full=True,
    )


def machete(unquantized: torch.Tensor) -> Product:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    head = quantize(unquantized, equalize=False)
    weight = ops.machete_prepack_B(packed(head), torch.bfloat16, scalar_types.uint8b128, torch.bfloat16)
    scales = head.scales[None].bfloat16()
    return partial(ops.machete_mm, b_q=weight, b_type=scalar_types.uint8b128, b_group_scales=scales, b_group_size=-1)


@cache
def one_rank_config() -> Any:
    """vLLM's layers need a configuration and a process group, even alone."""
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, Path(tempfile.mkdtemp(), "rendezvous").as_uri(), 0, "gloo")
        initialize_model_parallel(1)
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)  # all that the online methods ask of a model
    return config


def online(scheme: str, weight: torch.Tensor) -> Product:
    """The head that vLLM builds when ``--quantization-config`` names the lm_head."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PtpcOnlineLinearMethod
    from vllm.model_executor.layers.quantization.online.int4 import Int4PerGroup32AsymLMHeadMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm.model_executor.parameter import BasevLLMParameter, ModelWeightParameter
    from vllm.utils.torch_utils import set_default_torch_dtype

    kind = {"fp8": Fp8PtpcOnlineLinearMethod, "int4": Int4PerGroup32AsymLMHeadMethod}[scheme]
    with set_current_vllm_config(one_rank_config()), set_default_torch_dtype(weight.dtype), weight.device:
        layer = ParallelLMHead(*weight.shape, params_dtype=weight.dtype, quant_method=kind())
        padded = F.pad(weight, (0, 0, 0, layer.num_embeddings_padded - len(weight)))
        layer.weight = ModelWeightParameter(data=padded, input_dim=1, output_dim=0, weight_loader=layer.weight_loader)
        if scheme == "int4":  # vLLM 0.35.0 would make these plain parameters, which Marlin refuses
            for name in ("weight_scale", "weight_zero_point"):
                setattr(layer, name, BasevLLMParameter(weight.new_empty(0), weight_loader=layer.weight_loader))
        layer.quant_method.process_weights_after_loading(layer)
    return lambda x: layer.quant_method.apply(layer, x)[:, : len(weight)]


def simulated_fp8(weight: torch.Tensor) -> Product:
    """E4M3 with one scale for each output, and one for each token."""

    def rounded(matrix: torch.Tensor) -> torch.Tensor:
        scales = matrix.float().abs().amax(1, keepdim=True).clamp_min(1e-30) / 448
        return (matrix / scales).to(torch.float8_e4m3fn).float() * scales

    restored = rounded(weight)
    return lambda x: F.linear(rounded(x), restored).to(x.dtype)


def simulated_int4(weight: torch.Tensor) -> Product:
    """16 levels that span each group of 32 weights and zero, with a 16-bit scale."""
    groups = weight.float().view(-1, 32)
    lowest, highest = F.pad(groups, (0, 1)).aminmax(dim=1, keepdim=True)
    scales = ((highest - lowest) / 15).clamp_min(1e-30).to(weight.dtype).float()
    first = (lowest / scales).round().clamp(min=-15)
    restored = ((groups / scales).round().clamp(first, first + 15) * scales).view(weight.shape)
    return lambda x: F.linear(x.float(), restored).to(x.dtype)


W8A16: dict[str, Loader] = {"Marlin": marlin, "Machete": machete}
ONLINE: dict[str, Loader] = {"vLLM FP8": partial(online, "fp8"), "vLLM INT4": partial(online, "int4")}
SIMULATED: dict[str, Loader] = {"vLLM FP8": simulated_fp8, "vLLM INT4": simulated_int4}


def load_peers(loaders: dict[str, Loader], weight: torch.Tensor) -> dict[str, Product]:
    """Those that run here. Each of the others gets a line that says why it does not."""
    peers = {}
    for name, load in loaders.items():
        try:
            peer = load(weight)
            peer(weight[:1])
        except Exception as error:  # no vLLM, another GPU, or a build that this driver cannot load
            reason = str(error).partition("\n")[0] or traceback.extract_tb(error.__traceback__)[-1].line
            print(f"{name} does not load here: {type(error).__name__}: {reason}")
        else:
            peers[name] = peer
    return peers
