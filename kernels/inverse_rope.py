"""Undo the rotary embedding on an attention output, as DeepSeek-V4 does before its output projection.

The last ``rope_dim`` channels of each head form interleaved pairs. For each position, ``cos_sin`` holds
``rope_dim / 2`` cosines, then as many sines.
"""

import torch
import triton
import triton.language as tl

from .device import INTERPRETED, gpu_of, release_next_kernel, round_to, wait_for_previous_kernel


@triton.jit
def load_angles(
    positions: tl.tensor,
    cos_sin: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    pair: tl.tensor,
    ROPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Cosines and sines, [token, pair]. A pair outside the rotary part gets the identity."""
    angles = cos_sin + tl.load(positions + token, mask=valid, other=0).to(tl.int64)[:, None] * ROPE
    rotary = ((pair >= 0) & (pair < ROPE // 2))[None, :]
    cos = tl.load(angles + pair[None, :], mask=rotary, other=1.0)
    sin = tl.load(angles + ROPE // 2 + pair[None, :], mask=rotary, other=0.0)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def unrotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 2, 2))
    return round_to(tl.join(even * cos + odd * sin, odd * cos - even * sin).reshape(x.shape), x.dtype)


@triton.jit(do_not_specialize=["count"])
def _inverse_rope(
    o: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)  # one head of one token
    channel = tl.arange(0, WIDTH)[None, :]
    token, valid = vector // HEADS, vector < count
    mask = valid[:, None] & (channel < HEAD)
    wait_for_previous_kernel()
    release_next_kernel()
    x = tl.load(o + (token * token_stride + vector % HEADS * head_stride)[:, None] + channel, mask=mask)
    cos, sin = load_angles(positions, cos_sin, token, valid, tl.arange(0, WIDTH // 2) - (HEAD - ROPE) // 2, ROPE)
    tl.store(out + vector[:, None] * HEAD + channel, unrotate(x, cos, sin), mask=mask)


def check_rope(o: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> None:
    if o.ndim != 3 or o.shape[2] % 2:
        raise ValueError(f"the attention output must be [tokens, heads, an even head size], not {list(o.shape)}")
    if positions.shape != o.shape[:1] or positions.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expected {len(o)} int32 or int64 positions, not {list(positions.shape)} {positions.dtype}")
    if cos_sin.ndim != 2 or cos_sin.shape[1] % 2 or not 0 < cos_sin.shape[1] <= o.shape[2]:
        raise ValueError(
            f"the cosines and sines must be [positions, an even width up to {o.shape[2]}], not {list(cos_sin.shape)}"
        )
    if not o.device == positions.device == cos_sin.device:
        raise ValueError(f"o is on {o.device}, positions on {positions.device} and cos_sin on {cos_sin.device}")


def inverse_rope_reference(o: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """``inverse_rope`` in plain torch, in at least fp32."""
    plain = o.shape[2] - cos_sin.shape[1]
    dtype = torch.promote_types(o.dtype, torch.float32)
    cos, sin = cos_sin[positions, None].to(dtype).chunk(2, dim=2)
    even, odd = o[..., plain::2].to(dtype), o[..., plain + 1 :: 2].to(dtype)
    rotary = torch.stack([even * cos + odd * sin, odd * cos - even * sin], dim=3).flatten(2)
    return torch.cat([o[..., :plain], rotary.to(o.dtype)], dim=2)


def inverse_rope(o: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Return a contiguous, unrotated copy of ``o``, which is [tokens, heads, head size] with any strides."""
    check_rope(o, positions, cos_sin)
    if o.is_cpu and not INTERPRETED:
        return inverse_rope_reference(o, positions, cos_sin)
    o = o if o.stride(2) == 1 else o.contiguous()
    tokens, heads, head = o.shape
    out = torch.empty(o.shape, dtype=o.dtype, device=o.device)
    width = triton.next_power_of_2(head)
    vectors = max(1, 4096 // width)
    _inverse_rope[(triton.cdiv(tokens * heads, vectors),)](
        o, positions.contiguous(), cos_sin.contiguous(), out, tokens * heads, *o.stride()[:2],
        HEADS=heads, HEAD=head, ROPE=cos_sin.shape[1], VECTORS=vectors, WIDTH=width,
        launch_pdl=gpu_of(o.device).has_pdl,
    )  # fmt: skip
    return out
