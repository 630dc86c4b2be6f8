"""The heads of two small models and their inputs on real text. The states are computed once, on the CPU, and cached."""

import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F

from forkq_kernels.int8_head import final_norm_gain

SMOLLM2, GPT2 = MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TEXTS, TOKENS = 16, 256


class RealHead(NamedTuple):
    states: torch.Tensor  # bf16 [TEXTS * TOKENS, hidden]
    weight: torch.Tensor  # bf16 [vocabulary, hidden]
    gain: torch.Tensor | None

    def to(self, device: str) -> "RealHead":
        return RealHead(self.states.to(device), self.weight.to(device), self.gain)


def real_head(name: str) -> RealHead:
    """The text is Python's language reference, which differs a little between versions of Python."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forkq-bench")
    saved = folder / f"{name.replace('/', '--')}-python{platform.python_version()}.pt"
    if not saved.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = saved.with_suffix(f".{os.getpid()}")
        torch.save(tuple(_compute(name)), partial)
        partial.rename(saved)
    return RealHead(*torch.load(saved))


@torch.no_grad()
def _compute(name: str) -> RealHead:
    if not find_spec("transformers"):
        sys.exit("The hidden states come from Transformers. Install it into this Python: pip install transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name}: {error}\nGive a model's folder, or a name that Hugging Face serves here.")
    texts = [" ".join(text.split()[:400]) for _, text in sorted(topics.items()) if len(text.split()) >= 400]
    ids = torch.tensor([tokenizer(text).input_ids[:TOKENS] for text in texts[:TEXTS]])
    states, head = model.base_model(ids).last_hidden_state.flatten(0, 1), model.get_output_embeddings()
    return RealHead(states.bfloat16(), head.weight.bfloat16(), final_norm_gain(model, head, states.shape[1]))


def widened(case: RealHead, vocabulary: int, hidden: int) -> RealHead:
    """A head of a large model's shape, with the logits, error bounds and candidates of a small real one.

    The columns are repeated, and the rest are zero. The added rows lie near the mean one, so they are never likely.
    """
    copies = hidden // case.weight.shape[1]
    spread, mean = torch.std_mean(case.weight.float(), dim=0)
    added = case.weight.new_empty((vocabulary - len(case.weight), len(mean))).normal_().mul_(spread / 8).add_(mean)

    def repeated(matrix: torch.Tensor) -> torch.Tensor:
        return F.pad(matrix.tile(copies), (0, hidden % len(mean)))

    gain = None if case.gain is None else repeated(case.gain)
    return RealHead(repeated(case.states / copies), repeated(torch.cat([case.weight, added])), gain)
