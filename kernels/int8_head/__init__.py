"""A vocabulary projection with quantized weights: a half or a quarter of the bytes to read for each token.

``linear`` serves int8 weights alone. ``exact_linear`` also guarantees the unquantized logits of the likeliest outputs.
``shortlist_linear`` reads 4-bit weights, and recomputes the outputs that they rank best. An engine's adapter needs only
``MODES``, ``keeps_weight``, ``final_norm_gain``, ``quantize_for``, ``project`` and ``warm_up``.

CUDA tensors go to the Triton kernels, which never synchronise with the host; others go to plain torch.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F

from . import reference
from .final_norm import final_norm_gain
from .ranks import EXACT_TOP_K
from .weights import Int4Head, Int8Head, QuantizedHead, quantize

__all__ = [
    "DTYPES",
    "EXACT_MAX_TOKENS",
    "EXACT_TOP_K",
    "MODES",
    "Int4Head",
    "Int8Head",
    "QuantizedHead",
    "empty_for",
    "exact_linear",
    "final_norm_gain",
    "keeps_weight",
    "linear",
    "project",
    "quantize",
    "quantize_for",
    "shortlist_linear",
    "warm_up",
]

# The values of an engine's switch, beside "0".
MODES = ("1", "exact", "shortlist")
DTYPES = (torch.bfloat16, torch.float16)
# With more tokens the product is compute-bound, and the unquantized one, exact by definition, is about as fast.
EXACT_MAX_TOKENS = 64

Head = TypeVar("Head", bound=QuantizedHead)


def keeps_weight(mode: str) -> bool:
    """Whether ``mode`` recomputes from the unquantized weight. Its logits then depend on the size of the batch."""
    return _known(mode) != "1"


def empty_for(mode: str, weight: torch.Tensor) -> QuantizedHead:
    """The head that ``project`` takes in ``mode``, allocated but not filled."""
    kind: type[QuantizedHead] = Int4Head if _known(mode) == "shortlist" else Int8Head
    return kind.empty_like(weight)


def quantize_for(mode: str, weight: torch.Tensor, gain: torch.Tensor | None = None) -> QuantizedHead:
    """The same, filled. ``gain`` is what ``final_norm_gain`` found."""
    return empty_for(mode, weight).set_gain(gain).fill(weight)


def project(
    mode: str,
    x: torch.Tensor,
    head: QuantizedHead,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    vocabulary: int | None = None,
) -> torch.Tensor:
    """The logits in ``mode``. The arguments are those of ``exact_linear``; mode 1 does not look at ``weight``."""
    if _known(mode) == "1":
        return linear(x, _of_kind(head, Int8Head), bias, dtype)
    if mode == "exact":
        return exact_linear(x, _of_kind(head, Int8Head), weight, bias, dtype, vocabulary)
    return shortlist_linear(x, _of_kind(head, Int4Head), weight, bias, dtype, vocabulary)


def linear(
    x: torch.Tensor, head: Int8Head, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """``F.linear`` with the quantized weight. The logits have ``dtype``, by default that of ``x``."""
    flat, dtype = _checked(x, _of_kind(head, Int8Head), bias), dtype or x.dtype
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
    """As ``linear``, but with the ``EXACT_TOP_K`` largest logits of ``F.linear(x, weight, bias)``.

    The outputs that tie with the last of those have their unquantized logits too, and all others have smaller ones.

    Args:
        weight: what ``head`` was quantized from.
        vocabulary: how many leading outputs are real tokens. Padding has logit 0, which may be the largest.
    """
    return _recomputed(x, _of_kind(head, Int8Head), weight, bias, dtype, vocabulary)


def shortlist_linear(
    x: torch.Tensor,
    head: Int4Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    vocabulary: int | None = None,
) -> torch.Tensor:
    """The 4-bit logits, the best few hundred of which are recomputed. The arguments are those of ``exact_linear``."""
    return _recomputed(x, _of_kind(head, Int4Head), weight, bias, dtype, vocabulary)


def warm_up(serve: Callable[[torch.Tensor], object], head: QuantizedHead, dtype: torch.dtype) -> None:
    """Call ``serve`` with one batch of each size that has kernels of its own, so that no request compiles one."""
    if head.values.is_cuda:
        from .heuristics import WARM_UP_ROWS

        for tokens in WARM_UP_ROWS:
            serve(head.values.new_zeros((tokens, head.hidden), dtype=dtype))


def _known(mode: str) -> str:
    if mode not in MODES:
        raise ValueError(f"the head's mode must be one of {', '.join(MODES)}, not {mode!r}")
    return mode


def _of_kind(head: QuantizedHead, kind: type[Head]) -> Head:
    if not isinstance(head, kind):
        raise ValueError(f"this mode takes an {kind.__name__}, not an {type(head).__name__}; make it with quantize_for")
    return head


def _recomputed(
    x: torch.Tensor,
    head: Int8Head | Int4Head,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None,
    vocabulary: int | None,
) -> torch.Tensor:
    flat, dtype = _checked(x, head, bias), dtype or x.dtype
    outputs = len(head.values)
    if (weight.shape, weight.dtype, weight.device) != ((outputs, head.hidden), x.dtype, x.device) or weight.stride(
        1
    ) != 1:
        raise ValueError(
            f"this mode needs the row-major {x.dtype} {[outputs, head.hidden]} weight that was quantized, on "
            f"{x.device}, not {weight.dtype} {list(weight.shape)} with strides {weight.stride()} on {weight.device}"
        )
    vocabulary = outputs if vocabulary is None else min(vocabulary, outputs)
    # A tensor-parallel shard may be all padding.
    if vocabulary <= 0 or not 0 < len(flat) <= EXACT_MAX_TOKENS:
        out = _unquantized(flat, weight, bias, dtype)
    elif x.is_cuda:
        from .exact import multiply_exact
        from .shortlist import multiply_shortlist

        out = flat.new_empty((len(flat), outputs), dtype=dtype)
        if isinstance(head, Int8Head):
            multiply_exact(flat, head, weight, bias, out, vocabulary)
        else:
            multiply_shortlist(flat, head, weight, bias, out, vocabulary)
    elif isinstance(head, Int8Head):
        out = reference.exact(flat, head, weight, bias, vocabulary, dtype)
    else:
        out = reference.shortlist(flat, head, weight, bias, vocabulary, dtype)
    return out.view(*x.shape[:-1], outputs)


def _unquantized(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if dtype == x.dtype:
        return F.linear(x, weight, bias)
    logits = torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else F.linear(x.float(), weight.float())
    return (logits if bias is None else logits.add_(bias)).to(dtype)


def _checked(x: torch.Tensor, head: QuantizedHead, bias: torch.Tensor | None) -> torch.Tensor:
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
