"""DeepSeek-V4 in the whole engine, which needs a GPU."""

from unittest import mock

import torch
from vllm import SamplingParams

from .exl3_converted import scored, serve


def generate(folder, batches, new_tokens, graph_size):
    """For each batch of equally long prompts, the prompts with their sampled continuations, and their logprobs."""
    graph = torch.cuda.CUDAGraph
    replay = mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay).start()
    llm = serve(
        folder,
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8",
        kv_cache_memory_bytes=2 * 2**30,
        max_num_batched_tokens=max(sum(map(len, batch)) for batch in batches),
        max_num_seqs=graph_size,
        compilation_config={"cudagraph_capture_sizes": [graph_size]},
        kernel_config={"enable_jit_warmup": False},
    )
    params = SamplingParams(max_tokens=new_tokens, seed=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    replay.reset_mock()
    prompts = ([{"prompt_token_ids": ids} for ids in batch] for batch in batches)
    results = [list(map(scored, llm.generate(batch, params, use_tqdm=False))) for batch in prompts]
    return {
        "tokens": [torch.tensor([row["tokens"] for row in rows]) for rows in results],
        "logprobs": [torch.stack([row["logprobs"] for row in rows]) for rows in results],
        "replays": replay.call_count,
    }
