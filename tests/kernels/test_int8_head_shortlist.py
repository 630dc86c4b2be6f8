"""The 4-bit pass and its shortlist, and the functions that serve any mode."""

import re

import pytest
import torch
import triton

from forkq_kernels import int8_head
from forkq_kernels.int8_head import EXACT_MAX_TOKENS, MODES, Int4Head, activations, quantize_for, reference, shortlist
from forkq_kernels.int8_head.ranks import SHORTLIST_RANK
from tests.kernels.offline import SHARED_LIMIT, compile_launches
from tests.kernels.test_int8_head import DEVICE, DTYPES, problem, unquantized


def by_kernels(x, head, weight, bias, vocabulary, dtype):
    out = x.new_full((len(x), len(weight)), torch.nan, dtype=dtype)
    shortlist.multiply_shortlist(x, head, weight, bias, out, vocabulary)
    return out


def test_four_bits_come_near_the_best_error_for_normal_weights_in_a_quarter_of_the_bytes():
    weight = torch.randn(300, 3072, generator=torch.Generator().manual_seed(0)).bfloat16()
    head = quantize_for("shortlist", weight)
    rows = head.equalizer.weights(weight)
    assert 0.1 < torch.dist(head.levels() * head.scales[:, None], rows) / rows.norm() < 0.11
    assert head.nbytes < 0.27 * weight.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "outputs", "hidden"), [(1, 200, 576), (17, 131, 100), (33, 64, 256)])
