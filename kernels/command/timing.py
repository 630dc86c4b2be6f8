"""GPU timing: graph replay, a cold L2, the read floor, and tables.

A decode step reads each weight once, so a kernel that finds its weights in L2 is timed wrongly. Make
``cold_copies(nbytes)`` copies of the weights, and give ``replay_us`` one call for each.
"""

import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import pairwise

import torch
import triton
import triton.language as tl

# A graph's own launch costs a few microseconds, which this many calls make negligible.
MIN_CALLS_PER_GRAPH = 24


def cold_copies(nbytes: int) -> int:
    """How many operands of this size to rotate through, so that each has left L2 before its next turn."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return max(2, -(-5 * l2_bytes // nbytes))


def replay_us(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """Median microseconds per call, with the calls captured in turn into one CUDA graph."""
    return interleaved_us([calls], replays)[0]


def interleaved_us(rivals: Sequence[Sequence[Callable[[], object]]], replays: int = 15) -> list[float]:
    """``replay_us`` of each rival, with their graphs replayed in a shuffled order.

    Long products lower the GPU's clock. Timed one after the other, a kernel can differ from itself by 5%.
    """
    repeated = [list(calls) * -(-MIN_CALLS_PER_GRAPH // len(calls)) for calls in rivals]
    graphs = [torch.cuda.CUDAGraph() for _ in rivals]
    pool = torch.cuda.graph_pool_handle()  # where the activations lie also changes the time
    shuffler = random.Random(0)
    order = [rival for _ in range(replays) for rival in shuffler.sample(range(len(rivals)), len(rivals))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for graph, calls, captured in zip(graphs, rivals, repeated, strict=True):
            for call in calls:  # compiles, and lets libraries allocate their workspaces
                call()
            stream.synchronize()
            graph.capture_begin(pool)  # torch.cuda.graph collects garbage first, which takes longer than the timing
            try:
                for call in captured:
                    call()
            finally:
                graph.capture_end()
        for graph in graphs * 3:
            graph.replay()
        marks[0].record()
        for rival, mark in zip(order, marks[1:], strict=True):
            graphs[rival].replay()
            mark.record()
        stream.synchronize()
    times: list[list[float]] = [[] for _ in rivals]
    for rival, (start, end) in zip(order, pairwise(marks), strict=True):
        times[rival].append(1000 * start.elapsed_time(end) / len(repeated[rival]))
    return list(map(statistics.median, times))


@triton.jit
def _read(words: tl.tensor, sink: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sink + tl.program_id(0), tl.sum(tl.load(words + index, mask=index < count, other=0)))


@cache
def read_floor_us(nbytes: int) -> float:
    """Microseconds for one launch that only reads this many cold bytes: the best of several block sizes."""
    count = -(-nbytes // 64) * 16
    buffers = [torch.randint(2**31 - 1, (count,), dtype=torch.int32, device="cuda") for _ in range(cold_copies(nbytes))]
    sink = torch.empty(count // 2048 + 1, dtype=torch.int32, device="cuda")
    return min(
        replay_us([partial(_read[(-(-count // block),)], b, sink, count, block, num_warps=warps) for b in buffers])
        for block, warps in ((2048, 4), (4096, 8), (8192, 8), (16384, 16))
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, ready for the docs. None stands for a figure that was not measured."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"
        return "-" if value is None else str(value)

    lines = [list(header), *([text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)
