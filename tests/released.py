"""Runs forkq 0.1.0, taken from this repository's history, so that tests can open what it really wrote."""

import os
import subprocess
import sys
from pathlib import Path

COMMIT = "a6e8d0f"


class Released:
    def __init__(self, folder):
        self.folder = folder
        command = ["git", "-C", Path(__file__).parents[1], "archive", COMMIT, "tools", "series", "diffs", "kernels"]
        archive = subprocess.run(command, capture_output=True)
        assert not archive.returncode, f"this test needs commit {COMMIT}: `git fetch --unshallow`. {archive.stderr}"
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        assert self._python("-c", "import forkq; print(forkq.__file__)").stdout.startswith(str(folder))

    def run(self, *arguments, status=0):
        result = self._python("-m", "forkq", *arguments)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def _python(self, *arguments):
        environment = os.environ | {"PYTHONPATH": str(self.folder / "tools")}
        return subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)
