"""dsv4-exl3.patch in the real engine: DeepSeek-V4's loaders and EXL3 layers, against dense references."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.engine import dsv4
from tests.engine.dsv4_checkpoints import with_drafter
from tests.engine.exl3_packs import converted, deepseek_v4, deepseek_v4_vision

SERIES = ["vllm/0.35.0", "vllm/0.28.0"]
WITH_VISION = ["vllm/0.35.0"]
RANKS = [1, 2, 4, 8]
FP8 = dsv4.CONFIG["quantization_config"]
TOLERANCE = 0.012  # a few roundings to bf16


@pytest.fixture(scope="module")
def packs():
    return {"native": deepseek_v4("native", "dspark"), "overlay": deepseek_v4("overlay", "mtp")}


@pytest.fixture(scope="module")
def folders(packs, tmp_path_factory):
    root = tmp_path_factory.mktemp("dsv4-exl3")
    other_names = packs["native"].renamed(r"^(layers.\d).ffn.experts", r"model.\1.mlp.experts")
    for old, new in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
        other_names = other_names.renamed(rf"(mlp.experts.\d).{old}", rf"\1.{new}_proj")
    return {
        "converted": converted("deepseek-v4").save(root / "converted"),
        "drafting": with_drafter(converted("deepseek-v4")).save(root / "drafting"),
        "rank0": packs["native"].renamed(r"(\.experts\.\d\.w\d)", r"\1.rank0").save(root / "rank0"),
        "transformers names": other_names.save(root / "names"),
        **{f"vision {head}": deepseek_v4_vision(head).save(root / head) for head in ("exl3", "bf16")},
        "native": packs["native"].save(root / "native"),
        "overlay": packs["overlay"].save(root / "overlay", non_routed_quantization=FP8),
        "missing slice": packs["native"].without("layers.1.attn.wo_a.slice.5.").save(root / "missing"),
        "fp8": deepseek_v4("fp8", "dspark").save(root / "fp8", **FP8),
    }


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(1)
    shares, ids = torch.rand(5, 8).topk(2)
    return {
        "o": torch.randn(5, dsv4.HEADS, dsv4.HEAD).bfloat16(),
        "positions": torch.tensor([0, 1, 77, 300, 511]),
        "x": torch.randn(5, dsv4.HIDDEN).bfloat16(),
        "shares": shares,
        "ids": ids.int(),
    }


@pytest.fixture(scope="module", params=SERIES)
def series(request):
    return request.param


@pytest.fixture(scope="module")
def outcome(series, engines, folders, inputs):
    run = engines(series).run
    if series not in WITH_VISION:
        folders = {name: folder for name, folder in folders.items() if not name.startswith("vision")}
    return run("dsv4_exl3:on_cpu", env={"OMP_NUM_THREADS": "1"}, packs=folders, inputs=inputs, sizes=RANKS).value


def weight(pack, name):
    return pack.twin[f"{name}.weight"].double()


def assert_projection(pack, block, found, inputs):
    wo_a, wo_b = (weight(pack, f"{block}.attn.{name}") for name in ("wo_a", "wo_b"))
    exact = dsv4.output_projection(inputs["o"], inputs["positions"], found["cos_sin"], wo_a, wo_b)
    assert dsv4.relative_error(found["result"], exact) < TOLERANCE


def assert_compressors(pack, found, inputs):
    assert len(found) == 2
    for name, result in found.items():
        fused = torch.cat([weight(pack, f"layers.0.attn.{name}.{member}") for member in ("wkv", "wgate")])
        assert result.dtype == torch.float32
        assert dsv4.relative_error(result, inputs["x"].double() @ fused.T) < 0.003  # the reference's own rounding


def expert(pack, name, x):
    w1, w3, w2 = (weight(pack, f"layers.0.ffn.{name}.{kind}") for kind in ("w1", "w3", "w2"))
    limit = pack.config["swiglu_limit"]
    return (F.silu((x.double() @ w1.T).clamp(max=limit)) * (x.double() @ w3.T).clamp(-limit, limit)) @ w2.T


def routed(pack, inputs):
    outputs = torch.stack([expert(pack, f"experts.{index}", inputs["x"]) for index in range(8)], 1)
    return (outputs[torch.arange(5)[:, None], inputs["ids"]] * inputs["shares"][..., None]).sum(1)


@pytest.mark.parametrize("ranks", RANKS)
def test_every_parameter_is_loaded_and_every_layer_holds_its_share(outcome, series, ranks):
    for rank in outcome[ranks]:
        assert len(rank["models"]) == {1: 6 if series in WITH_VISION else 4, 2: 4}.get(ranks, 1)
        for (pack, role), model in rank["models"].items():
            shared = (
                ("embed_tokens", "lm_head", "shared_head.head") if role in ("dspark", "mtp") else ()
            )  # the target's serve
            assert [name for name in model["unloaded"] if not any(word in name for word in shared)] == [], (pack, role)
            assert model["differing"] == []
            assert model["errors"] and all(error < 0.008 for error in model["errors"].values()), model["errors"]


def test_a_native_pack_is_exl3_throughout(outcome):
    for role in ("target", "dspark"):
        methods = outcome[2][0]["models"]["native", role]["methods"]
        others = {name.rpartition(".")[2] for name, method in methods.items() if not method.startswith("Exl3")}
        assert others == ({"gate", "weights_proj"} if role == "target" else {"gate", "lm_head", "markov_w2", "proj"})


@pytest.mark.parametrize("pack", ["converted", "rank0", "transformers names"])
def test_experts_are_found_under_each_name_that_packs_use(outcome, pack):
    methods = outcome[1][0]["models"][pack, "target"]["methods"]
    assert {method for name, method in methods.items() if name.endswith(".routed_experts")} == {"Exl3MoEMethod"}


def test_the_vision_variant_takes_either_head_with_or_without_its_tower(outcome, series):
    models = outcome[1][0]["models"]
    heads = [model["methods"]["language_model.lm_head"] for (_, role), model in models.items() if role == "vision"]
    assert heads == (["Exl3HeadMethod", "UnquantizedEmbeddingMethod"] if series in WITH_VISION else [])
    assert outcome[1][0]["text only"] == ["loaded"] * len(heads)


def test_an_overlay_keeps_its_other_layers(outcome):
    methods = outcome[2][0]["models"]["overlay", "target"]["methods"]
    assert methods["model.layers.0.attn.wq_b"] == "Fp8LinearMethod"
    assert methods["model.layers.0.attn.wo_a"] == "Exl3WoAMethod"
    assert methods["model.layers.0.attn.compressor.fused_wkv_wgate"] == "UnquantizedLinearMethod"
    assert methods["model.layers.0.attn.indexer.compressor.fused_wkv_wgate"] == "Exl3LinearMethod"
    assert outcome[2][0]["models"]["overlay", "mtp"]["methods"]["model.layers.2.e_proj"] == "Exl3LinearMethod"


@pytest.mark.parametrize("ranks", RANKS)
def test_output_projection(outcome, packs, inputs, ranks):
    """Two ranks add the drafter, the other attention classes, and an FP8 wo_b on dsv4-wo-projection's kernel."""
    for rank in outcome[ranks]:
        assert len(rank["projections"]) == (7 if ranks == 2 else 2)
        for (pack, block, _), found in rank["projections"].items():
            assert_projection(packs[pack], block, found, inputs)


