"""What a launch needs to know of its GPU, and how it overlaps the launch before it."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Traits(NamedTuple):
    multiprocessors: int
    overlaps_launches: bool  # has programmatic dependent launch
    hopper: bool = False


@cache
def traits(device: torch.device) -> Traits:
    if device.type != "cuda":  # the interpreter, or compiling without a GPU
        return Traits(132, False)
    properties = torch.cuda.get_device_properties(device)
    return Traits(properties.multi_processor_count, properties.major >= 9, properties.major == 9)


@triton.jit
def follow_previous_kernel() -> None:
    """Wait for the previous kernel's results, and let the next one's launch overlap this one: 1 µs a launch."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
