"""Triton's own dispatch with no compiler and no GPU, for functions that ``call_offline`` runs."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from forkq_kernels import launcher


class Uncompiled(triton.compiler.CompiledKernel):
    """Stands in for what the compiler returns, which would take seconds each. Launching it is Triton's own code."""

    made = itertools.count()

    def __init__(self, source, target, options, **_):
        self.src, self.name, self.hash = source, source.name, next(self.made)
        self.metadata = SimpleNamespace(hash=self.hash, shared=0, num_warps=4, warp_size=32, target=target)
        self.kernel = self.packed_metadata = self.metadata_group = self.module = self.function = self._run = None


def on_absent_gpu(function):
    """CPU tensors then take the GPU's path."""
    function = mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True)(function)
    return mock.patch.object(triton.compiler, "compile", Uncompiled)(function)


def remembered_and_dispatched(gpu, work):
    """What ``work`` launches with the launcher's memory, and with Triton's own dispatch for each launch."""

    def record():
        gpu.launches = []
        work()
        return [[describe(argument) for argument in launch] for launch in gpu.launches]

    def describe(argument):
        if isinstance(argument, torch.Tensor):
            return argument.dtype, argument.shape, argument.stride(), argument.storage_offset()
        return argument if isinstance(argument, int | float | str | tuple | None) else type(argument).__name__

    record()
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("Triton dispatched again")):
        remembered = record()
    with mock.patch.object(launcher, "_compiled", mock.MagicMock(**{"get.return_value": None})):
        return remembered, record()
