"""The EXL3 Triton kernels against plain torch: on the GPU if there is one, else in the interpreter."""

import re

import pytest
import torch
import triton
import triton.language as tl

from bench.exl3_weights import random_packed
from forkq_kernels.exl3 import decode, reconstruct
from forkq_kernels.exl3 import experts as experts_module
from forkq_kernels.exl3.experts import experts_reference, fused_experts, routed_experts
from forkq_kernels.exl3.format import CODEBOOKS, rates
from forkq_kernels.exl3.gemm import multiply
from forkq_kernels.exl3.linear import dequantized_linear, fused_linear, linear, linear_reference, per_member
from forkq_kernels.exl3.packed import Run
from forkq_kernels.exl3.routing import route
from forkq_kernels.exl3.trellis import decode_strips, operand_order, strip_offsets
from forkq_kernels.launch_config import LaunchConfig
from tests.kernels.offline import SHARED_LIMIT, compile_launches

GPU = not triton.knobs.runtime.interpret
DEVICE = "cuda" if GPU else "cpu"
KINDS = [(bits, codebook) for codebook in CODEBOOKS for bits in rates(codebook)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def mixed_members():
    """Three members, the last with a rate and a codebook of its own."""
    weight = random_packed(256, [128, 128, 128], 2, "mcg", device=DEVICE)
    first, last = weight.runs[0].trellis[:, :, :16].contiguous(), random_packed(256, [128], 2.5, "mul1", device=DEVICE)
    return weight._replace(runs=(Run(first, "mcg"), last.runs[0]._replace(column=256)))


def expert_weights(count, hidden=128, inner=128, bits=2, codebook="mcg"):
    return (
        random_packed(hidden, [inner, inner], bits, codebook, count, DEVICE),
        random_packed(inner, [hidden], bits, codebook, count, DEVICE),
    )


def choose(tokens, count, top_k):
    shares, experts = torch.rand(tokens, count, device=DEVICE).topk(top_k)
    return experts.int(), shares


@triton.jit
def decode_block(trellis, out, WIDTH: tl.constexpr, CODEBOOK: tl.constexpr, PTX: tl.constexpr):
    q = decode_strips(
        trellis.to(tl.pointer_type(tl.uint32)) + strip_offsets(2, WIDTH, 32, 64), 64, WIDTH, CODEBOOK, 2, PTX
    )
    tl.store(out + operand_order(tl.arange(0, 64)[None, :], 2) * 32 + tl.arange(0, 32)[:, None], q)


@pytest.mark.parametrize(("bits", "codebook"), KINDS)
def test_triton_decodes_bit_for_bit(bits, codebook):
    trellis = torch.randint(-(1 << 15), 1 << 15, (4, 2, int(16 * bits)), dtype=torch.int16, device=DEVICE)
    q = poisoned(64, 32, dtype=torch.float16)
    decode_block[(1,)](trellis, q, int(16 * bits), codebook, GPU)
    assert torch.equal(q, decode(trellis, codebook))


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (3, LaunchConfig(8, 128, 64, 2, 3, split_k=2, fragment_width=2, split_halves=True)),
        (17, LaunchConfig(16, 64, 64, 2, 3, split_k=3, fragment_width=4)),
        (33, LaunchConfig(64, 128, 64, 8, 3, fragment_width=2)),
    ],
)
def test_product_under_each_kind_of_config(rows, config):
    weight, bias = random_packed(256, [128], 3, "3inst", device=DEVICE), randn(128)
    x, out = randn(rows, 300)[:, 7:207], poisoned(rows, 128)  # strided, unaligned and short of the padding
    fused_linear(per_member(x, weight), weight, bias, out, config)
    assert error(out, linear_reference(x, weight, bias)) < 1e-3


@pytest.mark.parametrize("path", [fused_linear, dequantized_linear])
def test_members_keep_their_own_rates_scales_and_inputs(path):
    weight, x, out = mixed_members(), randn(2, 3, 256), poisoned(2, 384)
    path(x, weight, None, out)
    expected = [x[:, index].float() @ reconstruct(*weight.member(index)).T for index in range(3)]
    assert error(out, torch.cat(expected, 1)) < 1e-3


