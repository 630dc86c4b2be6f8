"""Real checkpoints and real hidden states, through Transformers."""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def downloaded(name):
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in FILES}
    return folder


def tied_and_untied(name, folder):
    """The paths of a tied model, and of a copy whose head is a tensor of its own."""
    tied = downloaded(name)
    for file in set(FILES) - {"model.safetensors"}:
        shutil.copyfile(tied / file, folder / file)
    config = json.loads((tied / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    tensors = load_file(tied / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    return {"tied": str(tied), "untied": str(folder)}


def accuracy(name, states):
    """The accuracy benchmark's scores and candidate counts for the wheel's kernels, on that many states."""
    from vllm import forkq_kernels

    sys.modules["forkq_kernels"] = forkq_kernels
    sys.path.append(str(Path(__file__).parents[3] / "tools"))
    from bench import int8_head_accuracy as bench
    from bench.int8_head_states import real_head

    torch.set_num_threads(1)  # many small operations, for which a busy machine's threads wait on each other
    case = real_head(name).to("cuda" if torch.cuda.is_available() else "cpu")
    case = case._replace(states=case.states[:: len(case.states) // states])
    return bench.score(case, bench.our_heads(case)), bench.candidate_counts(case)
