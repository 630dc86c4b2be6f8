"""Every mode in plain torch: what the kernels are tested against, and what runs on a CPU."""

import torch
import torch.nn.functional as F

from .ranks import BUCKETS, EXACT_TOP_K, SHORTLIST_RANK
from .weights import FP32_SLACK, TINY, Int4Head, Int8Head, QuantizedHead

# Small enough that a converted chunk is still in a CPU's cache when it is multiplied.
CACHE_ELEMENTS = 2**18


def approximate(x: torch.Tensor, head: QuantizedHead, bias: torch.Tensor | None) -> torch.Tensor:
    """The fp32 logits of the quantized head."""
    logits = x.new_empty((len(x), len(head.values)), dtype=torch.float32)
    inputs = _in_basis(x, head)
    if isinstance(head, Int4Head):  # its kernel takes 8 bits of the activations
        step = (inputs.abs().amax(1, keepdim=True) / 127).clamp_min(TINY)
        inputs = (inputs / step).round() * step
    for outputs in head.chunks(CACHE_ELEMENTS):
        logits[:, outputs] = F.linear(inputs, head.levels(outputs))
    logits *= head.scales
    if head.equalizer:
        logits += head.equalizer.offset_terms(x).sum(1, keepdim=True).float()
    return logits if bias is None else logits.add_(bias)


def candidates(
    x: torch.Tensor, head: Int8Head, logits: torch.Tensor, vocabulary: int, dtype: torch.dtype, top_k: int = EXACT_TOP_K
) -> torch.Tensor:
    """Which approximate ``logits`` may, once rounded, reach the ``top_k``-th largest of the first ``vocabulary``."""
    logits = logits.to(dtype).float()
    error: torch.Tensor = _in_basis(x, head).norm(dim=1, keepdim=True) * (head.norms[0] + FP32_SLACK * head.norms[1])
    if head.equalizer:
        error += FP32_SLACK * head.equalizer.offset_terms(x).abs().sum(1, keepdim=True).float()
    inexact = error > 0
    error.add_(logits.abs().clamp_(min=2**-14), alpha=torch.finfo(dtype).eps / 2)
    threshold = _threshold(logits - error, vocabulary, top_k)
    upper = error.where(error.isinf(), error + logits)  # a logit that overflowed can be anything
    return inexact & (upper.to(dtype) >= threshold.to(dtype))


def shortlisted(x: torch.Tensor, logits: torch.Tensor, vocabulary: int, dtype: torch.dtype) -> torch.Tensor:
    """Which of the 4-bit ``logits`` are recomputed."""
    logits = logits.to(dtype)
    return x.any(1, keepdim=True) & (logits >= _threshold(logits, vocabulary, SHORTLIST_RANK))


def exact(
    x: torch.Tensor,
    head: Int8Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    vocabulary: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The logits of the int8 head, with the candidates recomputed from ``weight``."""
    logits = approximate(x, head, bias)
    return _recompute(x, weight, bias, logits, candidates(x, head, logits, vocabulary, dtype)).to(dtype)


def shortlist(
    x: torch.Tensor,
    head: Int4Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    vocabulary: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The logits of the 4-bit head, with the best recomputed from ``weight``."""
    logits = approximate(x, head, bias)
    return _recompute(x, weight, bias, logits, shortlisted(x, logits, vocabulary, dtype)).to(dtype)


def _in_basis(x: torch.Tensor, head: QuantizedHead) -> torch.Tensor:
    return head.equalizer.activations(x) if head.equalizer else head.pad(x)


def _threshold(logits: torch.Tensor, vocabulary: int, rank: int) -> torch.Tensor:
    """The ``rank``-th largest of the buckets' largest logits."""
    real = F.pad(logits[:, :vocabulary], (0, -vocabulary % BUCKETS), value=-torch.inf)
    bests = real.nan_to_num(-torch.inf, torch.inf, -torch.inf).view(len(real), -1, BUCKETS).amax(1)
    return bests.topk(rank).values[:, -1:]


def _recompute(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, logits: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    for outputs in wanted.any(0).nonzero()[:, 0].split(max(1, CACHE_ELEMENTS // weight.shape[1])):
        precise = F.linear(x.float(), weight[outputs].float(), None if bias is None else bias[outputs].float())
        logits[:, outputs] = precise.where(wanted[:, outputs], logits[:, outputs])
    return logits
