"""What every test shares: the ``gpu`` marker, and Triton's interpreter where there is no GPU."""

import os
import subprocess

import pytest


def has_gpu():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    try:
        return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    except OSError:
        return False


HAS_GPU = has_gpu()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
