"""A small DeepSeek-V4: its config, FP8 tensors as its checkpoints store them, and fp64 references."""

import json

import torch

HIDDEN, HEADS, HEAD, ROPE, GROUPS, RANK = 256, 16, 512, 64, 8, 128
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_hash_layers": 0,
    "compress_ratios": [0, 128, 0],  # the second layer has another rotary table
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "qk_rope_head_dim": ROPE,
    "q_lora_rank": 128,
    "o_groups": GROUPS,
    "o_lora_rank": RANK,
    "sliding_window": 128,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256},
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_nextn_predict_layers": 1,
    "n_mtp_layers": 1,
    "dspark_target_layer_ids": [0, 1],
    "dspark_markov_rank": 32,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 255,
    "expert_dtype": "fp4",  # also means e8m0 scales for the linear layers; "fp8" means fp32 ones
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}


def write_config(folder, **changes):
    """A model folder that holds only a config. A change to None removes that key."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fp8_tensors(name, n, k, block=(128, 128), scale_dtype=torch.float8_e8m0fnu):
    """Scales differ up to 16-fold between blocks, so that a wrong shard of them shows."""
    scale = torch.exp2(torch.rand(n // block[0], k // block[1]) * 4 - 12)
    weight = (torch.randn(n, k) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {f"{name}.weight": weight, f"{name}.scale": scale.to(scale_dtype)}


def dequantize(tensors, name):
    weight, scale = tensors[f"{name}.weight"].double(), tensors[f"{name}.scale"].double()
    blocks = weight.view(scale.shape[0], -1, scale.shape[1], weight.shape[1] // scale.shape[1])
    return (blocks * scale[:, None, :, None]).view_as(weight)


def output_projection(o, positions, cos_sin, wo_a, wo_b):
    """In fp64, on all heads. Each rotary pair is a complex number, turned back by its position's angle."""
    o = o.double().clone()
    turn = torch.complex(*cos_sin[positions, None].double().chunk(2, dim=-1))
    torch.view_as_complex(o[..., -ROPE:].unflatten(-1, (-1, 2))).mul_(turn.conj())
    groups = o.view(len(o), -1, wo_a.shape[1])
    return torch.einsum("tgk,grk->tgr", groups, wo_a.unflatten(0, (groups.shape[1], -1))).flatten(1) @ wo_b.T


def relative_error(result, exact):
    """The worst row's."""
    assert result.shape == exact.shape
    return ((result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
