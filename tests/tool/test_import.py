"""`import` of diffs, as people really save them."""

import base64
import gzip
import html
import quopri
import re
import textwrap

import pytest

from tests.tool.support import AWKWARD, CORE, DEMO, diff, git

EXPECTED = (AWKWARD / "expected/demo/core.py").read_text()
CLEAN = (AWKWARD / "accept/clean.patch").read_text()
MAIL = "From: =?UTF-8?q?Zo=C3=AB?= <z@example.com>\nSubject: [PATCH v2 1/1] Triple\n the total\n"
NOTES = {
    "crlf": "CRLF",
    "offset": "offset of -40",
    "undercounted": "recounted",
    "powershell-utf16": "UTF-16",
    "utf8-bom": "byte-order mark",
    "markdown-fence": "fence",
    "with-unshipped-test": "left out tests/test_core.py",
    "dist-packages": "read the path",
    "repo-prefix": "read the path",
    "package-relative": "read the path",
    "no-final-newline": "final newline",
    "blank-context-stripped": "context lines",
}
CAUSES = {
    "empty": "is empty",
    "error-page": "web page",
    "other-release": "emit(total)",
    "outside-tree": "outside the tree",
    "second-file-fails": "demo/gone.py: no such file",
    "truncated": "cut off",
}
COPIES = {
    "colours": re.sub(r"(?m)^(.+)$", "\x1b[32m\\1\x1b[m", CLEAN),
    "indented": textwrap.indent(CLEAN, "    "),
    "quoted": "You wrote:\n" + re.sub(r"(?m)^(?=.*\n)", "> ", CLEAN),
    "numbered": "".join(f"{number:6}\t{line}" for number, line in enumerate(CLEAN.splitlines(True), 1)),
    "padded": "".join(line.ljust(80) + "\n" for line in CLEAN.splitlines()),
    "prompts": f"ada@box:~/demo$ git diff\n{CLEAN}ada@box:~/demo$ \n",
    "prose after": CLEAN + "\nThanks,\n\n- Ada\n",
    "non-breaking spaces": CLEAN.replace(" ", "\xa0"),
    "web page": f"<html><body><pre>{html.escape(CLEAN)}</pre></body></html>",
    "entities": html.escape(CLEAN),
    "context without signs": re.sub(r"(?m)^ ", "", CLEAN),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "utf-32": CLEAN.encode("utf-32"),
    "no numbers": re.sub("@@.*@@", "@@ ... @@", CLEAN),
    "overcounted": CLEAN.replace("-8,5 +8,5", "-8,7 +8,7").replace("-16,2 +16,3", "-16,3 +16,4"),
    "windows paths": CLEAN.replace("demo/core.py", "demo\\core.py"),
    "two folders": CLEAN.replace(" a/", " demo.orig/").replace(" b/", " work/"),
    "a fork beside it": CLEAN.partition("\n")[2].replace(" a/demo/", " ./").replace(" b/", " ../../fork/"),
    "two folders above": CLEAN.partition("\n")[2].replace(" a/", " ../stock/").replace(" b/", " ../fork/"),
    "backup": CLEAN.replace("--- a/demo/core.py", "--- core.py.bak").replace("+++ b/demo/", "+++ ").partition("\n")[2],
    "one file twice": CLEAN.replace("@@ -16", "--- a/demo/core.py\n+++ b/demo/core.py\n@@ -16"),
    "litter": CLEAN + diff("demo/core.py.orig", None, CORE),
    "base64 mail": f"{MAIL}Content-Transfer-Encoding: base64\n\n{base64.encodebytes(CLEAN.encode()).decode()}",
    "quoted-printable": f"{MAIL}Content-Transfer-Encoding: quoted-printable\n\n{quopri.encodestring(CLEAN.encode()).decode()}",
}


def body(patch):
    return patch.read_text().partition("\n---\n")[2]


