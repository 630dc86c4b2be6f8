"""A layer of routed EXL3 experts. No expert is dequantized in memory, and routing never synchronises with the host."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..device import gpu_of, release_next_kernel, wait_for_previous_kernel
from ..launcher import launch
from .format import BLOCK
from .gemm import multiply
from .heuristics import experts_plan
from .linear import checked, linear_reference
from .packed import Packed
from .rotations import hadamard, new_operand, rotate_in, rows_per_program, store_operand, sum_splits
from .routing import pairs_per_step, route

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai")  # the last is gpt-oss's: gate · sigmoid(1.702 gate) · (up + 1)
MAX_PAIRS = 16384  # (token, expert) pairs at a time: 512 MiB of scratch for DeepSeek-V4-Flash on one GPU


@triton.jit(do_not_specialize=["rows"])
def _activate(
    partials: tl.tensor,
    svh: tl.tensor,
    bias: tl.tensor,
    suh: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FRAGMENT_WIDTH: tl.constexpr,
) -> None:
    """Add up and rotate the gate and up projections, apply the activation, and rotate for the down projection."""
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    wait_for_previous_kernel()
    release_next_kernel()
    expert = tl.load(experts + row, mask=row < rows, other=-1)
    valid = expert >= 0
    partials += row * 2 * width + column
    svh += expert * 2 * width + column
    gate_scale, up_scale = tl.load(svh, mask=valid, other=0), tl.load(svh + width, mask=valid, other=0)
    down_scale = tl.load(suh + expert * width + column, mask=valid, other=0)
    gate = sum_splits(partials, valid, rows * 2 * width, SPLITS)
    up = sum_splits(partials + width, valid, rows * 2 * width, SPLITS)
    gate, up = hadamard(gate) * gate_scale, hadamard(up) * up_scale
    if bias is not None:
        gate += tl.load(bias + expert * 2 * width + column, mask=valid, other=0)
        up += tl.load(bias + expert * 2 * width + width + column, mask=valid, other=0)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    if ACTIVATION == "silu":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "swigluoai":
        gate *= tl.sigmoid(1.702 * gate)
        up += 1
    elif ACTIVATION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    store_operand(out, row, width, hadamard(gate * up * down_scale), valid, FRAGMENT_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    partials: tl.tensor,
    svh: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Add up and rotate the down projection, and sum one token's experts with their routing weights."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TOP_K)[:, None]
    row = token * TOP_K + choice
    column = tl.program_id(1) * 128 + tl.arange(0, 128)
    wait_for_previous_kernel()
    release_next_kernel()
    expert = tl.load(experts + row, mask=choice < TOP_K, other=-1)
    valid = expert >= 0
    scale = tl.load(svh + expert * outputs + column[None, :], mask=valid, other=0).to(tl.float32)
    scale *= tl.load(shares + row, mask=valid, other=0)
    value = hadamard(sum_splits(partials + row * outputs + column[None, :], valid, tokens * TOP_K * outputs, SPLITS))
    if bias is None:
        tl.store(out + token * width + column, tl.sum(value * scale, 0), mask=column < width)
    else:
        offset = tl.load(bias + expert * outputs + column[None, :], mask=valid, other=0).to(tl.float32)
        offset *= tl.load(shares + row, mask=valid, other=0)
        tl.store(out + token * width + column, tl.sum(value * scale + offset, 0), mask=column < width)


def routed_experts(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    experts: Tensor,
    shares: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """``Σ share · down(activation(gate(x)) · up(x))`` over each token's experts, in the shape and type of ``x``.

    ``experts`` and their routing weights, ``shares``, are [tokens, top k]; a negative expert adds nothing. ``limit``
    clamps gate from above and up from both sides. ``expert_map`` gives each expert's index in the weights, or −1 if
    another rank holds it.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"EXL3 experts have no activation {activation!r}, only {', '.join(ACTIVATIONS)}")
    limit, all_experts = float(limit) if limit else None, None
    if expert_map is not None:
        experts, all_experts = torch.where(experts < 0, -1, expert_map[experts]), len(expert_map)
    if x.is_cpu:
        return experts_reference(x, gate_up, down, experts, shares, activation, limit).to(x.dtype)
    out = x.new_empty(x.shape)
    tokens, step = x.shape[0], tokens_at_a_time(experts.shape[1])
    if 0 < tokens <= step:  # slicing would take much of the host's time
        fused_experts(x, gate_up, down, experts, shares, activation, limit, out, all_experts)
        return out
    for start in range(0, tokens, step):
        part = slice(start, start + step)
        fused_experts(x[part], gate_up, down, experts[part], shares[part], activation, limit, out[part], all_experts)
    return out


def tokens_at_a_time(top_k: int) -> int:
    """A multiple of 8, so that every part of a batch is aligned as the first is, and takes the same kernels."""
    return max(1, MAX_PAIRS // top_k // 8) * 8


def size_settings(tokens: int, top_k: int) -> tuple[int, int, int]:
    """All that the batch size decides besides the products' plan: the rotations' rows, the last kernel's warps, and
    the step of the sort."""
    return rows_per_program(tokens * top_k), 4 if tokens <= 16 else 1, pairs_per_step(tokens * top_k)


def fused_experts(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    experts: Tensor,
    shares: Tensor,
    activation: str,
    limit: float | None,
    out: Tensor,
    all_experts: int | None = None,
) -> None:
    gpu = gpu_of(x.device)
    experts, shares = experts.contiguous(), shares.contiguous()
    (tokens, top_k), pairs, (count, outputs), inner = experts.shape, experts.numel(), down.svh.shape, down.inputs
    first, second = experts_plan(gate_up.shape, down.shape, tokens, top_k, all_experts or count, gpu)
    step, combine_warps, _ = size_settings(tokens, top_k)
    routes = route(experts, count, first.block_m)
    partials = multiply(rotate_in(checked(x, gate_up), gate_up, first, experts), gate_up, first, routes)
    hidden = new_operand(x, 1, pairs, inner, second)
    launch(
        _activate,
        (-(-pairs // step), inner // BLOCK, 1),
        (partials, gate_up.svh, gate_up.bias, down.suh, experts, hidden),
        (pairs,),
        (inner, first.split_k, activation, limit, step, second.fragment_width),
        launch_pdl=gpu.has_pdl,
    )
    del partials
    partials = multiply(hidden, down, second, routes)
    launch(
        _combine,
        (tokens, outputs // BLOCK, 1),
        (partials, down.svh, down.bias, experts, shares, out),
        (tokens,),
        (outputs, out.shape[1], top_k, second.split_k, 1 << (top_k - 1).bit_length()),
        num_warps=combine_warps,
        launch_pdl=gpu.has_pdl,
    )


def experts_reference(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    experts: Tensor,
    shares: Tensor,
    activation: str = "silu",
    limit: float | None = None,
) -> Tensor:
    """``routed_experts`` in plain torch and fp32, one chosen expert at a time."""
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        token, choice = torch.where(experts == expert)
        first, second = (None if weight.bias is None else weight.bias[expert] for weight in (gate_up, down))
        gate, up = linear_reference(x[token], gate_up, first, expert).chunk(2, 1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if activation == "swigluoai":
            gate, up = gate * torch.sigmoid(1.702 * gate), up + 1
        else:
            gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation[5:] or "none")
        result = linear_reference(gate * up, down, second, expert)
        out.index_add_(0, token, result[:, : x.shape[1]] * shares[token, choice, None])
    return out
