"""The scratch copy of a series that a patch script runs against."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.text import decode
from forkq.base.tree import Changes, File, FolderTree, is_litter, write_file
from forkq.queue.apply import Stack

_HOOKS = Path(__file__).with_name("script_hooks.py")
_OUTPUT_BYTES = 4000


@dataclass(frozen=True)
class Launch:
    """One way to start a script. In *arguments*, ``{site}`` and ``{package}`` stand for folders of the scratch copy."""

    command: Sequence[str]
    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Run:
    status: int
    output: str


class Scratch:
    """The series' text files, installed in a folder of their own."""

    def __init__(self, folder: Path, stack: Stack) -> None:
        self.folder, self.stack, self.pin = folder, stack, stack.upstream.pin
        self.site = folder / "site-packages"
        prefix = self.pin.source_prefix
        paths = [p for p in stack.tree if p.startswith(self.pin.package_path if not stack.upstream.built else prefix)]
        # Each file gets a time of its own, so that a write shows, and also a copy or a move that keeps times.
        self.times = {path: number * 10**9 for number, path in enumerate(paths)}
        for path, time in self.times.items():
            file = File(b"") if path.endswith(".so") else stack.tree[path]
            write_file(self.site / path.removeprefix(prefix), file)
            os.utime(self.site / path.removeprefix(prefix), ns=(time, time), follow_symlinks=False)
        self.paths = set(paths)
        self.tops = sorted({path.removeprefix(prefix).partition("/")[0] for path in paths})
        name = self.pin.name
        self.dist_info = f"{name.upstream.replace('-', '_')}-{name.version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name.upstream}\nVersion: {name.version}\n"
        write_file(self.site / self.dist_info / "METADATA", File(metadata.encode()))
        write_file(folder / "hooks/sitecustomize.py", File(_HOOKS.read_bytes()))
        (folder / "work").mkdir()
        for top in self.tops:  # for a script that expects to be run in site-packages
            (folder / "work" / top).symlink_to(self.site / top)

    def place(self, path: Path, source: bytes) -> Path:
        """The script where it is, so that it finds the files beside it; a copy if it had to be decoded or repaired."""
        if path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == source.replace(b"\r\n", b"\n"):
            return path.absolute()
        write_file(self.folder / "script" / path.name, File(source))
        return self.folder / "script" / path.name

    def run(self, name: str, launch: Launch, timeout: float) -> Run:
        package = self.site / self.pin.package.replace(".", "/")
        words = [word.replace("{site}", str(self.site)).replace("{package}", str(package)) for word in launch.arguments]
        settings = {
            "site": str(self.site),
            "tops": [top.removesuffix(".py") for top in self.tops],
            "prefix": self.pin.source_prefix,
            "version": str(self.pin.name.version),
            "log": str(self.folder / "events"),
        }
        search = [str(self.folder / "hooks"), str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            **launch.environment,
            "FORKQ_SCRIPT": json.dumps(settings),
            "PYTHONPATH": os.pathsep.join(search),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
        }
        (self.folder / "events").write_bytes(b"")
        with (self.folder / "output").open("w+b") as output:
            process = subprocess.Popen(
                [*launch.command, *words],
                cwd=launch.folder,
                env=environment,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                hint = "If it really needs longer, raise --timeout."
                raise ForkqError(f"{name} hangs: it timed out after {timeout:g} s; no patch was added", hint) from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            return Run(status, _without_stack(decode(output.read())))

    def events(self) -> list[tuple[str, str]]:
        return [(kind, text) for kind, text in map(json.loads, (self.folder / "events").read_bytes().splitlines())]

    def strays(self) -> list[str]:
        """The files that the script put beside the package. A patch cannot hold those."""
        names = {path.name for path in self.site.glob("[!.]*")} - {*self.tops, self.dist_info}
        return sorted(name for name in names if not is_litter(name))

    def lacking(self, events: Sequence[tuple[str, str]]) -> list[str]:
        """The package's modules that the script looked for, and that exist neither before nor after it."""
        sought = {Path(text).resolve() for kind, text in events if kind == "sought" and text.endswith(".py")}
        absent = (path.relative_to(self.site) for path in sought if self.site in path.parents and not path.exists())
        paths = {f"{self.pin.source_prefix}{path}" for path in absent if path.parts[0] in self.tops}
        return sorted(paths - self.paths)

    def written(self) -> list[str]:
        """The paths that were created, written or removed."""
        prefix = self.pin.source_prefix
        now = set(FolderTree(self.site, self.tops, prefix))
        statuses = {path: (self.site / path.removeprefix(prefix)).lstat() for path in now & self.paths}
        return sorted(
            (now ^ self.paths) | {path for path, status in statuses.items() if status.st_mtime_ns != self.times[path]}
        )

    def changes(self, written: list[str], notes: list[str]) -> Changes:
        tree = FolderTree(self.site, self.tops, self.pin.source_prefix)
        litter = [path for path in written if is_litter(path) and path not in self.paths]
        notes += (f"left out {path}: a backup or cache" for path in litter)
        return {path: self.stack.adopted(path, tree.get(path)) for path in written if path not in litter}


def _without_stack(output: str) -> str:
    """The script's output with a traceback cut down to its last line."""
    return re.sub(r"(?m)^Traceback \(most recent call last\):\n(  .*\n)*", "", output).strip()
