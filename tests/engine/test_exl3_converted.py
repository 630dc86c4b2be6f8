"""exl3.patch on packs from exllamav3's converter, against exllamav3's own log-probabilities. See packs/README.md."""

import functools
import json
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

from forkq_kernels.exl3 import reconstruct
from forkq_kernels.exl3.architectures import MATCHED
from tests.engine.exl3_packs import CONVERTED, converted, qwen3_moe, with_mtp

SERIES = ["vllm/0.35.0", "vllm/0.28.0"]
# DeepSeek-V4's attention needs a GPU; test_dsv4_generation.py has that pack.
NAMES = sorted(path.parent.name for path in CONVERTED.glob("*/expected.json") if path.parent.name != "deepseek-v4")
# The processor of recent transformers refuses the text with which 0.28.0 profiles a vision tower.
PICTURES = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True, "picture": True}
OPTIONS = {
    "qwen3.5": PICTURES | {"additional_config": {"gdn_prefill_backend": "triton"}},
    "qwen3-next": {"additional_config": {"gdn_prefill_backend": "triton"}},
    "gemma3": {"language_model_only": True},  # its tokenizer has no image tokens
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

pytestmark = pytest.mark.parametrize("series", SERIES)


def expected(name):
    return torch.tensor(json.loads((CONVERTED / name / "expected.json").read_text())["logprobs"])


def like(name):
    """The options that serve a changed copy of a pack, which has only its tensors and config."""
    return {"prompt_from": CONVERTED / name, "skip_tokenizer_init": True}


def head():
    tensors = load_file(CONVERTED / "llama/model.safetensors")
    return reconstruct(*(tensors[f"lm_head.{suffix}"] for suffix in ("trellis", "suh", "svh")), "mul1")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    mixed = qwen3_moe()
    other = mixed.plus({name: -tensor for name, tensor in mixed.tensors.items() if name.endswith("down_proj.svh")})
    (root / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["lm_head"]}
    (root / "adapter/adapter_config.json").write_text(json.dumps(settings))
    factors = {"A": head()[1:9] - head()[0], "B": torch.eye(384, 8)}
    factors = {f"base_model.model.lm_head.lora_{side}.weight": tensor.bfloat16() for side, tensor in factors.items()}
    save_file(factors, root / "adapter/adapter_model.safetensors")
    mistral, laguna = converted("llama"), converted("laguna")
    mistral.config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None}
    mistral.config["tie_word_embeddings"] = True  # which the pack's own head overrides
    laguna.tensors["model.layers.1.mlp.experts.e_score_correction_bias"] = torch.tensor([9.0, 9.0, 0.0, 0.0])
    return {name: ("score", {"folder": CONVERTED / name, **OPTIONS.get(name, {})}) for name in NAMES} | {
        "unchecked": ("score", {"folder": mistral.save(root / "unchecked"), **like("llama")}),
        "routing bias": ("score", {"folder": laguna.save(root / "bias"), **like("laguna")}),
        "reload": ("reload", {"folder": mixed.save(root / "mixed"), "other": other.save(root / "other")}),
        "lora": ("adapt", {"folder": CONVERTED / "llama", "adapter": root / "adapter"}),
    }


