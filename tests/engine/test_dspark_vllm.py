"""dspark-split-main-proj in vLLM: its DeepSeek-V4 drafters, with their own loaders, against fp64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine import dsv4
from tests.engine.dsv4 import relative_error
from tests.engine.dsv4_checkpoints import DEEP_GEMM, as_fp8, with_drafter
from tests.engine.exl3_packs import converted

NEWEST = "vllm/0.35.0"
SWITCH, MAX_ROWS = "VLLM_DSPARK_SPLIT_MAIN_PROJ", "VLLM_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS"
ON = {SWITCH: "1"}
N, K = 512, 1024
BATCHES = [0, 1, 16, 17, 200]
PROJECTION, NORM = "mtp.0.main_proj", "mtp.0.main_norm.weight"
FP8 = dsv4.CONFIG["quantization_config"]
LAYOUTS = {
    "e8m0": ((128, 128), torch.float8_e8m0fnu, {}),
    "fp32": ((128, 128), torch.float32, {"expert_dtype": "fp8"}),
    "bf16": ((128, 128), torch.float32, {"quantization_config": None}),
}
FP8_ACTIVATIONS = 0.06  # the error of stock's kernels


@pytest.fixture(scope="module", params=[NEWEST, "vllm/0.28.0"])
def series(request):
    return request.param


@pytest.fixture(scope="module")
def x():
    return torch.randn(200, K, generator=torch.Generator().manual_seed(0)).bfloat16()


def make_model(folder, block, dtype, changes):
    torch.manual_seed(1)
    tensors = dsv4.fp8_tensors(PROJECTION, N, K, block, dtype)
    weight = dsv4.dequantize(tensors, PROJECTION)
    if not changes.get("quantization_config", FP8):
        tensors, weight = {f"{PROJECTION}.weight": weight.bfloat16()}, weight.bfloat16().double()
    tensors[NORM] = (1 + torch.rand(N)).bfloat16()
    return {"folder": dsv4.write_config(folder, hidden_size=N, **changes), "tensors": tensors, "weight": weight}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {label: make_model(tmp_path_factory.mktemp("draft"), *layout) for label, layout in LAYOUTS.items()}


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    changes = {"quantization_config": FP8 | {"weight_block_size": [32, 32]}}
    return make_model(tmp_path_factory.mktemp("draft"), (32, 32), torch.float8_e8m0fnu, changes)


def case(function, ranks, env, **arguments):
    return f"dspark_vllm:{function}", ranks, env, arguments


def off_case(models, x):
    return case("project", 2, {}, models=models, x=x, batches=[1, 17])


def refusals(folder):
    usual, narrow = dsv4.write_config(folder / "usual"), dsv4.write_config(folder / "narrow", hidden_size=384)
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    return {
        'without the method "dspark"': case("refusal", 1, ON, folder=usual, drafter=False),
        "in --speculative-config": case("refusal", 1, ON, folder=usual, speculative_config=mtp),
        "whole blocks of 128": case("refusal", 2, ON, folder=narrow),
        f"{MAX_ROWS}=-1": case("refusal", 1, ON | {MAX_ROWS: "-1"}, folder=usual),
        "Invalid value 'yes'": case("refusal", 1, {SWITCH: "yes"}, folder=usual),
        "with Linear, not a DeepSeek-V4 draft": case("other_draft", 1, ON, folder=usual),
    }


@pytest.fixture(scope="module")
def results(engines, series, models, v41, x, tmp_path_factory):
    cases = {"off": off_case(models, x), "registered": case("registration", 1, ON)}
    for ranks in (2, 4):
        interpreted = "e8m0" if ranks == 2 else None
        cases[ranks] = case("project", ranks, ON, models=models, x=x, batches=BATCHES, interpreted=interpreted)
    usual, fp8 = models["e8m0"], {label: models[label] for label in ("e8m0", "fp32")}
    cases["max rows"] = case("project", 1, ON | {MAX_ROWS: "40"}, models={"": usual}, x=x, batches=[40, 41])
    cases["DeepGEMM"] = case("project", 2, ON, models=fp8, x=x, batches=[16, 17], deep_gemm=True)
    cases["repacked"] = case("repacking_backend", 2, ON, folder=usual["folder"], tensors=usual["tensors"], x=x)
    if series == NEWEST:
        cases["V4.1"] = case("project_v41", 2, ON, folder=v41["folder"], tensors=v41["tensors"], x=x, batches=BATCHES)
    cases |= refusals(tmp_path_factory.mktemp("refused"))
    return engines(series).run("dspark_vllm:each", cases=cases).value


def check(result, model, x, large_batches=0.005):
    projected = x.double() @ model["weight"].T
    exact = projected * (projected.square().mean(1, keepdim=True) + 1e-6).rsqrt() * model["tensors"][NORM]
    assert relative_error(result["projected"], projected[:2]) < 0.004
    for out in result["outputs"]:
        assert out.shape[1:] == (N,) and out.dtype == torch.bfloat16
        assert not len(out) or relative_error(out, exact[: len(out)]) < (large_batches if len(out) > 16 else 0.005)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_matches_fp64(results, models, x, ranks, layout):
    for rank in results[ranks]:
        check(rank[layout], models[layout], x)
        assert all(map(torch.equal, rank[layout]["outputs"], results[ranks][0][layout]["outputs"]))
        assert rank[layout]["bytes"] * ranks == results["off"][0][layout]["bytes"]
        if layout == "bf16":
            assert rank[layout]["classes"] == ("SplitMainProj", "UnquantizedLinearMethod")
        else:
            assert rank[layout]["stock_batches"] == [17, 200]


@pytest.mark.parametrize("series", [NEWEST], indirect=True)
def test_the_drafter_of_v41_is_split_too(results, v41, x):
    for rank in results["V4.1"]:
        check(rank, v41, x)
        assert rank["classes"] == ("SplitMainProj", "ThinFp8Method") and rank["bytes"] == N * K / 2 * 33 / 32


def test_the_row_limit_is_adjustable(results, models, x):
    check(results["max rows"][0][""], models["e8m0"], x)
    assert results["max rows"][0][""]["stock_batches"] == [41]


def test_deep_gemm_shares_the_weight_unless_it_requantizes(results, models, x):
    for rank in results["DeepGEMM"]:
        check(rank["e8m0"], models["e8m0"], x, FP8_ACTIVATIONS)
        check(rank["fp32"], models["fp32"], x)
        assert (rank["e8m0"]["stock_batches"], rank["fp32"]["stock_batches"]) == ([17], [])
        assert "deep_gemm_warmup_provider" not in rank["fp32"]["attributes"]


def test_a_repacking_back_end_is_undone(results, models, x):
    for rank in results["repacked"]:
        check(rank, models["e8m0"], x)
        assert rank["stock_batches"] == [] and rank["bytes"] == results[2][0]["e8m0"]["bytes"]


def test_what_cannot_be_honoured_is_refused_at_start_up(results, tmp_path):
    for message in refusals(tmp_path):
        for error in results[message]:
            assert error and SWITCH in error and message in error, (message, error)


def test_the_switches_are_in_the_compile_cache_key(results):
    assert results["registered"] == [{SWITCH: True, MAX_ROWS: 16}]


def test_switched_off_equals_stock(engines, series, results, models, x):
    stock = engines(series, stock=True).run("dspark_vllm:each", cases={"off": off_case(models, x)}).value
    for ours, theirs in zip(results["off"], stock["off"], strict=True):
        for label in models:
            assert all(map(torch.equal, ours[label]["outputs"], theirs[label]["outputs"]))
            assert all(ours[label][key] == theirs[label][key] for key in ("classes", "bytes"))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_on_the_gpu_and_in_graph_replay(engines, series, models, x, ranks):
    options = {"device": "cuda", "ranks": ranks, "env": ON | DEEP_GEMM}
    results = engines(series).run("dspark_vllm:on_gpu", models=models, x=x, batches=BATCHES[1:], **options).value
    for layout, model in models.items():
        for rank in results:
            check(rank[layout], model, x, FP8_ACTIVATIONS)
        replayed = torch.cat([rank[layout]["replayed_shard"] for rank in results], 1)
        assert relative_error(replayed, x[:6].double() @ model["weight"].T) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_drafter_with_the_split_layer_leaves_the_greedy_tokens_unchanged(engines, series, ranks, tmp_path):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"the engine's NCCL needs {ranks} GPUs")
    folder = as_fp8(with_drafter(converted("deepseek-v4"))).save(tmp_path, **FP8)
    prompts = torch.randint(7, 383, (3, 40), generator=torch.Generator().manual_seed(0)).tolist()
    env = DEEP_GEMM | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # see the faults of 0.28.0 in docs/patches/dsv4-exl3.md
    options = {"device": "cuda", "folder": folder, "prompts": prompts, "gpus": ranks}
    engine = engines(series)
    with ThreadPoolExecutor(2) as pool:
        off, on = pool.map(lambda switch: engine.run("dspark_vllm:draft", env=env | switch, **options), ({}, ON))
    assert "main_proj is split; Triton serves" in on.log and "main_proj is split" not in off.log
    assert on.value["drafted"] >= 5 * len(prompts)
    assert on.value["tokens"] == off.value["tokens"]
