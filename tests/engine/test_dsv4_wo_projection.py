"""dsv4-wo-projection: vLLM's DeepSeek-V4 target and DSpark drafter, with their own loaders, against fp64."""

import dataclasses
import email
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.engine import dsv4
from tests.engine.dsv4 import GROUPS, HEAD, HEADS, HIDDEN, RANK, relative_error
from tests.engine.dsv4_checkpoints import DEEP_GEMM

NEWEST = "vllm/0.35.0"
TRITON, B12X = {"VLLM_DSV4_WO_BACKEND": "triton"}, {"VLLM_DSV4_WO_BACKEND": "b12x"}
CLASSES = ["flashmla", "flashinfer", "flashinfer-sm120"]
LAYERS = ["layers.0.attn", "layers.1.attn", "mtp.0.attn"]
BATCHES = [0, 1, 16, 17, 200]
AUTO_BATCHES = [1, 16, 17, 40]
WIDTH = HEADS * HEAD // GROUPS
TOLERANCE = 0.0075  # three roundings to bf16, and the all-reduce's; quantizing the activations to FP8 gives about 0.04

newest_only = pytest.mark.parametrize("series", [NEWEST], indirect=True)


@pytest.fixture(scope="module", params=[NEWEST, "vllm/0.28.0"])
def series(request):
    return request.param


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    return {"o": torch.randn(2100, HEADS, HEAD).bfloat16(), "positions": torch.randint(512, (2100,))}


