"""The launch configuration of a matrix product.

Each family's ``heuristics`` module takes one from the GPU's tuning table, or else chooses one from the shape, and its
kernels only read it. Nothing is autotuned at run time, so any call can be captured in a CUDA graph.
"""

from typing import NamedTuple


class LaunchConfig(NamedTuple):
    """A program computes a tile of ``block_m`` rows and ``block_n`` outputs, taking ``block_k`` inputs in each step."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    tma: bool = False  # load the operands through TMA descriptors, not through pointers
    gluon: bool = False  # take the family's ``wgmma`` kernel; block FP8 chooses it by the scales

    # Block FP8
    steps_per_program: int = 0
    k_slices: int = 1  # a step's inputs form this many slices, each within one scale block
    max_registers: int | None = None

    # EXL3
    split_k: int = 1  # programs that share a tile's steps; the next kernel adds their partial sums
    fragment_width: int = 4  # see trellis.operand_order
    split_halves: bool = False  # see trellis.decode_strips
    integer: bool = False  # multiply mul1's hashes without decoding them; see integer_gemm
    k_warps: int = 0  # warps that take turns along the inputs; any but 0 selects decode_gemm
    pdl: bool = False  # start while the previous kernel runs, which may spread the programs unevenly over the GPU

    def settings(self) -> dict[str, object]:
        """The fields that are not at their defaults."""
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if (name, value) not in defaults.items()}


# A configuration for each product of a layer. An empty plan dequantizes the weight for cuBLAS.
Plan = tuple[LaunchConfig, ...]
