"""The head's change of basis, and finding the final norm."""

import pytest
import torch
from torch import nn

from forkq_kernels import int8_head
from forkq_kernels.int8_head import activations, final_norm_gain, quantize
from tests.kernels.test_int8_head import DEVICE, problem, unquantized


@pytest.mark.parametrize("hidden", [5, 40, 96, 576])
def test_the_change_of_basis_keeps_the_logits(hidden):
    x, weight, _ = problem(3, 200, hidden, torch.bfloat16)
    equalizer = quantize(weight, torch.linspace(-9, 30, hidden)).equalizer
    logits = (
        unquantized(equalizer.activations(x), equalizer.weights(weight)) + equalizer.offset_terms(x).sum(1)[:, None]
    )
    torch.testing.assert_close(logits, unquantized(x, weight), rtol=0, atol=1e-5)


@pytest.mark.parametrize("hidden", [40, 96, 576])
def test_the_kernel_reports_how_far_its_planes_are_from_the_activations(hidden):
    x, weight, _ = problem(2, 200, hidden, torch.float16)
    head = quantize(weight + 1, torch.linspace(-9, 30, hidden))
    planes, stats = activations.quantize_activations(x, head, 2, bounds=True)
    scale, offset, norm, lost, offset_error = stats[:, :5].double().T
    expected = head.equalizer.activations(x).double()
    distance = ((planes[::2].double() * 254 + planes[1::2]) * scale[:, None] - expected).norm(dim=1)
    assert (distance <= lost).all() and (lost < 2e-4 * norm).all()
    torch.testing.assert_close(norm, expected.norm(dim=1), rtol=1e-5, atol=0)
    assert ((offset - head.equalizer.offset_terms(x).sum(1)).abs() <= offset_error).all()


def test_a_shared_row_and_a_large_gain_cost_little_accuracy():
    torch.manual_seed(0)
    gain = torch.ones(256).index_fill(0, torch.tensor([3, 99]), 40)
    x = (torch.randn(16, 256) * gain).to(DEVICE, torch.bfloat16)
    weight = (torch.randn(500, 256) + 8 * torch.randn(256)).to(x)
    plain, without_gain, with_gain = (
        torch.dist(int8_head.linear(x, head, dtype=torch.float32), unquantized(x, weight))
        for head in (quantize(weight, equalize=False), quantize(weight), quantize(weight, gain))
    )
    assert without_gain < plain / 4 and with_gain < without_gain / 1.5


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, 1e30])
def test_a_degenerate_gain_or_row_spoils_no_other_logit(value):
    x, weight, _ = problem(4, 100, 64, torch.bfloat16)
    truth = unquantized(x, weight)[:, 1:]
    weight[0] = value
    for gain in (torch.full((64,), value), torch.ones(64).index_fill(0, torch.tensor(9), value)):
        logits = int8_head.linear(x, quantize(weight, gain), dtype=torch.float32)
        assert torch.dist(logits[:, 1:], truth) < 0.03 * truth.norm()


def test_the_gain_outlasts_a_refill_and_must_fit():
    _, weight, _ = problem(1, 100, 64, torch.bfloat16)
    gain = torch.linspace(1, 9, 64)
    refilled = quantize(-weight, gain).fill(weight)
    assert torch.equal(refilled.values, quantize(weight, gain).values)
    assert not torch.equal(refilled.values, quantize(weight).values)
    with pytest.raises(ValueError, match=r"gain must be \[64\], not \[9\]"):
        quantize(weight, gain[:9])


class GemmaRMSNorm(nn.RMSNorm):
    pass


def norm(gain, hidden=8, kind=nn.RMSNorm):
    module = kind(hidden)
    nn.init.constant_(module.weight, gain)
    return module


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ({"model.layers.0.norm": norm(2), "model.norm": norm(3), "lm_head": None}, 3),
        ({"transformer.ln_f": norm(3, kind=nn.LayerNorm), "transformer.q_norm": norm(2), "lm_head": None}, 3),
        ({"model.norm": norm(3, kind=GemmaRMSNorm), "lm_head": None}, 4),
        ({"text.model.final_layernorm": norm(3), "text.lm_head": None, "vision.norm": norm(2)}, 3),
        ({"layers.7.shared_head.norm": norm(3), "layers.7.shared_head.head": None, "norm": norm(2)}, 3),
        ({"model.layers.0.norm": norm(2), "model.norm": norm(3, hidden=4), "lm_head": None}, None),
    ],
)
def test_finds_the_norm_before_the_head(modules, expected):
    model, head = nn.Module(), nn.Linear(8, 3)
    for name, module in modules.items():
        parent, (*path, last) = model, name.split(".")
        for part in path:
            parent = parent._modules.setdefault(part, nn.Module())
        parent.add_module(last, module or head)
    gain = final_norm_gain(model, head, 8)
    assert gain is None if expected is None else gain.tolist() == [expected] * 8
