"""Compile Triton kernels for named GPUs on a machine that has none.

    def launches(arch):  # at module level: a child process imports the test file and calls it
        my_wrapper(torch.empty(...), ...)

    for kernel in compile_launches(launches):
        assert kernel.shared <= SHARED_LIMIT[kernel.arch] and not kernel.spilled

The child runs without the interpreter. There every launch compiles for ``arch``, specialised on its real
arguments, and runs nothing; so the wrapper's own choice of block sizes is what gets compiled.
"""

import inspect
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

from bench.absent_gpu import AbsentGpu
from tests.kernels.machine_code import disassemble, wgmma_races

ROOT = Path(__file__).parents[2]
SHARED_LIMIT = {
    80: 163 * 1024,
    86: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
    120: 99 * 1024,
    121: 99 * 1024,
}


class Compiled(NamedTuple):
    name: str
    arch: int
    shared: int  # bytes of shared memory
    registers: int  # per thread
    spilled: int  # bytes of stack per thread
    ptx: str
    sass: str


def in_child(mode, function, archs):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT / "tools"), str(ROOT)]))
    env["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.NamedTemporaryFile() as result:
        arguments = [mode, inspect.getfile(function), function.__name__, result.name, *map(str, archs)]
        child = subprocess.run([sys.executable, "-P", __file__, *arguments], env=env, capture_output=True, text=True)
        assert child.returncode == 0, child.stdout + child.stderr
        return pickle.load(result)


def call_offline(function, archs):
    """What ``function(gpu)`` returns for each architecture, where ``gpu`` is Triton's driver, an ``AbsentGpu``."""
    return in_child("call", function, archs)


def compile_launches(function, archs=(80, 90, 120, 121)):
    """Call ``function(arch)`` for each architecture, and return every distinct kernel that it launches."""
    kernels = [Compiled(*fields) for fields in in_child("compile", function, archs)]
    assert {kernel.arch for kernel in kernels} == set(archs), f"{function.__name__} launched no kernel"
    for kernel in kernels:
        assert not wgmma_races(kernel.sass), kernel[:5]
    return kernels


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = disassemble(file.name)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    meta = kernel.metadata
    return kernel.name, meta.target.arch, meta.shared, registers, stack, kernel.asm["ptx"], sass


def main(mode, path, name, result, *archs):
    gpu, kernels, run = AbsentGpu(), {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        return kernels.setdefault(kernel.hash, kernel)

    triton.runtime.driver.set_active(gpu)
    if mode == "compile":
        triton.JITFunction.run = compile_only
    namespace, values = runpy.run_path(path), []
    for arch in map(int, archs):
        gpu.arch = arch
        values.append(namespace[name](arch if mode == "compile" else gpu))
    Path(result).write_bytes(pickle.dumps(list(map(describe, kernels.values())) if mode == "compile" else values))


if __name__ == "__main__":
    main(*sys.argv[1:])
