"""What the kernels need to know about the GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton


class Target(NamedTuple):
    arch: int  # 90 for sm_90; 0 for Triton's interpreter and for GPUs that take no PTX
    processors: int

    @property
    def chained(self) -> dict[str, Any]:
        """Launch options that let a kernel start while the one before it ends (programmatic dependent launch)."""
        return {"CHAINED": True, "launch_pdl": True} if self.arch >= 90 else {"CHAINED": False}


def target_of(device: torch.device) -> Target:
    if triton.knobs.runtime.interpret:
        return Target(0, 2)
    if device.type != "cuda":  # compiling without a GPU
        return Target(triton.runtime.driver.active.get_current_target().arch, 132)
    return _gpu(device)


@cache
def _gpu(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    return Target(0 if torch.version.hip else 10 * gpu.major + gpu.minor, gpu.multi_processor_count)
