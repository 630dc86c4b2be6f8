"""VLLM_INT8_LM_HEAD beside the engine's other features, on a small random model, in every release."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from forkq_kernels import int8_head
from tests.engine import tiny_llama
from tests.engine.hybrid_checkpoint import QUANTIZATION
from tests.engine.tiny_llama import HIDDEN, VOCABULARY, without

RELEASES = ["vllm/0.35.0", "vllm/0.28.0", "vllm/0.23.0"]
NEWEST, OLDEST = RELEASES[0], RELEASES[-1]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
X = torch.randn(12, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
BIAS = torch.linspace(-8, 8, VOCABULARY).bfloat16()
WAYS = ["layerwise", "bare", "kernel_format", "layerwise"]
every_release = pytest.mark.parametrize("series", RELEASES)


def case(function, switch, env=None, **arguments):
    return f"int8_lm_head:{function}", {"VLLM_INT8_LM_HEAD": switch} | (env or {}), arguments


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, paths = tmp_path_factory.mktemp("tiny"), {}
    for seed in range(len(WAYS) + 1):
        paths["untied", seed] = tiny_llama.save(root / f"untied{seed}", tiny_llama.weights(seed))
        paths["tied", seed] = tiny_llama.save(root / f"tied{seed}", without(tiny_llama.weights(seed), HEAD))

    target = tiny_llama.weights()
    # Every real logit is negative, so a padding row's zero is larger, and rows differ by about int8's error.
    hard = target | {HEAD: target[HEAD] / 64, "model.norm.weight": torch.ones(HIDDEN).bfloat16()}
    hard[EMBEDDING] = target[EMBEDDING].index_fill(1, torch.tensor(0), 8)
    hard[HEAD][:, 0] = -0.25
    paths["hard"] = tiny_llama.save(root / "hard", hard)

    paths["biased"] = tiny_llama.save(root / "biased", target | {"lm_head.bias": BIAS})
    gemma = {"architectures": ["GemmaForCausalLM"], "model_type": "gemma", "head_dim": 64}
    paths["gemma"] = tiny_llama.save(root / "gemma", without(target, HEAD), **gemma)
    int4_head = QUANTIZATION | {"extra_config": {"lm_head": {"bits": 4}}}
    paths["int4 head"] = tiny_llama.save(root / "int4", target, quantization_config=int4_head)

    drafter = without(tiny_llama.weights(9, layers=1), EMBEDDING)
    drafter = {name.removeprefix("model."): tensor for name, tensor in drafter.items()}
    drafter["layers.0.hidden_norm.weight"] = drafter["norm.weight"]
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        drafter[name] = drafter[name].repeat(1, 2)  # EAGLE-3 reads the embedding beside the hidden state
    config = {"num_hidden_layers": 1, "eagle_config": {"use_aux_hidden_state": False}}
    for label, tensors in [("same", drafter | {HEAD: target[HEAD]}), ("own", drafter)]:
        paths["drafter", label] = tiny_llama.save(root / f"eagle-{label}", tensors, **config)

    paths["adapter"] = str(root / "adapter")
    (root / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["lm_head"]}
    (root / "adapter/adapter_config.json").write_text(json.dumps(config))
    low_rank = {"A": target[HEAD][:8].clone(), "B": target[EMBEDDING][:, :8].contiguous()}
    save_file(
        {f"base_model.model.lm_head.lora_{side}.weight": tensor for side, tensor in low_rank.items()},
        root / "adapter/adapter_model.safetensors",
    )
    return paths


def update_case(models, kind, switch, ways=WAYS, **arguments):
    updates = [(way, models[kind, seed]) for seed, way in enumerate(ways, 1)]
    return case("update", switch, model=models[kind, 0], updates=updates, x=X, **arguments)


@pytest.fixture(scope="module")
def runs(engines, models):
    """``runs(series)[label]``: all of a release's cases share one import of the engine."""
    model = models["untied", 0]
    everywhere = {
        "off": case("decode", "0", model=model),
        "on": case("decode", "1", model=model),
        "hard off": case("decode", "0", model=models["hard"], prompt=list(range(60))),
        "hard exact": case("decode", "exact", model=models["hard"], prompt=list(range(60))),
        "shortlist": case("decode", "shortlist", model=model, prompt=list(range(5, 65))),
        "update untied": update_case(models, "untied", "1"),
        "update tied": update_case(models, "tied", "1"),
        "lora": case("adapt", "1", model=model, adapter=models["adapter"]),
        "readers": case("weight_readers", "0"),
    }
    newest = {
        "update exact": update_case(models, "untied", "exact"),
        "update shortlist": update_case(models, "tied", "shortlist"),
        "drafter shortlist": case("speculate", "shortlist", model=model, drafter=models["drafter", "same"]),
        "two ranks shortlist": case(
            "decode", "shortlist", model=model, prompt=list(range(5, 65)), tensor_parallel_size=2
        ),
        "update direct": update_case(models, "untied", "1", ["layerwise"] * 2, env={"VLLM_RELOAD_MODE": "direct"}),
        "drafter same": case("speculate", "1", model=model, drafter=models["drafter", "same"]),
        "drafter own": case("speculate", "1", model=model, drafter=models["drafter", "own"]),
        "biased": case("decode", "1", model=models["biased"]),
        "fp16": case("decode", "1", model=model, dtype="float16"),
        "fp32 head": case("decode", "1", model=model, hf_overrides={"head_dtype": "float32"}),
        "two ranks": case("decode", "1", model=model, tensor_parallel_size=2),
        "two ranks exact": case(
            "decode", "exact", model=models["hard"], prompt=list(range(60)), tensor_parallel_size=2
        ),
        "reader": case("as_model_from", "1", module="vllm.models.inkling.model", model=model),
        "plugin": case("as_model_from", "1", module="someone_elses.model", model=model),
        "misspelt": case("decode", "yes", model=model),
        "fp32": case("decode", "1", model=model, dtype="float32"),
        "int4 head": case("decode", "1", model=models["int4 head"], load_format="dummy"),
        "pooling": case("decode", "1", model=model, runner="pooling"),
        "invariant": case("decode", "exact", {"VLLM_BATCH_INVARIANT": "1"}, model=model),
    }
    oldest = {f"gemma {switch}": case("decode", switch, model=models["gemma"]) for switch in "01"}
    extra = {NEWEST: newest, OLDEST: oldest}
    return functools.cache(lambda series: engines(series).run_cases(everywhere | extra.get(series, {})))


