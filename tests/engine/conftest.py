"""Options and fixtures of the engine tests. ``harness.py`` says how a test runs code in an engine."""

import contextlib
import functools
import sys
from pathlib import Path

import pytest

from tests.engine.harness import ROOT, Engine
from tests.engine.install import build_wheel, installed

ENGINE_VENV = ROOT / ".venv-engine"


def pytest_addoption(parser):
    add = parser.getgroup("engine").addoption
    add("--queue", type=Path, default=ROOT, metavar="DIR", help="the queue whose wheels are built and tested")
    add("--engine-python", metavar="EXE", help="a Python with the engines' dependencies (.venv-engine's, or this one)")
    add(
        "--engine",
        action="append",
        default=[],
        metavar="SERIES=PYTHONPATH",
        help="test a patched engine that is already installed there (empty: in the engine's Python); "
        "nothing is built, and tests of engines that are not named are skipped",
    )
    add("--stock-engine", action="append", default=[], metavar="SERIES=PYTHONPATH", help="the same for a stock engine")


@pytest.fixture(scope="session")
def engines(pytestconfig, tmp_path_factory):
    """``engines("vllm/0.35.0")`` is that series' built wheel, installed; ``stock=True`` gives upstream's."""
    option = pytestconfig.getoption
    python = option("--engine-python") or (ENGINE_VENV / "bin/python" if ENGINE_VENV.is_dir() else sys.executable)
    given = {
        (entry.partition("=")[0], stock): entry.partition("=")[2]
        for stock, flag in ((False, "--engine"), (True, "--stock-engine"))
        for entry in option(flag)
    }
    queue = option("--queue").resolve()
    build = functools.cache(lambda series: build_wheel(queue, series, scratch / "dist"))

    @functools.cache
    def engine(series, stock=False):
        if not given:
            wheel = Path(build(series)["upstream" if stock else "path"])
            owner = "stock" if stock else str(queue)
            path = in_use.enter_context(installed(wheel, python, ENGINE_VENV / "engines" / series, owner))
        elif (path := given.get((series, stock))) is None:
            pytest.skip(f"no --{'stock-' * stock}engine={series}=... was given")
        return Engine(series, str(python), str(path), scratch)

    scratch = tmp_path_factory.mktemp("engines")
    with contextlib.ExitStack() as in_use:
        yield engine
        for wheel in scratch.glob("dist/*.whl"):  # hundreds of megabytes each, and pytest keeps its last folders
            wheel.unlink()
