"""EXL3 layers beside their peers on the same GPU: ``python -m bench.exl3``. Needs about 20 GB of GPU memory."""

import argparse
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from forkq_kernels.command.machine import Machine
from forkq_kernels.exl3.experts import routed_experts
from forkq_kernels.exl3.headers import Layer
from forkq_kernels.exl3.linear import linear
from forkq_kernels.exl3.shards import Cut, Member, Shard

from .exl3_dense import dense
from .exl3_weights import random_packed
from .timing import check_target, print_table, replay_us, require_gpu

INPUTS, OUTPUTS = 4096, 8192
HIDDEN, INNER, EXPERTS, TOP_K, LIMIT = 4096, 2048, 256, 6, 10.0  # DeepSeek-V4-Flash
TOKENS = (1, 8, 64, 512, 2048)
EXPERT_KINDS = [(2, "mcg"), (3, "mul1")]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def bf16_experts(x: Tensor, gate_up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    """Only the two grouped products and the activation: the rows come sorted, and are not combined."""
    gate, up = F.grouped_mm(x, gate_up.mT, offs=ends).chunk(2, 1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)


def experts() -> list[bool]:
    plain = randn(EXPERTS, 2 * INNER, HIDDEN), randn(EXPERTS, HIDDEN, INNER)
    packed = [
        (
            random_packed(HIDDEN, [INNER, INNER], bits, codebook, EXPERTS, "cuda"),
            random_packed(INNER, [HIDDEN], bits, codebook, EXPERTS, "cuda"),
        )
        for bits, codebook in EXPERT_KINDS
    ]
    table, slowest = [], {}
    for tokens in TOKENS:
        x, sorted_x = randn(tokens, HIDDEN), randn(tokens * TOP_K, HIDDEN)
        routes = [torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K) for _ in range(24)]  # keeps L2 cold
        ends = [ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int() for _, ids in routes]
        peer = replay_us([partial(bf16_experts, sorted_x, *plain, end) for end in ends], 3)
        ours = [
            replay_us([partial(routed_experts, x, *weights, ids, shares, limit=LIMIT) for shares, ids in routes], 3)
            for weights in packed
        ]
        table.append([tokens, peer, *(f"{time:.0f} ({peer / time:.2f}×)" for time in ours)])
        slowest[tokens] = peer / max(ours)
    header = ["tokens", "bf16 grouped_mm", *(f"{bits} bits {codebook}" for bits, codebook in EXPERT_KINDS)]
    print_table("One expert layer of DeepSeek-V4-Flash, µs (speed against bf16)", header, table)
    speed = min(speed for tokens, speed in slowest.items() if tokens <= 64)
    return [check_target("experts, 1 to 64 tokens, speed over bf16", speed, at_least=4.5, guard=2.85)]


def memory() -> list[bool]:
    """What stays allocated once a layer has been laid out as the engine does it and has run, over its file's bytes."""

    def ratio(count: int, inputs: int, sizes: list[int]) -> float:
        members = [Member([Layer("", inputs, n, 2, "mcg", ())] * count, Cut.share(n)) for n in sizes]
        stored = count * sum(inputs * n // 4 + 2 * inputs + 2 * n + 4 for n in sizes)
        before = torch.cuda.memory_allocated()
        shard = Shard(members, Cut.share(inputs))
        with torch.device("cuda"):
            tensors = shard.allocate()
        for rows in (1, 1024):
            linear(randn(rows, inputs), shard.packed(tensors.__getitem__))
        return (torch.cuda.memory_allocated() - before) / stored

    ratio(1, INPUTS, [OUTPUTS])  # cuBLAS keeps a workspace, with or without EXL3
    return [
        check_target("resident over stored bytes, dense", ratio(1, INPUTS, [OUTPUTS]), at_most=1.05),
        check_target("resident over stored bytes, experts", ratio(EXPERTS, HIDDEN, [INNER, INNER]), at_most=1.05),
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(require_gpu())
    torch.manual_seed(0)
    machine = Machine.here()
    print(f"The tuning tables have {len(machine.gpu.table.entries)} entries for this GPU.")
    sys.exit(not all(dense(machine) + experts() + memory()))


if __name__ == "__main__":
    main()
