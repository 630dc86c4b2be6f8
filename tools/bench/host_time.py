"""The host's time for one call, up to the driver's launches: ``python -m bench.host_time``. It needs no GPU.

The kernels are compiled for sm_90, the tensors are on the CPU, and a launch does nothing.
"""

import argparse
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import triton

from forkq_kernels import int8_head
from forkq_kernels.device import INTERPRETED
from forkq_kernels.exl3.serving import linear, routed_experts

from .absent_gpu import AbsentGpu
from .exl3_weights import random_packed
from .timing import print_table

CALLS = 200


def host_us(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=30)) * 1e6 / CALLS


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if INTERPRETED.value:
        sys.exit("This benchmark times the launches of compiled kernels. Unset TRITON_INTERPRET.")
    gpu = AbsentGpu()
    gpu.arch = 90
    triton.runtime.driver.set_active(gpu)
    x = torch.empty(8, 512, dtype=torch.bfloat16)  # small, since the CPU's allocator is slow for large tensors
    dense = random_packed(512, [256, 128, 128], 4, "mul1")
    experts = random_packed(512, [128, 128], 2, "mcg", 16), random_packed(128, [512], 2, "mcg", 16)
    routing = torch.empty(8, 6, dtype=torch.int32), torch.empty(8, 6)
    calls = {
        "A dense EXL3 layer, 1 row": partial(linear, x[:1], dense),
        "A layer of EXL3 experts, 8 tokens": partial(routed_experts, x[:8], *experts, *routing),
    }
    weight = torch.empty(2048, 512, dtype=torch.bfloat16)
    for mode in int8_head.MODES:
        head = int8_head.empty_for(mode, weight)
        calls[f"The head under {mode}, 1 row"] = partial(int8_head.project, mode, x[:1], head, weight)
    with mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True):
        table = [[name, host_us(call)] for name, call in calls.items()]
    print_table(f"Host time (torch {torch.__version__}, triton {triton.__version__})", ["Call", "µs"], table)


if __name__ == "__main__":
    main()
