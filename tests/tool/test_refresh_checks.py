"""What `refresh` finds in a merge that no single file shows, and in its own proposals."""

import pytest

from tests.tool.support import make_wheel

START = ("refresh", "demo/1.0", "--to", "2.0", "--dry-run")
USER = "from demo.ops import *\nfrom demo.ops import Meta, quantize\n\n\nasync def load(x, engine):\n    return x\n"
OPS = (
    "from dataclasses import dataclass\ndef quantize(x, scale=1, int8=False): ...\n"
    "@dataclass\nclass Meta:\n    tokens: int = 0\n    blocks: int = 0\n"
    "class Engine:\n    def step(self, rows=0, columns=0): ...\n"
)


def carried(user, old, patched, new, status=3):
    """Each of the three is the text of modules by name. Gives each file's status and proposal, and the messages."""
    old, patched, new = ({f"demo/{name}.py": text for name, text in side.items()} for side in (old, patched, new))
    user.pin(files={"demo/__init__.py": ""} | old)
    for number, (path, text) in enumerate(patched.items()):
        user.change(f"p{number}", text, old.get(path), path)
    make_wheel(user.wheels, "2.0", {"demo/__init__.py": ""} | new)
    patches = user.json(*START, status=status)["patches"]
    files = {file["path"][5:-3]: (file["status"], file["proposal"]) for patch in patches for file in patch["files"]}
    return files, " ".join(problem["message"] for patch in patches for problem in patch["problems"])


@pytest.mark.parametrize(
    ("call", "old", "new", "message"),
    [
        ("quantize(x, 2, True)", "scale=1,", "scale=1, inplace=False,", "argument 3 was `int8`, and is `inplace` now"),
        ("Meta(1, 2)", "    blocks", "    heads: int = 0\n    blocks", "argument 2 was `blocks`, and is `heads` now"),
        ("engine.step(1, 2)", "rows=0, columns=0", "columns=0, rows=0", "argument 1 was `rows`"),
        ("[engine.step()]", "def step", "async def step", "not awaited"),
    ],
)
def test_a_call_that_still_fits_but_means_something_else(user, call, old, new, message):
    patched = USER.replace("return x", f"return {call}")
    files, messages = carried(
        user, {"ops": OPS, "user": USER}, {"user": patched}, {"ops": OPS.replace(old, new), "user": USER}
    )
    assert files == {"user": ("broken", None)}
    assert message in messages


def test_a_renamed_parameter_and_a_new_last_one_change_nothing(user):
    patched, ops = (
        USER.replace("return x", "return quantize(x, 2)"),
        OPS.replace("scale=1, int8=False", "s=1, int8=False, t=0"),
    )
    files, _ = carried(user, {"ops": OPS, "user": USER}, {"user": patched}, {"ops": ops, "user": USER}, status=0)
    assert files == {"user": ("clean", None)}


def test_upstreams_new_call_of_a_function_whose_parameters_the_patch_moved(user):
    new = {"ops": OPS, "user": USER.replace("return x", "return quantize(x, 2)")}
    files, messages = carried(user, {"ops": OPS, "user": USER}, {"ops": OPS.replace("(x, ", "(x, mine=0, ")}, new)
    assert "argument 2 was `scale`, and is `mine` now" in messages
    assert list(files) == ["ops"]


@pytest.mark.parametrize(("attribute", "status"), [("blocks", "broken"), ("shape", "clean")])
def test_an_attribute_that_the_whole_release_lost_on_an_object_of_unknown_type(user, attribute, status):
    patched, new = USER.replace("return x", f"return x.{attribute}"), OPS.replace("    blocks: int = 0\n", "")
    old = {"ops": OPS, "user": USER}
    files, _ = carried(user, old, {"user": patched}, old | {"ops": new}, status=3 * (status == "broken"))
    assert files == {"user": (status, None)}


def test_a_conflict_hides_neither_another_file_nor_the_rest_of_its_own(user):
    old = {"clock": "def now():\n    return 12\n", "core": "X = 1\n\n\ndef stamp(text):\n    return text\n"}
    using = "    from demo.clock import now\n\n    return now()\n"
    patched = {
        "clock": old["clock"].replace("12", "13"),
        "core": old["core"].replace("1", "2").replace("    return text\n", using),
    }
    files, messages = carried(user, old, patched, {"core": old["core"].replace("1", "3")})
    assert files == {"clock": ("conflict", None), "core": ("conflict", None)}
    assert "there is no module demo.clock" in messages


def test_what_only_follows_from_a_conflict_is_not_reported(user):
    old = {"ops": "def f(a): ...\n", "core": "from demo.ops import f\n"}
    patched = {"ops": "def f(a, m): ...\n", "core": old["core"] + "f(1, m=2)\n"}
    files, _ = carried(user, old, patched, old | {"ops": "def f(a, t=0): ...\n"})
    assert files["core"] == ("clean", None)


def test_a_proposal_that_fails_the_checks_is_not_made(user):
    old = "def f(rows):\n    total = 1\n    return rows\n"
    patched, new = (
        old.replace("    return", "    rows.append(total)\n    return"),
        "def f(rows):\n    rows.sort()\n    return rows\n",
    )
    assert carried(user, {"core": old}, {"core": patched}, {"core": new})[0] == {"core": ("conflict", None)}


@pytest.mark.parametrize(
    ("new", "proposed"),
    [
        ({"moved": "def a(): ...\ndef b(): ...\n"}, True),
        ({"moved": "def a(): ...\n"}, False),
        ({"namesake": "def a(): ...\ndef b(): ...\n"}, False),
    ],
)
def test_no_half_import_and_no_namesake_is_proposed(user, new, proposed):
    both = "def a(): ...\ndef b(): ...\n"
    old = {"util": both, "namesake": both, "core": "X = 1\n"}
    files, _ = carried(user, old, {"core": "from demo.util import a, b\nX = 1\n"}, {"core": "X = 1\n"} | new)
    assert (files["core"][0], files["core"][1] is not None) == ("broken", proposed)
