"""These tests download the pinned releases, and take minutes."""

import shutil

import pytest


@pytest.fixture
def scratch(tmp_path):
    """A folder that is removed afterwards: wheels are large, and pytest keeps its last folders."""
    yield tmp_path
    shutil.rmtree(tmp_path)
