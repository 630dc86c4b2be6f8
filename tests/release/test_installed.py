"""forkq as a stranger gets it: from the README, from a wheel, and from a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.tool.support import ROOT, git, invoke

NOT_RUN = {"make test": "CI runs it", "VLLM_INT8_LM_HEAD=1 vllm serve": "it needs a GPU; tests/engine covers it"}


@pytest.fixture
def clone(scratch):
    """A repository of the files that a commit made now would hold."""
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if os.path.lexists(ROOT / name):
            (scratch / "forkq" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, scratch / "forkq" / name, follow_symlinks=False)
    for command in (["init"], ["add", "-A"], ["commit", "-m", "Everything"]):
        git(scratch / "forkq", *command)
    return scratch / "forkq"


def shell(script, folder, venv):
    identity = {f"GIT_{who}_{what}": "ada@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("MAKE", "PYTHONPATH"))}
    environment |= identity | {"PATH": f"{venv}/bin:{os.environ['PATH']}"}
    return subprocess.check_output(["bash", "-exc", script], cwd=folder, env=environment, text=True)


def test_the_readmes_commands(clone, scratch):
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    lines = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)).splitlines()
    assert all(any(line.startswith(start) for line in lines) for start in NOT_RUN)
    script = "\n".join(line for line in lines if not line.startswith(tuple(NOT_RUN)))
    script = script.replace("pip install dist/", "pip install --no-deps --no-compile dist/")  # spares 9 GB
    script = re.sub(r"(--dry-run).*", r"\1 || test $? = 3", script)  # the latest release may well conflict
    shell(script + "\ncd ../forkq && tools/refresh.py --help && make help", clone, scratch / "venv")
    assert sorted(path.name.partition("-")[0] for path in (clone / "dist").iterdir()) == ["sglang", "vllm"]
    (wheel,) = (scratch / "my-fork/dist").glob("vllm-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("vllm/envs.py").endswith(b"# my change\n")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(clone, scratch, source):
    venv, elsewhere = scratch / "venv", scratch / "elsewhere"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    elsewhere.mkdir()
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", scratch / "built", clone], check=True)
    shell(
        f"pip install -q {scratch}/built/*.whl" if source == "wheel" else f"pip install -q git+{clone.as_uri()}",
        elsewhere,
        venv,
    )
    shutil.rmtree(clone)
    assert "torch" not in shell("pip list", elsewhere, venv)
    (built,) = json.loads(shell("forkq wheels sglang --json", elsewhere, venv))["wheels"]
    assert Path(built["path"]).parent == elsewhere / "dist"
    shell(f"pip install -q --no-deps --no-compile {built['upstream']} && forkq apply", elsewhere, venv)
    (status,) = json.loads(shell("forkq status --json", elsewhere, venv))["installations"]
    assert status["state"] == "patched"
    assert status["label"] in built["path"]
    shell("mkdir team && cd team && forkq init --bundled && forkq wheels sglang", elsewhere, venv)
    assert [path.name for path in (elsewhere / "team/dist").iterdir()] == [Path(built["path"]).name]


def test_applying_from_a_temporary_install_as_the_dockerfile_does(clone, scratch):
    venv = scratch / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    stock = json.loads(invoke("-C", clone, "wheels", "sglang", "--json").stdout)["wheels"][0]["upstream"]
    script = f"""
        pip install -q --no-deps --no-compile {stock}
        pip wheel -q --no-deps -w vendor {clone}
        python3 -m pip install -q --target tool vendor/forkq-*.whl
        PYTHONPATH=tool python3 -m forkq -C {clone} apply
    """
    assert "Applied: sglang" in shell(script, scratch, venv)
