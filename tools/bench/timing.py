"""What the GPU benchmarks share: the timing that the wheel's own command uses, and targets."""

import sys

import torch
import triton

from forkq_kernels.command.timing import cold_copies, print_table, read_floor_us, replay_us

__all__ = ["check_target", "cold_copies", "print_table", "read_floor_us", "replay_us", "require_gpu"]


def require_gpu() -> str:
    """Return the hardware and software to print beside the figures, or exit where there is no GPU."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device and a CUDA build of torch; torch finds no device here.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}"


def check_target(what: str, measured: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    """Print a figure beside its target, and return whether it meets it."""
    met = (at_least is None or measured >= at_least) and (at_most is None or measured <= at_most)
    bounds = [
        f"{name} {bound:g}" for name, bound in (("at least", at_least), ("at most", at_most)) if bound is not None
    ]
    print(f"{'met   ' if met else 'MISSED'} {what}: {measured:.2f} (target: {' and '.join(bounds)})", flush=True)
    return met
