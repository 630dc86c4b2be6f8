"""Random EXL3 weights, for benchmarks and tests. Any bits are a valid trellis, so no quantizer is needed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from forkq_kernels.exl3.packed import Packed, Run
from forkq_kernels.exl3.shards import padded

MARKERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def _trellis(*shape: int, device: str) -> Tensor:
    return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, device=device)


def _scales(*shape: int, size: float, device: str) -> Tensor:
    signs = torch.randint(2, shape, device=device) * 2 - 1
    return (signs * (torch.rand(shape, device=device) + 0.5) * size).half()


def random_layer(inputs: int, outputs: int, bits: float, codebook: str, device: str = "cpu") -> dict[str, Tensor]:
    """The tensors that a checkpoint has for one layer, by suffix. Its outputs are about as large as its inputs."""
    k, n = padded(inputs), padded(outputs)
    tensors = {
        "trellis": _trellis(k // 16, n // 16, int(16 * bits), device=device),
        "suh": _scales(k, size=inputs**-0.5, device=device),
        "svh": _scales(n, size=0.8, device=device),
    }
    if codebook in MARKERS:
        tensors[codebook] = torch.tensor(MARKERS[codebook], device=device).int()
    return tensors


def random_packed(
    inputs: int, members: Sequence[int], bits: float, codebook: str, experts: int = 1, device: str = "cpu"
) -> Packed:
    """Members with these numbers of outputs, all at one rate."""
    *starts, outputs = accumulate(members, initial=0)
    return Packed(
        (Run(_trellis(experts, inputs // 16, outputs // 16, int(16 * bits), device=device), codebook),),
        _scales(experts, len(members), inputs, size=inputs**-0.5, device=device),
        _scales(experts, outputs, size=0.8, device=device),
        tuple(starts),
    )
