"""The block-scaled FP8 product against fp64, on a GPU or else in the interpreter, and compiled for other GPUs."""

import random
from unittest import mock

import pytest
import torch

from forkq_kernels import block_fp8
from forkq_kernels.block_fp8 import stream_k, tma
from forkq_kernels.block_fp8.heuristics import TMA_ROWS, stream_k_config, tma_config
from forkq_kernels.device import Gpu
from forkq_kernels.inverse_rope import inverse_rope, inverse_rope_reference
from forkq_kernels.launch_config import LaunchConfig
from tests.kernels.offline import SHARED_LIMIT, compile_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LAYOUTS = [
    pytest.param(block, dtype, id=f"{block[0]}x{block[1]}-{str(dtype)[6:]}")
    for block in [(128, 128), (32, 32), (1, 32)]
    for dtype in [torch.float32, E8M0]
]
FINITE_CODES = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["any GPU", "Hopper"])
def hopper(request, monkeypatch):
    """Chooses the kernels as for that GPU. Triton compiles Hopper's for the others too."""
    monkeypatch.setattr(block_fp8, "gpu_of", lambda device: Gpu(90 if request.param else 80, 132))
    return request.param


def random_weight(n, k, block, dtype):
    weight = FINITE_CODES.to(DEVICE)[torch.randint(254, (n, k), device=DEVICE)].view(E4M3)
    scale = torch.exp2(torch.rand(-(-n // block[0]), -(-k // block[1]), device=DEVICE) * 6 - 14)
    return weight, scale.to(dtype), block


def random_input(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def random_rope(tokens, width=64):
    angles = torch.rand(50, width // 2, device=DEVICE) * 6.28
    return torch.randint(50, (tokens,), device=DEVICE), torch.cat([angles.cos(), angles.sin()], 1)


def assert_rounded(out, exact, roundings=1):
    """Every element is within bf16's rounding of the exact value; earlier roundings add noise of the row's size."""
    assert out.shape == exact.shape and out.dtype == torch.bfloat16
    noise = exact.square().mean(-1, keepdim=True).sqrt() * (1e-4 if roundings == 1 else 2e-2)
    assert ((out - exact).abs() <= exact.abs() * 2**-8 + noise).all()


def check_matmul(x, weight, roundings=1):
    assert_rounded(block_fp8.matmul(x, *weight), block_fp8.matmul_reference(x.double(), *weight), roundings)


def check_unrotate_matmul(o, rope, weight):
    x = inverse_rope_reference(o.double(), *rope).reshape(len(o), -1, weight[0].shape[1])
    assert_rounded(block_fp8.unrotate_matmul(o, *rope, *weight), block_fp8.matmul_reference(x, *weight), roundings=2)


def test_references_on_values_worked_out_from_the_formats():
    weight = torch.zeros(2, 33, dtype=torch.uint8)
    weight[0, 0], weight[0, 32], weight[1, 1] = 0x7E, 0xB8, 0x01  # 448, -1 and 2^-9
    scale = torch.tensor([[126, 130], [136, 127]], dtype=torch.uint8)
    assert block_fp8.matmul_reference(torch.ones(1, 33), weight.view(E4M3), scale, (1, 32)).tolist() == [[216, 1]]
    quarter_turn = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    o = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])
    assert inverse_rope_reference(o, torch.tensor([1]), quarter_turn).tolist() == [[[1, 2, 4, -3]]]


@pytest.mark.parametrize("tokens", [1, 17, 40, 200])
def test_every_code_is_read_exactly(tokens):
    weight = torch.zeros(254, 128, dtype=torch.uint8)
    weight[torch.arange(254), torch.arange(254) % 128] = FINITE_CODES
    exponents = torch.randint(127 - 70, 127 + 70, (254, 1), dtype=torch.uint8)
    x = torch.ones(tokens, 128, dtype=torch.bfloat16, device=DEVICE)
    out = block_fp8.matmul(x, weight.view(E4M3).to(DEVICE), exponents.to(DEVICE), (1, 128))
    assert (out.cpu().double() == FINITE_CODES.view(E4M3).double() * 2 ** (exponents.T.double() - 127)).all()


@pytest.mark.parametrize(("block", "dtype"), LAYOUTS)
@pytest.mark.parametrize(("tokens", "n", "k"), [(6, 160, 1280), (16, 70, 333)])
def test_layouts(block, dtype, tokens, n, k):
    check_matmul(random_input(tokens, k), random_weight(n, k, block, dtype))


@pytest.mark.parametrize("case", range(12))
def test_any_shape(case):
    rng = random.Random(case)
    block, dtype = rng.choice(LAYOUTS).values
    tokens, groups, n, k = rng.choice([1, 9, 20, 64]), rng.randint(1, 3), rng.randint(1, 70), rng.randint(1, 600)
    check_matmul(random_input(tokens, groups, k), random_weight(groups * n, k, block, dtype))


@pytest.mark.parametrize("share", [1, 2, 3, 5, 7, 10, 20])
def test_programs_may_start_and_end_anywhere_in_a_tile(share):
    x, weight = random_input(3, 2, 640), random_weight(256, 640, (1, 32), E8M0)
    out = stream_k.multiply(x, *weight, LaunchConfig(8, 64, 128, 4, 3, steps_per_program=share, k_slices=4))
    assert_rounded(out, block_fp8.matmul_reference(x.double(), *weight))


def test_the_tma_kernel_reads_every_code_exactly():
    weight = torch.zeros(256, 256, dtype=torch.uint8)
    weight[torch.arange(254), torch.arange(254)] = FINITE_CODES
    exponents = torch.tensor([[57, 1], [197, 1], [254, 127], [254, 60]], dtype=torch.uint8)
    operands = weight.view(E4M3).to(DEVICE), exponents.to(DEVICE), (64, 128)
    x = torch.ones(20, 1, 256, dtype=torch.bfloat16, device=DEVICE)
    out = tma.multiply(x, *operands, LaunchConfig(32, 64, 128, 4, 4, tma=True, steps_per_program=2))
    assert torch.equal(out.double(), block_fp8.matmul_reference(x.double(), *operands))


@pytest.mark.parametrize("dtype", [torch.float32, E8M0])
@pytest.mark.parametrize(("tokens", "block_m", "share"), [(17, 32, 5), (33, 32, 1), (100, 64, 2), (200, 128, 3)])
def test_the_tma_kernel_with_ragged_batches_and_parts(dtype, tokens, block_m, share):
    x, weight = random_input(tokens, 2, 640), random_weight(384, 640, (128, 256 if share == 2 else 128), dtype)
    out = tma.multiply(x, *weight, LaunchConfig(block_m, 64, 128, 4, 3, tma=True, steps_per_program=share))
    assert_rounded(out, block_fp8.matmul_reference(x.double(), *weight))


def shifted(tensor, by):
    """A copy at an address that is not a multiple of 16."""
    return tensor.new_empty(tensor.numel() + by)[by:].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize(
    ("change", "takes_it"),
    [
        pytest.param({}, True, id="plain"),
        pytest.param({"x": lambda: random_input(20, 3, 256)[:, :2]}, True, id="padded tokens"),
        pytest.param({"x": lambda: random_input(20, 1, 512)[..., :256]}, True, id="one padded group"),
        pytest.param({"x": lambda: random_input(16, 2, 256)}, False, id="few tokens"),
        pytest.param({"x": lambda: random_input(20, 2, 512)[..., :256]}, False, id="padded groups"),
        pytest.param({"x": lambda: random_input(20, 1, 260)[..., :256]}, False, id="odd stride"),
        pytest.param({"x": lambda: random_input(1, 2, 256).expand(20, -1, -1)}, False, id="repeated token"),
        pytest.param({"x": lambda: random_input(256, 1, 20).permute(2, 1, 0)}, False, id="transposed"),
        pytest.param({"x": lambda: shifted(random_input(20, 2, 256), 4)}, False, id="odd input address"),
        pytest.param({"x": lambda: random_input(20, 4, 256)}, False, id="groups within a tile"),
        pytest.param({"x": lambda: random_input(20, 2, 192)}, False, id="partial step"),
        pytest.param({"block": (32, 128)}, False, id="short blocks"),
        pytest.param({"block": (128, 64)}, False, id="narrow blocks"),
        pytest.param({"shift": 8}, False, id="odd weight address"),
    ],
)
def test_only_hopper_takes_the_tma_kernel_and_only_where_it_fits(hopper, monkeypatch, change, takes_it):
    x = change.get("x", lambda: random_input(20, 2, 256))()
    weight, scale, block = random_weight(128, x.shape[2], change.get("block", (128, 128)), E8M0)
    monkeypatch.setattr(tma, "multiply", mock.Mock(wraps=tma.multiply))
    check_matmul(x, (shifted(weight, change.get("shift", 0)), scale, block))
    assert tma.multiply.called == (hopper and takes_it)


@pytest.mark.parametrize(("block", "dtype"), LAYOUTS)
def test_prefill(block, dtype):
    check_matmul(random_input(130, 2, 200), random_weight(40, 200, block, dtype), roundings=2)


def test_strided_inputs_and_scales_at_an_odd_address():
    weight, scale, block = random_weight(9, 96, (1, 32), E8M0)
    check_matmul(random_input(4, 200)[:, 3:99], (weight[1:], scale[1:], block))
    check_matmul(random_input(96, 4).T, (weight, scale, block))


@pytest.mark.parametrize("size", [2.0**-60, 2.0**44])
def test_tiny_and_huge_inputs(size):
    check_matmul(random_input(4, 256) * size, random_weight(32, 256, (32, 32), E8M0))


@pytest.mark.parametrize("tokens", [4, 40])
def test_a_row_of_nan_stays_in_its_row(hopper, tokens):
    x, weight = random_input(tokens, 512), random_weight(64, 512, (128, 128), E8M0)
    clean = block_fp8.matmul(x, *weight)
    x[2] = torch.nan
    out = block_fp8.matmul(x, *weight)
    assert out[2].isnan().all() and torch.equal(out[:2], clean[:2]) and torch.equal(out[3:], clean[3:])


def test_no_tokens():
    weight = random_weight(64, 1024, (128, 128), E8M0)
    assert block_fp8.matmul(random_input(0, 1024), *weight).shape == (0, 64)
    assert block_fp8.unrotate_matmul(random_input(0, 4, 512), *random_rope(0), *weight).shape == (0, 2, 32)


@pytest.mark.parametrize(("block", "dtype"), LAYOUTS[1:4])
@pytest.mark.parametrize("tokens", [1, 16, 17, 130])
def test_unrotate_matmul_on_a_padded_buffer(block, dtype, tokens):
    o = random_input(tokens, 6, 512)
    o[:, 4:] = torch.nan
    check_unrotate_matmul(o[:, :4], random_rope(tokens), random_weight(32, 1024, block, dtype))


@pytest.mark.parametrize(("head", "width"), [(96, 32), (256, 256), (512, 320)])
def test_other_heads(head, width):
    o, (positions, cos_sin) = random_input(3, 4, head), random_rope(3, width)
    check_unrotate_matmul(o, (positions.int(), cos_sin), random_weight(32, 2 * head, (128, 128), E8M0))
    o = random_input(4, 3, head).transpose(0, 1)
    assert_rounded(inverse_rope(o, positions, cos_sin), inverse_rope_reference(o.double(), positions, cos_sin))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": lambda x: x.half()}, "must be bfloat16"),
        ({"x": lambda x: x[:, :64]}, r"takes \[tokens, 128\]"),
        ({"x": lambda x: x[:, None].expand(-1, 3, -1)}, "groups dividing 128"),
        ({"x": lambda x: x.to("meta")}, "the input is on meta"),
        ({"weight": lambda w: w.view(torch.uint8)}, "float8_e4m3fn matrix"),
        ({"weight": lambda w: w.T}, "must be contiguous"),
        ({"scale": lambda s: s.view(torch.int32)}, "scales must be float32"),
        ({"block": lambda _: (1, 32)}, r"needs \[128, 4\] scales, not \[4, 4\]"),
        ({"block": lambda _: (32, 48)}, "powers of two"),
    ],
)
def test_bad_operands_are_named(change, message):
    weight, scale, block = random_weight(128, 128, (32, 32), torch.float32)
    operands = {"x": random_input(2, 128), "weight": weight, "scale": scale, "block": block}
    with pytest.raises(ValueError, match=message):
        block_fp8.matmul(**operands | {name: spoil(operands[name]) for name, spoil in change.items()})


def test_bad_rotations_are_named():
    weight = random_weight(64, 1024, (128, 128), E8M0)
    with pytest.raises(ValueError, match="3 heads of 512 do not divide"):
        block_fp8.unrotate_matmul(random_input(2, 3, 512), *random_rope(2), *weight)
    with pytest.raises(ValueError, match="expected 2 int32 or int64 positions"):
        block_fp8.unrotate_matmul(random_input(2, 4, 512), *random_rope(3), *weight)
    with pytest.raises(ValueError, match="an even width up to 512"):
        block_fp8.unrotate_matmul(random_input(2, 4, 512), *random_rope(2, 1024), *weight)


@pytest.mark.parametrize("multiprocessors", [48, 132, 188])
@pytest.mark.parametrize(("groups", "n", "k"), [(1, 1280, 15360), (1, 5120, 15360), (8, 1024, 4096), (1, 4096, 8192)])
def test_real_shapes_fill_the_gpu_in_one_wave(multiprocessors, groups, n, k):
    config = stream_k_config(16, groups, n, k, 32, False, multiprocessors)
    programs = groups * n * k / (config.block_n * config.block_k * config.steps_per_program)
    assert 1.75 <= programs / multiprocessors <= 2


def test_only_small_weights_take_whole_tiles():
    small, large = (stream_k_config(16, 1, 4096, k, 128, False, 132) for k in (1024, 8192))
    assert (small.steps_per_program * small.block_k, large.steps_per_program * large.block_k) == (1024, 8192 / 2)


@pytest.mark.parametrize(("outputs", "k"), [(8192, 4096), (4096, 8192), (1024, 4096), (4096, 1024), (1280, 15360)])
def test_tma_configs_use_most_multiprocessors(outputs, k):
    for tokens in TMA_ROWS:
        config = tma_config(tokens, outputs, k, 132)
        programs = (
            -(-tokens // config.block_m)
            * outputs
            // config.block_n
            * -(-k // (config.steps_per_program * config.block_k))
        )
        assert 120 <= programs <= 3 * 132 or (tokens <= 32 and outputs * k == 2**22), (tokens, config)


def launches(arch):
    """One launch for each configuration, with the operands that need the most shared memory."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(n, k, block, dtype):
        return empty(n, k, dtype=E4M3), empty(n // block[0], k // block[1], dtype=dtype), block

    rope = empty(16, dtype=torch.int64), empty(99, 64, dtype=torch.float32)
    block_fp8.unrotate_matmul(empty(16, 64, 512), *rope, *weight(8192, 4096, (128, 128), E8M0))
    block_fp8.matmul(empty(16, 15360), *weight(5120, 15360, (1, 32), E8M0))
    if arch in (90, 121):  # only Hopper has configurations of its own
        block_fp8.matmul(empty(16, 15360), *weight(1280, 15360, (1, 32), torch.float32))
        for tokens in (16, 32, 64, 200):
            block_fp8.matmul(empty(tokens, 8192), *weight(4096, 8192, (128, 128), torch.float32))
        inverse_rope(empty(16, 64, 512), *rope)


@pytest.mark.machine_code
def test_compiles_for_other_gpus():
    for kernel in compile_launches(launches):
        limit = SHARED_LIMIT[90 if kernel.name == "_tma_gemm" else 121]
        assert kernel.shared <= limit and kernel.spilled <= 16, kernel[:5]
        if kernel.name == "_stream_k_gemm":
            assert "mma" in kernel.ptx and "cp.async" in kernel.ptx
            assert ("griddepcontrol.wait" in kernel.ptx) == (kernel.arch >= 90)


def tma_launches(arch):
    weight, scale = torch.empty(8192, 4096, dtype=E4M3), torch.empty(64, 32, dtype=E8M0)
    for tokens in (32, 64, 256):
        x, config = torch.empty(tokens, 8, 4096, dtype=torch.bfloat16), tma_config(tokens, 8192, 4096, 132)
        tma.multiply(x, weight, scale, (128, 128), config)
        tma.multiply(x, weight, torch.empty(8192, 128, dtype=E8M0), (1, 32), tma_config(tokens, 8192, 4096, 132, 32))


@pytest.mark.machine_code
def test_two_tma_programs_fit_a_multiprocessor_of_hopper():
    products = [kernel for kernel in compile_launches(tma_launches, [90]) if kernel.name.endswith("_gemm")]
    assert len(products) == 6
    for kernel in products:
        assert 2 * kernel.shared <= SHARED_LIMIT[90] and not kernel.spilled, kernel[:5]
        assert "wgmma" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "dtype"), LAYOUTS)
@pytest.mark.parametrize("n", [1280, 5120])
def test_main_proj_at_full_size(block, dtype, n):
    weight = random_weight(n, 15360, block, dtype)
    for tokens in (1, 16, 17, 64):
        check_matmul(random_input(tokens, 15360), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(32, 32), (1, 32)])
@pytest.mark.parametrize("tokens", [20, 100, 256])
def test_small_blocks_with_groups_and_scales_far_apart(block, tokens):
    weight, scale, _ = random_weight(384, 1152, block, E8M0)
    scale.view(torch.uint8).random_(87, 147)
    check_matmul(random_input(tokens, 3, 1152), (weight, scale, block), roundings=2)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [8, 4, 2, 1])
@pytest.mark.parametrize("tokens", [3, 16, 24, 100, 200, 700])
def test_output_projection_at_full_size(hopper, groups, tokens):
    o = random_input(tokens, 64, 512)[:, : 8 * groups]
    check_unrotate_matmul(o, random_rope(tokens), random_weight(1024 * groups, 4096, (128, 128), E8M0))
    check_matmul(random_input(tokens, 1024 * groups), random_weight(4096, 1024 * groups, (128, 128), E8M0), 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "side"), [(6, 32), (40, 32), (24, 128), (100, 128), (256, 128)])
def test_two_streams_replay_graphs_at_once_and_repeat_exactly(tokens, side):
    first, second = random_weight(1280, 5120, (side, side), E8M0), random_weight(5120, 1280, (side, side), E8M0)
    rope = random_rope(tokens)

    def chain(x):  # most launches overlap the one whose result they read
        for _ in range(4):
            x = inverse_rope(x.view(tokens, 10, 512), *rope).flatten(1)
            x = block_fp8.matmul(block_fp8.matmul(x, *first), *second)
        return x

    inputs, graphs, outputs = [random_input(tokens, 5120) for _ in range(2)], [], []
    for x in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):  # the first call, which compiles, is under capture
            outputs.append(chain(x))
    streams = [torch.cuda.Stream() for _ in inputs]
    for _ in range(20):
        expected = [chain(x.normal_()) for x in inputs]
        torch.cuda.synchronize()
        eager = []
        for stream, graph, x in zip(streams, graphs, inputs, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(5):
                    graph.replay()
                eager.append(chain(x))
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs + eager, expected * 2))
