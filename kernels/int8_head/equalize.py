"""A change of basis that leaves the logits as they are, and makes the weight easier to quantize.

With μ the mean row, s a scale for each column and H a block-diagonal Hadamard matrix with blocks of n,

    w·x = μ·x + H(s∘(w − μ)) · H(x / (n·s)).

Only the last two factors are quantized. What all rows share often dwarfs what tells them apart, hence μ. The scales
spend precision on the columns where the activations are large, and H spreads outliers over their block.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

MAX_ROTATION = 64
# The statistics come from evenly spaced rows, of about this many weights in all. Any μ and s give the same logits.
SAMPLE_ELEMENTS = 8 * 2**20
# How far a column's gain or spread may count as lying from the median one.
MAX_RATIO = 64


@dataclass(frozen=True)
class Equalizer:
    columns: torch.Tensor  # fp32 [2, hidden, padded]: μ, and 1 / (n·s)
    gain: torch.Tensor  # fp32 [hidden], relative to its median. It is on the CPU, where it outlasts an engine's sleep

    @classmethod
    def empty(cls, hidden: int, padded: int, device: torch.device) -> "Equalizer":
        return cls(
            torch.zeros((2, padded), dtype=torch.float32, device=device),
            torch.ones(hidden, dtype=torch.float32, device="cpu"),
        )

    @property
    def rotation(self) -> int:
        """The size of H's blocks: a power of two that divides the padded width."""
        padded = self.columns.shape[1]
        return min(padded & -padded, MAX_ROTATION)

    def set_gain(self, gain: torch.Tensor) -> None:
        """Take the final norm's gain as the size of each column's activations, from the next ``fit`` on."""
        if gain.shape != self.gain.shape:
            raise ValueError(f"the final norm's gain must be {list(self.gain.shape)}, not {list(gain.shape)}")
        # A small gain does not promise small activations: the norm may have a bias, or a large input there.
        self.gain.copy_(_relative(gain.detach().float().abs().cpu()).clamp(min=1))

    def fit(self, weight: torch.Tensor) -> None:
        sample = weight[:: max(1, weight.numel() // SAMPLE_ELEMENTS)].to(self.columns.device)
        # A huge or undefined row would reach every logit through μ.
        sizes = sample.abs().amax(1, keepdim=True)
        sample = sample.where(sizes / MAX_RATIO <= sizes.nanmedian(), 0)
        # Transposed, since CUDA takes several times the sample's size in scratch memory to reduce its columns.
        variance, mean = torch.var_mean(sample.T.contiguous().float(), dim=1, correction=0)
        scales = (self.gain.to(mean.device) / _relative(variance.sqrt())).sqrt()
        hidden = len(mean)
        self.columns[0, :hidden], self.columns[0, hidden:] = mean, 0
        self.columns[1, :hidden], self.columns[1, hidden:] = 1 / (self.rotation * scales), 1

    def weights(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows of the weight in the new basis, in fp32."""
        mean, inverse = self.columns.double()
        return self._rotate(self._widen(rows).sub_(mean).div_(inverse * self.rotation))

    def activations(self, x: torch.Tensor) -> torch.Tensor:
        """``x`` in the new basis, in fp32."""
        return self._rotate(self._widen(x).mul_(self.columns[1]))

    def offset_terms(self, x: torch.Tensor) -> torch.Tensor:
        """The terms of μ·x, in fp64."""
        return self._widen(x).mul_(self.columns[0])

    def _widen(self, matrix: torch.Tensor) -> torch.Tensor:
        """A padded copy in fp64, where no setting of torch lowers the precision of a matrix product."""
        return F.pad(matrix, (0, self.columns.shape[1] - matrix.shape[1])).to(torch.float64, copy=True)

    def _rotate(self, matrix: torch.Tensor) -> torch.Tensor:
        hadamard = pair = matrix.new_tensor([[1, 1], [1, -1]])
        while len(hadamard) < self.rotation:
            hadamard = torch.kron(pair, hadamard)
        return (matrix.reshape(-1, self.rotation) @ hadamard).view(matrix.shape).float()


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    """Each size over the median one. The result is positive and finite, whatever a checkpoint holds."""
    return (sizes / sizes.nanmedian()).nan_to_num(1).clamp(1 / MAX_RATIO, MAX_RATIO)
