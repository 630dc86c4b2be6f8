"""Launch a Triton kernel in less host time than ``kernel[grid](...)``, or only compile it.

On every launch Triton binds and specializes each argument to find the compiled kernel. Here it does that once, and the
answer is remembered under a key that is finer than Triton's: each tensor's type and alignment, and every other value.
"""

from typing import Any

from torch import Tensor
from triton.runtime import driver

from .device import INTERPRETED

_compiled: dict[tuple[object, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Tensor | None, ...],
    counts: tuple[object, ...],
    scalars: tuple[object, ...],
    **options: object,
) -> None:
    """The kernel's parameters are ``tensors``, then ``counts``, then ``scalars``.

    ``counts`` change from batch to batch. They must be below 2³¹, and listed in the kernel's ``do_not_specialize``.
    A TMA descriptor, or the aligned matrix that stands in for one, may be among them if ``scalars`` determine its type
    and tile. If the last of ``tensors`` is a meta tensor, the kernel is compiled and loaded but not run.
    """
    if INTERPRETED.value:
        kernel[grid](*tensors, *counts, *scalars, **options)
        return
    if (last := tensors[-1]) is not None and last.is_meta:
        kernel.warmup(*tensors, *counts, *scalars, grid=grid, **options)[grid]  # indexing loads it
        return
    active = driver.active
    device = active.get_current_device()
    kinds = [None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors]
    key = (kernel.fn, device, scalars, *kinds, *options.items())
    if (compiled := _compiled.get(key)) is None:
        _compiled[key] = kernel[grid](*tensors, *counts, *scalars, **options)
    else:
        compiled[grid](*tensors, *counts, *scalars, stream=active.get_current_stream(device))
