"""Exact mode's guarantee for the 64 likeliest outputs, on heads that are built to break it.

The weights and activations are small integers times a power of two. Their fp32 sums are then exact in any order, so
the unquantized logits are known to the bit, ties included.
"""

import pytest
import torch

from forkq_kernels import int8_head
from forkq_kernels.int8_head import EXACT_TOP_K, activations, exact, quantize, reference, threshold
from forkq_kernels.int8_head.ranks import BUCKETS
from tests.kernels.test_int8_head import DEVICE, unquantized

HIDDEN = 72
OUTPUTS = BUCKETS + 300
GPU = pytest.mark.gpu


def by_kernels(x, head, weight, bias, vocabulary, dtype):
    out = x.new_full((len(x), len(weight)), torch.nan, dtype=dtype)
    exact.multiply_exact(x, head, weight, bias, out, vocabulary)
    return out


def integers(limit, *shape):
    return torch.randint(-limit, limit + 1, shape).float()


def clusters():
    """Two opposite clusters, which the mean row does not help with. Within one, rows differ by about int8's error."""
    return integers(250, HIDDEN) * torch.randn(OUTPUTS, 1).sign() + integers(1, OUTPUTS, HIDDEN)


def duplicates():
    """Many rows tie with the 64th."""
    return clusters()[torch.randint(30, (OUTPUTS,))]


def shared_buckets():
    """The best rows come in pairs that share a bucket."""
    weight = clusters()
    weight[300:BUCKETS] = integers(3, BUCKETS - 300, HIDDEN)
    weight[BUCKETS:] = weight[:300] + integers(1, 300, HIDDEN)
    return weight


def common_offset():
    """As in GPT-2, the logits lie far from zero and close together, so rounding decides their order."""
    return 240 + integers(8, OUTPUTS, HIDDEN)


def uneven():
    """Each row has one weight that dwarfs the others, so error bounds differ widely."""
    return integers(2, OUTPUTS, HIDDEN).scatter(1, torch.randint(HIDDEN, (OUTPUTS, 1)), integers(255, OUTPUTS, 1))


FAMILIES = [clusters, duplicates, shared_buckets, common_offset, uneven]


def adversary(family, seed, dtype):
    """``x``, the weight, the bias, the number of real outputs, and a gain that has nothing to do with ``x``."""
    torch.manual_seed(seed)
    x, weight = integers(15, 3, HIDDEN), family()
    x[1] = -x[1].abs()
    scale = (2**-8, 2**-14, 2**-8)[seed % 3]  # the second makes fp16 logits subnormal
    bias = (integers(20, OUTPUTS) * scale**2).to(DEVICE, dtype) if seed % 2 else None
    vocabulary = OUTPUTS - 37 * (seed % 4)
    weight[vocabulary:] = 0
    gain = torch.randn(HIDDEN).mul(3).exp()
    return (x * scale).to(DEVICE, dtype), (weight * scale).to(DEVICE, dtype), bias, vocabulary, gain


def holds(out, truth):
    """Outputs that reach the 64th unquantized logit have their own, and all others stay below it."""
    last = truth.topk(min(EXACT_TOP_K, truth.shape[1])).values[:, -1:]
    return bool(torch.where(truth >= last, out == truth, out < last).all())


def outcome(run, family, seed, dtype, logits_dtype):
    x, weight, bias, vocabulary, gain = adversary(family, seed, dtype)
    head = quantize(weight, gain)
    results = (
        run(x, head, weight, bias, vocabulary, logits_dtype),
        int8_head.linear(x, head, bias, logits_dtype),
        unquantized(x, weight, bias).to(logits_dtype),
    )
    return [logits[:, :vocabulary] for logits in results]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("run", "dtype", "seeds"),
    [
        (reference.exact, torch.bfloat16, 24),
        (reference.exact, torch.float16, 24),
        (by_kernels, torch.float16, 2),
        pytest.param(by_kernels, torch.float16, 24, marks=GPU),
        pytest.param(by_kernels, torch.bfloat16, 24, marks=GPU),
    ],
)
def test_the_64_likeliest_have_their_unquantized_logits(family, run, dtype, seeds):
    int8_alone = []
    for seed in range(seeds):
        out, plain, truth = outcome(run, family, seed, dtype, torch.float32 if seed % 5 == 0 else dtype)
        assert holds(out, truth), seed
        int8_alone.append(holds(plain, truth))
    assert not all(int8_alone)


