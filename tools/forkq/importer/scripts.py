"""Running a Python or shell patch script against a scratch copy of the series, and capturing what it changed."""

import ast
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkq.base import syntax
from forkq.base.errors import ForkqError
from forkq.base.text import encode
from forkq.base.tree import File
from forkq.importer import shell
from forkq.importer.draft import Draft
from forkq.importer.overlay import originals_of, with_line_feeds
from forkq.importer.scratch import Launch, Scratch
from forkq.patch import edits_between
from forkq.patch.header import Header
from forkq.queue.apply import Stack

_LAUNCH = (
    "import sys, sitecustomize; del sys.argv[0]; sys.path[0] = sys.argv.pop(0); sitecustomize.hooks.run(sys.argv[0])"
)
_COMPLAINT = re.compile(
    r"(?im)^.*\b(not found|(could not|cannot|can't|couldn't) (find|locate|patch)|no match|no such file)\b.*$"
    r"|^\W*(fail(ed)?|error)\b.*$"
)


@dataclass(frozen=True)
class ScriptOptions:
    """In *arguments*, ``{site}`` and ``{package}`` stand for folders of the scratch copy."""

    arguments: Sequence[str] = ()
    timeout: float = 30
    allow_partial: bool = False


def is_script(label: str, text: str) -> bool:
    """A script may hold a diff in a string, but a diff is never valid Python."""
    if label.endswith((".patch", ".diff")):
        return False
    if shell.is_shell(label, text):
        return True
    module = syntax.parse(encode(text))
    imports = module and any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(module))
    return bool(imports) or (label.endswith(".py") and bool(text.strip()) and not re.match(r"diff |--- |From ", text))


def run_script(
    label: str,
    text: str,
    notes: list[str],
    stack: Stack,
    options: ScriptOptions,
    announce: Callable[[str], None] = lambda line: None,
) -> Draft:
    in_shell = shell.is_shell(label, text)
    if not in_shell:
        _require_python_script(label, encode(text), stack)
    announce(f"Executing {label} with your permissions, against a scratch copy of {stack.upstream.pin.name}.")
    with tempfile.TemporaryDirectory(prefix="forkq-") as folder:
        scratch = Scratch(Path(folder).resolve(), stack)
        runs = []
        for launch in (shell.launches if in_shell else _launches)(scratch, Path(label), text, options.arguments):
            runs.append(scratch.run(label, launch, options.timeout))
            events = scratch.events() + [("outside", name) for name in scratch.strays()]
            if (written := scratch.written()) or any(kind == "outside" for kind, _ in events):
                break
        run = runs[-1] if written else runs[0]
        changes = scratch.changes(written, notes)
        lacking = scratch.lacking(events + shell.file_tests(scratch) if in_shell else events)
    said = f" It said:\n{run.output.replace(str(scratch.site), '{site}')}" if run.output else ""
    if outside := [path for kind, path in events if kind == "outside"]:
        hint = "A series patches one distribution: split the script, and import each part into its own series."
        raise ForkqError(f"{label} tried to write {outside[0]}, outside {stack.upstream.pin.package}", hint)
    if run.status:
        raise ForkqError(f"{label} failed with status {run.status}; no patch was added.{said}", _ARGUMENT_HINT)
    if not (edits := edits_between(stack.tree, changes)):
        raise ForkqError(f"{label} changed nothing; no patch was added.{said}", _ARGUMENT_HINT)
    if leaked := [edit.path for edit in edits if edit.after and os.fsencode(scratch.folder) in edit.after.data]:
        hint = "Make the script write a relative path, or run it on an installation and import that with --site."
        raise ForkqError(f"{label} writes the installation's own path into {leaked[0]}; no patch was added", hint)
    sweeps = in_shell or re.search(r"glob\(|walk\(", text)
    untouched = [] if sweeps else [path for path, file in changes.items() if file == stack.tree.get(path)]
    if in_shell:
        events += shell.skipped_edits(text, events)
    if doubt := _half_applied(events, untouched, run.output):
        if not options.allow_partial:
            hint = "Fix the script or use the release that it was written for; --allow-partial takes it as it is."
            raise ForkqError(f"{label} seems half-applied: {doubt}; no patch was added", hint)
        notes.append(f"it seems half-applied: {doubt}")
    notes += (f"it looked for {path}, which this release lacks: check that it skipped no edit" for path in lacking)
    if launch.arguments and not options.arguments:
        notes.append(f"ran it with {' '.join(launch.arguments)}")
    if " with fuzz " in run.output:
        notes.append("`patch` ignored context lines that did not match (fuzz): read the result")
    if in_shell:
        return Draft(shell.mod_name(Path(label)), Header.from_message(shell.description(text)), edits)
    module = syntax.parse(encode(text))
    return Draft(Path(label).name, Header.from_message((module and ast.get_docstring(module)) or ""), edits)


def _require_python_script(label: str, source: bytes, stack: Stack) -> None:
    if error := syntax.compile_error(source):
        raise ForkqError(f"{label}:{error[0]} is not valid Python: {error[1]}", "Correct the script.")
    if original := next(originals_of(label, with_line_feeds(File(source)), stack.tree), None):
        raise ForkqError(
            f"{label} looks like an edited copy of {original}, not like a patch script, so it was not executed",
            f"Put it in a folder as {original}, and import that with --overlay DIR.",
        )


def _launches(scratch: Scratch, path: Path, text: str, arguments: Sequence[str]) -> Iterator[Launch]:
    script = scratch.place(path, encode(text))
    command = [sys.executable, "-c", _LAUNCH, str(script.parent), str(script)]
    for words in [arguments] if arguments else _guesses(text, scratch.stack):
        yield Launch(command, words, scratch.folder / "work", os.environ)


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
    if failed := next((text for kind, text in events if kind == "failed" and text not in hits), None):
        return f"{failed} did not apply"
    if untouched:
        return f"it wrote {untouched[0]} back unchanged"
    complaint = _COMPLAINT.search(output)
    return f"it said {complaint[0].strip()[:200]!r}" if complaint else None
