"""VLLM_DSV4_WO_BACKEND=auto beside the stock path of the same wheel or, without DeepGEMM, beside `triton`."""

import os
from unittest import mock

import torch

from . import deep_gemm_shim
from .dsv4_support import DEVICE, engine_config
from .dsv4_wo_projection import attention_layers, project, project_in_graph, weight_bytes
from .vllm_support import tensor_parallel

AUTO = {"VLLM_DSV4_WO_BACKEND": "auto"}


def compiled_wo_b(wo_b):
    """How many graphs torch.compile makes for a small and a large batch, and whether they give stock's results."""
    graphs, stock = [], wo_b.quant_method.triton.stock
    with mock.patch.dict(os.environ, TORCH_COMPILE_DISABLE="0"), torch._dynamo.config.patch(disable=False):
        compiled = torch.compile(
            lambda x: wo_b.quant_method.apply(wo_b, x),
            backend=lambda graph, _: graphs.append(graph) or graph,
            fullgraph=True,
            dynamic=True,
        )
        inputs = [torch.randn(rows, wo_b.input_size_per_partition).bfloat16() for rows in (3, 40)]
        same = [torch.equal(compiled(x), stock.apply(wo_b, x)) for x in inputs]
    return len(graphs), same


def compare(group, folder, tensors, o, positions, batches, capability=(9, 0), deep_gemm=True):
    """On a GPU, with the real DeepGEMM, the projections are replayed from CUDA graphs."""
    from vllm.forkq_kernels import block_fp8, inverse_rope
    from vllm.forkq_kernels.adapters.vllm import dsv4_wo

    block_fp8.INTERPRETED = inverse_rope.INTERPRETED = False
    if DEVICE.type == "cpu" and deep_gemm:
        deep_gemm_shim.install()
        dsv4_wo.is_deep_gemm_supported = lambda: True
    config, rank, results = engine_config(folder), group["rank"], {}
    with tensor_parallel(**group, config=config):
        for label, env in {"auto": AUTO, "other": {} if deep_gemm else {"VLLM_DSV4_WO_BACKEND": "triton"}}.items():
            with mock.patch.dict(os.environ, env):
                attention = attention_layers(config, tensors, capability=capability)["layers.1.attn"]
            deep_gemm_shim.batches.clear()
            outputs = [project(attention, o[:tokens], positions[:tokens], rank) for tokens in batches]
            if DEVICE.type == "cuda":
                outputs = [project_in_graph(attention, o[:tokens], positions[:tokens], rank) for tokens in batches]
            results[label] = {
                "outputs": outputs,
                "deep_gemm": list(deep_gemm_shim.batches),
                "methods": {type(layer.quant_method).__name__ for layer in (attention.wo_a, attention.wo_b)},
                "weight_bytes": weight_bytes(attention),
                "cos_sin": attention.rotary_emb.cos_sin_cache.cpu(),
                "operands": [[t.data.cpu() for t in layer.parameters()] for layer in (attention.wo_a, attention.wo_b)],
            }
            if DEVICE.type == "cpu" and results[label]["methods"] == {"AutoWoMethod"} and group["world_size"] == 1:
                results["compiled"] = compiled_wo_b(attention.wo_b)
    return results


def on_gpu(rank, world_size, init_method, **arguments):
    return compare({"rank": rank, "world_size": world_size, "init_method": init_method}, **arguments)
