"""EXL3 packs in vLLM: generating, and loading on several ranks beside their decoded twins."""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import ModelRegistry, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from .vllm_support import inspect_in_process, start, tensor_parallel

MTP = {"method": "mtp", "num_speculative_tokens": 1}


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def import_once():
    """Loads what every fork would."""
    inspect_in_process()
    for architecture in ("LlamaForCausalLM", "Qwen3MoeForCausalLM"):
        ModelRegistry._try_load_model_cls(architecture)
    for module in ("entrypoints.llm", "v1.worker.cpu_worker") if current_platform.is_cpu() else ():
        importlib.import_module(f"vllm.{module}")


def generate(folder, **arguments):
    """Log-probabilities of greedy steps, and what transformers makes of the same tokens with the twin's weights."""
    from transformers import AutoModelForCausalLM

    import_once()
    llm = start(folder, skip_tokenizer_init=True, max_logprobs=-1, **arguments)
    seeded = torch.Generator().manual_seed(0)
    prompts = [torch.randint(1000, (length,), generator=seeded).tolist() for length in (3, 20, 300)]
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=-1, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    reference = AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=torch.float32)
    actual, expected = [], []
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        actual += [[step[token].logprob for token in range(len(step))] for step in output.logprobs]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + list(output.token_ids)])).logits[0]
        expected.append(logits[len(prompt) - 1 : -1].log_softmax(-1))
    return {"actual": torch.tensor(actual), "expected": torch.cat(expected)}


def forked(function, count=1):
    """``function(rank, count, init_method)`` in copies of this process, which spares each the engine's imports."""

    def work(rank):
        try:
            torch.save(function(rank, count, (folder / "rendezvous").as_uri()), folder / str(rank))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        children = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(count)]
        for child in children:
            child.start()
        while any(child.is_alive() for child in children) and not any(child.exitcode for child in children):
            children[-1].join(0.1)
        assert not any(child.exitcode for child in children), "a rank failed"  # the harness ends the others
        return [torch.load(folder / str(rank), weights_only=False) for rank in range(count)]


def configure(folder, ranks=1, **arguments):
    return EngineArgs(
        model=str(folder),
        tensor_parallel_size=ranks,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=4,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        **arguments,
    ).create_engine_config()


def load(config, build=initialize_model, model_config=None):
    """A model through its own loader. Only EXL3 layers are post-processed, so the others keep readable weights."""
    no_kernel = mock.patch.multiple(  # the twin's experts only hold weights, and a CPU has no kernel for them
        UnquantizedFusedMoEMethod,
        __init__=FusedMoEMethodBase.__init__,
        maybe_roundup_sizes=FusedMoEMethodBase.maybe_roundup_sizes,
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), no_kernel:
        model = build(config, model_config=model_config)
        for name, parameter in model.named_parameters():  # whatever the loader passes over stays NaN
            if parameter.dtype in (torch.float16, torch.bfloat16, torch.float32):
                (parameter.data[:1] if "attn_sink" in name else parameter.data).fill_(torch.nan)  # a sink is padded
        model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
        for module in model.modules():
            if is_exl3(module):
                module.quant_method.process_weights_after_loading(module)
    return model


def is_exl3(module):
    return "Exl3" in type(getattr(module, "quant_method", None)).__name__


def compare(model, twin):
    """Each layer's method, the error of each EXL3 layer against the twin's, and the other parameters that differ."""
    torch.manual_seed(0)
    methods, errors, covered = {}, {}, []
    for name, layer in model.named_modules():
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            continue
        methods[name] = type(layer.quant_method).__name__
        if not methods[name].startswith("Unquantized"):
            covered.append(name + ".")
        if is_exl3(layer) and not hasattr(layer.quant_method, "apply_grouped"):
            check = experts_error if isinstance(layer, RoutedExperts) else linear_error
            errors[name] = check(layer, twin.get_submodule(name))
    expected = dict(twin.named_parameters())
    differing = [
        name
        for name, parameter in model.named_parameters()
        if name in expected
        and not name.startswith(tuple(covered))
        and not torch.equal(parameter.nan_to_num(), expected[name].nan_to_num())
    ]
    unloaded = [name for name, p in model.named_parameters() if p.dim() and p.float().isnan().any()]
    return {"methods": methods, "errors": errors, "differing": differing, "unloaded": unloaded}


def linear_error(layer, twin):
    x = torch.randn(2, 3, twin.weight.shape[1]).bfloat16()
    bias = None if twin.bias is None else twin.bias.float()
    return error(layer.quant_method.apply(layer, x, layer.bias), F.linear(x.float(), twin.weight.float(), bias))


