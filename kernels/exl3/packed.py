"""EXL3 weights as the kernels take them."""

from typing import NamedTuple

from torch import Tensor

from .format import TILE


class Run(NamedTuple):
    """Consecutive outputs that share a bit rate and a codebook, so that one launch computes them."""

    trellis: Tensor  # int16 [experts held, K/16, outputs/16, 16·bits]
    codebook: str
    column: int = 0  # its first output
    places: Tensor | None = None  # int32: each expert's index in ``trellis``, or −1; None if it holds them all

    @property
    def outputs(self) -> int:
        return self.trellis.shape[2] * TILE

    @property
    def aligned_trellis(self) -> Tensor:
        """For the kernels that load 16 bytes at a time."""
        if self.trellis.data_ptr() % 16:
            raise ValueError("the trellis must start at a multiple of 16 bytes")
        return self.trellis


class Shape(NamedTuple):
    """What the choice of a launch configuration knows about a weight."""

    inputs: int
    runs: tuple[tuple[int, int, str], ...]  # outputs, 16·bits and codebook
    outputs: int
    experts: int = 1


class Packed(NamedTuple):
    """The *members* of a fused layer, such as q, k and v, side by side, for one or more experts.

    A dense layer is one expert. All sizes are multiples of 128.
    """

    runs: tuple[Run, ...]
    suh: Tensor  # fp16 [experts, members, K]
    svh: Tensor  # fp16 [experts, N]
    starts: tuple[int, ...] = (0,)  # each member's first output
    bias: Tensor | None = None  # [experts, N]; only routed experts take it from here

    @classmethod
    def single(cls, trellis: Tensor, suh: Tensor, svh: Tensor, codebook: str) -> "Packed":
        """One layer, from its tensors as a checkpoint stores them."""
        return cls((Run(trellis[None], codebook),), suh[None, None], svh[None])

    @property
    def inputs(self) -> int:
        return self.suh.shape[2]

    @property
    def outputs(self) -> int:
        return self.svh.shape[1]

    @property
    def shape(self) -> Shape:
        experts, outputs = self.svh.shape
        runs = [((size := run.trellis.shape)[2] * TILE, size[3], run.codebook) for run in self.runs]
        return Shape(self.suh.shape[2], tuple(runs), outputs, experts)

    def member(self, index: int, expert: int = 0) -> tuple[Tensor, Tensor, Tensor, str]:
        """Views of one member's trellis, suh and svh, and its codebook."""
        start, stop = (*self.starts, self.outputs)[index : index + 2]
        for run in self.runs:
            if run.column <= start < run.column + run.outputs:
                place = expert if run.places is None else int(run.places[expert])
                if place >= 0:
                    trellis = run.trellis[place, :, (start - run.column) // TILE : (stop - run.column) // TILE]
                    return trellis, self.suh[expert, index], self.svh[expert, start:stop], run.codebook
        raise IndexError(f"no run holds member {index} of expert {expert}")
