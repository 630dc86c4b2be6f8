"""Running a Python patch script against a scratch copy of the series, and capturing what it changed."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from forkq.base import syntax
from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.tree import Changes, File, FolderTree, is_litter, write_file
from forkq.importer.draft import Draft
from forkq.patch import edits_between
from forkq.patch.header import Header
from forkq.queue.apply import Stack

_HOOKS = Path(__file__).with_name("script_hooks.py")
_LAUNCH = (
    "import sys, sitecustomize; del sys.argv[0]; sys.path[0] = sys.argv.pop(0); sitecustomize.hooks.run(sys.argv[0])"
)
_COMPLAINT = re.compile(
    r"(?im)^.*\b(not found|(could not|cannot|can't|couldn't) (find|locate|patch)|no match)\b.*$"
    r"|^\W*(fail(ed)?|error)\b.*$"
)
_OUTPUT_BYTES = 4000


@dataclass(frozen=True)
class ScriptOptions:
    """In *arguments*, ``{site}`` and ``{package}`` stand for folders of the scratch copy."""

    arguments: Sequence[str] = ()
    timeout: float = 30
    allow_partial: bool = False


@dataclass(frozen=True)
class _Run:
    status: int
    output: str


def is_script(label: str, text: str) -> bool:
    """A script may hold a diff in a string, but a diff is never valid Python."""
    if label.endswith((".patch", ".diff")):
        return False
    module = syntax.parse(encode(text))
    imports = module and any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(module))
    return bool(imports) or (label.endswith(".py") and bool(text.strip()) and not re.match(r"diff |--- |From ", text))


def run_script(label: str, text: str, notes: list[str], stack: Stack, options: ScriptOptions) -> Draft:
    source = encode(text)
    if error := syntax.compile_error(source):
        raise ForkqError(f"{label}:{error[0]} is not valid Python: {error[1]}", "Correct the script.")
    with tempfile.TemporaryDirectory(prefix="forkq-") as folder:
        scratch = _Scratch(Path(folder).resolve(), stack)
        script = scratch.place(Path(label), source)
        runs = []
        for arguments in [options.arguments] if options.arguments else _guesses(text, stack):
            runs.append(scratch.run(script, arguments, options.timeout))
            if written := scratch.written():
                break
        run = runs[-1] if written else runs[0]
        changes = scratch.changes(written, notes)
        events = scratch.events() + [("outside", name) for name in scratch.strays()]
    said = f" It said:\n{run.output.replace(str(scratch.site), '{site}')}" if run.output else ""
    if outside := [path for kind, path in events if kind == "outside"]:
        hint = "A series patches one distribution: split the script, and import each part into its own series."
        raise ForkqError(f"{label} tried to write {outside[0]}, outside {stack.upstream.pin.package}", hint)
    if run.status:
        raise ForkqError(f"{label} failed with status {run.status}; no patch was added.{said}", _ARGUMENT_HINT)
    if not (edits := edits_between(stack.tree, changes)):
        raise ForkqError(f"{label} changed nothing; no patch was added.{said}", _ARGUMENT_HINT)
    untouched = (
        []
        if re.search(r"glob\(|walk\(", text)
        else [path for path, file in changes.items() if file == stack.tree.get(path)]
    )
    if doubt := _half_applied(events, untouched, run.output):
        if not options.allow_partial:
            hint = "Mend the script or use the release that it was written for; --allow-partial takes it as it is."
            raise ForkqError(f"{label} seems half-applied: {doubt}; no patch was added", hint)
        notes.append(f"it seems half-applied: {doubt}")
    if arguments and not options.arguments:
        notes.append(f"ran it with {' '.join(arguments)}")
    module = syntax.parse(source)
    return Draft(Path(label).name, Header.from_message((module and ast.get_docstring(module)) or ""), edits)


_ARGUMENT_HINT = "Was it written for this release? If it needs arguments, give them with --arg ({site}, {package})."


def _guesses(text: str, stack: Stack) -> Iterator[list[str]]:
    """Arguments to try: none, then the places that a script which takes one may want."""
    yield []
    if not re.search(r"\bargv\b|argparse|click|typer", text):
        return
    places = ["{package}", "{site}"]
    for name in dict.fromkeys(re.findall(r"[\w/]+\.py\b", text)):
        found = [path for path in stack.tree if f"/{path}".endswith("/" + name.rpartition("-packages/")[2].lstrip("/"))]
        places += ["{site}/" + found[0].removeprefix(stack.upstream.pin.source_prefix)] if len(found) == 1 else []
    flags = re.findall(r"add_argument\([^)]*?[\"'](--[\w-]*(?:root|site|dir|path|target|file|package)[\w-]*)", text)
    for place in places[:6]:
        yield from ([*flag, place] for flag in ([], *([flag] for flag in flags[:2])))


def _half_applied(events: list[tuple[str, str]], untouched: list[str], output: str) -> str | None:
    hits = {text for kind, text in events if kind == "hit"}
    if missed := next((text for kind, text in events if kind == "miss" and text not in hits), None):
        return f"it never found the text {missed.strip()[:80]!r} that it replaces"
    if untouched:
        return f"it wrote {untouched[0]} back unchanged"
    complaint = _COMPLAINT.search(output)
    return f"it said {complaint[0].strip()[:200]!r}" if complaint else None


class _Scratch:
    """The series' text files, installed in a folder of their own."""

    def __init__(self, folder: Path, stack: Stack) -> None:
        self.folder, self.stack, self.pin = folder, stack, stack.upstream.pin
        self.site = folder / "site-packages"
        prefix = self.pin.source_prefix
        paths = [p for p in stack.tree if p.startswith(self.pin.package_path if not stack.upstream.built else prefix)]
        for path in paths:
            file = File(b"") if path.endswith(".so") else stack.tree[path]
            write_file(self.site / path.removeprefix(prefix), file)
            os.utime(self.site / path.removeprefix(prefix), ns=(0, 0), follow_symlinks=False)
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
        """The script where it is, so that it finds the files beside it; a copy if it had to be mended."""
        if path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == source.replace(b"\r\n", b"\n"):
            return path.absolute()
        write_file(self.folder / "script" / path.name, File(source))
        return self.folder / "script" / path.name

    def run(self, script: Path, arguments: Sequence[str], timeout: float) -> _Run:
        package = self.site / self.pin.package.replace(".", "/")
        words = [word.replace("{site}", str(self.site)).replace("{package}", str(package)) for word in arguments]
        settings = {
            "site": str(self.site),
            "tops": [top.removesuffix(".py") for top in self.tops],
            "prefix": self.pin.source_prefix,
            "version": str(self.pin.name.version),
            "log": str(self.folder / "events"),
        }
        search = [str(self.folder / "hooks"), str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "FORKQ_SCRIPT": json.dumps(settings),
            "PYTHONPATH": os.pathsep.join(search),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
        }
        (self.folder / "events").write_bytes(b"")
        command = [sys.executable, "-c", _LAUNCH, str(script.parent), str(script), *words]
        with (self.folder / "output").open("w+b") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder / "work",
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
                raise ForkqError(
                    f"{script.name} hangs: it timed out after {timeout:g} s; no patch was added", hint
                ) from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            return _Run(status, _without_stack(decode(output.read())))

    def events(self) -> list[tuple[str, str]]:
        return [(kind, text) for kind, text in map(json.loads, (self.folder / "events").read_bytes().splitlines())]

    def strays(self) -> list[str]:
        """What it put beside the package, where no patch can."""
        names = {path.name for path in self.site.glob("[!.]*")} - {*self.tops, self.dist_info}
        return sorted(name for name in names if not is_litter(name))

    def written(self) -> list[str]:
        """The paths that were created, written or removed."""
        prefix = self.pin.source_prefix
        now = set(FolderTree(self.site, self.tops, prefix))
        statuses = {path: (self.site / path.removeprefix(prefix)).lstat() for path in now & self.paths}
        return sorted((now ^ self.paths) | {path for path, status in statuses.items() if status.st_mtime_ns})

    def changes(self, written: list[str], notes: list[str]) -> Changes:
        tree = FolderTree(self.site, self.tops, self.pin.source_prefix)
        litter = [path for path in written if is_litter(path) and path not in self.paths]
        notes += (f"left out {path}: a backup or cache" for path in litter)
        return {path: self.stack.adopted(path, tree.get(path)) for path in written if path not in litter}


def _without_stack(output: str) -> str:
    """The script's output with a traceback cut down to its last line."""
    return re.sub(r"(?m)^Traceback \(most recent call last\):\n(  .*\n)*", "", output).strip()
