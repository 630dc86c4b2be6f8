"""The mul1 product on the integer tensor cores. Without a GPU, ``warp`` supplies the meaning of its PTX."""

import re

import pytest
import torch
import triton
import triton.language as tl

from bench.exl3_weights import random_packed
from forkq_kernels.command.catalog import layer_named
from forkq_kernels.command.layer import TOLERANCE
from forkq_kernels.device import Gpu, assuming, gpu_of
from forkq_kernels.exl3 import decode
from forkq_kernels.exl3.format import _states_by_position, rotate
from forkq_kernels.exl3.gemm import multiply
from forkq_kernels.exl3.integer_gemm import _hashes
from forkq_kernels.exl3.linear import fused_linear, linear_reference
from forkq_kernels.exl3.planes import CENTER, STEP
from forkq_kernels.exl3.rotations import rotate_in
from forkq_kernels.exl3.warp import load_words
from forkq_kernels.launch_config import LaunchConfig
from forkq_kernels.tuning import Table
from tests.kernels.offline import SHARED_LIMIT, compile_launches

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def config(block_m=4, block_n=64, warps=4, **others):
    return LaunchConfig(block_m, block_n, 128, warps, 1, integer=True, **others)


def row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@triton.jit
def hash_tiles(trellis, out, BITS: tl.constexpr):
    lane = tl.arange(0, 32)
    strip = lane % 4 * 8 + lane // 4
    hashes = _hashes(load_words(trellis.to(tl.pointer_type(tl.uint32)) + strip * BITS, lane >= 0, BITS, True), lane)
    for index in tl.static_range(32):
        tl.store(out + strip * 32 + index, hashes[index].to(tl.int32, bitcast=True))


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_hashes_give_the_decoded_weights_bit_for_bit(bits):
    trellis = torch.randint(-(1 << 15), 1 << 15, (4, 1, 16 * bits), dtype=torch.int16, device=DEVICE)
    hashes = torch.zeros(4, 256, dtype=torch.int32, device=DEVICE)
    hash_tiles[(1,)](trellis, hashes, bits, num_warps=1)
    sums = hashes.cpu().view(torch.uint8).view(4, 256, 4).sum(2)[:, _states_by_position()].view(64, 16)
    assert torch.equal(((sums.double() - CENTER.value) * STEP.value).half(), decode(trellis, "mul1").cpu())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the NaN
def test_members_outliers_and_a_nan_with_blocks_left_over():
    weight, bias = random_packed(384, [128, 128], 4, "mul1", device=DEVICE), torch.randn(256, device=DEVICE).half()
    x, out = torch.randn(4, 2, 300, device=DEVICE), torch.full((4, 256), torch.inf, device=DEVICE)
    x[1, :, 7] *= 1000
    x[2, :, :128] = 0
    x[3, 1, 200] = torch.nan
    fused_linear(x, weight, bias, out, config(4, 128, 2))
    expected = linear_reference(x, weight, bias)
    assert torch.equal(out.isnan(), expected.isnan()) and out.isnan().sum() == 128
    assert row_errors(out.nan_to_num(), expected.nan_to_num()).max() < 3e-4  # as for the decoding kernel


def test_the_largest_sums_do_not_overflow():
    """Every state is 0, whose hash has the smallest sum, and every rotated input is the largest of its block."""
    weight = random_packed(128, [128], 2, "mul1", device=DEVICE)
    weight.runs[0].trellis.zero_()
    weight.suh.fill_(1)
    x = rotate(torch.tensor([[1.0], [-1.0]], device=DEVICE).expand(2, 128).contiguous())
    partials = multiply(rotate_in(x, weight, settings := config(4, 128, 1)), weight, settings)
    assert row_errors(partials[0], rotate(x) @ decode(weight.runs[0].trellis[0], "mul1").float()).max() < 1e-3


@pytest.mark.parametrize(("name", "rows"), [("exl3:256x128:3:mul1", 5), ("experts:1of2x128x128:top2:2:mul1", 2)])
def test_tune_offers_it_and_a_table_selects_it(name, rows):
    layer = layer_named(name)
    size = layer.size_for(rows)
    offered = next(plan for plan in layer.starts(size, Gpu(121, 48)) if all(config.integer for config in plan))
    assert all(len({config.block_m for config in plan}) == 1 for plan in layer.neighbours(offered, size, Gpu(121, 48)))
    splits = 2 if name.startswith("exl3") else 1
    plan = tuple(config._replace(block_n=128, num_warps=1, split_k=splits, pdl=False) for config in offered)
    with assuming(gpu_of(torch.device(DEVICE))._replace(table=Table({(name, size): plan}))):
        assert layer.error(layer.weights(DEVICE), rows, DEVICE) < TOLERANCE / 2


@pytest.mark.parametrize("name", ["exl3:256x128:2.5:mul1", "exl3:256x128:4:mul1+128:4:mcg"])
def test_it_is_not_offered_for_other_codebooks_or_half_bits(name):
    assert not any(config.integer for plan in layer_named(name).starts(1, Gpu(121, 48)) for config in plan)


def launches(arch):
    weight = random_packed(4096, [8192], 4, "mul1", device="meta")
    multiply(rotate_in(torch.empty(1, 4096, dtype=torch.bfloat16, device="meta"), weight, config()), weight, config())


@pytest.mark.machine_code
def test_it_compiles_for_each_gpu_to_three_instructions_a_weight():
    products = [kernel for kernel in compile_launches(launches, (80, 86, 90, 121)) if kernel.name == "integer_gemm"]
    assert len(products) == 4
    for kernel in products:
        assert kernel.shared <= SHARED_LIMIT[kernel.arch] and kernel.registers <= 128 and not kernel.spilled
        loop = max((body for _, body in re.findall(r"(?s)(\.L_x_\d+):(?=(.*?)`\(\1\))", kernel.sass)), key=len)
        weights = 128 * 64 // 32  # for each thread and turn; more MMAs would mean more than one element a thread
        assert loop.count("IMMA.16832.U8.S8") == weights // 4 and not re.search(r"\b(LDS|STS|BAR)\b", loop)
        assert loop.count(";") < 3 * weights


@pytest.mark.gpu
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(
    ("rows", "settings"), [(1, config()), (7, config(8, 32, 8, split_k=3)), (9, config(4, 128, 2, split_k=2))]
)
def test_full_size_layers(bits, rows, settings):
    weight = random_packed(4096, [4096, 1024], bits, "mul1", device="cuda")
    x, out = torch.randn(rows, 4096, device="cuda").bfloat16(), torch.full((rows, 5120), torch.nan, device="cuda")
    fused_linear(x, weight, None, out, settings._replace(pdl=gpu_of(x.device).has_pdl))
    assert row_errors(out, linear_reference(x, weight)).max() < 3e-4