def error(ours, theirs):
    ours, theirs = ours["prompt_logits"].float(), theirs["prompt_logits"].float()
    return (ours - theirs).norm() / theirs.norm()


def assert_follows(run, kind, seeds, mode="1"):
    """After each step the logits are those of that step's weight, from memory that has not moved."""
    for (logits, head), seed in zip(run["steps"], seeds, strict=True):
        weight = tiny_llama.weights(seed)[HEAD if kind == "untied" else EMBEDDING]
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -VOCABULARY % 64))
        expected = int8_head.project(mode, X, int8_head.quantize_for(mode, padded), padded, None, None, VOCABULARY)[
            :, :VOCABULARY
        ]
        assert (logits - expected).float().norm() < 3e-3 * expected.float().norm(), seed
        assert head == run["steps"][0][1] and head["int8"]


def assert_same_best(ours, theirs, count):
    """Another order of summation may round a rare logit the other way."""
    best = theirs.topk(count)
    for found in (ours.gather(1, best.indices), ours.topk(count).values):
        torch.testing.assert_close(found, best.values, rtol=2**-7, atol=0)
        assert (found == best.values).float().mean() > 0.99


@every_release
def test_decodes_and_serves_prompt_logprobs(runs, series):
    on, off = runs(series)["on"].value, runs(series)["off"].value
    assert on["prompt_logits"].shape == (79, VOCABULARY) and 0 < error(on, off) < 0.012
    assert on["heads"][0]["weight_bytes"] == 0 and off["heads"][0]["int8"] is None


@every_release
def test_exact_mode_ignores_padding_rows(runs, series):
    exact, off = runs(series)["hard exact"].value, runs(series)["hard off"].value
    assert off["prompt_logits"].max() < 0 and error(exact, off) > 0
    assert torch.equal(exact["prompt_logits"].argmax(1), off["prompt_logits"].argmax(1))
    assert exact["tokens"] == off["tokens"]
    assert_same_best(exact["prompt_logits"], off["prompt_logits"], 64)


