"""Finding the first patch with which a command fails, as ``git bisect run`` finds a commit."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.tree import Changes, Tree, changes_of, parents, write_file
from forkq.outputs.checkout import runnable_files
from forkq.queue.apply import Stack

_SKIP, _ABORT = 125, 128


@dataclass(frozen=True)
class Trial:
    """One run of the command, with the patches up to *until*; None is stock. *verdict* is good, bad or skip."""

    until: str | None
    status: int
    verdict: str


@dataclass
class Bisection:
    """*candidates* has the first bad patch. It has several if the command skipped those that would tell them apart."""

    candidates: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)


def bisect(stack: Stack, kernels: Tree, command: Sequence[str], announce: Callable[[str], None]) -> Bisection:
    names = [step.name for step in stack.steps]
    if not names:
        raise ForkqError(f"{stack.upstream.pin.name} has no patches to bisect", "Name another series or selection.")
    package = stack.upstream.pin.package
    if Path(package, "__init__.py").exists():
        announce(f"warning: `python -c` and `python -m` import the {package}/ in this folder, not the patched copy")
    result = Bisection()
    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        announce(f"Unpacking {stack.upstream.pin.name} into {scratch}")
        copy = _Copy(Path(scratch), stack, kernels)

        def verdict_with(size: int, left: int) -> str:
            until = names[size - 1] if size else None
            what = f"the patches up to {until} ({size} of {len(names)})" if size else "stock"
            announce(f"Run {len(result.trials) + 1} of about {len(result.trials) + left}: {what}")
            copy.show(size)
            status = copy.run(command)
            if not 0 <= status < _ABORT:
                ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise ForkqError(
                    f"the command {ending} with {what}, which aborts the bisection",
                    "If a crash is the failure that you are looking for, run it as: sh -c 'COMMAND || exit 1'",
                )
            verdict = "skip" if status == _SKIP else "bad" if status else "good"
            announce(f"  {verdict} (status {status})")
            result.trials.append(Trial(until, status, verdict))
            return verdict

        halvings = (len(names) - 1).bit_length()
        if (stock := verdict_with(0, halvings + 2)) == "bad":
            raise ForkqError(
                f"the command fails on stock {stack.upstream.pin.name} too, so no patch is to blame",
                f"Correct the command. Where it cannot run without a patch, let it exit with {_SKIP}.",
            )
        if (whole := verdict_with(len(names), halvings + 1)) == "good":
            raise ForkqError("the command passes with every patch", "Give a command that shows the failure.")
        # An end that was skipped is not known to be good or bad, so it lies one beyond the patches.
        good, bad = 0 if stock == "good" else -1, len(names) + (whole == "skip")
        untried = set(range(1, len(names)))
        while between := [size for size in untried if good < size < bad]:
            size = min(between, key=lambda size: (abs(2 * size - good - bad), size))
            untried.remove(size)
            verdict = verdict_with(size, len(between).bit_length())
            good, bad = size if verdict == "good" else good, size if verdict == "bad" else bad
    if bad > len(names):
        raise ForkqError("the command never failed: it passed or skipped each run", "Make it run with every patch.")
    result.candidates = ["stock", *names][good + 1 : bad + 1]
    return result


class _Copy:
    """The release in a scratch folder, with the first patches of *stack* on it."""

    def __init__(self, folder: Path, stack: Stack, kernels: Tree) -> None:
        self._folder, self._stack, self._kernels = folder, stack, kernels
        self._shown: Changes = {}
        for path, file in runnable_files(stack.upstream):
            write_file(folder / path, file)

    def show(self, size: int) -> None:
        upstream = self._stack.upstream
        wanted: Changes = dict(upstream.carrying(self._kernels)) if size else {}
        for step in self._stack.steps[:size]:
            wanted |= changes_of(step.edits)
        files = {path: upstream.tree.get(path) for path in self._shown} | wanted
        files = {path: file for path, file in files.items() if file != self._shown.get(path, upstream.tree.get(path))}
        for path in files:
            place = self._folder / path
            # Python would take the bytecode of a file of the same size that was written in the same second.
            shutil.rmtree(place.with_name("__pycache__"), ignore_errors=True)
            if place.is_file():
                place.unlink()
            # An empty folder would still import, as a namespace package.
            for folder in (self._folder / parent for parent in parents(path)):
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()
        for path, file in files.items():
            if file:
                write_file(self._folder / path, file)
        self._shown = wanted

    def run(self, command: Sequence[str]) -> int:
        """The command's output goes to standard error."""
        paths = [str(self._folder / self._stack.upstream.pin.source_prefix), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        try:
            return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2).returncode
        except OSError as error:
            hint = "Give a program and its arguments. For a shell's syntax, write: sh -c '…'"
            raise ForkqError(f"cannot run {command[0]}: {error.strerror}", hint) from None
