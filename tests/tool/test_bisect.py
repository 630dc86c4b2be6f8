import sys

import pytest

from tests.tool.support import diff, snapshot


@pytest.fixture
def counted(user):
    """Patch number N sets LEVEL to N. The files all have one size, so stale bytecode would pass for theirs."""
    user.pin(files={"demo/__init__.py": "LEVEL = 0\n"})
    for level in range(1, 9):
        user.add(f"level-{level}", diff("demo/__init__.py", f"LEVEL = {level - 1}\n", f"LEVEL = {level}\n"))
    return user


def exiting(expression):
    return ["--", sys.executable, "-S", "-c", f"from demo import LEVEL; raise SystemExit({expression})"]


@pytest.mark.parametrize("guilty", [1, 5, 8])
def test_it_names_the_first_bad_patch_and_touches_nothing(counted, site, monkeypatch, guilty):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(site))
    before = snapshot(site), snapshot(counted.root)
    output = counted.run("bisect", "demo/1.0", *exiting(f"int(LEVEL >= {guilty})"))
    assert f"level-{guilty}.patch is the first bad patch" in output
    assert "Run 5 of about 5" in output and "Run 6" not in output
    assert (snapshot(site), snapshot(counted.root)) == before


def test_status_125_skips(counted):
    assert "level-7.patch is the" in counted.run("bisect", "demo", *exiting("125 if LEVEL in (0, 4) else LEVEL >= 7"))
    output = counted.refused("bisect", "demo", *exiting("125 if LEVEL in (3, 4) else LEVEL >= 4"))
    assert "any of: level-3.patch, level-4.patch, level-5.patch" in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (exiting("1"), "fails on stock demo/1.0 too"),
        (exiting("0"), "passes with every patch"),
        (exiting("125"), "never failed"),
        (exiting("200 if LEVEL else 0"), "exited with status 200"),
        (["--", "no-such-program"], "cannot run no-such-program"),
    ],
)
def test_a_command_that_cannot_tell_is_refused(counted, command, message):
    assert message in counted.refused("bisect", "demo", *command)
