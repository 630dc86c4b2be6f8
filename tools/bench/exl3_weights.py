"""Random EXL3 layers as a checkpoint stores them, for benchmarks and tests."""

import torch
from torch import Tensor

from forkq_kernels.command.exl3_weights import random_packed, random_scales, random_trellis
from forkq_kernels.exl3.format import MULTIPLIERS
from forkq_kernels.exl3.shards import padded

__all__ = ["random_layer", "random_packed"]


def random_layer(inputs: int, outputs: int, bits: float, codebook: str, device: str = "cpu") -> dict[str, Tensor]:
    """The tensors that a checkpoint has for one layer, by suffix. Its outputs are about as large as its inputs."""
    k, n = padded(inputs), padded(outputs)
    tensors = {
        "trellis": random_trellis(k // 16, n // 16, int(16 * bits), device=device),
        "suh": random_scales(k, size=inputs**-0.5, device=device),
        "svh": random_scales(n, size=0.8, device=device),
    }
    if codebook in MULTIPLIERS:
        tensors[codebook] = torch.tensor(MULTIPLIERS[codebook], device=device).int()
    return tensors
