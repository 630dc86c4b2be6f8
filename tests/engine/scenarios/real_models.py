"""Real checkpoints and real hidden states, through Transformers."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def tied_and_untied(name, folder):
    """The paths of a tied model, and of a copy whose head is a tensor of its own."""
    tied = Path(snapshot_download(name, allow_patterns=FILES))
    for file in set(FILES) - {"model.safetensors"}:
        shutil.copyfile(tied / file, folder / file)
    config = json.loads((tied / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    tensors = load_file(tied / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    return {"tied": str(tied), "untied": str(folder)}


@torch.inference_mode()
def hidden_states(name):
    """The head, and its inputs for 4096 tokens of Python's language reference, both in bf16."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    path = snapshot_download(name, allow_patterns=FILES)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path, dtype="float32"), AutoTokenizer.from_pretrained(path)
    texts = [" ".join(text.split()[:400]) for _, text in sorted(topics.items()) if len(text.split()) >= 400]
    ids = torch.tensor([tokenizer(text).input_ids[:256] for text in texts[:16]])
    states = model.base_model(ids).last_hidden_state.flatten(0, 1)
    return states.bfloat16(), model.get_output_embeddings().weight.bfloat16()


@torch.inference_mode()
def greedy_choices(name, saved):
    """Compare both modes with the unquantized product. The hidden states are computed once, into ``saved``."""
    from vllm.forkq_kernels import int8_head

    if not saved.exists():
        torch.save(hidden_states(name), saved.with_suffix(".partial"))
        saved.with_suffix(".partial").rename(saved)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    states, weight = torch.load(saved, map_location=device)
    torch.set_num_threads(1)  # many small operations, for which a busy machine's threads wait on each other
    head, wide = int8_head.quantize(weight), weight.float()
    sizes = [1, 2, 5, 8, 16, 32, 64] * 32 if device == "cuda" else [64] * 64  # every tile of the kernels
    wrong = same = agreeing = 0
    for x in states.split(sizes):
        truth = x.float() @ wide.T
        choice = int8_head.exact_linear(x, head, weight).argmax(1)
        # The choice of the unquantized head, unless the order of fp32 sums decides how a logit is rounded.
        chosen, best = truth.gather(1, choice[:, None])[:, 0], truth.amax(1)
        wrong += int(((chosen + 1e-6 * chosen.abs()).bfloat16() < (best - 1e-6 * best.abs()).bfloat16()).sum())
        rounded = truth.bfloat16().argmax(1)
        same += int((choice == rounded).sum())
        agreeing += int((int8_head.linear(x, head).argmax(1) == rounded).sum())
    return {"tokens": len(states), "exact_wrong": wrong, "exact_same": same, "plain_agreement": agreeing / len(states)}
