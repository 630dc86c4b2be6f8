"""Random EXL3 weights. Any bits are a valid trellis, so no quantizer is needed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..exl3.packed import Packed, Run


def random_trellis(*shape: int, device: str) -> Tensor:
    return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, device=device)


def random_scales(*shape: int, size: float, device: str) -> Tensor:
    signs = torch.randint(2, shape, device=device) * 2 - 1
    return (signs * (torch.rand(shape, device=device) + 0.5) * size).half()


def random_packed(
    inputs: int, members: Sequence[int], bits: float, codebook: str, experts: int = 1, device: str = "cpu"
) -> Packed:
    """Members with these numbers of outputs, all at one rate."""
    *starts, outputs = accumulate(members, initial=0)
    return Packed(
        (Run(random_trellis(experts, inputs // 16, outputs // 16, int(16 * bits), device=device), codebook),),
        random_scales(experts, len(members), inputs, size=inputs**-0.5, device=device),
        random_scales(experts, outputs, size=0.8, device=device),
        tuple(starts),
    )