@every_release
def test_the_shortlist_has_the_best_logits_of_stock(runs, series):
    run, off = runs(series)["shortlist"], runs(series)["off"].value["prompt_logits"][:59]
    assert "kept, because shortlist mode recomputes" in run.log
    assert 0.02 < error(run.value, {"prompt_logits": off}) < 0.11  # most logits are the 4-bit ones
    assert_same_best(run.value["prompt_logits"], off, 20)


def test_the_shortlist_with_updates_a_drafter_and_two_ranks(runs):
    assert_follows(runs(NEWEST)["update shortlist"].value, "tied", range(5), "shortlist")
    drafted = runs(NEWEST)["drafter shortlist"].value
    assert drafted["heads"][0] == drafted["heads"][1] and drafted["tokens"] == runs(NEWEST)["off"].value["tokens"]
    ours, off = (runs(NEWEST)[label].value["prompt_logits"][:59].float() for label in ("two ranks shortlist", "off"))
    best = off.topk(20)  # summing over ranks rounds the hidden states differently
    assert 0 < torch.dist(ours.gather(1, best.indices), best.values) < 0.007 * best.values.norm()


@every_release
@pytest.mark.parametrize("kind", ["untied", "tied"])
def test_every_way_of_updating_weights_requantizes_in_place(runs, series, kind):
    run = runs(series)[f"update {kind}"].value
    assert_follows(run, kind, range(5))
    assert (run["steps"][0][1]["weight_bytes"] == 0) == (kind == "untied")


def test_updates_in_exact_mode_and_in_direct_mode(runs):
    assert_follows(runs(NEWEST)["update exact"].value, "untied", range(5), "exact")
    assert_follows(runs(NEWEST)["update direct"].value, "untied", range(3))
    assert "kept, because direct reloads write into it" in runs(NEWEST)["update direct"].log


@every_release
def test_a_freed_head_is_not_saved_empty(runs, series):
    assert "VLLM_INT8_LM_HEAD=1 has freed" in runs(series)["update untied"].value["unsaved"]
    assert runs(series)["update tied"].value["unsaved"] is None


@every_release
def test_lora_adds_to_the_int8_logits(runs, series):
    run = runs(series)["lora"].value
    base, adapted = (logits.float() for logits in run["logits"])
    assert run["heads"][0]["weight_bytes"] == 0
    assert (base - runs(series)["on"].value["prompt_logits"][39]).norm() < 0.01 * base.norm()
    # The adapter's first factor is the head's first rows, so its product with the hidden state is known.
    expected = base + tiny_llama.weights()[EMBEDDING][:, :8].float() @ base[:8]
    assert (adapted - expected).norm() < 0.02 * expected.norm() < (adapted - base).norm() / 10


@pytest.mark.parametrize(("drafter", "copies"), [("same", 1), ("own", 2)])
def test_a_drafter_shares_the_int8_head_if_it_shares_the_weight(runs, drafter, copies):
    run = runs(NEWEST)[f"drafter {drafter}"]
    assert len({head["int8"] for head in run.value["heads"]} - {None}) == copies == run.log.count("INT8 lm-head:")
    assert [head["weight_bytes"] for head in run.value["heads"]] == [0, 0]
    assert run.value["tokens"] == runs(NEWEST)["on"].value["tokens"]


@pytest.mark.parametrize(("label", "dtype"), [("fp16", torch.float16), ("fp32 head", torch.float32)])
def test_logits_have_the_configured_dtype(runs, label, dtype):
    run = runs(NEWEST)[label].value
    assert run["prompt_logits"].dtype == dtype and run["heads"][0]["weight_bytes"] == 0
    assert error(run, runs(NEWEST)["off"].value) < 0.03


def test_a_bias_is_added(runs):
    unbiased = runs(NEWEST)["on"].value["prompt_logits"]
    assert error(runs(NEWEST)["biased"].value, {"prompt_logits": unbiased.float() + BIAS}) < 0.005


