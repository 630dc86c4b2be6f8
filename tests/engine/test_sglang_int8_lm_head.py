"""SGLANG_INT8_LM_HEAD in SGLang's own server, from the built wheel, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from forkq_kernels.int8_head import MODES
from tests.engine import tiny_llama
from tests.engine.sglang_cases import DEVICES, SERIES, TWO_RANKS, runner

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper lit the lamp. Question: What is the capital of France? Answer: The capital of France is"
PROMPT = list(range(5, 1000, 40))
TINY = ["--skip-tokenizer-init"]
REFUSED = {
    "must be one of 0, 1": ("yes", []),
    "--dtype must be bfloat16 or float16": ("1", ["--dtype", "float32"]),
    "loads the head too late": ("1", ["--startup-weight-load-mode", "overlap"]),
    "this mode depends on the batch size": (
        "exact",
        ["--enable-deterministic-inference", "--attention-backend", "triton"],
    ),
    "--lora-target-modules includes it": (
        "1",
        ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "lm_head", "--lora-backend", "torch_native"],
    ),
}

pytestmark = pytest.mark.parametrize("series", SERIES)


def case(scenario, mode, **arguments):
    module = "sglang_server" if scenario == "score" else "sglang_int8_lm_head"
    return f"{module}:{scenario}", {"SGLANG_INT8_LM_HEAD": mode} if mode else {}, arguments


@pytest.fixture(scope="module")
def stock(engines):
    return runner(engines, {"smollm2": case("complete", None, name=SMOLLM2, text=TEXT)}, stock=True)


@pytest.fixture(scope="module")
def run(engines, tmp_path_factory):
    root = tmp_path_factory.mktemp("sglang-heads")
    weights = {"model": tiny_llama.weights(), "other": tiny_llama.weights(1)}
    untied = {role: tiny_llama.save(root / role, tensors) for role, tensors in weights.items()}
    tied = {
        role: tiny_llama.save(root / f"tied-{role}", tiny_llama.without(w, "lm_head")) for role, w in weights.items()
    }
    tiny = {"model": untied["model"], "prompt": PROMPT}
    cases = {
        "smollm2 off": case("complete", None, name=SMOLLM2, text=TEXT),
        "smollm2 exact": case("complete", "exact", name=SMOLLM2, text=TEXT),
        "untied off": case("update", None, **untied, prompt=PROMPT, flags=TINY),
        "tied off": case("update", None, **tied, prompt=PROMPT, flags=TINY),
        "tied 1": case("update", "1", **tied, prompt=PROMPT, flags=TINY),
        **{f"untied {mode}": case("update", mode, **untied, prompt=PROMPT, flags=TINY) for mode in MODES},
        "gpu off": case("score", None, **tiny, flags=TINY),
        "gpu exact": case("score", "exact", **tiny, flags=TINY),
        "gpu saver": case("update", "1", **untied, prompt=PROMPT, flags=[*TINY, "--enable-memory-saver"]),
        "two ranks": case("score", "exact", **tiny, flags=TINY + TWO_RANKS),
        "fp32": case("score", "1", **tiny, flags=[*TINY, "--enable-fp32-lm-head"]),
        "readers": case(
            "readers",
            None,
            modules=["llama", "llama_eagle", "qwen3_5", "qwen3_5_mtp", "qwen3_vl", "qwen3_moe", "gemma4_mtp"],
        ),
    }
    for message, (mode, flags) in REFUSED.items():
        cases[message] = case("start", mode, model=untied["model"], flags=TINY + flags)
    return runner(engines, cases)


def distance(one, other):
    """Over the prompt, whose tokens are the same in both."""
    return float((one["logprobs"] - other["logprobs"])[: len(PROMPT) - 1].abs().mean())


@pytest.mark.parametrize("device", DEVICES)
def test_without_the_switch_it_is_stock(stock, run, series, device):
    ours, theirs = run(series, device, "smollm2 off"), stock(series, device, "smollm2")
    assert "Paris" in ours.value["text"] and ours.value == theirs.value
    assert "INT8" not in ours.log


@pytest.mark.parametrize("device", DEVICES)
def test_exact_mode_gives_the_text_of_stock(stock, run, series, device):
    ours, theirs = run(series, device, "smollm2 exact"), stock(series, device, "smollm2").value
    assert ours.value["text"] == theirs["text"] and ours.value["logprobs"] != theirs["logprobs"]
    assert "INT8 lm-head: 49152 x 576 on this rank" in ours.log


@pytest.mark.gpu
def test_exact_mode_keeps_the_greedy_tokens_in_cuda_graphs(engines, run, series):
    engines(series)  # installed once, before the servers start side by side
    with ThreadPoolExecutor() as pool:
        ours, plain = pool.map(lambda label: run(series, "cuda", label), ["gpu exact", "gpu off"])
    assert "INT8 lm-head: 1024 x 256 on this rank" in ours.log and "INT8 lm-head" not in plain.log
    assert ours.value["tokens"] == plain.value["tokens"] and 0 < distance(ours.value, plain.value) < 0.1
    assert (ours.value["logprobs"] - plain.value["logprobs"])[-4:].abs().max() < 0.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("label", ["tied 1", *(f"untied {mode}" for mode in MODES)])
def test_the_head_follows_every_kind_of_update(run, series, device, label):
    ours, plain = run(series, device, label).value, run(series, device, f"{label.split()[0]} off").value
    assert distance(plain["start"], plain["disk"]) > 1 and distance(plain["resumed"], plain["direct"]) > 1
    limit = 0.5 if label.endswith("shortlist") else 0.1  # most of these random tokens keep their 4-bit logits
    for step in ("start", "disk", "tensors", "resumed"):
        assert 0 < distance(ours[step], plain[step]) < limit, step
        assert label.endswith(" 1") or ours[step]["tokens"] == plain[step]["tokens"]
    if label == "untied 1":
        assert "load_format='direct' cannot write it" in ours["direct answer"]["message"]
        assert distance(ours["direct"], ours["resumed"]) == 0
    else:
        assert 0 < distance(ours["direct"], plain["direct"]) < limit


def test_an_untied_weight_is_freed_and_a_tied_one_kept(run, series):
    assert "weight is freed" in run(series, "cpu", "untied 1").log
    assert "kept, because it is tied to the embeddings" in run(series, "cpu", "tied 1").log


@pytest.mark.gpu
def test_the_head_survives_the_memory_saver(run, series):
    ours, plain = run(series, "cuda", "gpu saver").value, run(series, "cuda", "untied off").value
    assert 0 < distance(ours["resumed"], plain["resumed"]) < 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_each_quantize_their_shard(run, series, device):
    ours, plain = run(series, device, "two ranks"), run(series, device, "untied off").value["start"]
    assert ours.log.count("INT8 lm-head: 512 x 256 on this rank") == 2
    assert ours.value["tokens"] == plain["tokens"] and distance(ours.value, plain) < 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_fp32_logits_are_not_rounded(run, series, device):
    assert 0 < distance(run(series, device, "fp32").value, run(series, device, "untied 1").value["start"]) < 0.03


def test_models_that_read_the_weight_are_found_in_their_source(run, series):
    assert run(series, "cpu", "readers").value == {"gemma4_mtp"}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_stops_the_start(run, series, message):
    log = run(series, "cpu", message, refused=True).log
    assert any("SGLANG_INT8_LM_HEAD" in line and message in line for line in log.splitlines())
