"""The machine code depends on the release of Triton, so its tests run again under the one that vLLM installs."""

import os
import subprocess
import sys
from pathlib import Path

from tests.engine.harness import ROOT


def test_the_kernels_compile_as_they_should_under_the_engines_triton(engines, tmp_path):
    script = "import importlib.util as u; print(u.find_spec('triton').origin)"
    origin = subprocess.check_output([engines("vllm/0.35.0").python, "-c", script], text=True)
    (tmp_path / "triton").symlink_to(Path(origin.strip()).parent)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "machine_code", "tests/kernels"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
