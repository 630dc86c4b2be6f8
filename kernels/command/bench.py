"""``bench``: each layer beside cuBLAS in bf16 and the read floor."""

import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..device import assuming
from .layer import TOLERANCE, Layer
from .machine import Machine
from .timing import print_table

ROWS = (1, 4, 16, 64, 256)
HEADER = ("Layer", "Rows", "Tuned", "µs", "cuBLAS bf16, µs", "Speed-up", "Read floor, µs", "Share of floor")


def bench(machine: Machine, layers: Sequence[Layer], rows: Sequence[int] | None = None) -> bool:
    """Print one table. A layer that fails, or is wrong, is not timed, and makes this return False."""
    table, failures = [], []
    for number, layer in enumerate(layers, 1):
        print(f"[{number}/{len(layers)}] {layer.name}", file=sys.stderr, flush=True)
        try:
            with assuming(machine.gpu):
                table += _lines(machine, layer, rows or ROWS)
        except Exception as error:
            failures.append(f"FAILED {layer.name}: {machine.survive(error, layer.name)}")
    print_table(f"{machine}. CUDA-graph replays with a cold L2.", HEADER, table)
    for failure in failures:
        print(failure)
    return not failures


def _lines(machine: Machine, layer: Layer, batches: Sequence[int]) -> list[list[object]]:
    copies, lines = machine.cold_weights(layer), []
    peers = {rows: cublas_us(machine, layer, rows) for rows in batches}
    for mode in layer.modes:
        for rows in batches:
            if not (error := layer.error(copies[0], rows, machine.device, mode)) <= TOLERANCE:
                raise ArithmeticError(f"the result for {rows} rows is off by {error:.4f}")
            ours, peer = machine.microseconds(layer.calls(copies, rows, machine.device, mode)), peers[rows]
            floor = machine.read_floor_us(layer.bytes_read(rows, mode))
            tuned = "no" if machine.gpu.table.find(layer.name, layer.size_for(rows)) is None else "yes"
            label, gain = f"{layer.name} {mode}".strip(), peer and f"{peer / ours:.2f}×"
            lines.append([label, rows, tuned, ours, peer, gain, floor, f"{floor / ours:.0%}"])
    return lines


def cublas_us(machine: Machine, layer: Layer, rows: int) -> float | None:
    """None if the unquantized weights do not fit the GPU."""
    products = layer.products(rows)
    randn = partial(torch.randn, dtype=torch.bfloat16, device=machine.device)

    def multiply(inputs: list[Tensor], weights: list[Tensor]) -> None:
        for x, weight in zip(inputs, weights, strict=True):
            torch.matmul(x.squeeze(0), weight.squeeze(0).mT)

    try:
        inputs = [randn(batch, m, k) for batch, m, k, _ in products]
        count = machine.copies_for(sum(2 * batch * k * n for batch, _, k, n in products))
        copies = [[randn(batch, n, k) for batch, _, k, n in products] for _ in range(count)]
        return machine.microseconds([partial(multiply, inputs, weights) for weights in copies])
    except torch.OutOfMemoryError:
        return None
