"""The models and settings with which SGLang cannot serve an EXL3 pack."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_spec

from ....exl3.format import Exl3Error

# These call `load_weights` once, with the whole pack. "dummy" reads only the headers.
LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "dummy")


def check_model(model_config: Any, load_config: Any) -> None:
    name = model_config.hf_config.architectures[0]
    if model_config.attention_arch.name == "MLA" or name.startswith("DeepseekV4"):
        raise Exl3Error(f"SGLang's {name} reads its attention weights directly, so it cannot be EXL3. Use vLLM for it.")
    settings, algorithm = get_exec(), get_spec().speculative_algorithm
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    _refuse(
        {
            f"--load-format {load_format}": load_format not in LOAD_FORMATS,
            "--startup-weight-load-mode overlap": get_model().is_startup_weight_load_overlap,
            "--weight-cache-mode": get_model().weight_cache_mode != "off",
            "--enable-lora": get_lora().enable_lora,
            f"--speculative-algorithm {algorithm}": algorithm not in (None, "NGRAM", "STANDALONE"),
            "--enable-deterministic-inference": settings.deterministic.enable_deterministic_inference,
            "--enable-nvidia-megakernel": settings.kernel.enable_nvidia_megakernel,
            "--enable-cp-decode-attn-tp": get_parallel().enable_cp_decode_attn_tp,
        }
    )


def check_experts(layer: Any) -> None:
    moe = get_exec().moe
    if layer.num_fused_shared_experts:
        raise Exl3Error("EXL3 keeps shared experts apart from the routed ones. Add --disable-shared-experts-fusion.")
    _refuse(
        {
            f"--moe-a2a-backend {moe.moe_a2a_backend}": moe.moe_a2a_backend != "none",
            f"--moe-runner-backend {moe.moe_runner_backend}": moe.moe_runner_backend not in ("auto", "triton"),
            "--enable-eplb": moe.enable_eplb,
            "--ep-num-redundant-experts": moe.ep_num_redundant_experts,
            "--init-expert-location": moe.init_expert_location != "trivial",
            "--elastic-ep-backend": moe.elastic_ep_backend,
            "--enable-paged-experts": moe.enable_paged_experts,
            "--kt-weight-path": moe.kt_weight_path,
            "--dwdp-size": get_parallel().dwdp_size > 1,
        }
    )


def _refuse(settings: Mapping[str, object]) -> None:
    if found := [flag for flag, is_set in settings.items() if is_set]:
        raise Exl3Error(f"An EXL3 pack cannot be served with {' or '.join(found)}. Start the server without that.")
