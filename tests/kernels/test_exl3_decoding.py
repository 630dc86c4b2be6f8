"""The products that decode strips in registers: ``decode_gemm`` on any GPU, and ``wgmma`` on Hopper."""

import re

import pytest
import torch
import triton

from bench.exl3_weights import random_packed
from forkq_kernels.command.catalog import layer_named
from forkq_kernels.command.layer import TOLERANCE
from forkq_kernels.device import Gpu, assuming, gpu_of
from forkq_kernels.exl3 import decode, heuristics
from forkq_kernels.exl3.format import CODEBOOKS, rotate
from forkq_kernels.exl3.gemm import multiply
from forkq_kernels.exl3.linear import fused_linear, linear, linear_reference
from forkq_kernels.exl3.packed import Shape
from forkq_kernels.exl3.rotations import rotate_in
from forkq_kernels.launch_config import LaunchConfig
from forkq_kernels.tuning import Table
from tests.kernels.offline import SHARED_LIMIT, call_offline, compile_launches

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
ROUNDING = 3e-4  # what rounding the rotated activations to fp16 costs a row


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def gluon():
    if not gpu_of(torch.device(DEVICE)).has_gluon:
        pytest.skip("needs a Hopper GPU")


def sync(block_m=8, block_n=128, warps=2, k_warps=1, **others):
    return LaunchConfig(block_m, block_n, 128, warps, 1, k_warps=k_warps, **others)


def wgmma(block_m, block_n, warps, **others):
    return LaunchConfig(block_m, block_n, 128, warps, 3, gluon=True, fragment_width=2, pdl=True, **others)


