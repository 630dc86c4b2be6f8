"""Small Llama checkpoints with seeded random weights."""

import json

import torch
from safetensors.torch import save_file

VOCABULARY = 1000  # vLLM pads it to 1024
HIDDEN = 256
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN, HIDDEN),
    "self_attn.v_proj": (HIDDEN, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (512, HIDDEN),
    "mlp.up_proj": (512, HIDDEN),
    "mlp.down_proj": (HIDDEN, 512),
}


def weights(seed=0, layers=2):
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in PROJECTIONS.items()}
    tensors = {name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"] = torch.randn(VOCABULARY, HIDDEN, generator=generator) / 4
    tensors["lm_head.weight"] = torch.randn(VOCABULARY, HIDDEN, generator=generator) / 4
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(layers) for name in ("input", "post_attention")]
    tensors |= {f"{name}.weight": torch.ones(HIDDEN) for name in (*norms, "model.norm")}
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def save(folder, tensors, **config):
    """Write a checkpoint and return its path. It is tied if ``tensors`` has no head."""
    folder.mkdir(parents=True)
    tied = not any(name.startswith("lm_head.") for name in tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": tied} | config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def without(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
