"""Write tiny random checkpoints of real architectures, as transformers saves them: tiny_models.py OUT [NAME...]"""

import json
import sys
import traceback
from pathlib import Path

import tokenizers
import torch
import transformers as t
from safetensors.torch import load_file, save_file

VOCAB = 384
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
HYBRID = COMMON | {
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
VISION = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 144,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
IMAGE = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
GEMMA = COMMON | {
    "head_dim": 64,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 64,
    "sliding_window": 512,
    "layer_types": ["sliding_attention", "full_attention"],
}
V4 = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128],
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "max_position_embeddings": 2048,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_nextn_predict_layers": 0,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 512,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
MODELS = {
    "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**COMMON)),
    "llama-padded": lambda: t.LlamaForCausalLM(t.LlamaConfig(**COMMON | {"intermediate_size": 192, "vocab_size": 390})),
    "qwen2": lambda: t.Qwen2ForCausalLM(t.Qwen2Config(**COMMON)),
    "qwen3-tied": lambda: t.Qwen3ForCausalLM(t.Qwen3Config(**COMMON | {"head_dim": 64, "tie_word_embeddings": True})),
    "qwen3-moe": lambda: t.Qwen3MoeForCausalLM(t.Qwen3MoeConfig(**COMMON, **EXPERTS, head_dim=64, norm_topk_prob=True)),
    "qwen3.5": lambda: t.Qwen3_5ForConditionalGeneration(
        t.Qwen3_5Config(text_config=HYBRID, vision_config=VISION, **IMAGE)
    ),
    "qwen3.5-moe": lambda: t.Qwen3_5MoeForConditionalGeneration(
        t.Qwen3_5MoeConfig(
            text_config=HYBRID | EXPERTS | {"shared_expert_intermediate_size": 128}, vision_config=VISION, **IMAGE
        )
    ),
    "qwen3-next": lambda: t.Qwen3NextForCausalLM(
        t.Qwen3NextConfig(
            **HYBRID
            | EXPERTS
            | {
                "shared_expert_intermediate_size": 128,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            }
        )
    ),
    "gemma2": lambda: t.Gemma2ForCausalLM(t.Gemma2Config(**GEMMA)),
    "gemma3": lambda: t.Gemma3ForConditionalGeneration(
        t.Gemma3Config(
            text_config=GEMMA,
            mm_tokens_per_image=4,
            boi_token_index=5,
            eoi_token_index=6,
            image_token_index=3,
            vision_config={
                "hidden_size": 128,
                "intermediate_size": 128,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 16,
                "patch_size": 4,
                "vision_use_head": False,
            },
        )
    ),
    "cohere2": lambda: t.Cohere2ForCausalLM(
        t.Cohere2Config(
            **COMMON
            | {
                "tie_word_embeddings": True,
                "logit_scale": 0.5,
                "sliding_window": 512,
                "layer_types": ["sliding_attention", "full_attention"],
            }
        )
    ),
    "minimax-m2": lambda: t.MiniMaxM2ForCausalLM(
        t.MiniMaxM2Config(
            **COMMON | {"intermediate_size": 128},
            head_dim=64,
            num_local_experts=4,
            num_experts_per_tok=2,
            rotary_dim=32,
            scoring_func="sigmoid",
            use_routing_bias=True,
            use_qk_norm=True,
        )
    ),
    "laguna": lambda: t.LagunaForCausalLM(
        t.LagunaConfig(
            **COMMON,
            **EXPERTS,
            head_dim=64,
            shared_expert_intermediate_size=128,
            moe_routed_scaling_factor=2.5,
            sliding_window=512,
        )
    ),
    "qwen3-vl": lambda: t.Qwen3VLForConditionalGeneration(
        t.Qwen3VLConfig(
            vision_config=VISION,
            **IMAGE,
            text_config=COMMON
            | {
                "head_dim": 128,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 5e6,
                    "mrope_section": [24, 20, 20],
                    "mrope_interleaved": True,
                },
            },
        )
    ),
    "deepseek-v4": lambda: t.DeepseekV4ForCausalLM(t.DeepseekV4Config(**V4)),
    "phi3": lambda: t.Phi3ForCausalLM(t.Phi3Config(**COMMON, original_max_position_embeddings=2048)),
    "glm4": lambda: t.Glm4ForCausalLM(t.Glm4Config(**COMMON, head_dim=64)),
    "glm4-moe": lambda: t.Glm4MoeForCausalLM(t.Glm4MoeConfig(**COMMON, **SHARED, head_dim=64, attention_bias=True)),
    "mixtral": lambda: t.MixtralForCausalLM(
        t.MixtralConfig(**COMMON | {"intermediate_size": 128}, num_local_experts=4, head_dim=64)
    ),
    "deepseek-v3": lambda: t.DeepseekV3ForCausalLM(
        t.DeepseekV3Config(
            **COMMON
            | SHARED
            | {
                "q_lora_rank": 128,
                "kv_lora_rank": 512,
                "qk_rope_head_dim": 64,
                "qk_nope_head_dim": 128,
                "v_head_dim": 128,
                "topk_method": "noaux_tc",
                "scoring_func": "sigmoid",
            }
        )
    ),
}
PREPROCESSOR = {
    "size": {"longest_edge": 65536, "shortest_edge": 4096},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def tokenizer() -> t.PreTrainedTokenizerFast:
    model = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<pad>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    model.train(
        [json.__file__, traceback.__file__],
        vocab_size=VOCAB,
        special_tokens=special,
        min_frequency=1,
        show_progress=False,
    )
    return t.PreTrainedTokenizerFast(
        tokenizer_object=model._tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def as_published(name: str, folder: Path) -> None:
    """Where transformers saves something else than the model's makers publish, follow the makers."""
    config = json.loads((folder / "config.json").read_text())
    if name == "qwen3-moe":
        config["num_experts"] = config.pop("num_local_experts")
    elif name == "laguna":
        config |= {"gating": "per-head", "norm_topk_prob": True, "mlp_only_layers": [0]}
    elif name == "qwen3-vl":
        config["vision_config"]["model_type"] = "qwen3_vl"
    elif name == "gemma3":
        (folder / "preprocessor_config.json").write_text(
            json.dumps(
                {
                    "image_processor_type": "Gemma3ImageProcessor",
                    "image_mean": [0.5] * 3,
                    "image_std": [0.5] * 3,
                    "resample": 2,
                    "rescale_factor": 1 / 255,
                    "size": {"height": 16, "width": 16},
                }
            )
        )
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in tensors.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )
    elif name == "deepseek-v4":
        dropped = ("rope_parameters", "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor")
        config = {k: v for k, v in (config | V4).items() if k not in dropped} | {"topk_method": "noaux_tc"}
        tensors = {}
        for key, value in load_file(folder / "model.safetensors").items():
            key = (
                key.removeprefix("model.")
                .replace("embed_tokens", "embed")
                .replace("hc_head.hc_", "hc_head_")
                .replace("attn.norm.", "attn.kv_norm.")
            )
            tensors[key] = value.float() if "hc_" in key or key.endswith(("sink", "ape", "gate.bias")) else value
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def main() -> None:
    out, words = Path(sys.argv[1]), tokenizer()
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        try:
            model = MODELS[name]().to(torch.bfloat16)
        except Exception:
            traceback.print_exc()
            continue
        for key, value in model.state_dict().items():  # initial ones and zeros would hide a misplaced factor
            if key.endswith("proj.bias") or "norm" in key:
                value.add_(torch.randn_like(value) * 0.2)
            elif key.endswith("tid2eid"):
                value.copy_(torch.rand(VOCAB, 8).topk(2).indices)
            elif value.ndim == 2 and not value.any():
                value.normal_(std=0.08)
        model.save_pretrained(out / name)
        words.save_pretrained(out / name)
        if name.startswith(("qwen3.5", "qwen3-vl")):
            (out / name / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
        as_published(name, out / name)
        ids = torch.randint(7, VOCAB, (1, 160 if name == "deepseek-v4" else 48))
        with torch.no_grad():
            logprobs = (
                model.float().eval()(input_ids=ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
            )
        (out / name / "expected.json").write_text(
            json.dumps({"token_ids": ids[0].tolist(), "unquantized": [round(v, 4) for v in logprobs.tolist()]})
        )
        print(name, sum(p.numel() for p in model.parameters()))


if __name__ == "__main__":
    main()
