"""DeepSeek-V4 in transformers, on the CPU. It runs apart, since vLLM replaces the model's config class."""

import torch
from transformers import DeepseekV4ForCausalLM

PLAIN = {"dtype": torch.float32, "use_kernels": False}  # or transformers asks for kernels from its hub


@torch.no_grad()
def logprobs(folder, batches):
    """Of each token after the first, in fp32."""
    model, report = DeepseekV4ForCausalLM.from_pretrained(folder, output_loading_info=True, **PLAIN)
    assert not any(report.values()), report
    return [model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0] for ids in batches]


@torch.no_grad()
def cost_of_overlapping_splits(folder, ids, prompt_tokens):
    """How far the log-probability of a sampled token moves if decoding mixes the streams as vLLM 0.28.0's kernel does.

    Its four splits start 64 channels apart, and each sums to the end of the 256. The first layer's attention has
    another kernel.
    """
    model = DeepseekV4ForCausalLM.from_pretrained(folder, **PLAIN)
    exact = model(ids).logits[:, prompt_tokens:].log_softmax(2)
    counts = torch.arange(1, 5).repeat_interleave(64).repeat(model.config.hc_mult)

    def miscount(_, inputs, normed):
        streams = inputs[0][:, prompt_tokens:]
        normed[:, prompt_tokens:] = streams * counts * (streams.square() * counts).mean(2, keepdim=True).rsqrt()

    for name, module in model.named_modules():
        if name.endswith("_hc.input_norm") and "layers.0.attn_hc" not in name:
            module.register_forward_hook(miscount)
    found = model(ids).logits[:, prompt_tokens:].log_softmax(2)
    return ((found - exact).abs() * found.exp()).sum(2).mean().item()
