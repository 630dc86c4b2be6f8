"""VLLM_INT8_LM_HEAD with a real model, SmolLM2-135M: from the built wheel, beside the stock one."""

import pytest
import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEWEST = "vllm/0.35.0"
PROMPT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in a small book. "
    "Question: What is the capital of France? Answer: The capital of France is"
)


def case(model, switch=None):
    env = {"VLLM_INT8_LM_HEAD": switch} if switch else {}
    return "int8_lm_head:decode", env, {"model": model, "prompt": PROMPT, "tokens": 6}


@pytest.fixture(scope="module")
def models(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    yield engines(NEWEST).run("real_models:tied_and_untied", name=SMOLLM2, folder=folder, shim=False).value
    for weights in folder.glob("*.safetensors"):
        weights.unlink()


@pytest.fixture(scope="module")
def stock(engines, models):
    return engines(NEWEST, stock=True).run_cases({kind: case(model) for kind, model in models.items()})


@pytest.fixture(scope="module")
def patched(engines, models):
    cases = {(kind, switch): case(model, switch) for kind, model in models.items() for switch in (None, "1")}
    return engines(NEWEST).run_cases(cases | {("untied", "exact"): case(models["untied"], "exact")})


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_without_the_switch_it_is_stock(stock, patched, kind):
    ours, theirs = patched[kind, None], stock[kind].value
    assert "Paris" in ours.value["text"] and ours.value["tokens"] == theirs["tokens"]
    assert torch.equal(ours.value["prompt_logits"], theirs["prompt_logits"])
    assert ours.value["heads"] == theirs["heads"] and "INT8" not in ours.log


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_logits_are_within_the_error_of_int8(stock, patched, kind):
    ours, theirs = patched[kind, "1"].value, stock[kind].value
    log_q, log_p = (run["prompt_logits"].float().log_softmax(1) for run in (ours, theirs))
    assert 0 < (log_p.exp() * (log_p - log_q)).sum(1).mean() < 3e-3  # 1.4e-3 from int8, and bf16 rounding on both
    assert (log_q.argmax(1) == log_p.argmax(1)).float().mean() > 0.9
    assert "Paris" in ours["text"]


def test_the_final_norm_is_found(patched):
    assert patched["tied", "1"].value["heads"][0]["largest_gain"] == pytest.approx(3.34 / 1.78, rel=0.01)


def test_an_untied_weight_is_freed_and_a_tied_one_kept(patched):
    assert patched["untied", "1"].value["heads"][0]["weight_bytes"] == 0
    assert "49152 x 576 on this rank takes 28 MiB; the 54 MiB weight is freed" in patched["untied", "1"].log
    assert patched["tied", "1"].value["heads"][0]["weight_bytes"] == 49152 * 576 * 2
    assert "kept, because it is tied to the embeddings" in patched["tied", "1"].log


def test_exact_mode_makes_the_choices_of_stock(stock, patched):
    ours, theirs = patched["untied", "exact"].value, stock["untied"].value
    assert not torch.equal(ours["prompt_logits"], theirs["prompt_logits"])
    assert torch.equal(ours["prompt_logits"].argmax(1), theirs["prompt_logits"].argmax(1))
    assert ours["tokens"] == theirs["tokens"]


@pytest.mark.parametrize(("device", "states"), [("cpu", 512), pytest.param("cuda", 4096, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_every_mode_is_accurate_on_real_hidden_states(engines, name, device, states):
    run = engines(NEWEST).run("real_models:accuracy", name=name, states=states, device=device, shim=False)
    scores, counts = run.value
    plain, int8, exact, shortlist = (scores[head] for head in ("Int8, not equalized", "1", "exact", "shortlist"))
    assert int8["greedy"] > 95 and int8["distance"] < 0.9 * plain["distance"] and int8["top 64"] < 50
    assert exact["top 64"] == 100 and counts["exact, for the best token"].median() <= 32
    assert shortlist["greedy"] > 99.7 and shortlist["top 20"] > 97 and shortlist["distance"] < plain["distance"]
