"""DeepSeek-V4 packs through the real loaders of the target and its drafters."""

import hashlib
import os
import sys
from functools import partial
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm.compilation import breakable_cudagraph
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.models.utils import get_draft_quant_config
from vllm.models.deepseek_v4 import compressor
from vllm.models.deepseek_v4.nvidia.mtp import DeepSeekV4MTP

from . import dsv4_support
from .dsv4_support import ATTENTION, DEVICE, building, engine_config
from .exl3 import MTP, compare, forked, load, refusal
from .vllm_support import tensor_parallel


def as_initialize_model(construct):
    """The tests choose the NVIDIA classes themselves, so they also apply the patch's decorator, if there is one."""
    try:
        from vllm.forkq_kernels.adapters.vllm.exl3.hooks import loading_exl3
    except ModuleNotFoundError:  # the stock wheel
        return construct
    return loading_exl3(construct)


def network(folder, ranks, role="target", attention="flashmla", **arguments):
    ModelRegistry.register_model("DeepSeekV4MTPModel", DeepSeekV4MTP)
    if role == "vision":
        from vllm.models.deepseek_v4.nvidia.vl_model import DeepseekV4ForConditionalGeneration as Vision

        ModelRegistry.register_model(Vision.__name__, Vision)
    if role == "mtp":
        arguments["speculative_config"] = MTP
    config = engine_config(folder, drafter=role == "dspark", tensor_parallel_size=ranks, **arguments)
    if role == "dspark":  # as its speculator does
        config.quant_config = get_draft_quant_config(config)

    def construct(config, model_config):
        if role == "vision":
            with building(config, experts=True):
                return Vision(vllm_config=config)
        if role != "mtp":
            return dsv4_support.build(config, drafter=role == "dspark", attention=attention, experts=True)
        with building(config, experts=True):
            return DeepSeekV4MTP(vllm_config=config)

    # On a CPU, 0.35 would build the compressors of its CPU model, which give bf16.
    linear = getattr(compressor, "DeepseekV4CompressorKVScoreLinear", compressor.MergedColumnParallelLinear)
    with mock.patch.object(compressor, "MergedColumnParallelLinear", linear):
        draft = config.speculative_config and config.speculative_config.draft_model_config
        return load(config, as_initialize_model(construct), draft), config


def project(attention, o, positions, rank):
    """The output projection of this rank's heads, as a strided slice like the one that attention hands over."""
    heads = attention.n_local_heads
    o = o.to(DEVICE)[:, rank * heads : (rank + 1) * heads]
    result = attention._o_proj(o, positions.to(DEVICE))
    return {"result": result.cpu(), "cos_sin": attention.rotary_emb.cos_sin_cache.cpu()}


def compress(attention, x):
    """What the attention layer's own input projections make for its two compressors."""
    attention.aux_stream_list = None
    with mock.patch.object(attention.indexer.weights_proj, "forward", lambda x: (None, None)):
        _, main, indexer, _ = attention._run_parallel_input_projections(x.to(DEVICE))
    return {"compressor": main.cpu(), "indexer.compressor": indexer.cpu()}


def small_batch_kernels(folder):
    """The kernels with which 0.28 joins the hyper-connections of a layer, for one token."""
    layer, kernels = network(folder, 1)[0].model.layers[1], mock.Mock()
    x, hc = torch.zeros(1, layer.hidden_size).bfloat16(), layer.hc_mult
    with (
        mock.patch.dict(sys.modules, {"vllm.model_executor.kernels.mhc.tilelang_kernels": kernels}),
        mock.patch.object(layer.attn, "forward", return_value=x),
        mock.patch.object(layer.ffn, "forward", return_value=x),
    ):
        layer(x, None, None, torch.zeros(1, hc, 1), torch.zeros(1, hc, hc), x.repeat(hc, 1)[None])
    return [name for name, _, _ in kernels.mock_calls]


def graph_breaks(folder):
    """How often attention leaves a piecewise graph of 0.28, when the model was imported before they were on."""
    with mock.patch.dict(os.environ, VLLM_USE_BREAKABLE_CUDAGRAPH="1"):
        attention, capture = network(folder, 1)[0].model.layers[0].attn, mock.Mock()
    with (
        mock.patch.object(breakable_cudagraph.BreakableCUDAGraphCapture, "current", lambda: capture),
        mock.patch.multiple(attention, forward_mqa=mock.DEFAULT, _prepare_and_attn=mock.DEFAULT),
    ):
        attention._sparse_indexer_and_attn(*[None] * 8)
        attention._prepare_and_attn_eager(*[None] * 8)
    return capture.add_eager.call_count


