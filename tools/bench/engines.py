"""Starts vLLM engines side by side, since that is mostly work for the CPU, and then times them in turns."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import torch

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes an outside address to learn its own
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles for minutes at first use
    "VLLM_USE_DEEP_GEMM": "0",
    "OMP_NUM_THREADS": "2",
    "TRITON_CACHE_DIR": str(Path.home() / ".triton/cache"),  # safe to share; Inductor would move it to vLLM's cache
    "PYTHONSAFEPATH": "1",  # in the repository's root, kernels/ would hide Hugging Face's package
    "PYTHONUNBUFFERED": "1",
}
# Given kv_cache_memory_bytes, vLLM only checks that this share of the GPU is free, and ignores what others allocate.
UTILIZATION = 0.02
WORKING_GIB = 3  # of the GPU, beside weights and cache: the context, activations and graphs
HOST_GIB, CORES = 5, 2  # for each engine
ROUNDS = 3
START_SECONDS, TURN_SECONDS = 900, 120
CAUSE = re.compile(r"\b(?:\w*Error|error): (?!Engine core initialization failed).*|\b\w+Error$", re.MULTILINE)


class EngineError(Exception):
    pass


class Engine(ABC):
    """A child process, with a folder of its own for its log and vLLM's compile cache."""

    def __init__(self, label: str, gib: float, environment: dict[str, str], optional: bool = False) -> None:
        """``gib`` is for its weights and cache. An ``optional`` engine's failure gets one line, without the log."""
        self.label, self.gib, self.environment, self.optional = label, gib, environment, optional
        self.turns: list[list[float]] = []
        self.failed = False

    @abstractmethod
    def arguments(self) -> list[str]:
        """For Python."""

    @abstractmethod
    def warm_up(self) -> None:
        """Wait until it is ready to be timed. Others are starting meanwhile."""

    @abstractmethod
    def turn(self) -> list[float]:
        """One set of figures. The others are idle."""

    @contextmanager
    def running(self, start_seconds: float) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("ab") as log:
            self.folder, self.deadline = Path(folder), time.monotonic() + start_seconds
            environment = ENVIRONMENT | dict(os.environ) | {"VLLM_CACHE_ROOT": folder} | self.environment
            command = [sys.executable, *self.arguments()]
            with subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0
            ) as self.process:
                try:
                    yield
                finally:
                    self.stop()

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its workers too

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def expect(self, pattern: str) -> re.Match[str]:
        """Wait for ``pattern`` in the log."""
        while not (found := re.search(pattern, self.log())):
            if self.process.poll() is not None:
                causes = CAUSE.findall(self.log())
                raise EngineError(causes[-1] if causes else f"it ended with status {self.process.returncode}")
            if time.monotonic() > self.deadline:
                raise EngineError("it took too long")
            time.sleep(0.1)
        return found

    def attempt(self, step: Callable[[], object], done: str) -> None:
        """A step that fails ends this engine alone. Progress goes to stderr, so that a run cut short leaves some."""
        begin = time.monotonic()
        try:
            figures = step() or ""
        except Exception as error:
            self.failed = True
            self.stop()
            ending = "" if self.optional else f"; its log ends:\n{self.log()[-4000:]}"
            print(f"{self.label} does not run here: {error}{ending}", flush=True)
        else:
            print(f"{self.label} {done} in {time.monotonic() - begin:.1f} s {figures}", file=sys.stderr)

    def take_turn(self) -> str:
        self.deadline = time.monotonic() + TURN_SECONDS
        self.turns.append(self.turn())
        return " ".join(f"{figure:.1f}" for figure in self.turns[-1])


def require_vllm() -> Path:
    """Return the patched package's folder, or exit."""
    spec = find_spec("vllm")
    if not (spec and spec.origin and Path(spec.origin).with_name("forkq_kernels").is_dir()):
        sys.exit("This benchmark needs the patched vLLM. Install the wheel from `make wheels` into this Python.")
    return Path(spec.origin).parent


def room() -> tuple[float, float, int]:
    """The GPU's free GiB, what an engine takes of them beside weights and cache, and how many the host can start."""
    host = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) / 2**20
    most = min(len(os.sched_getaffinity(0)) // CORES, int(host / HOST_GIB))
    if torch.cuda.get_device_properties(0).is_integrated:  # one memory for both, whose file cache CUDA counts as used
        return host, WORKING_GIB + HOST_GIB, most
    return torch.cuda.mem_get_info()[0] / 2**30, WORKING_GIB, most


def in_groups(engines: Sequence[Engine], free: float, overhead: float, most: int) -> list[list[Engine]]:
    """Each joins the first group that has room for it. One that fits nowhere is tried alone."""
    groups: list[list[Engine]] = []
    for engine in engines:
        for group in groups:
            if len(group) < most and sum(member.gib + overhead for member in (*group, engine)) <= free:
                group.append(engine)
                break
        else:
            groups.append([engine])
    return groups


def take_turns(engines: Sequence[Engine], start_seconds: float = START_SECONDS, rounds: int = ROUNDS) -> bool:
    """Fill each engine's ``turns``, and return whether all ran that had to."""
    for group in in_groups(engines, *room()):
        print(f"Starting {'; '.join(engine.label for engine in group)}", file=sys.stderr)
        with ThreadPoolExecutor(len(group)) as pool, ExitStack() as stack:
            # The engines have their own process groups, which a signal to ours does not reach.
            for number in (signal.SIGTERM, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
            for engine in group:
                stack.enter_context(engine.running(start_seconds))
            list(pool.map(lambda engine: engine.attempt(engine.warm_up, "started"), group))
            for engine in group * rounds:
                if not engine.failed:
                    engine.attempt(engine.take_turn, "took its turn")
    return all(engine.optional or not engine.failed for engine in engines)
