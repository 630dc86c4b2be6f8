"""A block-FP8 product, which may be grouped and follow an inverse RoPE."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import block_fp8
from ..block_fp8 import heuristics, tma
from ..device import Gpu, assuming
from ..launch_config import LaunchConfig, Plan
from .layer import Inputs, Layer, powers_of_two, steps

HEAD, ROPE, POSITIONS = 512, 64, 256  # DeepSeek-V4's head size and rotary channels

Weights = tuple[Tensor, Tensor]


class BlockFp8(Layer):
    syntax = "fp8:[GROUPSx]INPUTSxOUTPUTS:BLOCKxBLOCK:e8m0|fp32[:rope]"
    pattern = (
        r"fp8:(?:(?P<groups>[1-9]\d*)x)?(?P<k>[1-9]\d*)x(?P<n>[1-9]\d*)"
        r":(?P<block>[1-9]\d*x[1-9]\d*):(?P<scales>e8m0|fp32)(?P<rope>:rope)?"
    )
    checked_rows = (1, 13, 50, 300)

    def __init__(self, groups: str | None, k: str, n: str, block: str, scales: str, rope: str | None) -> None:
        self.groups, self.k, self.n, self.e8m0, self.rope = (
            int(groups or 1),
            int(k),
            int(n),
            scales == "e8m0",
            bool(rope),
        )
        block_n, block_k = map(int, block.split("x"))
        self.block = block_n, block_k
        if self.rope and self.k % HEAD:
            raise ValueError(f"with :rope the inputs are whole heads of {HEAD}")
        weight, scale = self.weights("meta")
        block_fp8.check_weight(weight, scale, self.block)
        self.name = heuristics.layer_name(self.groups, self.n, self.k, self.block, self.e8m0, self.rope)
        self.nbytes = weight.nbytes + scale.nbytes
        self.sizes = powers_of_two(1, heuristics.MAX_FUSED_ROPE_ROWS if self.rope else 256)

    def weights(self, device: str) -> Weights:
        outputs = self.groups * self.n
        values = (torch.randn(outputs, self.k, device=device) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        blocks = -(-outputs // self.block[0]), -(-self.k // self.block[1])
        if self.e8m0:
            return values, torch.randint(114, 118, blocks, dtype=torch.uint8, device=device)
        return values, (torch.rand(blocks, device=device) + 0.25) / 4096

    def inputs(self, rows: int, device: str) -> Inputs:
        x = torch.randn(rows, self.groups, self.k, device=device).bfloat16()
        if not self.rope:
            return (x,)
        angles = torch.rand(POSITIONS, ROPE // 2, device=device) * 2 * torch.pi
        positions = torch.randint(POSITIONS, (rows,), device=device)
        return x.view(rows, -1, HEAD), positions, torch.cat([angles.cos(), angles.sin()], 1)

    def run(self, weights: Weights, inputs: Inputs, mode: str = "") -> Tensor:
        if self.rope:
            return block_fp8.unrotate_matmul(inputs[0], inputs[1], inputs[2], *weights, self.block)
        return block_fp8.matmul(inputs[0], *weights, self.block)

    def expected(self, weights: Weights, inputs: Inputs) -> Tensor:
        """Written apart from the kernels' own references, which are what runs on a CPU."""
        (values, scale), x = weights, inputs[0].float()
        if self.rope:
            turn = torch.complex(*inputs[2][inputs[1], None].chunk(2, 2)).conj()
            pairs = torch.complex(x[..., -ROPE::2], x[..., 1 - ROPE :: 2]) * turn
            x = torch.cat([x[..., :-ROPE], torch.stack([pairs.real, pairs.imag], 3).flatten(2)], 2)
        factors = torch.exp2(scale.float() - 127) if self.e8m0 else scale
        n, k = (
            torch.arange(size, device=x.device) // side for size, side in zip(values.shape, self.block, strict=True)
        )
        dense = (values.float() * factors[n][:, k]).view(self.groups, self.n, self.k)
        return (x.view(-1, self.groups, self.k).transpose(0, 1) @ dense.mT).transpose(0, 1)

    def products(self, rows: int) -> list[tuple[int, int, int, int]]:
        return [(self.groups, rows, self.k, self.n)]

    def _supports_tma(self, config: LaunchConfig, gpu: Gpu) -> bool:
        with assuming(gpu):
            return tma.supports(self.inputs(1, "meta")[0], *self.weights("meta"), self.block, config)

    def starts(self, rows: int, gpu: Gpu) -> list[Plan]:
        size = gpu.multiprocessors
        stream_k = heuristics.stream_k_config(rows, self.groups, self.n, self.k, self.block[1], self.rope, size)
        if self.rope:
            return [(stream_k,)]
        with assuming(gpu):
            default = block_fp8.choose_config(self.inputs(rows, "meta")[0], *self.weights("meta"), self.block)
        plans: list[Plan] = [(default,) if default else (), (stream_k,)]
        with_tma = heuristics.tma_config(rows, self.groups * self.n, self.k, size, self.block[1])
        if gpu.has_tma and rows > 16 and self._supports_tma(with_tma, gpu):
            plans.append((with_tma,))
        return [*plans, ()] if rows >= 32 else plans

    def variations(self, config: LaunchConfig, rows: int, gpu: Gpu, product: int) -> Iterator[LaunchConfig]:
        share, whole = config.steps_per_program, -(-self.k // config.block_k)
        shares = {-(-whole // parts) for parts in (1, 2, 3, 4, 6, 8, 12, 16)}
        if config.tma:
            block_m = powers_of_two(32, max(32, min(rows, 128)))
            near = steps(config, steps_per_program=shares, num_stages=range(2, 7), block_m=block_m, block_n=(64, 128))
            yield from (other for other in near if self._supports_tma(other, gpu))
            return

        # The steps of all tiles, shared among 1 to 8 programs for each multiprocessor, or whole parts of a tile.
        total = whole * self.groups * -(-self.n // config.block_n) * -(-rows // config.block_m)
        waves = {-(-total // (programs * gpu.multiprocessors)) for programs in (1, 2, 3, 4, 6, 8)}
        for choices in (waves, shares):  # the kernel that adds the partial sums is unrolled over a tile's programs
            yield from steps(config, steps_per_program=[choice for choice in choices if 32 * choice >= whole])
        yield from steps(config, num_stages=range(2, 7))
        for other in steps(config, block_n=(32, 64, 128)):  # with as many programs as before
            yield other._replace(steps_per_program=max(1, share * config.block_n // other.block_n))
        slice_k = config.block_k // config.k_slices
        for other in steps(config, k_slices=(1, 2, 4, 8)):
            block_k = slice_k * other.k_slices
            if ROPE <= block_k <= HEAD:
                yield other._replace(block_k=block_k, steps_per_program=max(1, share * config.block_k // block_k))
        yield from steps(config, block_m=powers_of_two(8, max(8, min(rows, 64))), num_warps=(4, 8))
        if config.max_registers:
            yield config._replace(max_registers=None)
