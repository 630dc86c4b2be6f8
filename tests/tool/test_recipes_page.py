"""docs/recipes.md, run as it is written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.tool.support import ROOT

PRELUDE = f"""
exec 2>&1
set -eo pipefail
forkq() {{ python -m forkq "$@"; }}
PATH="{Path(sys.executable).parent}:$PATH"
"""
IDENTITY = {f"GIT_{role}_{part}": "ada@example.com" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


def test_each_command_succeeds_and_prints_what_the_page_shows(tmp_path):
    page = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL))
    steps = re.findall(r"^\$ (.*\n(?:>.*\n)*)((?:[^$].*\n)*)", page, re.MULTILINE)
    commands = (re.sub(r"(?m)^> ?", "", command) for command, _ in steps)
    # `set -e` ignores a failure to the left of `&&`, so each status is tested.
    script = PRELUDE + "".join(f'{command}test $? = 0\necho "<done>"\n' for command in commands)
    folder = shutil.copytree(ROOT / "docs/example", tmp_path / "example")
    environment = os.environ | IDENTITY | {"GIT_CONFIG_GLOBAL": os.devnull}
    run = subprocess.run(["bash", "-c", script], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    assert run.returncode == 0, run.stdout
    for (command, shown), output in zip(steps, run.stdout.split("<done>\n")[:-1], strict=True):
        assert set(map(str.strip, shown.splitlines())) <= set(map(str.strip, output.splitlines())), command + output
    assert "(tokens + 15) >> 4" in (folder / "diffs/toy/1.0/fast-blocks.patch").read_text()
