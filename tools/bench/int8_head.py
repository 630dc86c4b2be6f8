"""The quantized lm-head's modes beside cuBLAS bf16, the read floor and, where they load, vLLM's quantized heads."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from bench.int8_head_peers import ONLINE, W8A16, Product, load_peers
from bench.int8_head_states import MODELS, RealHead, real_head, widened
from bench.timing import check_target, print_table, read_floor_us, replay_us, require_gpu
from forkq_kernels.int8_head import (
    EXACT_MAX_TOKENS,
    EXACT_TOP_K,
    Int4Head,
    exact_linear,
    linear,
    quantize,
    shortlist_linear,
)
from forkq_kernels.int8_head.exact import multiply_exact
from forkq_kernels.int8_head.shortlist import multiply_shortlist

SHAPES = ((248320, 3072), (151936, 4096))  # Qwen3.5-122B, Qwen3-8B
TOKENS = (1, 8, 13, 16, 24, 32, 48, 64, 128, 129, 161, 193, 256, 257, 320, 512, 2048, 8192)
RECOMPUTED_TOKENS = (1, 4, 8, 16, 32, 64)
PEER_MAX_TOKENS = 256
CUBLAS = "cuBLAS bf16"


def timed(product: Product, x: torch.Tensor) -> float:
    """A head is many times the size of L2, so one copy is always cold."""
    return replay_us([partial(product, x)], replays=7 if len(x) <= 512 else 3)


def plain_mode(weight: torch.Tensor) -> list[bool]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    head = quantize(weight)
    scratch = (torch.cuda.max_memory_allocated() - before - head.values.nbytes) / 2**20

    # The targets compare with heads of the same 8-bit weights.
    peers: dict[str, Product] = {CUBLAS: partial(F.linear, weight=weight), **load_peers(W8A16, weight)}
    products: dict[str, Product] = {"INT8": partial(linear, head=head), **peers, **load_peers(ONLINE, weight)}
    products["INT8, not equalized"] = partial(linear, head=quantize(weight, equalize=False))
    floor = read_floor_us(head.values.nbytes)
    times: dict[int, dict[str, float]] = {}
    for tokens in TOKENS:
        x = torch.randn(tokens, head.hidden, dtype=weight.dtype, device="cuda")
        expected = F.linear(x[-16:], weight).float()
        times[tokens] = {}
        for name, product in list(products.items())[: None if tokens <= PEER_MAX_TOKENS else 2]:
            if not (product(x)[-16:] - expected).norm() < (0.12 if name in ONLINE else 0.02) * expected.norm():
                sys.exit(f"{name} is wrong at {tokens} rows")
            times[tokens][name] = timed(product, x)
        torch.cuda.empty_cache()

    print_table(
        f"{len(weight)} × {head.hidden}, µs a call; reading the int8 bytes takes {floor:.1f}",
        ["Rows", *products],
        ([tokens, *map(row.get, products)] for tokens, row in times.items()),
    )

    def worst(ratio: Callable[[dict[str, float]], float], low: int, high: int) -> float:
        return min(ratio(row) / row["INT8"] for tokens, row in times.items() if low <= tokens <= high)

    lead = worst(lambda row: min(row[name] for name in peers), 1, 64)
    return [
        check_target("% of the floor, to 16 rows", worst(lambda row: 100 * floor, 1, 16), at_least=93, guard=90),
        check_target("% of the floor, 64 rows", worst(lambda row: 100 * floor, 64, 64), at_least=85, guard=75),
        check_target(f"× the best of {', '.join(peers)}, to 64 rows", lead, at_least=1),
        check_target("× cuBLAS, 128 rows", worst(lambda row: row[CUBLAS], 128, 128), at_least=1),
        check_target("× cuBLAS, 129 to 512 rows", worst(lambda row: row[CUBLAS], 129, 512), at_least=0.97, guard=0.8),
        check_target("× cuBLAS, 513 to 8192 rows", worst(lambda row: row[CUBLAS], 513, 8192), at_least=0.8),
        check_target("MiB to quantize, beyond the two copies", scratch, at_most=256),
    ]


def recomputing_modes(name: str, case: RealHead) -> dict[int, dict[str, float]]:
    """Check and time both modes. A batch takes its rows from all over the texts, so that few share candidates."""
    weight = case.weight
    int8, int4 = quantize(weight, case.gain), Int4Head.empty_like(weight).set_gain(case.gain).fill(weight)
    states = case.states[torch.randperm(len(case.states))[:EXACT_MAX_TOKENS]]
    times, table = {}, []
    for tokens in RECOMPUTED_TOKENS:
        x = states[:tokens]
        expected = F.linear(x, weight)
        exact, short = torch.empty_like(expected), torch.empty_like(expected)
        counts = (
            int(multiply_exact(x, int8, weight, None, exact, len(weight))),
            int(multiply_shortlist(x, int4, weight, None, short, len(weight))),
        )
        for out, top_k in ((exact, EXACT_TOP_K), (short, 1)):
            best, outputs = out.topk(top_k)
            # One step of bf16 is allowed, since cuBLAS sums in another order.
            for found in (best, expected.gather(1, outputs)):
                torch.testing.assert_close(found, expected.topk(top_k).values, rtol=2**-7, atol=1e-3)
        products: dict[str, Product] = {
            "exact": partial(exact_linear, head=int8, weight=weight),
            "shortlist": partial(shortlist_linear, head=int4, weight=weight),
            CUBLAS: partial(F.linear, weight=weight),
        }
        times[tokens] = {label: timed(product, x) for label, product in products.items()}
        table.append([tokens, *counts, *times[tokens].values()])
    header = ["Rows", "Recomputed in exact", "In shortlist", *products]
    print_table(f"{name}, {len(weight)} × {weight.shape[1]}, µs a call", header, table)
    return times


def real_candidates(name: str) -> list[bool]:
    times = recomputing_modes(f"The states of {name}", widened(real_head(name).to("cuda"), *SHAPES[0]))

    def worst(mode: str, peer: str, high: int) -> float:
        return min(row[peer] / row[mode] for tokens, row in times.items() if tokens <= high)

    return [
        check_target("× cuBLAS in exact mode, to 16 rows", worst("exact", CUBLAS, 16), at_least=1.7),
        check_target("× cuBLAS with the shortlist, to 8 rows", worst("shortlist", CUBLAS, 8), at_least=3),
        check_target("× exact mode with the shortlist", worst("shortlist", "exact", EXACT_MAX_TOKENS), at_least=1),
    ]


def many_candidates(weight: torch.Tensor) -> None:
    """Normal logits have no few that stand out. Where all rows are the same, every one is a candidate."""
    states = torch.randn(EXACT_MAX_TOKENS, weight.shape[1]).to(weight)
    recomputing_modes("Random weights", RealHead(states, weight, None))
    recomputing_modes("Identical rows", RealHead(states, weight[:1].repeat(len(weight), 1), None))


def random_head(shape: tuple[int, int]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(require_gpu())
    torch.manual_seed(0)
    met = [target for name in MODELS for target in real_candidates(name)]
    many_candidates(random_head(SHAPES[0]))
    for shape in SHAPES:
        met += plain_mode(random_head(shape))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
