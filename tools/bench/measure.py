"""Timing a whole command, as a user meets it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def python_module(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def run(command: Sequence[str], allowed: Sequence[int] = (0,)) -> Cost:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in allowed:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read().decode(errors='replace')}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def median(command: Sequence[str], before: Callable[[], object] = lambda: None, allowed: Sequence[int] = (0,)) -> Cost:
    """Of three runs, after one that warms the caches. *before* prepares each."""
    costs = []
    for _ in range(4):
        before()
        costs.append(run(command, allowed))
    return Cost(
        *(statistics.median(values) for values in zip(*(vars(cost).values() for cost in costs[1:]), strict=True))
    )
