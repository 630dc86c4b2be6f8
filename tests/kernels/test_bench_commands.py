"""What the kernels' benchmarks say when they cannot measure what was asked."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.kernels.offline import ROOT


@pytest.mark.parametrize("name", ["exl3", "exl3_engine", "host_time", "int8_head", "main_proj", "wo_projection"])
def test_an_unknown_flag_is_refused(monkeypatch, capsys, name):
    monkeypatch.setattr(sys, "argv", [name, "--rows=8"])
    with pytest.raises(SystemExit) as ended:
        importlib.import_module(f"bench.{name}").main()
    assert ended.value.code == 2 and "--rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["make", "bench-gpu", f"GPU_PYTHON={sys.executable}"], "a torch that finds a GPU"),
        (["make", "bench-gpu", f"GPU_PYTHON={sys.executable} -S"], "a torch that finds a GPU"),
        ([sys.executable, "-P", "-m", "bench.host_time"], "Unset TRITON_INTERPRET"),
    ],
)
def test_a_python_that_cannot_measure_is_refused_at_once(command, message):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "PYTHONPATH": "tools"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