@pytest.fixture(scope="module")
def run(engines, cases):
    """On a CPU one process serves all cases. On a GPU each has its own, so that the tests can run side by side."""

    @functools.cache
    def on_cpu(series):
        forks = {label: (f"exl3_converted:{function}", {}, options) for label, (function, options) in cases.items()}
        shared = ["LlamaForCausalLM", "Qwen3MoeForCausalLM", "Qwen3_5ForConditionalGeneration"]
        return engines(series).run_cases(
            forks, "exl3_converted:each", architectures=shared, env={"OMP_NUM_THREADS": "1"}
        )

    def outcome(series, device, label):
        function, options = cases[label]
        if device == "cpu":
            return on_cpu(series)[label]
        return engines(series).run(f"exl3_converted:{function}", device=device, **options)

    return outcome


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_pack_gives_exllamav3s_logprobs(run, series, device, name):
    outcome, reference = run(series, device, name), expected(name)
    result = outcome.value
    distance = (result["logprobs"][: len(reference)] - reference).abs().mean()
    print(f"{name} on {series}, {device}: {distance:.3f} from exllamav3")
    assert distance < (0.15 if name == "gemma3" else 0.08)
    assert (result["logprobs"] - result["again"])[-4:].abs().median() < 0.08
    assert json.loads((CONVERTED / name / "config.json").read_text())["architectures"][0] in MATCHED
    assert "have not been checked" not in outcome.log
    if name == "qwen3.5":  # each answer is transformers' for its own picture, and not for the other
        (first, first_swapped), (second_swapped, second) = result["picture"]
        print(f"pictures: {result['picture']}")
        assert max(first, second) < 0.05 and min(first_swapped, second_swapped) > 3 * max(first, second)


def test_the_log_warns_of_an_architecture_that_was_not_checked(run, series):
    outcome = run(series, "cpu", "unchecked")
    assert "EXL3 packs of MistralForCausalLM have not been checked against exllamav3" in outcome.log


def test_a_stored_head_is_used_though_the_config_says_tied(run, series, cases):
    assert json.loads((cases["unchecked"][1]["folder"] / "config.json").read_text())["tie_word_embeddings"]
    assert (run(series, "cpu", "unchecked").value["logprobs"][:-4] - expected("llama")).abs().mean() < 0.08


def test_a_routing_bias_is_loaded_or_its_loss_reported(run, series):
    """The converter's Laguna has a bias of zero, and its MiniMax-M2 has none."""
    assert (run(series, "cpu", "routing bias").value["logprobs"][:-4] - expected("laguna")).abs().mean() > 0.1
    assert "has lost the routers' bias" in run(series, "cpu", "minimax-m2").log


@pytest.mark.parametrize("device", DEVICES)
def test_experts_of_mixed_rates_survive_a_reload_and_level_2_sleep(run, series, device):
    outcome = run(series, device, "reload")
    first, other, restored = outcome.value
    assert (other - first).abs().mean() > 0.1
    assert torch.equal(restored, first)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_adds_to_the_logits_of_a_quantized_head(run, series, device):
    """The adapter adds to each of the first 8 logits how far the next one is above the very first."""
    base, adapted = run(series, device, "lora").value
    change = adapted - base
    change -= change[8:].median()
    assert change[8:].abs().max() < 0.05 < change[:8].abs().mean() / 5
    assert (change[:8] - (base[1:9] - base[0])).abs().max() < 0.1


@pytest.mark.gpu
def test_an_exl3_mtp_drafter_leaves_the_logprobs_alone(engines, series, tmp_path):
    options = {"language_model_only": True, "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    options |= like("qwen3.5") | OPTIONS["qwen3-next"] | {"folder": with_mtp().save(tmp_path)}
    result = engines(series).run("exl3_converted:score", device="cuda", **options).value
    assert (result["logprobs"][:-4] - expected("qwen3.5")).abs().mean() < 0.08
    assert (result["logprobs"] - result["again"])[-4:].abs().median() < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["limited", "default"])
def test_vllm_serve_answers_100_concurrent_requests(engines, series, memory):
    """It compiles and captures graphs. By default it takes most of the GPU's memory, so that case must run alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    limits = ["--kv-cache-memory-bytes", str(256 * 2**20), "--gpu-memory-utilization", "0.05"]
    flags = limits if memory == "limited" else []
    options = {"folder": CONVERTED / "llama", "port": port, "requests": 100, "flags": flags}
    answers, reference = (
        engines(series).run("exl3_converted:over_http", device="cuda", **options).value,
        expected("llama"),
    )
    assert [tokens for tokens, _ in answers] == [8] * 100
    assert max((torch.tensor(found) - reference[: len(found)]).abs().mean() for _, found in answers) < 0.08
