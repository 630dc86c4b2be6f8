"""A decode step and the KV cache of the installed, patched vLLM, under each value of VLLM_INT8_LM_HEAD.

The model has random weights, Qwen3.5-122B's head and four layers, so that the head is much of a step. The GPU must
be otherwise idle: vLLM sizes the cache by the memory that it finds.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.timing import print_table, require_gpu

CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes an outside address to learn its own
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the profiler sees only this process
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
SWITCHES = {"off, as stock": "0", "1": "1", "exact": "exact", "shortlist": "shortlist"}
BUDGET_GIB = 16
BATCHES = (1, 16)
STEPS = 128


def busy_us(profile: torch.profiler.profile) -> float:
    """How long any kernel or copy was running. Kernels may overlap, so their durations cannot be summed."""
    events = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    busy = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy


def measure(model: str, switch: str) -> list[float]:
    os.environ["VLLM_INT8_LM_HEAD"] = switch
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=1024,
        gpu_memory_utilization=BUDGET_GIB * 2**30 / torch.cuda.get_device_properties(0).total_memory,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    cache = llm.llm_engine.vllm_config.cache_config
    params = SamplingParams(max_tokens=STEPS, temperature=0, ignore_eos=True, detokenize=False)

    def decode(batch: int) -> float:
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": [1 + request]} for request in range(batch)], params, use_tqdm=False)
        return (time.perf_counter() - start) * 1e6 / STEPS

    wall = [min(decode(batch) for _ in range(3)) for batch in BATCHES]
    gpu = []
    for batch in BATCHES:  # last, because the profiler leaves launches slower
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            decode(batch)
        gpu.append(busy_us(profile) / STEPS)
    return [cache.num_gpu_blocks * cache.block_size, *gpu, *wall]


def main() -> None:
    print(require_gpu())
    if not (find_spec("vllm") and find_spec("vllm.forkq_kernels")):
        sys.exit("This benchmark needs the patched vLLM. Install the wheel from `make wheels` into this Python.")
    os.environ.update(ENVIRONMENT | dict(os.environ))
    os.environ["PYTHONSAFEPATH"] = "1"  # in the repository's root, kernels/ would hide Hugging Face's package
    context = multiprocessing.get_context("spawn")  # importing vLLM can touch CUDA, which a fork does not survive
    with tempfile.TemporaryDirectory() as model, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        Path(model, "config.json").write_text(json.dumps(CONFIG))
        rows = [[label, *pool.submit(measure, model, switch).result()] for label, switch in SWITCHES.items()]
    times = [f"{clock}, batch {batch}" for clock in ("GPU", "Wall") for batch in BATCHES]
    print_table(f"µs a decode step, and the KV cache within {BUDGET_GIB} GiB", ["Switch", "KV tokens", *times], rows)


if __name__ == "__main__":
    main()
