"""`import` and renumbering never put a hunk into code that only looks like its own."""

import pytest

from tests.tool.support import diff


def function(name, value=1):
    return f"def {name}(x):\n    a = x\n    b = a\n    c = b\n    d = {value}\n    e = c\n    f = e\n    g = f\n    return d\n\n\n"


ZERO, ONE, TWO = map(function, ("zero", "one", "two"))


def headed(before, after, name):
    return diff("demo/core.py", before, after).replace(" @@\n", f" @@ def {name}(x):\n")


@pytest.fixture
def twins(user):
    return user.pin(files={"demo/core.py": ONE + TWO})


def test_the_heading_outweighs_a_line_number_that_fits_the_twin(twins):
    text = headed(ZERO + ONE + TWO, ZERO + function("one", 2) + TWO, "one")
    twins.add("p", text)
    assert "offset" in twins.refused("check")
    twins.run("refresh", "demo/1.0")
    assert twins.result() == function("one", 2) + TWO
    twins.listing().write_text("")
    twins.patch("p").unlink()
    twins.run("import", "demo/1.0", "-", stdin=text)
    assert twins.result() == function("one", 2) + TWO


def test_a_hunk_whose_function_is_gone_does_not_take_the_twin(twins):
    text = headed(ZERO + ONE + TWO, function("zero", 2) + ONE + TWO, "zero")
    assert "matches in one, but" in twins.refused("import", "demo/1.0", "-", stdin=text)
    twins.add("p", text)
    assert "matches in one, but" in twins.refused("refresh", "demo/1.0")


def test_without_a_heading_a_dropped_patch_makes_the_line_number_doubtful(twins):
    twins.change("zero", ZERO + ONE + TWO, ONE + TWO)
    twins.change("p", ZERO + function("one", 2) + TWO, ZERO + ONE + TWO)
    assert "right numbers already" in twins.run("refresh", "demo/1.0")
    twins.listing().write_text("p.patch\n")
    assert "also matches at line 2" in twins.refused("refresh", "demo/1.0")


def test_a_diff_made_without_the_series_does_not_take_a_twin_that_the_series_added(twins):
    twins.change("zero", ZERO + ONE + TWO, ONE + TWO)
    text = diff("demo/core.py", ONE + TWO, function("one", 2) + TWO)
    assert "also matches" in twins.refused("import", "demo/1.0", "-", stdin=text)


def test_a_hunk_whose_own_code_changed_does_not_move_to_the_twin(user):
    user.pin(files={"demo/core.py": ONE.replace("f = e", "f = -e") + TWO})
    text = diff("demo/core.py", ONE + TWO, function("one", 2) + TWO)
    assert "nearly matches" in user.refused("import", "demo/1.0", "-", stdin=text)
