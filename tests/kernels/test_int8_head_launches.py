"""The host's side of a call of the head, with Triton's own dispatch and a driver that launches nothing."""

import itertools

import torch

from forkq_kernels import int8_head
from forkq_kernels.device import Gpu, assuming
from forkq_kernels.launch_config import LaunchConfig
from forkq_kernels.tuning import Table
from tests.kernels.dispatch import on_absent_gpu, remembered_and_dispatched
from tests.kernels.offline import call_offline

# Tiles that differ from the default in one setting each.
TUNED = {
    8: LaunchConfig(8, 64, 256, num_warps=4, num_stages=3, tma=True),
    16: LaunchConfig(8, 64, 256, num_warps=4, num_stages=3),
    64: LaunchConfig(64, 64, 128, num_warps=4, num_stages=6, gluon=True),
}


def calls():
    for mode, outputs in itertools.product(int8_head.MODES, (512, 519)):
        weight = torch.empty(outputs, 256, dtype=torch.bfloat16)
        head = int8_head.empty_for(mode, weight)
        x = weight.new_empty(1100, 272)
        for rows in (1, 2, 5, 16, 17, 33, 64, *((65, 96, 257, 385, 1100) if mode == "1" else ())):
            int8_head.project(mode, x[:rows, :256], head, weight)
        for start, bias, dtype in itertools.product(
            (0, 1, 8), (None, weight.new_empty(outputs)), (None, torch.float32)
        ):
            int8_head.project(mode, x[:2, start : start + 256], head, weight, bias, dtype, vocabulary=500 + start)


def launches(gpu):
    def work():
        calls()
        if gpu.arch == 90:
            with assuming(Gpu(90, 132, Table({("head:256x512", rows): (tile,) for rows, tile in TUNED.items()}))):
                calls()

    return on_absent_gpu(remembered_and_dispatched)(gpu, work)


def test_the_launcher_hands_the_driver_what_triton_would():
    for remembered, dispatched in call_offline(launches, (80, 90, 121)):
        assert len(remembered) > 500 and remembered == dispatched
