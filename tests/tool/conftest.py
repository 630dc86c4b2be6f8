import os
import zipfile

import pytest
from hypothesis import settings

from forkq import patch
from tests.tool.second_reader import assert_unidiff_agrees
from tests.tool.support import ROOT, User, make_wheel

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A cache of its own, and no index but the folder `wheels`."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("FORKQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def second_reader(monkeypatch):
    """Every diff that forkq writes in a test's process must mean the same to unidiff."""
    write = patch._write_edit

    def checked(edit):
        text = write(edit)
        assert_unidiff_agrees(text, edit.before, edit.after)
        return text

    monkeypatch.setattr(patch, "_write_edit", checked)


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
def demo(user):
    """A user who has pinned demo/1.0."""
    return user.pin()


@pytest.fixture
def site(tmp_path):
    """demo 1.0, installed."""
    folder = tmp_path / "env/site-packages"
    with zipfile.ZipFile(make_wheel(tmp_path / "stock")) as wheel:
        wheel.extractall(folder)
    return folder