def check(packs, inputs, rank, ranks, init_method):
    o, positions, x = inputs["o"], inputs["positions"], inputs["x"]
    result = {"models": {}, "projections": {}}
    with tensor_parallel(rank, ranks, init_method, engine_config(packs["native"], tensor_parallel_size=ranks)):

        def loaded(pack, role, **options):
            model, config = network(packs[pack], ranks, role, **options)
            result["models"][pack, role] = compare(model, network(packs[pack] / "twin", ranks, role)[0])
            return model, config

        target, config = loaded("native", "target")
        for index, layer in enumerate(target.model.layers):
            result["projections"]["native", f"layers.{index}", "flashmla"] = project(layer.attn, o, positions, rank)
        result["compressors"] = compress(target.model.layers[0].attn, x)
        experts = target.model.layers[0].ffn.experts
        with (
            set_current_vllm_config(config),
            set_forward_context(None, config, num_tokens=len(x)),
            mock.patch.object(experts.router, "select_experts", lambda *_, **__: (inputs["shares"], inputs["ids"])),
            mock.patch.object(experts.gate, "forward", lambda x: (x[:, :8].float(), None)),
        ):
            result["moe"] = target.model.layers[0].ffn(x)
        result["bytes"] = sum(parameter.nbytes for parameter in target.parameters())

        if ranks == 2:
            drafter, _ = loaded("native", "dspark")
            result["projections"]["native", "mtp.0", "flashmla"] = project(
                drafter.model.layers[0].attn, o, positions, rank
            )
            for name in ATTENTION.keys() - {"flashmla"}:
                attention = network(packs["native"], ranks, attention=name)[0].model.layers[1].attn
                result["projections"]["native", "layers.1", name] = project(attention, o, positions, rank)
            with mock.patch.dict(os.environ, VLLM_DSV4_WO_BACKEND="triton"):
                overlay, _ = network(packs["overlay"], ranks)
            for index, layer in enumerate(overlay.model.layers):
                result["projections"]["overlay", f"layers.{index}", "flashmla"] = project(
                    layer.attn, o, positions, rank
                )
            with mock.patch.dict(os.environ, VLLM_DSPARK_SPLIT_MAIN_PROJ="1"):
                result["split main_proj"] = network(packs["native"], ranks, "dspark")[0].model.main_proj(x.repeat(1, 2))
            loaded("overlay", "target")
            loaded("overlay", "mtp")
        if ranks == 1:
            result["missing slice"] = refusal(partial(network, packs["missing slice"], 1))
            result["mega"] = refusal(partial(network, packs["native"], 1, moe_backend="deep_gemm_mega_moe"))
            for pack in ("converted", "rank0", "transformers names"):
                loaded(pack, "target")
            for pack in (name for name in packs if name.startswith("vision")):
                loaded(pack, "vision")
            result["text only"] = [
                refusal(partial(network, packs[name], 1, "vision", language_model_only=True))
                for name in packs
                if name.startswith("vision")
            ]
            drafter, _ = network(packs["drafting"] / "twin", 1, "dspark")
            result["drafting"] = compare(drafter, drafter)["unloaded"]
            result["fp8"] = describe(packs["fp8"])
    return result


def describe(folder):
    """Every layer's method, and every parameter's type, shape and contents."""
    described = {}
    for role in ("target", "dspark"):
        marlin = mxfp4.Mxfp4MoeBackend.MARLIN, mock.Mock()  # a CPU has no back end for FP4 experts
        with mock.patch.object(mxfp4, "select_deepseek_v4_mxfp4_moe_backend", return_value=marlin):
            model, _ = network(folder, 1, role)
        for name, module in model.named_modules():
            described[role, name] = type(module).__name__, type(getattr(module, "quant_method", None)).__name__
        for name, parameter in model.named_parameters():
            contents = parameter.data.contiguous().flatten().view(torch.uint8).numpy()
            described[role, name] = parameter.dtype, parameter.shape, hashlib.sha256(contents).hexdigest()
    return described


def faults_of_0_28(folder, rank, world_size, init_method):
    """For a pack, and for its twin, which the patch leaves alone."""
    with tensor_parallel(rank, world_size, init_method, engine_config(folder)):
        return [(small_batch_kernels(path), graph_breaks(path)) for path in (folder, folder / "twin")]


def on_cpu(packs, inputs, sizes):
    engine_config(packs["native"])  # imports what every rank would
    return {ranks: forked(partial(check, packs, inputs), ranks) for ranks in sizes}


def stock(folder, rank, world_size, init_method):
    with tensor_parallel(rank, world_size, init_method, engine_config(folder)):
        return describe(folder)


def on_gpu(folder, inputs, rank, world_size, init_method):
    """The compressors, both output projections and the experts, on the kernels."""
    with (
        tensor_parallel(rank, world_size, init_method, engine_config(folder)),
        mock.patch.object(sparse_attn_indexer, "has_deep_gemm", lambda: True),  # the indexer is built, but not run
    ):
        layers = network(folder, 1)[0].model.layers
        x, shares, ids = (inputs[name].cuda() for name in ("x", "shares", "ids"))
        return {
            "projections": [project(layer.attn, inputs["o"], inputs["positions"], 0) for layer in layers],
            "compressors": compress(layers[0].attn, x),
            "routed": layers[0].ffn.experts.routed_experts.forward_modular(x, shares, ids).cpu(),
        }