def test_dequantizing_in_slices():
    weight, bias = random_packed(256, [384], 4, "mcg", device=DEVICE), randn(384)
    x, out = randn(5, 200), poisoned(5, 384, dtype=torch.float16)
    dequantized_linear(per_member(x, weight), weight, bias, out, scratch_bytes=256 * 256 * 2)
    assert error(out, linear_reference(x, weight, bias)) < 1e-3


def test_outputs_may_exceed_fp16():
    weight, x, out = random_packed(128, [128], 4, "mcg", device=DEVICE), randn(1, 128).float() * 1e5, poisoned(1, 128)
    fused_linear(per_member(x, weight), weight, None, out)
    assert out.abs().max() > 65504 and error(out, linear_reference(x, weight)) < 1e-3


def test_linear_takes_no_rows_and_refuses_wrong_widths():
    weight = mixed_members()
    assert linear(randn(0, 256), weight).shape == (0, 384)
    for shape in ((1, 128), (1, 257), (1, 2, 256), (256,)):
        with pytest.raises(ValueError, match="3 member"):
            linear(randn(*shape), weight)


@pytest.mark.parametrize(("pairs", "count", "block_m"), [(1, 5, 8), (6, 9, 8), (40, 3, 8), (1500, 4, 16)])
@pytest.mark.parametrize("crowded", [False, True])
def test_routes_cover_each_pair_once(pairs, count, block_m, crowded):
    experts = torch.full((pairs,), count - 1) if crowded else torch.randint(-1, count, (pairs,))
    order, blocks = (tensor.cpu() for tensor in route(experts.to(DEVICE), count, block_m))
    covered = []
    for expert, first, size, _ in blocks.tolist():
        assert 0 <= size <= block_m and (experts[order[first : first + size]] == expert).all()
        covered += order[first : first + size].tolist()
    assert sorted(covered) == (experts >= 0).nonzero().flatten().tolist()


@pytest.mark.parametrize(("activation", "limit"), [("silu", 0.5), ("gelu", None), ("gelu_tanh", None)])
def test_experts(activation, limit):
    weights, x, out = expert_weights(3), randn(3, 100), poisoned(3, 100)
    experts, shares = choose(3, 3, 2)
    experts[0, 0] = experts[2] = -1
    fused_experts(x, *weights, experts, shares, activation, limit, out)
    assert error(out, experts_reference(x, *weights, experts, shares, activation, limit)) < 1e-3
    assert not out[2].any()


def with_biases(weights):
    return [weight._replace(bias=torch.randn_like(weight.svh)) for weight in weights]


def test_experts_with_biases_and_the_activation_of_gpt_oss():
    weights, x, out = expert_weights(3), randn(3, 100), poisoned(3, 100)
    arguments = *choose(3, 3, 2), "swigluoai", 1.5
    arguments[0][0, 0] = -1
    fused_experts(x, *(biased := with_biases(weights)), *arguments, out)
    assert error(out, experts_reference(x, *biased, *arguments)) < 1e-3
    assert error(out, experts_reference(x, *weights, *arguments)) > 0.3


def test_experts_at_different_rates():
    (gate_up, down), (other, _) = expert_weights(3), expert_weights(1, bits=3, codebook="mul1")
    places = torch.tensor([[0, -1, 1], [-1, 0, -1]], dtype=torch.int32, device=DEVICE)
    runs = Run(gate_up.runs[0].trellis[:2], "mcg", 0, places[0]), other.runs[0]._replace(places=places[1].clone())
    arguments = randn(2, 128), gate_up._replace(runs=runs), down, *choose(2, 3, 3), "silu", None
    out = poisoned(2, 128)
    fused_experts(*arguments, out)
    assert error(out, experts_reference(*arguments)) < 1e-3


def test_ranks_of_an_expert_map_add_up():
    weights, x, (experts, shares) = expert_weights(4), randn(5, 128), choose(5, 4, 2)
    experts[0, 0] = -1
    maps = torch.tensor([[0, 1, -1, -1], [-1, -1, 2, 3]], dtype=torch.int32, device=DEVICE)
    total = sum(routed_experts(x, *weights, experts, shares, expert_map=expert_map) for expert_map in maps)
    assert error(total, experts_reference(x, *weights, experts, shares)) < 2e-3


