"""EXL3 packs in SGLang's own server, from the built wheel, over HTTP.

The converter's packs are compared with exllamav3 (see packs/README.md), and made-up ones with their decoded twins.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from forkq_kernels.exl3 import reconstruct
from tests.engine import exl3_packs
from tests.engine.exl3_packs import CONVERTED
from tests.engine.sglang_cases import DEVICES, SERIES, TWO_RANKS, runner

NAMES = sorted(path.parent.name for path in CONVERTED.glob("*/expected.json") if path.parent.name != "deepseek-v4")
PROMPT = list(range(7, 367, 10))
FLAGS = ["--skip-tokenizer-init", "--dtype", "bfloat16"]
OWN_FLAGS = {
    "gemma2": ["--json-model-override-args", '{"hidden_act": "gelu_pytorch_tanh"}'],  # published configs have it
    "laguna": ["--disable-hybrid-swa-memory"],  # this one has no sliding layer
}
# A made-up pack, and how it is divided.
DIVIDED = {
    "dense on two ranks": ("llama", TWO_RANKS),
    "experts on two ranks": ("moe", TWO_RANKS),
    "shared experts and a routing factor": ("glm", ["--disable-shared-experts-fusion"]),
    "expert parallelism, and Qwen3-Next on two ranks": ("next", [*TWO_RANKS, "--ep-size", 2]),
    "Qwen3.5 on two ranks": ("qwen", TWO_RANKS),
}
REFUSED = {
    "reads its attention weights directly": ("deepseek-v4", []),
    "No layer of the model takes model.layers.0.mlp.side_proj.trellis": ("surplus", []),
    "No tensor of the pack fills the model's model.norm.weight": ("incomplete", []),
    "lists an EXL3 trellis": ("unquantized", ["--quantization", "exl3"]),
    "the model was not built for EXL3": ("undeclared", []),
    "mixes EXL3 with another quantization": ("fp8", []),
    "must start and end at multiples of 128": ("narrow", TWO_RANKS),
    "cannot be served with --load-format sharded_state": ("llama", ["--load-format", "sharded_state"]),
    "cannot be served with --ep-num-redundant-experts": ("moe", ["--ep-num-redundant-experts", 2]),
}

pytestmark = pytest.mark.parametrize("series", SERIES)


def expected(name):
    return json.loads((CONVERTED / name / "expected.json").read_text())


def score(model, prompt=PROMPT, flags=()):
    return "sglang_server:score", {}, {"model": model, "prompt": prompt, "flags": [*FLAGS, *flags]}


def glm4_moe():
    """The experts of ``qwen3_moe``, beside a shared one, with a biased router and a factor on their sum."""
    pack = exl3_packs.qwen3_moe()
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    pack.config |= {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "tie_word_embeddings": False}
    pack.config |= routing | {"n_shared_experts": 1, "first_k_dense_replace": 0, "use_qk_norm": True}
    pack.exl3("lm_head", 256, exl3_packs.VOCABULARY)
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        pack.plain(f"{mlp}.gate.e_score_correction_bias", torch.tensor([0.0, 2.0, 0.0, 2.0]))
        for name in ("gate", "up", "down"):
            pack.exl3(f"{mlp}.shared_experts.{name}_proj", 256, 256)
    return pack


def with_two_key_heads(name):
    """One of the converter's packs, with its gated delta network and shared experts doubled, so that they divide."""
    torch.manual_seed(0)
    pack = exl3_packs.converted(name)
    config = pack.config.get("text_config", pack.config)
    for key in {"linear_num_key_heads", "linear_num_value_heads", "shared_expert_intermediate_size"} & config.keys():
        config[key] *= 2
    config["rope_theta"] = config["rope_parameters"]["rope_theta"]  # where stock SGLang looks for the twin's
    for key, tensor in list(pack.twin.items()):
        stem = key.removesuffix(".weight")
        if (".linear_attn." not in key and ".shared_expert." not in key) or stem.endswith(".norm"):
            continue
        if f"{stem}.trellis" not in pack.tensors:
            pack.plain(key, torch.cat([tensor, tensor.flip(0)]))
        elif stem.endswith(("out_proj", "down_proj")):
            pack.exl3(stem, 2 * tensor.shape[1], tensor.shape[0], (4, "mul1"))
        else:
            pack.exl3(stem, tensor.shape[1], 2 * tensor.shape[0], (4, "mul1"))
    return pack


