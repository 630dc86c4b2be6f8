"""The DSpark draft's main_proj beside cuBLAS bf16, the read floor and, where vLLM is installed, Marlin MXFP8."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from bench.fp8_weights import Weight, random_weight, relative_error, try_peer
from bench.timing import check_target, cold_copies, print_table, read_floor_us, replay_us, require_gpu
from forkq_kernels import block_fp8

Product = Callable[[torch.Tensor], torch.Tensor]

K = 15360  # V4.1-Flash: 5120 outputs, so 1280 on each of 4 ranks
ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 512, 8192)
LAYOUTS = {"32 × 32": (32, 32), "128 × 128": (128, 128), "MXFP8": (1, 32)}
FLOOR_SHARES = {"32 × 32": 0.9, "128 × 128": 0.8, "MXFP8": 0.8}  # the targets; V4.1 stores the first layout
FLOOR_GUARDS = {"32 × 32": 0.8}


def ours(weight: Weight) -> Product:
    return lambda x: block_fp8.matmul(x, *weight)


def cublas(weight: Weight) -> Product:
    return partial(F.linear, weight=block_fp8.dequantize_reference(*weight).bfloat16())


def marlin(weight: Weight) -> Product:
    from vllm.model_executor.kernels.linear.mxfp8.marlin import MarlinMxfp8LinearKernel as Kernel
    from vllm.utils.torch_utils import set_default_torch_dtype

    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight.values.clone(), requires_grad=False)  # vLLM may repack in place
    layer.weight_scale = torch.nn.Parameter(weight.scale.view(torch.uint8).clone(), requires_grad=False)
    vars(layer).update(output_size_per_partition=len(weight.values), input_size_per_partition=K)
    kernel = Kernel.__new__(Kernel)  # its methods read only the layer
    with set_default_torch_dtype(torch.bfloat16):
        kernel.process_weights_after_loading(layer)
    return partial(kernel.apply_weights, layer)


def prepare(make: Callable[[Weight], Product], weights: Sequence[Weight]) -> list[Product]:
    """One product for each copy of the weights. A wrong one is not worth timing."""
    products = [make(weight) for weight in weights]
    x = torch.randn(6, K, device="cuda").bfloat16()
    error = relative_error(products[0](x), block_fp8.matmul_reference(x.double(), *weights[0]))
    if not error < 0.01:
        raise ArithmeticError(f"{make.__name__} is off by {error:.3f}")
    return products


def floor_us(n: int, layout: str) -> float:
    """Reading the weights and their scales."""
    return read_floor_us(n * K + n * K // math.prod(LAYOUTS[layout]))


def measure(n: int, hardware: str) -> dict[int, dict[str, float]]:
    """Print one table, and return it."""
    copies = cold_copies(n * K)
    weights = {name: [random_weight(n, K, block) for _ in range(copies)] for name, block in LAYOUTS.items()}
    products = {name: prepare(ours, each) for name, each in weights.items()}
    products["cuBLAS bf16"] = prepare(cublas, weights["MXFP8"])
    if peer := try_peer("Marlin", partial(prepare, marlin, weights["MXFP8"])):
        products["Marlin MXFP8"] = peer
    times = {}
    for rows in ROWS:
        x = torch.randn(rows, K, device="cuda").bfloat16()
        replays = 15 if rows <= 512 else 2
        times[rows] = {name: replay_us([partial(f, x) for f in each], replays) for name, each in products.items()}
    table: list[list[object]] = [[rows, *row.values()] for rows, row in times.items()]
    table.append(["Read floor", *(floor_us(n, name) if name in LAYOUTS else None for name in products)])
    print_table(f"{n} × {K}, µs ({hardware})", ["Rows", *products], table)
    return times


def up_to(most: int, times: dict[int, dict[str, float]]) -> list[dict[str, float]]:
    return [row for rows, row in times.items() if rows <= most]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    hardware = require_gpu()
    shard, whole = measure(1280, hardware), measure(5120, hardware)
    peers = [name for name in shard[1] if name not in LAYOUTS]
    print("\nThe worst of 1 to 16 rows:")
    met = []
    for layout in LAYOUTS:
        lead = min(row[peer] / row[layout] for row in up_to(16, shard) for peer in peers)
        met.append(check_target(f"1280 × {K}, {layout}, speed over {' and '.join(peers)}", lead, at_least=1.3))
        share = min(floor_us(5120, layout) / row[layout] for row in up_to(16, whole))
        what = f"5120 × {K}, {layout}, share of the read floor"
        met.append(check_target(what, share, at_least=FLOOR_SHARES[layout], guard=FLOOR_GUARDS.get(layout)))
    print("\nThe worst of 1 to 64 rows:")
    for n, times in ((1280, shard), (5120, whole)):
        for layout in LAYOUTS:
            lead = min(row["cuBLAS bf16"] / row[layout] for row in up_to(64, times))
            met.append(check_target(f"{n} × {K}, {layout}, speed over cuBLAS bf16", lead, at_least=1))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
