"""An edit follows code that moved, and stays out of look-alikes."""

import pytest

from forkq.base.tree import Edit, File
from forkq.merge.files import carry_edit
from forkq.merge.release import Release
from tests.tool.merging import PATH, STAYER, carry, function, texts
from tests.tool.support import code

MOVER = code("""
    def mover(rows):
        total = sum(rows)
        scaled = total * 2
        return scaled
""")


@pytest.mark.parametrize("left", [{PATH: STAYER}, {"demo/core/__init__.py": STAYER}, {}])
def test_a_moved_function_takes_its_imports_and_helpers_along(left):
    helper = "def helper(x):\n    return floor(x)\n"
    mine = "from math import floor\n" + STAYER + helper + MOVER.replace("total * 2", "helper(total)")
    carried = carry(STAYER + MOVER, mine, left | {"demo/core/math.py": "import os\n" + MOVER})
    changed = {path: text for path, text in texts(carried.changes).items() if text != left.get(path)}
    expected = "import os\nfrom math import floor\n" + helper + MOVER.replace("total * 2", "helper(total)")
    assert (carried.status, carried.path, changed) == ("resolved", "demo/core/math.py", {"demo/core/math.py": expected})


def test_no_import_stays_behind_when_upstream_moved_the_function_and_took_the_edit():
    edited = "from math import floor\n" + MOVER.replace("total * 2", "floor(total)")
    mine = edited.replace("def mover", STAYER + "def mover")
    assert carry(STAYER + MOVER, mine, {PATH: "import os\n" + STAYER, "demo/math.py": edited}).status == "upstream"


def test_a_function_with_two_heirs_is_a_conflict():
    carried = carry(
        STAYER + MOVER, STAYER + MOVER.replace("* 2", "* 3"), {PATH: STAYER, "demo/a.py": MOVER, "demo/b.py": MOVER}
    )
    assert carried.status == "conflict"


def test_a_conflict_is_shown_in_the_file_that_took_over():
    rewritten = "".join(f"OTHER_{number} = {number}\n" for number in range(20)) + STAYER[:80].rpartition("\n")[0] + "\n"
    carried = carry(
        STAYER + MOVER,
        STAYER + MOVER.replace("* 2", "* 3"),
        {"demo/sub/core.py": rewritten + MOVER.replace("* 2", "* 4")},
    )
    assert (carried.status, carried.path, len(carried.merge.conflicts)) == ("conflict", "demo/sub/core.py", 1)


def test_a_renamed_file():
    carried = carry(
        STAYER + MOVER, STAYER + MOVER.replace("* 2", "* 3"), {"demo/kern.py": "import os\n" + STAYER + MOVER}
    )
    assert (carried.status, texts(carried.changes)) == (
        "merged",
        {"demo/kern.py": "import os\n" + STAYER + MOVER.replace("* 2", "* 3")},
    )


def layer(name, dtype="bf16", block=128):
    lines = ["self.size = x", "self.bias = None", f"self.dtype = '{dtype}'", f"self.block = {block}", "self.cache = {}"]
    return f"class {name}:\n" + "".join(f"    {line}" for line in function(*lines).splitlines(True))


def test_an_edit_stays_in_its_class_when_upstream_adds_a_look_alike():
    carried = carry(layer("Column"), layer("Column", "int8"), layer("Row") + layer("Column", block=256))
    assert texts(carried.changes) == {PATH: layer("Row") + layer("Column", "int8", 256)}


def test_a_conflict_is_marked_in_its_own_class_and_not_in_the_look_alike():
    carried = carry(layer("Column"), layer("Column", "int8"), layer("Row") + layer("Column", "fp8"))
    assert carried.marked.data.decode().startswith(layer("Row") + "class Column")


@pytest.mark.parametrize("name", ["Row", "Column"])
def test_a_removed_file_is_not_taken_for_a_similar_new_one(name):
    def module(name, kind, dtype="bf16"):
        return f"KIND = '{kind}'\n" + STAYER + layer(name, dtype).replace("class Column", "def column()")

    carried = carry(module("Column", "c"), module("Column", "c", "int8"), {"demo/other.py": module(name, "r")})
    assert carried.status == "conflict"


def test_a_constant_of_the_file_that_the_code_moved_to_is_another_one():
    mine = "LIMIT = 1\n" + MOVER.replace("* 2", "* LIMIT")
    carried = carry("LIMIT = 1\n" + MOVER, mine, {PATH: "LIMIT = 1\n", "demo/math.py": "LIMIT = 64\n" + MOVER})
    assert (carried.status, carried.proposal) == ("conflict", None)


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (
            function("self.wire(x)") + function("y = x.lamps", "self.delay = 30", head="def wire(self, x):"),
            function("self.wire(x)") + function("y = x.lamps", "self.delay = 90", head="def wire(self, x):"),
        ),
        (
            function("wire(self)") + function("room.delay = 30", head="def wire(room):"),
            function("wire(self)") + function("room.delay = 90", head="def wire(room):"),
        ),
        (
            function("y = x.lamps", "self.delay = 30", head="def renamed(self, x):"),
            function("y = x.lamps", "self.delay = 90", head="def renamed(self, x):"),
        ),
    ],
)
def test_code_that_went_to_another_definition_gets_a_proposal(theirs, expected):
    carried = carry(*(function("y = x.lamps", f"self.delay = {delay}") for delay in (30, 90)), theirs)
    assert (carried.status, texts(carried.proposal)) == ("conflict", {PATH: expected})


def test_two_files_of_one_name_are_not_mixed():
    mine, theirs = File(b"import math\nif math.pi:\n    UNIT = 1\n"), File(b"import math\nif math.e:\n    DEPTH = 3\n")
    carried = carry_edit(Edit(PATH, None, mine, PATH), Release({}, {PATH: theirs}))
    assert (carried.status, carried.proposal) == ("conflict", None)


def test_an_edit_of_c_does_not_land_in_a_look_alike_function():
    def kernel(name, value=1, last="d"):
        return (
            f"void {name}(int x) {{\n  a();\n  b();\n  c();\n  set({value});\n  e();\n  f();\n  g();\n  {last}();\n}}\n"
        )

    carried = carry(kernel("one"), kernel("one", 2), kernel("two") + kernel("one", 3).replace("  ", "\t"), "k.cu")
    assert carried.status == "conflict"
