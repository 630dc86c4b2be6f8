"""Runs scenarios in an installed engine.

A scenario is a function in ``scenarios/``. It runs in a child process of the engine's Python, takes keyword
arguments and returns plain data or CPU tensors, on which the test makes its assertions::

    outcome = engines("vllm/0.35.0").run("int8_lm_head:generate", model=folder, env={"VLLM_INT8_LM_HEAD": "1"})
    assert outcome.value["tokens"] == ... and "INT8" in outcome.log

Starting an engine takes far longer than most checks, so one scenario serves many tests through a fixture.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LOG_TAIL = 12_000
SWITCHES = (
    "VLLM_INT8_LM_HEAD",
    "VLLM_DSV4_WO_BACKEND",
    "VLLM_DSPARK_SPLIT_MAIN_PROJ",
    "SGLANG_DSPARK_SPLIT_MAIN_PROJ",
    "SGLANG_INT8_LM_HEAD",
)

COMMON_ENV = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # lets a scenario send its functions to its own workers
    "PYTHONUNBUFFERED": "1",
}
DEVICE_ENV = {
    "cpu": {
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_COMPILE_DISABLE": "1",  # some layers compile even in eager mode, which takes a C++ compiler and time
        "TRITON_INTERPRET": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    },
    "cuda": {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"},  # both compile for minutes at first use
}


class ScenarioError(Exception):
    """The scenario raised, crashed or timed out. The message ends with the child's output."""


@dataclass(frozen=True)
class Outcome:
    value: Any  # what the scenario returned; with ``ranks``, a list of what each rank returned
    log: str


@dataclass(frozen=True)
class Cases:
    """The results of ``Engine.run_cases``. A case that failed fails only the tests that ask for it."""

    results: dict

    def __getitem__(self, label):
        value, log = self.results[label]
        if isinstance(value, dict) and "failed" in value:
            raise ScenarioError(f"{label} failed with {value['failed']}; its output ends:\n{log[-LOG_TAIL:]}")
        return Outcome(value, log)

    def error(self, label):
        """The exception of a case that is meant to raise one, as text."""
        value, _ = self.results[label]
        assert isinstance(value, dict) and "failed" in value, f"{label} did not fail"
        return value["failed"]


@dataclass(frozen=True)
class Engine:
    series: str
    python: str
    path: str  # the PYTHONPATH that holds the engine
    scratch: Path

    def run(self, scenario, *, device="cpu", ranks=None, env=None, shim=True, timeout=900, **arguments):
        """Call ``scenarios/<module>.py``'s function, given as ``"module:function"``, with ``arguments``.

        With ``ranks``, that many processes call it, each with ``rank``, ``world_size`` and ``init_method`` as well.
        ``shim=False`` saves importing most of vLLM, for a scenario that builds none of its layers.
        """
        folder = Path(tempfile.mkdtemp(prefix=scenario.replace(":", "-") + "-", dir=self.scratch))
        log = folder / "log"
        jobs = [folder / f"rank{rank}" for rank in range(ranks or 1)]
        environment = self.environment(device, shim) | ({"OMP_NUM_THREADS": "1"} if ranks else {}) | (env or {})
        with log.open("ab") as output, contextlib.ExitStack() as running:
            children = []
            for rank, job in enumerate(jobs):
                group = {"rank": rank, "world_size": ranks, "init_method": (folder / "rendezvous").as_uri()}
                torch.save(arguments | (group if ranks else {}), job.with_suffix(".in"))
                command = [self.python, HERE / "child.py", scenario, job]
                child = subprocess.Popen(
                    command, env=environment, cwd=folder, stdout=output, stderr=output, start_new_session=True
                )
                running.callback(stop, child)
                children.append(child)
            problem = wait(children, timeout)
        text = log.read_text(errors="replace")
        if problem:
            raise ScenarioError(f"{scenario} on {self.series} {problem}; the end of {log}:\n{text[-LOG_TAIL:]}")
        values = [torch.load(job.with_suffix(".out"), map_location="cpu", weights_only=False) for job in jobs]
        return Outcome(values if ranks else values[0], text)

    def run_cases(self, cases, runner="cases:each", **options):
        """Run vLLM scenarios that each need a fresh engine, given as ``{label: (scenario, env, arguments)}``."""
        return Cases(self.run(runner, cases=cases, **options).value)

    def environment(self, device, shim):
        dropped = {"PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "PYTHONSAFEPATH", "TRITON_INTERPRET", *SWITCHES}
        inherited = {name: value for name, value in os.environ.items() if name not in dropped}
        shim = shim and device == "cpu" and self.series.startswith("vllm/")
        own = {"PYTHONPATH": self.path, "FORKQ_TEST_CPU_SHIM": "1" if shim else ""}
        return inherited | COMMON_ENV | DEVICE_ENV[device] | own


def wait(children, timeout):
    """Returns what went wrong, if anything, as soon as one child fails: its peers would wait for it for ever."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [child.poll() for child in children]
        if any(statuses):
            return f"ended with status {next(filter(None, statuses))}"
        if None not in statuses:
            return None
        time.sleep(0.1)
    return f"took more than {timeout} s"


def stop(child):
    """Ends the child and the workers that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
