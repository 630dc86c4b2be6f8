"""Both modes in plain torch: what the kernels are tested against, and what runs on a CPU."""

import torch
import torch.nn.functional as F

from .weights import FP32_SLACK, Int8Head

# Small enough that a converted chunk is still in a CPU's cache when it is multiplied.
CACHE_ELEMENTS = 2**18


def approximate(x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None) -> torch.Tensor:
    """The fp32 logits of the quantized head."""
    logits = x.new_empty((len(x), len(head.values)), dtype=torch.float32)
    x_fp32 = x.float()
    for outputs in head.chunks(CACHE_ELEMENTS):
        logits[:, outputs] = F.linear(x_fp32, head.values[outputs, : head.hidden].float())
    logits *= head.scales
    return logits if bias is None else logits.add_(bias)


def candidates(
    x: torch.Tensor, head: Int8Head, logits: torch.Tensor, vocabulary: int, dtype: torch.dtype
) -> torch.Tensor:
    """Which of the approximate ``logits`` may, once rounded, equal or pass the largest in the first ``vocabulary``."""
    error: torch.Tensor = x.float().norm(dim=1, keepdim=True) * (head.norms[0] + FP32_SLACK * head.norms[1])
    best = (logits - error)[:, :vocabulary].amax(1, keepdim=True)
    return (error > 0) & ((logits + error).to(dtype) >= best.to(dtype))


def exact(
    x: torch.Tensor,
    head: Int8Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    vocabulary: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The logits of the quantized head, with the candidates recomputed from ``weight``."""
    logits = approximate(x, head, bias)
    wanted = candidates(x, head, logits, vocabulary, dtype)
    for outputs in wanted.any(0).nonzero()[:, 0].split(max(1, CACHE_ELEMENTS // head.hidden)):
        precise = F.linear(x.float(), weight[outputs].float(), None if bias is None else bias[outputs].float())
        logits[:, outputs] = precise.where(wanted[:, outputs], logits[:, outputs])
    return logits.to(dtype)
