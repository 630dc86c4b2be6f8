"""Multiply bf16 activations by e4m3 weights with block scales, read as the checkpoint stores them.

``weight`` is [N, K]. ``scale`` has one entry for each ``block`` of (outputs, inputs), which multiplies that block's
weights; the last blocks may be partial. It is fp32, or e8m0 (also as uint8), where a byte means 2^(byte - 127).
DeepSeek's checkpoints use blocks of (128, 128) and (32, 32); MXFP8 is (1, 32).

Activations are not quantized, and sums are fp32. The kernels assume finite weights, and activations and scales
below 2^48.
"""

import torch

from ..device import INTERPRETED, gpu_of
from ..inverse_rope import check_rope, inverse_rope
from ..launch_config import LaunchConfig, Plan
from . import heuristics, stream_k, tma
from .e4m3 import dequantize

E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def check_weight(weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]) -> None:
    """Raise ValueError unless these are a weight and its scales in the checkpoint's layout."""
    if weight.dtype != torch.float8_e4m3fn or weight.ndim != 2 or not weight.numel():
        raise ValueError(f"the weight must be an [N, K] float8_e4m3fn matrix, not {list(weight.shape)} {weight.dtype}")
    if scale.dtype not in (torch.float32, *E8M0):
        raise ValueError(f"the scales must be float32, float8_e8m0fnu or uint8, not {scale.dtype}")
    if len(block) != 2 or block[0] < 1 or block[1] < 32 or any(side & (side - 1) for side in block):
        raise ValueError(f"a block's sides must be powers of two, with at least 32 columns, not {list(block)}")
    expected = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
    if list(scale.shape) != expected:
        raise ValueError(
            f"a {list(weight.shape)} weight in blocks of {list(block)} needs {expected} scales, not {list(scale.shape)}"
        )
    if not (weight.is_contiguous() and scale.is_contiguous()):
        raise ValueError("the weight and its scales must be contiguous, as in the checkpoint")
    if weight.device != scale.device:
        raise ValueError(f"the weight is on {weight.device} and its scales on {scale.device}")


def _check_input(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dtype != torch.bfloat16:
        raise ValueError(f"the input must be bfloat16, not {x.dtype}")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.device}")


def dequantize_reference(
    weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    factors = (scale.view(torch.float8_e8m0fnu) if scale.dtype in E8M0 else scale).to(dtype)
    factors = factors.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weight.to(dtype) * factors[: weight.shape[0], : weight.shape[1]]


def matmul_reference(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]
) -> torch.Tensor:
    """``matmul`` in plain torch, in at least fp32."""
    dense = dequantize_reference(weight, scale, block, torch.promote_types(x.dtype, torch.float32))
    if x.ndim == 2:
        return (x.to(dense.dtype) @ dense.T).to(x.dtype)
    return torch.einsum("tgk,gnk->tgn", x.to(dense.dtype), dense.unflatten(0, (x.shape[1], -1))).to(x.dtype)


def _stream_k_config(x: torch.Tensor, weight: torch.Tensor, block: tuple[int, int], fuses_rope: bool) -> LaunchConfig:
    rows, groups, k = x.shape
    multiprocessors = gpu_of(x.device).multiprocessors
    return heuristics.stream_k_config(rows, groups, len(weight) // groups, k, block[1], fuses_rope, multiprocessors)


def _tuned(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int], fuses_rope: bool
) -> Plan | None:
    table = gpu_of(x.device).table
    if not table.entries:
        return None
    rows, groups, k = x.shape
    name = heuristics.layer_name(groups, len(weight) // groups, k, block, scale.dtype in E8M0, fuses_rope)
    return table.find(name, rows)


def choose_config(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]
) -> LaunchConfig | None:
    """For ``x`` [tokens, groups, K]. None stands for dequantizing the weight for cuBLAS."""
    plan = _tuned(x, weight, scale, block, fuses_rope=False)
    if plan is not None and all(tma.supports(x, weight, scale, block, config) for config in plan if config.tma):
        return plan[0] if plan else None
    gpu = gpu_of(x.device)
    if gpu.is_hopper and len(x) in heuristics.TMA_ROWS:
        config = heuristics.tma_config(len(x), *weight.shape, gpu.multiprocessors, block[1])
        if tma.supports(x, weight, scale, block, config):
            return config
    if len(x) <= heuristics.max_stream_k_rows(block[1]):
        return _stream_k_config(x, weight, block, fuses_rope=False)
    return None


def matmul(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """[tokens, K] gives [tokens, N]. [tokens, G, K] gives [tokens, G, N / G]: each group has its own N / G outputs.

    Large batches dequantize the weight to bf16 for the duration of the call. That is exact for e8m0 scales.
    """
    check_weight(weight, scale, block)
    _check_input(x, weight)
    grouped = x[:, None] if x.ndim == 2 else x
    if (
        grouped.ndim != 3
        or grouped.shape[2] != weight.shape[1]
        or not grouped.shape[1]
        or len(weight) % grouped.shape[1]
    ):
        raise ValueError(
            f"a {list(weight.shape)} weight takes [tokens, {weight.shape[1]}] or [tokens, groups, {weight.shape[1]}] "
            f"with groups dividing {len(weight)}, not {list(x.shape)}"
        )
    tokens, groups, _ = grouped.shape
    if not tokens:
        return x.new_empty(*x.shape[:-1], len(weight) // groups)
    if x.is_cpu and not INTERPRETED:
        return matmul_reference(x, weight, scale, block)
    config = choose_config(grouped, weight, scale, block)
    if config is None:
        out = x.new_empty(tokens, groups, len(weight) // groups)
        dense = dequantize(weight, scale, block).unflatten(0, (groups, -1))
        torch.bmm(grouped.transpose(0, 1), dense.transpose(1, 2), out=out.transpose(0, 1))
    elif config.tma:
        out = tma.multiply(grouped, weight, scale, block, config)
    else:
        grouped = grouped if grouped.stride(2) == 1 else grouped.contiguous()
        out = stream_k.multiply(grouped, weight, scale, block, config)
    return out[:, 0] if x.ndim == 2 else out


def unrotate_matmul(
    o: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int],
) -> torch.Tensor:
    """``inverse_rope``, then a grouped ``matmul``: [tokens, heads, head size] gives [tokens, G, N / G].

    A group is as many consecutive heads as the weight is wide. Decode batches take both steps in one kernel.
    """
    check_weight(weight, scale, block)
    check_rope(o, positions, cos_sin)
    _check_input(o, weight)
    (tokens, heads, head), k = o.shape, weight.shape[1]
    groups = heads * head // k
    if k % head or not groups or groups * k != heads * head or len(weight) % groups:
        raise ValueError(f"{heads} heads of {head} do not divide into groups for a {list(weight.shape)} weight")
    if 0 < tokens <= heuristics.MAX_FUSED_ROPE_ROWS and o.stride()[1:] == (head, 1) and (INTERPRETED or not o.is_cpu):
        x = o.view(tokens, groups, k)
        (config,) = _tuned(x, weight, scale, block, True) or (_stream_k_config(x, weight, block, fuses_rope=True),)
        if head % config.block_k == 0 and cos_sin.shape[1] <= config.block_k:
            rope = stream_k.Rope(positions.contiguous(), cos_sin.contiguous(), head)
            return stream_k.multiply(x, weight, scale, block, config, rope)
    return matmul(inverse_rope(o, positions, cos_sin).view(tokens, groups, k), weight, scale, block)
