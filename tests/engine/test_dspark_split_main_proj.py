"""dspark-split-main-proj: SGLang's DeepSeek-V4 draft, with its own loader, against fp64."""

import pytest
import torch

from tests.engine import dsv4
from tests.engine.dsv4 import relative_error

ON = {"SGLANG_DSPARK_SPLIT_MAIN_PROJ": "1"}
MAX_ROWS = "SGLANG_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS"
N, K = 512, 1024
BATCHES = [0, 1, 16, 17, 200]
PROJECTION, NORM = "mtp.0.main_proj", "mtp.0.main_norm.weight"
FP8 = dsv4.CONFIG["quantization_config"]
LAYOUTS = {
    "128x128 e8m0": ((128, 128), torch.float8_e8m0fnu, FP8),
    "128x128 fp32": ((128, 128), torch.float32, FP8 | {"scale_fmt": None}),
    "32x32": ((32, 32), torch.float8_e8m0fnu, FP8 | {"weight_block_size": [32, 32]}),
    "mxfp8": ((1, 32), torch.float8_e8m0fnu, FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
}
DSPARK = {"speculative_algorithm": "DSPARK", "tp_size": 2}
REFUSED_ARGUMENTS = {
    "without --speculative-algorithm DSPARK": ({}, {}),
    "attention DP": ({}, DSPARK | {"attn_dp_size": 2}),
    "context parallelism": ({}, DSPARK | {"attn_cp_size": 2}),
    "--enable-nvidia-megakernel": ({}, DSPARK | {"enable_nvidia_megakernel": True}),
    "SGLANG_DSPARK_DEFER_CONTEXT_KV": ({"SGLANG_DSPARK_DEFER_CONTEXT_KV": "1"}, DSPARK),
}


@pytest.fixture(scope="module", params=["sglang/1.0.1", "sglang/0.5.23"])
def series(request):
    return request.param


@pytest.fixture(scope="module")
def x():
    return torch.randn(200, K, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    torch.manual_seed(1)
    result = {}
    for label, (block, dtype, quantization) in (LAYOUTS | {"bf16": ((128, 128), torch.float32, None)}).items():
        tensors = dsv4.fp8_tensors(PROJECTION, N, K, block, dtype)
        weight = dsv4.dequantize(tensors, PROJECTION)
        if label == "mxfp8":  # such checkpoints store the exponents as bytes
            tensors[f"{PROJECTION}.scale"] = tensors[f"{PROJECTION}.scale"].view(torch.uint8)
        if label == "bf16":
            tensors, weight = {f"{PROJECTION}.weight": weight.bfloat16()}, weight.bfloat16().double()
        tensors[NORM] = (1 + torch.rand(N)).bfloat16()
        folder = dsv4.write_config(tmp_path_factory.mktemp("draft"), hidden_size=N, quantization_config=quantization)
        result[label] = {"folder": folder, "tensors": tensors, "weight": weight}
    return result


def case(function, ranks, env, **arguments):
    return f"dspark_split_main_proj:{function}", ranks, env, arguments


def off_case(models, x):
    return case("project", 2, {}, models=models, x=x, batches=[1, 17])


@pytest.fixture(scope="module")
def results(engines, series, models, x, tmp_path_factory):
    cases = {"off": off_case(models, x), "other draft": case("other_draft", 1, ON)}
    for ranks in (1, 2, 4):
        interpreted = ["32x32", "mxfp8"] if ranks == 2 else []
        cases[ranks] = case("project", ranks, ON, models=models, x=x, batches=BATCHES, interpreted=interpreted)
    usual = models["32x32"]
    cases["max rows"] = case("project", 1, ON | {MAX_ROWS: "40"}, models={"": usual}, x=x, batches=[40, 41])
    for how in ("shuffle_in_place", "repack"):
        cases[how] = case("repacking_backend", 2, ON, folder=usual["folder"], tensors=usual["tensors"], x=x, how=how)
    for message, (env, arguments) in REFUSED_ARGUMENTS.items():
        cases[message] = case("refused_arguments", 1, ON | env, **arguments)
    narrow = dsv4.write_config(tmp_path_factory.mktemp("narrow"), hidden_size=384)
    cases["whole blocks of 128"] = case("refusal", 2, ON, folder=narrow)
    cases[f"{MAX_ROWS}=-1"] = case("refusal", 1, ON | {MAX_ROWS: "-1"}, folder=usual["folder"])
    return engines(series).run("dspark_split_main_proj:each", cases=cases).value


def check(result, model, x):
    projected = x.double() @ model["weight"].T
    exact = projected * (projected.square().mean(1, keepdim=True) + 1e-6).rsqrt() * model["tensors"][NORM]
    assert relative_error(result["projected"], projected[:2]) < 0.003
    for out in result["outputs"]:
        assert out.shape[1:] == (N,) and out.dtype == torch.bfloat16
        assert not len(out) or relative_error(out, exact[: len(out)]) < 0.005


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_matches_fp64(results, models, x, ranks, layout):
    for rank in results[ranks]:
        check(rank[layout], models[layout], x)
        assert all(map(torch.equal, rank[layout]["outputs"], results[ranks][0][layout]["outputs"]))
        assert rank[layout]["stock_batches"] == [17, 200]
        assert rank[layout]["bytes"] * ranks == results["off"][0][layout]["bytes"]


def test_other_formats_are_split_and_keep_their_kernel(results, models, x):
    for rank in results[4]:
        check(rank["bf16"], models["bf16"], x)
        assert rank["bf16"]["classes"] == ("SplitMainProj", "UnquantizedLinearMethod")
        assert rank["bf16"]["bytes"] == 2 * N * K / 4


def test_the_row_limit_is_adjustable(results, models, x):
    check(results["max rows"][0][""], models["32x32"], x)
    assert results["max rows"][0][""]["stock_batches"] == [41]


@pytest.mark.parametrize("how", ["shuffle_in_place", "repack"])
def test_a_repacking_back_end_is_undone(results, models, x, how):
    for rank in results[how]:
        check(rank, models["32x32"], x)
        assert rank["stock_batches"] == [] and rank["bytes"] == results[2][0]["32x32"]["bytes"]


@pytest.mark.parametrize("message", [*REFUSED_ARGUMENTS, "whole blocks of 128", f"{MAX_ROWS}=-1"])
def test_refused_at_start_up(results, message):
    for error in results[message]:
        assert error and error.startswith("SGLANG_DSPARK_SPLIT_MAIN_PROJ=1 cannot be used") and message in error


def test_another_draft_is_refused(results):
    assert "with Linear, not a DeepSeek-V4 draft" in results["other draft"][0]


def test_switched_off_equals_stock(engines, series, results, models, x):
    stock = engines(series, stock=True).run("dspark_split_main_proj:each", cases={"off": off_case(models, x)}).value
    for ours, theirs in zip(results["off"], stock["off"], strict=True):
        for label, model in models.items():
            check(ours[label], model, x)
            assert all(map(torch.equal, ours[label]["outputs"], theirs[label]["outputs"]))
            assert all(ours[label][key] == theirs[label][key] for key in ("classes", "bytes", "stock_batches"))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_on_the_gpu_and_in_graph_replay(engines, series, models, x, ranks):
    arguments = {"models": {layout: models[layout] for layout in LAYOUTS}, "x": x, "batches": BATCHES}
    results = (
        engines(series).run("dspark_split_main_proj:on_gpu", device="cuda", ranks=ranks, env=ON, **arguments).value
    )
    for layout in LAYOUTS:
        for rank in results:
            check(rank[layout], models[layout], x)
            assert all(map(torch.equal, rank[layout]["outputs"], results[0][layout]["outputs"]))
            assert rank[layout]["stock_batches"] == [17, 200]
        replayed = torch.cat([rank[layout]["replayed_shard"] for rank in results], 1)
        assert relative_error(replayed, x[:6].double() @ models[layout]["weight"].T) < 0.003
