"""Where the command runs, and how it measures time there."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
import triton

from ..device import INTERPRETED, Gpu, gpu_of, name_of
from . import timing
from .layer import Calls, Layer

MAX_COPIES = 256  # a layer so small that this many fit L2 is bound by its launches anyway
TIMED_US = 20_000  # about how long one measurement replays its graph


class CommandError(Exception):
    """Its message names the cause and the next step."""


def lacks_memory(error: Exception) -> bool:
    """The driver, Triton, cuBLAS and torch's CPU allocator say so only in their messages."""
    words = re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(words)


def _replay_us(calls: Calls) -> float:
    torch.cuda.empty_cache()  # or the memory pools of all earlier graphs would stay reserved
    rough = timing.replay_us(calls, 1)
    replays = int(TIMED_US / (rough * max(len(calls), timing.MIN_CALLS_PER_GRAPH)))
    return timing.replay_us(calls, min(replays, 15)) if replays > 1 else rough


@dataclass(frozen=True)
class Machine:
    """A GPU. Tests put the interpreter and a clock of their own in its place."""

    name: str
    device: str
    gpu: Gpu
    microseconds: Callable[[Calls], float] = _replay_us  # that one of the calls takes
    seconds: Callable[[], float] = monotonic
    cold_copies: Callable[[int], int] = timing.cold_copies
    read_floor_us: Callable[[int], float] = timing.read_floor_us

    @classmethod
    def here(cls) -> "Machine":
        if INTERPRETED or not torch.cuda.is_available():
            return cls("Triton's interpreter" if INTERPRETED else "CPU", "cpu", Gpu(0, 2))
        device = torch.device("cuda", torch.cuda.current_device())
        return cls(name_of(device), str(device), gpu_of(device))

    def __str__(self) -> str:
        arch = f", sm_{self.gpu.arch}" if self.gpu.arch else ""
        return f"{self.name}{arch}; torch {torch.__version__}, Triton {triton.__version__}"

    def copies_for(self, nbytes: int) -> int:
        """How many operands of this size must take turns for each to be read from memory, not from L2."""
        return 1 if self.cold_copies(nbytes // 2 + 1) <= 2 else min(self.cold_copies(nbytes), MAX_COPIES)

    def cold_weights(self, layer: Layer) -> list[Any]:
        return [layer.weights(self.device) for _ in range(self.copies_for(layer.nbytes))]

    def survive(self, error: Exception, doing: str) -> str:
        """Describe a failure in one line. After a fault of the GPU nothing more can run in this process."""
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        reason = f"{type(error).__name__}: {lines[-1] if isinstance(error, triton.CompilationError) else lines[0]}"
        if self.device != "cpu":
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise CommandError(
                    f"the GPU faulted at {doing} ({reason}). Please report this, and name the other layers to go on."
                ) from None
        return (
            "out of memory; free some, or name a smaller layer or fewer rows" if lacks_memory(error) else reason[:300]
        )
