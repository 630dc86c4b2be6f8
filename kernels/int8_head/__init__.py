"""A vocabulary projection with int8 weights: half the bytes to read for each token.

``linear`` serves the quantized weight alone. ``exact_linear`` also keeps the greedy choice of the unquantized one.
CUDA tensors go to the Triton kernels, which never synchronise with the host; others go to plain torch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from . import reference
from .weights import Int8Head, quantize

__all__ = ["DTYPES", "EXACT_MAX_TOKENS", "Int8Head", "exact_linear", "linear", "quantize", "warm_up"]

DTYPES = (torch.bfloat16, torch.float16)
# With more tokens the product is compute-bound, and the unquantized one, exact by definition, is about as fast.
EXACT_MAX_TOKENS = 64


def linear(
    x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """``F.linear`` with the quantized weight. The logits have ``dtype``, by default that of ``x``."""
    flat, dtype = _checked(x, head, bias), dtype or x.dtype
    if x.is_cuda and len(flat):
        from .gemm import multiply  # a CPU install may lack Triton

        out = flat.new_empty((len(flat), len(head.values)), dtype=dtype)
        multiply(flat, head, bias, out)
    else:
        out = reference.approximate(flat, head, bias).to(dtype)
    return out.view(*x.shape[:-1], len(head.values))


def exact_linear(
    x: torch.Tensor,
    head: Int8Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    vocabulary: int | None = None,
) -> torch.Tensor:
    """As ``linear``, but the largest logits, and which outputs have them, are those of ``F.linear(x, weight, bias)``.

    Args:
        weight: what ``head`` was quantized from.
        vocabulary: how many leading outputs are real tokens. Padding has logit 0, which may be the largest.
    """
    flat, dtype = _checked(x, head, bias), dtype or x.dtype
    outputs = len(head.values)
    if weight.shape != (outputs, head.hidden) or weight.dtype != x.dtype or weight.stride(1) != 1:
        raise ValueError(
            f"exact mode needs the row-major {x.dtype} {[outputs, head.hidden]} weight that was quantized, "
            f"not {weight.dtype} {list(weight.shape)} with strides {weight.stride()}"
        )
    vocabulary = outputs if vocabulary is None else min(vocabulary, outputs)
    if vocabulary <= 0:  # a tensor-parallel shard that is all padding
        return linear(x, head, bias, dtype)
    if not 0 < len(flat) <= EXACT_MAX_TOKENS:
        out = _unquantized(flat, weight, bias, dtype)
    elif x.is_cuda:
        from .exact import multiply_exact

        out = flat.new_empty((len(flat), outputs), dtype=dtype)
        multiply_exact(flat, head, weight, bias, out, vocabulary)
    else:
        out = reference.exact(flat, head, weight, bias, vocabulary, dtype)
    return out.view(*x.shape[:-1], outputs)


def warm_up(serve: Callable[[torch.Tensor], object], head: Int8Head, dtype: torch.dtype) -> None:
    """Call ``serve`` with one batch of each size that has kernels of its own, so that no request compiles one."""
    if head.values.is_cuda:
        for tokens in (4, 8, 16, 32, 64, 65):
            serve(head.values.new_zeros((tokens, head.hidden), dtype=dtype))


def _unquantized(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if dtype == x.dtype:
        return F.linear(x, weight, bias)
    logits = torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else F.linear(x.float(), weight.float())
    return (logits if bias is None else logits.add_(bias)).to(dtype)


def _checked(x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None) -> torch.Tensor:
    """``x`` as a matrix with contiguous rows. The kernels would read out of bounds on what is refused here."""
    if x.dtype not in DTYPES or x.shape[-1] != head.hidden or x.device != head.values.device:
        raise ValueError(
            f"the INT8 head takes bf16 or fp16 [..., {head.hidden}] on {head.values.device}, "
            f"not {x.dtype} {list(x.shape)} on {x.device}"
        )
    if bias is not None and (bias.shape != (len(head.values),) or not bias.is_contiguous()):
        raise ValueError(f"the bias must be a contiguous [{len(head.values)}], not {list(bias.shape)}")
    flat = x.reshape(-1, head.hidden)
    return flat if flat.stride(1) == 1 else flat.contiguous()
