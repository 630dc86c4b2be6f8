"""Layers by name, and those that each subcommand takes when none is named."""

import re
from typing import Any

from .exl3_layers import Dense, Experts
from .fp8_layers import BlockFp8
from .head_layers import Head
from .layer import Layer

KINDS: dict[str, Any] = {"exl3": Dense, "experts": Experts, "fp8": BlockFp8, "head": Head}
LARGEST = 2**31 - 1  # of a size, which the kernels take as int32

# Small, and between them they reach every kernel, codebook and layout of scales.
CHECKED = (
    "exl3:512x512:4:mul1",
    "exl3:512x256:3:mcg+256:2.5:mul1",
    "exl3:512x256:6:3inst",
    "exl3:128x256:5:mcg",
    "experts:8x256x256:top2:2:mcg",
    "experts:4of8x256x256:top3:4:mul1+3:mul1",
    "fp8:1024x512:128x128:fp32",
    "fp8:1024x512:32x32:e8m0",
    "fp8:1056x200:1x32:e8m0",
    "fp8:2x1024x256:128x128:e8m0:rope",
    "head:1024x4100",
)
TIMED = (
    # Llama-3.1-8B: q, k and v; o; gate and up; down; the head
    "exl3:4096x6144:4:mul1",
    "exl3:4096x4096:4:mul1",
    "exl3:4096x28672:4:mul1",
    "exl3:14336x4096:4:mul1",
    "exl3:4096x128256:6:mul1",
    # DeepSeek-V4-Flash: the experts, wo_a and wo_b; then DSpark's main_proj on one of four ranks
    "experts:256x4096x2048:top6:2:mcg",
    "fp8:8x4096x1024:128x128:e8m0:rope",
    "fp8:8192x4096:128x128:e8m0",
    "fp8:15360x1280:32x32:e8m0",
    # Qwen3.5-122B
    "head:3072x248320",
)


def layer_named(name: str) -> Layer:
    """Raises ValueError, with the syntax, for anything that is not a layer."""
    kind = KINDS.get(name.partition(":")[0])
    if not (match := kind and re.fullmatch(kind.pattern, name)):
        forms = [kind.syntax] if kind else [other.syntax for other in KINDS.values()]
        raise ValueError(f"{name!r} is not a layer's name. Write {' or '.join(forms)}")
    if any(int(size) > LARGEST for size in re.findall(r"\d+", name)):
        raise ValueError(f"{name}: a size is at most {LARGEST}")
    try:
        layer: Layer = kind(**match.groupdict())
    except (ValueError, RuntimeError) as error:  # the second is torch's, for products beyond int64
        raise ValueError(f"{name}: {str(error).splitlines()[0]}") from None
    return layer
