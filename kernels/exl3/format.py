"""The EXL3 format in plain torch: the reference for every kernel here, and what runs on a CPU.

A layer with K inputs and N outputs is ``y = ((((x·suh) H) Q) H)·svh``. H is the block-diagonal Hadamard matrix of
order 128. Q is stored as 16 × 16 tiles, each a ring of bits in which every weight is a 16-bit window, its *state*;
a *codebook* hashes a state to an fp16 value.
"""

from functools import cache

import torch
from torch import Tensor

TILE = 16
BLOCK = 128  # order of the Hadamard matrix: sizes are padded to it, and shards cut at it
CODEBOOKS = ("3inst", "mcg", "mul1")
MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}  # a matrix's marker is named for its codebook, and holds this


class Exl3Error(ValueError):
    """An EXL3 tensor or checkpoint cannot be used."""


def rates(codebook: str) -> tuple[float, ...]:
    """The bits per weight that a codebook comes in."""
    if codebook not in CODEBOOKS:
        raise Exl3Error(f"unknown EXL3 codebook {codebook!r}; the codebooks are {', '.join(CODEBOOKS)}")
    return (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8) if codebook == "mul1" else (1, 2, 3, 4, 5, 6, 7, 8)


def rate_of(shape: tuple[int, ...], codebook: str, name: str = "trellis") -> float:
    """Bits per weight of a trellis of this shape."""
    if len(shape) != 3:
        raise Exl3Error(f"{name} has shape {list(shape)}; a trellis is [inputs / 16, outputs / 16, 16 × bits]")
    bits = shape[-1] / TILE
    if bits not in rates(codebook):
        raise Exl3Error(
            f"{name} has shape {list(shape)}, which means {bits:g} bits per weight; "
            f"the {codebook} codebook comes in {', '.join(map(str, rates(codebook)))}"
        )
    return bits


def decode(trellis: Tensor, codebook: str) -> Tensor:
    """Q, fp16 [K, N], from an int16 trellis [K/16, N/16, 16·bits]."""
    rate_of(tuple(trellis.shape), codebook)
    if trellis.dtype != torch.int16:
        raise Exl3Error(f"a trellis is int16, not {trellis.dtype}")
    input_tiles, output_tiles, halves = trellis.shape
    end = (_states_by_position().to(trellis.device) + 1) * halves // TILE
    word, shift = (end - 1) // 32, -end % 32
    values = codebook_values(codebook).to(trellis.device)
    q = torch.empty(input_tiles, TILE, output_tiles, TILE, dtype=torch.float16, device=trellis.device)
    step = max(1, 4096 // max(1, output_tiles))  # keeps the int64 temporaries at 8 MiB each
    for first in range(0, input_tiles, step):
        words = trellis[first : first + step].contiguous().view(torch.int32).long() & 0xFFFFFFFF
        windows = words.roll(1, -1) << 32 | words
        states = windows[..., word] >> shift & 0xFFFF
        q[first : first + step] = values[states].unflatten(-1, (TILE, TILE)).transpose(1, 2)
    return q.view(input_tiles * TILE, output_tiles * TILE)


def rotate(x: Tensor) -> Tensor:
    """``x H`` along the last axis, in fp32."""
    return (x.float().reshape(-1, BLOCK) @ _hadamard().to(x.device)).view(x.shape)


def reconstruct(trellis: Tensor, suh: Tensor, svh: Tensor, codebook: str) -> Tensor:
    """The fp32 weight [N, K] that ``torch.nn.functional.linear`` would take."""
    return rotate((rotate(decode(trellis, codebook)) * svh).T) * suh


def unpack_signs(bits: Tensor) -> Tensor:
    """``suh`` or ``svh`` from the ``su`` or ``sv`` of old files: int16 bit fields, low bit first, set for −1."""
    negative = bits.int()[:, None] >> torch.arange(16, device=bits.device) & 1
    return torch.where(negative.bool(), -1, 1).flatten().half()


@cache
def _states_by_position() -> Tensor:
    """Which state of a tile lies at each (input, output), input first."""
    k, n = torch.arange(TILE, device="cpu")[:, None], torch.arange(TILE, device="cpu")
    return (32 * (n % 8) + 8 * (k % 8 // 2) + 4 * (n // 8) + 2 * (k // 8) + k % 2).flatten()


@cache
def codebook_values(name: str) -> Tensor:
    """The value of each of the 65,536 states."""
    state = torch.arange(1 << 16, device="cpu")
    if name == "mul1":
        mixed = state * MULTIPLIERS[name]
        total = sum((mixed >> shift & 0xFF for shift in (0, 8, 16, 24)), torch.tensor(1024, device="cpu"))
        scale, offset = _as_fp16(torch.tensor([0x1EEE, 0xC931], device="cpu")).double()
        return total.mul(scale).add(offset).half()
    mixed = state * MULTIPLIERS[name] if name == "mcg" else state * 89226354 + 64248484
    mixed = mixed & 0x8FFF8FFF ^ 0x3B603B60
    return _as_fp16(mixed & 0xFFFF) + _as_fp16(mixed >> 16)


def _as_fp16(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16)


@cache
def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < BLOCK:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix.div(BLOCK**0.5)