@pytest.mark.parametrize("path", sorted((AWKWARD / "accept").iterdir()), ids=lambda path: path.stem)
def test_awkward_patches_come_out_canonical(demo, path):
    assert NOTES.get(path.stem, "imported") in demo.run("import", "demo/1.0", path, "--name", "p")
    assert demo.run("check") == "demo/1.0: ok\n"
    assert demo.result() == EXPECTED
    canonical = diff("demo/core.py", CORE, EXPECTED).replace(" @@\n", " @@ def prefill(rows):\n", 2)
    assert body(demo.patch("p")).split("\n", 1)[1].splitlines()[3:9] == canonical.splitlines()[3:9]


@pytest.mark.parametrize("name", CAUSES)
def test_awkward_patches_that_are_refused(demo, name):
    assert CAUSES[name] in demo.refused("import", "demo/1.0", AWKWARD / f"refuse/{name}.patch")


@pytest.mark.parametrize("name", COPIES)
def test_what_copying_does_to_a_diff(demo, name):
    demo.run("import", "demo/1.0", "-", stdin=COPIES[name])
    assert demo.result() == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("+    total *= 3", "+    total\n*= 3"), "wrapped"),
        (CLEAN.replace("+EXTRA = 1", "+EXTRA =\n1\n+MORE = 2").replace("+16,3", "+16,4"), "wrapped"),
        (CLEAN.replace("+16,3", "+16,4"), "cut off"),
        (CLEAN.partition("     log")[0], "cut off"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (CLEAN.encode("utf-16")[:-1], "not valid UTF-16"),
        (diff(f"demo/{'x' * 250}.py", None, "x = 1\n"), "too long for the file system"),
        (CLEAN + "\n- a remark\n", "ambiguous"),
        (diff("demo/core.py", EXPECTED, CORE), "reversed"),
        (diff("tests/test_x.py", None, "x\n"), "nothing is left"),
        (CLEAN.replace("a/demo/core.py", "/etc/passwd").replace("b/demo/core.py", "/etc/passwd"), "outside the tree"),
        (CLEAN.partition("\n")[2].replace(" a/", " ../").replace(" b/", " ../"), "outside the tree"),
        (CLEAN.partition("\n")[2].replace("b/demo/core.py", "../other.py"), "outside the tree"),
        ("*** a\n--- b\n***************\n*** 1 ****\n", "not a unified diff"),
        (CLEAN + diff("csrc/a.cu", "a\n", "b\n"), "--drop-native"),
        (CLEAN + diff("requirements/cuda.txt", "a\n", "b\n"), "[overrides]"),
    ],
)
def test_what_is_not_certain_is_refused(demo, text, cause):
    assert cause in demo.refused("import", "demo/1.0", "-", stdin=text)


def test_a_new_file_in_a_fork_beside_the_tree(demo):
    added = "--- ./new.py\t1970-01-01 00:00:00 +0000\n+++ ../fork/demo/new.py\n@@ -0,0 +1 @@\n+NEW = 1\n"
    text = COPIES["a fork beside it"].replace("../../", "../") + added
    assert "../fork/demo/ as another copy" in demo.run("import", "demo/1.0", "-", stdin=text)
    assert (demo.result(), demo.result("demo/new.py")) == (EXPECTED, "NEW = 1\n")


def test_native_hunks_can_be_dropped(demo):
    native = diff("csrc/a.cu", "a\n", "b\n")
    assert "no patch was added" in demo.run("import", "demo/1.0", "-", "--drop-native", stdin=native)
    assert "left out csrc/a.cu" in demo.run("import", "demo/1.0", "-", "--drop-native", stdin=CLEAN + native)
    assert demo.result() == EXPECTED


