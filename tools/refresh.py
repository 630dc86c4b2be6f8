#!/usr/bin/env python3
"""``forkq refresh``, runnable from a fresh clone: ``tools/refresh.py vllm/0.35.0 --to latest``."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("click", "git", "packaging", "platformdirs", "ruff", "tomli_w", "ty", "unearth")


def main() -> None:
    """Use this Python if it has forkq's dependencies; else the environment that ``make`` sets up."""
    arguments = sys.argv[1:]
    queue = arguments[:2] if arguments[:1] == ["-C"] else []
    command = [*queue, "refresh", *arguments[len(queue) :]]
    if sys.version_info >= (3, 11) and all(map(find_spec, NEEDED)):
        from forkq.cli import main as forkq

        return forkq(command)
    setup = ["make", "--silent", "-C", str(ROOT), ".venv/.ready"]
    if subprocess.run(setup, stdout=sys.stderr).returncode:
        sys.exit("error: could not set up .venv; the output above says why")
    os.execv(ROOT / ".venv/bin/forkq", ["forkq", *command])


if __name__ == "__main__":
    main()
