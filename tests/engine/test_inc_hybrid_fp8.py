"""AutoRound INT4 checkpoints with block-FP8 layers, in every release. Name matching is in tests/kernels."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.engine import hybrid_checkpoint, tiny_llama
from tests.engine.harness import ScenarioError
from tests.engine.hybrid_checkpoint import QUANTIZATION, fp8, int4, quantized
from tests.engine.tiny_llama import without

RELEASES = ["vllm/0.35.0", "vllm/0.28.0", "vllm/0.23.0"]
NEWEST = RELEASES[0]
every_release = pytest.mark.parametrize("series", RELEASES)
DOWN = "model.layers.0.mlp.down_proj"
QWEN_MLP = "model.language_model.layers.0.mlp"


def case(model, **arguments):
    return "inc_hybrid_fp8:decode", {}, {"model": model} | arguments


def named(module, tensors):
    return {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}


def qwen(folder, fp8_layers):
    """One layer of a Qwen3.5 MoE: its configuration, and enough tensors for the headers to tell the formats."""
    text = {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 1024,
        "hidden_size": 256,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    }
    blocks = {"block_name_to_quantize": "model.language_model.layers.0.self_attn"}  # a CPU has no INT4 experts
    config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    config |= {"dtype": "bfloat16", "text_config": text, "quantization_config": QUANTIZATION | blocks}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = named("model.language_model.layers.0.self_attn.o_proj", int4(torch.ones(256, 512))[0])
    for layer in fp8_layers:
        tensors |= named(f"{QWEN_MLP}.{layer}", fp8(torch.ones(128, 256))[0])
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return "inc_hybrid_fp8:build", {}, {"model": str(folder)}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrid")
    hybrid, reference = quantized()
    scale = hybrid[f"{DOWN}.weight_scale_inv"]
    checkpoints = {
        "hybrid": hybrid,
        "half fused": quantized([*hybrid_checkpoint.LISTED, "model.layers.1.mlp.up_proj"])[0],
        "other block": hybrid | {f"{DOWN}.weight_scale_inv": scale.repeat(2, 2)},
        "per tensor": without(hybrid, f"{DOWN}.weight_scale_inv") | {f"{DOWN}.weight_scale": scale[0, 0]},
        "no scale": without(hybrid, f"{DOWN}.weight_scale_inv"),
        "embedding": hybrid
        | {
            "model.embed_tokens.weight": hybrid["model.embed_tokens.weight"].to(torch.float8_e4m3fn),
            "model.embed_tokens.weight_scale_inv": torch.ones(8, 2),
        },
    }
    found = {label: case(hybrid_checkpoint.save(root / label, tensors)) for label, tensors in checkpoints.items()}
    found["reference"] = case(tiny_llama.save(root / "reference", reference))
    found["plain"] = case(hybrid_checkpoint.save(root / "plain", quantized([])[0], listed=[]))
    shared = [f"shared_expert.{name}_proj" for name in ("gate", "up", "down")]
    for label, more in [("qwen", []), ("gate", ["shared_expert_gate"]), ("experts", ["experts.2.up_proj"])]:
        found[label] = qwen(root / label, shared + more)
    headers = {"a.weight": ("F8_E4M3", [576, 256]), "a.weight_scale_inv": ("F32", [5, 2]), "b.weight": ("BF16", [4, 4])}
    headers = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in headers.items()}
    found["hub"] = "inc_hybrid_fp8:from_hub", {}, {"name": "owner/hybrid", "headers": headers}
    return found


@pytest.fixture(scope="module")
def patched(engines, cases):
    newest = {
        "int8 head": (cases["hybrid"][0], {"VLLM_INT8_LM_HEAD": "1"}, cases["hybrid"][2]),
        "two ranks": case(**cases["hybrid"][2], tensor_parallel_size=2),
    }
    return functools.cache(lambda series: engines(series).run_cases(cases | (newest if series == NEWEST else {})))


@pytest.fixture(scope="module")
def stock(engines, cases):
    return engines(NEWEST, stock=True).run_cases({label: cases[label] for label in ("hybrid", "plain")})


def error(run, reference):
    ours, theirs = run.value["prompt_logits"].float(), reference.value["prompt_logits"].float()
    return float((ours - theirs).norm() / theirs.norm())


def fp8_layers(methods):
    return sorted(name.partition("layers.")[2] for name, method in methods.items() if method == "Fp8LinearMethod")


def assert_stock_fails(stock, reference):
    try:
        assert not error(stock["hybrid"], reference) < 0.5
    except ScenarioError as failure:
        assert "_proj" in str(failure).partition("\n")[0]  # the loader names a tensor that it has no place for


@every_release
def test_logits_match_the_dequantized_model(patched, series):
    run, reference = patched(series)["hybrid"], patched(series)["reference"]
    assert error(run, reference) < 0.01 and run.value["tokens"] == reference.value["tokens"]
    expected = ["0.mlp.down_proj", "0.mlp.gate_up_proj", "1.mlp.down_proj", "1.self_attn.qkv_proj"]
    assert fp8_layers(run.value["methods"]) == expected
    assert "Hybrid checkpoint: 7 layers are FP8 in blocks of 128" in run.log


@every_release
def test_the_engine_is_configured_for_block_fp8_only_when_there_is_some(patched, series):
    hybrid, plain = patched(series)["hybrid"].value, patched(series)["plain"].value
    assert "+quant_fp8" in hybrid["custom_ops"] and hybrid["deep_gemm_is_negotiable"]
    assert "+quant_fp8" not in plain["custom_ops"] and not plain["deep_gemm_is_negotiable"]
    assert not fp8_layers(plain["methods"])


def test_stock_fails_on_it(patched, stock):
    assert_stock_fails(stock, patched(NEWEST)["reference"])


def test_a_plain_int4_checkpoint_behaves_as_stock(patched, stock):
    ours, theirs = dict(patched(NEWEST)["plain"].value), dict(stock["plain"].value)
    assert torch.equal(ours.pop("prompt_logits"), theirs.pop("prompt_logits")) and ours == theirs


@pytest.mark.parametrize("label", ["int8 head", "two ranks"])
def test_with_the_int8_head_and_on_two_ranks(patched, label):
    assert 0 < error(patched(NEWEST)[label], patched(NEWEST)["reference"]) < 0.02


@every_release
def test_qwen_shared_experts_are_found_through_the_name_mapper(patched, series):
    methods = patched(series)["qwen"].value
    assert fp8_layers(methods) == ["0.mlp.shared_expert.down_proj", "0.mlp.shared_expert.gate_up_proj"]
    assert all(name.startswith("language_model.model.") for name in methods if "shared_expert" in name)


@every_release
def test_a_hub_name_is_read_at_its_revision(patched, series):
    assert patched(series)["hub"].value == {"asked": {("owner/hybrid", "v2")}, "fp8": ["a"]}


@every_release
@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("half fused", "mlp.up_proj.weight is block FP8 and model.layers.1.mlp.gate_proj.qweight is not"),
        ("other block", f"{DOWN}.weight_scale_inv is [4, 8]"),
        ("per tensor", f"{DOWN}.weight_scale marks per-tensor or per-channel FP8"),
        ("no scale", f"{DOWN}.weight_scale_inv is missing"),
        ("embedding", "model.embed_tokens.weight is block FP8, but"),
        ("gate", f"{QWEN_MLP}.shared_expert_gate.weight is block FP8, but"),
        ("experts", f"{QWEN_MLP}.experts.2.up_proj.weight is block FP8, but"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused_by_name(patched, series, label, message):
    assert message in patched(series).error(label)


@pytest.mark.gpu
@every_release
def test_gpu_logits_match_the_dequantized_model(engines, cases, series):
    both = cases["hybrid"][0], {"VLLM_INT8_LM_HEAD": "exact"}, cases["hybrid"][2]
    chosen = {"hybrid": cases["hybrid"], "reference": cases["reference"], "both": both}
    runs = engines(series).run_cases(chosen, device="cuda")
    errors = [error(runs[label], runs["reference"]) for label in ("hybrid", "both")]
    print("relative error of the logits:", errors)
    assert len(fp8_layers(runs["hybrid"].value["methods"])) == 4
    assert max(errors) < 0.08  # on a GPU the activations are FP8 too
    assert runs["both"].value["tokens"] == runs["hybrid"].value["tokens"]


@pytest.mark.gpu
def test_gpu_stock_fails_on_it(engines, cases):
    chosen = {label: cases[label] for label in ("hybrid", "reference")}
    runs = engines("vllm/0.28.0", stock=True).run_cases(chosen, device="cuda")
    assert_stock_fails(runs, runs["reference"])
