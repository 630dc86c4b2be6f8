"""The shipped head patch, merged by `forkq apply --merge` onto an installed release that has no series."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.engine import tiny_llama
from tests.engine.conftest import ENGINE_VENV
from tests.engine.harness import ROOT, Engine
from tests.engine.install import build_wheel, call, installed

SERIES = "vllm/0.30.0"


def forkq(queue, *arguments):
    return call(sys.executable, "-m", "forkq", "-C", queue, *arguments)


@pytest.fixture
def engine(pytestconfig, tmp_path):
    """Stock vLLM, as hard links: `apply` changes no file in place."""
    if pytestconfig.getoption("--engine"):
        pytest.skip("it installs an engine of its own, and --engine was given")
    forkq(tmp_path / "queue", "init")
    forkq(tmp_path / "queue", "pin", SERIES)
    report = build_wheel(tmp_path / "queue", SERIES, tmp_path / "dist")
    Path(report["path"]).unlink()
    python = pytestconfig.getoption("--engine-python") or ENGINE_VENV / "bin/python"
    site = ENGINE_VENV / "engines" / f"merged{os.getpid()}"
    with installed(Path(report["upstream"]), python, ENGINE_VENV / "engines" / SERIES, "stock") as stock:
        shutil.copytree(stock, site, copy_function=os.link)
    yield Engine(SERIES, str(python), str(site), tmp_path)
    shutil.rmtree(site)


def test_the_merged_int8_head_generates(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("FORKQ_CACHE", str(tmp_path / "empty"))  # as in an image's build
    forkq(ROOT, "apply", "--merge", "--only", "int8-lm-head", "--site", engine.path)
    assert json.loads(forkq(ROOT, "status", "--require-patched", "--site", engine.path, "--json"))["ok"]
    arguments = {"model": tiny_llama.save(tmp_path / "model", tiny_llama.weights())}
    cases = engine.run_cases({on: ("int8_lm_head:decode", {"VLLM_INT8_LM_HEAD": on}, arguments) for on in "01"})
    plain, int8 = cases["0"].value, cases["1"].value
    assert plain["heads"][0]["int8"] is None and int8["heads"][0]["int8"]
    ours, theirs = int8["prompt_logits"].float(), plain["prompt_logits"].float()
    assert 0 < torch.dist(ours, theirs) < 0.02 * theirs.norm()
    assert int8["tokens"] == plain["tokens"]