@pytest.mark.parametrize("run", [reference.exact, by_kernels])
def test_the_bound_is_tight_for_activations_along_the_error(run):
    """Int8 lowers 70 rows by their whole bound, and raises the 70 opposite ones, which truly lie just below them."""
    torch.manual_seed(0)
    weight = torch.cat([integers(250, 1, 64).expand(70, 64), integers(250, 100, 64)]).to(DEVICE) / 256
    weight = torch.cat([weight, -weight]).half()
    head = quantize(weight, torch.rand(64) * 4)
    error = head.equalizer.weights(weight[:1]) - head.levels(slice(1)) * head.scales[0]
    basis = head.equalizer.activations(torch.eye(64, device=DEVICE))
    x = torch.linalg.solve(basis.T, error[0] / error.norm())[None].half()
    bound = head.norms[0, 0]

    wanted = torch.full((340,), -100.0, device=DEVICE)
    wanted[:70], wanted[170:240] = 0.02, 0
    bias = (wanted * bound - unquantized(x, weight)[0]).float()
    assert run(x, head, weight, bias, 340, torch.float32).topk(70).indices.max() < 70
    head.norms[0] *= 0.95
    assert run(x, head, weight, bias, 340, torch.float32).topk(70).indices.min() >= 170


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("run", [reference.exact, by_kernels, pytest.param(by_kernels, marks=GPU, id="on_a_gpu")])
def test_an_int8_logit_that_overflows_is_recomputed(run):
    """The first rows' large terms cancel. Their int8 errors do not, and pass fp16's range in both directions."""
    torch.manual_seed(0)
    x, weight = integers(15, 3, HIDDEN // 2).repeat(1, 2) * 128, integers(3, OUTPUTS, HIDDEN) / 64
    large = integers(15, 20, HIDDEN // 2) * 1024
    weight[:20] = torch.cat([large, -large], 1)
    bias = torch.zeros(OUTPUTS).index_fill(0, torch.arange(20), 2048)
    x, weight, bias = (tensor.to(DEVICE).half() for tensor in (x, weight, bias))
    head, truth = quantize(weight), unquantized(x, weight, bias).half()
    plain = int8_head.linear(x, head, bias)
    assert truth.isfinite().all() and plain.isneginf().any() and plain.isposinf().any()
    assert holds(run(x, head, weight, bias, OUTPUTS, torch.float16), truth)


@pytest.mark.parametrize("run", [reference.exact, by_kernels])
def test_a_shard_with_fewer_than_64_tokens_is_recomputed_whole(run):
    x, weight, _, _, _ = adversary(clusters, 0, torch.float16)
    out = run(x, quantize(weight[:128]), weight[:128], None, 40, torch.float16)
    assert torch.equal(out[:, :40], unquantized(x, weight[:40]).half())


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_need_no_communication(family):
    x, weight, bias, vocabulary, gain = adversary(family, 3, torch.bfloat16)
    shards = [
        int8_head.exact_linear(x, quantize(weight[rows], gain), weight[rows], bias[rows], None, vocabulary - rows.start)
        for rows in (slice(start, start + 310) for start in range(0, OUTPUTS, 310))  # the last is all padding
    ]
    assert holds(torch.cat(shards, 1)[:, :vocabulary], unquantized(x, weight, bias)[:, :vocabulary].bfloat16())


@pytest.mark.parametrize("family", [clusters, uneven])
def test_penalties_and_masks_keep_the_order_of_all_that_stays_at_the_64th_logit(family):
    compared = 0
    for seed in range(0, 24, 3):
        out, _, truth = outcome(reference.exact, family, seed, torch.bfloat16, torch.float32)
        last = truth.topk(EXACT_TOP_K).values[:, -1:]
        seen, forbidden = (torch.rand_like(truth) < share for share in (0.3, 0.5))
        ours, theirs = (
            torch.where(seen, torch.where(logits > 0, logits / 1.001, logits * 1.001) - 1e-4, logits)
            .masked_fill(forbidden, -torch.inf)
            .sort(descending=True, stable=True)
            for logits in (out, truth)
        )
        covered = theirs.values >= last
        assert torch.equal(ours.values >= last, covered)
        assert torch.equal(ours.indices[covered], theirs.indices[covered])
        assert torch.equal(ours.values[covered], theirs.values[covered])
        compared += int(covered.sum())
    assert compared > 24 * 16


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rank", [1, EXACT_TOP_K, BUCKETS])
def test_the_threshold_is_that_rank_among_the_buckets(rank, monkeypatch):
    monkeypatch.setattr(threshold, "MAX_DEPTH", 2)
    torch.manual_seed(rank)
    vocabulary = 4 * BUCKETS + 5
    out = (torch.randn(3, vocabulary + 11) + torch.tensor([[-100], [-1.5], [100]])).to(DEVICE)
    out[:, vocabulary:], out[:, 7], out[0, 8], out[1, 9::BUCKETS] = 1000, torch.nan, torch.inf, -torch.inf
    stats, count = out.new_zeros((3, activations.STATS.value)), out.new_ones(1, dtype=torch.int32)
    threshold.find_thresholds(out, None, stats, vocabulary, rank, count)
    for found, row in zip(stats[:, activations.THRESHOLD.value].tolist(), out[:, :vocabulary].tolist(), strict=True):
        bests = [max(logit for logit in row[bucket::BUCKETS] if logit == logit) for bucket in range(BUCKETS)]
        assert found == sorted(bests)[-rank]
    assert count == 0
