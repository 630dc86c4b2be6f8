"""The quantized heads."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F

from .equalize import Equalizer

if TYPE_CHECKING:  # the engines still run on Python 3.10
    from typing import Self

# A row is padded to a multiple of this many bytes, as TMA and vector loads require.
TMA_ALIGNMENT = 16
# Sums of int8 products stay exact in int32 up to 2**31 / 127**2 terms; the activation kernel holds a row in registers.
MAX_HIDDEN = 32768
# An fp64 temporary of one chunk is 32 MiB. A whole one is 5.7 GiB at 248320 × 3072.
CHUNK_ELEMENTS = 4 * 2**20
# Covers 64 roundings in fp32: in the change of basis, scales and norms, relative to ‖an output's weights‖·‖x‖, and
# in the sum μ·x, relative to Σ|μ∘x|.
FP32_SLACK = 2**-18
# The step, in standard deviations, at which 16 even levels fit a normal distribution best. Rotated rows are near one.
INT4_STEP = 0.3352
TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class QuantizedHead(ABC):
    """A [vocabulary, hidden] weight, in the equalizer's basis, as ``levels() * scales[:, None]``."""

    WEIGHTS_PER_BYTE: ClassVar[int]

    values: torch.Tensor  # int8 [vocabulary, padded / WEIGHTS_PER_BYTE]
    scales: torch.Tensor  # fp32 [vocabulary]
    norms: torch.Tensor  # fp32 [2, vocabulary]: for each output, the norms of its error and of its quantized weights
    hidden: int
    equalizer: Equalizer | None = field(default=None, repr=False)  # without one, the basis is the weight's own

    @classmethod
    def empty_like(cls, weight: torch.Tensor, equalize: bool = True) -> "Self":
        if weight.dim() != 2 or not len(weight) or not 0 < weight.shape[1] <= MAX_HIDDEN:
            raise ValueError(f"the head must be [vocabulary, at most {MAX_HIDDEN}], not {list(weight.shape)}")
        outputs, hidden = weight.shape
        padded = hidden + -hidden % (TMA_ALIGNMENT * cls.WEIGHTS_PER_BYTE)
        return cls(
            weight.new_zeros((outputs, padded // cls.WEIGHTS_PER_BYTE), dtype=torch.int8),
            weight.new_zeros(outputs, dtype=torch.float32),
            weight.new_zeros((2, outputs), dtype=torch.float32),
            hidden,
            Equalizer.empty(hidden, padded, weight.device) if equalize else None,
        )

    @property
    def padded(self) -> int:
        return self.values.shape[1] * self.WEIGHTS_PER_BYTE

    @property
    def nbytes(self) -> int:
        columns = self.equalizer.columns.nbytes if self.equalizer else 0
        return self.values.nbytes + self.scales.nbytes + self.norms.nbytes + columns

    def chunks(self, elements: int = CHUNK_ELEMENTS) -> list[slice]:
        step = max(1, elements // self.hidden)
        return [slice(start, start + step) for start in range(0, len(self.values), step)]

    @torch.inference_mode()
    def set_gain(self, gain: torch.Tensor | None) -> "Self":
        """Equalize for this gain of the final norm, from the next ``fill`` on. None changes nothing."""
        if self.equalizer and gain is not None:
            self.equalizer.set_gain(gain)
        return self

    @torch.no_grad()
    def fill(self, weight: torch.Tensor) -> "Self":
        """Quantize ``weight`` into the tensors that are there, so that captured CUDA graphs see the new values.

        Every byte is written, because memory that an engine woke from sleep is not zeroed.
        """
        if weight.shape != (len(self.values), self.hidden):
            raise ValueError(f"the head is {[len(self.values), self.hidden]}, the new weight {list(weight.shape)}")
        if self.equalizer:
            self.equalizer.fit(weight)
        for outputs in self.chunks():
            rows = weight[outputs].to(self.values.device)
            rows = self.equalizer.weights(rows) if self.equalizer else self.pad(rows)
            self.values[outputs], self.scales[outputs] = self._encode(rows)
            levels, scales = self.levels(outputs), self.scales[outputs]
            self.norms[1, outputs] = levels.norm(dim=1) * scales
            self.norms[0, outputs] = levels.sub_(rows.div_(scales.clamp_min(TINY)[:, None])).norm(dim=1) * scales
        return self

    def pad(self, matrix: torch.Tensor) -> torch.Tensor:
        return F.pad(matrix, (0, self.padded - self.hidden)).to(torch.float32, copy=True)

    @abstractmethod
    def levels(self, outputs: slice = slice(None)) -> torch.Tensor:
        """The integers that the kernels multiply by, as fp32 [outputs, padded]."""

    @abstractmethod
    def _encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values and scales of fp32 [outputs, padded]."""


class Int8Head(QuantizedHead):
    """Symmetric int8, with one scale for each output."""

    WEIGHTS_PER_BYTE = 1

    def levels(self, outputs: slice = slice(None)) -> torch.Tensor:
        return self.values[outputs].float()

    def _encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = torch.linalg.vector_norm(rows, torch.inf, dim=1) / 127
        return (rows / scales.clamp_min(TINY)[:, None]).round_(), scales


class Int4Head(QuantizedHead):
    """The 16 levels −120, −104, … 120, with one scale for each output.

    A level is its signed nibble followed by the bits 1000, so a mask makes it an int8 and there is no zero point.
    The low nibbles hold the first half of a row, and the high ones the second.
    """

    WEIGHTS_PER_BYTE = 2

    def levels(self, outputs: slice = slice(None)) -> torch.Tensor:
        packed = self.values[outputs]
        return (torch.cat([packed << 4, packed & -16], 1) | 8).float()

    def _encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        norms = rows.double().norm(dim=1)  # the squares may not fit fp32
        steps = (norms * (INT4_STEP / self.padded**0.5)).float()
        low, high = (rows / steps.clamp_min(TINY)[:, None]).floor_().clamp_(-8, 7).to(torch.int8).chunk(2, 1)
        return (low & 15) | (high << 4), steps / 16


def quantize(weight: torch.Tensor, gain: torch.Tensor | None = None, equalize: bool = True) -> Int8Head:
    """The int8 head of ``weight``. ``gain``, that of the model's final norm, makes it a little more accurate."""
    return Int8Head.empty_like(weight, equalize).set_gain(gain).fill(weight)
