"""exl3.patch in the real engine."""

import pytest
import torch

from tests.engine.exl3_packs import CONVERTED, FP8, converted, gpt_oss, llama, mimo_v2, phi3, qwen3_moe, with_mtp

SERIES = ["vllm/0.35.0", "vllm/0.28.0"]
GENERATED = ["dense", "moe", "gpt-oss"]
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
        "surplus trellis": (
            llama().plus(llama().renamed(LAYER, f"{LAYER}2").tensors),
            f"No layer of the model takes {LAYER}2.trellis",
        ),
        "unknown name": (llama().renamed("o_proj", "out"), "named like the model's model.layers.0.self_attn.o_proj"),
        "unknown experts": (
            qwen3_moe().renamed(r"(experts.\d.\w+)", r"\1.v2"),
            "named like the model's model.layers.0.mlp.experts",
        ),
        "missing norm": (llama().without("model.norm"), "No tensor of the pack fills the model's model.norm.weight"),
        "missing bias": (llama().without(f"{LAYER}.bias"), f"{LAYER}.bias is missing"),
        "misaligned shard": (qwen3_moe(384), "model.layers.0.mlp.experts.0.gate_proj.trellis cannot be cut to outputs"),
    }


def routing():
    """Inputs so large that the activation's limit matters, routing weights, and experts."""
    torch.manual_seed(2)
    shares, ids = torch.rand(6, 4).topk(2)
    return torch.randn(6, 320).bfloat16() * 4, shares, ids.int()


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    root = tmp_path_factory.mktemp("exl3")
    return {
        "dense": llama().save(root / "dense"),
        "moe": qwen3_moe().save(root / "moe"),
        "fp8": llama(with_fp8=True).save(root / "fp8", non_routed_quantization=FP8),
        "gpt-oss": gpt_oss().save(root / "gpt-oss"),
        "split": phi3().save(root / "split"),
        "mimo": mimo_v2().save(root / "mimo"),
        "mtp": with_mtp().save(root / "mtp"),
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
            generated={name: packs[name] for name in GENERATED},
            sharded={
                "dense": (packs["fp8"], {}),
                "moe": (packs["moe"], {}),
                "mimo": (packs["mimo"], {}),
                "split": (packs["split"], {}),
                "expert parallel": (packs["padded"], {"enable_expert_parallel": True}),
            },
            gemma3=CONVERTED / "gemma3",
            mtp=packs["mtp"],
            biased=(packs["gpt-oss"], routing()),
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


@pytest.mark.parametrize("model", GENERATED)
def test_generates_the_logits_of_the_decoded_weights(outcome, model):
    assert_logits_match(outcome[model])


def test_torch_compile_makes_one_graph_for_every_batch_size(outcome):
    assert outcome["ranks"][0]["traced"] == {"graphs": 1, "error": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(
    ("model", "compiled"), [*((model, False) for model in GENERATED), ("dense", True), ("moe", True)]
)
def test_generates_them_under_cuda_graphs(engines, packs, series, model, compiled):
    arguments = {"compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1, 4]}} if compiled else {}
    result = engines(series).run("exl3:generate", device="cuda", folder=packs[model], **arguments)
    assert_logits_match(result.value)
    assert "Capturing" in result.log


@pytest.mark.parametrize(
    ("model", "layers"), [("dense", 8), ("split", 9), ("mimo", 9), ("moe", 6), ("expert parallel", 6)]
)
def test_each_of_two_ranks_holds_its_share(outcome, model, layers):
    for rank in outcome["ranks"]:
        result = rank[model]
        assert len(result["errors"]) == layers
        assert all(error < 0.008 for error in result["errors"].values()), result["errors"]
        assert result["differing"] == result["unloaded"] == []


def test_two_ranks_add_each_experts_bias_once(outcome):
    twin, (x, shares, ids) = gpt_oss().twin, routing()
    first, second = (f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
    both = torch.einsum("tk,tekn->ten", x.float(), twin[first][ids].float()) + twin[f"{first}_bias"][ids]
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    outputs = torch.einsum("ten,tenk->tek", hidden, twin[second][ids].float())
    bias, expected = ((tensor * shares[..., None]).sum(1) for tensor in (twin[f"{second}_bias"][ids], outputs))
    actual = sum(rank["biased"].float() for rank in outcome["ranks"])
    assert (actual - expected - bias).norm() < 0.3 * bias.norm()


def test_each_stage_of_a_pipeline_takes_its_own_layers(outcome):
    first, last = outcome["stages"]
    assert len(first) == 4 and all(name.startswith("model.layers.0.") for name in first)
    assert len(last) == 4 and last[-1] == "lm_head"


def test_an_mtp_layer_loads_into_the_drafter(outcome):
    result = outcome["mtp"]
    assert result["target"] == {"Exl3LinearMethod", "Exl3HeadMethod"}
    assert len(result["errors"]) == 5 and max(result["errors"].values()) < 0.008, result["errors"]
    assert result["differing"] == result["unloaded"] == ["lm_head.weight"]  # the target's head replaces it


def test_gemma3_loads_with_its_vision_tower(outcome):
    stored = converted("gemma3").tensors["multi_modal_projector.mm_input_projection.weight"]
    assert torch.equal(outcome["projector"], stored.bfloat16())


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
