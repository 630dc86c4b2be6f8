"""The host's side of an EXL3 call, with Triton's own dispatch and a driver that launches nothing."""

import itertools
import logging
from unittest import mock

import pytest
import torch
import triton

from bench.exl3_weights import random_packed
from forkq_kernels.device import Gpu, assuming
from forkq_kernels.exl3 import experts, linear, serving
from forkq_kernels.launch_config import LaunchConfig
from forkq_kernels.tuning import Table
from tests.kernels.dispatch import Uncompiled, on_absent_gpu, remembered_and_dispatched
from tests.kernels.offline import call_offline


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def workloads(dense, routed):
    """Functions of the batch size, each with the largest batch to try."""
    qkv, head = random_packed(4096, [128, 128, 128], 4, "mul1"), random_packed(256, [640], 6, "mcg")
    weights = random_packed(256, [128, 128], 2, "mcg", 8), random_packed(128, [256], 3, "mul1", 8)
    expert_map, bias = torch.arange(64, dtype=torch.int32), empty(640)

    def moe(tokens, top_k, **options):
        routing = torch.zeros(tokens, top_k, dtype=torch.int64), empty(tokens, top_k, dtype=torch.float32)
        return routed(empty(tokens, 256), *weights, *routing, **options)

    return [
        (lambda rows: dense(empty(rows, 4096), qkv), 1100),
        (lambda rows: dense(empty(rows, 3, 4096), qkv), 300),
        (lambda rows: dense(empty(rows, 300)[:, 7:207], head, bias, torch.float32), 300),
        (lambda tokens: moe(tokens, 3, limit=7), 800),
        (lambda tokens: moe(tokens, 6, expert_map=expert_map), 400),
    ]


def warm_up(gpu):
    """For each workload: what its first call launched, what that compiled, and what every other batch size compiled."""
    table = Table({("exl3:4096x384:4:mul1", 16): (LaunchConfig(8, 32, 128, 4, 2, split_k=3),)})
    results, gpu.launches = [], []
    with (
        assuming(Gpu(gpu.arch, 48, table)),
        mock.patch.object(experts, "MAX_PAIRS", 1024),  # so that the largest batches come in three parts
        mock.patch.object(linear, "_matmul"),
        mock.patch.object(serving, "_warm", set()),
        mock.patch.object(serving, "logger", spec=logging.Logger) as logger,
    ):
        for call, largest in workloads(serving.linear, serving.routed_experts):
            gpu.launches.clear()
            start, _, launched, warm = next(Uncompiled.made), call(40), len(gpu.launches), next(Uncompiled.made)
            for batch in range(1, largest):
                call(batch)
            results.append((launched, warm - start - 1, next(Uncompiled.made) - warm - 1))
    return results, [call.args[1] for call in logger.info.call_args_list]


def calls():
    with mock.patch.object(linear, "_matmul"):
        for call, largest in workloads(linear.linear, experts.routed_experts):
            for batch in (1, 2, 15, 16, 17, 64, 65, 256, largest):
                call(batch)
        weight = random_packed(256, [128], 4, "mul1")
        for dtype, start, stride in itertools.product((torch.half, torch.bfloat16), (0, 1, 8), (272, 273)):
            linear.linear(empty(2, stride, dtype=dtype)[:, start : start + 256], weight)


def both(gpu):
    return on_absent_gpu(warm_up)(gpu), on_absent_gpu(remembered_and_dispatched)(gpu, calls)


@pytest.fixture(scope="module")
def outcomes():
    return call_offline(both, (90, 121))


def test_the_first_call_compiles_for_every_batch_size_and_launches_only_itself(outcomes):
    for (results, _), _ in outcomes:
        launched, first, later = zip(*results, strict=True)
        assert launched == (3, 3, 3, 6, 6) and first[0] > 6 and later == (0,) * 5


def test_the_log_names_each_layer_as_tune_takes_it(outcomes):
    (_, names), _ = outcomes[0]
    assert names == [
        *["exl3:4096x384:4:mul1"] * 2,
        "exl3:256x640:6:mcg",
        "experts:8x256x128:top3:2:mcg+3:mul1",
        "experts:8of64x256x128:top6:2:mcg+3:mul1",
    ]


def test_the_launcher_hands_the_driver_what_triton_would(outcomes):
    for _, (remembered, dispatched) in outcomes:
        assert len(remembered) > 200 and remembered == dispatched


@pytest.mark.gpu
def test_no_batch_compiles_after_the_first_on_this_gpu(monkeypatch):
    weight = random_packed(1024, [512, 512], 5, "mul1", device="cuda")
    x = torch.randn(1100, 1024, dtype=torch.bfloat16, device="cuda")
    serving.linear(x[:40], weight)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("a kernel was compiled"))
    expected = linear.linear_reference(x, weight)
    for rows in range(1, len(x)):
        assert (serving.linear(x[:rows], weight) - expected[:rows]).norm() < 0.005 * expected[:rows].norm()
