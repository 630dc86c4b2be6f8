"""Undefined and doubly defined names, found by ruff, which is quick even on an engine's largest files."""

import ast
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ruff import find_ruff_bin

from forkq.base import syntax
from forkq.base.errors import ForkqError
from forkq.base.tree import File
from forkq.check.soundness.finding import Finding

# Rule: kind, message, and whether it is only a warning.
_RULES = {
    "F821": ("name", "undefined name {}", False),
    "F822": ("name", "undefined name {} in __all__", False),
    "F823": ("name", "the local name {} is used before it is assigned", False),
    "TC004": ("name", "{} is imported only under TYPE_CHECKING, but used at run time", False),
    "F811": ("repeat", "{} is defined twice", True),
    "F601": ("repeat", "the dictionary key {} is repeated", True),
}


def check_names(files: Sequence[tuple[str, File]]) -> list[list[Finding]]:
    """The findings of each of *files*, given as path and content."""
    findings: list[list[Finding]] = [[] for _ in files]
    if not files:
        return findings
    with tempfile.TemporaryDirectory(prefix="forkq-") as scratch:
        for index, (path, file) in enumerate(files):
            name = f"{index}/__init__.py" if path.endswith("/__init__.py") else f"{index}.py"
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(file.data)
        options = ["--isolated", "--no-cache", "--ignore-noqa", "--no-respect-gitignore", "--exit-zero"]
        options += ["--target-version=py313", "--output-format=json", f"--select={','.join(_RULES)}"]
        result = subprocess.run([find_ruff_bin(), "check", *options, "."], cwd=scratch, capture_output=True, env={})
    if result.returncode:
        raise ForkqError(f"ruff failed: {result.stderr.decode(errors='replace').strip()}", "Reinstall forkq.")
    for report in json.loads(result.stdout):
        if report["code"] in _RULES:
            index = int(re.split(r"[/.]", report["filename"].removesuffix("/__init__.py").rpartition("/")[2])[0])
            (path, file), line = files[index], report["location"]["row"]
            kind, message, warning = _RULES[report["code"]]
            name = (re.findall(r"`(.+?)`", report["message"]) or ["a name"])[0]
            text = "".join(file.lines[line - 1 : line])
            if not _is_harmless(report["code"], name, file, text):
                subject = name.rpartition(".")[2] if kind == "name" else name
                findings[index].append(Finding(kind, subject, path, line, message.format(name), warning=warning))
    return findings


def _is_harmless(code: str, name: str, file: File, line: str) -> bool:
    if re.search(rf"# noqa(?!:)|# noqa:.*{code}", line):
        return True
    if code == "TC004" and (module := syntax.parse(file.data)):  # it may be imported at run time too
        running = [statement for statement in module.body if not syntax.is_type_checking(statement)]
        return name.rpartition(".")[2] in syntax.bindings(ast.Module(running, []))
    return code == "F811" and not re.search(rf"\b(def|class) {name}\b", line)  # a second import
