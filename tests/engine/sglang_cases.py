"""Runs a test module's SGLang servers on either device."""

import functools

import pytest

from tests.engine.harness import Outcome

SERIES = ["sglang/1.0.1", "sglang/0.5.23"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TWO_RANKS = ["--tp-size", 2]


def runner(engines, cases, stock=False):
    """Returns ``run(series, device, label)``, which gives that case's outcome.

    On a CPU one process serves all cases, since importing SGLang takes longer than any of them. On a GPU each has its
    own, with CUDA graphs, so that the tests can run side by side. A label that starts with "gpu" is left out on a CPU.
    """

    @functools.cache
    def serve(series, device, labels):
        engine = engines(series, stock)
        chosen = {label: cases[label] for label in labels}
        if device == "cuda":
            ranks = 1 + ("--tp-size" in cases[labels[0]][2].get("flags", ()))
            if lacking := engine.run("sglang_server:lacking", device=device, ranks_needed=ranks).value:
                pytest.skip(f"needs {lacking}")
        return engine.run_cases(chosen, "sglang_server:each", device=device, env={"OMP_NUM_THREADS": "1"})

    def run(series, device, label, refused=False):
        on_cpu = tuple(label for label in cases if not label.startswith("gpu"))
        served = serve(series, device, on_cpu if device == "cpu" else (label,))
        if not refused:
            return served[label]
        assert "the server did not start" in served.error(label)
        return Outcome(*served.results[label])

    return run
