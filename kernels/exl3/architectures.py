"""What exllamav3 1.6.5's converter does to each architecture besides quantizing it. No pack records any of this."""

import re
from collections.abc import Mapping
from typing import Any

from .format import Exl3Error

# A pack from the converter gives exllamav3's log-probabilities.
MATCHED = (
    "DeepseekV4ForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "LagunaForCausalLM",
    "LlamaForCausalLM",
    "MiniMaxM2ForCausalLM",
    "Phi3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3_5ForConditionalGeneration",
)

_READS_WEIGHTS = "its code reads the attention weights directly, so they cannot be EXL3"
REFUSED = {
    "DFlashDraftModel": _READS_WEIGHTS,
    "DFlash2DraftModel": _READS_WEIGHTS,
    "DFlashLagunaForCausalLM": _READS_WEIGHTS,
    "MuseGlimmerAssistantModel": _READS_WEIGHTS,
    "Qwen4ExpForConditionalGeneration": "its n-gram tables are in a format that is not supported",
}

# These models have no head of their own, but the converter writes `tie_word_embeddings: false` for them too.
ALWAYS_TIED = ("gemma2", "cohere", "cohere2")

# The converter looks for these models' routing bias under a name that they do not use, and so leaves it out.
LOSES_ROUTING_BIAS = ("minimax_m2", "ernie4_5_moe")

# The endings that the converter gives some tensors, and those of the original checkpoint.
RENAMED = {
    "gemma3": {".mm_input_projection.weight": ".mm_input_projection_weight"},
    "step3p7": {".in_proj.weight": ".in_proj_weight", ".in_proj.bias": ".in_proj_bias"},
}

_EXPERT_OUTPUT = r"\.experts\.\d+\.down_proj$"


def check_architecture(config: Mapping[str, Any]) -> str | None:
    """Refuse an architecture that cannot run, and return a warning for one that has not been compared."""
    name = (config.get("architectures") or [config.get("model_type")])[0]
    if name in REFUSED:
        raise Exl3Error(f"EXL3 packs of {name} are not supported: {REFUSED[name]}. Use another quantization of it.")
    if name in MATCHED:
        return None
    return (
        f"EXL3 packs of {name} have not been checked against exllamav3. Every tensor is accounted for, but a change "
        "that the converter makes to the values could go unnoticed. Compare a few outputs with exllamav3's."
    )


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text: Mapping[str, Any] = config.get("text_config") or config.get("llm_config") or config
    return text


def pads_value_heads(config: Mapping[str, Any]) -> bool:
    """Whether ``v_proj`` is stored with each head padded to the size of a key head."""
    return str(text_config(config).get("model_type")).startswith("mimo_v2")


def output_factor(config: Mapping[str, Any], name: str) -> float:
    """What to multiply the output of the quantized matrix ``name`` by, for the model to be the original one.

    The converter divides some experts' ``up_proj`` by 128, so that their activations fit fp16. Ours are fp16 too, so
    the factor is restored after ``down_proj``. It also folds MiMo-V2's scale of the values into ``o_proj``.
    """
    text = text_config(config)
    family = text.get("model_type") or ""
    if family in ("laguna", "mistral4") and re.search(_EXPERT_OUTPUT, name):
        return 128
    if family.startswith("mimo_v2"):
        if re.search(r"\.layers\.47\.mlp" + _EXPERT_OUTPUT, name):
            return 128
        if name.endswith(".self_attn.o_proj"):
            return 1 / float(text.get("attention_value_scale") or 1)
    return 1
