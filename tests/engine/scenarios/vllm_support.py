"""What vLLM scenarios share: an engine sized for tests, and a tensor-parallel group without one."""

import contextlib
import os

import torch
from vllm.platforms import current_platform

PLAIN_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
RUNNING = []  # an engine that is collected shuts down, which takes seconds; the harness ends the processes anyway


def inspect_in_process():
    """vLLM inspects each model class in a new process, which takes longer than a tiny model's whole start."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def start(model, **arguments):
    """An ``LLM`` in this process: eager on a CPU, and with CUDA graphs for decoding on a GPU."""
    from vllm import LLM

    defaults = {"max_model_len": 512, "max_num_seqs": 16, "kv_cache_memory_bytes": 256 * 2**20, "seed": 0}
    if current_platform.is_cpu():
        from vllm.v1.worker.gpu.sample import logprob

        # In Triton's interpreter it takes most of a second for each row of a real vocabulary.
        logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(1).gather(1, ids.long())
        with contextlib.suppress(ModuleNotFoundError):  # up to 0.28
            from vllm.v1.worker.cpu_model_runner import CPUModelRunner

            CPUModelRunner.warming_up_model = lambda self: None  # it takes minutes, even in eager mode
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # that one samples in Triton's interpreter, slowly
        defaults |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    else:
        from triton.runtime import Autotuner

        from . import routers

        # Tuning the kernels of gated delta networks takes minutes, and their first configurations serve as well.
        candidates = Autotuner.prune_configs
        Autotuner.prune_configs = lambda self, kwargs: candidates(self, kwargs)[:1]
        if not hasattr(torch.ops._moe_C, "topk_softmax"):
            routers.use_plain_torch()
        defaults |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    RUNNING.append(LLM(str(model), **defaults | {"gpu_memory_utilization": 0.05} | arguments))
    if arguments.get("enable_sleep_mode") and not current_platform.is_cpu():
        # vLLM asserts that the whole GPU has no less memory free after sleeping, which another test's engine can spoil.
        memory = torch.accelerator.get_memory_info()
        torch.accelerator.get_memory_info = lambda *_: memory
    return RUNNING[-1]


@contextlib.contextmanager
def tensor_parallel(rank, world_size, init_method, config=None, stages=1):
    """Joins the ranks of ``Engine.run(ranks=N)`` over gloo, so that vLLM's parallel layers can be built.

    On a GPU they share the first device, which NCCL would refuse.
    """
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    config = config or VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))
    if not current_platform.is_cpu():
        current_platform.get_device_communicator_cls = lambda: PLAIN_COMMUNICATOR
    with set_current_vllm_config(config):
        init_distributed_environment(world_size, rank, init_method, rank if current_platform.is_cpu() else 0, "gloo")
        initialize_model_parallel(world_size // stages, stages)
        yield config


def generate(llm, prompt, tokens=4, **options):
    """Greedy tokens, and the logits that the model computed for the prompt's logprobs."""
    from vllm import SamplingParams

    prompt = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, prompt_logprobs=0)
    llm.apply_model(record_logits)
    (output,) = llm.generate([prompt], params, use_tqdm=False, **options)
    calls = llm.apply_model(recorded_logits)[0]
    return {
        "tokens": list(output.outputs[0].token_ids),
        "text": output.outputs[0].text,
        "prompt_logits": max(calls, key=len)[: len(output.prompt_token_ids) - 1],
    }


def record_logits(model):
    compute, model.recorded_logits = model.compute_logits, []

    def recording(*args, **kwargs):
        logits = compute(*args, **kwargs)
        if logits is not None:  # only one rank gathers them
            model.recorded_logits.append(logits.to("cpu", copy=True))
        return logits

    model.compute_logits = recording


def recorded_logits(model):
    del model.compute_logits
    return vars(model).pop("recorded_logits")
