"""Speculative decoding under SGLANG_INT8_LM_HEAD, in SGLang's own server."""

import pytest
import torch

from tests.engine import tiny_llama
from tests.engine.sglang_cases import SERIES, runner
from tests.engine.test_sglang_int8_lm_head import PROMPT, TINY, case

DRAFTERS = ["shared", "hot tokens", "own"]
TOKENS, DRAFTS, HOT = 13, 2, range(0, 1000, 2)
INTERPRETED = ["--attention-backend", "triton", "--dtype", "float16"]  # Triton's interpreter has no bf16 arithmetic

pytestmark = pytest.mark.parametrize("series", SERIES)


def bigram(tensors):
    """The layers add nothing, so each token follows from the one before, and a drafter with the right head knows it."""
    return {name: 0 * t if name.endswith(("o_proj.weight", "down_proj.weight")) else t for name, t in tensors.items()}


def drafters(root, layers, state_weight, standalone):
    """The flags of each drafter. EAGLE adds the model's state, times ``state_weight``, to the token's embedding."""
    layer = tiny_llama.without(layers, "lm_head", "model.norm", "model.layers.0.input")
    tensors = {name.removeprefix("model."): tensor for name, tensor in layer.items()}  # SGLang adds the prefix
    identity = torch.eye(tiny_llama.HIDDEN, dtype=torch.bfloat16)
    tensors |= {"fc.weight": torch.cat([identity, state_weight * identity], 1), "fc.bias": 0 * identity[0]}
    config = {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1, "tie_word_embeddings": False}
    eagle = tiny_llama.save(root / "eagle", tensors, **config)
    torch.save(list(HOT), root / "hot.pt")

    def flags(algorithm, path):
        model = ["--speculative-draft-model-path", path, "--speculative-draft-attention-backend", "triton"]
        steps = ["--speculative-num-steps", DRAFTS, "--speculative-num-draft-tokens", DRAFTS + 1]
        return [*TINY, "--speculative-algorithm", algorithm, *model, *steps, "--speculative-eagle-topk", 1]

    return {
        "shared": flags("EAGLE", eagle),
        "hot tokens": [*flags("EAGLE", eagle), "--speculative-token-map", root / "hot.pt"],
        "own": flags("STANDALONE", standalone),
    }


@pytest.fixture(scope="module")
def run(engines, tmp_path_factory):
    root = tmp_path_factory.mktemp("sglang-drafters")
    model, other = (tiny_llama.save(root / f"model-{seed}", tiny_llama.weights(seed)) for seed in (0, 1))
    simple = tiny_llama.save(root / "bigram", bigram(tiny_llama.weights()))
    layers = tiny_llama.weights(2, layers=1)
    cases = {"gpu off": case("score", None, model=model, prompt=PROMPT, flags=TINY)}
    for label, flags in drafters(root / "guessing", layers, 1, other).items():
        cases[f"gpu {label}"] = case("score", "exact", model=model, prompt=PROMPT, flags=flags)
    for label, flags in drafters(root / "knowing", bigram(layers), 0, simple).items():
        cases[label] = case("draft", "1", model=simple, prompt=PROMPT, tokens=TOKENS, flags=flags + INTERPRETED)
    return runner(engines, cases)


def test_a_drafter_shares_the_head_or_gets_its_own(run, series):
    shared, hot, own = (run(series, "cpu", label).log for label in DRAFTERS)
    assert "weight is freed" in shared and "LlamaForCausalLMEagle shares that copy" in shared
    assert "kept, because --speculative-token-map" in hot and "INT8 lm-head: 500 x 256" in hot
    assert "weight is freed" in own and "kept, because it is a drafter's" in own


@pytest.mark.parametrize("label", DRAFTERS)
def test_every_draft_that_the_head_can_know_is_accepted(run, series, label):
    """The model corrects wrong drafts, so only the number of steps shows that the drafter's head is right."""
    weights = tiny_llama.weights()
    following = (weights["model.embed_tokens.weight"].float() @ weights["lm_head.weight"].float().T).argmax(1).tolist()
    tokens = [following[PROMPT[-1]]]
    while len(tokens) < TOKENS + DRAFTS:
        tokens.append(following[tokens[-1]])
    done, steps = 1, 0
    while done < TOKENS:
        known = [label != "hot tokens" or token in HOT for token in tokens[done : done + DRAFTS]]
        done, steps = done + [*known, False].index(False) + 1, steps + 1
    assert steps < TOKENS - 1
    assert run(series, "cpu", label).value == {"tokens": tokens[:TOKENS], "steps": steps}


@pytest.mark.gpu
@pytest.mark.parametrize("label", DRAFTERS)
def test_drafting_leaves_the_greedy_tokens_alone(run, series, label):
    assert run(series, "cuda", f"gpu {label}").value["tokens"] == run(series, "cuda", "gpu off").value["tokens"]
