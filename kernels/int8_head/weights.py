"""The quantized head."""

from dataclasses import dataclass

import torch

# The hidden dimension is padded with zeros to a multiple of this many bytes, as TMA requires.
TMA_ALIGNMENT = 16
# Sums of int8 products stay exact in int32 up to 2**31 / 127**2 terms; the activation kernel holds a row in registers.
MAX_HIDDEN = 32768
# The fp32 temporary of one chunk is 64 MiB. A whole one is 2.8 GiB at 248320 × 3072.
CHUNK_ELEMENTS = 16 * 2**20
# Covers the handful of fp32 roundings in the scales and norms, relative to ‖an output's weights‖·‖x‖.
FP32_SLACK = 2**-20


@dataclass(frozen=True)
class Int8Head:
    """A [vocabulary, hidden] weight as ``values * scales[:, None]``."""

    values: torch.Tensor  # int8 [vocabulary, hidden, padded]
    scales: torch.Tensor  # fp32 [vocabulary]
    norms: torch.Tensor  # fp32 [2, vocabulary]: for each output, the norms of its error and of its quantized weights
    hidden: int

    @classmethod
    def empty_like(cls, weight: torch.Tensor) -> "Int8Head":
        if weight.dim() != 2 or not 0 < weight.shape[1] <= MAX_HIDDEN:
            raise ValueError(f"the head must be [vocabulary, at most {MAX_HIDDEN}], not {list(weight.shape)}")
        outputs, hidden = weight.shape
        return cls(
            weight.new_zeros((outputs, hidden + -hidden % TMA_ALIGNMENT), dtype=torch.int8),
            weight.new_zeros(outputs, dtype=torch.float32),
            weight.new_zeros((2, outputs), dtype=torch.float32),
            hidden,
        )

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.norms.nbytes

    def chunks(self, elements: int = CHUNK_ELEMENTS) -> list[slice]:
        step = max(1, elements // self.hidden)
        return [slice(start, start + step) for start in range(0, len(self.values), step)]

    @torch.no_grad()
    def fill(self, weight: torch.Tensor) -> "Int8Head":
        """Quantize ``weight`` into the tensors that are there, so that captured CUDA graphs see the new values."""
        if weight.shape != (len(self.values), self.hidden):
            raise ValueError(f"the head is {[len(self.values), self.hidden]}, the new weight {list(weight.shape)}")
        for outputs in self.chunks():
            chunk = weight[outputs].to(self.values.device)
            scales = torch.linalg.vector_norm(chunk, torch.inf, dim=1, keepdim=True).float() / 127
            steps = chunk / scales.clamp_min(torch.finfo(torch.float32).tiny)
            rounded = steps.round()
            self.values[outputs, : self.hidden] = rounded
            self.scales[outputs] = scales[:, 0]
            self.norms[0, outputs] = steps.sub_(rounded).norm(dim=1) * scales[:, 0]
            self.norms[1, outputs] = rounded.norm(dim=1) * scales[:, 0]
            del chunk, steps, rounded
        self.values[:, self.hidden :] = 0  # memory that an engine woke from sleep is not zeroed
        return self


def quantize(weight: torch.Tensor) -> Int8Head:
    """Symmetric int8 with one fp32 scale for each output."""
    return Int8Head.empty_like(weight).fill(weight)
