"""Dense EXL3 layers beside Marlin INT4, cuBLAS and the read floor, and their targets. A part of ``bench.exl3``."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forkq_kernels.command.bench import cublas_us
from forkq_kernels.command.catalog import layer_named
from forkq_kernels.command.layer import TOLERANCE
from forkq_kernels.command.machine import Machine

from .fp8_weights import try_peer
from .timing import check_target, print_table

Shape = tuple[int, int]  # inputs and outputs

SQUARISH, WIDE, HEAD = (4096, 8192), (4096, 28672), (4096, 128256)
SHAPES = ((4096, 6144), (4096, 4096), WIDE, (14336, 4096), SQUARISH)  # Llama-3.1-8B's four, and one more
FEW, SOME, MANY = (1, 2, 4), (8, 16, 32, 64), (256, 512, 1024)
MARLIN, CUBLAS, MUL1 = "Marlin INT4", "cuBLAS bf16", "4:mul1"
# What is timed besides 4 bits mul1, and up to how many rows.
OTHER_RATES = {"2:mul1": 4, "3:mul1": 4, "6:mul1": 4, "4:mcg": 16, "4:3inst": 16}
MCG_TARGET_US = 0.8 * 14  # on an H200
GROUP = 128  # Marlin's inputs for each scale


class Result(NamedTuple):
    times: dict[str, dict[int, float]]  # µs, by rate or peer, and by rows
    floors: dict[str, float]  # by rate


def marlin(inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
    """vLLM's GPTQ kernel, on random weights."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def bind(function: Callable[..., Tensor], **arguments: object) -> Callable[..., Tensor]:
        """Later releases dropped the arguments for reordered activations."""
        known = inspect.signature(function).parameters
        return partial(function, **{name: value for name, value in arguments.items() if name in known})

    none = torch.empty(0, dtype=torch.int32, device="cuda")
    values = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32, device="cuda")
    product = bind(
        marlin_utils.apply_gptq_marlin_linear,
        weight=bind(ops.gptq_marlin_repack, perm=none, size_k=inputs, size_n=outputs, num_bits=4)(values),
        weight_scale=(torch.rand(inputs // GROUP, outputs, device="cuda") / 256).bfloat16(),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin_utils.marlin_make_workspace_new(none.device),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=outputs,
        input_size_per_partition=inputs,
        is_k_full=True,
    )
    product(torch.randn(1, inputs, dtype=torch.bfloat16, device="cuda"))  # fails here if it cannot run
    return product


def measure(machine: Machine, shape: Shape, batches: dict[str, Sequence[int]]) -> Result:
    """Time each rate at its batch sizes, and print the table. Long products heat a GPU, so the sides take turns."""
    layers = {rate: layer_named(f"exl3:{shape[0]}x{shape[1]}:{rate}") for rate in batches}
    weights = {rate: machine.cold_weights(layer) for rate, layer in layers.items()}
    int4 = try_peer(MARLIN, lambda: [marlin(*shape) for _ in range(machine.copies_for(shape[0] * shape[1] // 2))])
    times: dict[str, dict[int, float]] = {name: {} for name in (CUBLAS, MARLIN, *batches)}
    first, all_rows = next(iter(layers.values())), sorted({rows for each in batches.values() for rows in each})
    for rows in all_rows:
        if peer := cublas_us(machine, first, rows):
            times[CUBLAS][rows] = peer
        if int4:
            (x,) = first.inputs(rows, machine.device)
            times[MARLIN][rows] = machine.microseconds([partial(product, x) for product in int4])
        for rate, layer in layers.items():
            if rows in batches[rate]:
                if not (error := layer.error(weights[rate][0], rows, machine.device)) <= TOLERANCE:
                    raise SystemExit(f"{layer.name} is off by {error:.4f} at {rows} rows, and not worth timing.")
                times[rate][rows] = machine.microseconds(layer.calls(weights[rate], rows, machine.device))
    floors = {rate: machine.read_floor_us(layer.nbytes) for rate, layer in layers.items()}
    table: list[list[object]] = [[rows, *(each.get(rows) for each in times.values())] for rows in all_rows]
    table.append(["Read floor", *map(floors.get, times)])
    header = ["Rows", *(name.replace(":", " bits ") for name in times)]
    print_table(f"{shape[0]} inputs × {shape[1]} outputs, µs", header, table)
    return Result(times, floors)


def check_targets(results: dict[Shape, Result]) -> list[bool]:
    """Each figure is the worst over the shapes and batch sizes. One whose peer did not run is NaN, and is missed."""

    def speed(ours: str, peer: str, batches: Iterable[int]) -> float:
        pairs = [(results[shape].times, rows) for shape in SHAPES for rows in batches]
        return float(
            torch.tensor([times[peer].get(rows, torch.nan) / times[ours][rows] for times, rows in pairs]).min()
        )

    def share_of_floor(shape: Shape, rate: str) -> float:
        return results[shape].floors[rate] / max(results[shape].times[rate][rows] for rows in FEW)

    older = {rate: max(results[SQUARISH].times[rate].values()) for rate in ("4:mcg", "4:3inst")}
    print()
    return [
        check_target("4 bits mul1, 1 to 4 rows, speed over Marlin", speed(MUL1, MARLIN, FEW), at_least=1.15, guard=1),
        check_target(
            "the same at 4096 × 28672, share of the read floor", share_of_floor(WIDE, MUL1), at_least=0.7, guard=0.58
        ),
        check_target("4 bits mul1, 8 to 64 rows, speed over Marlin", speed(MUL1, MARLIN, SOME), at_least=1, guard=0.77),
        check_target("2 bits mul1, 1 to 4 rows, speed over 4 bits", speed("2:mul1", MUL1, FEW), at_least=1, guard=0.82),
        check_target("3 bits mul1, 1 to 4 rows, speed over 4 bits", speed("3:mul1", MUL1, FEW), at_least=1, guard=0.86),
        check_target("6 bits mul1 on the head, share of the read floor", share_of_floor(HEAD, "6:mul1"), at_least=0.7),
        *(
            check_target(f"4 bits {rate[2:]} at 4096 × 8192, to 16 rows, µs", time, at_most=MCG_TARGET_US, guard=14)
            for rate, time in older.items()
        ),
        check_target(
            "4 bits mul1, 256 to 1024 rows, speed over cuBLAS", speed(MUL1, CUBLAS, MANY), at_least=0.8, guard=0.53
        ),
    ]


def dense(machine: Machine) -> list[bool]:
    all_rows = (*FEW, *SOME, *MANY, 4096)
    batches: dict[str, Sequence[int]] = {MUL1: all_rows}
    batches |= {rate: [rows for rows in all_rows if rows <= most] for rate, most in OTHER_RATES.items()}
    results = {shape: measure(machine, shape, batches) for shape in SHAPES}
    return check_targets(results | {HEAD: measure(machine, HEAD, {"6:mul1": FEW})})