@pytest.mark.parametrize("ranks", RANKS)
def test_compressors(outcome, packs, inputs, ranks):
    for rank in outcome[ranks]:
        assert_compressors(packs["native"], rank["compressors"], inputs)


@pytest.mark.parametrize("ranks", RANKS)
def test_routed_and_shared_experts_summed_over_ranks(outcome, packs, inputs, ranks):
    exact = routed(packs["native"], inputs) + expert(packs["native"], "shared_experts", inputs["x"])
    for rank in outcome[ranks]:
        assert dsv4.relative_error(rank["moe"], exact) < TOLERANCE


def test_an_exl3_main_proj_can_be_split(outcome, packs, inputs):
    exact = inputs["x"].repeat(1, 2).double() @ weight(packs["native"], "mtp.0.main_proj").T
    for rank in outcome[2]:
        assert dsv4.relative_error(rank["split main_proj"], exact) < TOLERANCE


def test_the_checkpoint_that_drafts_on_a_gpu_fills_its_drafter(outcome):
    assert sorted(outcome[1][0]["drafting"]) == ["lm_head.weight", "model.embed_tokens.weight"]  # the target's serve


def test_the_model_takes_the_checkpoints_bytes(outcome, packs):
    stored = sum(tensor.nbytes for name, tensor in packs["native"].tensors.items() if not name.startswith("mtp."))
    assert outcome[1][0]["bytes"] == pytest.approx(stored, rel=0.05)


def test_refusals_name_the_tensor(outcome):
    assert "layers.1.attn.wo_a.slice.5.trellis is missing" in outcome[1][0]["missing slice"]
    assert "deep_gemm_mega_moe" in outcome[1][0]["mega"] and ".trellis is EXL3" in outcome[1][0]["mega"]


def test_an_fp8_checkpoint_loads_as_in_stock(series, engines, outcome, folders):
    assert json.loads((folders["fp8"] / "config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    (stock,) = engines(series, stock=True).run("dsv4_exl3:stock", ranks=1, folder=folders["fp8"]).value
    assert stock["target", "model.layers.0.attn.wo_a"][1] == "Fp8LinearMethod"
    assert outcome[1][0]["fp8"] == stock


def test_a_pack_avoids_the_faults_of_stock_0_28(engines, folders):
    (found,) = engines("vllm/0.28.0").run("dsv4_exl3:faults_of_0_28", ranks=1, folder=folders["converted"]).value
    (kernels, breaks), (stock_kernels, stock_breaks) = found
    assert kernels.count("mhc_post_tilelang") == stock_kernels.count("mhc_fused_tilelang") == 2
    assert "mhc_fused_tilelang" not in kernels
    assert (breaks, stock_breaks) == (2, 0)


def test_the_small_batch_kernel_explains_the_error_of_stock_0_28(engines, folders):
    """On a GPU it was 0.40, of which the FP8 cache is a part."""
    ids = torch.randint(7, 384, (2, 320), generator=torch.Generator().manual_seed(0))
    options = {"folder": folders["converted"] / "twin", "ids": ids, "prompt_tokens": 160, "shim": False}
    cost = engines("vllm/0.28.0").run("dsv4_reference:cost_of_overlapping_splits", **options).value
    print(f"overlapping splits cost {cost:.2f}")
    assert 0.35 < cost < 0.42


@pytest.mark.gpu
def test_on_the_kernels(series, engines, folders, packs, inputs):
    run = engines(series).run
    (found,) = run("dsv4_exl3:on_gpu", device="cuda", ranks=1, folder=folders["native"], inputs=inputs).value
    for index, projection in enumerate(found["projections"]):
        assert_projection(packs["native"], f"layers.{index}", projection, inputs)
    assert_compressors(packs["native"], found["compressors"], inputs)
    assert dsv4.relative_error(found["routed"], routed(packs["native"], inputs)) < TOLERANCE
