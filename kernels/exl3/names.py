"""How to find a model's layers among the names of a pack.

An engine's prefix for a layer often differs from the checkpoint's name: ``mlp`` for ``block_sparse_moe``, or another
root. A name is looked up as it stands first, and then in a normal form that leaves out such differences.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

HEAD = "lm_head"
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# The converter stores these fused matrices in parts, and may leave the original beside them.
SPLIT = dict.fromkeys(("qkv_proj", "qkv", "wqkv", "in_proj"), QKV) | dict.fromkeys(("gate_up_proj", "w1"), GATE_UP)

_OMITTED = {"model", "language_model", "backbone", "layers", "mtp", "mtp_block", "rank0"}
_SYNONYMS = {
    **dict.fromkeys(("block_sparse_moe", "feed_forward", "ffn", "moe"), "mlp"),
    **dict.fromkeys(("attn", "attention"), "self_attn"),
    **dict.fromkeys(("shared_expert", "share_expert"), "shared_experts"),
    **dict.fromkeys(("embed", "embedding", "embeddings"), "embed_tokens"),
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "head": HEAD,
}
_TOWER = re.compile(r"vision|visual|audio|aligner|projector|\bmlp1\b")


def in_tower(name: str) -> bool:
    """Whether a name belongs to a vision or audio encoder, or to its projector."""
    return bool(_TOWER.search(name))


def layer_number(name: str) -> int | None:
    return next((int(word) for word in name.split(".") if word.isdigit()), None)


def in_drafter(name: str, depth: int) -> bool:
    """Whether a name belongs to the MTP layers of a model with ``depth`` layers of its own."""
    return "mtp" in name.split(".") or (not in_tower(name) and (layer_number(name) or 0) >= depth)


@lru_cache(maxsize=1 << 16)
def normal_form(name: str, depth: int) -> str:
    """MTP layers are numbered from 0 in it, whether or not ``name`` counts on from the model's ``depth``."""
    words = [_SYNONYMS.get(word, word) for word in name.split(".") if word not in _OMITTED]
    if words and words[0].isdigit() and int(words[0]) >= depth:
        words[0] = str(int(words[0]) - depth)
    return ".".join(words).replace("mlp.experts", "experts")


class Index(dict[str, T]):
    """A dictionary that also finds an entry by the normal form of its name, if no other entry shares that."""

    def __init__(self, entries: Mapping[str, T], depth: int) -> None:
        super().__init__(entries)
        self._depth, self._indexed = depth, 0
        self._similar: dict[str, T | None] = {}

    def find(self, name: str) -> T | None:
        if (exact := self.get(name)) is not None:
            return exact
        if self._indexed != len(self):
            self._indexed, self._similar = len(self), {}
            for known, entry in self.items():
                form = normal_form(known, self._depth)
                if self._similar.setdefault(form, entry) != entry:
                    self._similar[form] = None
        return self._similar.get(normal_form(name, self._depth))

    def __contains__(self, name: Any) -> bool:
        return self.find(name) is not None

    def __missing__(self, name: str) -> T:
        if (entry := self.find(name)) is None:
            raise KeyError(name)
        return entry
