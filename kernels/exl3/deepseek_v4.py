"""Where a DeepSeek-V4 checkpoint stores the matrices of each module."""

import re

from .format import Exl3Error
from .headers import ADVICE, Catalog, Layer

EXPERT_NAMES = ("w1", "w3", "w2")  # gate, up, down; the patches of earlier releases of forkq use it
_MEMBERS = {
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "fused_wkv_wgate": ("wkv", "wgate"),
    "gate_up_proj": ("w1", "w3"),
    "down_proj": ("w2",),
}


def stored_names(module: str, target_layers: int, parts: int = 1) -> list[str]:
    """The names in the checkpoint of a module of the target or of a drafter, which has ``parts`` fused parts.

    A drafter's layers are numbered on from the target's, and stored as ``mtp.0``, ``mtp.1`` and so on.
    """
    leaf = module.rpartition(".")[2]
    if leaf == "lm_head":
        return ["head"]
    if leaf == "main_proj":
        return ["mtp.0.main_proj"]
    if leaf == "context_wkv_proj":
        return [f"mtp.{stage}.attn.wkv" for stage in range(parts)]
    match = re.search(r"(?:^|\.)layers\.(\d+)\.(.*?)[^.]+$", module)
    if not match:
        return [module]
    index = int(match[1])
    block = f"layers.{index}" if index < target_layers else f"mtp.{index - target_layers}"
    return [f"{block}.{match[2]}{name}" for name in _MEMBERS.get(leaf, (leaf,))]


def output_slices(catalog: Catalog, wo_a: str, groups: int) -> list[Layer]:
    """The slices of ``wo_a``, one whole layer for each group of heads; none if it is not EXL3."""
    for surplus in (wo_a, f"{wo_a}.slice.{groups}"):
        if surplus in catalog.layers:
            raise Exl3Error(
                f"{surplus}.trellis does not fit a model with {groups} output groups, "
                f"which takes {wo_a}.slice.0 to {wo_a}.slice.{groups - 1}. {ADVICE}"
            )
    return catalog.all_or_none([f"{wo_a}.slice.{group}" for group in range(groups)])
