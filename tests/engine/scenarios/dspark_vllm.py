"""main_proj in vLLM's own DeepSeek-V4 drafters, loaded from a checkpoint's tensors."""

from unittest import mock

import torch
from vllm import SamplingParams
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.platforms import PlatformEnum

from . import deep_gemm_shim, running
from .dsv4_support import DEVICE, build, building, engine_config, load
from .running import replayed
from .vllm_support import tensor_parallel


def each(cases):
    engine_config(cases["off"][3]["models"]["e8m0"]["folder"], drafter=True)  # imports what every rank would
    return running.each(cases)


def drafter(folder, tensors):
    network = build(engine_config(folder, drafter=True), drafter=True)
    load(network, tensors)
    return network


def run_batches(model, x, batches):
    layer, x = model.main_proj, x.to(DEVICE)
    stock = getattr(layer.quant_method, "stock", None) or mock.Mock()
    with mock.patch.object(stock, "apply", wraps=stock.apply) as apply:
        outputs = [model.combine_hidden_states(x[:rows]).cpu() for rows in batches]
    return {
        "outputs": outputs,
        "projected": layer(x[:2]).cpu(),  # the norm would hide a wrong factor
        "stock_batches": [len(call.args[1]) for call in apply.mock_calls],
        "bytes": sum(tensor.untyped_storage().nbytes() for tensor in layer.state_dict().values()),
        "classes": (type(layer).__name__, type(layer.quant_method).__name__),
    }


def use_interpreter(interpreted):
    """It takes seconds; without it the kernel's torch reference runs."""
    from vllm.forkq_kernels import block_fp8

    block_fp8.INTERPRETED = interpreted


@torch.no_grad()
def project(group, models, x, batches, interpreted=None, deep_gemm=False):
    if deep_gemm:
        deep_gemm_shim.install()
    results = {}
    with tensor_parallel(**group, config=engine_config(next(iter(models.values()))["folder"], drafter=True)):
        for label, model in models.items():
            network = drafter(model["folder"], model["tensors"])
            if type(layer := network.model.main_proj).__name__ == "SplitMainProj":
                use_interpreter(label == interpreted)
            results[label] = run_batches(network.model, x, batches) | {"attributes": set(vars(layer))}
            if DEVICE.type == "cuda":
                with mock.patch.object(layer, "gather_output", False):  # a graph cannot hold gloo's gather
                    results[label]["replayed_shard"] = replayed(layer, x[:6].cuda())
    return results


@torch.no_grad()
def project_v41(group, folder, tensors, x, batches):
    """V4.1's drafter and quantization config, without the decoder layers. Stock would expand the weight to bf16."""
    from vllm.model_executor.kernels import linear
    from vllm.models.deepseek_v41.nvidia import dspark
    from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

    use_interpreter(False)
    linear._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [linear.EmulationMxfp8LinearKernel]
    config = engine_config(folder, drafter=True)
    config.quant_config = DeepseekV4FP8Config.from_config(config.model_config.hf_config.quantization_config)
    with tensor_parallel(**group, config=config):
        with building(config), mock.patch.object(dspark, "DeepseekV4DecoderLayer", torch.nn.Identity):
            model = dspark.DSparkDeepseekV4Model(vllm_config=config)
        layer = model.main_proj
        layer.weight.weight_loader(layer.weight, tensors["mtp.0.main_proj.weight"])
        layer.weight_scale.weight_loader(layer.weight_scale, tensors["mtp.0.main_proj.scale"])
        model.main_norm.weight.copy_(tensors["mtp.0.main_norm.weight"])
        layer.quant_method.process_weights_after_loading(layer)
        return run_batches(model, x, batches)


@torch.no_grad()
def repacking_backend(group, folder, tensors, x):
    """As Marlin does, other parameters take the place of the checkpoint's. Then the weights are updated."""

    def repack(method, layer):
        layer.weight = torch.nn.Parameter(layer.weight.data.view(torch.int32).T.contiguous(), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(layer.weight_scale_inv.data.half(), requires_grad=False)
        del layer.weight_scale_inv

    use_interpreter(False)
    Fp8LinearMethod.process_weights_after_loading = repack
    with tensor_parallel(**group, config=engine_config(folder, drafter=True)):
        weight = "mtp.0.main_proj.weight"
        network = drafter(folder, tensors | {weight: torch.zeros_like(tensors[weight])})
        address = network.model.main_proj.weight.data_ptr()
        load(network, tensors)
        assert network.model.main_proj.weight.data_ptr() == address
        return run_batches(network.model, x, [3, 40])


def refusal(group, folder, drafter=True, **arguments):
    """The error at start-up, or None."""
    try:
        config = engine_config(folder, drafter, **arguments)
        with tensor_parallel(**group, config=config):
            build(config, drafter=True)
    except ValueError as error:
        return str(error)


def other_draft(group, folder):
    """The error from vLLM's loader of DSpark drafts, when the draft turns out to be another model."""
    from vllm.model_executor import model_loader
    from vllm.v1.worker.gpu.spec_decode.dspark import utils

    model_loader.get_model = utils.get_model = lambda **_: torch.nn.Linear(1, 1)
    try:
        utils.load_dspark_model(None, engine_config(folder, drafter=True))
    except ValueError as error:
        return str(error)


def registration(group):
    import vllm.envs as envs

    return {name: value for name, value in envs.compile_factors().items() if "DSPARK_SPLIT" in name}


def on_gpu(rank, world_size, init_method, **arguments):
    """The ranks share the first GPU."""
    return project({"rank": rank, "world_size": world_size, "init_method": init_method}, **arguments)


def draft(folder, prompts, gpus):
    """Greedy tokens from the whole engine, with CUDA graphs, and how many tokens its drafter proposed."""
    from .exl3_converted import serve

    llm = serve(
        folder,
        tensor_parallel_size=gpus,
        enable_expert_parallel=gpus > 1,  # an expert is one block of scales wide
        speculative_config={"method": "dspark", "num_speculative_tokens": 5},
        skip_tokenizer_init=True,
        disable_log_stats=False,
        kv_cache_dtype="fp8",
        kv_cache_memory_bytes=2 * 2**30,
        max_num_batched_tokens=512,
        compilation_config={"cudagraph_capture_sizes": [6, 12]},
        kernel_config={"enable_jit_warmup": False},
    )
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)
    results = [llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)[0] for ids in prompts]
    (drafted,) = (metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_draft_tokens")
    return {"tokens": [list(result.outputs[0].token_ids) for result in results], "drafted": drafted}
