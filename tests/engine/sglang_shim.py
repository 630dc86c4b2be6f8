"""Lets SGLang's server run on a CPU without its compiled kernels, and start in a second. Import it before SGLang.

Every name in ``sgl_kernel`` imports, and raises if it is called, so SGLang computes with its own torch code.
Where it has none, ``sglang_operators`` steps in.
"""

import importlib.abc
import importlib.util
import multiprocessing
import os
import sys
import types

import sglang_operators
import torch

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")


class Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is a compiled kernel, which these tests do not have")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
sglang_operators.install()

# This torch is built for CUDA, so SGLang finds NCCL, takes CUDA for the device, and pins memory.
GroupCoordinator = importlib.import_module("sglang.srt.distributed.parallel_state").GroupCoordinator
make_group, make_tensor = GroupCoordinator.__init__, torch.tensor
GroupCoordinator.__init__ = lambda self, **options: make_group(self, **options | {"use_pynccl": False})
torch.tensor = lambda *args, pin_memory=False, **options: make_tensor(*args, **options)
torch.get_device_module = lambda device=None: torch.cpu

# On a CPU, SGLang pads heads and MLPs so that they divide among its ranks. Divide them as on GPUs.
padding = importlib.import_module("sglang.srt.configs.update_config")
pad_config = padding.adjust_config_with_unaligned_cpu_tp
padding.adjust_config_with_unaligned_cpu_tp = lambda model, load, ranks: pad_config(model, load, 1)

# SGLang spawns its scheduler and detokenizer, each of which would import everything again, without this file.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *args, **kwargs: None
