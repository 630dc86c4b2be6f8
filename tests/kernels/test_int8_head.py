"""The INT8 head: quantization, the torch path, and the kernels (interpreted where there is no GPU)."""

import pytest
import torch
import torch.nn.functional as F
import triton

from forkq_kernels import int8_head
from forkq_kernels.device import Gpu
from forkq_kernels.int8_head import EXACT_MAX_TOKENS, exact, gemm, quantize, reference, weights
from forkq_kernels.int8_head.heuristics import WARM_UP_ROWS, gemm_config
from tests.kernels.offline import SHARED_LIMIT, call_offline, compile_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter gets bf16 products and rounding wrong.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def problem(tokens, outputs, hidden, dtype, biased=False, device=DEVICE):
    """Activations with outliers, as real hidden states have, and weight rows of very different sizes."""
    generator = torch.Generator().manual_seed(tokens * outputs + hidden)
    x = torch.randn(tokens, hidden, generator=generator)
    x[:, 3] *= 100
    weight = torch.randn(outputs, hidden, generator=generator) * (
        0.005 + 0.05 * torch.rand(outputs, 1, generator=generator)
    )
    bias = torch.randn(outputs, generator=generator).to(device, dtype) if biased else None
    return x.to(device, dtype), weight.to(device, dtype), bias


def near_ties(tokens, outputs, hidden, dtype, biased=False):
    """Rows so alike that int8 alone often picks the wrong one."""
    x, weight, bias = problem(tokens, outputs, hidden, dtype, biased)
    x[:, 3] /= 100
    weight = weight[0] + weight / 64
    weight[::2] *= -1  # or taking out the mean row would leave only the differences
    weight[:, 0] = 1
    x[:, 0] = 0
    return x, weight, bias if bias is None else bias / 256


def unquantized(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), bias if bias is None else bias.double())


def kernel(x, head, bias=None):
    out = x.new_full((len(x), len(head.values)), torch.nan)
    gemm.multiply(x, head, bias, out)
    return out


def exact_kernel(x, head, weight, bias=None, vocabulary=None):
    out = x.new_full((len(x), len(weight)), torch.nan)
    count = exact.multiply_exact(x, head, weight, bias, out, vocabulary or len(weight))
    return out, count


def exact_torch(x, head, weight, bias=None, vocabulary=None):
    return reference.exact(x, head, weight, bias, vocabulary or len(weight), x.dtype), None


def assert_greedy(out, truth):
    """The chosen row's unquantized logit rounds to the largest one, give or take the order of fp32 summation."""
    chosen = truth.gather(1, out.argmax(1, keepdim=True))[:, 0]
    assert ((chosen + 1e-6 * chosen.abs() + 1e-7).to(out.dtype) >= truth.amax(1).to(out.dtype)).all()


def test_quantizes_each_row_to_half_a_step(monkeypatch):
    _, weight, _ = problem(1, 50, 40, torch.bfloat16)
    weight[7] = 0
    monkeypatch.setattr(weights.Int8Head.chunks, "__defaults__", (40 * 16,))
    head = quantize(weight, equalize=False)
    restored = head.values[:, :40].float() * head.scales[:, None]
    assert head.values.shape == (50, 48) and not head.values[:, 40:].any()
    assert ((restored - weight).abs() <= head.scales[:, None] * 0.5001).all()
    assert head.values.abs().amax(1).tolist() == [0 if row == 7 else 127 for row in range(50)]
    torch.testing.assert_close(head.norms, torch.stack([(restored - weight).norm(dim=1), restored.norm(dim=1)]))


def test_fill_requantizes_in_place():
    x, weight, _ = problem(2, 50, 40, torch.bfloat16)
    head = quantize(weight)
    address = head.values.data_ptr()
    for tensor in (head.values, head.scales, head.norms, head.equalizer.columns):
        tensor.fill_(9)
    assert head.fill(weight.flip(0)).values.data_ptr() == address
    assert torch.equal(head.values, quantize(weight.flip(0)).values)
    assert torch.equal(int8_head.linear(x, head), int8_head.linear(x, quantize(weight.flip(0))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "outputs", "hidden", "biased"),
    [(1, 200, 576, False), (13, 131, 100, True), (17, 64, 272, False), (64, 257, 64, True), (150, 300, 136, True)],
)
def test_kernel_matches_the_reference(tokens, outputs, hidden, biased, dtype):
    x, weight, bias = problem(tokens, outputs, hidden, dtype, biased)
    head = quantize(weight, equalize=tokens != 17)
    expected = reference.approximate(x, head, bias)
    inputs = head.equalizer.activations(x) if head.equalizer else x.float()
    planes_error = inputs.abs().amax(1, keepdim=True) / (127 * 254) * head.norms[1] * 2
    assert ((kernel(x, head, bias) - expected).abs() <= planes_error + expected.abs() * torch.finfo(dtype).eps).all()