def test_the_pass_multiplies_every_byte_as_its_two_nibbles(tokens, outputs, hidden, dtype):
    x, weight, bias = problem(tokens, outputs, hidden, dtype, biased=tokens > 1)
    head = quantize_for("shortlist", weight)
    head.values.copy_(torch.randint(-128, 128, head.values.shape, generator=torch.Generator().manual_seed(0)))
    out = x.new_full((tokens, outputs), torch.nan, dtype=torch.float32)
    stats = shortlist.multiply_int4(x, head, bias, out).double()

    level_of = torch.tensor([*range(8, 128, 16), *range(-120, 0, 16)], device=DEVICE)
    unsigned = head.values.view(torch.uint8).long()
    levels = level_of[torch.cat([unsigned % 16, unsigned // 16], 1)]
    assert torch.equal(head.levels(), levels.float())
    high = activations.quantize_activations(x, head, tokens, bounds=False)[0][::2]
    expected = unquantized(high * stats[:, :1] * 254, levels * head.scales[:, None], bias) + stats[:, 1:2]
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    assert torch.dist(out, reference.approximate(x, head, bias)) < 1e-3 * out.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("run", [reference.shortlist, by_kernels])
def test_the_best_outputs_are_recomputed_and_padding_takes_no_place(run, dtype):
    x, weight, bias = problem(3, 2100, 64, dtype, biased=True)
    x[1] = 0
    weight[1500:], bias[1500:] = 0, 60
    head = quantize_for("shortlist", weight)
    out = run(x, head, weight, bias, 1500, torch.float32)[:, :1500]
    truth = unquantized(x, weight, bias)[:, :1500].float()
    assert torch.equal(out[1], bias[:1500].float())
    for ours, theirs in zip(out[::2], truth[::2], strict=True):
        torch.testing.assert_close(tuple(ours.topk(20)), tuple(theirs.topk(20)))
        assert SHORTLIST_RANK <= ((ours - theirs).abs() < 1e-5).sum() < 1.3 * SHORTLIST_RANK


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_other_tokens_change_nothing_and_empty_ones_cost_nothing():
    x, weight, _ = problem(4, 600, 32, torch.float16)
    head = quantize_for("shortlist", weight)
    x[1], x[2, 5] = 0, torch.nan
    out = x.new_empty((3, 600))
    assert SHORTLIST_RANK <= shortlist.multiply_shortlist(x[:3], head, weight, None, out, 600) < SHORTLIST_RANK + 9
    assert not out[1].any() and out[2].isnan().all()
    assert torch.equal(by_kernels(x[::3], head, weight, None, 600, x.dtype)[0], out[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(0,), (), (2, 3), (EXACT_MAX_TOKENS + 1,)])
def test_every_mode_projects_any_leading_shape(mode, shape):
    _, weight, bias = problem(1, 700, 48, torch.bfloat16, biased=True)
    x = torch.randn(*shape, 48, generator=torch.Generator().manual_seed(0)).to(weight)
    kept = weight if int8_head.keeps_weight(mode) else weight[:0]
    out = int8_head.project(mode, x, quantize_for(mode, weight), kept, bias, torch.float32)
    error = 1e-5 if int8_head.keeps_weight(mode) else 0.02
    truth = unquantized(x, weight, bias).float()
    torch.testing.assert_close(out.topk(20).values, truth.topk(20).values, rtol=0, atol=error)


@pytest.mark.parametrize(("mode", "error"), [("1", 0.02), ("shortlist", 0.15)])
@pytest.mark.parametrize("factor", [2.0**-90, 2.0**70, 2.0**110])
def test_weights_whose_squares_do_not_fit_fp32_are_quantized_as_well_as_others(mode, error, factor):
    x, weight, _ = problem(8, 2100, 64, torch.bfloat16)
    weight *= factor
    out, truth = reference.approximate(x, quantize_for(mode, weight), None).double(), unquantized(x, weight)
    assert torch.dist(out, truth) < error * truth.norm()


@pytest.mark.parametrize("mode", MODES)
def test_one_huge_row_is_the_greedy_token_just_where_it_should_be(mode):
    x, weight, _ = problem(8, 2100, 64, torch.bfloat16)
    x[1::2], weight[7] = -x[::2], weight[7] * 1e25
    out = int8_head.project(mode, x, quantize_for(mode, weight), weight)
    assert out.isfinite().all() and torch.equal(out.argmax(1) == 7, unquantized(x, weight).argmax(1) == 7)


def test_refuses_an_unknown_mode_and_the_head_of_another():
    x, weight, _ = problem(2, 70, 48, torch.bfloat16)
    with pytest.raises(ValueError, match="one of 1, exact, shortlist, not '0'"):
        quantize_for("0", weight)
    for mode, other in [("1", "shortlist"), ("exact", "shortlist"), ("shortlist", "1")]:
        with pytest.raises(ValueError, match="make it with quantize_for"):
            int8_head.project(mode, x, quantize_for(other, weight), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["exact", "shortlist"])
def test_graphs_of_a_large_vocabulary_agree_with_torch_and_need_no_compiling(mode, monkeypatch):
    x, weight, bias = problem(EXACT_MAX_TOKENS, 270_000, 576, torch.bfloat16, biased=True)
    head = quantize_for(mode, weight)

    def serve(x):
        return int8_head.project(mode, x, head, weight, bias, torch.float32)

    int8_head.warm_up(serve, head, x.dtype)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    for tokens in (1, 3, 8, 13, 32, 50, 64):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # capture fails on any synchronisation with the host
            captured = serve(x[:tokens])
        for _ in range(3):
            x.neg_()
            head.fill(weight.copy_(weight.roll(1, 0)))
            graph.replay()
            assert torch.equal(captured, serve(x[:tokens]))
            truth = unquantized(x[:tokens], weight, bias).float()
            torch.testing.assert_close(captured.topk(20).values, truth.topk(20).values, rtol=1e-4, atol=1e-4)


def launches(arch):
    weight = torch.empty(248320, 3072, dtype=torch.bfloat16)  # never touched, so it takes no memory
    head = Int4Head(weight.view(torch.int8)[:, :1536], torch.empty(1), torch.empty(1), 3072)
    bias = torch.empty(248320, dtype=torch.bfloat16)
    shortlist.multiply_shortlist(weight[:8], head, weight, bias, bias.expand(8, -1), 248077)
    for tokens in (32, 64):
        shortlist.multiply_int4(weight[:tokens], head, bias, bias.expand(tokens, -1))


@pytest.mark.machine_code
def test_the_kernels_compile_and_unpack_a_word_at_a_time():
    for compiled in compile_launches(launches, archs=(80, 90, 121)):
        assert compiled.shared <= SHARED_LIMIT[121] and not compiled.spilled, compiled[:5]
        if compiled.name == "_int4_product":
            assert ".s8.s8" in compiled.ptx and "cp.async" in compiled.ptx and "lop3" in compiled.ptx
            assert not re.search(r"(?s)\b(st\.shared|stmatrix).*mma\.", compiled.ptx)  # the levels stay in registers
