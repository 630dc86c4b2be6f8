"""Pointing a shell script, or a mod's folder with its ``run.sh``, at a scratch copy.

Every site-packages path in the script's text and environment is rewritten. For paths that it computes or reads from
a diff, the programs that it starts are replaced on the PATH by the wrappers in ``shell_tools``.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from forkq.base import limits
from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.tree import EXECUTABLE, File, write_file
from forkq.importer import shell_tools
from forkq.importer.scratch import Launch, Scratch

_MOD_FILES = 2000  # a larger folder only happens to have a run.sh, and is not copied
_SHEBANG = re.compile(r"#!.*\b(ba|da|z|k)?sh\b")
_FILE_TEST = re.compile(r"(?m)^\++(/.*?)\t(?:'\['|\[\[|test) (?:'?!'? )?-[efrsw] '?([^\s']+)")  # in bash's trace


def is_shell(label: str, text: str) -> bool:
    return bool(_SHEBANG.match(text)) or label.endswith((".sh", ".bash"))


def mod_name(script: Path) -> str:
    return script.absolute().parent.name if script.name == "run.sh" else script.stem


def description(text: str) -> str:
    """The first block of comments, if only the shebang and shell options stand above it."""
    match = re.match(r"(?:#!.*\n|set .*\n|\s*\n)*((?:#(?!!).*\n)+)", text)
    return re.sub(r"(?m)^#+ ?(?:[-=#]{3,}$|SPDX.*|shellcheck .*)?", "", match[1]) if match else ""


def launches(scratch: Scratch, path: Path, text: str, arguments: Sequence[str]) -> Iterator[Launch]:
    """The ways to run the script, the likeliest first: in its own folder, in site-packages, or with a folder named."""
    if not (bash := shutil.which("bash")):
        raise ForkqError(f"{path} is a shell script, and bash is not on the PATH", "Install bash.")
    site, folder = str(scratch.site), scratch.folder / "mod"
    if path.is_file():
        beside = path.absolute().parent
        is_mod = path.name == "run.sh" and not any(islice(beside.rglob("*"), _MOD_FILES, None))
        _mirror(beside, folder, site, deep=is_mod)
    (folder / path.name).unlink(missing_ok=True)
    write_file(folder / path.name, _rewritten(text, site))
    moved = {key: shell_tools.redirect(value, site) for key, value in os.environ.items()}
    environment = {
        **os.environ,
        **{key: value for key, value in moved.items() if os.path.lexists(value)},
        "PATH": os.pathsep.join([str(_wrappers(scratch)), os.environ.get("PATH", os.defpath)]),
        "BASH_ENV": str(_tracing(scratch)),
        shell_tools.REAL_PATH: os.environ.get("PATH", os.defpath),
        "GIT_CEILING_DIRECTORIES": str(scratch.folder),  # inside a repository, `git apply` skips files in silence
    }
    command = [bash, str(folder / path.name)]
    yield Launch(command, arguments, folder, environment)
    if not arguments and path.name != "run.sh":
        yield Launch(command, [], scratch.site, environment)
        for place in ("{package}", "{site}") if re.search(r"\$\{?1", text) else ():
            yield Launch(command, [place], folder, environment)


def skipped_edits(text: str, events: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """A miss for each text that ``grep`` did not find and that a ``sed`` command of the script would replace."""
    absent = (pattern for kind, pattern in events if kind == "absent")
    return [("miss", p) for p in absent if re.search(rf"\bsed\b.*[\"' ](s\W|/)\^?{re.escape(p)}", text)]


def file_tests(scratch: Scratch) -> list[tuple[str, str]]:
    """An event for each file that the script tested for, as in ``[ -f FILE ]``."""
    trace = decode((scratch.folder / "trace").read_bytes())
    return [("sought", str(Path(folder, path))) for folder, path in _FILE_TEST.findall(trace)]


def _tracing(scratch: Scratch) -> Path:
    """A start-up file that makes bash log its commands. File tests are built into it, so no wrapper sees them."""
    trace, start_up = scratch.folder / "trace", scratch.folder / "hooks/tracing.sh"
    write_file(trace, File(b""))
    lines = f"exec {{BASH_XTRACEFD}}>>{shlex.quote(str(trace))}\nPS4='+$PWD\t'\nset -x\n"
    write_file(start_up, File(encode(lines)))
    return start_up


def _rewritten(script: str, site: str) -> File:
    if script.partition("\n")[0].endswith("\r"):  # saved on Windows
        script = script.replace("\r\n", "\n")
    return File(encode(shell_tools.redirect(script, site)), EXECUTABLE)


def _mirror(source: Path, target: Path, site: str, *, deep: bool) -> None:
    """The files beside a script, with shell scripts rewritten. A mod's folder (*deep*) is copied, any other linked."""
    target.mkdir()
    for entry in source.iterdir():
        small = entry.is_file() and entry.stat().st_size <= limits.PATCH_BYTES and os.access(entry, os.R_OK)
        if small and entry.suffix in (".sh", ".bash"):
            write_file(target / entry.name, _rewritten(decode(entry.read_bytes()), site))
        elif deep and small:
            shutil.copy(entry, target)
        elif deep and entry.is_dir() and not (entry.is_symlink() or entry.name[0] == "." or entry in target.parents):
            _mirror(entry, target / entry.name, site, deep=True)
        else:
            (target / entry.name).symlink_to(entry)


def _wrappers(scratch: Scratch) -> Path:
    """A folder for the PATH with a wrapper for each program that may change files."""
    folder, program = scratch.folder / "bin", scratch.folder / "hooks/shell_tools.py"
    write_file(program, File(Path(shell_tools.__file__).read_bytes()))
    for name in (*shell_tools.ALWAYS, *filter(shutil.which, shell_tools.WRAPPED)):
        line = shlex.join([sys.executable, str(program), name])
        write_file(folder / name, File(encode(f'#!/bin/sh\nexec {line} "$@"\n'), EXECUTABLE))
    return folder
