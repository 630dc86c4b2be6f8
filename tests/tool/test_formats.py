"""What earlier releases wrote must keep opening. Never regenerate a folder of `formats`: add one for a new format."""

import shutil
from pathlib import Path

import pytest

from tests.tool.support import CORE


@pytest.fixture(params=sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda path: path.name)
def old(request, user, tmp_path):
    shutil.rmtree(user.root)
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return user


def test_its_queue_builds(old):
    assert old.run("check") == "demo/1.0: ok\n"
    assert old.result() == CORE.replace("*= 2", "*= 3")


@pytest.mark.parametrize(("folder", "via"), [("applied", "apply"), ("installed", "wheel")])
def test_its_records_verify(old, folder, via):
    (found,) = old.json("status", "--site", folder)["installations"]
    assert (found["state"], found["via"], found["patches"], found["current"]) == (
        "patched",
        via,
        ["triple.patch"],
        True,
    )


def test_its_apply_reverts(old, tmp_path):
    old.run("revert", "--site", "applied")
    assert (tmp_path / "applied/demo/core.py").read_text() == CORE
    assert old.json("status", "--site", "applied")["installations"][0]["state"] == "stock"