def test_an_ambiguous_place_is_refused_unless_the_heading_decides(user):
    twins = "".join(f"def {name}():\n    x = 1\n    y = 2\n    return x\n" for name in "ab")
    hunk = "--- a/demo/core.py\n+++ b/demo/core.py\n@@ -40,3 +40,3 @@{}\n     x = 1\n-    y = 2\n+    y = 3\n     return x\n"
    user.pin(files={"demo/core.py": twins})
    assert "ambiguous" in user.refused("import", "demo/1.0", "-", stdin=hunk.format(""))
    user.run("import", "demo/1.0", "-", stdin=hunk.format(" def b():"))
    assert user.result() == "y = 3".join(twins.rsplit("y = 2", 1))


def test_tabs_that_a_terminal_expanded(user):
    make = "all:\n\tone\n\ttwo\n"
    user.pin(files=DEMO | {"demo/rules.mk": make})
    user.run("import", "demo/1.0", "-", stdin=diff("demo/rules.mk", make, make + "\tthree\n").expandtabs())
    assert user.result("demo/rules.mk") == make + "\tthree\n"


def test_a_file_that_has_crlf_endings_keeps_them(user):
    user.pin(files={"demo/core.py": CORE.replace("\n", "\r\n")}).run("import", "demo/1.0", "-", stdin=CLEAN)
    assert user.result() == EXPECTED.replace("\n", "\r\n")


def test_a_new_file_without_dev_null(demo):
    demo.run("import", "demo/1.0", "-", stdin=diff("demo/new.py", "", "x = 1\n"))
    assert demo.result("demo/new.py") == "x = 1\n"


def test_author_and_message_are_kept(demo):
    demo.run(
        "import", "demo/1.0", demo.write("0007-triple.patch", f"{MAIL}\nWhy.\n\nSigned-off-by: Z <z@x>\n---\n{CLEAN}")
    )
    assert demo.patch("triple").read_text().partition("---")[0] == (
        "Description: Triple the total\n Why.\nAuthor: Zoë <z@example.com>\nSigned-off-by: Z <z@x>\nForwarded: no\n"
    )


@pytest.mark.parametrize(
    "command", [["format-patch", "--stdout", "--cover-letter"], ["log", "-p"], ["log", "-p", "--color"]]
)
def test_several_commits(demo, tmp_path, command):
    demo.run("checkout", "demo/1.0", tmp_path / "clone")
    for number in (3, 4):
        (tmp_path / "clone/demo/core.py").write_text(CORE.replace("*= 2", f"*= {number}"))
        git(tmp_path / "clone", "commit", "-am", f"Times {number}\n\nThe body.")
    demo.run("import", "demo/1.0", "-", stdin=git(tmp_path / "clone", *command, "upstream.."))
    assert demo.listing().read_text() == "times-3.patch\ntimes-4.patch\n"
    assert (
        demo.patch("times-4")
        .read_text()
        .startswith("Description: Times 4\n The body.\nAuthor: Ada <ada@example.com>\n")
    )


def test_all_files_or_none(demo):
    demo.refused("import", "demo/1.0", AWKWARD / "accept/clean.patch", AWKWARD / "refuse/truncated.patch")
    assert "No such file" in demo.refused("import", "demo/1.0", "absent.patch")


def test_importing_twice_is_refused(demo):
    appended = demo.write("more.patch", diff("demo/core.py", CORE, CORE + "X = 1\n"))
    demo.run("import", "demo/1.0", appended)
    assert "already, as more.patch" in demo.refused("import", "demo/1.0", appended)


def test_the_same_change_in_another_place_is_no_repeat(user):
    twins = "".join(f"def {name}():\n    x = 1\n    y = 2\n    return x\n" for name in "ab")
    once, twice = twins.replace("y = 2", "y = 3", 1), twins.replace("y = 2", "y = 3")
    user.pin(files={"demo/core.py": twins})
    for before, after in ((twins, once), (once, twice)):
        user.run("import", "demo/1.0", "-", stdin=diff("demo/core.py", before, after))
    assert user.result() == twice


def test_an_unsound_patch_comes_in_with_a_word(demo):
    assert "undefined name y" in demo.run("import", "demo/1.0", "-", stdin=diff("demo/core.py", CORE, CORE + "x = y\n"))