def test_a_model_that_projects_with_its_embedding_layer(runs):
    on, off = runs(OLDEST)["gemma 1"], runs(OLDEST)["gemma 0"]
    assert 0 < error(on.value, off.value) < 0.012 and "kept, because it is tied" in on.log


def test_two_gloo_ranks(runs):
    run = runs(NEWEST)["two ranks"]
    assert run.log.count(f"INT8 lm-head: 512 x {HIDDEN}") == 2
    assert [head["weight_bytes"] for head in run.value["heads"]] == [0, 0]
    assert error(run.value, runs(NEWEST)["on"].value) < 0.02


def test_two_gloo_ranks_in_exact_mode(runs):
    exact, off = (runs(NEWEST)[label].value["prompt_logits"].float() for label in ("two ranks exact", "hard off"))
    # Summing over ranks rounds the hidden states differently, which moves a logit by a step of bf16 or two.
    torch.testing.assert_close(off.gather(1, exact.argmax(1, keepdim=True))[:, 0], off.amax(1), rtol=2**-6, atol=0)


@every_release
def test_models_that_read_the_weight_are_listed(runs, series):
    readers, listed = runs(series)["readers"].value
    assert not {reader for reader in readers if not reader.startswith(listed)}
    assert all(any(reader.startswith(prefix) for reader in readers) for prefix in listed)


@pytest.mark.parametrize(("label", "reason"), [("reader", "reads it"), ("plugin", "is not vLLM's own model")])
def test_the_weight_is_kept_for_a_model_that_may_read_it(runs, label, reason):
    run = runs(NEWEST)[label]
    assert f"kept, because Relabelled {reason}" in run.log and run.value["heads"][0]["weight_bytes"] > 0
    assert torch.equal(run.value["prompt_logits"], runs(NEWEST)["on"].value["prompt_logits"])


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("misspelt", "Invalid value 'yes' for VLLM_INT8_LM_HEAD"),
        ("fp32", "cannot be honoured: --dtype must be bfloat16 or float16"),
        ("int4 head", "cannot be honoured: the lm_head is not a plain bf16 or fp16 one"),
        ("pooling", "cannot be honoured: a pooling model has no lm_head"),
        ("invariant", "cannot be honoured: VLLM_BATCH_INVARIANT"),
    ],
)
def test_refuses_at_start_up(runs, label, message):
    assert message in runs(NEWEST).error(label)


def on_gpu(engine, scenario, env, arguments):
    return engine.run(scenario, device="cuda", env=env, **arguments).value


@pytest.mark.gpu
@pytest.mark.parametrize("series", RELEASES)
@pytest.mark.parametrize("switch", int8_head.MODES)
def test_gpu_decodes_through_the_kernels(engines, models, series, switch):
    arguments = {"model": models["untied", 0], "prompt": list(range(60))}
    cases = {value: case("decode", value, **arguments) for value in ("0", switch)}
    runs = engines(series).run_cases(cases, device="cuda")
    on, off = runs[switch].value, runs["0"].value
    assert 0 < error(on, off) < (0.11 if switch == "shortlist" else 0.012)
    assert ("_int4_product" if switch == "shortlist" else "_product") in on["kernels"] - off["kernels"]
    assert ("_recompute" in on["kernels"]) == (switch != "1")
    if switch != "1":
        assert on["tokens"] == off["tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "switch"), [("untied", "1"), ("tied", "exact"), ("untied", "shortlist")])
def test_gpu_sleep_mode(engines, models, kind, switch):
    ways = ["offloaded", "after_sleep", "bare"]
    run = on_gpu(engines(NEWEST), *update_case(models, kind, switch, ways, enable_sleep_mode=True))
    assert_follows(run, kind, [0, 0, 2, 3], switch)


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ["exact", "shortlist"])
def test_gpu_drafter_runs_the_head_inside_its_cuda_graphs(engines, models, switch):
    cases = {
        "alone": case("decode", "0", model=models["untied", 0]),
        "drafted": case("speculate", switch, model=models["untied", 0], drafter=models["drafter", "same"]),
    }
    runs = engines(NEWEST).run_cases(cases, device="cuda")
    target, drafter = runs["drafted"].value["heads"]
    assert target["int8"] and target == drafter
    assert runs["drafted"].value["tokens"] == runs["alone"].value["tokens"]
