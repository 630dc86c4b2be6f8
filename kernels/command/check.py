"""``check``: each layer's results against its dequantized weights."""

from collections import Counter
from collections.abc import Sequence

from ..device import INTERPRETED, assuming
from .layer import TOLERANCE, Layer
from .machine import Machine, lacks_memory

PASSED, FAILED, NO_MEMORY = "ok", "FAILED", "NO MEM"


def edges(size: int) -> list[int]:
    """The largest and the smallest batch of a size class."""
    return sorted({size, size // 2 + 1}, reverse=True)


def check(machine: Machine, layers: Sequence[Layer], rows: Sequence[int] | None = None) -> bool:
    """Print a line for each layer and mode, and return whether all are right."""
    if machine.device == "cpu":
        subject = "the kernels in Triton's interpreter" if INTERPRETED else "the CPU paths"
        print(f"No GPU is in use, so this checks only {subject}. That says nothing about a GPU.")
    print(f"{machine}\nThe error is that of the worst row, relative to its norm. The limit is {TOLERANCE}.\n")
    verdicts = Counter[str]()
    for layer in layers:
        tuned = [edge for name, size in machine.gpu.table.entries if name == layer.name for edge in edges(size)]
        for mode in layer.modes:
            verdict, text = _verdict(machine, layer, mode, rows or sorted({*layer.checked_rows, *tuned}))
            label = " ".join(filter(None, [layer.name, mode, "(tuned)" * bool(tuned)]))
            print(f"{verdict:<6} {label:<48} {text}", flush=True)
            verdicts[verdict] += 1
    total = verdicts.total()
    if verdicts[PASSED] == total:
        print(f"\nAll {total} passed.")
        return True
    if unchecked := verdicts[NO_MEMORY]:
        print(f"\n{unchecked} of {total} could not be checked, for lack of memory.")
    if failures := verdicts[FAILED]:
        print(f"\n{failures} of {total} failed. Do not serve with those kernels here; please report this output.")
        if machine.gpu.table.entries:
            print("To see whether the tuning table is the cause, run this again with --untuned.")
    return False


def _verdict(machine: Machine, layer: Layer, mode: str, batches: Sequence[int]) -> tuple[str, str]:
    errors, where = {}, "its weights"
    try:
        weights = layer.weights(machine.device)
        with assuming(machine.gpu):
            for rows in batches:
                where = f"{rows} rows"
                errors[rows] = layer.error(weights, rows, machine.device, mode)
    except Exception as error:  # a kernel that does not compile or launch here is a finding
        text = f"at {where}: {machine.survive(error, f'{layer.name}, {where}')}"
        if not lacks_memory(error):
            return FAILED, text
        if all(measured <= TOLERANCE for measured in errors.values()):
            return NO_MEMORY, text
    wrong = [rows for rows, error in errors.items() if not error <= TOLERANCE]
    text = f"error {max(errors.values()):.4f} at {', '.join(map(str, wrong or batches))} rows"
    return FAILED if wrong else PASSED, text
