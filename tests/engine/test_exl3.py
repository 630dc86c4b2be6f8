"""exl3.patch in the real engine."""

import pytest
import torch

from tests.engine.exl3_packs import FP8, llama, qwen3_moe

SERIES = ["vllm/0.35.0", "vllm/0.28.0"]
LAYER = "model.layers.0.self_attn.v_proj"
EXPERT = "model.layers.0.mlp.experts.3.up_proj"


def refused_packs():
    """Each pack, and what the refusal must say on two ranks."""
    marker = torch.tensor(0, dtype=torch.int32)
    return {
        "impossible rate": (
            llama().plus({f"{LAYER}.trellis": torch.zeros(24, 8, 144, dtype=torch.int16)}),
            f"{LAYER}.trellis has shape [24, 8, 144], which means 9 bits",
        ),
        "two markers": (
            llama().plus({f"{LAYER}.mcg": marker, f"{LAYER}.mul1": marker.clone()}),
            f"{LAYER}.mcg and {LAYER}.mul1",
        ),
        "missing member": (llama().without(LAYER), f"{LAYER}.trellis is missing"),
        "missing expert": (qwen3_moe().without(EXPERT), f"{EXPERT}.trellis is missing"),
        "misaligned shard": (qwen3_moe(384), "model.layers.0.mlp.experts.0.gate_proj.trellis cannot be cut to outputs"),
    }


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    root = tmp_path_factory.mktemp("exl3")
    return {
        "dense": llama().save(root / "dense"),
        "moe": qwen3_moe().save(root / "moe"),
        "fp8": llama(with_fp8=True).save(root / "fp8", non_routed_quantization=FP8),
        "padded": qwen3_moe(200).save(root / "padded"),
        "refused": {name: (pack.save(root / name), message) for name, (pack, message) in refused_packs().items()},
    }


@pytest.fixture(scope="module", params=SERIES)
def outcome(request, engines, packs):
    return (
        engines(request.param)
        .run(
            "exl3:on_cpu",
            env={"OMP_NUM_THREADS": "1"},
            generated={name: packs[name] for name in ("dense", "moe")},
            sharded={
                "dense": (packs["fp8"], {}),
                "moe": (packs["moe"], {}),
                "expert parallel": (packs["padded"], {"enable_expert_parallel": True}),
            },
            refused={name: folder for name, (folder, _) in packs["refused"].items()},
        )
        .value
    )


def assert_logits_match(result):
    """Steps differ by bf16 rounding, except where it tips a router towards another expert."""
    actual, expected = (result[side] - result[side].mean(1, keepdim=True) for side in ("actual", "expected"))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.shape == (24,)
    assert errors.quantile(0.85) < 0.03, errors
    assert errors.max() < 0.5, errors


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_generates_the_logits_of_the_decoded_weights(outcome, model):
    assert_logits_match(outcome[model])


def test_torch_compile_makes_one_graph_for_every_batch_size(outcome):
    assert outcome["ranks"][0]["traced"] == {"graphs": 1, "error": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(("model", "compiled"), [("dense", False), ("moe", False), ("dense", True), ("moe", True)])
def test_generates_them_under_cuda_graphs(engines, packs, series, model, compiled):
    arguments = {"compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1, 4]}} if compiled else {}
    result = engines(series).run("exl3:generate", device="cuda", folder=packs[model], **arguments)
    assert_logits_match(result.value)
    assert "Capturing" in result.log


@pytest.mark.parametrize(("model", "layers"), [("dense", 8), ("moe", 6), ("expert parallel", 6)])
def test_each_of_two_ranks_holds_its_share(outcome, model, layers):
    for rank in outcome["ranks"]:
        result = rank[model]
        assert len(result["errors"]) == layers
        assert all(error < 0.008 for error in result["errors"].values()), result["errors"]
        assert result["differing"] == result["unloaded"] == []


def test_the_method_is_chosen_layer_by_layer(outcome):
    dense, moe = (outcome["ranks"][0][model]["methods"] for model in ("dense", "moe"))
    assert dense["model.layers.0.mlp.down_proj"] == "Exl3LinearMethod"
    assert dense["model.layers.1.mlp.down_proj"] == "Fp8LinearMethod"
    assert dense["lm_head"] == "Exl3HeadMethod"
    assert moe["model.layers.0.mlp.gate"] == "UnquantizedLinearMethod"
    assert moe["lm_head"] == "UnquantizedEmbeddingMethod"  # tied


def test_broken_packs_are_refused_with_the_tensors_name(outcome, packs):
    for name, (_, message) in packs["refused"].items():
        for rank in outcome["ranks"]:
            assert message in rank[name], name


def test_batch_invariance_is_refused(outcome):
    assert "cannot honour VLLM_BATCH_INVARIANT" in outcome["ranks"][0]["batch invariant"]
