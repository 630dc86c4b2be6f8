"""``python -m <package>.forkq_kernels``, as a user without a GPU runs it from the built wheel."""

import shutil
import subprocess
from pathlib import Path

import pytest


def command(engine, package, *arguments, cwd, path=None):
    env = engine.environment("cpu", shim=False) | {"FORKQ_CACHE": str(cwd), "SGLANG_HOST_IP": "127.0.0.1"}
    del env["TRITON_INTERPRET"]
    env["PYTHONPATH"] = str(path or engine.path)
    words = [engine.python, "-m", f"{package}.forkq_kernels", *arguments]
    return subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("series", ["vllm/0.35.0", "sglang/1.0.1"])
def test_check_passes_every_family_and_says_that_it_had_no_gpu(engines, series, tmp_path):
    done = command(engines(series), series.partition("/")[0], "check", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No GPU is in use, so this checks only the CPU paths" in done.stdout
    families = {line.split()[1].partition(":")[0] for line in done.stdout.splitlines() if line.startswith("ok ")}
    assert families == {"exl3", "experts", "fp8", "head"}


@pytest.fixture
def copied(engines, tmp_path):
    """The wheel's kernels in a package that is otherwise empty, and so quick to import."""
    engine = engines("vllm/0.35.0")
    script = "import importlib.util as u; print(u.find_spec('vllm').origin)"
    origin = subprocess.check_output([engine.python, "-c", script], env=engine.environment("cpu", False), text=True)
    kernels = shutil.copytree(Path(origin.strip()).with_name("forkq_kernels"), tmp_path / "site/vllm/forkq_kernels")
    kernels.with_name("__init__.py").touch()
    return kernels, lambda *arguments: command(engine, "vllm", *arguments, cwd=tmp_path, path=tmp_path / "site")


def test_check_exits_with_1_on_a_mismatch(copied):
    kernels, run = copied
    source = kernels / "inverse_rope.py"
    source.write_text(source.read_text().replace("odd * cos - even * sin", "odd * cos + even * sin"))
    done = run("check")
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.returncode == 1 and failed == ["fp8:2x1024x256:128x128:e8m0:rope"], done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_tune_refuses_without_a_gpu(copied, tmp_path):
    done = copied[1]("tune")
    assert done.returncode == 1 and "error: tune needs a GPU" in done.stderr and not (tmp_path / "tuned").exists()
