"""Random block-scaled FP8 weights, and peers that may be absent, for the DeepSeek-V4 benchmarks."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Weight(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor
    block: tuple[int, int]


def random_weight(n: int, k: int, block: tuple[int, int]) -> Weight:
    values = (torch.randn(n, k, device="cuda") * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    exponents = torch.randint(114, 118, (n // block[0], k // block[1]), dtype=torch.uint8, device="cuda")
    return Weight(values, exponents.view(torch.float8_e8m0fnu), block)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def try_peer(name: str, load: Callable[[], T]) -> T | None:
    try:
        return load()
    except Exception as error:  # no vLLM, another GPU, or a build that this driver cannot load
        print(f"{name} does not load here: {type(error).__name__}: {str(error)[:300]}")
        return None
