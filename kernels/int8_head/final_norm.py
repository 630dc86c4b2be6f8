"""Finds the gain of the norm that feeds a head, in any engine's model. It affects accuracy, never a guarantee."""

import re
from itertools import takewhile

import torch
from torch import nn

_NAME = re.compile(r"(final_)?(layer_?)?norm(_f)?|ln_f|ln_out")
_STORES_GAIN_LESS_ONE = re.compile(r"Gemma3?RMSNorm|.*LayerNorm1P")


def final_norm_gain(model: nn.Module, head: nn.Module, hidden: int) -> torch.Tensor | None:
    """The gain of the norm of this width that is nearest to ``head`` and in no numbered layer, if there is one."""
    modules = {tuple(name.split(".")): module for name, module in model.named_modules()}
    head_path = next((path for path, module in modules.items() if module is head), ())
    nearest: dict[int, nn.Module] = {}
    for path, module in modules.items():
        weight = getattr(module, "weight", None) if _NAME.fullmatch(path[-1]) else None
        if isinstance(weight, torch.Tensor) and weight.shape == (hidden,) and not weight.is_meta:
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(path, head_path, strict=False))))
            if not any(part.isdigit() for part in path[shared:]):
                nearest[shared] = module
    if not nearest:
        return None
    norm = nearest[max(nearest)]
    less_one = any(_STORES_GAIN_LESS_ONE.fullmatch(cls.__name__) for cls in type(norm).__mro__)
    gain: torch.Tensor = getattr(norm, "weight").detach().float()  # noqa: B009  (mypy takes it for a module)
    return gain + less_one
