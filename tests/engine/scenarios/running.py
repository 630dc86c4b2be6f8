"""Ways to run a layer: on ranks forked from one process, which imports the engine once, or in a CUDA graph."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch


def forked(world_size, function, *arguments):
    """What ``function(rank, world_size, init_method, *arguments)`` returns on each rank."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))

    def main(rank):
        torch.set_num_threads(1)
        torch.save(function(rank, world_size, (folder / "rendezvous").as_uri(), *arguments), folder / str(rank))

    running = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(world_size)]
    for process in running:
        process.start()
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        for process in [process for process in running if process.exitcode is not None]:
            assert process.exitcode == 0, f"a rank ended with status {process.exitcode}"  # the harness ends the rest
            running.remove(process)
    return [torch.load(folder / str(rank), weights_only=False) for rank in range(world_size)]


def each(cases):
    """Maps label: ("module:function", ranks, environment, arguments) to label: what each rank returned.

    The function's first argument is a dict of rank, world_size and init_method.
    """

    def run(rank, world_size, init_method, scenario, arguments):
        module, name = scenario.split(":")
        group = {"rank": rank, "world_size": world_size, "init_method": init_method}
        return getattr(importlib.import_module(f"scenarios.{module}"), name)(group, **arguments)

    results = {}
    for label, (scenario, ranks, env, arguments) in cases.items():
        print(f"{time.strftime('%X')} {label}")
        with mock.patch.dict(os.environ, env):
            results[label] = forked(ranks, run, scenario, arguments)
    return results


def replayed(function, *inputs):
    """The result of a CUDA graph that was captured on zeros and replayed on the inputs."""
    saved = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*inputs)
    for tensor, value in zip(inputs, saved, strict=True):
        tensor.copy_(value)
    graph.replay()
    return out.cpu()
