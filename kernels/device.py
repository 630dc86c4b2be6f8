"""What the kernels know about the GPU, and how they use programmatic dependent launch (PDL)."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from . import tuning

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Gluon is experimental, and changes between releases. Under any other, the plain Triton kernels serve.
KNOWN_GLUON = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90; 0 for Triton's interpreter and for GPUs of other makers
    multiprocessors: int
    table: tuning.Table = tuning.Table()

    @property
    def has_ptx(self) -> bool:
        return self.arch > 0

    @property
    def has_pdl(self) -> bool:
        return self.arch >= 90

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90

    @property
    def is_hopper(self) -> bool:
        """Only Hopper has ``wgmma``, the warp-group matrix instructions."""
        return self.arch == 90

    @property
    def has_gluon(self) -> bool:
        """Whether the kernels that drive ``wgmma`` through Gluon serve. The interpreter cannot run them."""
        return self.is_hopper and KNOWN_GLUON and not INTERPRETED.value


_ASSUMED: ContextVar[Gpu | None] = ContextVar("assumed_gpu", default=None)


@contextmanager
def assuming(gpu: Gpu) -> Iterator[None]:
    """Make ``gpu_of`` return this, for instance to try another tuning table."""
    token = _ASSUMED.set(gpu)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU that a kernel on tensors of ``device`` is compiled for."""
    if assumed := _ASSUMED.get():
        return assumed
    if INTERPRETED:  # it runs programs one after another, so few are fastest
        return Gpu(0, 2)
    if device.type != "cuda":  # compiling offline, for a GPU of an H200's size
        return Gpu(triton.runtime.driver.active.get_current_target().arch, 132)
    return _query(device)


def name_of(device: torch.device) -> str:
    """What a tuning table is filed under. GPUs of one name differ in size, as do the slices of one GPU."""
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.multi_processor_count} SMs"


@cache
def _query(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    arch = 0 if torch.version.hip else 10 * properties.major + properties.minor
    return Gpu(arch, properties.multi_processor_count, tuning.load(name_of(device)))


@triton.jit
def wait_for_previous_kernel() -> None:
    """Wait until the previous kernel's results are visible.

    A kernel launched with ``launch_pdl`` may start before the previous one ends. It may read only weights, and write
    nothing, until it has called this.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release_next_kernel() -> None:
    """Let the next kernel start, if it is launched with ``launch_pdl``. That hides its launch latency."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def round_to(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest ``dtype``, also in the interpreter, which would truncate to bf16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True)
        value = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return value.to(dtype)
