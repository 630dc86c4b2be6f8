"""`check`: fuzz-free as forkq defines it."""

import pytest

from tests.tool.support import AWKWARD, CORE, DEMO, diff

TRIPLED = CORE.replace("*= 2", "*= 3")
TWINS = "def a():\n    x = 1\n    y = 2\n    return x\n\n\ndef b():\n    x = 1\n    y = 2\n    return x\n"


def problems(user, status=1):
    return user.json("check", status=status)["series"][0]["problems"]


def test_a_sound_series_passes_without_a_word(demo):
    demo.change("triple", TRIPLED)
    assert demo.run("check") == "demo/1.0: ok\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("offset", "names line 48 but matches at line 8"), ("undercounted", "counts")]
)
def test_what_other_tools_accept_is_refused(demo, name, cause):
    demo.add(name, (AWKWARD / f"accept/{name}.patch").read_text())
    assert cause in demo.refused("check")


def test_a_hunk_that_could_patch_the_wrong_function_is_refused(user):
    user.pin(files={"demo/__init__.py": TWINS})
    user.add(
        "p",
        "--- a/demo/__init__.py\n+++ b/demo/__init__.py\n@@ -5,3 +5,3 @@\n     x = 1\n-    y = 2\n+    y = 3\n     return x\n",
    )
    assert "ambiguous: the hunk names line 5 but matches at lines 2, 8" in user.refused("check")


def test_a_wrong_number_on_the_new_side_is_refused(demo):
    demo.add("p", diff("demo/core.py", CORE, TRIPLED).replace("+7,7", "+9,7"))
    assert "forkq refresh demo/1.0" in demo.refused("check")


def test_every_problem_comes_at_once_with_expected_and_found(demo):
    demo.add("other", (AWKWARD / "refuse/other-release.patch").read_text())
    demo.change("gone", "A = 2\n", "A = 1\n", "demo/gone.py")
    demo.change("unsound", "x = nowhere\n", "", "demo/__init__.py")
    demo.add("missing", "")
    demo.patch("missing").rename(demo.patch("unlisted"))
    found = {problem["patch"]: problem for problem in problems(demo)}
    assert found.keys() == {f"{name}.patch" for name in ("other", "gone", "unsound", "missing", "unlisted")}
    mismatch = [found["other.patch"][key] for key in ("path", "hunk", "line", "expected", "found")]
    assert mismatch == ["demo/core.py", 1, 11, "'    emit(total)'", "'    log(total)'"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace("\n", "\r\n").encode(), "CRLF"),
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.encode("utf-8-sig"), "byte-order mark"),
        (lambda text: text[:-30].encode(), "cut off"),
        (lambda text: b"<!DOCTYPE html><p>Too many requests", "web page"),
        (lambda text: b"", "empty"),
        (lambda text: text.replace("demo/core.py", "../core.py").encode(), "outside the tree"),
        (lambda text: text.replace("demo/core.py", "demo/.git/config").encode(), "outside the tree"),
    ],
)
def test_a_damaged_patch_is_refused_with_its_cause(demo, damage, cause):
    demo.add("p", damage(diff("demo/core.py", CORE, TRIPLED)))
    assert cause in demo.refused("check")
    assert cause in demo.refused("wheels")


@pytest.mark.parametrize(
    ("path", "before", "advice"),
    [
        ("csrc/attention.cu", "a\n", "--from-source"),
        ("csrc/new.cu", None, "--from-source"),
        ("demo/speed.cpp", "a\n", "--from-source"),
        ("CMakeLists.txt", "a\n", "--from-source"),
        ("requirements/cuda.txt", "a\n", "[overrides]"),
        ("tests/test_new.py", None, "does not ship"),
        ("demo/forkq_kernels/mine.py", None, "kernels/"),
    ],
)
def test_what_the_wheel_does_not_hold_is_refused_by_name(demo, path, before, advice):
    demo.change("p", "b = 1\n", before, path)
    output = demo.refused("wheels")
    assert path in output
    assert advice in output


def test_sources_shipped_for_run_time_compilation_can_be_patched(user):
    user.pin(files=DEMO | {"demo/csrc/jit.cu": "int a;\n"}).change("p", "int b;\n", "int a;\n", "demo/csrc/jit.cu")
    assert user.result("demo/csrc/jit.cu") == "int b;\n"


def test_series_options_and_comments(demo):
    demo.add("zero", diff("demo/core.py", CORE, TRIPLED).replace(" a/", " ").replace(" b/", " "), options=" -p0 # why")
    demo.add("back", diff("demo/core.py", TRIPLED + "X = 1\n", TRIPLED), options="\t-R")
    assert demo.result() == TRIPLED + "X = 1\n"


def test_a_header_without_its_fields_is_a_warning(demo):
    demo.add("p", diff("demo/core.py", CORE, TRIPLED), header="")
    assert [(p["warning"], p["message"]) for p in problems(demo, 0)] == [
        (True, "the header lacks Description, Author or Origin, Forwarded")
    ]


def test_a_file_cannot_be_created_twice_or_through_a_file(demo):
    demo.change("twice", "x = 1\n", None, "demo/core.py")
    demo.change("through", "x = 1\n", None, "demo/core.py/x.py")
    assert [problem["message"][:22] for problem in problems(demo)] == [
        "the patch creates demo",
        "the path leads through",
    ]


def test_a_kernel_saved_as_utf16_is_refused_by_that_name(demo):
    (demo.root / "kernels/maths.py").write_text("FACTOR = 3\n", "utf-16")
    assert "kernels/maths.py:1: does not compile: it has NUL bytes, as UTF-16 does" in demo.refused("check")
