"""A dense EXL3 layer: few rows decode the weight inside the product, and many dequantize it for cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import gpu_of
from ..launch_config import LaunchConfig
from .dequantize import dequantize
from .format import BLOCK, TILE, decode, rotate
from .gemm import multiply
from .heuristics import gemm_config, linear_plan
from .packed import Packed
from .rotations import rotate_in, rotate_out

SCRATCH_BYTES = 64 << 20  # half as much is slower for large batches


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """The members' outputs side by side, [rows, N], in ``dtype`` or else that of ``x``.

    ``x`` is [rows, width], or [rows, members, width] to give each member its own input. A width below K stands for
    zero padding. Nothing is kept between calls, so any stream may make one and a CUDA graph may hold it.
    """
    x = checked(x, weight)
    out = x.new_empty(x.shape[0], weight.outputs, dtype=dtype)
    if x.is_cpu:
        return out.copy_(linear_reference(x, weight, bias))
    if x.shape[0]:
        triton_linear(x, weight, bias, out)
    return out


def triton_linear(x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
    if plan := linear_plan(weight.shape, x.shape[0], gpu_of(x.device)):
        fused_linear(x, weight, bias, out, plan[0])
    else:
        dequantized_linear(per_member(x, weight), weight, bias, out)


def checked(x: Tensor, weight: Packed) -> Tensor:
    """``x``, contiguous along its last axis."""
    shape, members = x.shape, len(weight.starts)
    if not (len(shape) == 2 or (len(shape) == 3 and shape[1] == members)) or not 0 <= weight.inputs - shape[-1] < BLOCK:
        raise ValueError(f"x is {list(shape)}, but the weight has {members} member(s) of {weight.inputs} inputs")
    return x if x.stride()[-1] == 1 else x.contiguous()


def per_member(x: Tensor, weight: Packed) -> Tensor:
    """``x`` as [rows, members, width], contiguous along its last axis."""
    x = checked(x, weight)
    return x if x.dim() == 3 else x[:, None].expand(-1, len(weight.starts), -1)


def fused_linear(
    x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, config: LaunchConfig | None = None
) -> None:
    config = config or gemm_config(weight.shape, len(x), gpu_of(x.device))
    x = rotate_in(x, weight, config)
    if config.gluon:
        from . import wgmma

        if wgmma.can_rotate_out(config):
            return wgmma.multiply(x, weight, config, out, True, bias)
    rotate_out(multiply(x, weight, config), weight, bias, out)


def dequantized_linear(
    x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, scratch_bytes: int = SCRATCH_BYTES
) -> None:
    """Dequantize at most ``scratch_bytes`` of the weight at a time, and leave the product to cuBLAS."""
    members = [weight.member(index) for index in range(len(weight.starts))]
    limit = max(1, scratch_bytes // (BLOCK * weight.inputs * x.itemsize)) * BLOCK
    scratch = x.new_empty(min(limit, max(len(svh) for _, _, svh, _ in members)), weight.inputs)
    for index, (trellis, suh, svh, codebook) in enumerate(members):
        slices = -(-len(svh) // limit)
        step = -(-len(svh) // (slices * BLOCK)) * BLOCK
        for start in range(0, len(svh), step):
            dense = scratch[: min(step, len(svh) - start)]
            dequantize(trellis[:, start // TILE :], suh, svh[start:], codebook, dense)
            columns = out.narrow(1, weight.starts[index] + start, len(dense))
            _matmul(x[:, index], dense[:, : x.shape[2]].T, columns)
    if bias is not None:
        out += bias


def _matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    if out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif a.is_cuda and out.dtype == torch.float32:
        out.copy_(torch.mm(a, b, out_dtype=torch.float32))
    else:
        out.copy_(a.float() @ b.float())


def linear_reference(x: Tensor, weight: Packed, bias: Tensor | None = None, expert: int = 0) -> Tensor:
    """``linear`` in plain torch and fp32."""
    x = F.pad(per_member(x, weight).float(), (0, weight.inputs - x.shape[-1]))
    members = (weight.member(index, expert) for index in range(len(weight.starts)))
    outputs = [
        rotate(rotate(x[:, index] * suh) @ decode(trellis, codebook).float()) * svh
        for index, (trellis, suh, svh, codebook) in enumerate(members)
    ]
    return torch.cat(outputs, 1) + (0 if bias is None else bias)
