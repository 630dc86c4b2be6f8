"""What the GPU benchmarks share: the timing that the wheel's own command uses, and targets."""

import operator
import sys

import torch
import triton

from forkq_kernels.command.timing import cold_copies, interleaved_us, print_table, read_floor_us, replay_us

__all__ = ["check_target", "cold_copies", "interleaved_us", "print_table", "read_floor_us", "replay_us", "require_gpu"]


def require_gpu() -> str:
    """Return the hardware and software to print beside the figures, or exit where there is no GPU."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device and a CUDA build of torch; torch finds no device here.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}"


def check_target(
    what: str,
    measured: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    guard: float | None = None,
) -> bool:
    """Print a figure beside its target, which is one of the two bounds, and return whether it passes.

    Where the manual states a missed target, ``guard`` is the looser bound that the figure must keep instead.
    """
    side, target, keeps = ("least", at_least, operator.ge) if at_most is None else ("most", at_most, operator.le)
    assert target is not None
    if keeps(measured, target):
        verdict = "met"
    elif guard is not None and keeps(measured, guard):
        verdict = "held"
    else:
        verdict = "MISSED"
    guarded = "" if guard is None else f"; guard: {guard:g}"
    print(f"{verdict:6} {what}: {measured:.2f} (target: at {side} {target:g}{guarded})", flush=True)
    return verdict != "MISSED"
