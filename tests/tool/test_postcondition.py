"""The postcondition on results that no merge of ours made: it must not depend on the merge being right."""

import pytest

from bench.edit_pairs import program, versions
from forkq.base.tree import File
from forkq.check.postcondition import Version, violations
from forkq.merge.lines import merge_lines, side_by_side
from tests.tool.test_layers import imports_under
from tests.tool.test_merge import function


def faults(*texts):
    base, mine, theirs, result = (Version("demo/core.py", File(text.encode())) for text in texts)
    return [violation.message for violation in violations(base, mine, [(theirs, result)], {}, {})]


def module(*lines, other=("a()",)):
    return function(*lines) + function(*other, head="def g(self, x):")


BASE = module("y = a(x)", "if y:", "    b(k=1)", "z(y)")
MINE = module("y = a(x)", "if y:", "    b(k=1, m=2)", "    m(y)  # why")
THEIRS = module("y = a(x)", "if y:", "    b(k=1, t=3)", "else:", "    t()", "z(y)")
RIGHT = module("y = a(x)", "if y:", "    b(k=1, t=3, m=2)", "    m(y)  # why", "else:", "    t()")


def test_the_right_merge_holds():
    assert faults(BASE, MINE, THEIRS, RIGHT) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", m=2", "", "lacks the patch's `b(k=1, m=2)`"),
        (", t=3", "", "lacks upstream's `b(k=1, t=3)`"),
        ("m=2", "m=3", "lacks the patch's"),
        ("  # why", "", "comment `# why` has no place"),
        ("        t()\n", "        t()\n    z(y)\n", "only moved `z(y)`"),
        ("        t()\n", "        t()\n        m(y)\n", "`m(y)"),
        (
            "        m(y)  # why\n    else:\n",
            "    else:\n        m(y)  # why\n",
            "under another condition than in the patch",
        ),
        ("    else:\n", "", "under another condition than upstream has it"),
        ("    else:\n        t()\n", "", "lacks upstream's `t()`"),
        (
            "        m(y)  # why\n    else:\n        t()\ndef g(self, x):\n",
            "    else:\n        t()\ndef g(self, x):\n    m(y)  # why\n",
            "another definition",
        ),
    ],
)
def test_a_wrong_merge_does_not(old, new, message):
    assert old in RIGHT
    assert message in " ".join(faults(BASE, MINE, THEIRS, RIGHT.replace(old, new)))


def test_a_statement_stays_below_what_it_uses():
    base, mine = function("y = a(x)", "z()"), function("y = a(x)", "m(y)", "z()")
    assert "other order" in faults(base, mine, base, function("m(y)", "y = a(x)", "z()"))[0]


def test_it_finds_most_of_the_wrong_merges_by_lines():
    """The rest put the right statements, under the right conditions, beside the wrong one of two equal neighbours."""
    wrong = []
    for trees in filter(None, map(versions, range(1500))):
        base, mine, theirs, right = (tree.text() for tree in trees)
        lines = side_by_side(merge_lines(*(text.splitlines(True) for text in (base, mine, theirs))))
        result = Version("demo/core.py", File.of(lines or []))
        if lines and result.text != right and result.module and program(result.text) != program(right):
            wrong.append(bool(faults(base, mine, theirs, result.text)))
    assert len(wrong) >= 10
    assert sum(wrong) >= len(wrong) / 2


def test_it_imports_nothing_of_the_merge():
    modules = set().union(*imports_under("tools/forkq/check/postcondition").values())
    assert modules
    assert not [name for name in modules if name.startswith("forkq.merge")]
