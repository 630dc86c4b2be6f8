"""The accuracy of the lm-head's modes, and of vLLM's own quantized heads, on real hidden states.

With a GPU it measures the kernels, and without one the same arithmetic in torch. Where vLLM's heads do not load,
their number formats are simulated.
"""

import argparse
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from bench.int8_head_peers import ONLINE, SIMULATED, Product, load_peers
from bench.int8_head_states import GPT2, MODELS, RealHead, real_head
from bench.timing import check_target, print_table, require_gpu
from forkq_kernels.int8_head import EXACT_TOP_K, MODES, linear, project, quantize, quantize_for, reference

Scores = dict[str, dict[str, float]]

STOCK, PLAIN = "Stock, rounded to bf16", "Int8, not equalized"
COLUMNS = {
    "greedy": "Same greedy token, %",
    "top 20": "Top 20 with their logits, %",
    "top 64": "Same top 64, %",
    "distance": "Total variation, ‰",
    "normalizer": "Shift of the logprobs, ‰",
}
# How far the order of an fp32 sum may move a logit, relative to a row's largest. It decides a rare rounding.
SUMMATION = 2e-6


def our_heads(case: RealHead) -> dict[str, Product]:
    heads: dict[str, Product] = {PLAIN: partial(linear, head=quantize(case.weight, equalize=False))}
    for mode in MODES:
        heads[mode] = partial(project, mode, head=quantize_for(mode, case.weight, case.gain), weight=case.weight)
    return heads


def vllm_heads(case: RealHead) -> dict[str, Product]:
    loaded = load_peers(ONLINE, case.weight) if case.weight.is_cuda else {}
    return loaded | {f"{name}, simulated": load(case.weight) for name, load in SIMULATED.items() if name not in loaded}


def batches(states: torch.Tensor) -> Iterator[torch.Tensor]:
    """On a GPU, of a size for every tile of the kernels."""
    for size in itertools.cycle((1, 2, 5, 8, 16, 32, 64) if states.is_cuda else (64,)):
        if not len(states):
            return
        yield states[:size]
        states = states[size:]


def score(case: RealHead, heads: dict[str, Product]) -> Scores:
    """The means of COLUMNS. Tokens are compared with the stock head's, and probabilities with those of fp32 logits."""
    weight, scores = case.weight.float(), defaultdict(lambda: dict.fromkeys(COLUMNS, 0.0))  # type: ignore[var-annotated]
    for x in batches(case.states):
        truth = F.linear(x.float(), weight)
        stock, probabilities = truth.to(x.dtype), truth.softmax(1)
        greedy, normalizer = stock.float().argmax(1), stock.float().logsumexp(1)
        best, top = truth.topk(EXACT_TOP_K)
        slack = SUMMATION * truth.abs().amax(1, keepdim=True)
        low, high = (best - slack).to(x.dtype), (best + slack).to(x.dtype)
        for name, product in ({STOCK: None} | heads).items():
            logits = (product(x) if product else stock).float()
            own, ranked = logits.gather(1, top), logits.topk(EXACT_TOP_K).values
            unquantized = (low <= own) & (own <= high)
            figures = {
                "greedy": 100 * (logits.argmax(1) == greedy),
                "top 20": 5 * unquantized[:, :20].sum(1),
                "top 64": 100 * (unquantized & (ranked <= high)).all(1),
                "distance": 500 * logits.softmax(1).sub_(probabilities).abs_().sum(1),
                "normalizer": 1000 * (logits.logsumexp(1) - normalizer).abs(),
            }
            for column, values in figures.items():
                scores[name][column] += float(values.sum())
    return {name: {column: total / len(case.states) for column, total in row.items()} for name, row in scores.items()}


def candidate_counts(case: RealHead) -> dict[str, torch.Tensor]:
    """How many outputs are recomputed for each state."""
    int8, int4 = quantize(case.weight, case.gain), quantize_for("shortlist", case.weight, case.gain)
    counts, vocabulary = defaultdict(list), len(case.weight)
    for x in case.states.split(64):
        logits = reference.approximate(x, int8, None)
        for label, top_k in (("exact, for the best token", 1), ("exact", EXACT_TOP_K)):
            counts[label].append(reference.candidates(x, int8, logits, vocabulary, x.dtype, top_k).sum(1))
        logits = reference.approximate(x, int4, None)
        counts["shortlist"].append(reference.shortlisted(x, logits, vocabulary, x.dtype).sum(1))
    return {label: torch.cat(parts).float() for label, parts in counts.items()}


def check_targets(name: str, scores: Scores, counts: dict[str, torch.Tensor]) -> list[bool]:
    plain, shortlist = scores[PLAIN], scores["shortlist"]
    return [
        check_target("% same greedy under 1", scores["1"]["greedy"], at_least=95 if name == GPT2 else plain["greedy"]),
        check_target("median candidates for the best", float(counts["exact, for the best token"].median()), at_most=32),
        check_target("% same top 64 in exact mode", scores["exact"]["top 64"], at_least=100),
        check_target("% same greedy with the shortlist", shortlist["greedy"], at_least=99.9),
        check_target("% of the top 20 with the shortlist", shortlist["top 20"], at_least=97),
        check_target("‰ total variation with the shortlist", shortlist["distance"], at_most=plain["distance"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders, or names on Hugging Face")
    device, met = "cuda" if torch.cuda.is_available() else "cpu", []
    names = parser.parse_args().models
    print(require_gpu() if device == "cuda" else f"CPU, torch {torch.__version__}")
    for name in names:
        case = real_head(name).to(device)
        scores, counts = score(case, our_heads(case) | vllm_heads(case)), candidate_counts(case)
        table = ([head, *row.values()] for head, row in scores.items())
        print_table(f"{name}, {len(case.states)} hidden states", ["Head", *COLUMNS.values()], table)
        table = ([label, *(int(count.quantile(q)) for q in (0.5, 0.99, 1))] for label, count in counts.items())
        print_table("Outputs recomputed for a state", ["Mode", "Median", "99th percentile", "Most"], table)
        met += check_targets(name, scores, counts)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