def test_kernel_walks_several_groups_of_token_tiles(monkeypatch):
    x, weight, _ = problem(130, 300, 32, torch.float16)
    head = quantize(weight, equalize=False)
    whole = kernel(x, head)
    monkeypatch.setattr(gemm, "GROUP_M", 2)
    assert torch.equal(kernel(x, head), whole)


def test_logits_do_not_depend_on_the_batch():
    x, weight, bias = problem(40, 150, 96, torch.float16, biased=True)
    head = quantize(weight)
    assert torch.equal(kernel(x, head, bias)[5:6], kernel(x[5:6], head, bias))
    assert torch.equal(exact_kernel(x[:9], head, weight, bias)[0][5:6], exact_kernel(x[5:6], head, weight, bias)[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zero_and_nan_tokens_stay_in_their_rows_and_cost_nothing():
    x, weight, _ = problem(3, 100, 64, torch.float16)
    head = quantize(weight)
    alone, count = exact_kernel(x[:1], head, weight)
    x[1] = 0
    x[2, 5] = torch.nan
    assert kernel(x, head)[2].isnan().all()
    out, padded_count = exact_kernel(x, head, weight)
    assert torch.equal(out[:1], alone) and not out[1].any() and out[2].isnan().all() and padded_count == count


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("run", [exact_kernel, exact_torch])
@pytest.mark.parametrize(("tokens", "biased"), [(16, False), (23, True), (EXACT_MAX_TOKENS, False)])
def test_exact_mode_repairs_the_choices_that_int8_gets_wrong(tokens, biased, run, dtype):
    x, weight, bias = near_ties(tokens, 333, 200, dtype, biased)
    head, truth = quantize(weight), unquantized(x, weight, bias)
    with pytest.raises(AssertionError):
        assert_greedy(kernel(x, head, bias), truth)
    assert_greedy(run(x, head, weight, bias)[0], truth)


def test_exact_mode_recomputes_few_rows_of_a_spread_head():
    x, weight, _ = problem(4, 1500, 128, torch.float16)
    head = quantize(weight)
    out, count = exact_kernel(x, head, weight)
    assert_greedy(out, unquantized(x, weight))
    assert 64 <= count < 4 * 80 and (out != kernel(x, head)).sum() <= 4 * count


@pytest.mark.parametrize("run", [exact_kernel, exact_torch])
def test_exact_mode_when_every_row_ties(run):
    x, weight, _ = problem(3, 700, 64, torch.float16)
    weight = weight[:1].repeat(700, 1)
    out, count = run(x, quantize(weight), weight)
    assert count in (None, 700) and out.argmax(1).tolist() == [0, 0, 0]
    torch.testing.assert_close(out, unquantized(x, weight).half(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("run", [exact_kernel, exact_torch])
def test_padding_rows_do_not_hide_negative_logits(run):
    x, weight, _ = near_ties(16, 192, 200, torch.float16)
    x[:, 0] = -3
    weight[150:] = 0
    truth = unquantized(x, weight)[:, :150]
    assert truth.max() < -1
    assert_greedy(run(x, quantize(weight), weight, None, 150)[0][:, :150], truth)


@pytest.mark.parametrize("shape", [(0, 48), (48,), (2, 3, 48), (EXACT_MAX_TOKENS + 1, 48)])
def test_takes_any_leading_shape_and_stride(shape):
    _, weight, bias = problem(1, 70, 48, torch.bfloat16, biased=True)
    x = torch.randn(*shape, 2, generator=torch.Generator().manual_seed(0)).to(weight)[..., 0]
    head, truth = quantize(weight), unquantized(x, weight, bias).to(x.dtype)
    torch.testing.assert_close(int8_head.linear(x, head, bias), truth, rtol=0.02, atol=0.02)
    torch.testing.assert_close(int8_head.exact_linear(x, head, weight, bias), truth, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("tokens", [3, EXACT_MAX_TOKENS + 1])
def test_fp32_logits_are_not_rounded(tokens):
    x, weight, bias = problem(tokens, 300, 48, torch.bfloat16, biased=True)
    head = quantize(weight)
    plain = int8_head.linear(x, head, bias, torch.float32)
    assert plain.dtype == torch.float32 and not torch.equal(plain, plain.bfloat16().float())
    largest = int8_head.exact_linear(x, head, weight, bias, torch.float32).amax(1)
    torch.testing.assert_close(largest, unquantized(x, weight, bias).amax(1).float())


@pytest.mark.gpu
def test_nothing_compiles_after_warming_up(monkeypatch):
    x, weight, _ = problem(200, 1000, 80, torch.bfloat16)
    head = quantize(weight)
    int8_head.warm_up(lambda x: (int8_head.linear(x, head), int8_head.exact_linear(x, head, weight)), head, x.dtype)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    for tokens in range(1, 200):
        int8_head.linear(x[:tokens], head)
        int8_head.exact_linear(x[:tokens], head, weight)


def test_refuses_operands_that_do_not_fit():
    x, weight, bias = problem(2, 70, 48, torch.bfloat16, biased=True)
    head = quantize(weight)
    for call, message in [
        (lambda: int8_head.linear(x.float(), head), "takes bf16 or fp16"),
        (lambda: int8_head.linear(x[:, :40], head), r"\[\.\.\., 48\]"),
        (lambda: int8_head.linear(x, head, bias[:9]), "bias must be"),
        (lambda: int8_head.exact_linear(x, head, weight.half()), "weight that was quantized"),
        (lambda: head.fill(weight[:9]), "the new weight"),
        (lambda: quantize(weight[0]), "must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x, weight, _ = problem(8700, 248320, 64, torch.bfloat16)
    head = quantize(weight)
    assert torch.equal(int8_head.linear(x, head)[-3:], int8_head.linear(x[-3:], head))


@pytest.mark.gpu
def test_graph_replay_follows_new_inputs_and_requantized_weights():
    x, weight, bias = near_ties(16, 5000, 576, torch.bfloat16, biased=True)
    head = quantize(weight)

    def both():
        return int8_head.linear(x, head, bias), int8_head.exact_linear(x, head, weight, bias)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any synchronisation with the host
        captured = both()
    for shift in (1, 2):
        x.neg_()
        head.fill(weight.copy_(weight.roll(shift, 0)))
        graph.replay()
        assert all(map(torch.equal, captured, both()))
        assert_greedy(captured[1], unquantized(x, weight, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [33, 65, 128, 129, 160, 161, 200, 270, 300, 385, 1000, 1100])
def test_a_rows_logits_do_not_depend_on_the_batch(tokens):
    x, weight, bias = problem(tokens, 50257, 1000, torch.bfloat16, biased=True)
    head = quantize(weight)
    alone = torch.cat([int8_head.linear(part, head, bias, torch.float32) for part in x.split(8)])
    for _ in range(5):
        assert torch.equal(int8_head.linear(x, head, bias, torch.float32), alone)


def kernels_not_warmed_up(gpu):
    def kernel_for(rows):
        config = gemm_config(rows, Gpu(gpu.arch, 132))
        return config, rows > config.block_m and not config.gluon

    return set(map(kernel_for, range(1, 3000))) - set(map(kernel_for, WARM_UP_ROWS))


def test_warming_up_reaches_every_tile():
    assert call_offline(kernels_not_warmed_up, (80, 90, 121)) == [set()] * 3


def rows_padded_beyond_the_smallest_tile(gpu):
    tiles = {rows: gemm_config(rows, Gpu(gpu.arch, 132)).block_m for rows in range(161, 1100)}
    return [rows for rows, tile in tiles.items() if rows + -rows % tile > rows + -rows % 64], set(tiles.values())


def test_hoppers_larger_tiles_add_no_padding():
    assert call_offline(rows_padded_beyond_the_smallest_tile, (90,)) == [([], {64, 128, 144, 160})]


def launches(arch):
    weight = torch.empty(256, 3072, dtype=torch.bfloat16)
    head = weights.Int8Head.empty_like(weight)
    for tokens in WARM_UP_ROWS[1:]:
        if tokens == 16 or (arch == 121 and tokens in (32, 64)):  # sm_121 has the least shared memory
            exact_kernel(weight[:tokens], head, weight, weight[0, :256])
        else:
            kernel(weight[:tokens], head, weight[0, :256])
        if arch == 90 and tokens > 32:
            gemm.multiply(weight[:tokens], head, None, torch.empty(tokens, 256))  # fp32 logits


@pytest.mark.machine_code
def test_every_tile_compiles_within_the_shared_memory_of_its_gpus():
    kernels = compile_launches(launches, archs=(80, 90, 121))
    assert [compiled.arch for compiled in kernels if compiled.name == "_persistent_product"] == [90] * 12
    for compiled in kernels:
        assert compiled.shared <= SHARED_LIMIT[90 if compiled.name == "_persistent_product" else 121], compiled[:5]
        assert not compiled.spilled, compiled[:5]
        assert compiled.name != "_product" or (".s8.s8" in compiled.ptx and "cp.async" in compiled.ptx)