def launches(arch):
    x = torch.empty(2048, 4096, dtype=torch.bfloat16, device="meta")
    linear(x[:16], random_packed(4096, [8192], 2.5, "mul1", device="meta"))
    for rows in (256, 2048):
        linear(x[:rows], random_packed(4096, [8192], 8, "mcg", device="meta"))
    if arch == 90:  # where Triton would leave a wgmma in flight
        linear(x[:64], random_packed(4096, [8192], 2.5, "mul1", device="meta"))
        weight = random_packed(4096, [8192], 6, "mul1", device="meta")
        multiply(x[None, :128].half(), weight, LaunchConfig(128, 128, 64, num_warps=8, num_stages=3, fragment_width=2))
        return  # few rows per expert get the same config everywhere
    gate_up = random_packed(4096, [2048, 2048], 2, "mcg", 256, "meta")
    down = random_packed(2048, [4096], 2, "mcg", 256, "meta")
    routed_experts(x[:1], gate_up, down, x[:1, :6].int(), x[:1, :6].float(), limit=10)
    routed_experts(x[:1], *with_biases([gate_up, down]), x[:1, :6].int(), x[:1, :6].float(), "swigluoai", 7)


@pytest.mark.machine_code
def test_kernels_fit_each_gpu_and_decode_in_registers():
    for kernel in compile_launches(launches, archs=(90, 121)):
        assert kernel.shared <= SHARED_LIMIT[kernel.arch], kernel.name
        if kernel.name == "_trellis_gemm":
            # Decoding in any other layout shows as hundreds of selects, or as shuffles.
            assert len(re.findall(r"\bSEL\b", kernel.sass)) < 100 and kernel.sass.count("SHFL") < 8
            assert kernel.spilled <= 32  # ptxas trades a few words for occupancy


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "codebook"), KINDS)
def test_every_rate_on_both_paths(bits, codebook):
    weight = random_packed(1024, [1024], bits, codebook, device="cuda")
    for rows in (7, 64, 1100):
        x = randn(rows, 1024)
        assert error(linear(x, weight), linear_reference(x, weight)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "codebook"), [(2, "mcg"), (3, "mul1")])
@pytest.mark.parametrize("rows", [1, 16, 17, 100, 256, 257])
def test_full_size_layers(bits, codebook, rows):
    weight, x = random_packed(4096, [8192], bits, codebook, device="cuda"), randn(rows, 4096, dtype=torch.bfloat16)
    assert error(linear(x, weight, dtype=torch.float32), linear_reference(x, weight)) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 30, 60, 120, 700])
def test_experts_follow_new_routes_in_a_replayed_graph(tokens, monkeypatch):
    monkeypatch.setattr(experts_module, "MAX_PAIRS", 3000)
    weights, x = expert_weights(16, 1024, 512), randn(tokens, 1024, dtype=torch.bfloat16)
    experts, shares = choose(tokens, 16, 6)
    routed_experts(x, *weights, experts, shares, limit=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = routed_experts(x, *weights, experts, shares, limit=2)
    for count in (16, 6):  # then every token goes to the same six
        experts.copy_(choose(tokens, count, 6)[0])
        graph.replay()
        assert error(out, experts_reference(x, *weights, experts, shares, limit=2)) < 3e-3


@pytest.mark.gpu
def test_streams_share_nothing():
    weight, inputs = random_packed(2048, [2048], 4, "mcg", device="cuda"), randn(4, 8, 2048)
    expected = [linear(x, weight) for x in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(20):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results.append((index, linear(inputs[index], weight)))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[index]) for index, result in results)


@pytest.mark.gpu
def test_scratch_is_bounded():
    weight, x = random_packed(4096, [32768], 2, "mcg", device="cuda"), randn(1100, 4096)
    linear(x, weight)
    torch.cuda.reset_peak_memory_stats()
    before, out = torch.cuda.memory_allocated(), linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 65 << 20
