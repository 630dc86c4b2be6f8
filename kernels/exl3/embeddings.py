"""Quantized embedding tables, which the converter writes with ``--embed_bits``.

``NAME.trellis`` has a row for each token, and ``NAME.signs`` one for each group of 256 channels. A group is an fp16
scale and then a ring of 256 symbols, low bits first. A channel's state is its symbol, with the symbols before it in
the higher bits. The group is ``signs · H (scale · mul1(states))``, where H is the Hadamard matrix of order 256.
"""

import torch
from torch import Tensor

from .format import BLOCK, codebook_values, rotate

GROUP = 256
ROWS_AT_A_TIME = 256  # keeps the temporaries of a table 8192 wide under 100 MiB


def decode_table(trellis: Tensor, signs: Tensor, out: Tensor) -> None:
    """Write the table to ``out`` [tokens, width], computing on the device of ``signs``."""
    device = signs.device
    bits = (trellis.shape[1] // len(signs) - 1) * 16 // GROUP
    values = codebook_values("mul1").to(device)
    first_bit = torch.arange(GROUP, device=device) * bits
    for start in range(0, len(out), ROWS_AT_A_TIME):
        rows = out[start : start + ROWS_AT_A_TIME]
        groups = trellis[start : start + len(rows)].to(device).unflatten(1, (len(signs), -1))
        words = groups[..., 1:].int() & 0xFFFF
        symbols = (words | words.roll(-1, -1) << 16)[..., first_bit // 16] >> first_bit % 16 & (1 << bits) - 1
        states = symbols.clone()
        for shift in range(bits, 16, bits):
            states |= symbols.roll(shift // bits, -1) << shift
        scaled = values[states & 0xFFFF].float() * groups[..., :1].contiguous().view(torch.float16)
        low, high = rotate(scaled).split(BLOCK, -1)
        channels = torch.cat([low + high, low - high], -1) * 0.5**0.5 * signs
        rows.copy_(channels.flatten(1)[:, : out.shape[1]])
