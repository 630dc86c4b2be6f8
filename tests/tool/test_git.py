"""The git boundary: who needs git, and what of the user's setup it sees."""

import os
import subprocess

import pytest

from tests.tool.support import CORE, command_line, git

TRIPLED = CORE.replace("*= 2", "*= 3")


def run(user, *arguments, **variables):
    command = command_line("-C", user.root, *arguments)
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_checking_building_and_applying_need_no_git(demo, site, tmp_path):
    demo.change("triple", TRIPLED)
    for arguments in (["check"], ["wheels"], ["apply", "--site", site], ["review", "demo"]):
        result = run(demo, *arguments, PATH=str(tmp_path / "nothing"))
        assert result.returncode == 0, result.stderr
    assert (site / "demo/core.py").read_text() == TRIPLED


@pytest.mark.parametrize(("program", "message"), [(None, "needs git"), ("#!/bin/sh\nexit 9\n", "git cannot be used")])
def test_a_missing_or_broken_git_gets_a_clear_error(demo, program, message):
    if program:
        demo.write("git", program).chmod(0o755)
    result = run(demo, "checkout", "demo", PATH=str(demo.folder))
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_users_settings_and_variables_change_nothing(demo, tmp_path):
    demo.change("triple", TRIPLED)
    demo.write(".gitconfig", "this is no configuration\n")
    variables = {
        "HOME": str(tmp_path),
        "GIT_DIR": str(tmp_path / "elsewhere"),
        "GIT_INDEX_FILE": str(tmp_path / "index"),
        "GIT_DEFAULT_HASH": "sha256",
        "GIT_CONFIG_COUNT": "nonsense",
        "GIT_PYTHON_GIT_EXECUTABLE": str(tmp_path / "absent"),
    }
    result = run(demo, "checkout", "demo", tmp_path / "odd", **variables)
    assert result.returncode == 0, result.stderr
    assert git(tmp_path / "odd", "rev-parse", "HEAD") == git(demo.checkout(), "rev-parse", "HEAD")
    assert not (tmp_path / "index").exists()


def test_the_callers_variables_are_left_as_they_were(demo, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "ed")
    demo.checkout()
    assert os.environ["GIT_EDITOR"] == "ed"
