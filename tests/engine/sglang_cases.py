"""Runs a test module's SGLang servers on either device."""

import functools
import re

import pytest

from tests.engine.harness import Outcome

SERIES = ["sglang/1.0.1", "sglang/0.5.23"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TWO_RANKS = ["--tp-size", 2]


def check_graphs(log):
    """The server captured CUDA graphs, and every decoding step replayed one."""
    assert re.search(r"Capture target (decode|verify) CUDA graph end", log)
    assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", log)) == {"True"}


def runner(engines, cases, stock=False):
    """Returns ``run(series, device, label)``, which gives that case's outcome.

    On a CPU one process serves all cases, since importing SGLang takes longer than any of them. On a GPU each has its
    own, with CUDA graphs, so that the tests can run side by side. A label that starts with "gpu" is left out on a CPU.
    """

    @functools.cache
    def serve(series, device, labels):
        engine = engines(series, stock)
        chosen = {label: cases[label] for label in labels}
        served = engine.run_cases(chosen, "sglang_server:each", device=device, env={"OMP_NUM_THREADS": "1"})
        if isinstance(served.results, str):
            pytest.skip(f"needs {served.results}")
        return served

    def run(series, device, label, refused=False):
        on_cpu = tuple(label for label in cases if not label.startswith("gpu"))
        served = serve(series, device, on_cpu if device == "cpu" else (label,))
        if not refused:
            # SGLang only warns of a misnamed tensor, and then computes with uninitialized memory.
            assert not re.findall(r"Parameter \S+ not found", served[label].log)
            if device == "cuda":
                check_graphs(served[label].log)
            return served[label]
        assert "the server did not start" in served.error(label)
        return Outcome(*served.results[label])

    return run