def experts_error(layer, twin):
    x = torch.randn(16, twin.w13_weight.shape[2]).bfloat16()
    shares, ids = torch.rand(16, layer.global_num_experts).topk(2)
    gate, up = torch.einsum("tk,enk->etn", x.float(), twin.w13_weight.float()).chunk(2, 2)
    if limit := twin.swiglu_limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    outputs = torch.einsum("etn,ekn->tek", F.silu(gate) * up, twin.w2_weight.float())
    local = ids if twin._expert_map is None else twin._expert_map[ids]
    expected = (outputs[torch.arange(16)[:, None], local] * (shares * (local >= 0))[..., None]).sum(1)
    return error(layer.forward_modular(x, shares, ids.int()), expected)


def trace(model):
    """How many graphs torch.compile makes of all EXL3 layers, over two batch sizes, and how far they are off."""
    layers, graphs = [layer for layer in model.modules() if is_exl3(layer)], []

    def run(inputs):
        return torch.cat(
            [layer.quant_method.apply(layer, x, layer.bias) for layer, x in zip(layers, inputs, strict=True)], 1
        )

    def backend(graph, _):
        graphs.append(graph)
        return graph

    errors = []
    with mock.patch.dict(os.environ, TORCH_COMPILE_DISABLE="0"), torch._dynamo.config.patch(disable=False):
        compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
        for rows in (3, 300):
            inputs = [
                torch.randn(rows, len(range(*layer.quant_method.shard.inputs[:2]))).bfloat16() for layer in layers
            ]
            errors.append(error(compiled(inputs), run(inputs)))
    return {"graphs": len(graphs), "error": max(errors)}


def refusal(action):
    """The message with which a checkpoint is refused."""
    try:
        action()
    except Exception as problem:
        return str(problem)
    return "loaded"


def drafter(folder, ranks=1):
    config = configure(folder, ranks, language_model_only=True, speculative_config=MTP)
    return load(config, model_config=config.speculative_config.draft_model_config)


def alone(folder, rank, ranks, init_method):
    """The MTP layer of a pack beside its twin's, and the methods of the model that it drafts for."""
    config = configure(folder, language_model_only=True)
    with tensor_parallel(rank, ranks, init_method, config):
        target = {type(module.quant_method).__name__ for module in load(config).modules() if is_exl3(module)}
        return compare(drafter(folder), drafter(folder / "twin")) | {"target": target}


def projector(folder, rank, ranks, init_method):
    """Gemma 3 with its vision tower: the one tensor that the converter renames."""
    config = configure(folder)
    with tensor_parallel(rank, ranks, init_method, config):
        return load(config).multi_modal_projector.mm_input_projection_weight.data


def in_stages(folder, rank, ranks, init_method):
    """The EXL3 layers of one stage of a pipeline."""
    config = configure(folder, pipeline_parallel_size=ranks)
    with tensor_parallel(rank, ranks, init_method, config, stages=ranks):
        return [name for name, module in load(config).named_modules() if is_exl3(module)]


def biased_experts(folder, ranks, inputs):
    """This rank's share of the first layer's experts."""
    experts = next(m for m in load(configure(folder, ranks)).modules() if isinstance(m, RoutedExperts))
    return experts.forward_modular(*inputs)


def on_cpu(generated, sharded, refused, mtp, biased, gemma3):
    """Every CPU check of the patch. The arguments map names to folders; ``sharded`` adds engine arguments."""

    def on_rank(rank, ranks, init_method):
        result = {}
        first = generated["moe"]  # its configuration also starts the expert-parallel group
        with tensor_parallel(rank, ranks, init_method, configure(first, ranks)):
            for name, (folder, arguments) in sharded.items():
                model, twin = (load(configure(path, ranks, **arguments)) for path in (folder, folder / "twin"))
                result[name] = compare(model, twin)
                if name == "dense":
                    result["traced"] = trace(model)
            result["biased"] = biased_experts(biased[0], ranks, biased[1])
            for name, folder in refused.items():
                result[name] = refusal(lambda folder=folder: load(configure(folder, ranks)))
        with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
            result["batch invariant"] = refusal(lambda: configure(first))
        return result

    import_once()
    results = {name: forked(lambda *_, folder=folder: generate(folder))[0] for name, folder in generated.items()}
    (results["projector"],) = forked(partial(projector, gemma3))
    results["stages"] = forked(partial(in_stages, generated["dense"]), 2)
    return results | {"ranks": forked(on_rank, 2), "mtp": forked(partial(alone, mtp))[0]}