def worst_row(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def check_weights(bits, codebook, config, inputs):
    """Each row is 1 at one input after the rotation, so its sums are that input's weights."""
    weight = random_packed(128, [128], bits, codebook, device=DEVICE)
    weight.suh.fill_(1)
    (sums,) = multiply(rotate_in(rotate(torch.eye(128, device=DEVICE)[inputs]), weight, config), weight, config)
    expected = decode(weight.runs[0].trellis[0], codebook)[inputs]
    torch.testing.assert_close(sums.half(), expected, rtol=2**-10, atol=2e-5)


@pytest.mark.parametrize(("bits", "codebook"), [(2, "mcg"), (3, "3inst"), (4, "mul1"), (7, "mul1")])
def test_single_inputs_give_the_decoded_weights(bits, codebook):
    check_weights(bits, codebook, sync(warps=4), slice(3, 128, 17))


@pytest.mark.parametrize(("rows", "config"), [(13, sync(16, 128, 4, 2)), (9, sync(split_k=2))])
def test_members_ragged_batches_and_a_nan(rows, config):
    weight, bias = random_packed(256, [128, 128], 4, "mul1", device=DEVICE), torch.randn(256, device=DEVICE).half()
    x, out = torch.randn(rows, 2, 200, device=DEVICE), torch.full((rows, 256), torch.inf, device=DEVICE)
    x[3, 1, 100] = torch.nan
    fused_linear(x, weight, bias, out, config)
    expected = linear_reference(x, weight, bias)
    assert torch.equal(out.isnan(), expected.isnan()) and out.isnan().sum() == 128
    assert worst_row(out.nan_to_num(), expected.nan_to_num()) < ROUNDING


def test_experts_gather_their_rows():
    layer = layer_named("experts:2of3x128x128:top2:2:mcg+3:mul1")
    with assuming(gpu_of(torch.device(DEVICE))._replace(table=Table({(layer.name, 8): (sync(), sync())}))):
        assert layer.error(layer.weights(DEVICE), 7, DEVICE) < TOLERANCE / 2


def plans(gpu):
    """Every default and each step that ``tune`` can take from it, for sizes that divide badly too."""
    found, hardware = [], Gpu(gpu.arch, 48)
    for inputs, outputs in ((128, 128), (384, 640), (2944, 256), (4096, 28672), (14336, 4096)):
        for name in (f"exl3:{inputs}x{outputs}:4:mul1", f"experts:8x{inputs}x{outputs}:top2:2:mcg"):
            layer = layer_named(name)
            shapes = [layer.shape] if name.startswith("exl3") else layer.shapes
            for size in layer.sizes:
                for start in filter(None, layer.starts(size, hardware)):
                    for plan in (start, *layer.neighbours(start, size, hardware)):
                        found += [(shape.inputs, config) for shape, config in zip(shapes, plan, strict=True)]
    return found


def test_every_plan_gives_each_warp_whole_tiles_and_turns():
    hopper, other = call_offline(plans, (90, 121))
    assert any(config.gluon for _, config in hopper) and not any(config.gluon for _, config in other)
    for inputs, config in {*hopper, *other}:
        if config.k_warps or config.gluon:
            k_warps = config.k_warps or 1
            assert inputs % (128 * k_warps) == 0 and 1 <= config.split_k <= inputs // (128 * k_warps), config
            assert 128 % config.block_n == config.block_n * k_warps % (16 * config.num_warps) == 0, config


def test_half_bit_rates_and_other_makers_keep_the_plain_kernel():
    for width, gpu in ((40, Gpu(90, 132)), (64, Gpu(0, 132))):
        shape = Shape(4096, ((4096, width, "mul1"),), 4096)
        assert all(heuristics.gemm_config(shape, n, gpu) == heuristics.triton_config(shape, n, gpu) for n in (1, 8, 64))


def launches(arch):
    x = torch.empty(1024, 4096, dtype=torch.bfloat16, device="meta")
    for bits, codebook, batches in ((4, "mul1", (16, 64, 1024)), (8, "mcg", (32, 128))):
        for rows in batches:
            if rows <= 32 or arch == 90:
                linear(x[:rows], random_packed(4096, [8192], bits, codebook, device="meta"))


@pytest.mark.machine_code
def test_they_compile_for_each_gpu_and_keep_the_weights_in_registers():
    products = [kernel for kernel in compile_launches(launches, (80, 86, 90, 121)) if kernel.name.endswith("_gemm")]
    assert sorted(kernel.name for kernel in products) == ["_wgmma_gemm"] * 4 + ["decode_gemm"] * 7
    for kernel in products:
        assert kernel.shared <= SHARED_LIMIT[kernel.arch] and not kernel.spilled, kernel[:5]
        loop = re.search(r"(?s)\bHG?MMA.*\bHG?MMA", kernel.sass)[0]
        assert not re.search(r"\b(LDS|STS)\b", loop)
        assert "gsb0, 0x0" not in loop  # a wait for every wgmma would mean that ptxas serialized them


@pytest.mark.gpu
@pytest.mark.parametrize("codebook", CODEBOOKS)
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("config", [sync(8, 128, 4), wgmma(64, 64, 4)], ids=["mma.sync", "wgmma"])
def test_every_rate_gives_the_decoded_weights(request, config, bits, codebook):
    if config.gluon:
        request.getfixturevalue("gluon")
    check_weights(bits, codebook, config, slice(None))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (33, wgmma(64, 64, 4, split_k=5)),
        (70, wgmma(64, 128, 8)),
        (128, wgmma(128, 128, 4, split_k=3)),
        (1000, wgmma(256, 128, 8)),
    ],
)
def test_wgmma_repeats_exactly_with_members_rates_and_a_bias(gluon, rows, config):
    layer = layer_named("exl3:4096x4096:4:mul1+1152:3:mcg")
    weight, bias = layer.weights(DEVICE), torch.randn(5248, device=DEVICE).half()
    x = torch.randn(rows, 2, 4096, device=DEVICE).bfloat16()
    results = torch.full((20, rows, 5248), torch.nan, device=DEVICE)
    for out in results:
        fused_linear(x, weight, bias, out, config)
    assert worst_row(results[0], linear_reference(x, weight, bias)) < ROUNDING and (results == results[0]).all()
