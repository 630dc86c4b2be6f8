"""The shipped series, on the real releases."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import types
import venv
import zipfile
from pathlib import Path

import pytest
from installer.sources import WheelFile

from forkq.base.tree import write_file
from forkq.check.soundness.modules import Modules
from forkq.queue import Queue
from tests.tool.support import ROOT, diff, invoke

QUEUE = Queue(ROOT)
ALL = [str(series.name) for series in QUEUE.all_series()]
NEWEST = [str(series.name) for series in QUEUE.newest_series()]


def build(name, out, *options, queue=ROOT):
    return json.loads(invoke("-C", queue, "wheels", name, "--out", out, "--json", *options).stdout)["wheels"][0]


@pytest.mark.parametrize("name", ALL)
def test_quilt_pushes_it_to_the_same_bytes(name, scratch):
    assert shutil.which("quilt"), "this test needs quilt"
    series = QUEUE.series(name)
    stack = series.applied()
    changes = stack.tree.net_changes()
    for path in changes.keys() & stack.upstream.tree:
        write_file(scratch / path, stack.upstream.tree[path])
    settings = {"QUILT_PATCHES": str(series.patch_folder), "QUILT_SERIES": str(series.folder / "series")}
    command = ["quilt", "--quiltrc=-", "push", "-a", "--fuzz=0"]
    assert b"offset" not in subprocess.check_output(command, cwd=scratch, env=os.environ | settings)
    assert {path: (scratch / path).read_bytes() for path in changes} == {p: f.data for p, f in changes.items()}


@pytest.mark.parametrize("name", ALL)
def test_it_is_as_export_writes_it_and_fully_described(name):
    verdict, *profiles = invoke("-C", ROOT, "check", name).output.splitlines()
    assert verdict == f"{name}: ok" and profiles[0].endswith(": ok")
    assert "right numbers already" in invoke("-C", ROOT, "refresh", name, "--dry-run").output


@pytest.mark.parametrize("name", [name for name in ALL if name.startswith("vllm/")])
def test_check_knows_the_variables_that_vllms_own_envs_module_has(name):
    tree = QUEUE.series(name).applied().tree
    source, envs = tree["vllm/envs.py"].data.decode(), types.ModuleType("envs")
    exec(source, vars(envs))
    mentioned = {"VLLM_ABSENT", *re.findall(r"\bVLLM_\w+", source)}
    modules = Modules(tree, "")
    assert "VLLM_INT8_LM_HEAD" in dir(envs)
    assert {word for word in mentioned if modules.provides("vllm.envs", word)} == mentioned.intersection(dir(envs))
    assert not modules.provides("vllm.platforms", "absent") and modules.provides("vllm.platforms", "current_platform")
    assert not modules.provides("vllm.utils.import_utils", "absent")


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("name", NEWEST)
def test_its_wheel_is_valid_and_reproducible(name, machine, scratch):
    first, second = (Path(build(name, scratch / out, "--platform", machine)["path"]) for out in "ab")
    assert first.name.endswith(f"{machine}.whl")
    assert first.read_bytes() == second.read_bytes()
    with WheelFile.open(first) as wheel:
        wheel.validate_record()


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.md5(path.read_bytes()).digest() for path in files}


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_apply_status_revert_and_the_wheel_in_a_real_environment(installer, scratch):
    venv.create(scratch / "venv")
    python = scratch / "venv/bin/python"
    (site,) = (scratch / "venv").glob("lib/*/site-packages")

    def install(wheel):
        pip = ["pip", "--python", python, "install", "--no-compile"]
        uv = ["uv", "pip", "install", "--python", python, "--cache-dir", scratch / "uv"]
        subprocess.run([sys.executable, "-m", *(pip if installer == "pip" else uv), "--no-deps", wheel], check=True)

    def status():
        (found,) = json.loads(invoke("-C", ROOT, "status", "--python", python, "--json").stdout)["installations"]
        return found["state"], found["via"], found["label"]

    built = build("vllm", scratch / "dist")
    label = Path(built["path"]).name.split("-")[1].partition("+")[2]
    install(built["upstream"])
    stock = digests(site)
    assert status() == ("stock", None, None)
    invoke("-C", ROOT, "apply", "--python", python)
    assert status() == ("patched", "apply", label)
    invoke("-C", ROOT, "revert", "--python", python)
    assert digests(site) == stock
    invoke("-C", ROOT, "apply", "--python", python)
    install(built["path"])
    assert status() == ("patched", "wheel", label)
    assert [path.name.partition("+")[0] for path in site.glob("*.dist-info")] == [built["series"].replace("/", "-")]


def test_vllms_sdist_builds_through_its_own_back_end(scratch, monkeypatch):
    """Without device code, and with the torch of this environment, it takes a minute instead of hours."""
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "empty")
    for program in ("RUSTC", "CARGO"):  # the Rust front end is optional, and takes long
        monkeypatch.setenv(program, "false")
    name = str(QUEUE.series("vllm").name)
    invoke("-C", scratch, "init", "--bundled")
    invoke("-C", scratch, "pin", name, "--sdist", "--replace")
    cmake = Queue(scratch).series(name).applied().tree["CMakeLists.txt"].data.decode()
    invoke("-C", scratch, "import", name, "-", stdin=diff("CMakeLists.txt", cmake, "# patched\n" + cmake))
    with zipfile.ZipFile(
        build(name, scratch / "dist", "--from-source", "--no-build-isolation", queue=scratch)["path"]
    ) as wheel:
        assert b"VLLM_INT8_LM_HEAD" in wheel.read("vllm/envs.py")
        assert "vllm/forkq_kernels/__init__.py" in wheel.namelist()