def first(inputs, tokens):
    return {name: tensor[:tokens].clone() for name, tensor in inputs.items()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """V4-Flash stores e8m0 scales, and V4-Flash-Base fp32 ones."""
    torch.manual_seed(1)
    result = {}
    for scales, dtype, experts in [("e8m0", torch.float8_e8m0fnu, "fp4"), ("fp32", torch.float32, "fp8")]:
        tensors = {}
        for layer in LAYERS:
            tensors |= dsv4.fp8_tensors(f"{layer}.wo_a", GROUPS * RANK, WIDTH, scale_dtype=dtype)
            tensors |= dsv4.fp8_tensors(f"{layer}.wo_b", HIDDEN, GROUPS * RANK, scale_dtype=dtype)
        folder = dsv4.write_config(tmp_path_factory.mktemp(scales), expert_dtype=experts)
        result[scales] = {"folder": folder, "tensors": tensors}
    return result


@pytest.fixture(scope="module")
def adapters():
    torch.manual_seed(2)
    shapes = {"wo_a": (GROUPS * RANK, WIDTH), "wo_b": (HIDDEN, GROUPS * RANK)}
    return {
        name: (torch.randn(8, k).bfloat16() / 8, torch.randn(n, 8).bfloat16() / 8) for name, (n, k) in shapes.items()
    }


def with_pinned_b12x(engine):
    """vLLM 0.28 pins a b12x of its own, which goes before the one that flashinfer installed."""
    (metadata,) = (file for part in engine.path.split(os.pathsep) for file in Path(part).glob("vllm-*/METADATA"))
    requirements = email.message_from_string(metadata.read_text()).get_all("Requires-Dist")
    for pin in (line.partition(";")[0] for line in requirements if line.startswith("b12x==")):
        folder = engine.scratch / pin.replace("==", "-")
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", engine.python, "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", folder, pin], check=True)
        return dataclasses.replace(engine, path=f"{folder}{os.pathsep}{engine.path}")
    return engine


def off_case(models, inputs):
    return "dsv4_wo_projection:switched_off", 2, {}, models["e8m0"] | first(inputs, 3)


def refusals(folder):
    """For each label: the scenario, the environment, its arguments and what the message must say."""
    plain, on_sm12x = "dsv4_wo_projection:refusal", "dsv4_wo_b12x:refusal_on_sm12x"
    fp8 = dsv4.CONFIG["quantization_config"]

    def model(name, **changes):
        return {"folder": dsv4.write_config(folder / name, **changes)}

    usual, bf16 = model("usual"), model("bf16", quantization_config=None)
    small_blocks = model("small-blocks", quantization_config=fp8 | {"weight_block_size": [64, 128]})
    other = model("other", model_type="deepseek_v3", quantization_config=None, rope_scaling=None)
    return {
        "unknown back end": (plain, {"VLLM_DSV4_WO_BACKEND": "cutlass"}, usual, "['auto', 'triton', 'b12x']"),
        "other model": (plain, TRITON, other, "this model is deepseek_v3"),
        "other platform": ("dsv4_wo_projection:other_platform", TRITON, usual, "it is for NVIDIA GPUs"),
        "bf16 weights": (plain, TRITON, bf16, "wo_a has UnquantizedLinearMethod"),
        "fp16": (plain, TRITON, bf16 | {"arguments": {"dtype": "float16"}}, "needs --dtype bfloat16"),
        "batch invariance": (plain, TRITON | {"VLLM_BATCH_INVARIANT": "1"}, usual, "depend on the batch size"),
        "b12x on Hopper": (plain, B12X, usual, "needs SM120 or SM121, and this is SM90"),
        "b12x unsupported": (plain, B12X, usual | {"capability": (12, 1)}, "nvidia-cutlass-dsl"),
        "b12x missing": (on_sm12x, B12X, usual | {"missing": True}, "does not import"),
        "b12x on bf16": (on_sm12x, B12X, bf16, "wo_a has UnquantizedLinearMethod"),
        "b12x on small blocks": (on_sm12x, B12X, small_blocks, "needs 128 x 128"),
        "b12x with LoRA": (on_sm12x, B12X, usual | {"arguments": {"enable_lora": True}}, "would skip LoRA"),
    }


@pytest.fixture(scope="module")
def results(engines, series, models, inputs, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    triton, b12x = "dsv4_wo_projection:triton_backend", "dsv4_wo_b12x:backend"
    cases = {"off": off_case(models, inputs), "registered": ("dsv4_wo_projection:registration", 1, TRITON, {})}
    for ranks, scales in [(1, "e8m0"), (2, "fp32"), (4, "e8m0"), (8, "e8m0")]:
        options = {"batches": BATCHES, "classes": CLASSES if ranks < 8 else CLASSES[:1]}
        cases["triton", ranks] = triton, ranks, TRITON, models[scales] | first(inputs, 200) | options
    cases["b12x", 1] = b12x, 1, B12X, models["fp32"] | first(inputs, 17) | {"batches": [1, 17]}
    cases["b12x", 2] = b12x, 2, B12X, models["e8m0"] | inputs | {"batches": [0, 3, 9, 16, 2100]}
    for label, ranks, scales, options in [
        ("e8m0", 1, "e8m0", {}),
        ("fp32", 2, "fp32", {}),
        ("Blackwell", 1, "e8m0", {"capability": (10, 0)}),
        ("no DeepGEMM", 1, "e8m0", {"deep_gemm": False}),
    ]:
        arguments = models[scales] | first(inputs, 40) | {"batches": AUTO_BATCHES} | options
        cases["auto", label] = "dsv4_wo_auto:compare", ranks, {}, arguments
    for label, (scenario, env, arguments, _) in refusals(folder).items():
        cases[label] = scenario, 1, env, arguments
    if series == NEWEST:
        wide = {"folder": dsv4.write_config(folder / "wide", num_attention_heads=128, o_groups=16)}
        for label, env in [("fused rope quant, off", {}), ("fused rope quant, on", TRITON)]:
            cases[label] = "dsv4_wo_projection:fused_rope_quant", 1, env, wide
        cases["lora"] = "dsv4_wo_projection:lora", 2, TRITON, models["e8m0"] | first(inputs, 3) | {"adapters": adapters}
    return with_pinned_b12x(engines(series)).run("dsv4_wo_projection:each", cases=cases).value


def check_ranks(ranks, model, inputs, classes, tolerance=TOLERANCE):
    assert set(ranks[0]) == {(kind, layer) for kind in classes for layer in LAYERS}
    assert not torch.equal(*(ranks[0][classes[0], layer]["cos_sin"][:512] for layer in LAYERS[:2]))
    for (kind, layer), result in ranks[0].items():
        weights = [dsv4.dequantize(model["tensors"], f"{layer}.{name}") for name in ("wo_a", "wo_b")]
        longest = first(inputs, max(map(len, result["outputs"])))
        exact = dsv4.output_projection(longest["o"], longest["positions"], result["cos_sin"], *weights)
        for out in result["outputs"]:
            assert out.shape[1:] == (HIDDEN,) and out.dtype == torch.bfloat16
            assert not len(out) or relative_error(out, exact[: len(out)]) < tolerance
        for rank in ranks:
            assert all(map(torch.equal, rank[kind, layer]["outputs"], result["outputs"]))
            assert rank[kind, layer]["weight_bytes"] < 1.01 * sum(w.numel() for w in weights) / len(ranks)
        assert relative_error(sum(rank[kind, layer]["unreduced"].double() for rank in ranks), exact[:2]) < tolerance


@pytest.mark.parametrize(("ranks", "scales"), [(1, "e8m0"), (2, "fp32"), (4, "e8m0"), (8, "e8m0")])
def test_triton_matches_fp64(results, models, inputs, ranks, scales):
    check_ranks(results["triton", ranks], models[scales], inputs, CLASSES if ranks < 8 else CLASSES[:1])


def test_b12x_calls_pass_the_packages_checks(results, models, inputs):
    ranks = [layers for layers, _ in results["b12x", 2]]
    check_ranks(ranks, models["e8m0"], inputs, CLASSES[2:])
    assert all(layer["shares_weights"] for layer in ranks[0].values())
    steps = [step for step, _ in results["b12x", 2][0][1]]
    assert set(steps[steps.index("loaded") + 1 :]) == {"run"}  # nothing is planned after loading
    plans = [tokens for step, tokens in results["b12x", 2][0][1] if step == "prepare"]
    assert len(plans) == len(set(plans))  # nor for each layer


@newest_only
def test_b12x_decodes_with_plans_for_the_exact_token_count(results):
    runs = {run for step, run in results["b12x", 2][0][1] if step == "run"}
    assert {tokens for tokens, exact in runs if exact} == {2, 3, 16}
    assert {tokens for tokens, exact in runs if not exact} == {9, 52, 2048}


def test_b12x_requantizes_fp32_scales_without_a_second_copy(results, models, inputs):
    ((layers, _),) = results["b12x", 1]
    check_ranks([layers], models["fp32"], inputs, CLASSES[2:], tolerance=0.06)
    for (_, name), layer in layers.items():
        exact = dsv4.dequantize(models["fp32"]["tensors"], f"{name}.wo_b")
        assert layer["shares_weights"] and relative_error(dsv4.dequantize(layer["state"], "wo_b"), exact) < 0.05


def check_auto(ranks, inputs):
    """Small batches are exact for the weights that DeepGEMM prepared, and large ones have stock's bits."""

    def whole(index, dimension):
        shards = (rank["other"]["operands"][index] for rank in ranks)
        operands = ({"w.weight": weight.flatten(0, -2), "w.scale": scale.flatten(0, -2)} for weight, scale in shards)
        return torch.cat([dsv4.dequantize(tensors, "w") for tensors in operands], dimension)

    for rank in ranks:
        auto, stock = rank["auto"], rank["other"]
        exact = dsv4.output_projection(*first(inputs, 16).values(), auto["cos_sin"], whole(0, 0), whole(1, 1))
        assert auto["methods"] == {"AutoWoMethod"} and auto["weight_bytes"] == stock["weight_bytes"]
        for ours, theirs in zip(auto["outputs"], stock["outputs"], strict=True):
            if len(ours) > 16:
                assert torch.equal(ours, theirs)
            else:
                assert relative_error(ours, exact[: len(ours)]) < TOLERANCE


@pytest.mark.parametrize("scales", ["e8m0", "fp32"])
def test_auto_gives_small_batches_to_triton_and_the_rest_to_deep_gemm(results, inputs, scales):
    check_auto(results["auto", scales], inputs)
    assert results["auto", scales][0]["auto"]["deep_gemm"] == [17, 17, 40, 40]


def test_auto_compiles_to_one_graph_for_every_batch_size(results):
    assert results["auto", "e8m0"][0]["compiled"] == (1, [True, True])


@pytest.mark.parametrize(("label", "method"), [("Blackwell", "Fp8LinearMethod"), ("no DeepGEMM", "TritonWoMethod")])
def test_auto_is_stock_on_blackwell_and_triton_without_deep_gemm(results, label, method):
    (rank,) = results["auto", label]
    assert rank["auto"]["methods"] == rank["other"]["methods"] == {method}
    assert all(map(torch.equal, rank["auto"]["outputs"], rank["other"]["outputs"]))


def test_switched_off_equals_stock(engines, series, results, models, inputs):
    cases = {"off": off_case(models, inputs)}
    stock = engines(series, stock=True).run("dsv4_wo_projection:each", cases=cases).value
    assert results["off"] == stock["off"]
    assert len(results["off"][0][1]) == 2 * len(CLASSES)  # each class reached DeepGEMM's stand-in


def test_what_cannot_be_honoured_is_refused_at_start_up(results, tmp_path):
    for label, (*_, message) in refusals(tmp_path).items():
        (error,) = results[label]
        assert error and "VLLM_DSV4_WO_BACKEND" in error and message in error, (label, error)


def test_the_switch_is_in_the_compile_cache_key(results):
    assert results["registered"] == ["triton"]


@newest_only
def test_attention_hands_over_bf16_only_with_the_switch(results):
    assert results["fused rope quant, off"] == [True] and results["fused rope quant, on"] == [False]


@newest_only
def test_lora_on_both_layers(results, models, inputs, adapters):
    out, cos_sin = results["lora"][0]
    base = {name: dsv4.dequantize(models["e8m0"]["tensors"], f"layers.1.attn.{name}") for name in adapters}
    merged = [base[name] + up.double() @ down.double() for name, (down, up) in adapters.items()]
    o, positions = first(inputs, 3).values()
    assert relative_error(out, dsv4.output_projection(o, positions, cos_sin, *merged)) < 0.01
    assert relative_error(out, dsv4.output_projection(o, positions, cos_sin, *base.values())) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_triton_on_the_gpu_and_in_graph_replay(engines, series, models, inputs, ranks):
    options = first(inputs, 200) | {"batches": BATCHES, "classes": CLASSES}
    variants = {scales: model | options for scales, model in models.items()}
    run = engines(series).run("dsv4_wo_projection:on_gpu", device="cuda", ranks=ranks, env=TRITON, variants=variants)
    for scales, model in models.items():
        check_ranks([rank[scales] for rank in run.value], model, inputs, CLASSES)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "scales"), [(1, "e8m0"), (2, "fp32")])
def test_auto_beside_the_real_deep_gemm_in_graph_replay(engines, series, models, inputs, ranks, scales):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("auto mixes the two kernels only on Hopper")
    arguments = models[scales] | first(inputs, 40) | {"batches": AUTO_BATCHES}
    run = engines(series).run("dsv4_wo_auto:on_gpu", device="cuda", ranks=ranks, env=DEEP_GEMM, **arguments)
    check_auto(run.value, inputs)
