"""DeepSeek-V4 in transformers, on the CPU. It runs apart, since vLLM replaces the model's config class."""

import torch
from transformers import DeepseekV4ForCausalLM


@torch.no_grad()
def logprobs(folder, batches):
    """Of each token after the first, in fp32."""
    model, report = DeepseekV4ForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return [model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0] for ids in batches]
