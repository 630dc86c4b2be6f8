"""A shipped patch, taken with `forkq add` into an empty queue on a release that has no shipped series."""

import sys
from pathlib import Path

import pytest
import torch

from tests.engine import tiny_llama
from tests.engine.conftest import ENGINE_VENV
from tests.engine.harness import Engine
from tests.engine.install import build_wheel, call, installed

SERIES = "vllm/0.30.0"


@pytest.fixture
def engine(pytestconfig, tmp_path):
    if pytestconfig.getoption("--engine"):
        pytest.skip("it builds an engine of its own, and --engine was given")
    queue = tmp_path / "queue"
    for arguments in (["init"], ["pin", SERIES], ["add", SERIES, "int8-lm-head"], ["check"]):
        call(sys.executable, "-m", "forkq", "-C", queue, *arguments)
    python = pytestconfig.getoption("--engine-python") or ENGINE_VENV / "bin/python"
    wheel = Path(build_wheel(queue, SERIES, tmp_path / "dist")["path"])
    with installed(wheel, python, ENGINE_VENV / "engines" / SERIES, "added") as path:
        wheel.unlink()
        yield Engine(SERIES, str(python), str(path), tmp_path)


def test_the_added_int8_head_generates_on_an_untied_model(engine, tmp_path):
    arguments = {"model": tiny_llama.save(tmp_path / "model", tiny_llama.weights())}
    decoding = {on: ("int8_lm_head:decode", {"VLLM_INT8_LM_HEAD": on}, arguments) for on in "01"}
    cases = engine.run_cases(decoding | {"readers": ("added_patch:head_readers", {}, {})})
    plain, int8 = cases["0"].value, cases["1"].value
    assert plain["heads"][0]["int8"] is None and int8["heads"][0]["int8"] and int8["heads"][0]["weight_bytes"] == 0
    ours, theirs = int8["prompt_logits"].float(), plain["prompt_logits"].float()
    assert 0 < torch.dist(ours, theirs) < 0.02 * theirs.norm()
    assert int8["tokens"] == plain["tokens"]
    assert cases["readers"].value == ["vllm.model_executor.models.gemma4_mtp", "vllm.models.inkling"]