def qwen_with_tower(folder):
    """The converter's Qwen3.5 as an unquantized checkpoint."""
    pack, block = exl3_packs.converted("qwen3.5"), "model.visual.blocks.0."
    tower = {name: tensor for name, tensor in pack.tensors.items() if ".visual." in name}
    for stem in [name.removesuffix("trellis") for name in tower if name.endswith(".trellis")]:
        tower[f"{stem}weight"] = reconstruct(*(tower[stem + suffix] for suffix in ("trellis", "suh", "svh")), "mul1")
    inner = pack.config["vision_config"]["intermediate_size"]
    for suffix in ("weight", "bias"):
        tower[f"{block}attn.qkv.{suffix}"] = torch.cat([tower.pop(f"{block}attn.{p}_proj.{suffix}") for p in "qkv"])
        tower[f"{block}mlp.linear_fc1.{suffix}"] = tower[f"{block}mlp.linear_fc1.{suffix}"][:inner]
    tower[f"{block}mlp.linear_fc2.weight"] = tower[f"{block}mlp.linear_fc2.weight"][:, :inner]
    tower = {name: t.bfloat16().contiguous() for name, t in tower.items() if name.endswith((".weight", ".bias"))}
    shutil.copytree(CONVERTED / "qwen3.5", folder, ignore=shutil.ignore_patterns("quantization_config.json"))
    (folder / "config.json").write_text(json.dumps(pack.config))
    save_file(pack.twin | tower, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def run(engines, tmp_path_factory):
    root = tmp_path_factory.mktemp("sglang-packs")
    llama, moe, narrow = exl3_packs.llama(), exl3_packs.qwen3_moe(), exl3_packs.qwen3_moe(intermediate=128)
    for pack in (moe, narrow):  # SGLang's Qwen3-MoE cannot tie its head
        pack.exl3("lm_head", 256, exl3_packs.VOCABULARY)
        pack.config["tie_word_embeddings"] = False
    side = {name.replace("up_proj", "side_proj"): t.clone() for name, t in llama.tensors.items() if "0.mlp.up" in name}
    packs = {
        "llama": llama,
        "moe": moe,
        "glm": glm4_moe(),
        "next": with_two_key_heads("qwen3-next"),
        "qwen": with_two_key_heads("qwen3.5"),
        "other": moe.plus({name: -tensor for name, tensor in moe.tensors.items() if name.endswith("down_proj.svh")}),
        "narrow": narrow,
        "undeclared": moe,
        "surplus": llama.plus(side),
        "incomplete": llama.without("model.norm"),
    }
    folders = {name: pack.save(root / name) for name, pack in packs.items()}
    shutil.copy(folders["undeclared"] / "twin/config.json", folders["undeclared"])
    for file in (*(CONVERTED / "qwen3.5").glob("tokenizer*"), CONVERTED / "qwen3.5/preprocessor_config.json"):
        for folder in (folders["qwen"], folders["qwen"] / "twin"):
            shutil.copy(file, folder)
    folders["fp8"] = exl3_packs.llama(with_fp8=True).save(root / "fp8", non_routed_quantization=exl3_packs.FP8)
    folders |= {"deepseek-v4": CONVERTED / "deepseek-v4", "unquantized": folders["llama"] / "twin"}
    cases = {name: score(CONVERTED / name, expected(name)["token_ids"], OWN_FLAGS.get(name, ())) for name in NAMES}
    cases |= {f"{name} twin": score(folders[name] / "twin") for name, _ in DIVIDED.values()}
    cases |= {label: score(folders[name], flags=flags) for label, (name, flags) in (DIVIDED | REFUSED).items()}
    cases["reload"] = "sglang_exl3:reload", {}, score(folders["moe"])[2] | {"other": folders["other"]}
    for label, folder in (("pictures", CONVERTED / "qwen3.5"), ("pictures twin", qwen_with_tower(root / "tower"))):
        cases[label] = "sglang_exl3:describe_pictures", {}, {"model": folder}
    return runner(engines, cases)


def distance(result, logprobs):
    return float((result["logprobs"][: len(logprobs)] - torch.as_tensor(logprobs)).abs().mean())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_pack_gives_exllamav3s_logprobs(run, series, device, name):
    outcome = run(series, device, name)
    found = distance(outcome.value, expected(name)["logprobs"])
    print(f"{name} on {series}, {device}: {found:.3f} from exllamav3")
    assert found < (0.15 if name == "gemma3" else 0.08)
    assert (outcome.value["logprobs"] - outcome.value["again"])[-4:].abs().median() < 0.08
    assert "have not been checked" not in outcome.log


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("label", DIVIDED)
def test_a_divided_pack_gives_the_logprobs_of_its_decoded_weights(run, series, device, label):
    twin = f"{DIVIDED[label][0]} twin"
    reference = run(series, device, twin).value["logprobs"][: len(PROMPT) - 1]
    assert distance(run(series, device, label).value, reference) < 0.05


def test_the_log_warns_of_an_architecture_that_was_not_checked(run, series):
    label = "shared experts and a routing factor"
    assert "EXL3 packs of Glm4MoeForCausalLM have not been checked" in run(series, "cpu", label).log


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantized_vision_tower_sees_what_its_decoded_weights_do(run, series, device):
    ours, twin = (run(series, device, label).value for label in ("pictures", "pictures twin"))
    same, swapped = (ours - twin).abs().mean(), (ours - twin.flip(0)).abs().mean()
    assert same < 0.05 and swapped > 3 * same


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_takes_a_pack_of_the_same_form_and_refuses_any_other(run, series, device):
    outcome = run(series, device, "reload")
    (start, other, *restored), refusal = outcome.value
    assert distance(other, start["logprobs"]) > 0.1
    assert {distance(scores, start["logprobs"]) for scores in restored} == {0}
    assert "New weights must have the same tensors" in (outcome.log if series == "sglang/0.5.23" else refusal)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_served_stops_the_start(run, series, message):
    log = run(series, "cpu", message, refused=True).log
    assert any("Exl3Error" in line and message in line for line in log.splitlines())
